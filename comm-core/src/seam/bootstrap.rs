//! The seam between the core and whatever started the job.

use std::sync::{Arc, Mutex};

use crate::Result;

/// A job's bootstrap until it is finalized. Its link fetches addresses through it, on any thread.
pub type SharedBootstrap = Arc<Mutex<Option<Box<dyn Bootstrap>>>>;

/// Tells a rank who it is, and lets ranks swap a few values before they can reach each other.
///
/// Dropping one without [`finalize`](Self::finalize) never waits for a peer.
pub trait Bootstrap: Send {
    /// What to call this back end in messages.
    fn name(&self) -> &'static str;

    /// This process's number, below [`size`](Self::size).
    fn rank(&self) -> usize;

    /// The number of ranks in the job.
    fn size(&self) -> usize;

    /// The launcher's name for the job, the same on every rank.
    fn job_id(&self) -> &str;

    /// Publishes a value of any length under a key of this rank. A key may be put once.
    fn put(&mut self, key: &str, value: &[u8]) -> Result<()>;

    /// Fetches what `rank` put before an earlier fence. A key that nobody put is an error.
    ///
    /// It is called for as long as the job runs, so it must not need any other rank to be there.
    fn get(&mut self, rank: usize, key: &str) -> Result<Vec<u8>>;

    /// Waits for every rank. With `collect`, all earlier puts become visible to all ranks.
    fn fence(&mut self, collect: bool) -> Result<()>;

    /// Says that no more fences will come, and that only `key` will still be fetched, if this rank has put it.
    fn finish_start(&mut self, _key: &str) -> Result<()> {
        Ok(())
    }

    /// Tells the launcher that this rank fails because `rank` was lost, so that it can name the first cause.
    fn blame(&mut self, _rank: usize) {}

    /// Tells the launcher that this rank goes on without `ranks`, so that their failure need not be the job's.
    fn go_on_without(&mut self, _ranks: &[usize]) {}

    /// Whether [`finalize`](Self::finalize) would wait for ever for a rank that has died.
    fn needs_every_rank(&self) -> bool {
        false
    }

    /// Whether something that outlasts all ranks carries out [`abort`](Self::abort). If not, the ranks do.
    fn has_launcher(&self) -> bool {
        true
    }

    /// Asks the launcher to end every rank with `status`. The caller exits if this returns.
    fn abort(&mut self, status: i32, reason: &str);

    /// Tells the launcher that this rank leaves in good order.
    fn finalize(self: Box<Self>) -> Result<()>;
}
