//! Puts, gets, signals and waits, in the order of a stream.

use bytemuck::Pod;
use comm_core::{Cmp, Error, Operation, Result, Signal};

use super::stream_state::Condition;
use super::waits::{Awaited, Wait};
use super::{Gpu, Submission};
use crate::heap::{Place, Remote, RemoteFlag};
use crate::kernels::{self, Peer, PutSignal};
use crate::local::Span;
use crate::{Slice, Stream};

/// Up to here one block copies a put's data sooner than a second launch could start.
const ONE_KERNEL_BYTES: usize = 32 << 10;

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
        self.send("put", to, from, None, stream)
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
        self.send(CALL, to, from, Some((flag, signal)), stream)
    }

    /// Queues a change to `flag`. Whoever sees it sees the stream's earlier puts to that rank.
    #[track_caller]
    pub fn signal(&self, flag: RemoteFlag<'_>, signal: Signal, stream: &Stream) -> Result<()> {
        let flag = flag.place("signal", self)?;
        self.send("signal", flag, Span::default(), Some((flag, signal)), stream)
    }

    #[track_caller]
    fn send(
        &self,
        operation: &'static str,
        to: Place,
        data: Span,
        signal: Option<(Place, Signal)>,
        stream: &Stream,
    ) -> Result<()> {
        let state = self.state_of(operation, stream)?;
        apart(operation, to, data)?;
        self.health.enter(Operation::Put, data.bytes)?;
        if let (0, Some(staging)) = (to.address, &self.staging) {
            let call = Submission::new(self, Wait::here(operation, Awaited::Rank(to.rank)), state, stream);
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
                _ => (stream.copy_raw(to.address, data.start, data.bytes))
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
        let state = self.state_of("get", stream)?;
        apart("get", from, into)?;
        self.health.enter(Operation::Get, into.bytes)?;
        match (from.address, &self.staging) {
            (0, Some(staging)) => {
                let call = Submission::new(self, Wait::here("get", Awaited::Rank(from.rank)), state, stream);
                call.run(|| staging.get(&call, from, into))
            }
            // SAFETY: as in `send`.
            _ => stream.heed(unsafe { stream.copy_raw(into.start, from.address, into.bytes) }),
        }
    }

    /// Holds the stream until `flag`, which must be on this rank, compares with `value` as `cmp` says.
    #[track_caller]
    pub fn wait_until(&self, flag: RemoteFlag<'_>, cmp: Cmp, value: u64, stream: &Stream) -> Result<()> {
        const CALL: &str = "wait_until";
        let (flag, state) = (flag.place(CALL, self)?, self.state_of(CALL, stream)?);
        if flag.rank != self.rank() {
            let detail = format!(
                "the flag is on rank {}, and rank {} can wait only for its own",
                flag.rank,
                self.rank()
            );
            return Err(Error::invalid(CALL, detail));
        }
        let code =
            kernels::comparison(cmp).ok_or_else(|| Error::invalid(CALL, format!("GPUs lack {cmp:?}")))?;
        self.health.enter(Operation::WaitUntil, 0)?;
        let until = Condition { flag: flag.location, cmp, value };
        Submission::new(self, Wait::here(CALL, Awaited::Named), state, stream).await_flag(
            flag.address,
            code,
            until,
        )
    }

    /// Makes the stream's puts so far land before its later ones to the same rank.
    pub fn fence(&self, stream: &Stream) -> Result<()> {
        // A stream's copies run in order, and so do the staged ones to each rank.
        self.state_of("fence", stream)?;
        self.health.check()?;
        self.flush(stream)
    }

    /// Holds the stream until its puts so far have landed.
    #[track_caller]
    pub fn quiet(&self, stream: &Stream) -> Result<()> {
        self.fence(stream)?;
        let Some(staging) = &self.staging else { return Ok(()) };
        let state = self.state_of("quiet", stream)?;
        let call = Submission::new(self, Wait::here("quiet", Awaited::Unmapped), state, stream);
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
