//! Collectives on a stream: their arguments, and the choice between mapped memory and staging.

mod call;
mod mapped;
mod number;
mod pool;
mod reducing;

use std::sync::Arc;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use comm_core::internal::OuterCall;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Op, Operation, Result};

use self::call::CallRecord;
pub use self::number::Number;
pub(crate) use self::pool::Pool;
use self::reducing::Arithmetic;
use crate::local::Span;
use crate::staging::OnHost;
use crate::team::Submission;
use crate::team::waits::{Awaited, Wait};
use crate::{Gpu, Slice, Stream};

/// A rank's buffers, each cut into one block or a block for each rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Buffers {
    pub(crate) input: Span,
    pub(crate) output: Span,
    /// The bytes of a block.
    pub(crate) block: usize,
    /// Whether this rank has anything to give, and anything to get.
    pub(crate) gives: bool,
    pub(crate) gets: bool,
}

impl Buffers {
    fn in_place(data: Span) -> Self {
        Self { input: data, output: data, block: data.bytes, gives: true, gets: true }
    }
}

/// A collective that all ranks have agreed on.
struct Agreed<'a> {
    gpu: &'a Gpu,
    call: Submission<'a>,
    /// Whether kernels wait for each other. Otherwise the ranks' hosts do.
    spins: bool,
    buffers: Buffers,
    calls: Vec<CallRecord>,
}

impl Gpu {
    /// Holds the stream until every rank's stream has come to its barrier. The puts that each queued before
    /// on that stream have then landed.
    #[track_caller]
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        let _call = OuterCall::here();
        let agreed =
            self.begin(Signature::new(Call::Barrier), Operation::Barrier, Ok(Buffers::default()), stream)?;
        self.quiet(stream)?;
        agreed.in_turn(|| agreed.barrier())
    }

    /// Copies the root's `data` to every other rank's.
    #[track_caller]
    pub fn broadcast<'a, T: Pod>(
        &self,
        data: impl Into<Slice<'a, T>>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let _call = OuterCall::here();
        let (data, is_root) = (data.into(), self.rank() == root);
        let buffers = self.check_rank("broadcast", "root", root).and_then(|()| {
            Ok(Buffers {
                gives: is_root,
                gets: !is_root,
                ..Buffers::in_place(data.span("broadcast", &self.device)?)
            })
        });
        let signature = Signature::of::<T>(Call::Broadcast, data.len()).root(root);
        self.begin(signature, Operation::Broadcast, buffers, stream)?.run(
            |agreed| agreed.broadcast(root),
            Arc::new(move |team, input, output| team.broadcast(if is_root { input } else { output }, root)),
        )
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
        const CALL: &str = "all_reduce";
        let _call = OuterCall::here();
        let (data, arithmetic) = (data.into(), Arithmetic::of::<T>(CALL, op));
        let buffers = arithmetic.clone().and_then(|_| data.span(CALL, &self.device)).map(Buffers::in_place);
        let signature = Signature::of::<T>(Call::AllReduce, data.len()).op(Some(op));
        self.begin(signature, Operation::AllReduce, buffers, stream)?.run(
            |agreed| agreed.all_reduce(arithmetic?),
            Arc::new(move |team, input, output| {
                output.copy_from_slice(input);
                team.all_reduce::<T>(cast_slice_mut(output), op)
            }),
        )
    }

    /// Reduces `all` over the ranks, and gives block `r` of the result to rank `r`'s `mine`.
    #[track_caller]
    pub fn reduce_scatter<'a, T: Number>(
        &self,
        all: impl Into<Slice<'a, T>>,
        mine: impl Into<Slice<'a, T>>,
        op: Op,
        stream: &Stream,
    ) -> Result<()> {
        const CALL: &str = "reduce_scatter";
        let _call = OuterCall::here();
        let (mine, arithmetic) = (mine.into(), Arithmetic::of::<T>(CALL, op));
        let buffers =
            arithmetic.clone().and_then(|_| self.blocks(CALL, (all.into(), self.size()), (mine, 1)));
        let signature = Signature::of::<T>(Call::ReduceScatter, mine.len()).op(Some(op));
        self.begin(signature, Operation::ReduceScatter, buffers, stream)?.run(
            |agreed| agreed.reduce_scatter(arithmetic?),
            Arc::new(move |team, input, output| {
                team.reduce_scatter::<T>(cast_slice(input), cast_slice_mut(output), op)
            }),
        )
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
        let _call = OuterCall::here();
        let mine = mine.into();
        let buffers = self.blocks("all_gather", (mine, 1), (all.into(), self.size()));
        self.begin(Signature::of::<T>(Call::AllGather, mine.len()), Operation::AllGather, buffers, stream)?
            .run(|agreed| agreed.collect(0), Arc::new(|team, input, output| team.all_gather(input, output)))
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
        let _call = OuterCall::here();
        let outgoing = outgoing.into();
        let buffers = self.blocks("all_to_all", (outgoing, self.size()), (incoming.into(), self.size()));
        self.begin(
            Signature::of::<T>(Call::AllToAll, outgoing.len() / self.size()),
            Operation::AllToAll,
            buffers,
            stream,
        )?
        .run(
            |agreed| agreed.collect(self.rank()),
            Arc::new(|team, input, output| team.all_to_all(input, output)),
        )
    }

    /// Checks that two views are so many blocks of one length, and apart.
    fn blocks<T: Pod>(
        &self,
        operation: &'static str,
        (from, inputs): (Slice<'_, T>, usize),
        (to, outputs): (Slice<'_, T>, usize),
    ) -> Result<Buffers> {
        let (input, output) = (from.span(operation, &self.device)?, to.span(operation, &self.device)?);
        let len = from.len() / inputs;
        if from.len() != len * inputs || Some(to.len()) != len.checked_mul(outputs) {
            let detail = format!(
                "the input has {} elements and the output {}, but they must be {inputs} and {outputs} blocks of one length",
                from.len(),
                to.len()
            );
            return Err(Error::invalid(operation, detail));
        }
        let block = len * size_of::<T>();
        let is_own_block = inputs == 1 && input == output.part(self.rank() * block, block);
        if input.overlaps(output) && !is_own_block {
            return Err(Error::invalid(operation, "the input and the output overlap"));
        }
        Ok(Buffers { input, output, block, gives: true, gets: true })
    }

    #[track_caller]
    fn begin<'a>(
        &'a self,
        signature: Signature,
        counted: Operation,
        buffers: Result<Buffers>,
        stream: &'a Stream,
    ) -> Result<Agreed<'a>> {
        let input =
            buffers.as_ref().ok().and_then(|buffers| self.heap.borrow().directory().locate(buffers.input));
        let checked = buffers.and_then(|buffers| Ok((buffers, self.state_of(signature.name(), stream)?)));
        let ((buffers, state), calls) = self.announce(signature, input, checked)?;
        self.health.enter(counted, buffers.input.bytes)?;
        let spins = self.staging.is_none() && calls.iter().all(|call| !call.is_shared());
        let wait = Wait::here(signature.name(), if spins { Awaited::Named } else { Awaited::HostCollective });
        Ok(Agreed { gpu: self, call: Submission::new(self, wait, state, stream), spins, buffers, calls })
    }
}

impl Agreed<'_> {
    fn run(&self, mapped: impl FnOnce(&Self) -> Result<()>, on_host: OnHost) -> Result<()> {
        if self.buffers.block == 0 {
            return Ok(());
        }
        self.in_turn(|| match &self.gpu.staging {
            Some(_) => self.gpu.host_collectives.staged(&self.call, self.buffers, &on_host),
            None => mapped(self),
        })
    }

    /// A team's collectives share its flags and work space, so each follows the last, whatever their streams.
    fn in_turn(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        self.call.run(|| self.gpu.pool.in_turn(&self.call, body))
    }
}
