//! Starts one rank's process, from the keeper.
//!
//! The keeper is forked from a process that may have threads, so nothing that runs in it may allocate or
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
use super::rank::{DOOR_VARIABLE, ID_VARIABLE, MESSAGE, RANK_VARIABLE, SIZE_VARIABLE, VERSION};
use super::{Launch, binding};

/// Above the descriptors that shell scripts redirect by number.
const LOWEST_DOOR: c_int = 32;

/// The part of a job that runs on one machine.
#[derive(Clone)]
pub(super) struct Share {
    /// Ascending. The keeper knows each by its index here.
    pub(super) ranks: Vec<usize>,
    pub(super) size: usize,
    pub(super) job_id: u32,
}

impl Share {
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

/// What a rank needs between `clone` and `exec`, while it shares the keeper's memory.
struct Birth<'a> {
    plan: &'a Plan,
    index: usize,
    keeper: Pid,
    stdout: BorrowedFd<'a>,
    stderr: BorrowedFd<'a>,
    door: BorrowedFd<'a>,
    refusal: Option<Refusal>,
}

impl Plan {
    pub(super) fn new(
        launch: &Launch,
        share: &Share,
        streams: &[Stream],
        shares_stdin: bool,
    ) -> Result<Self> {
        let to_c = |text: &OsStr| {
            let refuse = |_| Error::invalid("launch", format!("{text:?} contains a NUL byte; remove it"));
            CString::new(text.as_bytes()).map_err(refuse)
        };
        let mut given = launch.variables.clone();
        given.push((SIZE_VARIABLE.into(), share.size.to_string().into()));
        given.push((ID_VARIABLE.into(), share.job_id.to_string().into()));
        // With `UNICOMM_RANKS`, a program that a rank runs would launch a whole job of its own.
        let is_replaced = |name: &OsString| {
            ["UNICOMM_RANKS", RANK_VARIABLE, DOOR_VARIABLE].iter().any(|ours| name == ours)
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
            ranks: share.ranks.clone(),
            program: to_c(&launch.program)?,
            arguments: pointers(0, &arguments),
            environment: pointers(2, &variables),
            // `execvpe` copies the argument list onto the stack to run a script that has no `#!`.
            stack: Vec::with_capacity((256 << 10) / 16 + arguments.len()),
            _strings: [arguments, variables],
            cpus: if launch.settings.bind { binding::plan(share.ranks.len()) } else { Vec::new() },
            descriptor_limit: rustix::process::getrlimit(Resource::Nofile),
            streams: streams.to_vec(),
            shares_stdin,
        })
    }

    pub(super) fn start(&mut self, index: usize) -> Result<Started, Refusal> {
        let (connection, door) = connection_behind_door()?;
        let (stdout, rank_stdout) = open_stream(self.streams[0])?;
        let (stderr, rank_stderr) = self.streams.get(1).copied().map(open_stream).transpose()?.unzip();

        let (mut rank_text, mut door_text) = ([0u8; 96], [0u8; 96]);
        let inode = rustix::fs::fstat(&door)?.st_ino;
        let _ = write!(&mut rank_text[..], "{RANK_VARIABLE}={}", self.ranks[index]);
        let _ = write!(&mut door_text[..], "{DOOR_VARIABLE}={VERSION}:{}:{inode}", door.as_raw_fd());
        self.environment[..2].copy_from_slice(&[rank_text.as_ptr().cast(), door_text.as_ptr().cast()]);

        let top = self.stack.spare_capacity_mut().as_mut_ptr_range().end;
        let mut birth = Birth {
            plan: self,
            index,
            keeper: rustix::process::getpid(),
            stdout: rank_stdout.as_fd(),
            stderr: rank_stderr.as_ref().unwrap_or(&rank_stdout).as_fd(),
            door: door.as_fd(),
            refusal: None,
        };
        let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;
        // SAFETY: the child runs on a stack of its own, and `CLONE_VFORK` suspends the keeper, which has
        // one thread and no signal handlers, until the child is done with the memory that they share.
        let pid = unsafe { libc::clone(become_rank, top.cast(), flags, (&raw mut birth).cast()) };
        let pid = Pid::from_raw(pid.max(0)).ok_or_else(last_errno)?;
        birth.refusal.map_or(Ok(Started { pid, connection, streams: [Some(stdout), stderr] }), Err)
    }
}

extern "C" fn become_rank(birth: *mut c_void) -> c_int {
    // SAFETY: `start` passes its `Birth`, and does not run until this process has called `exec` or exited.
    let birth = unsafe { &mut *birth.cast::<Birth<'_>>() };
    birth.refusal = Some(birth.execute().unwrap_err());
    127
}

impl Birth<'_> {
    fn execute(&self) -> Result<std::convert::Infallible, Refusal> {
        let plan = self.plan;
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        if rustix::process::getppid() != Some(self.keeper) {
            return Err(Errno::SRCH.into());
        }
        if plan.ranks[self.index] != 0 || !plan.shares_stdin {
            let nothing = rustix::fs::open(c"/dev/null", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
            rustix::stdio::dup2_stdin(nothing)?;
        }
        rustix::stdio::dup2_stdout(self.stdout)?;
        rustix::stdio::dup2_stderr(self.stderr)?;
        rustix::io::fcntl_setfd(self.door, FdFlags::empty())?;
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

/// The launcher's end of a new connection, and a door in which the rank's end waits.
fn connection_behind_door() -> Result<(OwnedFd, OwnedFd), Errno> {
    let (connection, rank_end) = socket_pair(SocketType::STREAM)?;
    let (inside, door) = socket_pair(SocketType::STREAM)?;
    send_with(inside, MESSAGE, &[rank_end.as_fd()])?;
    Ok((connection, rustix::io::fcntl_dupfd_cloexec(&door, LOWEST_DOOR).unwrap_or(door)))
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
