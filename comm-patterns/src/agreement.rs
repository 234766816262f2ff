//! Bringing all ranks of a team to the same outcome.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io;

use comm_core::{Error, Op, Result, Team};

/// Returns the `bytes` of `root`, whatever their length. Collective.
#[track_caller]
pub(crate) fn broadcast_vec(team: &Team, mut bytes: Vec<u8>, root: usize) -> Result<Vec<u8>> {
    let mut len = [bytes.len()];
    team.broadcast(&mut len, root)?;
    bytes.resize(len[0], 0);
    team.broadcast(&mut bytes, root).map(|()| bytes)
}

#[track_caller]
fn broadcast_text(team: &Team, text: &str, root: usize) -> Result<String> {
    Ok(String::from_utf8_lossy(&broadcast_vec(team, text.into(), root)?).into_owned())
}

/// Whether `mine` is true on all ranks. Collective.
#[track_caller]
pub(crate) fn on_all(team: &Team, mine: bool) -> Result<bool> {
    let mut all = [u8::from(mine)];
    team.all_reduce(&mut all, Op::Min).map(|()| all == [1])
}

/// As [`agree`], where a rank whose `claim` is not that of rank 0 has failed with `Mismatch`. Collective.
///
/// A claim completes the sentence "rank 3 ...".
#[track_caller]
pub(crate) fn compare<R>(team: &Team, operation: &'static str, claim: &str, mine: Result<R>) -> Result<R> {
    // Where all is well, one reduction shows it: the least and the greatest digest are the same.
    let [a, b] = [0_u8, 1].map(|half| BuildHasherDefault::<DefaultHasher>::new().hash_one((half, claim)));
    let mut least = [a, !a, b, !b, mine.is_ok().into()];
    team.all_reduce(&mut least, Op::Min)?;
    if least == [a, !a, b, !b, 1] {
        return mine;
    }
    let first = broadcast_text(team, claim, 0)?;
    let mismatch = || Error::mismatch(format!("rank 0 {first}, but rank {} {claim}", team.rank()));
    agree(team, operation, if first == claim { mine } else { Err(mismatch()) })
}

/// Returns `mine` if this rank failed or none did, and otherwise the error of the first that failed. Collective.
#[track_caller]
pub(crate) fn agree<R>(team: &Team, operation: &'static str, mine: Result<R>) -> Result<R> {
    let mut first = [if mine.is_ok() { usize::MAX } else { team.rank() }];
    team.all_reduce(&mut first, Op::Min)?;
    let [rank @ ..usize::MAX] = first else { return mine };
    let (variant, errno, text) = match &mine {
        Ok(_) => (0, 0, String::new()),
        Err(Error::Mismatch { detail, .. }) => (MISMATCH, 0, detail.clone()),
        Err(Error::InvalidArgument { detail, .. }) => (INVALID, 0, detail.clone()),
        Err(Error::OutOfMemory { detail, .. }) => (OUT_OF_MEMORY, 0, detail.clone()),
        Err(Error::System { action, cause, .. }) => {
            (SYSTEM, cause.raw_os_error().unwrap_or(0), format!("{action}\0{cause}"))
        }
        Err(other) => (0, 0, other.to_string()),
    };
    let mut numbers = [variant, errno];
    team.broadcast(&mut numbers, rank)?;
    let text = broadcast_text(team, &text, rank)?;
    let (action, cause) = text.split_once('\0').unwrap_or_default();
    let action = format!("{action} on rank {rank}");
    mine.and(Err(match numbers {
        [MISMATCH, _] => Error::mismatch(text),
        [INVALID, _] => Error::invalid(operation, format!("on rank {rank}, {text}")),
        [OUT_OF_MEMORY, _] => Error::out_of_memory(format!("on rank {rank}, {text}")),
        [SYSTEM, 0] => Error::system(action, bad_data(cause)),
        [SYSTEM, errno] => Error::system(action, io::Error::from_raw_os_error(errno)),
        _ => Error::unusable(format!("{operation} failed on rank {rank}: {text}")),
    }))
}

const MISMATCH: i32 = 1;
const INVALID: i32 = 2;
const SYSTEM: i32 = 3;
const OUT_OF_MEMORY: i32 = 4;

/// The cause of an error that lies in a file's or a message's contents.
pub(crate) fn bad_data(detail: impl Into<String>) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, detail.into())
}
