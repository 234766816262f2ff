//! What other crates build their own collectives on. Each function is collective, and compares the ranks' signatures.

use super::team::Team;
pub use crate::base::site::{Site, SiteText};
use crate::base::statistics::Operation;
pub use crate::collective::{Call, Signature, mismatch};
pub use crate::group::with_sites;
use crate::{Error, Op, Reduce, Result};

/// Returns `mine` if all ranks succeeded or this one failed. Otherwise returns what `blame` makes of the first rank
/// that failed, and of its error. The team stays usable.
pub fn agree<R>(
    team: &Team,
    signature: Signature,
    mine: Result<R>,
    blame: impl FnOnce(usize, Error) -> Error,
) -> Result<R> {
    let _call = team.caller().call(signature.name(), None);
    team.collectives().agree_with(signature, mine, blame)
}

/// As [`Team::all_reduce`]. `T` must support `op`.
pub fn all_reduce<T: Reduce>(team: &Team, signature: Signature, data: &mut [T], op: Op) -> Result<()> {
    let _call = team.caller().call(signature.name(), None);
    team.caller().enter(Operation::AllReduce, size_of_val(data))?;
    team.collectives().all_reduce(signature, data, op)
}
