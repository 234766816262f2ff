//! The small collectives with which a team's hosts set its GPUs up.

use comm_core::internal::agreement::{self, Call, Signature};
use comm_core::{BackendErrorKind, Error, Op, Result, Team};

/// Returns `mine` if every rank succeeded. A rank that did not keeps its own error, and the others get
/// that of the first such rank. Collective.
pub(crate) fn agree<R>(team: &Team, call: Call, mine: Result<R>) -> Result<R> {
    agree_as(team, Signature::new(call), mine)
}

/// Likewise under any signature.
pub(crate) fn agree_as<R>(team: &Team, signature: Signature, mine: Result<R>) -> Result<R> {
    agreement::agree(team, signature, mine, |rank, theirs| {
        let operation = signature.name();
        let detail = format!("{operation} failed on rank {rank}: {theirs}");
        match theirs {
            Error::OutOfMemory { .. } => Error::out_of_memory(detail),
            Error::InvalidArgument { .. } => {
                Error::invalid(operation, format!("refused on rank {rank}: {theirs}"))
            }
            Error::Library { .. } => Error::library("GPU", detail),
            _ => Error::backend("GPU", BackendErrorKind::PeerFailed, 0, detail),
        }
    })
}

/// Whether `mine` is true on every rank. Collective.
pub(crate) fn on_all(team: &Team, mine: bool) -> Result<bool> {
    let mut all = [u8::from(mine)];
    team.all_reduce(&mut all, Op::And).map(|()| all == [1])
}

/// Every rank's `mine`. Collective.
pub(crate) fn gather<T: bytemuck::Pod>(team: &Team, mine: T) -> Result<Vec<T>> {
    let mut all = vec![T::zeroed(); team.size()];
    team.all_gather(&[mine], &mut all).map(|()| all)
}
