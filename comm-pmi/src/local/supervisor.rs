//! Serves the ranks of a running job, and decides when it is over.

use std::ffi::c_int;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use comm_core::internal::{Settings, warn};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};

use super::launcher::reaper_lost;
use super::losses::Losses;
use super::outcome::Ending;
use super::reaper::Event;
use super::signals::{ENDING, Signals};
use crate::store::Server;
use crate::support::{earliest, poll_until};

/// Ending signals closer together than this are one request: `timeout` signals a process, then its group.
const ONE_REQUEST: Duration = Duration::from_millis(250);

/// Whoever holds the ranks' processes. It is readable when it has an event. Dropping it ends the job, and
/// waits until it has ended.
pub(super) trait Spawner: AsFd {
    /// Waits for the next event.
    fn next_event(&self) -> Event;

    /// Passes on a signal that the launcher got, to each rank that did not get it too.
    fn forward(&self, signal: c_int);

    /// Has every process of the job killed. Their exits are still reported.
    fn end_job(&self);
}

pub(super) struct Job {
    pub(super) spawner: Box<dyn Spawner>,
    pub(super) server: Server,
    is_running: Vec<bool>,
    /// In the order in which they were seen.
    pub(super) failures: Vec<Ending>,
    /// The failures that the job has survived so far.
    pub(super) losses: Losses,
    pub(super) has_survivor: bool,
    pub(super) killed: Vec<usize>,
    grace: Duration,
    grace_ends: Option<Instant>,
    /// The first ending signal, and when it came.
    pub(super) interrupted: Option<(c_int, Instant)>,
    /// Whether the spawner has been told to kill the ranks.
    is_ending: bool,
}

impl Job {
    pub(super) fn new(spawner: Box<dyn Spawner>, ranks: usize, settings: &Settings, losses: Losses) -> Self {
        let mut server = Server::new(ranks);
        server.keeps_going = settings.keep_going;
        Self {
            spawner,
            server,
            is_running: vec![true; ranks],
            failures: Vec::new(),
            losses,
            has_survivor: false,
            killed: Vec::new(),
            grace: settings.grace,
            grace_ends: None,
            interrupted: None,
            is_ending: false,
        }
    }

    /// Returns when no process of the job is left.
    pub(super) fn supervise(&mut self, signals: Option<&Signals>, limit: Option<Duration>) -> Result<()> {
        let time_is_up = limit.map(|limit| Instant::now() + limit);
        loop {
            let mut watched = vec![PollFd::new(&self.spawner, PollFlags::IN)];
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
            match ready[0].then(|| self.spawner.next_event()) {
                Some(Event::Exited(rank, status)) => self.on_exit(rank, status),
                Some(Event::HostLost(host, ranks, reason)) => self.on_lost_host(host, ranks, reason),
                Some(Event::Failed(error)) => return Err(error),
                Some(_) if self.is_ending || !self.is_running.contains(&true) => return Ok(()),
                Some(_) => return Err(reaper_lost(signals.is_some())),
                None => {}
            }
            if self.keeps_going() {
                self.losses.take_from(&mut self.failures, &self.server);
            }
            if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
                self.failures.extend(limit.filter(|_| deadline == time_is_up).map(Ending::TimedOut));
                self.kill_the_rest();
            }
        }
    }

    /// A job that is being ended from outside has no survivors, whatever its ranks do.
    fn keeps_going(&self) -> bool {
        self.server.keeps_going && self.interrupted.is_none() && !self.is_ending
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
        self.spawner.forward(signal);
    }

    fn on_exit(&mut self, rank: usize, status: ExitStatus) {
        self.is_running[rank] = false;
        self.server.lose(rank);
        self.check_for_abort();
        if status.success() {
            self.has_survivor = true;
            return self.server.note_success(rank);
        }
        if self.is_ending && status.signal() == Some(libc::SIGKILL) {
            return;
        }
        self.fail(match self.interrupted {
            Some((signal, _)) if status.signal() == Some(signal) => Ending::Interrupted(signal),
            _ => Ending::Failed(rank, status),
        });
    }

    fn on_lost_host(&mut self, host: String, ranks: Vec<usize>, reason: String) {
        for &rank in &ranks {
            self.is_running[rank] = false;
            self.server.lose(rank);
        }
        let lost = Ending::HostLost(host, ranks, reason);
        // It is not the cause then, but its ranks may be left running.
        if self.is_ending {
            warn(&lost);
        }
        self.fail(lost);
    }

    fn fail(&mut self, failure: Ending) {
        self.failures.push(failure);
        if !self.keeps_going() {
            self.start_grace();
        }
    }

    fn check_for_abort(&mut self) {
        if let Some(abort) = self.server.take_abort() {
            self.failures.push(Ending::Aborted(abort.rank, abort.status, abort.reason));
            self.is_ending = true;
            self.spawner.end_job();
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
            self.spawner.end_job();
        }
    }
}
