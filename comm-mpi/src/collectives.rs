//! The collectives. Each begins with the ranks comparing their arguments, because MPI leaves a
//! disagreement undefined, and a library may then write past a buffer.

use std::ffi::{c_int, c_void};
use std::ptr;

use bytemuck::{Pod, must_cast_slice, must_cast_slice_mut};
use comm_core::internal::agreement::{Call, Signature, mismatch};
use comm_core::{Error, Op, Result};

use crate::Communicator;
use crate::number::{self, Number};
use crate::raw::Handle;
use crate::runtime::Access;
use crate::transfer::Transfer;

/// The most that a collective in rounds passes in one call, which also bounds the copies that it makes.
const ROUND_BYTES: usize = 64 << 20;

/// A call that moves `data`. As a one-element array, its type is compared by size alone.
fn moving<T: Pod>(call: Call, data: &[T]) -> Signature {
    Signature::of::<[T; 1]>(call, data.len())
}

impl Communicator {
    /// Waits for every rank.
    ///
    /// This and every other collective gives [`Error::Mismatch`] on all ranks if they disagree on its kind,
    /// length, element size, operator or root. No buffer has changed, and the communicator stays usable.
    pub fn barrier(&self) -> Result<()> {
        // No rank has the result of the comparison before every rank has begun it.
        self.agree(Signature::new(Call::Barrier), Ok(())).map(drop)
    }

    /// Copies the `data` of `root` to every rank.
    pub fn broadcast<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        let mpi = self.agree_with_root(moving(Call::Broadcast, data), Some(root), Ok(()))?;
        must_cast_slice_mut::<T, u8>(data).chunks_mut(ROUND_BYTES).try_for_each(|block| {
            let (data, count) = (block.as_mut_ptr().cast(), block.len() as c_int);
            // SAFETY: the block has this many bytes on every rank.
            let code =
                unsafe { mpi.functions.bcast(data, count, mpi.constants.byte, root as c_int, self.handle) };
            mpi.check("MPI_Bcast", code)
        })
    }

    /// Combines the ranks' `data`, element by element, into that of `root`. The others' is unchanged.
    pub fn reduce<T: Number>(&self, data: &mut [T], op: Op, root: usize) -> Result<()> {
        self.fold(Call::Reduce, data, op, Some(root))
    }

    /// Combines the ranks' `data`, element by element, and gives every rank the result.
    pub fn all_reduce<T: Number>(&self, data: &mut [T], op: Op) -> Result<()> {
        self.fold(Call::AllReduce, data, op, None)
    }

    /// Lays every rank's `mine` end to end in the `all` of `root`. Elsewhere `all` is ignored.
    pub fn gather<T: Pod>(&self, mine: &[T], all: &mut [T], root: usize) -> Result<()> {
        self.collect(Call::Gather, mine, all, Some(root))
    }

    /// Deals the `all` of `root` out in equal parts, in rank order. Elsewhere `all` is ignored.
    pub fn scatter<T: Pod>(&self, all: &[T], mine: &mut [T], root: usize) -> Result<()> {
        let Some(mpi) = self.agree_on_parts(Call::Scatter, mine, all, Some(root))? else { return Ok(()) };
        let deal = |all: &[u8], mine: &mut [u8]| {
            let (count, byte) = (mine.len() as c_int, mpi.constants.byte);
            let (all, mine) = (all.as_ptr().cast(), mine.as_mut_ptr().cast());
            // SAFETY: every rank has room for this many bytes, and the root has as many for each.
            let code = unsafe {
                mpi.functions.scatter(all, count, byte, mine, count, byte, root as c_int, self.handle)
            };
            mpi.check("MPI_Scatter", code)
        };
        let all: &[u8] = if root == self.rank() { must_cast_slice(all) } else { &[] };
        let (part_bytes, mine) = (size_of_val(mine), must_cast_slice_mut::<T, u8>(mine));
        let Some(step) = self.step(part_bytes) else { return deal(all, mine) };
        let mut staging = Vec::new();
        mine.chunks_mut(step).enumerate().try_for_each(|(round, piece)| {
            staging.clear();
            all.chunks(part_bytes)
                .for_each(|part| staging.extend_from_slice(&part[round * step..][..piece.len()]));
            deal(&staging, piece)
        })
    }

    /// Lays every rank's `mine` end to end in every rank's `all`.
    pub fn all_gather<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        self.collect(Call::AllGather, mine, all, None)
    }

    fn collect<T: Pod>(&self, call: Call, mine: &[T], all: &mut [T], root: Option<usize>) -> Result<()> {
        let Some(mpi) = self.agree_on_parts(call, mine, all, root)? else { return Ok(()) };
        let collect = |mine: &[u8], all: &mut [u8]| {
            let (count, byte, comm) = (mine.len() as c_int, mpi.constants.byte, self.handle);
            let (mine, all) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
            // SAFETY: every rank has this many bytes, and each that receives has room for them from all.
            unsafe {
                match root.map(|root| root as c_int) {
                    Some(root) => mpi.check(
                        "MPI_Gather",
                        mpi.functions.gather(mine, count, byte, all, count, byte, root, comm),
                    ),
                    None => mpi.check(
                        "MPI_Allgather",
                        mpi.functions.allgather(mine, count, byte, all, count, byte, comm),
                    ),
                }
            }
        };
        let receives = root.is_none_or(|root| root == self.rank());
        let all: &mut [u8] = if receives { must_cast_slice_mut(all) } else { &mut [] };
        let mine: &[u8] = must_cast_slice(mine);
        let Some(step) = self.step(mine.len()) else { return collect(mine, all) };
        let mut staging = vec![0; step * self.size()];
        mine.chunks(step).enumerate().try_for_each(|(round, piece)| {
            collect(piece, &mut staging)?;
            for (part, arrived) in all.chunks_mut(mine.len()).zip(staging.chunks(piece.len())) {
                part[round * step..][..piece.len()].copy_from_slice(arrived);
            }
            Ok(())
        })
    }

    /// How much of each rank's part moves in a round, if the whole is too long for one call. A long
    /// datatype would not do: MPICH 4.0 crashes in collectives on them.
    fn step(&self, part_bytes: usize) -> Option<usize> {
        (part_bytes.saturating_mul(self.size()) > c_int::MAX as usize)
            .then(|| ROUND_BYTES.div_ceil(self.size()))
    }

    fn fold<T: Number>(&self, call: Call, data: &mut [T], op: Op, root: Option<usize>) -> Result<()> {
        let (name, signature) = (call.name(), Signature::of::<T>(call, data.len()).op(Some(op)));
        let predefined =
            number::predefined(&self.user.runtime().api.constants, op).filter(|_| T::supports(op));
        let predefined = predefined.ok_or_else(|| match op {
            Op::Avg => Error::invalid(name, "MPI has no Avg; use Sum and divide, or call it on a team"),
            _ => Error::invalid(name, format!("{} has no {op}", T::NAME)),
        });
        let mpi = self.agree_with_root(signature, root, predefined.clone().map(drop))?;

        let (mut operator, replacement) = (predefined?, T::replacement(op));
        if let Some(function) = replacement {
            // SAFETY: the function is for `T`, and is used with `T` alone.
            mpi.check("MPI_Op_create", unsafe { mpi.functions.op_create(function, 1, &mut operator) })?;
        }
        let mut blocks = data.chunks_mut(ROUND_BYTES / size_of::<T>());
        let outcome = blocks.try_for_each(|block| self.fold_block(&mpi, block, operator, root));
        if replacement.is_some() {
            // SAFETY: it was made above, and its calls are over.
            _ = unsafe { mpi.functions.op_free(&mut operator) };
        }
        outcome
    }

    fn fold_block<T: Number>(
        &self,
        mpi: &Access,
        block: &mut [T],
        op: Handle,
        root: Option<usize>,
    ) -> Result<()> {
        let (count, datatype) = (block.len() as c_int, T::datatype(&mpi.constants));
        let (in_place, data) = (mpi.constants.in_place as *const c_void, block.as_mut_ptr().cast::<c_void>());
        let Some(root) = root else {
            // SAFETY: the block has this many elements of this type on every rank.
            let code = unsafe { mpi.functions.allreduce(in_place, data, count, datatype, op, self.handle) };
            return mpi.check("MPI_Allreduce", code);
        };
        // MPICH 4.0 crashes on `MPI_IN_PLACE` at a root other than 0.
        let copy = (root == self.rank()).then(|| block.to_vec());
        let data = block.as_mut_ptr().cast::<c_void>();
        let (mine, result) =
            copy.as_ref().map_or((data.cast_const(), ptr::null_mut()), |copy| (copy.as_ptr().cast(), data));
        // SAFETY: likewise.
        mpi.check("MPI_Reduce", unsafe {
            mpi.functions.reduce(mine, result, count, datatype, op, root as c_int, self.handle)
        })
    }

    /// Agrees on a call in which `all` has a part like `mine` for each rank. Gives `None` if the parts are
    /// empty: an empty slice of bytes has the address 1, which some libraries take for `MPI_IN_PLACE`.
    fn agree_on_parts<T: Pod>(
        &self,
        call: Call,
        mine: &[T],
        all: &[T],
        root: Option<usize>,
    ) -> Result<Option<Access>> {
        let (len, part, size) = (all.len(), mine.len(), self.size());
        let is_valid = root.is_some_and(|root| root != self.rank()) || part.checked_mul(size) == Some(len);
        let detail = || format!("`all` has {len} elements, and needs {part} for each of {size} ranks");
        let verdict = is_valid.then_some(()).ok_or_else(|| Error::invalid(call.name(), detail()));
        let mpi = self.agree_with_root(moving(call, mine), root, verdict)?;
        Ok((size_of_val(mine) > 0).then_some(mpi))
    }

    fn agree_with_root(&self, call: Signature, root: Option<usize>, verdict: Result<()>) -> Result<Access> {
        let verdict = root.map_or(Ok(0), |root| self.checked_rank(call.name(), root)).and(verdict);
        self.agree(call.root(root.unwrap_or(0)), verdict)
    }

    /// Succeeds on every rank or on none. `verdict` is what this rank makes of its own arguments.
    pub(crate) fn agree(&self, call: Signature, verdict: Result<()>) -> Result<Access> {
        let mpi = self.enter(call.name())?;
        // The greatest of a word and of its complement give both ends of its range.
        let words: [i64; 3] = bytemuck::must_cast(call);
        let refuser = if verdict.is_err() { self.rank() as i64 } else { -1 };
        let mut greatest = [words, words.map(|word| !word), [refuser; 3]];
        let (count, mut request) = (greatest.as_flattened().len() as c_int, Handle::default());
        let (known, data) = (&mpi.constants, greatest.as_mut_ptr().cast());
        // It does not block, because a peer may need one of this thread's receives before it can get here.
        // SAFETY: every rank passes this many words, which last until the transfer is over.
        let transfer = unsafe {
            let in_place = known.in_place as *const c_void;
            let code = mpi.functions.iallreduce(
                in_place,
                data,
                count,
                known.i64,
                known.max,
                self.handle,
                &mut request,
            );
            mpi.check("MPI_Iallreduce", code).map(|()| Transfer::of(request))?
        };
        drop(mpi);
        transfer.finish(self).transpose()?;
        verdict?;
        let mpi = self.enter(call.name())?;
        match greatest {
            [.., [refuser, ..]] if refuser >= 0 => Err(Error::mismatch(format!(
                "rank {} called {}{}, but rank {refuser} passed a bad argument or setting; see that rank's error",
                self.rank(),
                call.name(),
                call.arguments()
            ))),
            [most, least, _] if most != least.map(|word| !word) => Err(self.disagreement(&mpi, call)),
            _ => Ok(mpi),
        }
    }

    /// Every rank gets here together, so they can tell each other what they called.
    #[cold]
    fn disagreement(&self, mpi: &Access, call: Signature) -> Error {
        let (mut all, count, byte) =
            (vec![call; self.size()], size_of_val(&call) as c_int, mpi.constants.byte);
        let (from, into) = (ptr::from_ref(&call).cast(), all.as_mut_ptr().cast());
        // SAFETY: every rank passes one signature, and has room for one from each.
        _ = unsafe { mpi.functions.allgather(from, count, byte, into, count, byte, self.handle) };
        mismatch(all.into_iter().enumerate())
    }
}
