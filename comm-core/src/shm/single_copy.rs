//! Reading a peer's private memory through the kernel, in one copy instead of two.
//!
//! A process id can name another process than the peer: the ranks may be in different PID namespaces, or the peer may
//! have died. So each process keeps a random token in private memory, and a read counts only if it finds that too.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Node;

/// Where a rank's process keeps its token, and what that is.
#[repr(C)]
pub(super) struct Token {
    address: AtomicU64,
    value: AtomicU64,
}

impl Token {
    /// Peers read it after the fence that follows.
    pub(super) fn publish(&self, own: &u64) {
        self.address.store(std::ptr::from_ref(own).expose_provenance() as u64, Relaxed);
        self.value.store(*own, Relaxed);
    }
}

impl Node {
    /// Copies `len` bytes from `address` in `rank`'s process. Returns false if the kernel refuses, as
    /// containers and Yama often do, or if the rank is gone; `into` may then hold anything.
    ///
    /// The caller must check afterwards that the rank had not withdrawn its buffer.
    ///
    /// # Safety
    /// `into` is valid for writing `len` bytes.
    pub(crate) unsafe fn read_from(&self, rank: usize, address: u64, into: *mut u8, len: usize) -> bool {
        let Some(process) = self.process_of(rank).filter(|&process| process > 0) else { return false };
        // SAFETY: the caller's promise.
        unsafe { read(process, &self.entry(rank).token, address, into, len) }
    }
}

/// # Safety
/// As for [`Node::read_from`].
unsafe fn read(process: libc::pid_t, token: &Token, address: u64, into: *mut u8, len: usize) -> bool {
    /// The kernel stops short of 2 GiB in one call.
    const LONGEST: usize = 1 << 30;
    let range = |start: *mut u8, len| libc::iovec { iov_base: start.cast(), iov_len: len };
    let theirs = |address: u64, len| range(std::ptr::without_provenance_mut(address as usize), len);
    (0..len).step_by(LONGEST).all(|at| {
        let (step, mut found) = (LONGEST.min(len - at), [0; 8]);
        // The token comes first, so nothing more is read from a process that has no memory there.
        let local = [range(found.as_mut_ptr(), 8), range(into.wrapping_add(at), step)];
        let remote = [theirs(token.address.load(Relaxed), 8), theirs(address + at as u64, step)];
        // SAFETY: the caller vouches for the local range, and the kernel checks the remote ones.
        let read = unsafe { libc::process_vm_readv(process, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        read == 8 + step as isize && u64::from_ne_bytes(found) == token.value.load(Relaxed)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_without_the_token_is_not_taken_for_the_peer() {
        let (own, data, mut copy) = (Box::new(7), [1_u8, 2, 3], [0; 3]);
        let token = Token { address: 0.into(), value: 0.into() };
        token.publish(&own);
        let (process, address) =
            (std::process::id() as libc::pid_t, data.as_ptr().expose_provenance() as u64);
        // SAFETY: `copy` has three bytes.
        let mut is_read = || unsafe { read(process, &token, address, copy.as_mut_ptr(), 3) };
        if !is_read() {
            return eprintln!("skipped: this kernel refuses process_vm_readv");
        }
        token.value.store(8, Relaxed);
        assert!(!is_read());
        assert_eq!(copy, data);
    }
}
