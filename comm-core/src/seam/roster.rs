//! What the network needs of its own node, so that it does not have to know of shared memory.

use std::sync::atomic::AtomicU64;

use crate::base::exit_state::{Exit, ExitState};
use crate::base::status::{Account, Deadlock, LastError, Purpose};

/// What the ranks of this node keep in common. Ranks count within the job.
pub(crate) trait Roster: Send + Sync {
    /// A number that grows whenever the node learns of a failure or of a rank's exit.
    fn epoch(&self) -> u64;
    fn advance_epoch(&self);
    /// Looks for ranks of the node whose processes have ended, unless some rank has just done that.
    fn sweep(&self);
    /// Says that a rank of the node is out of the job.
    fn depart(&self, rank: usize, exit_state: ExitState);
    /// Says that a rank of the node has no team left, and that all it has sent has arrived.
    fn finish(&self, rank: usize);
    /// Those of the node's own ranks.
    fn exits(&self) -> Vec<Exit>;
    /// The exits that the node has heard of, in that order, and then zeros. Each rank has room for one of each certainty.
    fn exit_log(&self) -> &[AtomicU64];

    /// The last error of a rank of the node.
    fn last_error_of(&self, rank: usize) -> Option<LastError>;
    /// The first few errors that ranks of any node have ended with, for those who were never in contact with them.
    fn first_errors(&self) -> Vec<LastError>;
    fn note_first_error(&self, error: LastError);

    /// Answers an inquiry, with an account of each rank of the node.
    fn accounts(&self, purpose: Purpose) -> Vec<Account>;
    fn tell_deadlock(&self, deadlock: Deadlock);

    /// Kills the other processes of the node that are still in the job.
    fn kill_ranks(&self);
}

/// A thread that sleeps in a wait, and that any traffic must wake.
pub(crate) trait Sleeper {
    fn wake(&self);
}
