//! The messages to and from other nodes that a collective has under way.

use std::collections::VecDeque;
use std::ptr;

use crate::base::label::{Lane, TransferId};
use crate::group::Group;
use crate::p2p::{Endpoint, Filter};
use crate::{Error, Result};

/// Each transfer in the order of starting, its peer, and the length that a receive must get.
#[derive(Default)]
pub(super) struct Traffic(VecDeque<(TransferId, usize, usize)>);

pub(super) fn from(rank: usize) -> Filter {
    Filter { from: Some(rank), tag: None, lane: Lane::Collective }
}

impl Traffic {
    /// # Safety
    /// `data` stays valid and unchanged until the send is over, or the team has failed.
    #[inline]
    pub(super) unsafe fn send(
        &mut self,
        group: &Group,
        endpoint: &mut Endpoint,
        to: usize,
        data: *const [u8],
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        let started = unsafe { endpoint.start_send(group, &*data, to, (0, Lane::Collective), None)? };
        self.0.extend(started.map(|id| (id, to, 0)));
        Ok(())
    }

    /// # Safety
    /// `into` stays valid and otherwise unused for as long as a send's data.
    #[inline]
    pub(super) unsafe fn recv(
        &mut self,
        group: &Group,
        endpoint: &mut Endpoint,
        source: usize,
        into: *mut [u8],
    ) {
        // SAFETY: the caller's promise.
        let id = unsafe { endpoint.start_recv(group, into, 1, from(source), None) };
        self.0.push_back((id, source, into.len()));
    }

    /// Forgets the oldest transfer if it is over, and says whether it was.
    #[inline]
    pub(super) fn finish_oldest(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        let Some((id, peer, len)) = self.0.pop_front_if(|&mut (id, ..)| endpoint.is_done(id)) else {
            return Ok(false);
        };
        let is_whole = endpoint.finish(id).is_ok_and(|label| label.is_none_or(|label| label.bytes == len));
        if is_whole { Ok(true) } else { Err(out_of_step(peer)) }
    }

    /// Whether all are over.
    #[inline]
    pub(super) fn finish_all(&mut self, endpoint: &mut Endpoint) -> Result<bool> {
        while self.finish_oldest(endpoint)? {}
        Ok(self.0.is_empty())
    }

    pub(super) fn awaited(&self, endpoint: &Endpoint) -> impl Iterator<Item = usize> {
        self.0.iter().filter(|&&(id, ..)| !endpoint.is_done(id)).map(|&(_, peer, _)| peer)
    }
}

#[cold]
pub(super) fn out_of_step(rank: usize) -> Error {
    Error::mismatch(format!(
        "the ranks disagree about a collective: rank {rank} sent a part of another length"
    ))
}

/// A range of the memory at `start`.
#[inline]
pub(super) fn bytes(start: *const u8, range: std::ops::Range<usize>) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(start.wrapping_add(range.start).cast_mut(), range.len())
}
