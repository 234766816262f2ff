//! A set of ranks that communicate, as one of them sees it.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;

use super::context::Context;
use crate::Result;
use crate::base::exit_state::ExitState;
use crate::base::label::{TeamId, WORLD};
use crate::collective::{Call, Engine};
use crate::group::job::Job;
use crate::group::{CLOSED, Group, Topology};
use crate::p2p::Endpoint;
use crate::rma::Heap;
use crate::shm::Region;

/// A set of ranks that exchange messages, run collectives and share symmetric memory.
///
/// A team can move to another thread but not be shared between threads. For a second thread, make a
/// [`duplicate`](Self::duplicate) or a [`context`](Self::context).
///
/// All ranks of a team must call its collectives in the same order, with arguments that agree;
/// otherwise all get [`Error::Mismatch`](crate::Error::Mismatch). Dropping a team waits for nobody,
/// and ranks that still need this one get [`Error::PeerLost`](crate::Error::PeerLost).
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
    pub(crate) context: Context,
    pub(crate) endpoint: RefCell<Endpoint>,
    pub(crate) engine: RefCell<Engine>,
    pub(crate) heap: RefCell<Heap>,
    is_world: bool,
}

// SAFETY: the raw pointers in the endpoint and the engine refer to the buffers of pending
// operations. Those exist only during a call or a scope, which borrows the team and so keeps it on
// its thread; a team that has failed never follows them again.
unsafe impl Send for Team {}

impl Team {
    pub(crate) fn new(
        job: &Arc<Job>,
        region: Region,
        members: Arc<[usize]>,
        rank: usize,
        id: TeamId,
    ) -> Self {
        let group = Group::new(job, region, members, rank, id);
        job.node.count_team(job.rank, 1);
        job.forget_last_error();
        Self {
            endpoint: RefCell::new(Endpoint::new(&group)),
            engine: RefCell::new(Engine::new(&group)),
            heap: RefCell::default(),
            context: Context::new(group),
            is_world: id == WORLD,
        }
    }

    #[inline]
    pub(crate) fn group(&self) -> &Group {
        &self.context.group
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
    /// the job, and ends this rank's other teams too.
    #[track_caller]
    pub fn finalize(self) -> Result<()> {
        let call = self.context.call("finalize", None);
        self.group().check()?;
        match &self.group().span {
            Some(span) => self.finalize_across(span)?,
            None => self.synchronize(Call::Finalize)?,
        }
        drop(call);
        if self.is_world { self.finish_trace().and_then(|()| self.group().job.leave()) } else { Ok(()) }
    }

    /// Ends the whole job at once, with `status` as its exit status, or 1 where that would pass for success.
    /// No destructors run.
    ///
    /// Where the ranks are threads, that ends their process.
    pub fn abort(&self, status: i32) -> ! {
        self.group().job.abort(if status == 0 { 1 } else { status })
    }

    /// Moves the team's pending operations along, and says whether any moved. A part that is in use
    /// further up the stack is left alone.
    pub(crate) fn progress(&self) -> bool {
        let group = self.group();
        if group.gate() & CLOSED != 0 {
            return false;
        }
        let messages = self.endpoint.try_borrow_mut().is_ok_and(|mut endpoint| endpoint.progress(group));
        let collectives = self.engine.try_borrow_mut().is_ok_and(|mut engine| engine.progress(self));
        messages | collectives
    }
}

impl Drop for Team {
    fn drop(&mut self) {
        let group = self.group();
        // The others may end as soon as they hear of this, and rank 0 takes in the trace.
        group.job.trace.iter().filter(|_| self.is_world).for_each(|trace| trace.flush());
        group.end(if std::thread::panicking() { ExitState::Panicked } else { ExitState::Left });
        if group.segment.region.is_held_here() {
            group.job.node.count_team(group.job.rank, -1);
            if self.is_world {
                self.take_in_last_events();
            }
        }
    }
}

impl fmt::Debug for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Team").field("rank", &self.rank()).field("size", &self.size()).finish_non_exhaustive()
    }
}
