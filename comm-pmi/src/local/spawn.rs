//! Starts one rank's process, from the reaper.
//!
//! The reaper is forked from a process that may have threads, so nothing that runs in it may allocate or
//! take a lock. [`Plan::new`] runs in the launcher and prepares all that [`Plan::start`] needs.

use std::env;
use std::ffi::{CString, OsStr, OsString, c_char, c_int, c_void};
use std::io::{IoSlice, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::ptr;

use comm_core::{Error, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, FdFlags};
use rustix::net::{
    AddressFamily, SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketFlags, SocketType,
};
use rustix::pipe::PipeFlags;
use rustix::process::{Pid, Resource, Rlimit, Signal};
use rustix::thread::CpuSet;

use super::output::{Size, Stream};
use super::rank::{ID_VARIABLE, MESSAGE, RANK_VARIABLE, SIZE_VARIABLE, SOCKET_VARIABLE, VERSION};
use super::{Launch, binding};

/// Above the descriptors that shell scripts redirect by number.
const LOWEST_HANDOFF: c_int = 32;

/// The part of a job that runs on one machine.
#[derive(Clone)]
pub(super) struct Placement {
    /// Ascending. The reaper knows each by its index here.
    pub(super) ranks: Vec<usize>,
    pub(super) size: usize,
    pub(super) job_id: u32,
}

impl Placement {
    pub(super) fn all(size: usize) -> Self {
        Self { ranks: (0..size).collect(), size, job_id: std::process::id() }
    }
}

pub(super) struct Plan {
    ranks: Vec<usize>,
    program: CString,
    /// Null-terminated, and pointing into `_strings`.
    arguments: Vec<*const c_char>,
    /// Likewise, after two places for the variables that differ between ranks.
    environment: Vec<*const c_char>,
    _strings: [Vec<CString>; 2],
    cpus: Vec<CpuSet>,
    descriptor_limit: Rlimit,
    /// Where stdout and stderr end up; with one entry, both go there.
    streams: Vec<Stream>,
    shares_stdin: bool,
    /// What a rank runs on between `clone` and `exec`.
    stack: Vec<u128>,
}

/// A rank that runs, and the launcher's ends of its connection and streams.
pub(super) struct Started {
    pub(super) pid: Pid,
    pub(super) connection: OwnedFd,
    pub(super) streams: [Option<OwnedFd>; 2],
}

pub(super) enum Refusal {
    Exec(Errno),
    System(Errno),
}

impl From<Errno> for Refusal {
    fn from(cause: Errno) -> Self {
        Self::System(cause)
    }
}

/// What a rank needs between `clone` and `exec`, while it shares the reaper's memory.
struct ChildSetup<'a> {
    plan: &'a Plan,
    index: usize,
    reaper: Pid,
    stdout: BorrowedFd<'a>,
    stderr: BorrowedFd<'a>,
    handoff: BorrowedFd<'a>,
    refusal: Option<Refusal>,
}

impl Plan {
    pub(super) fn new(
        launch: &Launch,
        placement: &Placement,
        streams: &[Stream],
        shares_stdin: bool,
    ) -> Result<Self> {
        let to_c = |text: &OsStr| {
            let refuse = |_| Error::invalid("launch", format!("{text:?} contains a NUL byte; remove it"));
            CString::new(text.as_bytes()).map_err(refuse)
        };
        let mut given = launch.variables.clone();
        given.push((SIZE_VARIABLE.into(), placement.size.to_string().into()));
        given.push((ID_VARIABLE.into(), placement.job_id.to_string().into()));
        // With `UNICOMM_RANKS`, a program that a rank runs would launch a whole job of its own.
        let is_replaced = |name: &OsString| {
            ["UNICOMM_RANKS", RANK_VARIABLE, SOCKET_VARIABLE].iter().any(|ours| name == ours)
                || given.iter().any(|(ours, _)| name == ours)
        };
        let variables = (env::vars_os().filter(|(name, _)| !is_replaced(name)).chain(given.iter().cloned()))
            .map(|(name, value)| to_c(&[name, value].join(OsStr::new("="))))
            .collect::<Result<Vec<_>>>()?;
        let arguments = launch.arguments.iter().map(|text| to_c(text)).collect::<Result<Vec<_>>>()?;
        let pointers = |skip: usize, strings: &[CString]| {
            let strings = strings.iter().map(|string| string.as_ptr());
            std::iter::repeat_n(ptr::null(), skip).chain(strings).chain([ptr::null()]).collect()
        };
        Ok(Self {
            ranks: placement.ranks.clone(),
            program: to_c(&launch.program)?,
            arguments: pointers(0, &arguments),
            environment: pointers(2, &variables),
            // `execvpe` copies the argument list onto the stack to run a script that has no `#!`.
            stack: Vec::with_capacity((256 << 10) / 16 + arguments.len()),
            _strings: [arguments, variables],
            cpus: if launch.settings.bind { binding::plan(placement.ranks.len()) } else { Vec::new() },
            descriptor_limit: rustix::process::getrlimit(Resource::Nofile),
            streams: streams.to_vec(),
            shares_stdin,
        })
    }

    pub(super) fn start(&mut self, index: usize) -> Result<Started, Refusal> {
        let (connection, handoff) = connection_and_handoff()?;
        let (stdout, rank_stdout) = open_stream(self.streams[0])?;
        let (stderr, rank_stderr) = self.streams.get(1).copied().map(open_stream).transpose()?.unzip();

        let (mut rank_text, mut handoff_text) = ([0u8; 96], [0u8; 96]);
        let inode = rustix::fs::fstat(&handoff)?.st_ino;
        let _ = write!(&mut rank_text[..], "{RANK_VARIABLE}={}", self.ranks[index]);
        let _ = write!(&mut handoff_text[..], "{SOCKET_VARIABLE}={VERSION}:{}:{inode}", handoff.as_raw_fd());
        self.environment[..2].copy_from_slice(&[rank_text.as_ptr().cast(), handoff_text.as_ptr().cast()]);

        let top = self.stack.spare_capacity_mut().as_mut_ptr_range().end;
        let mut setup = ChildSetup {
            plan: self,
            index,
            reaper: rustix::process::getpid(),
            stdout: rank_stdout.as_fd(),
            stderr: rank_stderr.as_ref().unwrap_or(&rank_stdout).as_fd(),
            handoff: handoff.as_fd(),
            refusal: None,
        };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the child runs on a stack of its own, and `CLONE_VFORK` suspends the reaper, which has
        // one thread and no signal handlers, until the child is done with the memory that they share.
        let pid = unsafe { libc::clone(become_rank, top.cast(), flags, (&raw mut setup).cast()) };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(last_errno)?;
        setup.refusal.map_or(Ok(Started { pid, connection, streams: [Some(stdout), stderr] }), Err)
    }
}

extern "C" fn become_rank(setup: *mut c_void) -> c_int {
    // SAFETY: `start` passes its `ChildSetup`, and is suspended until this process calls `exec` or exits.
    let setup = unsafe { &mut *setup.cast::<ChildSetup<'_>>() };
    setup.refusal = Some(setup.execute().unwrap_err());
    127
}

impl ChildSetup<'_> {
    fn execute(&self) -> Result<std::convert::Infallible, Refusal> {
        let plan = self.plan;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if rustix::process::getppid() != Some(self.reaper) {
            return Err(Errno::SRCH.into());
        }
        if plan.ranks[self.index] != 0 || !plan.shares_stdin {
            let nothing = rustix::fs::open(c"/dev/null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::stdio::dup2_stdin(nothing)?;
        }
        rustix::stdio::dup2_stdout(self.stdout)?;
        rustix::stdio::dup2_stderr(self.stderr)?;
        rustix::io::fcntl_setfd(self.handoff, FdFlags::empty())?;
        rustix::process::setrlimit(Resource::Nofile, plan.descriptor_limit)?;
        if let Some(cpus) = plan.cpus.get(self.index) {
            // Only speed depends on it, and some sandboxes refuse it.
            let _ = rustix::thread::sched_setaffinity(None, cpus);
        }
        let mut none = MaybeUninit::uninit();
        // SAFETY: `sigemptyset` initializes the set, and both lists are null-terminated lists of C strings.
        unsafe {
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), ptr::null_mut());
            libc::execvpe(plan.program.as_ptr(), plan.arguments.as_ptr(), plan.environment.as_ptr());
        }
        Err(Refusal::Exec(last_errno()))
    }
}

pub(super) fn last_errno() -> Errno {
    Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::INVAL)
}

pub(super) fn socket_pair(kind: SocketType) -> Result<(OwnedFd, OwnedFd), Errno> {
    rustix::net::socketpair(AddressFamily::UNIX, kind, SocketFlags::CLOEXEC, None)
}

/// Sends one message with up to three descriptors.
pub(super) fn send_with(
    socket: impl AsFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd<'_>],
) -> Result<(), Errno> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !descriptors.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(descriptors));
    }
    let mut send =
        || rustix::net::sendmsg(&socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL);
    rustix::io::retry_on_intr(&mut send).map(drop)
}

/// The launcher's end of a new connection, and a handoff socket in which the rank's end waits.
fn connection_and_handoff() -> Result<(OwnedFd, OwnedFd), Errno> {
    let (connection, rank_end) = socket_pair(SocketType::STREAM)?;
    let (inside, handoff) = socket_pair(SocketType::STREAM)?;
    send_with(inside, MESSAGE, &[rank_end.as_fd()])?;
    Ok((connection, rustix::io::fcntl_dupfd_cloexec(&handoff, LOWEST_HANDOFF).unwrap_or(handoff)))
}

/// The reading and the writing end of a rank's stream. On its way to a terminal it is a terminal too, so
/// that programs keep their colours, progress bars and line buffering.
fn open_stream(stream: Stream) -> Result<(OwnedFd, OwnedFd), Errno> {
    let terminal = stream.terminal().and_then(open_terminal);
    terminal.map_or_else(|| rustix::pipe::pipe_with(PipeFlags::CLOEXEC), Ok)
}

fn open_terminal([ws_row, ws_col]: Size) -> Option<(OwnedFd, OwnedFd)> {
    use rustix::termios::{OptionalActions, Winsize, tcgetattr, tcsetattr, tcsetwinsize};
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let master = rustix::fs::open(c"/dev/ptmx", flags, Mode::empty()).ok()?;
    rustix::pty::unlockpt(&master).ok()?;
    // SAFETY: this request takes flags by value, and returns a new descriptor or -1.
    let peer = unsafe { libc::ioctl(master.as_raw_fd(), libc::TIOCGPTPEER, flags.bits()) };
    // SAFETY: nothing else owns the new descriptor.
    let peer = (peer >= 0).then(|| unsafe { OwnedFd::from_raw_fd(peer) })?;
    // The real terminal translates line ends, so this one must pass every byte as it is.
    let mut modes = tcgetattr(&peer).ok()?;
    modes.make_raw();
    tcsetattr(&peer, OptionalActions::Now, &modes).ok()?;
    let _ = tcsetwinsize(&peer, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 });
    Some((master, peer))
}
