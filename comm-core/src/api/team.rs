//! A set of ranks that communicate, as one of them sees it.

use std::cell::RefCell;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use super::context::Context;
use super::requests::OwnedRequests;
use crate::Result;
use crate::base::exit_state::ExitState;
use crate::base::label::{TeamId, WORLD};
use crate::collective::{Call, Collectives, Signature, TeamState};
use crate::group::job::Job;
use crate::group::{Group, Topology};
use crate::progress::{Awaited, Caller, Helper, Waiter};
use crate::rma::{Access, Heap};

use crate::shm::Region;

/// A set of ranks that exchange messages, run collectives and share symmetric memory.
///
/// A team can move to another thread but not be shared between threads. For a second thread, make a
/// [`duplicate`](Self::duplicate) or a [`context`](Self::context).
///
/// All ranks of a team must call its collectives in the same order, with arguments that agree;
/// otherwise all get [`Error::Mismatch`](crate::Error::Mismatch). Dropping a team waits for nobody,
/// and ranks that still need this one get [`Error::PeerLost`](crate::Error::PeerLost). Requests that were dropped before
/// it still run to their end.
///
/// ```
/// # use comm_core::internal::facade as unicomm;
/// unicomm::threads(3, |team| {
///     let mut ranks = vec![0; team.size()];
///     team.all_gather(&[team.rank()], &mut ranks)?;
///     assert_eq!(ranks, [0, 1, 2]);
///     team.finalize()
/// })?;
/// # Ok::<(), unicomm::Error>(())
/// ```
pub struct Team {
    pub(super) owned: OneThread<OwnedRequests>,
    /// It comes before the rest, so that the helper thread has ended before the job does.
    pub(super) state: OneThread<TeamState>,
    pub(super) heap: OneThread<RefCell<Heap>>,
    pub(super) context: OneThread<Context>,
    pub(super) role: Role,
}

/// What a team is to its job.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// It has all ranks that the job began with.
    World,
    /// It was shrunk from the world, or from such a team.
    Survivors,
    Part,
}

/// A field that is not `Sync`. When a team is shared, the compiler then says what to do, instead of listing its cells.
pub(super) struct OneThread<T>(pub(super) T);

impl<T> Deref for OneThread<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

#[diagnostic::on_unimplemented(
    message = "a `Team` cannot be shared between threads",
    label = "this shares a `Team`",
    note = "give each thread a team of its own from `team.duplicate()`, or a `team.context()` for one-sided calls",
    note = "or start the call on this thread, as with `team.start_send(..)`, and move only its `Pending`"
)]
trait Shareable {}

// SAFETY: nothing meets the bound. Its lifetime keeps the compiler from checking that until the type is used.
unsafe impl<T> Sync for OneThread<T> where for<'a> &'a Team: Shareable {}

impl Team {
    /// All teams of a rank have the same `helper`.
    pub(super) fn new(
        (job, helper): (&Arc<Job>, Arc<Helper>),
        region: Region,
        members: Arc<[usize]>,
        rank: usize,
        id: TeamId,
    ) -> Self {
        let group = Group::new(job, region, members, rank, id);
        job.node.count_team(job.rank, 1);
        job.forget_last_error();
        let state = TeamState::new(&group, helper);
        Self {
            owned: OneThread(OwnedRequests::default()),
            state: OneThread(state),
            heap: OneThread(RefCell::default()),
            context: OneThread(Context::new(group)),
            role: if id == WORLD { Role::World } else { Role::Part },
        }
    }

    #[inline(always)]
    pub(super) fn access(&self) -> &Access {
        &self.context.access
    }

    #[inline(always)]
    pub(super) fn caller(&self) -> &Caller {
        self.access()
    }

    #[inline(always)]
    pub(super) fn collectives(&self) -> Collectives<'_> {
        Collectives { caller: self.caller(), state: &self.state }
    }

    #[inline]
    pub(super) fn waiter(&self, operation: &'static str) -> Waiter<'_> {
        self.collectives().waiter(operation)
    }

    #[inline]
    pub(crate) fn group(&self) -> &Group {
        &self.caller().group
    }

    #[inline(always)]
    pub(crate) fn spans_nodes(&self) -> bool {
        self.group().span.is_some()
    }

    /// This rank's number in the team, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group().rank
    }

    /// The number of ranks in the team.
    #[inline]
    pub fn size(&self) -> usize {
        self.group().size()
    }

    /// How the team's ranks are spread over nodes.
    pub fn topology(&self) -> &Topology {
        &self.group().topology
    }

    /// Ends the team once all its ranks have called this. Finalizing the team of all ranks leaves
    /// the job, and ends this rank's other teams too. A team that was [shrunk](Self::shrink) from that one takes its
    /// place, once that has failed or been dropped.
    #[track_caller]
    pub fn finalize(self) -> Result<()> {
        let call = self.caller().call("finalize", None);
        self.group().check()?;
        // A link may not check that the target of a native transfer is still there, so another thread's must finish first.
        if let Some(span) = &self.group().span {
            span.network.lock().retire_windows_of(span.id);
            let look =
                || (!span.network.lock().is_using_natively(&self.group().members)).then_some(()).into();
            self.waiter("finalize").until(look, || Awaited::Ranks(Vec::new()))?;
        }
        self.collectives().meet(Signature::new(Call::Finalize))?;
        // Dropped requests have gone on during that wait, and no rank will take their data now.
        self.owned.is_finalized.set(true);
        self.group().remove_windows(None);
        drop(call);
        let job = &self.group().job;
        match self.role {
            Role::Part => Ok(()),
            Role::Survivors if job.has_open_world() => Ok(()),
            _ => self.finish_trace().and_then(|()| job.leave()).and_then(|()| job.closing.join()),
        }
    }

    /// Ends the whole job at once, with `status` as its exit status, or 1 where that would pass for success.
    /// No destructors run.
    ///
    /// Where the ranks are threads, that ends their process.
    pub fn abort(&self, status: i32) -> ! {
        self.group().job.abort(if status == 0 { 1 } else { status })
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let group = self.group();
        // The others may end as soon as they hear of this, and rank 0 takes in the trace.
        group.job.trace.iter().filter(|_| self.role != Role::Part).for_each(|trace| trace.flush());
        let is_held_here = group.segment.region.is_held_here();
        if is_held_here && self.owned.end_later(&self.state) {
            return;
        }
        group.end(if std::thread::panicking() { ExitState::Panicked } else { ExitState::Left });
        if is_held_here {
            self.owned.end(&self.state);
            group.leave_job_if_last();
            if self.role == Role::World {
                self.take_in_last_events();
            } else {
                self.keep_segment();
            }
        }
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
