//! The collectives that programs call.

use bytemuck::Pod;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Op, Operation, Result};

use super::task::{Shape, Task};
use super::{Number, Transfer, number};
use crate::{Gpu, Slice, Stream};

impl Gpu {
    /// Holds the stream until every rank's stream has come to its barrier. The puts that each queued before
    /// on that stream have then landed.
    #[track_caller]
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let task = self.land_puts("barrier", stream).map(|()| Task::default());
        self.collective(Signature::new(Call::Barrier), task, stream, |turn, _| {
            self.health.enter(Operation::Barrier, 0).and_then(|()| turn.barrier())
        })
    }

    /// Copies the root's `data` to every other rank's.
    #[track_caller]
    pub fn broadcast<'a, T: Pod>(
        &self,
        data: impl Into<Slice<'a, T>>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let (data, shape) = (data.into(), Shape { source: Some(root), ..Shape::default() });
        self.moving((Call::Broadcast, Operation::Broadcast), shape, [data, data], stream)
    }

    /// Collects every rank's `mine`, in rank order, in every rank's `all`. `mine` may be this rank's own
    /// block of `all`.
    #[track_caller]
    pub fn all_gather<'a, T: Pod>(
        &self,
        mine: impl Into<Slice<'a, T>>,
        all: impl Into<Slice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let shape = Shape { joins: true, ..Shape::default() };
        self.moving((Call::AllGather, Operation::AllGather), shape, [mine.into(), all.into()], stream)
    }

    /// Like [`all_gather`](Self::all_gather), but only the root gets the blocks. The others' `all` is not used.
    #[track_caller]
    pub fn gather<'a, T: Pod>(
        &self,
        mine: impl Into<Slice<'a, T>>,
        all: impl Into<Slice<'a, T>>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let shape = Shape { joins: true, target: Some(root), ..Shape::default() };
        self.moving((Call::Gather, Operation::Gather), shape, [mine.into(), all.into()], stream)
    }

    /// Gives block `r` of the root's `all` to rank `r`'s `mine`. The others' `all` is not used. The root's `mine`
    /// may be its own block of `all`.
    #[track_caller]
    pub fn scatter<'a, T: Pod>(
        &self,
        all: impl Into<Slice<'a, T>>,
        mine: impl Into<Slice<'a, T>>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let shape = Shape { splits: true, source: Some(root), ..Shape::default() };
        self.moving((Call::Scatter, Operation::Scatter), shape, [all.into(), mine.into()], stream)
    }

    /// Cuts both views into a block for each rank, and sends block `j` of rank `i`'s `outgoing` to block `i`
    /// of rank `j`'s `incoming`.
    #[track_caller]
    pub fn all_to_all<'a, T: Pod>(
        &self,
        outgoing: impl Into<Slice<'a, T>>,
        incoming: impl Into<Slice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let shape = Shape { splits: true, joins: true, ..Shape::default() };
        self.moving((Call::AllToAll, Operation::AllToAll), shape, [outgoing.into(), incoming.into()], stream)
    }

    /// Like [`all_to_all`](Self::all_to_all), with blocks of the given lengths, which lie end to end and fill
    /// the views. What one rank sends to another must be as long as that rank expects.
    #[track_caller]
    pub fn all_to_all_varying<'a, T: Pod>(
        &self,
        outgoing: impl Into<Slice<'a, T>>,
        send_counts: &[usize],
        incoming: impl Into<Slice<'a, T>>,
        recv_counts: &[usize],
        stream: &Stream,
    ) -> Result<()> {
        const CALL: &str = "all_to_all_varying";
        let (outgoing, incoming, size) = (outgoing.into(), incoming.into(), self.size());
        let blocks = || {
            if outgoing.span(CALL, &self.device)?.overlaps(incoming.span(CALL, &self.device)?) {
                return Err(Error::invalid(CALL, "the input and the output overlap"));
            }
            let mut transfers = Vec::with_capacity(2 * size);
            for (view, counts, is_send) in [(outgoing, send_counts, true), (incoming, recv_counts, false)] {
                let sum = counts.iter().fold(0, |sum: usize, &count| sum.saturating_add(count));
                if counts.len() != size || sum != view.len() {
                    let (side, len) = (if is_send { "send" } else { "receive" }, view.len());
                    let detail = format!(
                        "there are {} {side} counts, which add up to {sum}; there must be {size}, which add up \
                         to the view's {len} elements",
                        counts.len()
                    );
                    return Err(Error::invalid(CALL, detail));
                }
                let mut rest = view;
                for (peer, &count) in counts.iter().enumerate() {
                    transfers.push(
                        Transfer::new(self, CALL, rest.slice(..count), peer, is_send)?.offered(self, CALL)?,
                    );
                    rest = rest.slice(count..);
                }
            }
            Ok(transfers)
        };
        self.collective(Signature::of::<T>(Call::AllToAllVarying, 0), blocks(), stream, |turn, transfers| {
            self.health.enter(Operation::AllToAll, outgoing.len() * size_of::<T>())?;
            turn.all_to_all_varying(transfers)
        })
    }

    /// Replaces each element of `data`, on every rank, with the result of `op` over all ranks. The bits are
    /// those that [`Team::all_reduce`](comm_core::Team::all_reduce) gives.
    #[track_caller]
    pub fn all_reduce<'a, T: Number>(
        &self,
        data: impl Into<Slice<'a, T>>,
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        let data = data.into();
        self.all_reduce_into(data, data, op, stream)
    }

    /// Like [`all_reduce`](Self::all_reduce), but the result goes to `output`, which is as long as `input`.
    #[track_caller]
    pub fn all_reduce_into<'a, T: Number>(
        &self,
        input: impl Into<Slice<'a, T>>,
        output: impl Into<Slice<'a, T>>,
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        let views = [input.into(), output.into()];
        self.reducing((Call::AllReduce, Operation::AllReduce), Shape::default(), views, op, stream)
    }

    /// Like [`all_reduce`](Self::all_reduce), but only the root's `data` changes.
    #[track_caller]
    pub fn reduce<'a, T: Number>(
        &self,
        data: impl Into<Slice<'a, T>>,
        op: Op,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let data = data.into();
        self.reduce_into(data, data, op, root, stream)
    }

    /// Like [`reduce`](Self::reduce), but the result goes to the root's `output`. The others' is not used.
    #[track_caller]
    pub fn reduce_into<'a, T: Number>(
        &self,
        input: impl Into<Slice<'a, T>>,
        output: impl Into<Slice<'a, T>>,
        op: Op,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let shape = Shape { target: Some(root), ..Shape::default() };
        self.reducing((Call::Reduce, Operation::Reduce), shape, [input.into(), output.into()], op, stream)
    }

    /// Reduces `all` over the ranks, and gives block `r` of the result to rank `r`'s `mine`. `mine` may be this
    /// rank's own block of `all`.
    #[track_caller]
    pub fn reduce_scatter<'a, T: Number>(
        &self,
        all: impl Into<Slice<'a, T>>,
        mine: impl Into<Slice<'a, T>>,
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        let (shape, views) = (Shape { splits: true, ..Shape::default() }, [all.into(), mine.into()]);
        self.reducing((Call::ReduceScatter, Operation::ReduceScatter), shape, views, op, stream)
    }

    #[track_caller]
    fn moving<T: Pod>(
        &self,
        (call, counted): (Call, Operation),
        shape: Shape,
        views: [Slice<'_, T>; 2],
        stream: &Stream,
    ) -> Result<()> {
        let (signature, task) = Task::new(self, call, shape, views);
        self.run(signature, counted, task, stream)
    }

    #[track_caller]
    fn reducing<T: Number>(
        &self,
        (call, counted): (Call, Operation),
        shape: Shape,
        views: [Slice<'_, T>; 2],
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        let (signature, task) = Task::new(self, call, shape, views);
        let task = number::arithmetic::<T>(call.name(), op, self.size())
            .and_then(|fold| Ok(Task { fold: Some(fold), ..task? }));
        self.run(signature.op(Some(op)), counted, task, stream)
    }

    #[track_caller]
    fn run(
        &self,
        signature: Signature,
        counted: Operation,
        task: Result<Task>,
        stream: &Stream,
    ) -> Result<()> {
        self.collective(signature, task, stream, |turn, task| {
            self.health.enter(counted, task.total(self.size())).and_then(|()| turn.run(&task))
        })
    }
}
