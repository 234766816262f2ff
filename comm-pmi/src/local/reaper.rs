//! The reaper: the parent of the ranks, which sees to it that no process outlives the job.
//!
//! A launcher that gets SIGKILL can clean up nothing, and a death signal reaches only its own children.
//! So the ranks belong to this second process, which adopts their orphans, leaves the launcher's process
//! group, and kills all that is below it once its socket to the launcher closes.
//!
//! It is forked from a process that may have threads: [`run_reaper`] must not allocate or take a lock.

use std::ffi::{CStr, c_int};
use std::io::IoSliceMut;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags};
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, Shutdown, SocketType};
use rustix::process::{self, Pid, Signal, WaitId, WaitIdOptions, WaitOptions};

use super::signals;
use super::spawn::{Plan, Refusal, last_errno, send_with, socket_pair};
use super::supervisor::Spawner;
use crate::support::{poll_until, without_signals};

// The reaper's messages are three words: one of these, a rank, and a number.
const STARTED: i32 = 0;
const EXITED: i32 = 1;
const EXEC_REFUSED: i32 = 2;
const SYSTEM_REFUSED: i32 = 3;

pub(super) enum Event {
    /// The next rank, with its connection, then one descriptor for each stream.
    Started(Vec<OwnedFd>),
    Exited(usize, ExitStatus),
    Refused(usize, Refusal),
    /// This host can no longer be reached, with these ranks still running, for this reason.
    HostLost(String, Vec<usize>, String),
    /// The job cannot go on.
    Failed(Error),
    /// The reaper has exited, which in good order is after every process below it.
    Gone,
}

/// The launcher's handle on the reaper. Dropping it ends the job, and waits until it has ended.
pub(super) struct Reaper {
    pid: Pid,
    socket: OwnedFd,
    monitor: Option<OwnedFd>,
}

impl Reaper {
    pub(super) fn start(mut plan: Plan, ranks: usize, forwards_signals: bool) -> Result<Self> {
        let refuse = |cause| Error::system("start the process that keeps the ranks", cause);
        let (socket, reaper_end) = socket_pair(SocketType::SEQPACKET).map_err(refuse)?;
        let monitor = forwards_signals.then(|| socket_pair(SocketType::SEQPACKET));
        let (monitor, monitor_end) = monitor.transpose().map_err(refuse)?.unzip();
        let mut pids = vec![None; ranks];
        let pid = without_signals(|| {
            // SAFETY: the child runs only `run_reaper`, which neither allocates nor locks, and then `_exit`.
            unsafe {
                let pid = libc::fork();
                if pid == 0 {
                    libc::close(socket.as_raw_fd());
                    run_reaper(
                        &mut plan,
                        &mut pids,
                        reaper_end.as_fd(),
                        monitor_end.as_ref().map(AsFd::as_fd),
                    );
                    libc::_exit(0);
                }
                Pid::from_raw(pid.max(0)).ok_or_else(last_errno)
            }
        });
        Ok(Self { pid: pid.map_err(refuse)?, socket, monitor })
    }
}

impl Spawner for Reaper {
    fn next_event(&self) -> Event {
        let mut words = [0i32; 3];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let bytes = &mut [IoSliceMut::new(bytemuck::bytes_of_mut(&mut words))];
        let received = loop {
            match rustix::net::recvmsg(&self.socket, bytes, &mut control, RecvFlags::CMSG_CLOEXEC) {
                // A reaper that exits with a command unread causes one reset, ahead of its last messages.
                Err(Errno::INTR | Errno::CONNRESET) => {}
                received => break received.map_or(0, |received| received.bytes),
            }
        };
        let descriptors = control.drain().flat_map(|message| match message {
            RecvAncillaryMessage::ScmRights(descriptors) => descriptors.collect(),
            _ => Vec::new(),
        });
        let descriptors: Vec<_> = descriptors.collect();
        let ([kind, _, number], rank) = (words, words[1] as usize);
        match kind {
            _ if received == 0 => Event::Gone,
            STARTED if descriptors.len() == number as usize => Event::Started(descriptors),
            STARTED => Event::Refused(rank, Refusal::System(Errno::MFILE)),
            EXITED => Event::Exited(rank, ExitStatus::from_raw(number)),
            EXEC_REFUSED => Event::Refused(rank, Refusal::Exec(Errno::from_raw_os_error(number))),
            _ => Event::Refused(rank, Refusal::System(Errno::from_raw_os_error(number))),
        }
    }

    fn forward(&self, signal: c_int) {
        let mut reached_group = [0];
        if let Some(monitor) = &self.monitor
            && send_with(monitor, &[signal as u8], &[]).is_ok()
            && let deadline = Instant::now() + Duration::from_secs(2)
            && poll_until(&mut [PollFd::new(monitor, PollFlags::IN)], Some(deadline)).unwrap_or(false)
        {
            let _ = rustix::io::read(monitor, &mut reached_group);
        }
        let _ = send_with(&self.socket, &[signal as u8, reached_group[0]], &[]);
    }

    fn end_job(&self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Write);
    }
}

impl AsFd for Reaper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

impl Drop for Reaper {
    fn drop(&mut self) {
        let _ = rustix::net::shutdown(&self.socket, Shutdown::Both);
        let _ = retry_on_intr(|| process::waitpid(Some(self.pid), WaitOptions::empty()));
    }
}

/// The reaper's whole life. Every signal is blocked throughout.
fn run_reaper(
    plan: &mut Plan,
    pids: &mut [Option<Pid>],
    launcher: BorrowedFd<'_>,
    monitor: Option<BorrowedFd<'_>>,
) {
    let tell = |kind, rank: usize, number, descriptors: &[BorrowedFd<'_>]| {
        send_with(launcher, bytemuck::bytes_of(&[kind, rank as i32, number]), descriptors)
    };
    // Under a name of its own, it survives a `killall` of the launcher.
    let _ = rustix::thread::set_name(c"job-reaper");
    let _ = process::set_child_subreaper(Some(process::getpid()));
    signals::reset_all();

    let mut all_started = true;
    for (rank, pid) in pids.iter_mut().enumerate() {
        let started = plan.start(rank).and_then(|started| {
            *pid = Some(started.pid);
            let (mut descriptors, mut count) = ([started.connection.as_fd(); 3], 1);
            for stream in started.streams.iter().flatten() {
                descriptors[count] = stream.as_fd();
                count += 1;
            }
            Ok(tell(STARTED, rank, count as i32, &descriptors[..count])?)
        });
        let _ = match started {
            Ok(()) => continue,
            Err(Refusal::Exec(cause)) => tell(EXEC_REFUSED, rank, cause.raw_os_error(), &[]),
            Err(Refusal::System(cause)) => tell(SYSTEM_REFUSED, rank, cause.raw_os_error(), &[]),
        };
        all_started = false;
        break;
    }
    // The launcher's other descriptors would keep its pipes and sockets from closing.
    // SAFETY: the reaper leaves by `_exit`, so the owners of those descriptors never use them again.
    unsafe { close_all_but(&mut [launcher.as_raw_fd(), monitor.unwrap_or(launcher).as_raw_fd()]) };
    let mut monitor = monitor.and_then(|socket| start_monitor(socket, launcher));
    // SAFETY: this call takes no arguments. Unlike `Pid`, it can say that the leader is out of sight.
    let group = unsafe { libc::getpgrp() };
    let _ = process::setpgid(None, None);

    let mut reap = |pids: &mut [Option<Pid>]| {
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            monitor.take_if(|monitor| *monitor == pid);
            if let Some(rank) = pids.iter().position(|&known| known == Some(pid)) {
                pids[rank] = None;
                let _ = tell(EXITED, rank, status.as_raw(), &[]);
            }
        }
        pids.iter().any(Option::is_some)
    };
    if let Some(exits) = signals::child_exits().filter(|_| all_started) {
        while reap(pids) {
            let mut watched = [PollFd::new(&launcher, PollFlags::IN), PollFd::new(&exits, PollFlags::IN)];
            let _ = poll_until(&mut watched, None);
            let _ = rustix::io::read(&exits, &mut [0; size_of::<libc::signalfd_siginfo>()]);
            let mut command = [0; 2];
            match rustix::net::recv(launcher, &mut command, RecvFlags::DONTWAIT) {
                Ok((2, _)) => pass_on(command[0].into(), (command[1] != 0).then_some(group), pids),
                Err(Errno::AGAIN) => {}
                _ => break,
            }
        }
    }

    // All are stopped before any dies, so that none has time to complain of the others.
    for signal in [Signal::STOP, Signal::KILL] {
        pids.iter().flatten().chain(&monitor).for_each(|&pid| _ = process::kill_process(pid, signal));
    }
    for (rank, pid) in pids.iter().chain([&monitor]).enumerate() {
        let Some(pid) = pid.filter(|&pid| process::test_kill_process(pid).is_ok()) else { continue };
        if let (Ok(Some((_, status))), true) =
            (process::waitpid(Some(pid), WaitOptions::empty()), rank < pids.len())
        {
            let _ = tell(EXITED, rank, status.as_raw(), &[]);
        }
    }
    kill_descendants();
}

/// Sends `signal` to the ranks outside the process group that it has `reached`.
fn pass_on(signal: c_int, reached: Option<libc::pid_t>, pids: &[Option<Pid>]) {
    for pid in pids.iter().flatten().map(|pid| pid.as_raw_pid()) {
        // SAFETY: these take plain numbers. The reaper has not reaped `pid`, so it is still the rank's.
        unsafe {
            if reached != Some(libc::getpgid(pid)) {
                libc::kill(pid, signal);
            }
        }
    }
}

/// Starts the process that, asked about a signal, says whether it got it too. Nobody aims at the monitor,
/// so then the signal went to the whole group, as Ctrl-C does, and the ranks must not get it again.
/// Linux signals the newest members of a group first, so the monitor has it before the launcher asks.
fn start_monitor(socket: BorrowedFd<'_>, launcher: BorrowedFd<'_>) -> Option<Pid> {
    // SAFETY: the reaper has one thread. The child leaves by `_exit`, so nothing closes `launcher` again.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::close(launcher.as_raw_fd());
            let mut signal = [0];
            while rustix::io::read(socket, &mut signal) == Ok(1) {
                let _ = send_with(socket, &[signals::take_pending(signal[0].into()).into()], &[]);
            }
            libc::_exit(0);
        }
        Pid::from_raw(pid.max(0))
    }
}

/// Kills and reaps every process below this one, which must be a subreaper: as each child dies, its own
/// children move up. Only unreaped children are signalled, so a reused process id is never hit.
pub(super) fn kill_descendants() {
    loop {
        match process::wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => continue,
            Ok(None) => {}
            Err(_) => return,
        }
        let mut killed = 0;
        for_each_number_in(c"/proc", |pid| {
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
            let child = Pid::from_raw(pid).filter(|&pid| process::waitid(WaitId::Pid(pid), peek).is_ok());
            killed += child.iter().filter(|&&pid| process::kill_process(pid, Signal::KILL).is_ok()).count();
        });
        if killed == 0 {
            return;
        }
        let _ = process::wait(WaitOptions::empty());
    }
}

fn for_each_number_in(directory: &CStr, mut visit: impl FnMut(i32)) {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let Ok(directory) = rustix::fs::open(directory, flags, Mode::empty()) else { return };
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut entries = RawDir::new(directory, &mut buffer);
    while let Some(Ok(entry)) = entries.next() {
        entry.file_name().to_str().ok().and_then(|name| name.parse().ok()).into_iter().for_each(&mut visit);
    }
}

/// Closes every other descriptor, without allocating.
///
/// # Safety
///
/// The process is a forked child that leaves by `_exit`, and uses none of the others again.
pub(super) unsafe fn close_all_but(kept: &mut [RawFd]) {
    kept.sort_unstable();
    let firsts = [0].into_iter().chain(kept.iter().map(|kept| kept + 1));
    for (first, last) in firsts.zip(kept.iter().map(|kept| kept - 1).chain([RawFd::MAX])) {
        // SAFETY: the caller's promise.
        if first <= last && unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) } != 0 {
            // Before Linux 5.9 there is no `close_range`.
            let mut highest = 0;
            for_each_number_in(c"/proc/self/fd", |descriptor| highest = highest.max(descriptor));
            // SAFETY: as above.
            (first..=last.min(highest)).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
        }
    }
}
