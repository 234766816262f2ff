//! A collective in a team on several nodes: rounds inside each node, composed with a stage between the nodes.
//!
//! Every collective begins alike. A node's ranks arrive in a round, which brings any short data to their leader, local rank 0.
//! The leaders hold the header [`exchange`], and release their ranks in another round with what has come. That is all of a
//! short call. A long one goes on with a [`schedule`].

mod exchange;
mod folds;
mod followers;
mod moves;
mod nodes;
mod records;
mod release;
mod schedule;
mod traffic;

use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{Pod, Zeroable};

use self::exchange::{Exchange, HEADER, Header, Payload, parts};
use self::followers::Followers;
pub(super) use self::nodes::Nodes;
use self::records::Collect;
use self::release::Release;
use self::schedule::Schedule;
use self::traffic::{Traffic, out_of_step};
use super::Signature;
use super::node::{Barrier, Cursor, Fold, Machine, Workspace};
use super::sequence::{Turn, grow};
use super::signature::mismatch;
use super::task::{Folding, Goal, Moving, Pattern, Task};
use crate::base::seqlock::Text;
use crate::base::site::SiteText;
use crate::group::{Group, with_sites};
use crate::p2p::Endpoint;
use crate::progress::{LONGEST_NAP, may_nap};
use crate::shm::rounds::Draft;
use crate::shm::tree::MOST_WITHOUT_TREE;
use crate::{Error, Result};

/// In a header's flags: a block is too long to go inline, or a rank has dropped symmetric memory.
const HAS_LONG_BLOCKS: u64 = 1;
const HAS_DROPS: u64 = 2;
/// A rank has vetoed the call's result.
const HAS_VETO: u64 = 4;
/// Only in a release: the result is parts, for the call and its followers.
const HAS_FOLLOWERS: u64 = 8;

/// Up to this many bytes of records, each rank of a node looks through all for its own.
const WORTH_SORTING: usize = 512;

#[derive(Clone, Copy, Default, PartialEq)]
enum Phase {
    #[default]
    Idle,
    Arriving,
    /// The leader has followers, and waits for its node's offers.
    Collecting,
    Exchanging,
    Releasing,
    Scheduled,
    /// The ranks disagree. The leaders are collecting all call records, and the others wait for the error.
    Diagnosing,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct CallRecord {
    rank: u64,
    signature: Signature,
    site: SiteText,
}

/// One rank's part in the task that is running, and what all have in common.
#[derive(Default)]
pub(super) struct Across {
    pub(super) nodes: Nodes,
    phase: Phase,
    /// Whether the task's data goes with the header.
    is_inline: bool,
    pub(super) followers: Followers,
    cursor: Cursor,
    fold: Option<Fold>,
    /// In a short scan, the partial result of this node's ranks before this one.
    own_prefix: Vec<u8>,
    exchange: Exchange,
    /// Whether a block on this node is too long to go inline.
    has_long_blocks: bool,
    release: Release,
    /// Whether this rank has posted its offer of followers, which is its slot in the release's first round.
    has_offered: bool,
    /// Whether it has done all that the leader needs before the release, and has not slept since.
    is_nap_due: bool,
    schedule: Schedule,
    traffic: Traffic,
    /// The node's count of dropped allocations as the leader last reported it.
    drops: u64,
}

impl Across {
    pub(super) fn new(group: &Group) -> Self {
        Self { nodes: Nodes::new(group), release: Release::new(group), ..Self::default() }
    }

    /// The ranks of other nodes that wait for this one in a header exchange.
    pub(super) fn neighbours(&self, group: &Group) -> Vec<usize> {
        self.nodes
            .hops
            .iter()
            .filter(|_| group.local_rank == 0)
            .map(|hop| group.topology.ranks_on(hop.peer())[0])
            .collect()
    }

    pub(super) fn awaited(&self, group: &Group, workspace: &Workspace, endpoint: &Endpoint) -> Vec<usize> {
        let mut ranks = match self.phase {
            Phase::Diagnosing if group.local_rank != 0 => vec![group.rank_at(0)],
            Phase::Exchanging | Phase::Diagnosing => Vec::from_iter(
                self.exchange.awaited(&self.nodes).map(|node| group.topology.ranks_on(node)[0]),
            ),
            Phase::Scheduled if !self.schedule.is_in_rounds() => Vec::new(),
            _ => workspace.awaited(group),
        };
        ranks.extend(self.traffic.awaited(endpoint));
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    /// Starts `task` or goes on with it. Once it is finished, it says whether any rank has dropped symmetric memory since
    /// the last task that `reports_drops`. Until then every call has the same task. The caller fails the team with an error.
    #[inline]
    pub(super) fn advance(
        &mut self,
        turn: &mut Turn<'_>,
        task: &Task,
        reports_drops: bool,
    ) -> Result<Option<bool>> {
        let (group, is_leader) = (turn.group, turn.group.local_rank == 0);
        loop {
            self.phase = match self.phase {
                Phase::Idle => self.begin(turn, task).map(|()| Phase::Arriving)?,
                Phase::Arriving => match self.arrive(turn, task) {
                    Ok(false) => return Ok(None),
                    Err(error) if turn.workspace.disagreement.is_none() => return Err(error),
                    Err(_) if !is_leader => self.diagnose(turn),
                    _ if !is_leader => {
                        self.cursor = Cursor::with_written(1);
                        Phase::Releasing
                    }
                    outcome => {
                        let signature = if outcome.is_ok() { turn.signature } else { Signature::MISMATCHED };
                        self.start_exchange(group, signature, reports_drops)
                    }
                },
                Phase::Collecting => {
                    let Some(round) = turn.workspace.rounds.peek(&group.segment) else { return Ok(None) };
                    let folder = &mut turn.workspace.folder;
                    self.followers.collect((group, &self.nodes), &round, folder, &mut self.exchange);
                    Phase::Exchanging
                }
                Phase::Exchanging if self.exchange.advance(turn, &self.nodes, &mut self.traffic)? => {
                    self.end_exchange(turn, task)
                }
                Phase::Releasing if turn.run(&mut self.cursor, &mut self.release)? => {
                    self.is_nap_due = false;
                    if self.unload(group, task)? { Phase::Scheduled } else { Phase::Idle }
                }
                Phase::Releasing
                    if !is_leader && group.segment.member(0).record.mismatch_at.read().is_some() =>
                {
                    self.diagnose(turn)
                }
                Phase::Scheduled if self.schedule.advance(turn, &mut self.cursor, &mut self.traffic)? => {
                    Phase::Idle
                }
                Phase::Diagnosing => return self.verdict(turn)?.map_or(Ok(None), Err),
                Phase::Exchanging | Phase::Releasing | Phase::Scheduled => return Ok(None),
            };
            if self.phase == Phase::Idle {
                turn.workspace.is_vetoed |= self.release.flags & HAS_VETO != 0;
                return Ok(Some(self.release.flags & HAS_DROPS != 0));
            }
        }
    }

    fn begin(&mut self, turn: &Turn<'_>, task: &Task) -> Result<()> {
        let (group, nodes) = (turn.group, &self.nodes);
        let payload = Payload::of(nodes, task);
        self.exchange.reset(payload.unwrap_or_default());
        self.release.reset();
        (self.is_inline, self.has_long_blocks, self.has_offered) = (payload.is_some(), false, false);
        if let (&Task::Fold(Folding { op, goal, input, output, len, .. }), true) = (task, self.is_inline) {
            let mine = &mut self.exchange.first.mine;
            mine.resize(HEADER + if group.local_rank == 0 { op.widened(len) } else { 0 }, 0);
            let total = mine[HEADER..].as_mut_ptr();
            let is_apart = goal.is_scan() && op.is_widened() && nodes.own > 0;
            let own = if is_apart { grow(&mut self.own_prefix, op.widened(len))? } else { output };
            self.fold = Some(if goal.is_scan() {
                Fold::of_node(group, Folding::new(op, goal, input, own, len), is_apart, Some(total))
            } else {
                Fold::of_node(group, Folding::new(op, Goal::Root(0), input, total, len), true, None)
            });
        }
        Ok(())
    }

    fn arrive(&mut self, turn: &mut Turn<'_>, task: &Task) -> Result<bool> {
        let (group, mut collect) = (turn.group, None);
        let machine: &mut dyn Machine = match (task, &mut self.fold, self.is_inline) {
            (Task::Fold(_), Some(fold), true) => fold,
            (Task::Move(moving), _, true) => {
                let gathered =
                    (&mut self.exchange.first.mine, &mut self.release.checksum, &mut self.has_long_blocks);
                collect.insert(Collect::new(group, &self.nodes, moving, gathered))
            }
            _ => &mut Barrier,
        };
        let has_arrived = turn.run(&mut self.cursor, machine)?;
        // The release needs nothing from this rank but its slot. With that posted now, the rank need not run in between.
        let is_early = group.local_size() <= MOST_WITHOUT_TREE && machine.rounds() == 1;
        if group.local_rank != 0 && (is_early || has_arrived) && !self.has_offered {
            self.followers.make_offer(group, &self.nodes);
            let (offer, rounds) = (&self.followers.offer, &mut turn.workspace.rounds);
            let mut draft = Draft::new([offer.len() as u64, 0, 0, 0]);
            let room = rounds.room_apart(&group.segment, &mut draft, offer.len());
            // SAFETY: the room is for that many bytes.
            unsafe { rounds.writer.write(room, offer.as_ptr(), offer.len()) };
            rounds.post(&group.segment, turn.signature.header(), &draft, turn.signature.is_refused());
            (self.has_offered, self.is_nap_due) = (true, is_early);
            if has_arrived {
                // The leader may be collecting the offers.
                group.segment.member(0).control.wake();
            }
        }
        Ok(has_arrived)
    }

    /// Sleeps until the release, if that is all that this rank waits for and its leader will wake it. Says whether it has.
    pub(super) fn nap(&mut self, group: &Group, workspace: &Workspace) -> bool {
        let naps = std::mem::take(&mut self.is_nap_due) && self.release.ends_naps && may_nap(group);
        if naps {
            group.job.end_burst();
            // Ranks that wait for this one may then nap too.
            group.segment.note_core();
            workspace.rounds.nap(&group.segment, LONGEST_NAP);
        }
        naps
    }

    /// For the leader, once its node has arrived.
    fn start_exchange(&mut self, group: &Group, signature: Signature, reports_drops: bool) -> Phase {
        let mut flags = if self.has_long_blocks { HAS_LONG_BLOCKS } else { 0 };
        let drops = group.segment.header().drops.load(Relaxed);
        if reports_drops && std::mem::replace(&mut self.drops, drops) != drops {
            flags |= HAS_DROPS;
        }
        // The round in which the ranks arrived orders this after their stores.
        if group.segment.header().veto.swap(0, Relaxed) != 0 {
            flags |= HAS_VETO;
        }
        let mut header = Header::new(signature);
        (header.checksum, header.flags) = (self.release.checksum, flags);
        self.exchange.first.set_header(header);
        self.followers.make_offer(group, &self.nodes);
        let is_alone =
            self.followers.offer.is_empty() || signature == Signature::MISMATCHED || signature.is_refused();
        if is_alone { Phase::Exchanging } else { Phase::Collecting }
    }

    fn end_exchange(&mut self, turn: &mut Turn<'_>, task: &Task) -> Phase {
        let (group, mut header, is_alone) =
            (turn.group, self.exchange.first.header(), self.exchange.following == 0);
        let is_routed = is_alone && matches!(self.exchange.first.payload, Payload::Routed);
        let result = self.exchange.result();
        header.flags |= if is_alone { 0 } else { HAS_FOLLOWERS };
        let is_shared = match *task {
            Task::Fold(Folding { goal: Goal::Root(root), .. })
            | Task::Move(Moving { pattern: Pattern::Gather { root }, .. })
                if is_alone =>
            {
                !group.is_remote(root) && root != group.rank
            }
            _ => group.local_size() > 1,
        };
        self.release.load(header, result, is_shared);
        if is_shared && is_routed && result.len() > WORTH_SORTING {
            self.release.sort(group, result);
        }
        if header.signature == turn.signature { Phase::Releasing } else { self.diagnose(turn) }
    }

    /// Takes this rank's part of what has come with the header, and writes the schedule for the rest, if there is any.
    fn unload(&mut self, group: &Group, task: &Task) -> Result<bool> {
        let failed = || out_of_step(group.rank_at(0));
        // SAFETY: it lies in a buffer of this rank's, or in the leader's round, and this rank has not posted since.
        let mut result = self.release.result.map_or(&[][..], |result| unsafe { &*result });
        if self.release.flags & HAS_FOLLOWERS != 0 {
            let mut parts = parts(result);
            result = parts.next().ok_or_else(failed)?.1;
            for (_, result) in parts {
                let follower = self.followers.finish_next().ok_or_else(failed)?;
                self.take_inline(group, &follower, result).ok_or_else(failed)?;
            }
        }
        if let (Task::Move(moving), 1..) = (task, self.release.checksum) {
            moving.counts().ok_or_else(failed)?.is_mismatched.set(true);
            return Ok(false);
        } else if self.is_inline {
            self.take_inline(group, task, result).ok_or_else(failed)?;
        }
        match *task {
            _ if self.is_inline && self.release.flags & HAS_LONG_BLOCKS == 0 => return Ok(false),
            Task::Barrier => return Err(failed()),
            Task::Move(moving) => moves::write(&mut self.schedule, group, &self.nodes, moving),
            Task::Fold(folding) => folds::write(&mut self.schedule, group, &self.nodes, folding)?,
        }
        Ok(true)
    }

    /// Returns `None` unless `result` is what the task expects.
    fn take_inline(&mut self, group: &Group, task: &Task, result: &[u8]) -> Option<()> {
        let (me, size) = (group.rank, group.size());
        match *task {
            Task::Barrier => {}
            // SAFETY: the task's buffers are valid.
            Task::Move(moving) => unsafe {
                records::unload(&moving, (me, size), self.nodes.longest_block(moving.pattern), result)?
            },
            Task::Fold(Folding { goal, .. })
                if goal.ranks_for(me, size) == 0 || goal.is_scan() && self.nodes.own == 0 => {}
            Task::Fold(Folding { op, len, .. }) if result.len() != op.widened(len) => return None,
            // SAFETY: the task's buffers are valid, and the result is as long as they require.
            Task::Fold(Folding { op, goal, output, len, .. }) => unsafe {
                let own = if op.is_widened() { self.own_prefix.as_mut_ptr() } else { output };
                match goal {
                    Goal::All | Goal::Root(_) => op.narrow(output, result.as_ptr(), len),
                    Goal::Scatter => {
                        op.narrow(output, result.as_ptr().add(op.widened(len / size * me)), len / size)
                    }
                    _ => folds::finish_scan(
                        &op,
                        output,
                        result.as_ptr(),
                        (goal.ranks_for(group.local_rank, 0) > 0).then_some(own),
                        len,
                    ),
                }
            },
        }
        Some(())
    }

    /// Says where this rank is. That of the leader also tells the node's other ranks that there is a mismatch.
    #[cold]
    fn diagnose(&mut self, turn: &mut Turn<'_>) -> Phase {
        let group = turn.group;
        group.publish_site((turn.site)());
        if group.local_rank == 0 {
            let signatures = turn
                .workspace
                .disagreement
                .take()
                .unwrap_or_else(|| vec![turn.signature; group.local_size()]);
            self.exchange.reset(Payload::Joined);
            self.exchange.first.set_header(Header::new(Signature::CALL_RECORDS));
            for ((&rank, signature), site) in
                group.topology.neighbours().iter().zip(signatures).zip(group.sites_on_node())
            {
                self.exchange.first.mine.extend_from_slice(bytemuck::bytes_of(&CallRecord {
                    rank: rank as u64,
                    signature,
                    site,
                }));
            }
        }
        Phase::Diagnosing
    }

    /// The mismatch, once it is known.
    #[cold]
    fn verdict(&mut self, turn: &mut Turn<'_>) -> Result<Option<Error>> {
        let published = &turn.group.segment.header().mismatch;
        if turn.group.local_rank != 0 {
            return Ok(published.read().map(|text| Error::mismatch(text.to_string())));
        } else if !self.exchange.advance(turn, &self.nodes, &mut self.traffic)? {
            return Ok(None);
        }
        let records = self.exchange.result().chunks_exact(size_of::<CallRecord>());
        let mut records: Vec<CallRecord> = records.map(bytemuck::pod_read_unaligned).collect();
        records.sort_by_key(|record| record.rank);
        let error = mismatch(records.iter().map(|record| (record.rank as usize, record.signature)));
        let error = with_sites(error, records.iter().map(|record| (record.rank as usize, record.site)));
        published.write(Text::new(&error));
        turn.group.segment.wake_all();
        Ok(Some(error))
    }
}
