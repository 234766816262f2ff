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

use bytemuck::{Pod, Zeroable};

use self::assembly::{Assembly, Header};
use self::script::Script;
use self::stages::Tree;
pub(crate) use self::task::{Folding, Task};
use self::traffic::{Traffic, out_of_step};
use super::Signature;
use super::signature::mismatch;
use crate::api::team::Team;
use crate::base::site::{Site, SiteText};
use crate::group::{Group, with_sites};
use crate::progress::Awaited;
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

/// What each rank adds to the roll call after a dispute.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Statement {
    signature: Signature,
    site: SiteText,
}

/// A collective's header, and where it was called unless that is where the team's present call was.
type Origin<'a> = (Signature, Option<&'a Site>);

/// One rank's part in the collective that is running, and what all have in common.
pub(super) struct Across {
    tree: Tree,
    /// For functions that need not commute, if the nodes do not hold the ranks in order.
    ordered_tree: Option<Tree>,
    assembly: Assembly,
    script: Script,
    traffic: Traffic,
    phase: Phase,
    /// Of the collective that is running, or else of the next.
    number: u64,
    piece: usize,
}

impl Across {
    pub(super) fn new(group: &Group) -> Self {
        let (rank, size) = (group.rank, group.size());
        let tree = Tree::new(group.topology.clone(), rank);
        Self {
            ordered_tree: (!tree.order().is_sorted())
                .then(|| Tree::in_rank_order(&group.topology, rank, size)),
            assembly: Assembly::new(&tree),
            tree,
            script: Script::default(),
            traffic: Traffic::default(),
            phase: Phase::Idle,
            number: 1,
            piece: long_folds::piece_len(group),
        }
    }

    /// The longest data that rides with the headers, and the longest that is reduced in one piece.
    pub(super) fn limits(&self) -> (usize, usize) {
        (self.assembly.limit, self.piece)
    }

    pub(super) fn awaited(&self, team: &Team) -> Awaited {
        Awaited::Collective(self.traffic.missing(team), self.number)
    }

    pub(super) fn announce_refusal(&self, group: &Group, call: (&str, Site)) {
        group.announce_refusal(call, self.number, &self.assembly.neighbours());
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
        origin: Origin<'_>,
        task: &Task<'_>,
        steps: &mut u64,
    ) -> Result<bool> {
        // SAFETY: the caller's promise.
        let is_finished =
            unsafe { self.go_on(team, origin, task, steps) }.map_err(|error| team.group().fail(error))?;
        if is_finished {
            (self.phase, self.number) = (Phase::Idle, self.number + 1);
        }
        Ok(is_finished)
    }

    /// # Safety
    /// As for [`advance`](Self::advance).
    #[inline]
    unsafe fn go_on(
        &mut self,
        team: &Team,
        (signature, site): Origin<'_>,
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
                        self.begin_roll_call(team, (signature, site));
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
    fn begin_roll_call(&mut self, team: &Team, (signature, site): Origin<'_>) {
        let site = SiteText::new(site.copied().unwrap_or_else(|| team.context.site()));
        let header = Header { signature: Signature::ROLL_CALL, released: 0 };
        // SAFETY: the rider is a reference, and the round is over.
        unsafe {
            self.assembly.widen(team.size() * size_of::<Statement>());
            self.assembly.begin(header, bytemuck::bytes_of(&Statement { signature, site }));
        }
        self.phase = Phase::Disputing;
    }

    #[cold]
    fn verdict(&self) -> Error {
        let statements =
            self.assembly.rider().chunks_exact(size_of::<Statement>()).map(bytemuck::pod_read_unaligned);
        let mut by_rank: Vec<(usize, Statement)> = self.tree.order().zip(statements).collect();
        by_rank.sort_by_key(|&(rank, _)| rank);
        let error = mismatch(by_rank.iter().map(|(_, statement)| statement.signature));
        with_sites(error, by_rank.iter().map(|&(rank, statement)| (rank, statement.site)))
    }
}
