//! The collectives that move data.

use bytemuck::Pod;

use super::plan::{Buffers, Plan};
use crate::api::requests::Output;
use crate::base::copy;
use crate::base::statistics::Operation;
use crate::collective::{Attachment, Call, Counts, Moving, Pattern, Signature, Task};
use crate::shm::rounds::INLINE;
use crate::{Pending, Request, Result, Scope, Team};

collectives! {
    broadcast<T: Pod>(data, root: usize) via broadcast_long,
        start_broadcast => plan_move(Pattern::Broadcast { root });

    /// Collects every rank's `mine`, in rank order, in the root's `all`. Other ranks' `all` is not
    /// used and may be empty.
    gather<T: Pod>([mine: A] all, root: usize), start_gather => plan_move(Pattern::Gather { root });

    /// Deals the root's `all` out in equal blocks, block `r` to rank `r`'s `mine`. Other ranks' `all`
    /// is not used and may be empty.
    scatter<T: Pod>([all: A] mine, root: usize), start_scatter => plan_move(Pattern::Scatter { root });

    /// Collects every rank's `mine`, in rank order, in every rank's `all`.
    all_gather<T: Pod>([mine: A] all), start_all_gather => plan_move(Pattern::AllGather);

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
    all_to_all<T: Pod>([outgoing: A] incoming), start_all_to_all => plan_move(Pattern::AllToAll);

    /// [`gather`](Self::gather) with `counts[r]` elements from rank `r`, packed one after another.
    /// Only the root's `all` and `counts` are used.
    gather_varying<T: Pod>([mine: A] all, counts: &[usize], root: usize),
        start_gather_varying => plan_varying(Pattern::Gather { root }, [counts; 2]);

    /// [`scatter`](Self::scatter) with `counts[r]` elements for rank `r`, packed one after another.
    /// Only the root's `all` and `counts` are used.
    scatter_varying<T: Pod>([all: A, counts] mine, root: usize),
        start_scatter_varying => plan_varying(Pattern::Scatter { root }, [counts; 2]);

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
    all_gather_varying<T: Pod>([mine: A] all, counts: &[usize]),
        start_all_gather_varying => plan_varying(Pattern::AllGather, [counts; 2]);

    /// [`all_to_all`](Self::all_to_all) with `send_counts[r]` elements for rank `r` and
    /// `recv_counts[r]` from it, packed one after another. An `all_to_all` of the send counts gives
    /// the receive counts.
    all_to_all_varying<T: Pod>([outgoing: A, send_counts] incoming, recv_counts: &[usize]),
        start_all_to_all_varying => plan_varying(Pattern::AllToAll, [send_counts, recv_counts]);
}

impl Team {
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
        let (len, data) = (size_of_val(data), data.as_mut_ptr().cast::<u8>());
        // SAFETY: the data and each payload have `len` bytes, and any bytes are a `T`.
        let copy = |to, from| unsafe { copy::short(to, from, len) };
        self.collectives().exchange(
            signature,
            |room| copy(room, data),
            |round, _| {
                if root != self.rank() {
                    copy(data, round.data(root));
                }
            },
        )
    }

    #[inline(always)]
    fn plan_move<T: Pod>(&self, pattern: Pattern, Buffers { input, output }: Buffers<T>) -> Result<Plan> {
        let (([call, _], operation), root) = (pattern.describe(), pattern.root().unwrap_or(0));
        self.check_root(call, root)?;
        let len = match pattern {
            Pattern::Scatter { .. } => output.len(),
            Pattern::AllToAll => input.len().div_ceil(self.size()),
            _ => input.len(),
        };
        match pattern {
            Pattern::Gather { .. } | Pattern::Scatter { .. } if root != self.rank() => {}
            Pattern::Broadcast { .. } => {}
            Pattern::Gather { .. } | Pattern::AllGather => {
                self.check_blocks(call, "all", output.len(), len)?
            }
            Pattern::Scatter { .. } => self.check_blocks(call, "all", input.len(), len)?,
            Pattern::AllToAll => {
                self.check_blocks(call, "outgoing", input.len(), len)?;
                self.check_blocks(call, "incoming", output.len(), len)?;
            }
        }
        let block = len * size_of::<T>();
        self.caller()
            .enter(operation, if pattern == Pattern::AllToAll { block * self.size() } else { block })?;
        let task = Task::Move(Moving::new(pattern, block, input.cast(), output.cast()));
        Ok(Plan { signature: Signature::of::<T>(call, len).root(root), task, attachment: None })
    }

    /// A rank's counts are used only for a buffer in which it has a block for each rank.
    #[inline(always)]
    fn plan_varying<T: Pod>(
        &self,
        pattern: Pattern,
        Buffers { input, output }: Buffers<T>,
        [send_counts, recv_counts]: [&[usize]; 2],
    ) -> Result<Plan<Counts>> {
        let (([_, call], operation), root, me) =
            (pattern.describe(), pattern.root().unwrap_or(0), self.rank());
        self.check_root(call, root)?;
        match pattern {
            Pattern::Gather { .. } | Pattern::Scatter { .. } if root != me => {}
            Pattern::Scatter { .. } => {
                self.check_all_and_mine(call, send_counts, input.len(), output.len())?
            }
            Pattern::AllToAll => {
                self.check_counts(call, ("send_counts", send_counts), ("outgoing", input.len()))?;
                self.check_counts(call, ("recv_counts", recv_counts), ("incoming", output.len()))?;
                let own = [recv_counts[me], send_counts[me]];
                self.check_own_count(call, ["recv_counts", "`send_counts` gives it"], own)?;
            }
            _ => self.check_all_and_mine(call, recv_counts, output.len(), input.len())?,
        }
        let counted = if operation == Operation::Scatter { output.len() } else { input.len() };
        self.caller().enter(operation, counted * size_of::<T>())?;

        let only_if = |is_due: bool, len: usize| if is_due { len } else { 0 };
        let at_root = |counts: &[usize], rank: usize| if me == root { counts[rank] } else { 0 };
        let (element, mut ends) = (size_of::<T>(), [0; 2]);
        let blocks = (0..self.size()).map(|rank| {
            let [sends, expects] = match pattern {
                Pattern::Gather { .. } => [only_if(rank == root, input.len()), at_root(recv_counts, rank)],
                Pattern::Scatter { .. } => [at_root(send_counts, rank), only_if(rank == root, output.len())],
                Pattern::AllToAll => [send_counts[rank], recv_counts[rank]],
                _ => [input.len(), recv_counts[rank]],
            };
            // The blocks lie one after another, except that an all-gather sends the same to all.
            let starts = [only_if(pattern != Pattern::AllGather, ends[0]), ends[1]];
            ends = [starts[0] + sends * element, starts[1] + expects * element];
            [starts[0]..ends[0], starts[1]..ends[1]]
        });
        let counts = Counts::new(call, element, blocks);
        assert!(
            ends[0] <= input.len() * element && ends[1] <= output.len() * element,
            "the counts are checked"
        );
        let task = Task::Move(Moving::new(pattern, 0, input.cast(), output.cast()));
        Ok(Plan { signature: Signature::of::<T>(call, 0).root(root), task, attachment: Some(counts) })
    }
}

impl Attachment for Counts {
    #[inline]
    fn attach(&self, task: &mut Task) {
        if let Task::Move(moving) = task {
            moving.counts = Some(self);
        }
    }
}

impl Pattern {
    #[inline(always)]
    fn root(self) -> Option<usize> {
        match self {
            Self::Broadcast { root } | Self::Gather { root } | Self::Scatter { root } => Some(root),
            Self::AllGather | Self::AllToAll => None,
        }
    }

    /// Its calls with equal blocks and with counts, and what they count as.
    #[inline(always)]
    fn describe(self) -> ([Call; 2], Operation) {
        match self {
            Self::Broadcast { .. } => ([Call::Broadcast; 2], Operation::Broadcast),
            Self::Gather { .. } => ([Call::Gather, Call::GatherVarying], Operation::Gather),
            Self::Scatter { .. } => ([Call::Scatter, Call::ScatterVarying], Operation::Scatter),
            Self::AllGather => ([Call::AllGather, Call::AllGatherVarying], Operation::AllGather),
            Self::AllToAll => ([Call::AllToAll, Call::AllToAllVarying], Operation::AllToAll),
        }
    }
}
