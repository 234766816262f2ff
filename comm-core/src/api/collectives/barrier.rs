//! The barrier, in its three forms.

use super::plan::Plan;
use crate::api::requests::Output;
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature, Task};
use crate::{Pending, Request, Result, Scope, Team};

impl Team {
    /// Waits until every rank has called this. All puts that a rank made through this team before
    /// the call have then landed.
    #[inline]
    #[track_caller]
    pub fn barrier(&self) -> Result<()> {
        if self.group().gate() != 0 {
            return self.barrier_slowly();
        }
        self.caller().note_caller();
        self.access().flush_for_barrier()?;
        self.collectives().meet(Signature::new(Call::Barrier))
    }

    #[cold]
    #[track_caller]
    fn barrier_slowly(&self) -> Result<()> {
        let _call = self.caller().call("barrier", None);
        self.collectives().meet(self.plan_barrier()?.signature)
    }

    /// Starts a [`barrier`](Self::barrier). It first waits for this team's puts to other nodes to land.
    ///
    /// Like all collectives of a team, blocking or not, it runs in the order in which they were called.
    #[track_caller]
    pub fn start_barrier(&self) -> Result<Pending<()>> {
        let _call = self.caller().call("start_barrier", None);
        // SAFETY: a barrier has no buffers.
        self.start_owned("barrier", (), |(), _| (), |()| unsafe { self.plan_barrier()?.start(self) })
    }

    fn plan_barrier(&self) -> Result<Plan> {
        self.caller().enter(Operation::Barrier, 0)?;
        self.access().flush_for_barrier()?;
        Ok(Plan { signature: Signature::new(Call::Barrier), task: Task::Barrier, attachment: None })
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts a [`barrier`](Team::barrier).
    ///
    /// Like all collectives of a team, blocking or not, it runs in the order in which they were called.
    #[track_caller]
    pub fn barrier(&'scope self) -> Result<Request<'scope, ()>> {
        let _call = self.team.caller().call("start barrier", None);
        // SAFETY: a barrier has no buffers.
        unsafe { self.start(self.team.plan_barrier()?, Output::NOTHING) }
    }
}
