//! A non-blocking communicator, which any thread can abort.
//!
//! NCCL lets one thread at a time into a communicator, so every call is made under a lock. None of them waits for a
//! peer. `ncclCommAbort` stops the kernels at once, but then waits for the whole device and for the end of every
//! graph that uses the communicator. So it has a thread of its own.

use std::ffi::c_int;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{Builder, JoinHandle};
use std::time::Duration;

use comm_core::{BackendErrorKind, Error, Result};

use super::Nccl;
use super::raw::{Calls, ncclComm_t, ncclConfig_t, ncclResult_t, ncclSuccess, ncclUint8, ncclUniqueId};
use crate::Device;
use crate::driver::{Address, RawStream};
use crate::pause::Pause;
use crate::tracker::lock;

/// How long a call that gives up waits for NCCL's own thread to let go of its stream.
const ABORT_LIMIT: Duration = Duration::from_secs(2);

/// One send or receive.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The other rank, which may be this one.
    pub peer: usize,
    /// Where the data is, or goes.
    pub address: Address,
    /// Its length, which is the same on both sides. If it is zero, nothing is sent or received.
    pub bytes: usize,
    /// Whether the data leaves this rank.
    pub is_send: bool,
}

/// NCCL's communicator for a team. Dropping it aborts it, and does not wait.
#[derive(Debug)]
pub struct Communicator {
    monitor: Monitor,
    device: Device,
    /// Whether a graph may use it. An exchange holds the lock until NCCL has queued it.
    is_in_graph: Mutex<bool>,
    aborter: JoinHandle<()>,
}

/// What any thread may do with a communicator, also after its end. Nothing here waits or calls the driver.
#[derive(Clone, Debug)]
pub struct Monitor(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    nccl: Nccl,
    /// Whoever frees it takes it out.
    handle: Mutex<Option<ncclComm_t>>,
    is_aborted: OnceLock<()>,
}

impl Monitor {
    /// Ends NCCL's kernels soon, with garbage in what they were to receive. Later exchanges fail.
    pub fn abort(&self) {
        _ = self.0.is_aborted.set(());
    }

    /// Gives the error that NCCL has met by itself, as on the network. Its kernels then wait for an abort.
    pub fn check(&self) -> Result<()> {
        // A thread that holds the lock asks NCCL itself.
        let Ok(handle) = self.0.handle.try_lock() else { return Ok(()) };
        // SAFETY: the handle is alive, and locked.
        let status = handle.map_or(ncclSuccess, |handle| unsafe { state(&self.0.nccl.calls, handle) });
        self.0.nccl.is_done("a transfer between nodes", status).map(drop)
    }
}

/// # Safety
///
/// The handle is alive, and no other thread is using it.
unsafe fn state(calls: &Calls, handle: ncclComm_t) -> ncclResult_t {
    let mut state = ncclSuccess;
    // SAFETY: the caller vouches for the handle, and the call writes one status.
    let status = unsafe { (calls.ncclCommGetAsyncError)(handle, &mut state) };
    if status == ncclSuccess { state } else { status }
}

impl Communicator {
    /// Begins to join the others. It can be used once [`is_ready`](Self::is_ready) says so.
    pub(super) fn begin(
        nccl: Nccl,
        device: &Device,
        id: ncclUniqueId,
        rank: usize,
        size: usize,
    ) -> Result<Self> {
        let shared = Arc::new(Shared { nccl, handle: Mutex::default(), is_aborted: OnceLock::new() });
        let (monitor, held) = (Monitor(shared.clone()), device.clone());
        let abort = move || {
            // By the time of an abort, the driver may be blocked behind NCCL's kernels.
            let _current = held.enter();
            shared.is_aborted.wait();
            let handle = lock(&shared.handle).take();
            // SAFETY: the handle was alive, and nobody else has it now.
            handle.map(|handle| unsafe { (shared.nccl.calls.ncclCommAbort)(handle) });
        };
        let aborter = (Builder::new().name("unicomm nccl".into()).spawn(abort))
            .map_err(|error| Error::system("starting a thread", error))?;
        let made = Self { monitor, device: device.clone(), is_in_graph: Mutex::new(false), aborter };

        let (nccl, _current) = (made.nccl(), device.enter()?);
        let (mut handle, mut config) = (ncclComm_t::default(), ncclConfig_t::new(false));
        // SAFETY: it reads the configuration and writes one handle, before it returns.
        let status = unsafe {
            (nccl.calls.ncclCommInitRankConfig)(&mut handle, size as c_int, id, rank as c_int, &mut config)
        };
        *lock(&made.monitor.0.handle) = (handle != ncclComm_t::default()).then_some(handle);
        nccl.is_done("ncclCommInitRankConfig", status).map(|_| made)
    }

    /// The library that serves it.
    pub fn nccl(&self) -> &Nccl {
        &self.monitor.0.nccl
    }

    /// For the thread that watches the team.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Queues the transfers on `stream` as one group, in which none waits for another. A send meets the receives of
    /// its peer in their order, and ends when its receive has.
    ///
    /// The first send to a peer, and the first receive from it, make a connection. This call then waits until the peer
    /// has made its own. Meanwhile it asks `check`, whose error goes before NCCL's. Any error aborts the communicator.
    ///
    /// # Safety
    ///
    /// The stream is alive and of the communicator's device. Each range is memory of that device, and stays so until
    /// the work has run.
    pub unsafe fn exchange(
        &self,
        transfers: &[Transfer],
        stream: RawStream,
        check: &dyn Fn() -> Result<()>,
    ) -> Result<()> {
        let mut is_in_graph = lock(&self.is_in_graph);
        let group = |calls: &Calls, handle| {
            let one = |&Transfer { peer, address, bytes, is_send }: &Transfer| {
                // SAFETY: the handle is locked, and the caller vouches for the rest.
                let status = unsafe {
                    match is_send {
                        true => {
                            (calls.ncclSend)(address as _, bytes, ncclUint8, peer as c_int, handle, stream)
                        }
                        false => {
                            (calls.ncclRecv)(address as _, bytes, ncclUint8, peer as c_int, handle, stream)
                        }
                    }
                };
                self.nccl().is_done(if is_send { "ncclSend" } else { "ncclRecv" }, status).map(drop)
            };
            // SAFETY: it takes no argument.
            self.nccl().is_done("ncclGroupStart", unsafe { (calls.ncclGroupStart)() })?;
            let added = transfers.iter().filter(|transfer| transfer.bytes > 0).try_for_each(one);
            // SAFETY: likewise. The thread's group must end, whatever became of its calls.
            added.and(self.nccl().is_done("ncclGroupEnd", unsafe { (calls.ncclGroupEnd)() }))
        };
        let begun = self.device.enter().and_then(|driver| {
            // SAFETY: the caller vouches for the stream.
            *is_in_graph |= unsafe { driver.is_capturing(stream) }?;
            self.with_handle(group)
        });
        self.complete("a group of sends and receives", begun, check)
    }

    /// Frees the communicator, whose work must be done on every rank. It asks `check` while it waits for NCCL.
    pub fn finalize(self, check: &dyn Fn() -> Result<()>) -> Result<()> {
        // NCCL would wait until the program has destroyed those graphs. An abort leaves that wait to its thread.
        if *lock(&self.is_in_graph) {
            return Ok(());
        }
        let (nccl, _current) = (self.nccl(), self.device.enter()?);
        let begun = self.with_handle(|calls, handle| {
            // SAFETY: the handle is locked, and no call is in progress.
            nccl.is_done("ncclCommFinalize", unsafe { (calls.ncclCommFinalize)(handle) })
        });
        self.complete("ncclCommFinalize", begun, check)?;
        let Some(handle) = lock(&self.monitor.0.handle).take() else { return Ok(()) };
        // SAFETY: the handle was alive, and nobody else has it now.
        nccl.is_done("ncclCommDestroy", unsafe { (nccl.calls.ncclCommDestroy)(handle) }).map(drop)
    }

    /// Whether `call`, the last that was made, is done.
    pub(super) fn is_ready(&self, call: &str) -> Result<bool> {
        let is_done = |status| self.nccl().is_done(call, status);
        // Before 2.26, the thread's group lasts until another call on the same communicator. A group on any other
        // would crash until then, so this asks for the count of ranks.
        // SAFETY: the handle is locked, and the second call writes one integer.
        self.with_handle(|calls, handle| unsafe {
            Ok(is_done(state(calls, handle))? && is_done((calls.ncclCommCount)(handle, &mut 0))?)
        })
    }

    fn with_handle(&self, body: impl FnOnce(&Calls, ncclComm_t) -> Result<bool>) -> Result<bool> {
        let Shared { nccl, handle, is_aborted } = &*self.monitor.0;
        match *lock(handle) {
            Some(handle) if is_aborted.get().is_none() => body(&nccl.calls, handle),
            _ => Err(Error::backend(
                nccl.name,
                BackendErrorKind::Other,
                0,
                "the communicator has been aborted",
            )),
        }
    }

    /// Waits until NCCL's own thread has carried out a call.
    fn complete(&self, call: &str, mut is_done: Result<bool>, check: &dyn Fn() -> Result<()>) -> Result<()> {
        let mut pause = Pause::new();
        while let Ok(false) = is_done {
            pause.rest();
            is_done = check().and_then(|()| self.is_ready(call));
        }
        let Err(error) = is_done else { return Ok(()) };
        self.monitor.abort();
        let (error, mut pause) = (check().err().unwrap_or(error), Pause::new());
        while !self.aborter.is_finished() && pause.waited() < ABORT_LIMIT {
            pause.rest();
        }
        Err(error)
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.monitor.abort();
    }
}
