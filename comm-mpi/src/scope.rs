//! Non-blocking messages, whose buffers a scope keeps borrowed until the library has let go of them.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::time::{Duration, Instant};

use bytemuck::Pod;
use comm_core::internal::received;
use comm_core::{Received, Result};

use crate::extent::Extent;
use crate::raw::Handle;
use crate::transfer::{Receive, Transfer, give_up};
use crate::{Communicator, Status};

/// How long a failed scope waits for what it cannot cancel, unless `UNICOMM_TIMEOUT` says otherwise.
const PATIENCE: Duration = Duration::from_secs(30);

/// Starts non-blocking calls. [`Communicator::scope`] makes it.
#[derive(Debug)]
pub struct Scope<'scope, 'env: 'scope> {
    communicator: &'env Communicator,
    transfers: RefCell<Vec<Transfer>>,
    /// Invariance keeps a borrow from being shortened to less than the whole scope.
    _scope: PhantomData<&'scope mut &'scope ()>,
}

/// A call that may still be under way. If it is dropped or forgotten, its scope completes it.
#[derive(Debug)]
pub struct Request<'scope, R> {
    communicator: &'scope Communicator,
    transfer: Transfer,
    /// A receive's buffer and its length, which `output` hands back. It is sound to call once, when the call is complete.
    buffer: (*mut (), usize),
    output: unsafe fn((*mut (), usize), Status) -> R,
    _borrow: PhantomData<R>,
}

impl Communicator {
    /// Runs `body`, which may start non-blocking calls, and returns once all are complete.
    ///
    /// If `body` or a call fails, pending receives are cancelled. MPI cannot take back a send, so one that
    /// is still pending 30 seconds later, or after `UNICOMM_TIMEOUT`, aborts the job.
    ///
    /// ```no_run
    /// # let world = comm_mpi::Communicator::world()?;
    /// let (right, mut from_left) = ((world.rank() + 1) % world.size(), [0.0; 4]);
    /// let message = world.scope(|scope| {
    ///     let request = scope.recv(&mut from_left, None, 0)?;
    ///     scope.send(&[1.5; 4], right, 0)?;
    ///     request.wait()
    /// })?;
    /// assert_eq!(message.data, [1.5; 4]);
    /// # Ok::<(), comm_mpi::Error>(())
    /// ```
    ///
    /// A buffer must outlive the scope:
    ///
    /// ```compile_fail,E0597
    /// # let world = comm_mpi::Communicator::world().unwrap();
    /// world.scope(|scope| {
    ///     let mut short_lived = [0u8; 4];
    ///     scope.recv(&mut short_lived, None, 0).map(std::mem::forget)
    /// });
    /// ```
    pub fn scope<'env, R>(
        &'env self,
        body: impl for<'scope> FnOnce(&'scope Scope<'scope, 'env>) -> Result<R>,
    ) -> Result<R> {
        let scope = Scope { communicator: self, transfers: RefCell::default(), _scope: PhantomData };
        let outcome = catch_unwind(AssertUnwindSafe(|| body(&scope)));
        let transfers = scope.transfers.take();
        let outcome = outcome.map(|result| {
            // The destructor of a value that is not returned must not run before the buffers are free.
            let completed = if result.is_ok() { complete(self, &transfers) } else { Ok(()) };
            abandon(self, &transfers);
            completed.and(result)
        });
        let outcome = outcome.inspect_err(|_| abandon(self, &transfers));
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl<'scope> Scope<'scope, '_> {
    /// Starts [`Communicator::send`].
    pub fn send<T: Pod>(&'scope self, data: &'scope [T], to: usize, tag: u32) -> Result<Request<'scope, ()>> {
        let (communicator, mut request) = (self.communicator, Handle::default());
        let mpi = communicator.enter("send")?;
        let (to, tag) = communicator.envelope(&mpi, "send", Some(to), Some(tag))?;
        let (extent, data) = (Extent::of(&mpi, size_of_val(data))?, data.as_ptr().cast());
        // SAFETY: the extent is that of `data`, which is borrowed until the scope has ended the transfer.
        unsafe {
            let code = mpi.functions.isend(
                data,
                extent.count,
                extent.datatype,
                to,
                tag,
                communicator.handle,
                &mut request,
            );
            mpi.check("MPI_Isend", code)
                .map(|()| self.track(Transfer::of(request), (std::ptr::null_mut(), 0), |_, _| ()))
        }
    }

    /// Starts [`Communicator::recv`]. Waiting for it hands back the part of the buffer that was filled.
    ///
    /// It takes its message while this thread waits or tests in a call on any [`Communicator`]. Until then
    /// the sender of a long one may wait.
    pub fn recv<'a: 'scope, T: Pod>(
        &'scope self,
        into: &'a mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<u32>>,
    ) -> Result<Request<'scope, Received<'a, T>>> {
        let (from, tag) = (from.into(), tag.into());
        let mpi = self.communicator.enter("recv")?;
        let (from, tag) = self.communicator.envelope(&mpi, "recv", from, tag)?;
        let (bytes, element_bytes, len) = (size_of_val(into), size_of::<T>(), into.len());
        let data = into.as_mut_ptr().cast();
        let receive =
            Receive { communicator: self.communicator.handle, from, tag, data, bytes, element_bytes };
        let output = |(start, len): (*mut (), usize), status| {
            // SAFETY: that is `into`, which is borrowed for `'a`, and the library has let go of it.
            received(unsafe { std::slice::from_raw_parts_mut(start.cast(), len) }, status)
        };
        // SAFETY: `into` may hold any bytes. It and the communicator, which is not `Sync`, are borrowed
        // until the scope has ended the transfer.
        Ok(self.track(unsafe { Transfer::receive(&mpi, receive) }, (data.cast(), len), output))
    }

    fn track<R>(
        &'scope self,
        transfer: Transfer,
        buffer: (*mut (), usize),
        output: unsafe fn((*mut (), usize), Status) -> R,
    ) -> Request<'scope, R> {
        self.transfers.borrow_mut().push(transfer.clone());
        Request { communicator: self.communicator, transfer, buffer, output, _borrow: PhantomData }
    }
}

/// Waits for every call, up to the first that fails without a request having said so.
fn complete(communicator: &Communicator, transfers: &[Transfer]) -> Result<()> {
    transfers
        .iter()
        .filter_map(|transfer| transfer.finish(communicator))
        .try_for_each(|outcome| outcome.map(drop))
}

/// Cancels or waits for the calls that are not over.
fn abandon(communicator: &Communicator, transfers: &[Transfer]) {
    transfers.iter().for_each(|transfer| _ = transfer.cancel());
    let (start, patience) = (Instant::now(), communicator.timeout.unwrap_or(PATIENCE));
    while !transfers.iter().all(|transfer| transfer.poll(communicator)) {
        if start.elapsed() > patience {
            give_up(
                communicator.user.runtime(),
                communicator.rank(),
                &format!("its scope failed, and the peer has not answered in {patience:?}"),
            );
        }
        std::thread::yield_now();
    }
}

impl<R> Request<'_, R> {
    /// Waits until the call is complete.
    pub fn wait(self) -> Result<R> {
        let outcome = self.transfer.finish(self.communicator);
        let status = outcome.expect("only its request or its scope's end takes an outcome")?;
        // SAFETY: the call is complete, and this request, the only one for it, is used up.
        Ok(unsafe { (self.output)(self.buffer, status) })
    }

    /// Moves the call along, and says whether [`wait`](Self::wait) would return at once.
    pub fn test(&self) -> Result<bool> {
        Ok(self.transfer.poll(self.communicator))
    }
}
