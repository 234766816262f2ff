//! Signals in the launcher and its reaper. A process that stays a rank never comes here.

use std::ffi::{c_int, c_void};
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};

use comm_core::{Error, Result};
use libc::{SIG_DFL, SIG_IGN, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, sighandler_t};
use rustix::pipe::PipeFlags;

/// Signals that ask the job to end.
pub(super) const ENDING: [c_int; 4] = [SIGINT, SIGTERM, SIGHUP, SIGQUIT];

/// Signals that are only passed on. Batch systems use them to ask for a checkpoint.
const PASSING: [c_int; 2] = [SIGUSR1, SIGUSR2];

/// The pipe into which the handler writes. It is stored before the system call that installs the handler.
static PIPE: AtomicI32 = AtomicI32::new(-1);

/// Whether Ctrl-C was typed. It is stored before the write to the pipe, and loaded after the read.
static WAS_TYPED: AtomicBool = AtomicBool::new(false);

/// The signals that this process has got, as a readable descriptor. A handler fills it, not a signalfd,
/// because a program that `init` turns into the launcher may have threads that do not block them.
pub(super) struct Signals {
    pipe: OwnedFd,
    /// Put back on drop.
    earlier: Vec<(c_int, libc::sigaction)>,
}

impl Signals {
    pub(super) fn catch() -> Result<Self> {
        extern "C" fn note(signal: c_int, details: &libc::siginfo_t, _: *mut c_void) {
            WAS_TYPED.fetch_or(signal == SIGINT && details.si_code == libc::SI_KERNEL, Ordering::Relaxed);
            // SAFETY: `write` may be called in a handler, and `errno` is this thread's.
            unsafe {
                let errno = *libc::__errno_location();
                libc::write(PIPE.load(Ordering::Relaxed), [signal as u8].as_ptr().cast(), 1);
                *libc::__errno_location() = errno;
            }
        }
        let (reading, writing) = rustix::pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)
            .map_err(|cause| Error::system("make the launcher's pipe for signals", cause))?;
        PIPE.store(writing.into_raw_fd(), Ordering::Relaxed);
        // One that is ignored, as under `nohup`, stays ignored here and in the ranks.
        let earlier = ENDING.into_iter().chain(PASSING).map(|signal| (signal, action_of(signal)));
        let earlier = Vec::from_iter(earlier.filter(|(_, action)| action.sa_sigaction != SIG_IGN));
        for &(signal, _) in &earlier {
            set_handler(signal, note as *const () as sighandler_t);
        }
        Ok(Self { pipe: reading, earlier })
    }

    pub(super) fn next(&self) -> Option<c_int> {
        let mut signal = [0];
        (rustix::io::read(&self.pipe, &mut signal) == Ok(1)).then_some(signal[0].into())
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        for (signal, action) in &self.earlier {
            // SAFETY: the program installed this action itself.
            unsafe { libc::sigaction(*signal, action, ptr::null_mut()) };
        }
    }
}

pub(super) fn was_typed() -> bool {
    WAS_TYPED.load(Ordering::Relaxed)
}

/// Dies of Ctrl-C, if it was typed. A shell leaves its loop or script only for a command that did.
pub(super) fn die_if_typed() {
    if was_typed() {
        set_handler(SIGINT, SIG_DFL);
        let _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::INT);
    }
}

fn action_of(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid `sigaction`, and this call changes nothing else.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action
    }
}

fn set_handler(signal: c_int, handler: sighandler_t) {
    // SAFETY: callers pass `SIG_DFL` or a handler of three arguments that is safe at any moment.
    unsafe {
        let sa_flags = libc::SA_RESTART | libc::SA_SIGINFO;
        let action = libc::sigaction { sa_sigaction: handler, sa_flags, ..mem::zeroed() };
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

fn set_of(signal: c_int) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: zeros are a valid, empty set.
    unsafe {
        libc::sigaddset(set.as_mut_ptr(), signal);
        set.assume_init()
    }
}

/// Gives the reaper the handling that ranks should inherit. Rust ignores SIGPIPE, which programs do not
/// expect, and ignoring SIGCHLD would lose the ranks' statuses.
pub(super) fn reset_all() {
    for signal in 1..=libc::SIGRTMAX() {
        let handler = action_of(signal).sa_sigaction;
        if handler != SIG_DFL && (handler != SIG_IGN || [libc::SIGPIPE, libc::SIGCHLD].contains(&signal)) {
            set_handler(signal, SIG_DFL);
        }
    }
}

/// A descriptor that is readable when a child has changed state. SIGCHLD must be blocked.
pub(super) fn child_exits() -> Option<OwnedFd> {
    // SAFETY: the set is valid, and nothing else owns the new descriptor.
    unsafe {
        let exits = libc::signalfd(-1, &set_of(libc::SIGCHLD), libc::SFD_CLOEXEC | libc::SFD_NONBLOCK);
        (exits >= 0).then(|| OwnedFd::from_raw_fd(exits))
    }
}

/// Whether the blocked `signal` was pending, which it no longer is.
pub(super) fn take_pending(signal: c_int) -> bool {
    // SAFETY: the pointers are valid or null, and zeros are a valid time.
    unsafe { libc::sigtimedwait(&set_of(signal), ptr::null_mut(), &mem::zeroed()) == signal }
}

pub(super) fn name_of(signal: c_int) -> String {
    let name = match signal {
        SIGHUP => "SIGHUP",
        SIGINT => "SIGINT",
        SIGQUIT => "SIGQUIT",
        libc::SIGILL => "SIGILL",
        libc::SIGTRAP => "SIGTRAP",
        libc::SIGABRT => "SIGABRT",
        libc::SIGBUS => "SIGBUS",
        libc::SIGFPE => "SIGFPE",
        libc::SIGKILL => "SIGKILL",
        SIGUSR1 => "SIGUSR1",
        libc::SIGSEGV => "SIGSEGV",
        SIGUSR2 => "SIGUSR2",
        libc::SIGPIPE => "SIGPIPE",
        libc::SIGALRM => "SIGALRM",
        SIGTERM => "SIGTERM",
        libc::SIGXCPU => "SIGXCPU",
        libc::SIGXFSZ => "SIGXFSZ",
        libc::SIGSYS => "SIGSYS",
        _ => return format!("signal {signal}"),
    };
    format!("signal {signal} ({name})")
}
