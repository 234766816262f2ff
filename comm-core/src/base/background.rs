//! Keeps threads and outside libraries away from the program's signals.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};

use crate::{Error, Result};

/// Runs `body` with every signal blocked. A thread or process that it starts keeps them blocked.
pub fn without_signals<R>(body: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initializes `all`, and `pthread_sigmask` initializes `before`.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let result = body();
    // SAFETY: `before` was initialized above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    result
}

/// A process, and in the low half how many threads of [`spawn`] are in their bodies there. A fork has none.
static RUNNING: AtomicU64 = AtomicU64::new(0);

fn running_here(word: u64) -> u64 {
    if word >> 32 == u64::from(std::process::id()) { word } else { u64::from(std::process::id()) << 32 }
}

/// Whether the process is known to have no thread but the caller and those of [`spawn`].
pub(crate) fn is_only_thread() -> bool {
    const THREADS: usize = 17;
    let before = RUNNING.load(SeqCst);
    let all = crate::base::system::process_status("self", THREADS).and_then(|count| count.parse().ok());
    all == Some(running_here(before) as u32 + 1) && RUNNING.load(SeqCst) == before
}

/// Starts a thread that takes none of the program's signals.
pub fn spawn<R: Send + 'static>(
    name: &str,
    body: impl FnOnce() -> R + Send + 'static,
) -> Result<JoinHandle<R>> {
    struct Running;
    impl Drop for Running {
        fn drop(&mut self) {
            RUNNING.fetch_sub(1, SeqCst);
        }
    }
    let counted = || {
        let _ = RUNNING.fetch_update(SeqCst, SeqCst, |word| Some(running_here(word) + 1));
        let _running = Running;
        body()
    };
    without_signals(|| thread::Builder::new().name(name.into()).spawn(counted))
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
