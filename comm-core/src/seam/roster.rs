//! What the network needs of its own node, so that it does not have to know of shared memory.

use crate::base::exit_state::ExitState;
use crate::base::status::{Account, LastError, ReportRequest};

/// What the ranks of this node keep in common. Ranks count within the job.
pub(crate) trait Roster: Send + Sync {
    /// One for each rank of the node.
    fn accounts(&self) -> Vec<Account>;
    /// The nanoseconds for which a rank of the node has looked for work in vain.
    fn stuck_for(&self, rank: usize) -> u64;
    /// Whether a long wait may be reported, and that the one which was goes on.
    fn grant_report(&self, request: ReportRequest) -> bool;
    fn renew_report(&self);
    /// For a rank of the node: whether it is out of all its teams, and its last error.
    fn standing_of(&self, rank: usize) -> Option<(bool, Option<LastError>)>;
    /// Tells the node that one of its ranks is out of the job.
    fn depart(&self, rank: usize, exit_state: ExitState);
    /// These three are about ranks of any node that did not leave in good order, for those never in contact with them.
    fn note_failure(&self, rank: usize, exit_state: ExitState);
    fn failure_of(&self, rank: usize) -> Option<ExitState>;
    fn failures(&self) -> Vec<(usize, ExitState)>;
}

/// A thread that sleeps in a wait, and that any traffic must wake.
pub(crate) trait Sleeper {
    fn wake(&self);
}
