//! How the launcher and an agent notice that the network between them has gone silent.
//!
//! ssh does not by default, and another remote shell may have no way to. So each end writes a byte now and
//! then, and gives up on a peer from which nothing comes for `UNICOMM_LINK_TIMEOUT`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::thread;
use std::time::{Duration, Instant};

use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::io::retry_on_intr;
use rustix::net::{Shutdown, SocketType};
use rustix::process::{self, Pid, WaitOptions};

use super::connection::HEARTBEAT;
use crate::local::reaper::close_all_but;
use crate::local::spawn::{last_errno, socket_pair};
use crate::support::{poll_until, spawn, without_signals};

/// Well within the default start-up timeout, which is all that an agent knows until its request comes.
const LONGEST_INTERVAL: Duration = Duration::from_secs(10);

/// The time between heartbeats, for a peer that waits as long as `limit`.
fn interval(limit: Option<Duration>) -> Duration {
    limit.map_or(LONGEST_INTERVAL, |limit| (limit / 8).min(LONGEST_INTERVAL))
}

/// Measures for how long nothing has come from the peer.
pub(super) struct Silence {
    limit: Option<Duration>,
    lasted: Duration,
    checked_at: Instant,
}

impl Silence {
    pub(super) fn new(limit: Option<Duration>) -> Self {
        Self { limit, lasted: Duration::ZERO, checked_at: Instant::now() }
    }

    /// Notes whether anything has come since the last call.
    pub(super) fn record(&mut self, has_come: bool) {
        let now = Instant::now();
        // A longer gap means that this process was stopped, and the peer may have been suspended with it.
        let gap = (now - self.checked_at).min(interval(self.limit));
        self.lasted = if has_come { Duration::ZERO } else { self.lasted + gap };
        self.checked_at = now;
    }

    pub(super) fn next_check(&self) -> Option<Instant> {
        self.limit.map(|_| self.checked_at + interval(self.limit))
    }

    /// The limit, if the silence has reached it.
    pub(super) fn exceeded(&self) -> Option<Duration> {
        self.limit.filter(|&limit| self.lasted >= limit)
    }
}

/// A full pipe refuses the byte, and then has enough in it to show that the writer is there.
fn beat(output: BorrowedFd<'_>) {
    let _ = rustix::io::write(output, &[HEARTBEAT]);
}

/// Writes an agent's heartbeats until it exits, also while it waits for a slow file system or a dying rank.
pub(super) fn start_thread(output: BorrowedFd<'_>, limit: Option<Duration>) -> Result<()> {
    let output = output.try_clone_to_owned().map_err(|cause| Error::system("talk to the launcher", cause))?;
    let body = move || {
        loop {
            beat(output.as_fd());
            thread::sleep(interval(limit));
        }
    };
    spawn("unicomm-beat", body).map(|_: thread::JoinHandle<()>| ())
}

/// The process that writes the launcher's heartbeats. It has a session of its own, so that a launcher that is
/// stopped, as by Ctrl-Z, keeps its job. It exits when this is dropped or the launcher dies.
pub(super) struct Heartbeat {
    pid: Pid,
    socket: OwnedFd,
}

impl Heartbeat {
    pub(super) fn start(outputs: &[BorrowedFd<'_>], limit: Option<Duration>) -> Result<Self> {
        let refuse = |cause| Error::system("start the process that sends heartbeats", cause);
        let (socket, launcher) = socket_pair(SocketType::STREAM).map_err(refuse)?;
        let mut kept = Vec::from_iter(outputs.iter().map(AsRawFd::as_raw_fd).chain([launcher.as_raw_fd()]));
        let pid = without_signals(|| {
            // SAFETY: the child neither allocates nor locks, uses only the descriptors in `kept`, and
            // leaves by `_exit`.
            unsafe {
                let pid = libc::fork();
                if pid == 0 {
                    let _ = process::setsid();
                    let _ = rustix::thread::set_name(c"job-heartbeat");
                    close_all_but(&mut kept);
                    let watched = &mut [PollFd::new(&launcher, PollFlags::IN)];
                    while let Ok(false) = poll_until(watched, Some(Instant::now() + interval(limit))) {
                        outputs.iter().copied().for_each(beat);
                    }
                    libc::_exit(0);
                }
                Pid::from_raw(pid.max(0)).ok_or_else(last_errno)
            }
        });
        Ok(Self { pid: pid.map_err(refuse)?, socket })
    }
}

impl Drop for Heartbeat {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        let _ = retry_on_intr(|| process::waitpid(Some(self.pid), WaitOptions::empty()));
    }
}
