//! The small exchanges from which the core builds its own collective calls. None is counted.

use bytemuck::Pod;

use super::task::{Folding, Goal, Moving, Pattern, Task};
use super::{Collectives, Signature};
use crate::base::reduce::{Op, Operator, Reduce};
use crate::{Error, Result};

impl Collectives<'_> {
    /// Waits until all ranks have come with the same signature.
    #[inline]
    pub(crate) fn meet(self, signature: Signature) -> Result<()> {
        self.group().check()?;
        match self.group().span {
            // SAFETY: a barrier has no buffers.
            Some(_) => unsafe { self.run_anywhere(signature, Task::Barrier) },
            None => self.exchange(signature, |_| {}, |_, _| {}),
        }
    }

    /// # Safety
    /// The buffers have the blocks that the pattern gives this rank.
    #[inline(never)]
    unsafe fn move_blocks(self, signature: Signature, moving: Moving) -> Result<()> {
        self.group().check()?;
        // SAFETY: the caller's promise.
        unsafe { self.run(signature, Task::Move(moving)) }
    }

    /// Returns every rank's `value`, in rank order.
    pub(crate) fn tell_all<T: Pod>(self, signature: Signature, value: T) -> Result<Vec<T>> {
        let mut all = vec![T::zeroed(); self.group().size()];
        let moving = Moving::new(
            Pattern::AllGather,
            size_of::<T>(),
            (&raw const value).cast(),
            all.as_mut_ptr().cast(),
        );
        // SAFETY: `all` has a block for each rank.
        unsafe { self.move_blocks(signature, moving)? };
        Ok(all)
    }

    /// Copies the root's `data` to every other rank's, which has the same length.
    pub(crate) fn announce(self, signature: Signature, data: &mut [u8], root: usize) -> Result<()> {
        let (len, data) = (data.len(), data.as_mut_ptr());
        // SAFETY: `data` has `len` bytes.
        unsafe { self.move_blocks(signature, Moving::new(Pattern::Broadcast { root }, len, data, data)) }
    }

    /// Returns the root's `data`, whatever its length.
    pub(crate) fn pass_on(self, signature: Signature, data: &[u8], root: usize) -> Result<Vec<u8>> {
        let (mut len, mut data) = (data.len(), data.to_vec());
        self.announce(signature, bytemuck::bytes_of_mut(&mut len), root)?;
        data.resize(len, 0);
        self.announce(signature, &mut data, root).map(|()| data)
    }

    /// Returns the `value` of the rank of this node that has `local_rank`. All ranks have agreed on the call before.
    pub(crate) fn value_of(self, signature: Signature, local_rank: usize, value: u64) -> Result<u64> {
        self.group().check()?;
        // SAFETY: the room is for a word, and aligned for one.
        let write = |room: *mut u8| unsafe { room.cast::<u64>().write(value) };
        self.exchange(signature, write, |round, _| round.payload(local_rank)[0])
    }

    /// Returns to each rank its entry of the root's `all`.
    pub(crate) fn deal<T: Pod>(self, signature: Signature, all: &[T], root: usize) -> Result<T> {
        assert!(self.group().rank != root || all.len() == self.group().size());
        let mut mine = T::zeroed();
        let moving = Moving::new(
            Pattern::Scatter { root },
            size_of::<T>(),
            all.as_ptr().cast(),
            (&raw mut mine).cast(),
        );
        // SAFETY: the root's `all` has an entry for each rank.
        unsafe { self.move_blocks(signature, moving)? };
        Ok(mine)
    }

    pub(crate) fn all_reduce<T: Reduce>(self, signature: Signature, data: &mut [T], op: Op) -> Result<()> {
        let (op, len, data) = (
            Operator::new::<T>(op, self.group().job.simd).over(self.group().size()),
            size_of_val(data),
            data.as_mut_ptr().cast(),
        );
        // SAFETY: `data` has `len` bytes.
        self.group().check().and_then(|()| unsafe {
            self.run(signature, Task::Fold(Folding::new(op, Goal::All, data, data, len)))
        })
    }

    /// Makes one rank's failure the failure of all, so that none is left waiting. Returns `mine` if all ranks succeeded
    /// or this one failed, and otherwise the error of the first that did. The team stays usable.
    pub(crate) fn agree<R>(self, signature: Signature, mine: Result<R>) -> Result<R> {
        self.agree_with(signature, mine, |rank, theirs| {
            let detail = format!("{} failed on rank {rank}: {theirs}", signature.name());
            match theirs {
                Error::OutOfMemory { .. } => Error::OutOfMemory { detail },
                Error::Setting { .. } => theirs,
                _ => comm_bytes::Error::elsewhere(detail).into(),
            }
        })
    }

    /// Likewise, where `blame` makes the error from that rank and its own error.
    pub(crate) fn agree_with<R>(
        self,
        signature: Signature,
        mine: Result<R>,
        blame: impl FnOnce(usize, Error) -> Error,
    ) -> Result<R> {
        let mut first = [if mine.is_ok() { usize::MAX } else { self.group().rank }];
        self.all_reduce(signature, &mut first, Op::Min)?;
        let [rank @ ..usize::MAX] = first else { return mine };
        let fields = mine.as_ref().err().map(Error::to_fields).unwrap_or_default();
        let fields = self.pass_on(signature, fields.join("\0").as_bytes(), rank)?;
        let fields = Vec::from_iter(String::from_utf8_lossy(&fields).split('\0').map(String::from));
        let theirs = Error::from_fields(&fields).unwrap_or_else(|| Error::other(fields.join(" ")));
        mine.and(Err(blame(rank, theirs)))
    }
}
