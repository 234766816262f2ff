//! What a team shares with its contexts and arrays: who is in it, and whether it still works.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, Weak};

use super::losses::Losses;
use super::windows::Windows;
use super::{Orphans, REMOTE, Span, Topology};
use crate::base::exit_state::{Departure, Exit, ExitState};
use crate::base::label::TeamId;
use crate::base::status::FAILED;
use crate::base::sync::fence;
use crate::base::system::this_thread;
use crate::group::job::Job;
use crate::seam::roster::Roster;

use crate::shm::Region;
use crate::shm::team_segment::{Layout, Member, TeamSegment};
use crate::{Error, Result};

/// In the gate: calls are counted.
pub(crate) const COUNTING: u8 = 1;
/// In the gate: the team has failed or ended.
pub(crate) const CLOSED: u8 = 2;
/// In the gate: calls are traced.
pub(crate) const TRACING: u8 = 4;

pub(crate) struct Group {
    /// Zero while calls can take their shortest path, so that one test covers all reasons not to.
    gate: AtomicU8,
    pub(crate) rank: usize,
    /// The rank in the whole job of each member.
    pub(crate) members: Arc<[usize]>,
    /// The same on all its ranks, and another than that of any team which shares a rank with it.
    pub(crate) name: u64,
    pub(crate) topology: Topology,
    /// Only if the ranks are on several nodes.
    pub(crate) span: Option<Span>,
    /// This rank's place among the members on its node. On one node, local ranks and ranks are the same.
    pub(crate) local_rank: usize,
    /// Shared by the members on this node, and laid out by local rank.
    pub(crate) segment: TeamSegment,
    pub(crate) job: Arc<Job>,
    /// The thread that made the team or last waited in it.
    pub(crate) thread: AtomicUsize,
    /// How many owned requests there are, with those that were dropped and have yet to end.
    pub(crate) owned_requests: Arc<AtomicUsize>,
    pub(super) orphans: OnceLock<Weak<dyn Orphans>>,
    pub(super) has_closing_thread: AtomicBool,
    pub(super) windows: Mutex<Windows>,
    pub(super) losses: Mutex<Losses>,
    failure: OnceLock<Error>,
}

impl Group {
    pub(crate) fn new(
        job: &Arc<Job>,
        region: Region,
        members: Arc<[usize]>,
        rank: usize,
        id: TeamId,
    ) -> Arc<Self> {
        let mut topology = Topology::new(members.iter().map(|&member| job.node_of(member)), rank);
        let network = job.network.as_ref().filter(|_| topology.node_count() > 1);
        topology.link = network.map(|network| network.link_name);
        let local_rank = topology.neighbours().partition_point(|&neighbour| neighbour < rank);
        let layout = Self::layout(job, topology.neighbours().len());
        let segment = TeamSegment { region, layout, me: local_rank, spins: job.spins };
        let gate = (u8::from(job.settings.statistics) * COUNTING) | (u8::from(job.trace.is_some()) * TRACING);
        let group = Arc::new(Self {
            gate: AtomicU8::new(gate),
            rank,
            name: id,
            // SAFETY: `drop` removes the channel before the segment goes.
            span: network.map(|network| unsafe { Span::new((network, id), &members, &topology, &segment) }),
            local_rank,
            segment,
            topology,
            members,
            job: job.clone(),
            thread: AtomicUsize::new(this_thread()),
            owned_requests: Arc::default(),
            orphans: OnceLock::new(),
            has_closing_thread: AtomicBool::new(false),
            windows: Mutex::default(),
            losses: Mutex::default(),
            failure: OnceLock::new(),
        });
        job.node.domain_of(job.rank).numa_node.inspect(|&node| group.segment.place_own_rings(node));
        job.adopt(&group);
        group
    }

    #[inline]
    pub(crate) fn size(&self) -> usize {
        self.members.len()
    }

    /// That of the region of a team with `size` members on this node.
    pub(crate) fn layout(job: &Job, size: usize) -> Layout {
        let all = job.network.as_ref().map_or(size, |network| network.placement.node_of.len());
        Layout::new([size, all], job.ring_size, job.settings.ring_size.is_some())
    }

    /// The number of members on this node.
    #[inline]
    pub(crate) fn local_size(&self) -> usize {
        self.segment.layout.size
    }

    /// The member with a local rank.
    #[inline]
    pub(crate) fn rank_at(&self, local_rank: usize) -> usize {
        self.topology.neighbours()[local_rank]
    }

    /// A member's local rank, or [`REMOTE`] if it is on another node.
    #[inline(always)]
    pub(crate) fn local_rank_of(&self, rank: usize) -> usize {
        self.span.as_ref().map_or(rank, |span| span.local_ranks[rank] as usize)
    }

    #[inline(always)]
    pub(crate) fn is_remote(&self, rank: usize) -> bool {
        self.span.is_some() && self.local_rank_of(rank) == REMOTE
    }

    /// This rank's own flags.
    #[inline(always)]
    pub(crate) fn own(&self) -> &Member {
        self.segment.own()
    }

    #[inline]
    pub(crate) fn gate(&self) -> u8 {
        self.gate.load(Relaxed)
    }

    pub(crate) fn stop_counting(&self) {
        self.gate.fetch_and(!(COUNTING | TRACING), Relaxed);
    }

    /// Fails if the team has. Once it has, nothing may touch the buffers of its pending operations.
    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.gate() & CLOSED == 0 { Ok(()) } else { Err(self.failure()) }
    }

    #[cold]
    pub(crate) fn failure(&self) -> Error {
        if !self.segment.region.is_held_here() {
            let detail = "this process is a fork of a rank, and only the rank itself can use its teams";
            return Error::unusable(detail);
        }
        self.failure.wait().clone()
    }

    /// Fails every later call of a forked child, and tells nobody.
    pub(crate) fn shut_gate(&self) {
        self.gate.fetch_or(CLOSED, Relaxed);
    }

    #[inline]
    pub(crate) fn check_rank(&self, operation: &'static str, role: &str, rank: usize) -> Result<()> {
        if rank < self.size() { Ok(()) } else { Err(self.no_such_rank(operation, role, rank)) }
    }

    #[cold]
    pub(crate) fn no_such_rank(&self, operation: &'static str, role: &str, rank: usize) -> Error {
        let last = self.size() - 1;
        Error::invalid(operation, format!("the {role} is rank {rank}, but the team's ranks are 0 to {last}"))
    }

    /// Takes this rank out of the team, and returns the error that every later call will give.
    #[cold]
    pub(super) fn close(&self, error: Error, departure: Departure) -> Error {
        let first = self.failure.set(error).is_ok();
        let is_held_here = self.segment.region.is_held_here();
        // Before the gate closes, since whoever sees it closed takes its buffers back.
        if let Some(span) = self.span.as_ref().filter(|_| is_held_here) {
            span.network.lock().depart(span.id, departure);
        }
        self.gate.fetch_or(CLOSED, Relaxed);
        if is_held_here {
            let exit = Exit { rank: self.rank, exit_state: departure.exit_state, cause: departure };
            // Pairs with the acquire in `departure_at`: who sees this sees all that the rank sent.
            let _ = self.own().control.departure.compare_exchange(0, exit.pack(), Release, Relaxed);
            // Pairs with the fence in `still_offers`: the departure is visible before the caller
            // changes a buffer that a peer may be reading through the kernel.
            fence(SeqCst);
            if first && departure.is_failure_of(self.rank) {
                self.raise_alarm(FAILED, exit);
            }
            if first {
                self.segment.wake_waiters_for(self.rank);
            }
        }
        self.failure()
    }

    /// Fails the team for a reason of this rank's own.
    pub(crate) fn fail(&self, error: Error) -> Error {
        self.note_own_error(&error, ExitState::Failed);
        self.fail_quietly(error)
    }

    /// The same, but it returns this error even if the team had failed before.
    pub(crate) fn fail_with(&self, error: Error) -> Error {
        self.fail(error.clone());
        error
    }

    fn fail_quietly(&self, error: Error) -> Error {
        let exit_state = if std::thread::panicking() { ExitState::Panicked } else { ExitState::Failed };
        self.close(error, Departure { rank: self.rank, exit_state })
    }

    /// Fails the team because an operation was given up with peers in the middle of it.
    pub(crate) fn abandon(&self, what: &str) -> Error {
        let detail =
            format!("rank {} gave up {what} halfway, so the team cannot be used any more", self.rank);
        let error = Error::Unusable { detail };
        if self.job.has_just_failed() { self.fail_quietly(error) } else { self.fail(error) }
    }

    /// Ends the team on this rank.
    pub(crate) fn end(&self, exit_state: ExitState) {
        let detail = "the team has been finalized or dropped, which ends its contexts, arrays and locks";
        self.close(Error::Unusable { detail: detail.into() }, Departure { rank: self.rank, exit_state });
        self.retire();
    }

    /// Counts the team as dropped. If it was the rank's last, the job is told how the rank has ended.
    pub(crate) fn leave_job_if_last(&self) {
        if self.job.node.count_team(self.job.rank, -1) > 0 {
            return;
        }
        let own =
            self.departure_at(self.local_rank).filter(|why| why.rank == self.rank).map(|why| why.exit_state);
        if std::thread::panicking() {
            self.job.node.depart(self.job.rank, ExitState::Panicked);
        } else if own.is_some_and(|it| it.is_failure() && it != ExitState::Revoked) {
            self.job.node.depart(self.job.rank, ExitState::Failed);
        }
        self.job.finish();
    }

    /// Why this rank is out of the team, or the member with this local rank.
    pub(crate) fn departure_at(&self, local_rank: usize) -> Option<Departure> {
        let word = self.segment.member(local_rank).control.departure.load(Acquire);
        Exit::unpack(word, self.size()).map(|exit| exit.cause)
    }

    /// Why another member will do nothing more in this team, if so.
    pub(crate) fn departure_of(&self, rank: usize) -> Option<Departure> {
        if let Some(span) = self.span.as_ref().filter(|_| self.is_remote(rank)) {
            return span.departure_of(rank).map(|why| self.as_seen_here(rank, why));
        }
        let exit_state = self.job.node.exit_state_of(self.members[rank]);
        let in_team = self.departure_at(self.local_rank_of(rank));
        let in_job = exit_state.map(|exit_state| Departure { rank, exit_state });
        // A thread drops its team before it is known to have returned an error.
        let has_only_left = in_team == Some(Departure { rank, exit_state: ExitState::Left });
        in_job.filter(|job| has_only_left && job.exit_state != ExitState::Died).or(in_team).or(in_job)
    }

    /// Whether what was just read from `rank`'s own buffer counts: a member withdraws a buffer that
    /// it has offered only by leaving the team.
    pub(crate) fn still_offers(&self, rank: usize) -> bool {
        // Pairs with the fence in `close`.
        fence(SeqCst);
        self.segment.member(self.local_rank_of(rank)).control.departure.load(Relaxed) == 0
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        if let Some(span) = self.span.as_ref().filter(|_| self.segment.region.is_held_here()) {
            span.network.lock().remove_channel(span.id);
        }
    }
}

impl std::fmt::Debug for Group {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Group").field("rank", &self.rank).field("size", &self.size()).finish_non_exhaustive()
    }
}
