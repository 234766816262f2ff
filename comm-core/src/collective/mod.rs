//! Collectives: calls that all ranks of a team make together.
//!
//! The [`rounds`] gives rounds, the [`engine`] runs state machines over them, and three machines
//! ([`moving`], [`varying`], [`folding`]) cover every call. A [`plan`] checks a call's arguments and
//! makes its machine, for the blocking calls here and for those of a scope. In a team on several nodes
//! the machine only describes the call, and [`across`] runs it.

mod across;
mod agreement;
pub(crate) mod crossover;
mod engine;
pub(crate) mod folding;
mod moves;
mod moving;
mod plan;
mod reductions;
pub(crate) mod rounds;
mod signature;
mod staging;
mod varying;

pub(crate) use across::{Folding, Task};
pub(crate) use engine::{Collective, Engine, Machine, Ticket, Workspace, reentered};
pub(crate) use moving::{Pattern, Window};
pub(crate) use plan::Plan;
pub(crate) use signature::{Call, Signature};

use crate::api::team::Team;
use crate::base::copy::{SINGLE_COPY_FROM, piece_size};
use crate::net::LONGEST_WHOLE;
use crate::p2p::{EAGER, inbox};

/// The lengths in bytes, of a message or of one rank's block, at which `team` changes its way of
/// working. Tests aim at both sides of each.
pub fn switch_points(team: &Team) -> Vec<usize> {
    let (size, capacity) = (team.size(), rounds::capacity(team.group()));
    let piece = piece_size(usize::MAX).min(capacity);
    let slice = (capacity / (size + 1)).min(piece);
    let mut points = vec![
        rounds::INLINE,
        rounds::ANNEX,
        inbox::INLINE,
        128,
        piece_size(0),
        EAGER,
        piece,
        SINGLE_COPY_FROM,
    ];
    points.extend([rounds::INLINE / size, piece / size.saturating_sub(1).max(1), piece * rounds::DEPTH]);
    points.extend([slice, slice * size, 2 * slice * size, capacity / 2]);
    for extra in crossover::limits(team.group()) {
        points.extend([extra / size, extra / size.saturating_sub(2).max(1)]);
    }
    if let Some((limit, piece)) = team.engine.borrow().limits_across() {
        points.extend([limit, limit / size, limit / size / size, piece, LONGEST_WHOLE]);
    }
    points.retain(|point| (1..usize::MAX).contains(point));
    points.sort_unstable();
    points.dedup();
    points
}
