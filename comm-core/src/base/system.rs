//! Small services of the operating system.

use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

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
