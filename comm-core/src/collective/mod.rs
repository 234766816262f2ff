//! Collectives: calls that all ranks of a team make together.
//!
//! A [`Task`] says what a call is to do, and the [`engine`] runs tasks in order. Each has a stage inside the [`node`], over
//! the rounds of shared memory. A team on several nodes composes that with a stage [`across`] them.

mod across;
mod agreement;
mod blocking;
mod engine;
pub(crate) mod node;
mod sequence;
mod signature;
mod state;
mod task;

pub(crate) use self::blocking::Collectives;
pub(crate) use self::engine::{Tally, Ticket};
pub use self::signature::{Call, Signature, mismatch};
pub(crate) use self::state::{Guest, TeamState};
pub(crate) use self::task::{Attachment, Counts, Folding, Goal, Moving, Pattern, Task};
use crate::base::copy::{CROWDED_PIECE, SINGLE_COPY_FROM, piece_size};
use crate::net::LONGEST_WHOLE;
use crate::p2p::EAGER;
use crate::shm::{inbox, rounds};

impl Collectives<'_> {
    /// The lengths in bytes, of a message or of one rank's block, at which the team changes its way of working. They are
    /// the same on all ranks.
    pub(crate) fn switch_points(self) -> Vec<usize> {
        let (size, engine) = (self.group().size(), self.state.engine());
        let nodes = engine.as_ref().and_then(|engine| Some(&engine.across.as_ref()?.nodes));
        let capacity = nodes.map_or(rounds::capacity(&self.group().segment.layout), |nodes| nodes.capacity);
        let piece = piece_size(usize::MAX).min(capacity);
        let slice = (capacity / (size + 1)).min(piece);
        let mut points = vec![rounds::INLINE, rounds::ANNEX, inbox::INLINE, 128, EAGER, SINGLE_COPY_FROM];
        points.extend([rounds::INLINE / size, piece / size.saturating_sub(1).max(1), piece * rounds::DEPTH]);
        points.extend([piece_size(0), piece, slice, slice * size, 2 * slice * size, capacity / 2]);
        points.push(CROWDED_PIECE.min(capacity));
        for extra in node::crossover::limits(capacity) {
            points.extend([extra / size, extra / size.saturating_sub(2).max(1)]);
        }
        if let Some(nodes) = nodes {
            let (vector, scatter) = (nodes.longest_vector(), Pattern::Scatter { root: 0 });
            points.extend([vector, vector / size, nodes.piece, 3 * nodes.piece, LONGEST_WHOLE]);
            points.extend([Pattern::AllGather, Pattern::AllToAll, scatter].map(|it| nodes.longest_block(it)));
        }
        points.retain(|point| (1..usize::MAX).contains(point));
        points.sort_unstable();
        points.dedup();
        points
    }
}
