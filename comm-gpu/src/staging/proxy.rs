//! The proxy thread, which sends this rank's staged puts and gets, and serves those of the others.

use std::cell::Cell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;

use bytemuck::Zeroable;
use comm_core::{Error, Result, Team};

use super::Step;
use super::handler::Handler;
use super::request::{ANSWER, DATA, REQUEST, Request};
use crate::local::Span;
use crate::pause::Pause;
use crate::team::Health;
use crate::team::service::Stop;
use crate::team::stream_state::StreamState;
use crate::team::watcher::STANDSTILL;
use crate::tracker::lock;

#[derive(Clone, Copy, Debug)]
pub(super) enum Command {
    To(usize, Request),
    Flush,
}

/// One stream's commands.
struct Queue {
    state: Arc<StreamState>,
    waiting: VecDeque<(usize, Command)>,
    /// Steps that have been sent, each with the number of answers that it still needs.
    sent: VecDeque<(usize, Rc<Cell<usize>>)>,
}

/// An answer that a rank owes. It gives them in the order of the requests.
struct Owed {
    /// Pinned memory of the stream's state that is kept with it.
    into: Span,
    _state: Arc<StreamState>,
    needed: Rc<Cell<usize>>,
    /// How many puts it confirms.
    puts: u64,
}

#[derive(Default)]
struct Account {
    puts: u64,
    confirmed: u64,
    owed: VecDeque<Owed>,
}

pub(super) struct Proxy<'a> {
    team: &'a Team,
    health: &'a Health,
    handler: Handler,
    commands: Receiver<Step<Command>>,
    queues: Vec<Queue>,
    accounts: BTreeMap<usize, Account>,
    /// Other ranks' gets. They are answered between sends, since sending must not nest.
    asked: VecDeque<(usize, Request)>,
}

impl<'a> Proxy<'a> {
    pub(super) fn new(
        team: &'a Team,
        health: &'a Health,
        handler: Handler,
        commands: Receiver<Step<Command>>,
    ) -> Self {
        Self {
            team,
            health,
            handler,
            commands,
            queues: Vec::new(),
            accounts: BTreeMap::new(),
            asked: VecDeque::new(),
        }
    }

    pub(super) fn run(mut self, stop: &Stop) {
        let Err(error) = self.work(stop) else { return };
        // That the others have left is no failure until this rank has something for them.
        while matches!(error, Error::PeerLost { .. }) && self.queues.is_empty() {
            if stop.load(Relaxed) {
                return;
            }
            std::thread::park();
            self.take_commands();
        }
        self.health.fail(error);
    }

    fn work(&mut self, stop: &Stop) -> Result<()> {
        let (mut pause, _sending) = (Pause::new(), lock(&self.health.sending));
        while !stop.load(Relaxed) {
            self.health.check()?;
            if self.take_commands() | self.serve()? | self.answer()? | self.dispatch()? | self.hand_back() {
                pause = Pause::new();
            } else if pause.waited() >= STANDSTILL
                && self.accounts.values().any(|account| !account.owed.is_empty())
            {
                self.health.require_everyone("a get or quiet")?;
            }
            pause.rest();
        }
        Ok(())
    }

    fn take_commands(&mut self) -> bool {
        let mut has_moved = false;
        for Step { state, number, work } in self.commands.try_iter() {
            let at =
                self.queues.iter().position(|queue| Arc::ptr_eq(&queue.state, &state)).unwrap_or_else(|| {
                    self.queues.push(Queue { state, waiting: VecDeque::new(), sent: VecDeque::new() });
                    self.queues.len() - 1
                });
            self.queues[at].waiting.push_back((number, work));
            has_moved = true;
        }
        has_moved
    }

    /// Handles one message, if there is one.
    fn serve(&mut self) -> Result<bool> {
        let Some(message) = self.team.try_probe::<u8>(None, None)? else { return Ok(false) };
        let from = message.source;
        if message.tag == ANSWER {
            let account = self.accounts.entry(from).or_default();
            let owed = account
                .owed
                .pop_front()
                .ok_or_else(|| Error::unusable(format!("rank {from} answered unasked")))?;
            // SAFETY: the piece is initialized, and this thread's until its step is handed back.
            let into = unsafe { std::slice::from_raw_parts_mut(owed.into.start as *mut u8, owed.into.bytes) };
            self.team.recv(into, from, ANSWER)?;
            account.confirmed = owed.puts;
            owed.needed.update(|needed| needed - 1);
            return Ok(true);
        }
        let mut request = [Request::zeroed()];
        self.team.recv(&mut request, from, REQUEST)?;
        match request {
            [request] if request.is_get() => self.asked.push_back((from, request)),
            [request] => self.handler.put(self.team, from, &request)?,
        }
        Ok(true)
    }

    fn answer(&mut self) -> Result<bool> {
        let Some((from, request)) = self.asked.pop_front() else { return Ok(false) };
        let data = self.handler.get(from, &request)?;
        self.send(from, None, Some((data, ANSWER))).map(|()| true)
    }

    /// Sends a request or pinned data or both, and serves meanwhile, since the other may be sending too.
    fn send(&mut self, to: usize, request: Option<Request>, data: Option<(Span, u32)>) -> Result<()> {
        let data = data.map(|(span, tag)| {
            // SAFETY: the piece is initialized, and this thread's until the send is over.
            (unsafe { std::slice::from_raw_parts(span.start as *const u8, span.bytes) }, tag)
        });
        let head = request.as_ref().map(|request| (bytemuck::bytes_of(request), REQUEST));
        let team = self.team;
        team.scope(|scope| {
            let sends = [head, data].map(|part| part.map(|(bytes, tag)| scope.send(bytes, to, tag)));
            let mut pause = Pause::new();
            for send in sends.into_iter().flatten() {
                let send = send?;
                while !send.test()? {
                    self.health.check()?;
                    if self.serve()? {
                        pause = Pause::new();
                    }
                    pause.rest();
                }
            }
            Ok(())
        })
    }

    /// Sends what the streams have handed over. A flush comes after all that any had handed over before it.
    fn dispatch(&mut self) -> Result<bool> {
        let seen: Vec<usize> = self.queues.iter().map(|queue| queue.state.ready()).collect();
        let mut has_moved = self.take_commands();
        for at in 0..self.queues.len() {
            let ready = self.queues[at].state.ready();
            while let Some(&(step, Command::To(rank, request))) =
                self.queues[at].waiting.front().filter(|next| next.0 <= ready)
            {
                self.start(at, step, &[rank], request)?;
                has_moved = true;
            }
        }
        for (at, ready) in seen.into_iter().enumerate() {
            if let Some(&(step, Command::Flush)) =
                self.queues[at].waiting.front().filter(|next| next.0 <= ready)
            {
                let unconfirmed =
                    self.accounts.iter().filter(|(_, account)| account.confirmed < account.puts);
                self.start(
                    at,
                    step,
                    &unconfirmed.map(|(&rank, _)| rank).collect::<Vec<_>>(),
                    Request::get(0, 0),
                )?;
                has_moved = true;
            }
        }
        Ok(has_moved)
    }

    /// Sends the first command of a queue.
    fn start(&mut self, at: usize, step: usize, ranks: &[usize], request: Request) -> Result<()> {
        let (state, needed) = (self.queues[at].state.clone(), Rc::new(Cell::new(0)));
        for &rank in ranks {
            let account = self.accounts.entry(rank).or_default();
            let data = if request.is_get() {
                needed.update(|needed| needed + 1);
                let into = Span { start: state.incoming(step), bytes: request.bytes };
                account.owed.push_back(Owed {
                    into,
                    _state: state.clone(),
                    needed: needed.clone(),
                    puts: account.puts,
                });
                None
            } else {
                account.puts += 1;
                (request.bytes > 0)
                    .then(|| (Span { start: state.outgoing(step), bytes: request.bytes }, DATA))
            };
            self.send(rank, Some(request), data)?;
        }
        self.queues[at].waiting.pop_front();
        self.queues[at].sent.push_back((step, needed));
        self.queues[at].hand_back();
        Ok(())
    }

    fn hand_back(&mut self) -> bool {
        let has_moved = self.queues.iter_mut().fold(false, |has_moved, queue| has_moved | queue.hand_back());
        self.queues.retain(|queue| !queue.waiting.is_empty() || !queue.sent.is_empty());
        has_moved
    }
}

impl Queue {
    fn hand_back(&mut self) -> bool {
        let before = self.sent.len();
        while let Some((step, _)) =
            self.sent.pop_front_if(|(step, needed)| needed.get() == 0 && self.state.done() >= *step - 1)
        {
            self.state.finish_step(step);
        }
        self.sent.len() < before
    }
}
