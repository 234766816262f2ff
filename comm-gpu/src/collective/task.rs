//! What a collective does with its buffers, and the checks of those.

use bytemuck::Pod;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Result};

use crate::kernels::{Arithmetic, Offer};
use crate::local::Span;
use crate::{Gpu, Slice};

/// Which blocks go where. The default is that every rank gives one block and gets one.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Shape {
    /// Whether the input has a block for each rank.
    pub(super) splits: bool,
    /// Whether the output has a block from each rank.
    pub(super) joins: bool,
    /// The only rank that gives.
    pub(super) source: Option<usize>,
    /// The only rank that gets.
    pub(super) target: Option<usize>,
}

/// One rank's part in a collective. The default moves nothing.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Task {
    pub(super) shape: Shape,
    pub(super) input: Option<Span>,
    pub(super) output: Option<Span>,
    /// The bytes of a block.
    pub(super) block: usize,
    /// Where the members of the clique can read the input.
    pub(super) offer: Offer,
    pub(super) fold: Option<Arithmetic>,
}

impl Task {
    /// Checks the input and the output. It also gives what the ranks must agree on.
    pub(super) fn new<T: Pod>(
        gpu: &Gpu,
        call: Call,
        shape: Shape,
        [from, to]: [Slice<'_, T>; 2],
    ) -> (Signature, Result<Self>) {
        let (operation, me, root) = (call.name(), gpu.rank(), shape.source.or(shape.target));
        let [gives, gets] = [shape.source, shape.target].map(|only| only.is_none_or(|rank| rank == me));
        let [inputs, outputs] = [shape.splits, shape.joins].map(|many| if many { gpu.size() } else { 1 });
        let len = if gives { from.len() / inputs } else { to.len() };
        let checked = || {
            root.map_or(Ok(()), |root| gpu.check_rank(operation, "root", root))?;
            let input = gives.then(|| from.span(operation, &gpu.device)).transpose()?;
            let output = gets.then(|| to.span(operation, &gpu.device)).transpose()?;
            if gives && from.len() != len * inputs || gets && Some(to.len()) != len.checked_mul(outputs) {
                let detail = format!(
                    "the input has {} elements and the output {}, but they must be {inputs} and {outputs} blocks \
                     of one length",
                    from.len(),
                    to.len()
                );
                return Err(Error::invalid(operation, detail));
            }
            let block = len * size_of::<T>();
            if let (Some(input), Some(output)) = (input, output) {
                let own = |whole: Span, many: bool| whole.part(if many { me * block } else { 0 }, block);
                let is_in_place =
                    inputs.min(outputs) == 1 && own(input, shape.splits) == own(output, shape.joins);
                if input.overlaps(output) && !is_in_place {
                    return Err(Error::invalid(operation, "the input and the output overlap"));
                }
            }
            let offer = input.map_or(Ok(Offer::default()), |input| gpu.offer(operation, input))?;
            Ok(Self { shape, input, output, block, offer, fold: None })
        };
        (Signature::of::<T>(call, len).root(root.unwrap_or(0)), checked())
    }

    /// The bytes of an input in a team of `ranks`.
    pub(super) fn total(&self, ranks: usize) -> usize {
        self.block * if self.shape.splits { ranks } else { 1 }
    }
}
