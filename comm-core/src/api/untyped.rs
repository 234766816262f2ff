//! What the interfaces for C and Python need of teams and contexts besides their public calls.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

pub use super::area::{Area, NonBlocking};
pub use super::subset::subset;
use crate::Result;
use crate::api::context::Context;
use crate::api::team::Team;
use crate::base::statistics::Operation;
pub use crate::base::update::Action;
use crate::group::Group;
use crate::progress::Awaited;
use crate::rma::Remote;
pub use crate::rma::Spacing;

/// What any thread may do with a team while another is using it.
#[derive(Clone, Debug)]
pub struct TeamRef(Arc<Group>);

impl TeamRef {
    /// That of `team`.
    pub fn of(team: &Team) -> Self {
        Self(team.caller().group.clone())
    }

    /// As [`Team::context`].
    pub fn context(&self) -> Result<Context> {
        Context::lend(&self.0)
    }

    /// As [`Team::abort`], but a `status` of 0 ends the job with success.
    pub fn abort(&self, status: i32) -> ! {
        self.0.job.abort(status)
    }

    /// Fails the team. The other ranks get `PeerLost`, which quotes `error`.
    pub fn fail(&self, error: crate::Error) {
        self.0.fail(error);
    }

    /// Leaves the job without waiting for the other ranks.
    pub fn leave(&self) -> Result<()> {
        self.0.job.leave()
    }
}

/// The context through which a team makes its own one-sided calls.
pub fn context_of(team: &Team) -> &Context {
    &team.context
}

/// Refuses a collective whose arguments the binding has found wrong, so that the other ranks do not wait for it.
pub fn refuse(team: &Team, call: crate::collective::Call, detail: String) -> crate::Error {
    team.collectives().refuse(call, detail)
}

/// Has the ranks compare `code` too, in the collectives on slices that `body` makes or starts. It is 0 for a flat array,
/// twice the length of a matrix's rows, or an odd hash of another shape. It has 30 bits.
#[inline(always)]
pub fn with_shape<R>(team: &Team, code: u32, body: impl FnOnce() -> R) -> R {
    team.caller().shape.set(code);
    let result = body();
    team.caller().shape.set(0);
    result
}

/// Gives the team's next messages a code for their type and shape, which a receiver finds in its `Status`.
#[inline(always)]
pub fn set_contents(team: &Team, code: u16) {
    team.state.endpoint().contents = code;
}

/// The rank in the whole job of each of the team's.
pub fn members_of(team: &Team) -> Arc<[usize]> {
    team.group().members.clone()
}

/// As [`Context::quiet`], for the writes of all of this rank's contexts to members of this one's team.
pub fn quiet_all(context: &Context) -> Result<()> {
    // Pairs with another rank's, as in `quiet`.
    fence(SeqCst);
    context.access.flush_team("quiet")?;
    context.access.group.check()
}

/// As [`quiet_all`], for the writes to some of the members.
pub fn quiet_ranks(context: &Context, ranks: impl Iterator<Item = usize>) -> Result<()> {
    let group = &*context.access.group;
    // As above.
    fence(SeqCst);
    context
        .access
        .flush_ranks("quiet", ranks.filter(|&rank| group.is_remote(rank)).map(|rank| (group, rank)))?;
    group.check()
}

/// As [`Context::put_strided`].
///
/// # Safety
/// The runs from `data` are readable.
pub unsafe fn put_spaced(context: &Context, to: Remote<u8>, data: *const u8, spacing: Spacing) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { context.access.put_spaced(to.place, data, spacing) }
}

/// As [`Context::get_strided`].
///
/// # Safety
/// The runs from `into` are writable, and do not overlap.
pub unsafe fn get_spaced(context: &Context, from: Remote<u8>, into: *mut u8, spacing: Spacing) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { context.access.get_spaced(from.place, into, spacing) }
}

/// Waits until `look` finds something in this rank's memory, which any rank may write.
#[inline(always)]
pub fn wait<R>(context: &Context, operation: &'static str, mut look: impl FnMut() -> Option<R>) -> Result<R> {
    context.access.enter(Operation::WaitUntil, 0)?;
    context.access.line.set(None);
    context.waiter(operation).until(|| look().into(), || Awaited::AnyWriter)
}

/// Like [`wait`], but returns `None` instead of waiting.
pub fn test<R>(
    context: &Context,
    operation: &'static str,
    look: impl FnMut() -> Option<R>,
) -> Result<Option<R>> {
    context.access.enter(Operation::WaitUntil, 0)?;
    context.waiter(operation).glance(look, || Awaited::AnyWriter)
}
