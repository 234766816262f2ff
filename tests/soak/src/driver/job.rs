//! A running job: its launcher, what its ranks report, and their pauses.

use std::fs::{self, File};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, anyhow, bail, ensure};
use comm_test::random::Random;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::remains::{self, MARK};
use crate::event::{self, Event, Order};
use crate::launcher::CLUSTER;
use crate::plan::Plan;

/// A job that has said nothing for this long hangs. The library reports its long waits before that.
const HANG: Duration = Duration::from_secs(60);

/// In microseconds: how long a rank is stopped for, and how long all then run.
pub(super) struct Pauses {
    pub(super) length: Range<usize>,
    pub(super) gap: Range<usize>,
}

struct Rank {
    socket: UnixStream,
    /// Unlike a process id, this can never come to mean another process.
    process: OwnedFd,
}

pub(super) struct Job {
    number: usize,
    launcher: Child,
    log: PathBuf,
    ranks: Vec<Rank>,
    events: Receiver<(usize, Event)>,
    random: Random,
    pauses: Pauses,
    stopped: Option<usize>,
    /// When the next pause begins, or this one ends.
    next_switch: Instant,
    pub(super) pause_count: usize,
}

impl Job {
    /// Starts the job, gives it to `watch`, and adds its output to any error.
    pub(super) fn run<R>(
        plan: &Plan,
        link: &str,
        pauses: Pauses,
        watch: impl FnOnce(&mut Self) -> Result<R>,
    ) -> Result<R> {
        let [path, log] =
            ["socket", "log"].map(|kind| Path::new(CLUSTER).join(format!("job-{}.{kind}", plan.job)));
        let listener = UnixListener::bind(&path)?;
        let launcher = launch(plan, link, &path, &log)?;
        let (events, random, next_switch) = (channel().1, plan.random(&[usize::MAX]), Instant::now());
        let (number, ranks) = (plan.job, Vec::new());
        let mut job = Self {
            number,
            launcher,
            log,
            ranks,
            events,
            random,
            pauses,
            stopped: None,
            next_switch,
            pause_count: 0,
        };
        let outcome = job.admit(&listener, plan.ranks).and_then(|()| watch(&mut job));
        let outcome = outcome.map_err(|error| anyhow!("{error:#}\nThe job's output:\n{}", job.output()));
        fs::remove_file(path).and(fs::remove_file(&job.log))?;
        outcome
    }

    /// Waits for every rank to call, and then lets them all go.
    fn admit(&mut self, listener: &UnixListener, count: usize) -> Result<()> {
        let (sender, events) = channel();
        let launcher = pidfd_open(Pid::from_child(&self.launcher), PidfdFlags::empty())?;
        let mut ranks = Vec::new();
        while ranks.len() < count {
            let mut watched = [PollFd::new(listener, PollFlags::IN), PollFd::new(&launcher, PollFlags::IN)];
            poll(&mut watched, Some(&Timespec::try_from(HANG)?))?;
            ensure!(!watched[0].revents().is_empty(), "only {} ranks started", ranks.len());
            let socket = listener.accept()?.0;
            let process =
                pidfd_open(rustix::net::sockopt::socket_peercred(&socket)?.pid, PidfdFlags::empty())?;
            let (mut incoming, sender) = (event::receive(socket.try_clone()?), sender.clone());
            let Some(Event::Hello(rank)) = incoming.next() else { bail!("a rank ended as it started") };
            thread::spawn(move || incoming.try_for_each(|event| sender.send((rank, event))));
            ranks.push((rank, Rank { socket, process }));
        }
        ranks.sort_by_key(|&(rank, _)| rank);
        (self.ranks, self.events) = (ranks.into_iter().map(|(_, rank)| rank).collect(), events);
        self.next_switch = Instant::now() + self.random.microseconds(self.pauses.gap.clone());
        self.order(&Order::Go);
        Ok(())
    }

    /// Tells every rank that still lives.
    pub(super) fn order(&self, order: &Order) {
        self.ranks.iter().for_each(|rank| drop(event::send(&rank.socket, order)));
    }

    /// What a rank says next, or `None` once all have ended. Meanwhile it stops and continues ranks.
    pub(super) fn next_event(&mut self) -> Result<Option<(usize, Event)>> {
        let began = Instant::now();
        while began.elapsed() < HANG {
            if Instant::now() >= self.next_switch {
                self.switch_pause();
            }
            match self.events.recv_timeout(self.next_switch.saturating_duration_since(Instant::now())) {
                Ok((rank, Event::Wrong(what))) => bail!("rank {rank} has a wrong result in {what}"),
                Ok(event) => return Ok(Some(event)),
                Err(RecvTimeoutError::Disconnected) => return Ok(None),
                Err(RecvTimeoutError::Timeout) => {}
            }
        }
        self.stopped.take().into_iter().for_each(|rank| self.signal(rank, Signal::CONT));
        self.order(&Order::Where);
        let answers = std::iter::from_fn(|| self.events.recv_timeout(Duration::from_secs(1)).ok());
        bail!(
            "it hangs:{}",
            String::from_iter(answers.map(|(rank, event)| format!("\n  rank {rank}: {event:?}")))
        )
    }

    fn switch_pause(&mut self) {
        let (rank, signal, microseconds) = match self.stopped.take() {
            Some(rank) => (rank, Signal::CONT, &self.pauses.gap),
            None => {
                self.pause_count += 1;
                (*self.stopped.insert(self.random.below(self.ranks.len())), Signal::STOP, &self.pauses.length)
            }
        };
        self.next_switch = Instant::now() + self.random.microseconds(microseconds.clone());
        self.signal(rank, signal);
    }

    fn signal(&self, rank: usize, signal: Signal) {
        // The rank may have ended.
        let _ = pidfd_send_signal(&self.ranks[rank].process, signal);
    }

    /// Once the ranks have ended: waits for the launcher, and checks that nothing of the job is left.
    pub(super) fn finish(&mut self) -> Result<ExitStatus> {
        let launcher = pidfd_open(Pid::from_child(&self.launcher), PidfdFlags::empty())?;
        let ended = poll(&mut [PollFd::new(&launcher, PollFlags::IN)], Some(&Timespec::try_from(HANG)?))?;
        ensure!(ended == 1, "the launcher hangs after its ranks have ended");
        let status = self.launcher.wait()?;
        remains::check_job(self.number)?;
        Ok(status)
    }

    pub(super) fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // Its ranks go with it.
        let _ = self.launcher.kill().and_then(|()| self.launcher.wait());
    }
}

fn launch(plan: &Plan, link: &str, socket: &Path, log: &Path) -> Result<Child> {
    let (mut command, log) = (Command::new(env::current_exe()?), File::create(log)?);
    command.arg("--report-to").arg(socket);
    for (option, value) in [("--seed", plan.seed), ("--job", plan.job)] {
        command.args([option, &value.to_string()]);
    }
    match plan.recovers {
        true => command.arg("--shrink").env("UNICOMM_KEEP_GOING", "on"),
        false => command.args(["--round", &plan.first_round.to_string()]),
    };
    command.envs(plan.settings.iter().copied()).envs([
        ("UNICOMM_LINK", link),
        ("UNICOMM_BIND", "off"),
        ("UNICOMM_PREFIX_OUTPUT", "on"),
        ("UNICOMM_WARN_AFTER", "45s"),
        // The launcher must not end a rank that hangs before that has been seen.
        ("UNICOMM_GRACE", "10min"),
        // Freed blocks in this cache of malloc's count as in use, and it fills slowly.
        ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"),
    ]);
    command.env(MARK, plan.job.to_string()).current_dir(Path::new(CLUSTER).join("head"));
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    command.spawn().context("could not start the launcher")
}
