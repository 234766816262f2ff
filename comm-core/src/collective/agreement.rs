//! The small exchanges from which the core builds its own collective calls. None is counted.

use bytemuck::Pod;

use super::engine::Meeting;
use super::folding::{BuiltIn, Fold, Goal};
use super::moving::{Move, Pattern};
use super::{Call, Signature};
use crate::api::team::Team;
use crate::base::reduce::Op;
use crate::{Error, Result};

impl Team {
    /// Waits until all ranks have come with the same signature.
    #[inline]
    pub(crate) fn meet(&self, signature: Signature) -> Result<()> {
        self.group().check()?;
        if self.spans_nodes() {
            self.run(signature, Meeting)
        } else {
            self.exchange(signature, [0; _], |_| None, |_| {})
        }
    }

    pub(crate) fn synchronize(&self, call: Call) -> Result<()> {
        self.meet(Signature::new(call))
    }

    /// Returns every rank's `value`, in rank order.
    pub(crate) fn tell_all<T: Pod>(&self, signature: Signature, value: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.size()];
        self.gather_bytes(signature, bytemuck::bytes_of(&value), bytemuck::must_cast_slice_mut(&mut all))?;
        Ok(all)
    }

    pub(super) fn gather_bytes(&self, signature: Signature, mine: &[u8], all: &mut [u8]) -> Result<()> {
        assert_eq!(all.len(), self.size() * mine.len());
        self.group().check()?;
        // SAFETY: `all` has a block for each rank, and both outlive the run.
        self.run(signature, unsafe {
            Move::new(self.group(), Pattern::AllGather, mine.len(), mine.as_ptr(), all.as_mut_ptr())
        })
    }

    /// Copies the root's `data` to every other rank's, which has the same length.
    pub(crate) fn announce(&self, signature: Signature, data: &mut [u8], root: usize) -> Result<()> {
        let (pattern, len, data) = (Pattern::Broadcast { root }, data.len(), data.as_mut_ptr());
        self.group().check()?;
        // SAFETY: `data` has `len` bytes and outlives the run.
        self.run(signature, unsafe { Move::new(self.group(), pattern, len, data, data) })
    }

    /// Returns to each rank its entry of the root's `all`.
    pub(crate) fn deal<T: Pod>(&self, signature: Signature, all: &[T], root: usize) -> Result<T> {
        assert!(self.rank() != root || all.len() == self.size());
        self.group().check()?;
        let mut mine = T::zeroed();
        let (pattern, from, into) = (Pattern::Scatter { root }, all.as_ptr().cast(), (&raw mut mine).cast());
        // SAFETY: the root's `all` has an entry for each rank, and both buffers outlive the run.
        self.run(signature, unsafe { Move::new(self.group(), pattern, size_of::<T>(), from, into) })?;
        Ok(mine)
    }

    pub(crate) fn sum_all(&self, signature: Signature, data: &mut [u64]) -> Result<()> {
        let (op, len, data) =
            (BuiltIn::new::<u64>(Op::Sum, self.group()), size_of_val(data), data.as_mut_ptr().cast());
        self.group().check()?;
        // SAFETY: `data` has `len` bytes and outlives the run.
        self.run(signature, unsafe { Fold::new(self.group(), op, Goal::All, data, data, len) })
    }

    /// Returns `mine` if every rank got its share of some memory, and an error on all if any did not.
    pub(crate) fn agree<R>(&self, signature: Signature, mine: Result<R>) -> Result<R> {
        let failed =
            self.tell_all(signature, u8::from(mine.is_err()))?.iter().position(|&failed| failed != 0);
        match (mine, failed) {
            (Ok(_), Some(rank)) => Err(Error::OutOfMemory {
                detail: format!("{} failed on rank {rank}; see its own error", signature.name()),
            }),
            (mine, _) => mine,
        }
    }
}
