//! The launcher's own work: start the ranks, see the job through, and say how it ended.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{env, process};

use comm_backend::MOST_LOCAL_RANKS;
use comm_core::internal::{Settings, warn};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::pipe::PipeFlags;

use super::losses::Losses;
use super::outcome::{Ending, Outcome};
use super::output::{Output, Stream, Summary};
use super::reaper::{Event, Reaper, kill_descendants};
use super::remote::{Hosts, Relay};
use super::signals::{ENDING, Signals, die_if_typed};
use super::spawn::{Placement, Plan, Refusal};
use super::supervisor::{Job, Spawner};
use crate::support::{poll_until, reserve_descriptors};

/// How long an interrupted launcher waits for a stalled reader to take the last output.
const LAST_OUTPUT_WAIT: Duration = Duration::from_secs(1);

/// A job to run.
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
    /// Of these, `bind`, `prefix_output`, `grace` and `keep_going` matter here.
    pub settings: Settings,
    /// Where to run them, if not on this machine. These must have `ranks` ranks.
    pub hosts: Option<Hosts>,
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
        Self {
            program: program.into(),
            arguments,
            ranks,
            variables: Vec::new(),
            settings: settings.clone(),
            hosts: None,
        }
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
                    warn(&outcome);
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
        let (spawner, descriptors): (Box<dyn Spawner>, _) = match &self.hosts {
            None => {
                let started = self.start_here(Placement::all(ranks), streams, signals.is_some())?;
                let (reaper, descriptors) = started.ok_or_else(|| reaper_lost(signals.is_some()))?;
                (Box::new(reaper), descriptors)
            }
            Some(hosts) => {
                // Each descriptor of a rank has a far end here too, and a host has no more than its ranks.
                reserve(ranks, ranks * (4 + 2 * streams.len()))?;
                match Relay::start(self, hosts, streams, signals)? {
                    Ok((relay, descriptors)) => (Box::new(relay), descriptors),
                    Err(signal) => {
                        return Ok(Outcome::of(Ending::Interrupted(signal)));
                    }
                }
            }
        };
        let (notices, pipe) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
            .map_err(|cause| Error::system("set up the forwarding of output", cause))?;
        let mut job = Job::new(spawner, ranks, &self.settings, Losses::new(pipe));
        let mut sources = Vec::from_iter(streams.iter().map(|_| Vec::<OwnedFd>::new()));
        for (rank, mut descriptors) in descriptors.into_iter().enumerate() {
            job.server.attach(rank, descriptors.remove(0), false);
            sources.iter_mut().zip(descriptors).for_each(|(stream, source)| stream.push(source));
        }
        let output = Output::start(streams, sources, notices, self.settings.prefix_output)?;
        let supervised = job.supervise(signals, limit);
        let Job { spawner, server, mut failures, losses, has_survivor, killed, interrupted, .. } = job;
        let (losses, unreported) = losses.finish();
        drop(spawner);
        // The relay closes the streams of other hosts itself, when it has written all.
        if self.hosts.is_none() {
            output.wind_up();
        }
        let summary = finish(output, signals, interrupted.is_some());
        supervised?;

        let is_stalled = summary.is_none();
        let unread = || Summary { is_mid_line: false, error: Some(io::ErrorKind::Interrupted.into()) };
        let summary = summary.unwrap_or_else(unread);
        if !is_stalled {
            let _ = streams[streams.len() - 1].write_all(&unreported);
        }
        let is_reported = failures.is_empty() && !has_survivor;
        if is_reported {
            failures = losses;
        }
        let ending = match Ending::first_cause(failures, |rank| server.blamed_by(rank)) {
            Ending::Success => summary.error.map_or(Ending::Success, Ending::OutputLost),
            failure => failure,
        };
        Ok(Outcome { ending, killed, is_reported, is_mid_line: summary.is_mid_line, is_stalled })
    }

    /// Starts the ranks of `placement` on this machine. Gives the connection and then the streams of each,
    /// or nothing if the reaper was killed before it had reported them all.
    pub(super) fn start_here(
        &self,
        placement: Placement,
        streams: &[Stream],
        owns_process: bool,
    ) -> Result<Option<(Reaper, Vec<Vec<OwnedFd>>)>> {
        // The plan comes first, so that the ranks get the limit on descriptors that the user set.
        let (plan, count) = (Plan::new(self, &placement, streams, owns_process)?, placement.ranks.len());
        reserve(count, count * (1 + streams.len()))?;
        if owns_process {
            // Should the reaper be killed, what is left of the job falls to this process.
            let _ = rustix::process::set_child_subreaper(Some(rustix::process::getpid()));
        }
        let reaper = Reaper::start(plan, count, owns_process)?;
        let started = (0..count).map(|_| match reaper.next_event() {
            Event::Started(descriptors) => Ok(Some(descriptors)),
            Event::Refused(index, refusal) => Err(self.explain(placement.ranks[index], refusal)),
            _ => Ok(None),
        });
        let descriptors: Option<_> = started.collect::<Result<_>>()?;
        Ok(descriptors.map(|descriptors| (reaper, descriptors)))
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

fn reserve(ranks: usize, needed: usize) -> Result<()> {
    reserve_descriptors(needed).map_err(|limit| {
        Error::startup(format!(
            "{ranks} ranks need more than {needed} descriptors in the launcher, but its hard limit is \
             {limit}; raise that (ulimit -Hn) or start fewer ranks"
        ))
    })
}

/// The ranks have died with the reaper, by their death signal. Their own children have not.
pub(super) fn reaper_lost(owns_process: bool) -> Error {
    if owns_process {
        kill_descendants();
    }
    Error::startup(
        "the ranks were killed with their parent process, job-reaper, which was ended from outside",
    )
}

fn stderr_has_room() -> bool {
    poll_until(&mut [PollFd::new(&io::stderr(), PollFlags::OUT)], Some(Instant::now())).unwrap_or(false)
}

/// Waits for the last output to be written, however slow its reader is, unless the user wants out.
fn finish(output: Output, signals: Option<&Signals>, is_interrupted: bool) -> Option<Summary> {
    let mut deadline = is_interrupted.then(|| Instant::now() + LAST_OUTPUT_WAIT);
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
            deadline.get_or_insert(Instant::now() + LAST_OUTPUT_WAIT);
        }
    }
}
