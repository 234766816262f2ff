//! Keeps threads and outside libraries away from the program's signals.

use std::cell::OnceCell;
use std::mem::MaybeUninit;
use std::path::PathBuf;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Linux never sends this signal. A thread that blocks all others is one that began [`without_signals`].
const MARK: libc::c_int = libc::SIGSTKFLT;

/// Runs `body` with every signal blocked. A thread or process that it starts keeps them blocked.
pub fn without_signals<R>(body: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initializes `all`, and `pthread_sigmask` initializes `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::sigdelset(all.as_mut_ptr(), MARK);
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = body();
    // SAFETY: `before` was initialized above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

thread_local! {
    /// In a rank that is a thread: how many such its job has running, with the thread that waits for them.
    pub(crate) static RANK_THREADS: OnceCell<Arc<AtomicUsize>> = const { OnceCell::new() };
}

/// Whether the caller is known to be the only thread that runs its rank's program. Those that began [`without_signals`]
/// are unicomm's or a library's.
pub(crate) fn is_only_thread() -> bool {
    let expected = || RANK_THREADS.try_with(|count| count.get().map_or(1, |count| count.load(SeqCst))).ok();
    let is_programs = |task: &PathBuf| {
        let blocked = std::fs::read(task.join("status")).ok().and_then(|status| {
            let status = String::from_utf8_lossy(&status);
            u64::from_str_radix(status.split_once("SigBlk:")?.1.split_whitespace().next()?, 16).ok()
        });
        let blocks = |signal: libc::c_int| blocked.is_some_and(|mask| mask >> (signal - 1) & 1 == 1);
        blocks(MARK) || ![libc::SIGILL, libc::SIGPWR, libc::SIGRTMAX()].into_iter().all(blocks)
    };
    let (Some(before), Ok(tasks)) = (expected(), std::fs::read_dir("/proc/self/task")) else { return false };
    let tasks = tasks.map(|task| task.map(|task| task.path()).unwrap_or_default());
    is_programs(&"/proc/thread-self".into())
        && tasks.filter(is_programs).take(before + 1).count() == before
        && expected() == Some(before)
}

/// Makes a thread of [`spawn`] count as one of the program's, since it runs the program's code.
pub(crate) fn count_as_programs() {
    let mut all = MaybeUninit::uninit();
    // SAFETY: `sigfillset` initializes `all`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), ptr::null_mut());
    }
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn<R: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> R + Send + 'static,
) -> Result<JoinHandle<R>> {
    without_signals(|| thread::Builder::new().name(name.into()).spawn(body))
        .map_err(|cause| Error::system(format!("start the thread {name}"), cause))
}

/// Lets this thread, when it wakes, take the core from one that computes. It asks for the shortest time slice, which
/// Linux heeds from 6.12 on. Otherwise it would wait for the end of the other's slice.
pub(crate) fn run_promptly() {
    const SHORTEST_SLICE_IN_NANOSECONDS: u64 = 100_000;
    // SAFETY: zeros are valid attributes, and the kernel is told their size. Both calls are about this thread.
    unsafe {
        let mut attributes: libc::sched_attr = std::mem::zeroed();
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size_of_val(&attributes), 0) == 0 {
            attributes.sched_runtime = SHORTEST_SLICE_IN_NANOSECONDS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
