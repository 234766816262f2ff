//! Puts, gets, signals and waits, in the order of a stream.

use bytemuck::Pod;
use comm_core::{Cmp, Error, Operation, Result, Signal};

use super::Gpu;
use super::lane::{Awaited, Wait};
use crate::driver::Until;
use crate::heap::{Place, Remote, RemoteFlag};
use crate::kernels::{self, Kernel};
use crate::local::Span;
use crate::{Slice, Stream};

/// Up to here one block copies a put's data sooner than a second launch could start.
const ONE_KERNEL_BYTES: usize = 32 << 10;

impl Gpu {
    /// Queues a copy of `data` into an array on some rank, which takes no part in it.
    ///
    /// Later work on the stream may change `data`. The copy is sure to have landed after
    /// [`quiet`](Self::quiet) or [`barrier`](Self::barrier).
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
    pub fn signal(&self, flag: RemoteFlag<'_>, signal: Signal, stream: &Stream) -> Result<()> {
        let flag = flag.place("signal", self)?;
        self.send("signal", flag, Span::default(), Some((flag, signal)), stream)
    }

    fn send(
        &self,
        operation: &'static str,
        to: Place,
        data: Span,
        signal: Option<(Place, Signal)>,
        stream: &Stream,
    ) -> Result<()> {
        let lane = self.lane(operation, stream)?;
        apart(operation, to, data)?;
        self.health.enter(Operation::Put, data.bytes)?;
        if let (0, Some(staging)) = (to.address, &self.staging) {
            let wait = Wait { operation, release: None, on: Awaited::Rank(to.rank) };
            return self.queue(wait, &lane, stream, || staging.put(&lane, to, data, signal, stream));
        }
        let (signal, flush) =
            (signal.map(|(flag, signal)| (flag.address, signal)), self.peers.flushes[to.rank]);
        // SAFETY: the places are mapped and in range, and the data is on this device and apart from its target.
        unsafe {
            match signal {
                None => stream.copy_raw(to.address, data.start, data.bytes),
                Some(_) if data.bytes <= ONE_KERNEL_BYTES => {
                    self.kernels.put_signal(to.address, data, signal, flush, stream)
                }
                Some(_) => {
                    stream.copy_raw(to.address, data.start, data.bytes)?;
                    self.kernels.put_signal(0, Span::default(), signal, flush, stream)
                }
            }
        }
    }

    /// Queues a copy from an array on some rank, which takes no part in it, that fills `into`.
    pub fn get<'a, T: Pod>(
        &self,
        from: Remote<'_, T>,
        into: impl Into<Slice<'a, T>>,
        stream: &Stream,
    ) -> Result<()> {
        let into = into.into();
        let (from, into) = (from.place("get", self, into.len())?, into.span("get", &self.device)?);
        let lane = self.lane("get", stream)?;
        apart("get", from, into)?;
        self.health.enter(Operation::Get, into.bytes)?;
        match (from.address, &self.staging) {
            (0, Some(staging)) => {
                let wait = Wait { operation: "get", release: None, on: Awaited::Rank(from.rank) };
                self.queue(wait, &lane, stream, || staging.get(&lane, from, into, stream))
            }
            // SAFETY: as in `send`.
            _ => unsafe { stream.copy_raw(into.start, from.address, into.bytes) },
        }
    }

    /// Holds the stream until `flag`, which must be on this rank, compares with `value` as `cmp` says.
    ///
    /// Where ranks share a GPU, flags must stay below 2^63, and `Eq`, `Ge` and `Gt` are the comparisons
    /// that leave the GPU to the others meanwhile.
    pub fn wait_until(&self, flag: RemoteFlag<'_>, cmp: Cmp, value: u64, stream: &Stream) -> Result<()> {
        const CALL: &str = "wait_until";
        let (flag, lane) = (flag.place(CALL, self)?, self.lane(CALL, stream)?);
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
        let native = without_kernel(cmp, value).filter(|_| !self.peers.spins);
        let release = native.map(|(_, value)| (flag.address, value));
        let wait = Wait { operation: CALL, release, on: Awaited::Anyone };
        let arguments = kernels::Wait { team: self.kernels.team, flag: flag.address, value, cmp: code };
        // SAFETY: the flag is a word of this rank's fine-grained memory.
        self.queue(wait, &lane, stream, || unsafe {
            match native {
                Some((until, value)) => {
                    self.device.enter()?.wait_value(flag.address, until, value, stream.raw())
                }
                None => self.kernels.run(Kernel::Wait, 0, &arguments, stream),
            }
        })
    }

    /// Makes the stream's puts so far land before its later ones to the same rank.
    pub fn fence(&self, stream: &Stream) -> Result<()> {
        // A stream's copies run in order, and so do the staged ones to each rank.
        self.lane("fence", stream)?;
        self.health.check()?;
        self.flush(stream)
    }

    /// Holds the stream until its puts so far have landed.
    pub fn quiet(&self, stream: &Stream) -> Result<()> {
        self.fence(stream)?;
        let Some(staging) = &self.staging else { return Ok(()) };
        let lane = self.lane("quiet", stream)?;
        let wait = Wait { operation: "quiet", release: None, on: Awaited::Unmapped };
        self.queue(wait, &lane, stream, || lane.await_step(staging.flush(&lane, stream)?, stream))
    }

    fn flush(&self, stream: &Stream) -> Result<()> {
        let mut registers = self.peers.flushes.iter().filter(|&&register| register != 0);
        // SAFETY: the driver gave the register.
        registers.try_for_each(|&register| unsafe {
            self.kernels.put_signal(0, Span::default(), None, register, stream)
        })
    }
}

fn apart(operation: &'static str, remote: Place, local: Span) -> Result<()> {
    if remote.address != 0 && local.overlaps(Span { start: remote.address, bytes: local.bytes }) {
        return Err(Error::invalid(operation, "the source and the destination overlap"));
    }
    Ok(())
}

/// The same condition as one that a stream can wait for by itself, if there is one.
fn without_kernel(cmp: Cmp, value: u64) -> Option<(Until, u64)> {
    let found = match (cmp, value) {
        (Cmp::Eq, _) => (Until::Equal, value),
        (Cmp::Le, 0) | (Cmp::Lt, 1) => (Until::Equal, 0),
        (Cmp::Ge, _) => (Until::AtLeast, value),
        (Cmp::Gt, _) | (Cmp::Ne, 0) => (Until::AtLeast, value.saturating_add(1)),
        _ => return None,
    };
    (found.1 < 1 << 63).then_some(found)
}
