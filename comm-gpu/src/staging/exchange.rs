//! The thread that does the host's part of collectives and messages, in the order of the calls.
//!
//! It compares the calls of ranks whose kernels cannot. Unless NCCL does, it also carries their data.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use comm_core::internal::agreement::{self, Signature};
use comm_core::internal::{OuterCall, Watch};
use comm_core::{Error, Op, Request, Result, Scope, Team};

use super::{Requester, Step, Worker};
use crate::collective::{Transfer, record};
use crate::kernels::{PutSignal, Record};
use crate::local::Span;
use crate::pause::Pause;
use crate::team::service::Stop;
use crate::team::stream_state::{PIECE, SLOTS};
use crate::team::waits::Wait;
use crate::team::{Health, Submission};

/// The tags of the record of a receive and of a send, by `is_send`, of data, and of the word that two records differ.
const RECORD: [u32; 2] = [0, 1];
const DATA: u32 = 2;
const DIFFERENT: u32 = 3;

/// How long a rank waits for that word. The peer may have found another mismatch first.
const PATIENCE: Duration = Duration::from_secs(2);

/// Half of the buffers are for sends. So a rank can always receive, and no send waits for another.
const BUFFERS: usize = SLOTS / 2;

#[expect(clippy::large_enum_variant, reason = "few are queued at once")]
pub(crate) enum Work {
    /// A collective of the host that only compares the ranks' calls.
    Compare(Signature),
    /// Messages that go on together, and the record of their call.
    Transfer(Vec<Transfer>, Record),
}

/// It blocks in the host's collectives, so the proxy, which must always answer, is another thread.
pub(crate) struct Exchange(Worker<(Work, Wait)>);

impl Exchange {
    /// A mismatch fails the first team, so the ranks then meet in the second. Without a `requester`, it moves no data.
    pub(crate) fn new(
        (team, spare): (Team, Team),
        health: &Arc<Health>,
        requester: Option<Requester>,
    ) -> Result<Self> {
        health.also_fail(Watch::new(&spare));
        Worker::start("unicomm exchange", team, health, move |team, health, queue, stop| {
            if let Err(error) = run([team, &spare], health, requester.as_ref(), &queue, stop) {
                health.fail(error);
            }
        })
        .map(Self)
    }

    /// Stops the thread, which has nothing to do, and gives its team.
    pub(crate) fn finish(&mut self) -> Option<Team> {
        self.0.thread.finish()
    }

    /// Gives the step, for which the stream must wait.
    pub(crate) fn start(&self, call: &Submission<'_>, work: Work) -> Result<usize> {
        Ok(self.0.send(call, call.begin_bare_step()?, (work, call.wait)))
    }
}

fn run(
    [team, spare]: [&Team; 2],
    health: &Health,
    requester: Option<&Requester>,
    queue: &Receiver<Step<(Work, Wait)>>,
    stop: &Stop,
) -> Result<()> {
    while !stop.load(Relaxed) {
        let Ok(Step { state, number, work: (work, wait) }) = queue.try_recv() else {
            std::thread::park();
            continue;
        };
        let (moves_data, mut pause) =
            (requester.is_some() && matches!(work, Work::Transfer(..)), Pause::new());
        while state.done() < number - 1 || moves_data && state.ready() < number {
            health.check()?;
            pause.rest();
        }
        health.check()?;
        let _call = OuterCall::new(wait.site);
        match work {
            Work::Compare(signature) => {
                health.host_collectives.fetch_add(1, Relaxed);
                let compared = agreement::all_reduce::<u8>(team, signature, &mut [], Op::Or);
                if let Err(mismatch @ Error::Mismatch { .. }) = &compared {
                    // No rank may fail the others before they too know what differs.
                    health.foresee(mismatch);
                    _ = spare.barrier();
                }
                compared?;
                health.host_collectives.fetch_add(1, Relaxed);
            }
            Work::Transfer(transfers, of_call) => {
                let sides =
                    Vec::from_iter(transfers.iter().map(|transfer| (*transfer, transfer.record(of_call))));
                team.scope(|scope| {
                    let (outbox, landed_at) = (VecDeque::new(), [0; BUFFERS]);
                    let messages = Messages { team, scope, health, requester, outbox, sent: 0, landed_at };
                    // The scope would wait for what is under way, unless the team has failed.
                    messages.run(&sides, wait).map_err(|error| health.fail(error))
                })?;
            }
        }
        state.finish_step(number);
    }
    Ok(())
}

/// The messages to or from one peer.
#[derive(Default)]
struct Queue<'a> {
    sides: VecDeque<&'a (Transfer, Record)>,
    /// How much of the first has been moved, once its other side is known to agree.
    at: Option<usize>,
}

/// A piece on its way out: the GPU copies it to a buffer, from which it is then sent.
struct Outgoing<'scope> {
    peer: usize,
    buffer: Span,
    copied_at: u64,
    send: Option<Request<'scope, ()>>,
}

struct Messages<'scope, 'env> {
    team: &'scope Team,
    scope: &'scope Scope<'scope, 'env>,
    health: &'scope Health,
    requester: Option<&'scope Requester>,
    outbox: VecDeque<Outgoing<'scope>>,
    sent: usize,
    /// The ring's count at which each buffer for receives is free again.
    landed_at: [u64; BUFFERS],
}

impl<'scope> Messages<'scope, '_> {
    /// Both sides of a message first send their records, so data goes only to a rank that is taking it.
    fn run(mut self, sides: &'scope [(Transfer, Record)], wait: Wait) -> Result<()> {
        let mut queues = BTreeMap::<_, Queue<'_>>::new();
        for side @ (transfer, record) in sides {
            self.scope.send(
                std::slice::from_ref(record),
                transfer.peer,
                RECORD[usize::from(transfer.is_send)],
            )?;
            queues.entry((transfer.peer, transfer.is_send)).or_default().sides.push_back(side);
        }
        let (call, began, mut pause) = (wait.number(), Pause::new(), Pause::new());
        while !queues.is_empty() || !self.outbox.is_empty() {
            self.health.check()?;
            let mut has_moved = self.send()?;
            for queue in queues.values_mut() {
                has_moved |= self.advance(queue)?;
            }
            queues.retain(|_, queue| !queue.sides.is_empty());
            if has_moved {
                pause = Pause::new();
            } else {
                self.health.note_long_wait(call, began.waited(), queues.keys().map(|&(peer, _)| peer));
                pause.rest();
            }
        }
        let last = self.landed_at.into_iter().fold(0, u64::max);
        self.requester.map_or(Ok(()), |requester| requester.await_count(last))
    }

    /// Takes one step with the first message of a queue, if it can.
    fn advance(&mut self, queue: &mut Queue<'_>) -> Result<bool> {
        let (Transfer { peer, span, is_send, .. }, mine) = *queue.sides[0];
        let tag = if queue.at.is_none() { RECORD[usize::from(!is_send)] } else { DATA };
        let is_ready = match queue.at {
            Some(_) if is_send => self.outbox.len() < BUFFERS,
            _ => self.team.try_probe::<u8>(peer, tag)?.is_some(),
        };
        if !is_ready {
            return Ok(false);
        }
        let at = match (queue.at, self.requester) {
            (Some(at), Some(requester)) => {
                let piece = span.part(at, PIECE);
                if is_send {
                    self.fetch(requester, peer, piece)
                } else {
                    self.receive(requester, peer, piece)
                }?;
                at + piece.bytes
            }
            _ => {
                let mut theirs = [Record::default()];
                self.team.recv(&mut theirs, peer, tag)?;
                match theirs {
                    [theirs] if record::agree(&mine, &theirs) => 0,
                    [theirs] if is_send => return self.disagree(peer, record::of_message(&mine, &theirs)),
                    [theirs] => return self.disagree(peer, record::of_message(&theirs, &mine)),
                }
            }
        };
        queue.at = Some(at).filter(|&at| at < span.bytes && self.requester.is_some());
        if queue.at.is_none() {
            queue.sides.pop_front();
        }
        Ok(true)
    }

    /// Fails, but only once the peer has seen the mismatch for itself.
    fn disagree(&self, peer: usize, mismatch: Error) -> Result<bool> {
        self.health.foresee(&mismatch);
        self.scope.send::<u8>(&[], peer, DIFFERENT)?;
        let mut pause = Pause::new();
        while pause.waited() < PATIENCE && self.team.try_probe::<u8>(peer, DIFFERENT)?.is_none() {
            pause.rest();
        }
        Err(mismatch)
    }

    fn fetch(&mut self, requester: &Requester, peer: usize, piece: Span) -> Result<()> {
        let buffer = Span { start: requester.buffer(self.sent % BUFFERS, piece), ..piece };
        let copy = PutSignal {
            to: buffer.start,
            from: piece.start,
            bytes: piece.bytes as u64,
            ..PutSignal::default()
        };
        // SAFETY: the buffer's last piece has left the outbox. The stream waits for this step, which keeps the data.
        let copied_at = unsafe { requester.post(copy) }?;
        self.outbox.push_back(Outgoing { peer, buffer, copied_at, send: None });
        self.sent += 1;
        Ok(())
    }

    /// Sends the pieces that the GPU has copied, which it does in order. Says whether any has moved on.
    fn send(&mut self) -> Result<bool> {
        let (Some(requester), mut has_moved) = (self.requester, false) else { return Ok(false) };
        for piece in self.outbox.iter_mut().filter(|piece| piece.send.is_none()) {
            if !requester.is_served(piece.copied_at) {
                break;
            }
            // After a failure the piece may be garbage, which the peer must not take for data.
            self.health.check()?;
            // SAFETY: the buffer is initialized, and is not changed until the piece leaves the outbox.
            let bytes =
                unsafe { std::slice::from_raw_parts(piece.buffer.start as *const u8, piece.buffer.bytes) };
            (piece.send, has_moved) = (Some(self.scope.send(bytes, piece.peer, DATA)?), true);
        }
        while let Some(Outgoing { send: Some(send), .. }) = self.outbox.front()
            && send.test()?
        {
            (_, has_moved) = (self.outbox.pop_front(), true);
        }
        Ok(has_moved)
    }

    fn receive(&mut self, requester: &Requester, peer: usize, piece: Span) -> Result<()> {
        let index = (0..BUFFERS).min_by_key(|&index| self.landed_at[index]).unwrap_or(0);
        requester.await_count(self.landed_at[index])?;
        let from = requester.buffer(BUFFERS + index, piece);
        // SAFETY: that is initialized pinned memory, which no request is using.
        let buffer = unsafe { std::slice::from_raw_parts_mut(from as *mut u8, piece.bytes) };
        self.team.recv(buffer, peer, DATA)?;
        let copy = PutSignal { to: piece.start, from, bytes: piece.bytes as u64, ..PutSignal::default() };
        // SAFETY: the stream waits for this step, which keeps the piece's memory.
        unsafe { requester.post(copy) }.map(|count| self.landed_at[index] = count)
    }
}
