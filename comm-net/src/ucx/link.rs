//! The core's view of the engine.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use comm_backend::Heartbeat;
use comm_core::internal::{Addresses, Closing, Head, Link, Native, Sink, WireUp};
use comm_core::{Error, Result};

use super::codec::Codec;
use super::engine::Engine;
use super::peer::{EndpointAddress, Local, RemoteWindow, Work, payload};
use super::safe::{Context, Worker};
use super::sockets::Sockets;

/// How often `close` looks at the clock, while peers have yet to confirm that they have everything.
const CLOSING: Duration = Duration::from_millis(100);
/// How long a link that is dropped lets the network card finish sending.
const DROPPING: Duration = Duration::from_millis(2);

pub(super) struct UcxLink {
    /// Gone once the link has failed, since only the worker's end lets go of all memory.
    engine: Result<Engine>,
    /// A copy of the worker's, so that it outlives the engine.
    descriptor: OwnedFd,
    sealed: Vec<u8>,
    closing: Closing,
    /// Whether UCX has a transport that registers the memory that it is lent.
    registers: bool,
}

// SAFETY: the worker is in serialized mode, so any one thread at a time may call it. Every `Rc` and raw
// pointer that leads to it or to its context is inside this link, and they move together.
unsafe impl Send for UcxLink {}

impl UcxLink {
    /// `context` has no other owner.
    pub(super) fn new(context: Rc<Context>, wire_up: &WireUp<'_>) -> Result<Self> {
        // UD has no timeout here, and other transports make their connections through it.
        let has_ud = context.resources().iter().any(|resource| resource.starts_with("ud"));
        Self::open(context, wire_up, has_ud)
    }

    fn open(context: Rc<Context>, wire_up: &WireUp<'_>, needs_heartbeat: bool) -> Result<Self> {
        let rank =
            u32::try_from(wire_up.rank).map_err(|_| Error::startup("the job has too many ranks for UCX"))?;
        let (worker, address) = Worker::new(&context)?;
        let descriptor = (worker.descriptor().try_clone_to_owned())
            .map_err(|cause| Error::system("copy the descriptor of the UCX worker", cause))?;
        let codec = Codec::new(wire_up.secret, rank, wire_up.size);
        let heartbeat = match wire_up.settings.link_timeout.filter(|_| needs_heartbeat) {
            Some(timeout) => Some(Heartbeat::new(crate::tcp::open_tcp(wire_up)?, wire_up.rank, timeout)),
            None => None,
        };
        let (devices, beside) = (describe(&context.resources()), heartbeat.as_ref().map(Heartbeat::address));
        let beside = beside.unwrap_or_default();
        let parts = [devices.as_bytes(), &[0], &(beside.len() as u16).to_le_bytes(), &beside, &address];
        let sealed = codec.seal(None, &parts.concat());
        let sockets = Sockets::new(wire_up.settings.link_timeout).into();
        let local = Local { worker, codec, addresses: None, leaving: None, sockets };
        let closing = Closing::new(wire_up.settings);
        Ok(Self {
            registers: !context.resources().iter().all(|resource| resource.starts_with("tcp/")),
            engine: Ok(Engine::new(context, local, heartbeat, wire_up.size)),
            descriptor,
            sealed,
            closing,
        })
    }

    fn engine(&mut self) -> Result<&mut Engine> {
        self.engine.as_mut().map_err(|error| error.clone())
    }

    /// It has the contract of `Engine::submit`.
    #[inline]
    unsafe fn submit(&mut self, to: usize, token: u64, work: Work) -> bool {
        // SAFETY: the caller vouches for the memory.
        self.engine.as_mut().is_ok_and(|engine| unsafe { engine.submit(to, token, work) })
    }
}

/// UCX's address is opaque, so this tells a peer that cannot reach this rank what it has tried.
fn describe(resources: &[String]) -> String {
    let interfaces = crate::tcp::interfaces::all().unwrap_or_default();
    let describe = |resource: &String| {
        let own =
            interfaces.iter().filter(|interface| resource.strip_prefix("tcp/") == Some(&interface.name));
        // UCX takes one address of an interface, and prefers IPv4.
        match own.map(|interface| interface.ip).min() {
            Some(ip) => format!("{resource} ({ip})"),
            None => resource.clone(),
        }
    };
    resources.iter().map(describe).collect::<Vec<_>>().join(", ")
}

impl Link for UcxLink {
    fn name(&self) -> &'static str {
        "ucx"
    }

    fn address(&self) -> Vec<u8> {
        self.sealed.clone()
    }

    fn variant(&self) -> String {
        self.engine.as_ref().is_ok_and(|engine| engine.heartbeat.is_some()).to_string()
    }

    fn start(&mut self, addresses: Addresses) -> Result<()> {
        let engine = self.engine()?;
        let (codec, sealed) = (engine.local.codec.recipe(), addresses.fetch);
        let fetch = Arc::new(move |rank| {
            EndpointAddress::read(codec().unseal(rank, None, &sealed(rank)?)).ok_or_else(|| {
                Error::startup(format!("the UCX address of rank {rank} is damaged, or not of this job"))
            })
        });
        let samples = addresses.samples.iter().map(|&rank| fetch(rank)).collect::<Result<Vec<_>>>()?;
        // A rank without UD makes no connection through it.
        engine.heartbeat.take_if(|_| samples.iter().any(|address| address.heartbeat.is_empty()));
        engine.local.addresses = Some(fetch.clone());
        let beside =
            Addresses { samples: addresses.samples, fetch: Arc::new(move |rank| Ok(fetch(rank)?.heartbeat)) };
        engine.heartbeat.as_mut().map_or(Ok(()), |heartbeat| heartbeat.start(beside))
    }

    fn introduce(&mut self, peer: usize) {
        if let Ok(Engine { heartbeat: Some(heartbeat), .. }) = &mut self.engine {
            heartbeat.watch(peer);
        }
    }

    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        // SAFETY: it is this method's own contract.
        unsafe { self.submit(to, token, Work::Frame(*head, payload(body, self.registers))) }
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let moved = self.engine()?.poll(sink);
        moved.inspect_err(|error| self.engine = Err(error.clone()))
    }

    fn recall(&mut self, to: usize, token: u64) -> bool {
        let Ok(engine) = &mut self.engine else { return true };
        let is_recalled = engine.peers[to].recall(&engine.local, token);
        engine.note_work(to, false);
        is_recalled
    }

    fn divert(&mut self, from: usize) -> bool {
        // UCX cannot cancel a rendezvous. Any other body lands within the poll that places it.
        !self.engine.as_ref().is_ok_and(|engine| engine.peers[from].is_landing())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.descriptor.as_fd())
    }

    fn rest(&mut self) -> Duration {
        self.engine.as_mut().map_or(Duration::ZERO, Engine::rest)
    }

    fn native(&mut self) -> Option<&mut dyn Native> {
        Some(self)
    }

    fn has_delivered(&mut self, _: usize) -> bool {
        // When a write fails, the peer's UCX drops all that it has not read, even what its kernel or card has.
        false
    }

    fn close(mut self: Box<Self>) -> Result<()> {
        let began = Instant::now();
        loop {
            let missing = self.engine()?.leave(true, CLOSING)?;
            if missing.is_empty() {
                return Ok(());
            }
            self.closing.check(began.elapsed(), &missing)?;
        }
    }
}

impl Native for UcxLink {
    unsafe fn expose(&mut self, window: u64, memory: NonNull<[u8]>) -> Result<Vec<u8>> {
        let engine = self.engine()?;
        // SAFETY: the memory stays mapped until `conceal` or the link's end, which drop the registration.
        let (registration, packed) = unsafe { engine.context.register(memory) }?;
        engine.windows.insert(window, registration);
        let base = memory.as_ptr().cast::<u8>().expose_provenance() as u64;
        Ok(engine.local.codec.seal(Some(window), &[&base.to_le_bytes()[..], &packed].concat()))
    }

    fn conceal(&mut self, window: u64) {
        if let Ok(engine) = &mut self.engine {
            engine.windows.remove(&window);
            engine.peers.values_mut().for_each(|peer| peer.forget(window));
        }
    }

    fn learn(&mut self, peer: usize, window: u64, key: &[u8]) -> Result<()> {
        let engine = self.engine()?;
        let Some((base, packed)) =
            engine.local.codec.unseal(peer, Some(window), key).and_then(<[u8]>::split_first_chunk)
        else {
            return Err(Error::mismatch(format!(
                "the UCX key of rank {peer} is damaged, or is to another array"
            )));
        };
        // SAFETY: the seal shows that the peer's `expose` made these bytes.
        engine.peers[peer].learn(window, unsafe { RemoteWindow::new(u64::from_le_bytes(*base), packed) });
        Ok(())
    }

    unsafe fn put(&mut self, to: usize, window: u64, offset: usize, data: NonNull<[u8]>, tokens: [u64; 2]) {
        let ([token, landing], data) = (tokens, payload(data, self.registers));
        // SAFETY: it is this method's own contract.
        unsafe { self.submit(to, token, Work::Put { window, offset, data, landing }) };
    }

    unsafe fn get(&mut self, from: usize, window: u64, offset: usize, into: NonNull<[u8]>, token: u64) {
        // SAFETY: it is this method's own contract.
        unsafe { self.submit(from, token, Work::Get { window, offset, into }) };
    }
}

impl Drop for UcxLink {
    fn drop(&mut self) {
        // Without a farewell, peers on RDMA would notice only at their next keep-alive check.
        if let Ok(engine) = &mut self.engine
            && engine.local.leaving.is_none()
        {
            _ = engine.leave(false, DROPPING);
        }
    }
}

#[cfg(test)]
mod tests;
