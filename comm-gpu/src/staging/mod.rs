//! Reaching ranks whose memory is not mapped, through pinned memory and the team.
//!
//! A call is cut into steps. For each, the stream copies a piece to a pinned slot and hands it to a thread
//! of the host, which hands it back when it has been sent or answered. Several steps are under way at
//! once, so the copies overlap the traffic. Neither of those threads calls the driver.

mod exchange;
mod handler;
mod proxy;
mod request;
mod requester;
mod ring;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use comm_core::internal::Watch;
use comm_core::{Result, Signal, Team};

pub(crate) use self::exchange::{Exchange, Work};
pub(crate) use self::handler::Handler;
use self::proxy::{Command, Proxy};
use self::request::Request;
pub(crate) use self::requester::Requester;
pub(crate) use self::ring::RequestRing;
use crate::heap::Place;
use crate::local::Span;
use crate::team::service::{Service, Stop};
use crate::team::stream_state::{PIECE, SLOTS, StreamState};
use crate::team::{Health, Submission};

struct Step<W> {
    state: Arc<StreamState>,
    number: usize,
    work: W,
}

/// A thread that does steps through a duplicate of the team.
struct Worker<W> {
    steps: Sender<Step<W>>,
    thread: Service<Team>,
}

impl<W: Send + 'static> Worker<W> {
    fn start(
        name: &str,
        team: Team,
        health: &Arc<Health>,
        body: impl FnOnce(&Team, &Health, Receiver<Step<W>>, &Stop) + Send + 'static,
    ) -> Result<Self> {
        health.also_fail(Watch::new(&team));
        let ((steps, queue), health) = (channel(), health.clone());
        let thread = Service::start(name, move |stop| {
            body(&team, &health, queue, stop);
            team
        })?;
        Ok(Self { steps, thread })
    }

    /// A thread that has ended has failed the team, which hands every step back.
    fn send(&self, call: &Submission<'_>, number: usize, work: W) -> usize {
        _ = self.steps.send(Step { state: call.state.clone(), number, work });
        self.thread.wake();
        number
    }
}

/// One-sided calls through the proxy thread.
pub(crate) struct Staging(Worker<Command>);

impl Staging {
    pub(crate) fn start(team: Team, handler: Handler) -> Result<Self> {
        let health = handler.requester.health.clone();
        Worker::start("unicomm proxy", team, &health, |team, health, queue, stop| {
            Proxy::new(team, health, handler, queue).run(stop)
        })
        .map(Self)
    }

    /// Stops the thread, which has nothing to do, and gives its team.
    pub(crate) fn finish(&mut self) -> Option<Team> {
        self.0.thread.finish()
    }

    pub(crate) fn put(
        &self,
        call: &Submission<'_>,
        to: Place,
        data: Span,
        signal: Option<(Place, Signal)>,
    ) -> Result<()> {
        for at in (0..data.bytes.max(signal.is_some().into())).step_by(PIECE) {
            let part = data.part(at, PIECE);
            // SAFETY: the part is of this device's memory, and fits the slot.
            let step =
                call.begin_step(|slot| unsafe { call.stream.copy_raw(slot, part.start, part.bytes) })?;
            let signal =
                signal.filter(|_| part.end() == data.end()).map(|(flag, signal)| (flag.location, signal));
            self.0.send(
                call,
                step,
                Command::To(to.rank, Request::put(to.location + at as u64, part.bytes, signal)),
            );
        }
        Ok(())
    }

    pub(crate) fn get(&self, call: &Submission<'_>, from: Place, into: Span) -> Result<()> {
        // As many steps are under way as there are slots.
        let (count, mut steps) = (into.bytes.div_ceil(PIECE), [0; SLOTS]);
        for index in 0..count + SLOTS {
            let (part, step) = (|index| into.part(index * PIECE, PIECE), &mut steps[index % SLOTS]);
            if let Some(part) = index.checked_sub(SLOTS).map(part) {
                call.await_step(*step)?;
                // SAFETY: as in `put`.
                unsafe { call.stream.copy_raw(part.start, call.state.incoming(*step), part.bytes) }?;
            }
            if index < count {
                let request = Request::get(from.location + (index * PIECE) as u64, part(index).bytes);
                *step = self.0.send(call, call.begin_step(|_| Ok(()))?, Command::To(from.rank, request));
            }
        }
        Ok(())
    }

    /// Queues a step that is done once all puts that streams have handed over by then have landed.
    pub(crate) fn flush(&self, call: &Submission<'_>) -> Result<usize> {
        Ok(self.0.send(call, call.begin_bare_step()?, Command::Flush))
    }
}
