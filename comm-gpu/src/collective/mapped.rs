//! A collective among the members of a clique. `kernels/collective.h` has the kernel.

use comm_core::Result;

use super::order::Turn;
use super::task::Task;
use crate::kernels::{Collective, EVERY_MEMBER, Kernel, Offer, VECTOR};
use crate::local::Span;
use crate::team::stream_state::Condition;

/// Up to here a copy to the bounce space costs less than the second round that it saves.
const SHORT: usize = 256 << 10;

/// Likewise for what one rank reads in all, where every rank needs all of the data.
const SHORT_IN_ALL: usize = 2 << 20;

impl Turn<'_> {
    /// Queues a task, in one launch unless the GPU is shared. Its roots are ranks of a team that is one clique.
    pub(super) fn among_members(&self, task: &Task, is_last: bool) -> Result<()> {
        let (gpu, ranks) = (self.gpu, &self.gpu.clique.ranks);
        if ranks.len() == 1 {
            return Ok(());
        }
        let call = self.plan(task, is_last);
        let bytes = (call.block.min(call.stride) as usize * ranks.len()).min(gpu.peers.resident_bytes);
        // SAFETY: the buffers have been checked, and the pieces fit the bounce space. The kernel compares the
        // members' calls before it uses what they give it.
        let launch = |call| unsafe { gpu.kernels.run(Kernel::Collective, bytes, &call, self.stream) };
        if !self.sleeps && !gpu.peers.share_a_queue {
            return launch(call);
        }
        // Each step is launched only once the others are ready for it, so that none spins.
        (0..=call.last_step).try_for_each(|step| {
            if step > 0 {
                self.await_step_queued(ranks.iter().copied())?;
                self.sleep_until(Condition::Arrivals(gpu.clique.arrivals()))?;
            }
            launch(Collective { first_step: step, last_step: step, ..call })
        })
    }

    fn plan(&self, task: &Task, is_last: bool) -> Collective {
        let (turn, shape) = (self.arguments(is_last), task.shape);
        let (size, half) = (turn.clique.size as usize, turn.clique.half_bytes as usize);
        let total = task.total(size);
        // In a relay each member gets or folds a share for all, so that no member's memory serves everybody.
        let may_relay = !shape.splits && !shape.joins && (task.fold.is_some() || size > 2);
        let is_short = total <= SHORT && (!may_relay || total * size <= SHORT_IN_ALL);
        let relays = may_relay && !is_short;
        let (splits, block) = match relays {
            true => (true, total.div_ceil(size).next_multiple_of(VECTOR)),
            false => (shape.splits, task.block),
        };
        let stride = block.next_multiple_of(VECTOR).min(half / if splits { size + 1 } else { 1 } / 256 * 256);
        // The last round of a long call keeps a rank from changing its input while others read it.
        let barriers = if is_short { 1 } else { block.div_ceil(stride) as u32 + 1 };

        let start = |span: Option<Span>| span.map_or(0, |span| span.start);
        let is_aligned = (start(task.input) as usize | if splits { block } else { 0 }).is_multiple_of(VECTOR);
        let is_direct = !is_short && (is_aligned || task.fold.is_none());
        let has_output = shape.splits || shape.source != Some(self.gpu.rank());
        Collective {
            turn,
            input: start(task.input),
            output: start(task.output.filter(|_| has_output)),
            offer: if is_direct { task.offer } else { Offer::default() },
            total: total as u64,
            block: block as u64,
            stride: stride as u64,
            first_step: 0,
            last_step: barriers,
            barriers,
            root: shape.source.map_or(EVERY_MEMBER, |root| root as u32),
            splits: splits.into(),
            relays: relays.into(),
            folds: task.fold.is_some().into(),
            unused: 0,
            how: task.fold.unwrap_or_default(),
        }
    }
}
