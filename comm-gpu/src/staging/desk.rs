//! Carries out other ranks' puts and gets on this rank's GPU.

use std::sync::Arc;

use comm_core::{Error, Result, Team};

use super::request::{DATA, Request};
use crate::driver::Memory;
use crate::heap::{Directory, Location};
use crate::local::{Allocation, Span};
use crate::team::Kernels;
use crate::team::lane::PIECE;
use crate::{Device, Stream};

pub(super) struct Desk {
    /// One stream for all requests keeps them in order.
    stream: Stream,
    directory: Arc<Directory>,
    kernels: Arc<Kernels>,
    outbox: Allocation,
}

impl Desk {
    pub(super) fn new(device: &Device, directory: &Arc<Directory>, kernels: &Arc<Kernels>) -> Result<Self> {
        let (stream, outbox) = (device.urgent_stream()?, Allocation::new(device, PIECE, Memory::Pinned)?);
        stream.with_bounce(PIECE, |_| Ok(()))?;
        Ok(Self { stream, directory: directory.clone(), kernels: kernels.clone(), outbox })
    }

    fn resolve(&self, from: usize, location: Location, bytes: usize) -> Result<Span> {
        let span = self.directory.resolve(self.kernels.team.rank as usize, location, bytes);
        span.filter(|_| bytes <= PIECE)
            .ok_or_else(|| Error::unusable(format!("rank {from} named GPU memory that is not in the heap")))
    }

    /// Receives the data of a put, and queues its copy and its signal.
    pub(super) fn put(&self, team: &Team, from: usize, request: &Request) -> Result<()> {
        self.stream.upload_with(self.resolve(from, request.location, request.bytes)?, |_, into, bytes| {
            // SAFETY: that is initialized pinned memory, which no copy is using. A piece needs one call.
            team.recv(unsafe { std::slice::from_raw_parts_mut(into, bytes) }, from, DATA).map(drop)
        })?;
        let Some((flag, signal)) = request.signal() else { return Ok(()) };
        let flag = self.resolve(from, flag / 8 * 8, 8)?.start;
        // SAFETY: the flag is an aligned word of this rank's heap.
        unsafe { self.kernels.put_signal(0, Span::default(), Some((flag, signal)), 0, &self.stream) }
    }

    /// Copies what a get asks for to pinned memory, where it stays until the next call.
    pub(super) fn get(&self, from: usize, request: &Request) -> Result<Span> {
        let span = self.resolve(from, request.location, request.bytes)?;
        // SAFETY: the span is in this rank's heap, and fits the outbox.
        unsafe { self.stream.copy_raw(self.outbox.start(), span.start, span.bytes) }?;
        // This thread must never free, since that can block.
        self.stream.wait_for(|| self.stream.is_done())?;
        Ok(Span { start: self.outbox.start(), ..span })
    }
}
