//! The thread that runs the host's side of collectives: all of a staged one, and the barriers of ranks that share a GPU.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;

use comm_core::internal::OuterCall;
use comm_core::{Error, Result, Team};

use super::{Step, Worker, pipeline};
use crate::collective::Buffers;
use crate::driver::Address;
use crate::local::Span;
use crate::pause::Pause;
use crate::team::service::Stop;
use crate::team::stream_state::PIECE;
use crate::team::waits::Wait;
use crate::team::{Health, Submission};

/// A collective of the host on one step's input and output.
pub(crate) type OnHost = Arc<dyn Fn(&Team, &mut [u8], &mut [u8]) -> Result<()> + Send + Sync>;

struct Part {
    on_host: OnHost,
    /// The bytes of its input and of its output.
    bytes: [usize; 2],
    of: Wait,
}

/// It blocks in the host's collectives, so the proxy, which must always answer, is another thread.
pub(crate) struct HostCollectives(Worker<Part>);

impl HostCollectives {
    pub(crate) fn start(team: Team, health: &Arc<Health>) -> Result<Self> {
        Worker::start("unicomm staging", team, health, |team, health, queue, stop| {
            if let Err(error) = run(team, health, &queue, stop) {
                health.fail(error);
            }
        })
        .map(Self)
    }

    /// Stops the thread, which has nothing to do, and gives its team.
    pub(crate) fn finish(&mut self) -> Option<Team> {
        self.0.thread.finish()
    }

    fn hand_over(
        &self,
        call: &Submission<'_>,
        (on_host, bytes): (OnHost, [usize; 2]),
        fill: impl FnOnce(Address) -> Result<()>,
    ) -> Result<usize> {
        let step = self.0.send(call, call.begin_step(fill)?, Part { on_host, bytes, of: call.wait });
        if call.gpu.peers.has_siblings {
            // The streams of one process can share a hardware queue. A wait for this step would block a rank that
            // hands its own over later.
            call.gpu.team.barrier()?;
        }
        Ok(step)
    }

    /// Holds the stream until every rank's has come this far.
    pub(crate) fn barrier(&self, call: &Submission<'_>) -> Result<()> {
        call.await_step(self.hand_over(call, (Arc::new(|team, _, _| team.barrier()), [0; 2]), |_| Ok(()))?)
    }

    /// Runs `on_host` on a part of every block at a time.
    pub(crate) fn staged(&self, call: &Submission<'_>, buffers: Buffers, on_host: &OnHost) -> Result<()> {
        let Buffers { input, output, block, gives, gets } = buffers;
        let (inputs, outputs) = (input.bytes / block, output.bytes / block);
        // No number is cut in two, and a piece has room for eight bytes from each of 2^17 ranks.
        let stride = PIECE / inputs.max(outputs) / 8 * 8;
        if stride == 0 {
            return Err(Error::invalid(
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
        let begin = |at: usize| {
            self.hand_over(
                call,
                (on_host.clone(), [inputs, outputs].map(|count| count * bytes_at(at))),
                |slot| {
                    // SAFETY: the runs are in the input, and together fit the slot.
                    runs(input, at, gives).try_for_each(|(from, to, bytes)| unsafe {
                        call.stream.copy_raw(slot + to, from, bytes)
                    })
                },
            )
        };
        pipeline(call, block, stride, begin, |at, slot| {
            // SAFETY: likewise for the output.
            runs(output, at, gets)
                .try_for_each(|(to, from, bytes)| unsafe { call.stream.copy_raw(to, slot + from, bytes) })
        })
    }
}

/// Runs the steps in the order of the calls.
fn run(team: &Team, health: &Health, queue: &Receiver<Step<Part>>, stop: &Stop) -> Result<()> {
    while !stop.load(Relaxed) {
        let Ok(Step { state, number, work: Part { on_host, bytes: [input, output], of } }) = queue.try_recv()
        else {
            std::thread::park();
            continue;
        };
        let mut pause = Pause::new();
        while state.ready() < number || state.done() < number - 1 {
            health.check()?;
            pause.rest();
        }
        health.check()?;
        // SAFETY: the two pieces of the slot are initialized, apart, and this thread's until the step is
        // finished. Only a team that has failed lets the GPU write them sooner, and then they are never used.
        let (input, output) = unsafe {
            let piece = |start: Address, bytes| std::slice::from_raw_parts_mut(start as *mut u8, bytes);
            (piece(state.outgoing(number), input), piece(state.incoming(number), output))
        };
        let _call = OuterCall::named(of.label());
        health.host_collectives.fetch_add(1, Relaxed);
        on_host(team, input, output)?;
        health.host_collectives.fetch_add(1, Relaxed);
        state.finish_step(number);
    }
    Ok(())
}
