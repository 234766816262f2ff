//! Puts, gets, signals and waits, in the order of a stream.

use bytemuck::Pod;
use comm_core::{Cmp, Error, Operation, Result, Signal};

use super::Gpu;
use super::waits::{Awaited, Wait};
use crate::heap::{Place, Remote, RemoteFlag};
use crate::kernels::{self, Peer, PutSignal};
use crate::local::Span;
use crate::{Slice, Stream};

/// Up to here one block copies a put's data sooner than a second launch could start.
const ONE_KERNEL_BYTES: usize = 32 << 10;

const STAGED: &str = "it involves a rank that is not mapped";

impl Gpu {
    /// Queues a copy of `data` into an array on some rank, which takes no part in it.
    ///
    /// Later work on the stream may change `data`. The copy is sure to have landed after
    /// [`quiet`](Self::quiet) or [`barrier`](Self::barrier).
    #[track_caller]
    pub fn put<'a, T: Pod>(
        &self,
        to: Remote<'_, T>,
        data: impl Into<Slice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let data = data.into();
        let (from, to) = (data.span("put", &self.device)?, to.place("put", self, data.len())?);
        self.write("put", to, from, None, stream)
    }

    /// A [`put`](Self::put), and then a change to `flag`, which is on the same rank. Whoever sees the change
    /// sees the data.
    #[track_caller]
    pub fn put_signal<'a, T: Pod>(
        &self,
        to: Remote<'_, T>,
        data: impl Into<Slice<'a, T>>,
        flag: RemoteFlag<'_>,
        signal: Signal,
        stream: &Stream,
    ) -> Result<()> {
        const CALL: &str = "put_signal";
        let data = data.into();
        let (from, to) = (data.span(CALL, &self.device)?, to.place(CALL, self, data.len())?);
        let flag = flag.place(CALL, self)?;
        if flag.rank != to.rank {
            let detail = format!(
                "the data goes to rank {} and the flag to rank {}; they must go to one",
                to.rank, flag.rank
            );
            return Err(Error::invalid(CALL, detail));
        }
        self.write(CALL, to, from, Some((flag, signal)), stream)
    }

    /// Queues a change to `flag`. Whoever sees it sees the stream's earlier puts to that rank.
    #[track_caller]
    pub fn signal(&self, flag: RemoteFlag<'_>, signal: Signal, stream: &Stream) -> Result<()> {
        let flag = flag.place("signal", self)?;
        self.write("signal", flag, Span::default(), Some((flag, signal)), stream)
    }

    #[track_caller]
    fn write(
        &self,
        operation: &'static str,
        to: Place,
        data: Span,
        signal: Option<(Place, Signal)>,
        stream: &Stream,
    ) -> Result<()> {
        let call = self.attach(operation, stream)?.refuse_capture((to.address == 0).then_some(STAGED))?;
        apart(operation, to, data)?;
        self.health.enter(Operation::Put, data.bytes)?;
        if let (0, Some(staging)) = (to.address, &self.staging) {
            let call = call.waiting(Wait::here(operation, Awaited::Rank(to.rank)));
            return call.run(|| staging.put(&call, to, data, signal));
        }
        let Peer { flush, lock, .. } = self.peer_entries[to.rank];
        let signal = signal.map(|(flag, signal)| {
            PutSignal { flush, lock, ..PutSignal::default() }.with_signal(flag.address, signal)
        });
        // SAFETY: the places are mapped and in range, and the data is on this device and apart from its target.
        let queued = unsafe {
            match signal {
                Some(signal) if data.bytes <= ONE_KERNEL_BYTES => {
                    let both =
                        PutSignal { to: to.address, from: data.start, bytes: data.bytes as u64, ..signal };
                    self.kernels.put_signal(both, stream)
                }
                _ => (call.copy(to.address, data.start, data.bytes))
                    .and_then(|()| signal.map_or(Ok(()), |signal| self.kernels.put_signal(signal, stream))),
            }
        };
        // The target may be waiting for it.
        queued.map_err(|error| self.health.fail(error))
    }

    /// Queues a copy from an array on some rank, which takes no part in it, that fills `into`.
    #[track_caller]
    pub fn get<'a, T: Pod>(
        &self,
        from: Remote<'_, T>,
        into: impl Into<Slice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let into = into.into();
        let (from, into) = (from.place("get", self, into.len())?, into.span("get", &self.device)?);
        let call = self.attach("get", stream)?.refuse_capture((from.address == 0).then_some(STAGED))?;
        apart("get", from, into)?;
        self.health.enter(Operation::Get, into.bytes)?;
        match (from.address, &self.staging) {
            (0, Some(staging)) => {
                let call = call.waiting(Wait::here("get", Awaited::Rank(from.rank)));
                call.run(|| staging.get(&call, from, into))
            }
            // SAFETY: as in `write`.
            _ => stream.heed(unsafe { call.copy(into.start, from.address, into.bytes) }),
        }
    }

    /// Holds the stream until `flag`, which must be on this rank, compares with `value` as `cmp` says.
    #[track_caller]
    pub fn wait_until(&self, flag: RemoteFlag<'_>, cmp: Cmp, value: u64, stream: &Stream) -> Result<()> {
        const CALL: &str = "wait_until";
        let (flag, call) = (flag.place(CALL, self)?, self.attach(CALL, stream)?);
        if flag.rank != self.rank() {
            let detail = format!(
                "the flag is on rank {}, and rank {} can wait only for its own",
                flag.rank,
                self.rank()
            );
            return Err(Error::invalid(CALL, detail));
        }
        kernels::comparison(cmp).ok_or_else(|| Error::invalid(CALL, format!("GPUs lack {cmp:?}")))?;
        self.health.enter(Operation::WaitUntil, 0)?;
        let call = call.waiting(Wait::here(CALL, Awaited::Named));
        call.run(|| call.await_flag(flag, cmp, value))
    }

    /// Makes the stream's puts so far land before its later ones to the same rank.
    pub fn fence(&self, stream: &Stream) -> Result<()> {
        // A stream's copies run in order, and so do the staged ones to each rank.
        self.attach("fence", stream)?;
        self.health.check()?;
        self.flush(stream)
    }

    /// Holds the stream until its puts so far have landed.
    #[track_caller]
    pub fn quiet(&self, stream: &Stream) -> Result<()> {
        self.land_puts("quiet", stream)
    }

    #[track_caller]
    pub(crate) fn land_puts(&self, operation: &'static str, stream: &Stream) -> Result<()> {
        let call = self.attach(operation, stream)?.refuse_capture(self.staging.as_ref().map(|_| STAGED))?;
        self.health.check().and_then(|()| self.flush(stream))?;
        let Some(staging) = &self.staging else { return Ok(()) };
        let call = call.waiting(Wait::here(operation, Awaited::Unmapped));
        call.run(|| call.await_step(staging.flush(&call)?))
    }

    fn flush(&self, stream: &Stream) -> Result<()> {
        let mut registers = self.peer_entries.iter().map(|peer| peer.flush).filter(|&flush| flush != 0);
        // SAFETY: the driver gave the register.
        registers.try_for_each(|flush| unsafe {
            self.kernels.put_signal(PutSignal { flush, ..PutSignal::default() }, stream)
        })
    }
}

fn apart(operation: &'static str, remote: Place, local: Span) -> Result<()> {
    if remote.address != 0 && local.overlaps(Span { start: remote.address, bytes: local.bytes }) {
        return Err(Error::invalid(operation, "the source and the destination overlap"));
    }
    Ok(())
}
