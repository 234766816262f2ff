//! The messages that one step of a collective has under way.

use std::ptr;

use crate::api::team::Team;
use crate::base::label::{Lane, TransferId};
use crate::p2p::Filter;
use crate::{Error, Result};

#[derive(Default)]
pub(super) struct Traffic {
    /// Each transfer, its peer, and the length that a receive must get, if that is known.
    pending: Vec<(TransferId, usize, Option<usize>)>,
    /// The length of the last message received.
    pub(super) received: usize,
}

impl Traffic {
    /// # Safety
    /// `data` stays valid and unchanged until [`is_over`](Self::is_over) says so, or the team has failed.
    #[inline]
    pub(super) unsafe fn send(&mut self, team: &Team, to: usize, data: *const [u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        let started = unsafe {
            team.endpoint.borrow_mut().start_send(team.group(), &*data, to, (0, Lane::Collective), 0)?
        };
        self.pending.extend(started.map(|id| (id, to, None)));
        Ok(())
    }

    /// Receives a message that fills `into` if `is_exact`, and otherwise any that fits.
    ///
    /// # Safety
    /// `into` stays valid and otherwise unused for as long as a send's data.
    #[inline]
    pub(super) unsafe fn recv(&mut self, team: &Team, from: usize, into: *mut [u8], is_exact: bool) {
        let filter = Filter { from: Some(from), tag: None, lane: Lane::Collective };
        // SAFETY: the caller's promise.
        let id = unsafe { team.endpoint.borrow_mut().start_recv(team.group(), into, 1, filter, 0) };
        self.pending.push((id, from, is_exact.then_some(into.len())));
    }

    /// Whether all are complete.
    #[inline]
    pub(super) fn is_over(&mut self, team: &Team) -> Result<bool> {
        let mut endpoint = team.endpoint.borrow_mut();
        while let Some((id, from, expected)) = self.pending.pop_if(|&mut (id, ..)| endpoint.is_done(id)) {
            match endpoint.finish(id) {
                Ok(None) => {}
                Ok(Some(label)) if expected.is_none_or(|len| len == label.bytes) => {
                    self.received = label.bytes
                }
                _ => return Err(out_of_step(from)),
            }
        }
        Ok(self.pending.is_empty())
    }

    pub(super) fn missing(&self, team: &Team) -> Vec<usize> {
        let endpoint = team.endpoint.borrow();
        let unfinished = self.pending.iter().filter(|&&(id, ..)| !endpoint.is_done(id));
        let mut missing = Vec::from_iter(unfinished.map(|&(_, peer, _)| peer));
        missing.sort_unstable();
        missing.dedup();
        missing
    }
}

#[cold]
pub(super) fn out_of_step(rank: usize) -> Error {
    Error::mismatch(format!(
        "the ranks disagree about a collective: rank {rank} sent a part of another length"
    ))
}

/// `len` bytes from `offset` in the memory at `start`.
#[inline]
pub(super) fn bytes(start: *const u8, offset: usize, len: usize) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(start.wrapping_add(offset).cast_mut(), len)
}
