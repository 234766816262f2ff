//! The blocking collectives that move data.

use bytemuck::Pod;

use crate::Result;
use crate::api::team::Team;
use crate::base::copy;
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature};
use crate::shm::rounds::{INLINE, Payload};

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
fn unpack<T: Pod>(payload: &Payload, data: &mut [T]) {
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
        self.caller().note_caller();
        self.access().flush_for_barrier()?;
        self.collectives().meet(Signature::new(Call::Barrier))
    }

    #[cold]
    #[track_caller]
    fn barrier_slowly(&self) -> Result<()> {
        let _call = self.caller().call("barrier", None);
        self.caller().enter(Operation::Barrier, 0)?;
        self.access().flush_for_barrier()?;
        self.collectives().meet(Signature::new(Call::Barrier))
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
        self.caller().note_caller();
        let signature =
            Signature::of::<T>(Call::Broadcast, data.len()).root(root).shape(self.caller().shape.get());
        self.collectives().exchange(signature, payload_of(data), |round, _| {
            if root != self.rank() {
                unpack(&round.payload(root), data);
            }
        })
    }

    #[track_caller]
    fn broadcast_long<T: Pod>(&self, data: &mut [T], root: usize) -> Result<()> {
        let _call = self.caller().call("broadcast", Some(root));
        self.plan_broadcast(data, root)?.run(self)
    }

    /// Collects every rank's `mine`, in rank order, in the root's `all`. Other ranks' `all` is not
    /// used and may be empty.
    #[track_caller]
    pub fn gather<T: Pod>(&self, mine: &[T], all: &mut [T], root: usize) -> Result<()> {
        let _call = self.caller().call("gather", Some(root));
        self.plan_gather(mine, all, root)?.run(self)
    }

    /// Deals the root's `all` out in equal blocks, block `r` to rank `r`'s `mine`. Other ranks' `all`
    /// is not used and may be empty.
    #[track_caller]
    pub fn scatter<T: Pod>(&self, all: &[T], mine: &mut [T], root: usize) -> Result<()> {
        let _call = self.caller().call("scatter", Some(root));
        self.plan_scatter(all, mine, root)?.run(self)
    }

    /// Collects every rank's `mine`, in rank order, in every rank's `all`.
    #[track_caller]
    pub fn all_gather<T: Pod>(&self, mine: &[T], all: &mut [T]) -> Result<()> {
        let _call = self.caller().call("all_gather", None);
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
        let _call = self.caller().call("all_to_all", None);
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
        let _call = self.caller().call("gather_varying", Some(root));
        self.plan_gather_varying(mine, all, counts, root)?.run(self)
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
        let _call = self.caller().call("scatter_varying", Some(root));
        self.plan_scatter_varying(all, counts, mine, root)?.run(self)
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
        let _call = self.caller().call("all_gather_varying", None);
        self.plan_all_gather_varying(mine, all, counts)?.run(self)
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
        let _call = self.caller().call("all_to_all_varying", None);
        self.plan_all_to_all_varying(outgoing, send_counts, incoming, recv_counts)?.run(self)
    }
}
