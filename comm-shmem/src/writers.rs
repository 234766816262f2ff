//! Holds back the program's other threads while its global variables are moved, so that no write is lost.
//!
//! The pages are made read-only for that moment. A thread that writes one faults, and the handler has it
//! try again until the new pages are in place. A program with one thread gets no handler at all.

use std::ffi::c_int;
use std::fs;
use std::mem::MaybeUninit;
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::time::{Duration, Instant};

use comm_core::internal::without_signals;

/// The program's other threads, by their directories in `/proc`.
pub(crate) struct Writers(Vec<PathBuf>);

/// The longest wait for a thread to get a core.
const PATIENCE: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_micros(200);

/// Only the C library blocks this signal, and only briefly: in a thread that has yet to start, for one.
const LIBC_SIGNAL: c_int = 33;

fn status(thread: &Path, field: &str) -> Option<String> {
    let text = fs::read_to_string(thread.join("status")).ok()?;
    text.lines().find_map(|line| Some(line.strip_prefix(field)?.trim().to_owned()))
}

fn blocks(thread: &Path, signal: c_int) -> bool {
    let mask = status(thread, "SigBlk:").and_then(|digits| u64::from_str_radix(&digits, 16).ok());
    mask.is_some_and(|mask| mask >> (signal - 1) & 1 == 1)
}

/// The nanoseconds for which a thread has run.
fn time_run(thread: &Path) -> Option<u64> {
    fs::read_to_string(thread.join("schedstat")).ok()?.split(' ').next()?.parse().ok()
}

impl Writers {
    /// Call it before the library starts threads of its own.
    pub(crate) fn now() -> Self {
        // SAFETY: this has no requirements.
        let own = unsafe { libc::gettid() }.to_string();
        let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        Self(threads.filter(|thread| thread.file_name() != *own).map(|thread| thread.path()).collect())
    }

    /// Runs `work`, which writes nothing in `pages` and replaces them with writable ones. This thread's
    /// signal handlers wait too.
    pub(crate) fn hold(&self, pages: NonNull<[u8]>, work: &mut dyn FnMut()) {
        extern "C" fn try_again(_: c_int) {
            // SAFETY: a system call with no arguments. A static link binds all calls at load time, so none writes.
            unsafe { libc::sched_yield() };
        }
        let began = Instant::now();
        while self.0.iter().any(|thread| blocks(thread, LIBC_SIGNAL)) && began.elapsed() < PATIENCE {
            std::thread::sleep(PAUSE);
        }
        // A fault would kill a thread that blocks the signal, which is worse than what it guards against.
        if self.0.is_empty() || self.0.iter().any(|thread| blocks(thread, libc::SIGSEGV)) {
            return without_signals(work);
        }
        let (start, mut before) = (pages.as_ptr().cast(), MaybeUninit::uninit());
        // SAFETY: zeros are an action with no flags, the handler touches no memory, and the pages are mapped.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            (action.sa_sigaction, action.sa_flags) = (try_again as *const () as usize, libc::SA_NODEFER);
            libc::sigaction(libc::SIGSEGV, &action, before.as_mut_ptr());
            without_signals(|| {
                libc::mprotect(start, pages.len(), libc::PROT_READ);
                work();
                libc::mprotect(start, pages.len(), libc::PROT_READ | libc::PROT_WRITE);
            });
            self.await_faults();
            libc::sigaction(libc::SIGSEGV, before.as_ptr(), ptr::null_mut());
        }
    }

    /// Waits until no thread can be between a fault and its handler: each sleeps, or has run for a while.
    fn await_faults(&self) {
        let (began, before) = (Instant::now(), Vec::from_iter(self.0.iter().map(|thread| time_run(thread))));
        let is_past = |(thread, before): (&PathBuf, &Option<u64>)| {
            let has_run = time_run(thread).zip(*before).is_some_and(|(now, before)| now > before + 200_000);
            has_run || status(thread, "State:").is_none_or(|state| !state.starts_with(['R', 'D']))
        };
        for thread in self.0.iter().zip(&before) {
            while !is_past(thread) && began.elapsed() < PATIENCE {
                std::thread::sleep(PAUSE);
            }
        }
    }
}
