//! Reading a peer's private memory through the kernel, in one copy instead of two.

use super::Node;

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
        let mut done = 0;
        while done < len {
            // The kernel stops short of 2 GiB in one call.
            let step = (len - done).min(1 << 30);
            let local = libc::iovec { iov_base: into.wrapping_add(done).cast(), iov_len: step };
            let remote = libc::iovec { iov_base: (address as usize + done) as *mut _, iov_len: step };
            // SAFETY: the caller vouches for the local range, and the kernel checks the remote one.
            match unsafe { libc::process_vm_readv(process, &local, 1, &remote, 1, 0) } {
                read @ 1.. => done += read as usize,
                _ => return false,
            }
        }
        // Had the rank died meanwhile, its number could have gone to another process.
        self.process_of(rank) == Some(process)
    }
}
