//! Turns a failure on one rank into a failure on all.

use comm_core::{BackendErrorKind, Error, Op, Result, Team};

/// Returns `mine` if every rank succeeded. A rank that did not keeps its own error, and the others get
/// that of the first such rank. Collective.
pub(crate) fn agree<R>(team: &Team, operation: &'static str, mine: Result<R>) -> Result<R> {
    let mut first = [if mine.is_err() { team.rank() } else { usize::MAX }];
    team.all_reduce(&mut first, Op::Min)?;
    let [first] = first;
    if first == usize::MAX {
        return mine;
    }
    let (mut head, mut text) = ([0; 2], Vec::new());
    if let Err(error) = &mine {
        let kind = match error {
            Error::OutOfMemory { .. } => 1,
            Error::InvalidArgument { .. } => 2,
            Error::Library { .. } => 3,
            _ => 0,
        };
        text = error.to_string().into_bytes();
        head = [kind, text.len()];
    }
    team.broadcast(&mut head, first)?;
    text.resize(head[1], 0);
    team.broadcast(&mut text, first)?;
    mine?;
    let cause = format!("on rank {first}: {}", String::from_utf8_lossy(&text));
    Err(match head[0] {
        1 => Error::out_of_memory(format!("{operation} failed {cause}")),
        2 => Error::invalid(operation, format!("refused {cause}")),
        3 => Error::library("GPU", format!("{operation} failed {cause}")),
        _ => Error::backend("GPU", BackendErrorKind::PeerFailed, 0, format!("{operation} failed {cause}")),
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
