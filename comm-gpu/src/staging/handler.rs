//! The request handler: has this rank's GPU carry out other ranks' puts and gets, without calling the driver.

use std::sync::Arc;
use std::thread::Thread;

use comm_core::{Error, Result, Team};

use super::request::{DATA, Request};
use crate::Device;
use crate::driver::{Address, Memory};
use crate::heap::{Directory, Location};
use crate::kernels::{self, PutSignal};
use crate::local::{Allocation, Span};
use crate::pause::Pause;
use crate::team::stream_state::{PIECE, SLOTS};
use crate::team::{Health, PerDevice};

/// Kernels copy this many bytes at a time between addresses that are aligned alike.
const WIDEST_UNIT: u64 = 16;
const BUFFER: usize = PIECE + 256;

pub(crate) struct Handler {
    pub(crate) health: Arc<Health>,
    pub(crate) per_device: Arc<PerDevice>,
    pub(crate) directory: Arc<Directory>,
    pub(crate) team: kernels::Team,
    /// The lock under which this rank's flags change, or 0.
    pub(crate) lock: Address,
    /// From [`Handler::allocate`]. It must outlast the launcher thread.
    pub(crate) buffers: Arc<Allocation>,
    pub(crate) launcher: Thread,
    pub(crate) progress: Progress,
}

#[derive(Default)]
pub(crate) struct Progress {
    /// The ring's count at which each buffer is free again, and at which all requests so far are done.
    free_at: [u64; SLOTS],
    last: u64,
    turn: usize,
}

impl Handler {
    pub(crate) fn allocate(device: &Device) -> Result<Allocation> {
        Allocation::new(device, SLOTS * BUFFER, Memory::Pinned)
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
        let to = self.buffer(0, span);
        if span.bytes > 0 {
            self.post(PutSignal { to, from: span.start, bytes: span.bytes as u64, ..PutSignal::default() })?;
        }
        self.await_count(self.progress.last).map(|()| Span { start: to, ..span })
    }

    fn resolve(&self, from: usize, location: Location, bytes: usize) -> Result<Span> {
        let span = self.directory.resolve(self.team.rank as usize, location, bytes);
        span.filter(|_| bytes <= PIECE)
            .ok_or_else(|| Error::unusable(format!("rank {from} named GPU memory that is not in the heap")))
    }

    /// The place in a buffer that is aligned like `other`.
    fn buffer(&self, index: usize, other: Span) -> Address {
        self.buffers.start() + (index * BUFFER) as u64 + other.start % WIDEST_UNIT
    }

    /// Waits for the next buffer for a put. The first is kept for gets.
    fn next_buffer(&mut self, other: Span) -> Result<Address> {
        self.progress.turn = self.progress.turn % (SLOTS - 1) + 1;
        self.await_count(self.progress.free_at[self.progress.turn])?;
        Ok(self.buffer(self.progress.turn, other))
    }

    fn post(&mut self, request: PutSignal) -> Result<()> {
        let request = PutSignal { team: self.team, ..request };
        // SAFETY: it names this rank's heap and the buffers. Neither is freed while the ring has requests.
        let count = self.wait(|| unsafe { self.per_device.requests.post(&request) })?;
        self.launcher.unpark();
        (self.progress.last, self.progress.free_at[self.progress.turn]) = (count, count);
        Ok(())
    }

    fn await_count(&self, count: u64) -> Result<()> {
        self.wait(|| (self.per_device.requests.served() >= count).then_some(()))
    }

    fn wait<R>(&self, look: impl Fn() -> Option<R>) -> Result<R> {
        let mut pause = Pause::new();
        loop {
            if let Some(found) = look() {
                return Ok(found);
            }
            self.health.check()?;
            self.launcher.unpark();
            pause.rest();
        }
    }
}
