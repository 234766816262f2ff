//! Small services of the operating system that launchers and links share.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Makes room for `more` descriptors, raising the soft limit only if it is tight. The error is the
/// hard limit, which has no room.
pub fn reserve_descriptors(more: usize) -> Result<(), u64> {
    /// Room for those that the process has open besides.
    const OTHERS: u64 = 24;
    let (more, limit) = (more as u64, getrlimit(Resource::Nofile));
    let (soft, hard) = (limit.current.unwrap_or(u64::MAX), limit.maximum.unwrap_or(u64::MAX));
    if more > soft / 2 || more + OTHERS > soft {
        let raised = Rlimit { current: Some(soft.saturating_add(more + OTHERS).min(hard)), ..limit };
        let _ = setrlimit(Resource::Nofile, raised);
    }
    if more + OTHERS > hard { Err(hard) } else { Ok(()) }
}

/// Bytes that nobody can guess.
pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    // Requests of up to 256 bytes are never cut short.
    const { assert!(N <= 256) };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))?;
    Ok(bytes)
}

/// A field of `/proc/PROCESS/stat`, counted from the one after the name, which may hold any characters.
pub(crate) fn process_status(process: &str, field: usize) -> Option<String> {
    let status = std::fs::read(format!("/proc/{process}/stat")).ok()?;
    Some(String::from_utf8_lossy(&status).rsplit_once(')')?.1.split_whitespace().nth(field)?.to_owned())
}

/// A number that no other live thread has, and that is cheaper to get than a `ThreadId`.
#[inline]
pub(crate) fn this_thread() -> usize {
    thread_local!(static ANCHOR: u8 = const { 0 });
    ANCHOR.with(|anchor| std::ptr::from_ref(anchor).addr())
}

/// Locks data that a panic cannot leave half changed.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
