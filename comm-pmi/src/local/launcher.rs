//! The launcher's own work: start the ranks, serve them, and decide when the job is over.

use std::ffi::{OsString, c_int};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;
use std::time::{Duration, Instant};
use std::{env, process};

use comm_core::internal::{MOST_LOCAL_RANKS, Settings};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::keeper::{Keeper, News, kill_descendants};
use super::outcome::{Ending, Outcome};
use super::output::{Output, Stream, Summary};
use super::signals::{ENDING, Signals, die_if_typed};
use super::spawn::{Plan, Refusal};
use crate::store::Server;
use crate::support::{earliest, poll_until, report, reserve_descriptors};

/// Ending signals closer together than this are one request: `timeout` signals a process, then its group.
const ONE_REQUEST: Duration = Duration::from_millis(250);

/// How long an interrupted launcher waits for a stalled reader to take the last output.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// A job to run on this machine.
#[derive(Debug)]
pub struct Launch {
    /// The file to run. A name with no slash is looked for in `PATH`.
    pub program: OsString,
    /// Its arguments, the first of which is its name.
    pub arguments: Vec<OsString>,
    /// How many copies to run.
    pub ranks: usize,
    /// What to add to their environment.
    pub variables: Vec<(OsString, OsString)>,
    /// Of these, `bind`, `prefix_output` and `grace` matter here.
    pub settings: Settings,
}

/// Makes this process the launcher of `ranks` copies of itself. It returns only if they cannot start.
pub fn relaunch(ranks: usize, settings: &Settings) -> Error {
    Launch::of_this_program(ranks, settings).run_and_exit()
}

impl Launch {
    /// Copies of the running program, with its arguments.
    pub fn of_this_program(ranks: usize, settings: &Settings) -> Self {
        // The path gives the ranks their usual name in `ps`. The link serves if a build has replaced it.
        let program = env::current_exe().ok().filter(|path| path.exists()).unwrap_or("/proc/self/exe".into());
        let arguments = env::args_os().collect();
        Self { program: program.into(), arguments, ranks, variables: Vec::new(), settings: settings.clone() }
    }

    /// Gives this process over to the job, with its streams and signals, and exits with the job's status.
    /// It returns only if the launcher itself fails. A program that cannot be run is `Error::System`,
    /// with the cause that `exec` gave.
    pub fn run_and_exit(self) -> Error {
        let _ = io::stdout().flush();
        let outcome =
            Signals::catch().and_then(|signals| self.run(&Stream::standard(), Some(&signals), None));
        match outcome {
            Ok(outcome) => {
                if outcome.needs_report() && (!outcome.is_stalled || stderr_has_room()) {
                    let _ = io::stderr().write_all(if outcome.is_mid_line { b"\n" } else { b"" });
                    report(&outcome.to_string());
                }
                if let Ending::Interrupted(libc::SIGINT) = outcome.ending {
                    die_if_typed();
                }
                process::exit(outcome.status().into())
            }
            Err(error) => error,
        }
    }

    /// Runs the job without touching this process's streams or signals, so any thread may call it. The
    /// ranks get no input, their output goes to `sink`, and they are killed after `limit`.
    pub fn run_captured(self, sink: fn(&[u8]), limit: Option<Duration>) -> Result<Outcome> {
        self.run(&[Stream::Function(sink)], None, limit)
    }

    fn run(&self, streams: &[Stream], signals: Option<&Signals>, limit: Option<Duration>) -> Result<Outcome> {
        let ranks = self.ranks;
        if !(1..=MOST_LOCAL_RANKS).contains(&ranks) {
            let detail = format!("a job needs from 1 to {MOST_LOCAL_RANKS} ranks, not {ranks}");
            return Err(Error::invalid("launch", detail));
        }
        // The plan comes first, so that the ranks get the limit on descriptors that the user set.
        let plan = Plan::new(self, streams, signals.is_some())?;
        let needed = ranks * (1 + streams.len());
        reserve_descriptors(needed).map_err(|limit| {
            Error::startup(format!(
                "{ranks} ranks need more than {needed} descriptors in the launcher, but its hard limit is \
                 {limit}; raise that (ulimit -Hn) or start fewer ranks"
            ))
        })?;
        if signals.is_some() {
            // Should the keeper be killed, what is left of the job falls to this process.
            let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        }

        let mut job = Job {
            keeper: Keeper::start(plan, ranks, signals.is_some())?,
            server: Server::new(ranks),
            is_running: vec![true; ranks],
            failures: Vec::new(),
            killed: Vec::new(),
            grace: self.settings.grace,
            grace_ends: None,
            interrupted: None,
            is_ending: false,
        };
        let mut sources = Vec::from_iter(streams.iter().map(|_| Vec::<OwnedFd>::new()));
        for _ in 0..ranks {
            match job.keeper.news() {
                News::Started(rank, mut descriptors) => {
                    job.server.seat(rank, descriptors.remove(0), false);
                    sources.iter_mut().zip(descriptors).for_each(|(stream, source)| stream.push(source));
                }
                News::Refused(rank, refusal) => return Err(self.explain(rank, refusal)),
                News::Exited(..) | News::Gone => return Err(keeper_lost(signals.is_some())),
            }
        }
        let output = Output::start(streams, sources, self.settings.prefix_output)?;
        let supervised = job.supervise(signals, limit);
        let Job { keeper, server, failures, killed, interrupted, .. } = job;
        drop(keeper);
        let summary = finish(output, signals, interrupted.is_some());
        supervised?;

        let is_stalled = summary.is_none();
        let unread = || Summary { is_mid_line: false, error: Some(io::ErrorKind::Interrupted.into()) };
        let summary = summary.unwrap_or_else(unread);
        let ending = match Ending::first_cause(failures, |rank| server.blamed_by(rank)) {
            Ending::Success => summary.error.map_or(Ending::Success, Ending::OutputLost),
            failure => failure,
        };
        Ok(Outcome { ending, killed, is_mid_line: summary.is_mid_line, is_stalled })
    }

    fn explain(&self, rank: usize, refusal: Refusal) -> Error {
        let (name, path) = (self.program.display(), Path::new(&self.program));
        let is_bare = !self.program.as_encoded_bytes().contains(&b'/');
        let cause = match refusal {
            Refusal::Exec(cause) => cause,
            Refusal::System(cause) => {
                let advice = "raise the limits on processes and descriptors (ulimit), or start fewer ranks";
                return Error::startup(format!("could not start rank {rank}: {cause}; {advice}"));
            }
        };
        let advice = match cause {
            Errno::NOENT if is_bare && path.is_file() => format!("it is not in PATH, so write ./{name}"),
            Errno::NOENT if is_bare => "check its name and PATH".into(),
            Errno::NOENT if path.exists() => "the interpreter or loader that it names is missing".into(),
            Errno::NOENT => "check its path".into(),
            _ => "check that it is an executable file for this machine".into(),
        };
        let cause = io::Error::from(cause);
        Error::system(format!("run {name}"), io::Error::new(cause.kind(), format!("{cause}; {advice}")))
    }
}

struct Job {
    keeper: Keeper,
    server: Server,
    is_running: Vec<bool>,
    /// In the order in which they were seen.
    failures: Vec<Ending>,
    killed: Vec<usize>,
    grace: Duration,
    grace_ends: Option<Instant>,
    /// The first ending signal, and when it came.
    interrupted: Option<(c_int, Instant)>,
    /// Whether the keeper has been told to kill the ranks.
    is_ending: bool,
}

impl Job {
    /// Returns when no process of the job is left.
    fn supervise(&mut self, signals: Option<&Signals>, limit: Option<Duration>) -> Result<()> {
        let time_is_up = limit.map(|limit| Instant::now() + limit);
        loop {
            let mut watched = vec![PollFd::new(&self.keeper, PollFlags::IN)];
            let ranks = self.server.watch(&mut watched);
            watched.extend(signals.map(|signals| PollFd::new(signals, PollFlags::IN)));
            let deadline = earliest(self.grace_ends, time_is_up).filter(|_| !self.is_ending);
            poll_until(&mut watched, deadline).map_err(|cause| Error::system("wait for the ranks", cause))?;
            let ready = Vec::from_iter(watched.into_iter().map(|entry| !entry.revents().is_empty()));

            // Signals come first, so that a rank that died of Ctrl-C is not taken for a failure.
            while let Some(signal) = signals.and_then(Signals::next) {
                self.on_signal(signal);
            }
            for (&rank, _) in ranks.iter().zip(&ready[1..]).filter(|(_, is_ready)| **is_ready) {
                self.server.serve(rank);
            }
            self.check_for_abort();
            match ready[0].then(|| self.keeper.news()) {
                Some(News::Exited(rank, status)) => self.on_exit(rank, status),
                Some(_) if self.is_ending || !self.is_running.contains(&true) => return Ok(()),
                Some(_) => return Err(keeper_lost(signals.is_some())),
                None => {}
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.failures.extend(limit.filter(|_| deadline == time_is_up).map(Ending::TimedOut));
                self.kill_the_rest();
            }
        }
    }

    fn on_signal(&mut self, signal: c_int) {
        match self.interrupted {
            _ if !ENDING.contains(&signal) => {}
            None => {
                self.interrupted = Some((signal, Instant::now()));
                self.start_grace();
            }
            Some((_, first_at)) if first_at.elapsed() >= ONE_REQUEST => return self.kill_the_rest(),
            Some(_) => {}
        }
        self.keeper.forward(signal);
    }

    fn on_exit(&mut self, rank: usize, status: ExitStatus) {
        self.is_running[rank] = false;
        self.server.lose(rank);
        self.check_for_abort();
        if status.success() || (self.is_ending && status.signal() == Some(libc::SIGKILL)) {
            return;
        }
        self.failures.push(match self.interrupted {
            Some((signal, _)) if status.signal() == Some(signal) => Ending::Interrupted(signal),
            _ => Ending::Failed(rank, status),
        });
        self.start_grace();
    }

    fn check_for_abort(&mut self) {
        if let Some(abort) = self.server.take_abort() {
            self.failures.push(Ending::Aborted(abort.rank, abort.status, abort.reason));
            self.is_ending = true;
            self.keeper.end_job();
        }
    }

    fn start_grace(&mut self) {
        self.grace_ends.get_or_insert(Instant::now() + self.grace);
    }

    fn kill_the_rest(&mut self) {
        if !std::mem::replace(&mut self.is_ending, true) {
            self.killed = (0..self.is_running.len()).filter(|&rank| self.is_running[rank]).collect();
            let interrupted = self.interrupted.filter(|_| !self.killed.is_empty());
            self.failures.extend(interrupted.map(|(signal, _)| Ending::Interrupted(signal)));
            self.keeper.end_job();
        }
    }
}

/// The ranks have died with the keeper, by their death signal. Their own children have not.
fn keeper_lost(owns_process: bool) -> Error {
    if owns_process {
        kill_descendants();
    }
    Error::startup(
        "the ranks were killed with their parent process, job-keeper, which was ended from outside",
    )
}

fn stderr_has_room() -> bool {
    poll_until(&mut [PollFd::new(&io::stderr(), PollFlags::OUT)], Some(Instant::now())).unwrap_or(false)
}

/// Waits for the last output to be written, however slow its reader is, unless the user wants out.
fn finish(output: Output, signals: Option<&Signals>, is_interrupted: bool) -> Option<Summary> {
    output.wind_up();
    let mut deadline = is_interrupted.then(|| Instant::now() + LAST_WORDS);
    loop {
        let mut watched = vec![PollFd::new(&output.link, PollFlags::IN)];
        watched.extend(signals.map(|signals| PollFd::new(signals, PollFlags::IN)));
        if !poll_until(&mut watched, deadline).unwrap_or(false) {
            return None;
        }
        if !watched[0].revents().is_empty() {
            return Some(output.join());
        }
        if signals.and_then(Signals::next).is_some_and(|signal| ENDING.contains(&signal)) {
            deadline.get_or_insert(Instant::now() + LAST_WORDS);
        }
    }
}
