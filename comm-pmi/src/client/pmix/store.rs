//! Puts and gets through PMIx, which never wait for a key that nobody put.
//!
//! A get that may ask other nodes waits for ever if nobody put its key. One that may not can miss a key
//! that was put, because `mpirun` 5 leaves collected values on their own nodes. So each commit includes a
//! list of the rank's new names. That list always exists, and only names on it are waited for.

use std::ffi::CStr;
use std::ptr::{self, NonNull};

use comm_core::{Error, Result};

use super::raw::{self, Api, ByteObject, Data, Info, Process, Status, Value};
use super::value::Owned;
use super::{CHUNK_BYTES, c_string};
use crate::hash;

/// More than any launcher would carry.
const MOST_LIST_BYTES: usize = 1 << 28;

#[derive(Clone, Copy)]
pub(super) struct Store {
    pub(super) api: Api,
    pub(super) process: Process,
    /// How many collecting fences have ended.
    pub(super) commits: u64,
}

/// How far a get may go for its value.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Reach {
    ThisNode,
    Anywhere,
}

impl Store {
    /// A script may run several programs in turn as one rank. The server would give a later one the values
    /// of the first, and miscount its fences. Version 4's shared-memory store hides a rank's own earlier
    /// values from this check, but it lets new values replace old ones.
    pub(super) fn check_unused(&self) -> Result<()> {
        match fetch(&self.api, &self.process, &c_string(&list_name(0)), Reach::ThisNode)? {
            None => Ok(()),
            Some(_) => Err(Error::startup(format!(
                "an earlier program has already joined this job as rank {}; launch each program separately",
                self.process.rank
            ))),
        }
    }

    pub(super) fn put(&self, name: &str, mut bytes: Vec<u8>) -> Result<()> {
        let mut value = Value { tag: raw::PMIX_BYTE_OBJECT, data: Data { whole: [0; 3] } };
        value.data.byte_object = ByteObject { bytes: bytes.as_mut_ptr(), size: bytes.len() };
        let key = c_string(name);
        // SAFETY: the library copies the key and the bytes before it returns.
        unsafe { (self.api.put)(raw::PMIX_GLOBAL, key.as_ptr(), &mut value) }.check(&self.api, "PMIx_Put")
    }

    /// `new_names` has an [`entry`] for each put since the last commit.
    pub(super) fn commit(&self, new_names: &[[u8; 8]]) -> Result<()> {
        // The list names itself, so that it is never empty.
        let name = list_name(self.commits);
        self.put(&name, [new_names.as_flattened(), &entry(&name)].concat())?;
        // SAFETY: the library is initialized.
        unsafe { (self.api.commit)() }.check(&self.api, "PMIx_Commit")
    }

    pub(super) fn get(&self, rank: u32, name: &str) -> Result<Option<Vec<u8>>> {
        let (owner, key) = (Process { rank, ..self.process }, c_string(name));
        let mut value = fetch(&self.api, &owner, &key, Reach::ThisNode)?;
        let lost = |error: Error| Error::peer_lost(rank as usize, error.to_string());
        if value.is_none() && self.is_listed(&owner, name).map_err(lost)? {
            value = fetch(&self.api, &owner, &key, Reach::Anywhere).map_err(lost)?;
        }
        value.map(|value| value.bytes(CHUNK_BYTES, &format!("a value of rank {rank}"))).transpose()
    }

    fn is_listed(&self, owner: &Process, name: &str) -> Result<bool> {
        let what = format!("the keys of rank {}", owner.rank);
        let lost = || {
            Error::startup(format!("the launcher's PMIx server has lost {what}; that rank may have ended"))
        };
        for commit in (0..self.commits).rev() {
            let list =
                fetch(&self.api, owner, &c_string(&list_name(commit)), Reach::Anywhere)?.ok_or_else(lost)?;
            if list.bytes(MOST_LIST_BYTES, &what)?.as_chunks().0.contains(&entry(name)) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

/// How `name` appears in a list.
pub(super) fn entry(name: &str) -> [u8; 8] {
    hash::narrow(name.as_bytes()).to_le_bytes()
}

fn list_name(commit: u64) -> String {
    format!("uc-keys-{commit}")
}

pub(super) fn fetch<'a>(
    api: &'a Api,
    owner: &Process,
    key: &CStr,
    reach: Reach,
) -> Result<Option<Owned<'a>>> {
    let immediate = Info::flag(raw::PMIX_IMMEDIATE);
    let (directives, count) = immediate.list_if(reach == Reach::ThisNode);
    let mut value = ptr::null_mut();
    // SAFETY: the arguments outlive the call, which blocks.
    let status = unsafe { (api.get)(owner, key.as_ptr(), directives, count, &mut value) };
    if status == Status(raw::PMIX_ERR_NOT_FOUND) {
        return Ok(None);
    }
    status.check(api, "PMIx_Get")?;
    // SAFETY: on success the caller owns the value.
    Ok(NonNull::new(value).map(|value| unsafe { Owned::new(api, value) }))
}
