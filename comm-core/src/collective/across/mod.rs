//! Collectives in a team on several nodes, in two stages: inside each node, and between the nodes.
//!
//! Both stages are made of messages in a lane of their own, which go through shared memory or over the
//! link as each pair of ranks lies. Every collective begins with an [`assembly`], which is all that a
//! short one needs. A long one goes on with a [`script`].

mod assembly;
mod long_folds;
mod long_moves;
mod script;
mod stages;
mod task;
mod traffic;
mod varying;

use self::assembly::{Assembly, Header};
use self::script::Script;
use self::stages::Tree;
pub(crate) use self::task::{Folding, Task};
use self::traffic::{Traffic, out_of_step};
use super::Signature;
use super::signature::mismatch;
use crate::team::{Group, Team};
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Idle,
    Assembling {
        has_rider: bool,
    },
    /// The ranks disagree, and are collecting all signatures for the error.
    Disputing,
    /// So many chapters have been written.
    Acting(usize),
}

/// One rank's part in the collective that is running, and what all have in common.
pub(super) struct Across {
    tree: Tree,
    /// For functions that need not commute, if the nodes do not hold the ranks in order.
    ordered_tree: Option<Tree>,
    assembly: Assembly,
    script: Script,
    traffic: Traffic,
    phase: Phase,
    piece: usize,
}

impl Across {
    pub(super) fn new(group: &Group) -> Self {
        let (rank, size) = (group.rank, group.size());
        let tree = Tree::new(group.topology.clone(), rank);
        Self {
            ordered_tree: (!tree.order().is_sorted())
                .then(|| Tree::in_rank_order(&group.topology, rank, size)),
            assembly: Assembly::new(&tree, size),
            tree,
            script: Script::default(),
            traffic: Traffic::default(),
            phase: Phase::Idle,
            piece: long_folds::piece_len(group),
        }
    }

    /// The longest data that rides with the headers, and the longest that is reduced in one piece.
    pub(super) fn limits(&self) -> (usize, usize) {
        (self.assembly.limit, self.piece)
    }

    pub(super) fn missing(&self, team: &Team) -> Vec<usize> {
        self.traffic.missing(team)
    }

    /// Starts `task` or goes on with it, adds to `steps` if it moves, and says whether it is finished.
    /// An error has failed the team.
    ///
    /// # Safety
    /// Until it is finished or the team has failed, every call has the same task, whose buffers are valid.
    #[inline]
    pub(super) unsafe fn advance(
        &mut self,
        team: &Team,
        signature: Signature,
        task: &Task<'_>,
        steps: &mut u64,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        let is_finished =
            unsafe { self.go_on(team, signature, task, steps) }.map_err(|error| team.group().fail(error))?;
        if is_finished {
            self.phase = Phase::Idle;
        }
        Ok(is_finished)
    }

    /// # Safety
    /// As for [`advance`](Self::advance).
    #[inline]
    unsafe fn go_on(
        &mut self,
        team: &Team,
        signature: Signature,
        task: &Task<'_>,
        steps: &mut u64,
    ) -> Result<bool> {
        let position = (team.rank(), team.size());
        let op = if let Task::Fold(folding) = task { Some(folding.op) } else { None };
        loop {
            match self.phase {
                Phase::Idle => {
                    let rider = task.rider(position, self.assembly.limit, self.ordered_tree.is_none());
                    let header = Header { signature, released: team.released_windows() };
                    // SAFETY: the caller's promise, and no collective is running.
                    unsafe { self.assembly.begin(header, rider.unwrap_or(&[])) };
                    self.phase = Phase::Assembling { has_rider: rider.is_some() };
                }
                Phase::Assembling { has_rider } => {
                    if !self.assembly.advance(team, &mut self.traffic, op, steps)? {
                        return Ok(false);
                    }
                    if self.assembly.header().signature != signature {
                        let header = Header { signature: Signature::ROLL_CALL, released: 0 };
                        // SAFETY: the rider is a reference, and the round is over.
                        unsafe { self.assembly.begin(header, bytemuck::bytes_of(&signature)) };
                        self.phase = Phase::Disputing;
                        continue;
                    }
                    team.remove_windows(self.assembly.header().released);
                    if has_rider {
                        // SAFETY: the caller's promise.
                        let unloaded = unsafe { task.unload(position, &self.tree, self.assembly.rider()) };
                        return unloaded.map(|()| true).ok_or_else(|| out_of_step(0));
                    }
                    self.phase = Phase::Acting(0);
                }
                Phase::Disputing if self.assembly.advance(team, &mut self.traffic, None, steps)? => {
                    return Err(self.verdict());
                }
                Phase::Acting(chapters) if self.script.advance(team, &mut self.traffic, op, steps)? => {
                    let has_more = match *task {
                        Task::Fold(folding) => {
                            let tree = self.ordered_tree.as_ref().filter(|_| !folding.op.commutes());
                            long_folds::write(
                                &mut self.script,
                                tree.unwrap_or(&self.tree),
                                position,
                                folding,
                                (chapters, self.piece),
                            )?
                        }
                        _ if chapters > 0 => false,
                        _ => {
                            long_moves::write(&mut self.script, &self.tree, position, task);
                            true
                        }
                    };
                    if !has_more {
                        return Ok(true);
                    }
                    self.phase = Phase::Acting(chapters + 1);
                }
                Phase::Disputing | Phase::Acting(_) => return Ok(false),
            }
        }
    }

    #[cold]
    fn verdict(&self) -> Error {
        let signatures =
            self.assembly.rider().chunks_exact(size_of::<Signature>()).map(bytemuck::pod_read_unaligned);
        let mut by_rank = Vec::from_iter(self.tree.order().zip(signatures));
        by_rank.sort_by_key(|&(rank, _)| rank);
        mismatch(by_rank.into_iter().map(|(_, signature)| signature))
    }
}
