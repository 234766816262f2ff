//! Reaching ranks whose memory is not mapped, through pinned memory and the team.
//!
//! A call is cut into steps. For each, the stream copies a piece to a pinned slot and hands it to a thread
//! of the host, which hands it back when it has been sent or answered. Several steps are under way at
//! once, so the copies overlap the traffic. The streams make all their own copies.

mod courier;
mod desk;
mod request;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, Sender, channel};

use comm_core::internal::Watch;
use comm_core::{Result, Signal, Team};

use self::courier::{Courier, Errand};
use self::desk::Desk;
use self::request::Request;
use crate::collective::Buffers;
use crate::driver::Address;
use crate::heap::{Directory, Place};
use crate::local::Span;
use crate::pause::Pause;
use crate::team::lane::{Lane, PIECE, SLOTS};
use crate::team::service::{Service, Stop};
use crate::team::{Health, Kernels};
use crate::{Device, Stream};

/// The most steps that are queued on a stream. A driver's queue holds about a thousand commands, and a
/// thread that waits in the driver for room may keep the threads that would make it from getting in.
const MOST_STEPS: usize = 128;

/// A collective of the host on one step's input and output.
pub(crate) type OnHost = Arc<dyn Fn(&Team, &mut [u8], &mut [u8]) -> Result<()> + Send + Sync>;

struct Step<W> {
    lane: Arc<Lane>,
    number: usize,
    work: W,
}

/// The collective, and the bytes of its input and output.
type Meeting = (OnHost, usize, usize);

#[derive(Debug)]
pub(crate) struct Staging {
    errands: Sender<Step<Errand>>,
    meetings: Sender<Step<Meeting>>,
    health: Arc<Health>,
    /// Lets this thread end the waits of the other two.
    watches: [Watch; 2],
    courier: Service<Team>,
    /// It blocks in the host's collectives, so the courier, which must always answer, is another thread.
    delegate: Service<Team>,
}

impl Staging {
    pub(crate) fn start(
        teams: [Team; 2],
        device: &Device,
        health: &Arc<Health>,
        directory: &Arc<Directory>,
        kernels: &Arc<Kernels>,
    ) -> Result<Self> {
        let watches = teams.each_ref().map(Watch::new);
        let [for_courier, for_delegate] = teams;
        let ((errands, errand_queue), (meetings, meeting_queue)) = (channel(), channel());
        let desk = Desk::new(device, directory, kernels)?;
        let (courier_health, delegate_health) = (health.clone(), health.clone());
        let courier = Service::start("unicomm courier", move |stop| {
            Courier::new(&for_courier, &courier_health, desk, errand_queue).run(stop);
            for_courier
        })?;
        let delegate = Service::start("unicomm staging", move |stop| {
            if let Err(error) = attend(&for_delegate, &delegate_health, &meeting_queue, stop) {
                delegate_health.fail(error);
            }
            for_delegate
        })?;
        Ok(Self { errands, meetings, health: health.clone(), watches, courier, delegate })
    }

    /// Stops the threads, which have nothing to do, and gives their teams.
    pub(crate) fn finish(&mut self) -> [Option<Team>; 2] {
        [self.courier.finish(), self.delegate.finish()]
    }

    fn begin(&self, lane: &Lane, stream: &Stream, fill: impl FnOnce(Address) -> Result<()>) -> Result<usize> {
        if lane.backlog() >= MOST_STEPS {
            let mut pause = Pause::new();
            while lane.backlog() >= MOST_STEPS {
                self.health.check()?;
                pause.rest();
            }
        }
        lane.begin_step(stream, fill)
    }

    /// A thread that has ended has failed the team, which hands every step back.
    fn send_courier(&self, lane: &Arc<Lane>, number: usize, work: Errand) -> usize {
        _ = self.errands.send(Step { lane: lane.clone(), number, work });
        self.courier.wake();
        number
    }

    fn send_delegate(&self, lane: &Arc<Lane>, number: usize, work: Meeting) -> usize {
        _ = self.meetings.send(Step { lane: lane.clone(), number, work });
        self.delegate.wake();
        number
    }

    pub(crate) fn put(
        &self,
        lane: &Arc<Lane>,
        to: Place,
        data: Span,
        signal: Option<(Place, Signal)>,
        stream: &Stream,
    ) -> Result<()> {
        for at in (0..data.bytes.max(signal.is_some().into())).step_by(PIECE) {
            let part = data.part(at, PIECE);
            // SAFETY: the part is of this device's memory, and fits the slot.
            let step =
                self.begin(lane, stream, |slot| unsafe { stream.copy_raw(slot, part.start, part.bytes) })?;
            let signal =
                signal.filter(|_| part.end() == data.end()).map(|(flag, signal)| (flag.location, signal));
            self.send_courier(
                lane,
                step,
                Errand::To(to.rank, Request::put(to.location + at as u64, part.bytes, signal)),
            );
        }
        Ok(())
    }

    pub(crate) fn get(&self, lane: &Arc<Lane>, from: Place, into: Span, stream: &Stream) -> Result<()> {
        let ask = |at: usize| {
            let request = Request::get(from.location + at as u64, into.part(at, PIECE).bytes);
            Ok(self.send_courier(lane, self.begin(lane, stream, |_| Ok(()))?, Errand::To(from.rank, request)))
        };
        pipeline(lane, stream, into.bytes, PIECE, ask, |at, slot| {
            let part = into.part(at, PIECE);
            // SAFETY: as in `put`.
            unsafe { stream.copy_raw(part.start, slot, part.bytes) }
        })
    }

    /// Queues a step that is done once all puts that streams have handed over by then have landed.
    pub(crate) fn flush(&self, lane: &Arc<Lane>, stream: &Stream) -> Result<usize> {
        Ok(self.send_courier(lane, self.begin(lane, stream, |_| Ok(()))?, Errand::Flush))
    }

    pub(crate) fn barrier(&self, lane: &Arc<Lane>, stream: &Stream) -> Result<()> {
        let step = self.begin(lane, stream, |_| Ok(()))?;
        lane.await_step(self.send_delegate(lane, step, (Arc::new(|team, _, _| team.barrier()), 0, 0)), stream)
    }

    /// Runs `on_host` on a part of every block at a time.
    pub(crate) fn collective(
        &self,
        lane: &Arc<Lane>,
        buffers: Buffers,
        on_host: &OnHost,
        stream: &Stream,
    ) -> Result<()> {
        let Buffers { input, output, block, gives, gets } = buffers;
        let (inputs, outputs) = (input.bytes / block, output.bytes / block);
        // No number is cut in two, and a piece has room for eight bytes from each of 2^17 ranks.
        let stride = PIECE / inputs.max(outputs) / 8 * 8;
        if stride == 0 {
            return Err(comm_core::Error::invalid(
                "a collective",
                "more than 131,072 ranks cannot stage through the host",
            ));
        }
        let bytes_at = |at: usize| stride.min(block - at);
        // Each run of bytes, as its address on the device, its offset in the slot and its length.
        let runs = |whole: Span, at: usize, is_wanted: bool| {
            let (count, bytes) =
                if block <= stride { (1, whole.bytes) } else { (whole.bytes / block, bytes_at(at)) };
            let count = if is_wanted { count } else { 0 };
            (0..count)
                .map(move |index| (whole.start + (index * block + at) as u64, (index * bytes) as u64, bytes))
        };
        let hand_over = |at: usize| {
            let step = self.begin(lane, stream, |slot| {
                // SAFETY: the runs are in the input, and together fit the slot.
                runs(input, at, gives)
                    .try_for_each(|(from, to, bytes)| unsafe { stream.copy_raw(slot + to, from, bytes) })
            })?;
            Ok(self.send_delegate(
                lane,
                step,
                (on_host.clone(), inputs * bytes_at(at), outputs * bytes_at(at)),
            ))
        };
        pipeline(lane, stream, block, stride, hand_over, |at, slot| {
            // SAFETY: likewise for the output.
            runs(output, at, gets)
                .try_for_each(|(to, from, bytes)| unsafe { stream.copy_raw(to, slot + from, bytes) })
        })
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if let Err(error) = self.health.check() {
            self.watches.iter().for_each(|watch| watch.fail(error.clone()));
        }
    }
}

/// Begins a step for each `stride` of `bytes`, and has the stream `take` what comes back from each, with
/// as many steps under way as there are slots.
fn pipeline(
    lane: &Lane,
    stream: &Stream,
    bytes: usize,
    stride: usize,
    begin: impl Fn(usize) -> Result<usize>,
    take: impl Fn(usize, Address) -> Result<()>,
) -> Result<()> {
    let (count, mut steps) = (bytes.div_ceil(stride), [0; SLOTS]);
    for index in 0..count + SLOTS {
        if let Some(earlier) = index.checked_sub(SLOTS) {
            lane.await_step(steps[index % SLOTS], stream)?;
            take(earlier * stride, lane.incoming(steps[index % SLOTS]))?;
        }
        if index < count {
            steps[index % SLOTS] = begin(index * stride)?;
        }
    }
    Ok(())
}

/// Runs the host's side of each collective step, in the order of the calls.
fn attend(team: &Team, health: &Health, queue: &Receiver<Step<Meeting>>, stop: &Stop) -> Result<()> {
    while !stop.load(Relaxed) {
        let Ok(Step { lane, number, work: (on_host, input, output) }) = queue.try_recv() else {
            std::thread::park();
            continue;
        };
        let mut pause = Pause::new();
        while lane.ready() < number || lane.done() < number - 1 {
            health.check()?;
            pause.rest();
        }
        health.check()?;
        // SAFETY: the two pieces of the slot are initialized, apart, and this thread's until the step is
        // finished. Only a team that has failed lets the GPU write them sooner, and then they are never used.
        let (input, output) = unsafe {
            let piece = |start: Address, bytes| std::slice::from_raw_parts_mut(start as *mut u8, bytes);
            (piece(lane.outgoing(number), input), piece(lane.incoming(number), output))
        };
        on_host(team, input, output)?;
        lane.finish_step(number);
    }
    Ok(())
}
