//! The blocking collectives that move data.

use bytemuck::Pod;

use super::rounds::{INLINE, Payload};
use super::varying::{Outgoing, VaryingMove};
use super::{Call, Signature};
use crate::Result;
use crate::api::team::Team;
use crate::base::copy;
use crate::base::statistics::Operation;

/// A payload that starts with `data`, which must fit.
#[inline(always)]
pub(super) fn payload_of<T: Pod>(data: &[T]) -> Payload {
    assert!(size_of_val(data) <= INLINE);
    let mut payload: Payload = [0; _];
    // SAFETY: both have that many bytes.
    unsafe { copy::short(payload.as_mut_ptr().cast(), data.as_ptr().cast(), size_of_val(data)) };
    payload
}

/// Fills `data` from the start of `payload`, which must be long enough.
#[inline(always)]
pub(super) fn unpack<T: Pod>(payload: &Payload, data: &mut [T]) {
    assert!(size_of_val(data) <= INLINE);
    // SAFETY: both have that many bytes, and any bytes are a `T`.
    unsafe { copy::short(data.as_mut_ptr().cast(), payload.as_ptr().cast(), size_of_val(data)) };
}

impl Team {
    /// Waits until every rank has called this. All puts that a rank made through this team before
    /// the call have then landed.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        if self.group().gate() != 0 {
            return self.barrier_slowly();
        }
        self.context.note_caller();
        self.context.flush_for_barrier()?;
        self.meet(Signature::new(Call::Barrier))
    }

    #[cold]
    #[track_caller]
    fn barrier_slowly(&self) -> Result<()> {
        let _call = self.context.call("barrier", None);
        self.context.enter(Operation::Barrier, 0)?;
        self.context.flush_for_barrier()?;
        self.meet(Signature::new(Call::Barrier))
    }

    /// Copies the root's `data` to every other rank's.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(3, |team| {
    ///     let mut seed = [if team.rank() == 0 { 42u64 } else { 0 }];
    ///     team.broadcast(&mut seed, 0)?;
    ///     assert_eq!(seed, [42]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[inline]
    #[track_caller]
    pub fn broadcast<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        if size_of_val(data) > INLINE || root >= self.size() || self.spans_nodes() || self.group().gate() != 0
        {
            return self.broadcast_long(data, root);
        }
        self.context.note_caller();
        let signature = Signature::of::<T>(Call::Broadcast, data.len()).root(root);
        self.exchange(
            signature,
            payload_of(data),
            |_| None,
            |round| {
                if root != self.rank() {
                    unpack(&round.payload(root), data);
                }
            },
        )
    }

    #[track_caller]
    fn broadcast_long<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        let _call = self.context.call("broadcast", Some(root));
        self.plan_broadcast(data, root)?.run(self)
    }

    /// Collects every rank's `mine`, in rank order, in the root's `all`. Other ranks' `all` is not
    /// used and may be empty.
    #[track_caller]
    pub fn gather<T: Pod>(&self, mine: &[T], all: &mut [T], root: usize) -> Result<()> {
        let _call = self.context.call("gather", Some(root));
        self.plan_gather(mine, all, root)?.run(self)
    }

    /// Deals the root's `all` out in equal blocks, block `r` to rank `r`'s `mine`. Other ranks' `all`
    /// is not used and may be empty.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, all: &[T], mine: &mut [T], root: usize) -> Result<()> {
        let _call = self.context.call("scatter", Some(root));
        self.plan_scatter(all, mine, root)?.run(self)
    }

    /// Collects every rank's `mine`, in rank order, in every rank's `all`.
    #[track_caller]
    pub fn all_gather<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        let _call = self.context.call("all_gather", None);
        self.plan_all_gather(mine, all)?.run(self)
    }

    /// Cuts both buffers into a block for each rank, and sends block `j` of rank `i`'s `outgoing` to
    /// block `i` of rank `j`'s `incoming`.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(3, |team| {
    ///     let (me, mut incoming) = (team.rank(), [0; 3]);
    ///     team.all_to_all(&[10 * me, 10 * me + 1, 10 * me + 2], &mut incoming)?;
    ///     assert_eq!(incoming, [me, 10 + me, 20 + me]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn all_to_all<T: Pod>(&self, outgoing: &[T], incoming: &mut [T]) -> Result<()> {
        let _call = self.context.call("all_to_all", None);
        self.plan_all_to_all(outgoing, incoming)?.run(self)
    }

    /// [`gather`](Self::gather) with `counts[r]` elements from rank `r`, packed one after another.
    /// Only the root's `all` and `counts` are used.
    #[track_caller]
    pub fn gather_varying<T: Pod>(
        &self,
        mine: &[T],
        all: &mut [T],
        counts: &[usize],
        root: usize,
    ) -> Result<()> {
        let _call = self.context.call("gather_varying", Some(root));
        let (call, is_root) = (Call::GatherVarying, root == self.rank());
        self.check_root(call, root)?;
        if is_root {
            self.check_counts(call, ("counts", counts), ("all", all.len()))?;
            self.check_own_count(call, ("counts", counts), ("`mine` has", mine.len()))?;
        }
        self.context.enter(Operation::Gather, size_of_val(mine))?;
        // SAFETY: the counts were checked where they are used.
        unsafe {
            self.move_varying(
                call,
                root,
                (mine, Outgoing::To(root)),
                (all, &|rank| if is_root { counts[rank] } else { 0 }),
            )
        }
    }

    /// [`scatter`](Self::scatter) with `counts[r]` elements for rank `r`, packed one after another.
    /// Only the root's `all` and `counts` are used.
    #[track_caller]
    pub fn scatter_varying<T: Pod>(
        &self,
        all: &[T],
        counts: &[usize],
        mine: &mut [T],
        root: usize,
    ) -> Result<()> {
        let _call = self.context.call("scatter_varying", Some(root));
        let (call, is_root, len) = (Call::ScatterVarying, root == self.rank(), mine.len());
        self.check_root(call, root)?;
        if is_root {
            self.check_counts(call, ("counts", counts), ("all", all.len()))?;
            self.check_own_count(call, ("counts", counts), ("`mine` has", len))?;
        }
        self.context.enter(Operation::Scatter, size_of_val(mine))?;
        let division = if is_root { Outgoing::Counts(counts) } else { Outgoing::Nothing };
        // SAFETY: the counts were checked where they are used.
        unsafe {
            self.move_varying(call, root, (all, division), (mine, &|rank| if rank == root { len } else { 0 }))
        }
    }

    /// [`all_gather`](Self::all_gather) with `counts[r]` elements from rank `r`, packed one after another.
    ///
    /// ```
    /// # use comm_core::internal::facade as unicomm;
    /// unicomm::threads(3, |team| {
    ///     let (mine, mut all) = (vec![team.rank(); team.rank()], [0; 3]);
    ///     team.all_gather_varying(&mine, &mut all, &[0, 1, 2])?;
    ///     assert_eq!(all, [1, 2, 2]);
    ///     team.finalize()
    /// })?;
    /// # Ok::<(), unicomm::Error>(())
    /// ```
    #[track_caller]
    pub fn all_gather_varying<T: Pod>(&self, mine: &[T], all: &mut [T], counts: &[usize]) -> Result<()> {
        let _call = self.context.call("all_gather_varying", None);
        let call = Call::AllGatherVarying;
        self.check_counts(call, ("counts", counts), ("all", all.len()))?;
        self.check_own_count(call, ("counts", counts), ("`mine` has", mine.len()))?;
        self.context.enter(Operation::AllGather, size_of_val(mine))?;
        // SAFETY: the counts were checked.
        unsafe { self.move_varying(call, 0, (mine, Outgoing::ToAll), (all, &|rank| counts[rank])) }
    }

    /// [`all_to_all`](Self::all_to_all) with `send_counts[r]` elements for rank `r` and
    /// `recv_counts[r]` from it, packed one after another. An `all_to_all` of the send counts gives
    /// the receive counts.
    #[track_caller]
    pub fn all_to_all_varying<T: Pod>(
        &self,
        outgoing: &[T],
        send_counts: &[usize],
        incoming: &mut [T],
        recv_counts: &[usize],
    ) -> Result<()> {
        let _call = self.context.call("all_to_all_varying", None);
        let call = Call::AllToAllVarying;
        self.check_counts(call, ("send_counts", send_counts), ("outgoing", outgoing.len()))?;
        self.check_counts(call, ("recv_counts", recv_counts), ("incoming", incoming.len()))?;
        self.check_own_count(
            call,
            ("recv_counts", recv_counts),
            ("`send_counts` gives it", send_counts[self.rank()]),
        )?;
        self.context.enter(Operation::AllToAll, size_of_val(outgoing))?;
        // SAFETY: the counts were checked.
        unsafe {
            self.move_varying(
                call,
                0,
                (outgoing, Outgoing::Counts(send_counts)),
                (incoming, &|rank| recv_counts[rank]),
            )
        }
    }

    /// A rank that contradicts itself has made a bad call, which need not cost the team as a mismatch does.
    fn check_own_count(
        &self,
        call: Call,
        (name, counts): (&str, &[usize]),
        (other, len): (&str, usize),
    ) -> Result<()> {
        let (me, count) = (self.rank(), counts[self.rank()]);
        if count == len {
            return Ok(());
        }
        let detail =
            format!("`{name}` gives this rank, {me}, {count} elements, but {other} {len}; make them equal");
        Err(self.refuse(call, detail))
    }

    fn check_counts(
        &self,
        call: Call,
        (name, counts): (&str, &[usize]),
        (buffer, len): (&str, usize),
    ) -> Result<()> {
        let (total, size) = (counts.iter().map(|&count| count as u128).sum::<u128>(), self.size());
        if counts.len() != size {
            Err(self.refuse(
                call,
                format!("`{name}` has {} entries, but needs one for each of {size} ranks", counts.len()),
            ))
        } else if total != len as u128 {
            Err(self.refuse(call, format!("`{name}` adds up to {total}, but `{buffer}` has {len} elements")))
        } else {
            Ok(())
        }
    }

    /// # Safety
    /// The counts that are used add up to the lengths of their buffers.
    unsafe fn move_varying<T: Pod>(
        &self,
        call: Call,
        root: usize,
        (outgoing, division): (&[T], Outgoing<'_>),
        (incoming, expected): (&mut [T], &dyn Fn(usize) -> usize),
    ) -> Result<()> {
        let (outgoing, incoming) =
            (bytemuck::must_cast_slice::<T, u8>(outgoing), incoming.as_mut_ptr().cast());
        let (signature, element) = (Signature::of::<T>(call, 0).root(root), size_of::<T>());
        // SAFETY: the caller's promise, and the buffers outlive the run.
        unsafe {
            if self.spans_nodes() {
                return self.move_varying_across(
                    (call, signature),
                    element,
                    (outgoing, division),
                    (incoming, expected),
                );
            }
            self.run_on_node(
                signature,
                VaryingMove::new(self.group(), call, element, (outgoing, division), (incoming, expected)),
            )
        }
    }
}
