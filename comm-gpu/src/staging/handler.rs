//! The request handler: has this rank's GPU carry out other ranks' puts and gets.

use std::sync::Arc;

use comm_core::{Error, Result, Team};

use super::Requester;
use super::request::{DATA, Request};
use crate::driver::Address;
use crate::heap::{Directory, Location};
use crate::kernels::PutSignal;
use crate::local::Span;
use crate::team::stream_state::{PIECE, SLOTS};

pub(crate) struct Handler {
    pub(super) requester: Requester,
    directory: Arc<Directory>,
    /// The lock under which this rank's flags change, or 0.
    lock: Address,
    /// The ring's count at which each buffer is free again, and at which all requests so far are done.
    free_at: [u64; SLOTS],
    last: u64,
    turn: usize,
}

impl Handler {
    pub(crate) fn new(requester: Requester, directory: Arc<Directory>, lock: Address) -> Self {
        Self { requester, directory, lock, free_at: [0; SLOTS], last: 0, turn: 0 }
    }

    /// Receives the data of a put, and posts its copy and its signal.
    pub(super) fn put(&mut self, team: &Team, from: usize, request: &Request) -> Result<()> {
        let to = self.resolve(from, request.location, request.bytes)?;
        let mut posted =
            PutSignal { to: to.start, bytes: to.bytes as u64, lock: self.lock, ..PutSignal::default() };
        if let Some((flag, signal)) = request.signal() {
            posted = posted.with_signal(self.resolve(from, flag / 8 * 8, 8)?.start, signal);
        }
        if to.bytes > 0 {
            posted.from = self.next_buffer(to)?;
            // SAFETY: that is initialized pinned memory, which no request is using.
            let buffer = unsafe { std::slice::from_raw_parts_mut(posted.from as *mut u8, to.bytes) };
            team.recv(buffer, from, DATA)?;
        }
        self.post(posted)
    }

    /// Copies what a get asks for to pinned memory, after all earlier requests. It stays there until this has been
    /// sent: puts take the other buffers meanwhile.
    pub(super) fn get(&mut self, from: usize, request: &Request) -> Result<Span> {
        let span = self.resolve(from, request.location, request.bytes)?;
        let to = self.requester.buffer(0, span);
        if span.bytes > 0 {
            self.post(PutSignal { to, from: span.start, bytes: span.bytes as u64, ..PutSignal::default() })?;
        }
        self.requester.await_count(self.last).map(|()| Span { start: to, ..span })
    }

    fn resolve(&self, from: usize, location: Location, bytes: usize) -> Result<Span> {
        let span = self.directory.resolve(self.requester.team.rank as usize, location, bytes);
        span.filter(|_| bytes <= PIECE)
            .ok_or_else(|| Error::unusable(format!("rank {from} named GPU memory that is not in the heap")))
    }

    /// Waits for the next buffer for a put. The first is kept for gets.
    fn next_buffer(&mut self, other: Span) -> Result<Address> {
        self.turn = self.turn % (SLOTS - 1) + 1;
        self.requester.await_count(self.free_at[self.turn])?;
        Ok(self.requester.buffer(self.turn, other))
    }

    fn post(&mut self, request: PutSignal) -> Result<()> {
        // SAFETY: it names this rank's heap and the buffers. Neither is freed while the ring has requests.
        self.last = unsafe { self.requester.post(request) }?;
        self.free_at[self.turn] = self.last;
        Ok(())
    }
}
