//! Single values of any serializable type, sent, broadcast and gathered.

pub(crate) mod format;

use comm_core::{Error, Result, Status, Team};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::format::decode;
use crate::agreement::{agree, broadcast_vec};

fn encode<T: Serialize + ?Sized>(operation: &'static str, value: &T) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    format::encode(operation, value, &mut bytes).map(|()| bytes)
}

/// Sends `value` to rank `to` as one message, which [`recv_value`] receives. It may wait as [`Team::send`] does.
#[track_caller]
pub fn send_value<T: Serialize + ?Sized>(team: &Team, value: &T, to: usize, tag: u32) -> Result<()> {
    team.send(&encode("send_value", value)?, to, tag)
}

/// Receives what [`send_value`] has sent. `None` matches any rank or tag, and the status counts bytes.
///
/// A message that is no `T` is used up, and gives an [`Error::System`] that names its sender. The team stays usable.
#[track_caller]
pub fn recv_value<T: DeserializeOwned>(
    team: &Team,
    from: impl Into<Option<usize>>,
    tag: impl Into<Option<u32>>,
) -> Result<(T, Status)> {
    let (bytes, status) = team.recv_vec(from, tag)?;
    Ok((decode(&bytes, status.source)?, status))
}

/// Returns the `value` of `root` on every rank. That of other ranks is ignored. Collective.
///
/// If it cannot be encoded, or decoded on some rank, all ranks get an error and the team stays usable.
#[track_caller]
pub fn broadcast_value<T: Serialize + DeserializeOwned>(
    team: &Team,
    value: Option<T>,
    root: usize,
) -> Result<T> {
    const CALL: &str = "broadcast_value";
    let value = value.filter(|_| team.rank() == root);
    let encoded = match &value {
        Some(value) => encode(CALL, value),
        None if team.rank() == root => Err(Error::invalid(CALL, "the root must give a value")),
        None => Ok(Vec::new()),
    };
    let bytes = broadcast_vec(team, agree(team, CALL, encoded)?, root)?;
    agree(team, CALL, value.map_or_else(|| decode(&bytes, root), Ok))
}

/// Returns the `value` of every rank, in rank order, on `root`, and `None` on the others. Collective.
///
/// If one cannot be encoded or decoded, all ranks get an error and the team stays usable.
#[track_caller]
pub fn gather_value<T: Serialize + DeserializeOwned>(
    team: &Team,
    value: &T,
    root: usize,
) -> Result<Option<Vec<T>>> {
    const CALL: &str = "gather_value";
    let mine = agree(team, CALL, encode(CALL, value))?;
    let mut lens = vec![0; team.size()];
    team.all_gather(&[mine.len()], &mut lens)?;
    let mut all = vec![0; if team.rank() == root { lens.iter().sum() } else { 0 }];
    team.gather_varying(&mine, &mut all, &lens, root)?;
    let mut rest = &all[..];
    let next =
        |(from, &len): (usize, &usize)| decode(rest.split_off(..len).expect("the lengths add up"), from);
    agree(team, CALL, (team.rank() == root).then(|| lens.iter().enumerate().map(next).collect()).transpose())
}
