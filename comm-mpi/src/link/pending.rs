//! The messages that the library is still moving for a link, and the buffers that they use.

use std::collections::{BTreeMap, VecDeque};

use comm_core::{Error, Result};

use crate::raw::{Api, Batch, Handle};

/// A poll that is no sweep tests only this many, the newest, so that its cost does not grow with the peers.
const RECENT: usize = 16;

/// How many unfinished sends to one peer are tested, so that the cost of a poll does not grow with a backlog.
const TESTED_SENDS: usize = 16;

/// The most buffers of openings that are kept for later.
const SPARE_BUFFERS: usize = 16;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Purpose {
    /// A frame on its way out.
    Send { token: u64 },
    /// A knock, a farewell, or a frame that nobody waits for any more.
    Control,
    /// A knock that asks whether the peer can still be reached.
    Ping,
    /// The receive of a peer's next opening.
    Listen,
    /// The receive of a rest into its place.
    Land,
    /// The receive of a rest that nobody wants.
    Discard,
}

/// A send or receive of the link, which takes one or two requests.
pub(super) struct Message {
    peer: usize,
    purpose: Purpose,
    has_failed: bool,
    /// Each is null, or pending and this message's alone. Only the second may have lent memory.
    pub(super) requests: [Handle; 2],
    pub(super) buffer: Vec<u8>,
}

pub(super) struct Pending {
    api: &'static Api,
    /// The oldest first.
    all: Vec<Message>,
    /// By peer, in the order of their tokens: sends that have started, and wait to follow that peer's in `all`.
    backlogs: BTreeMap<usize, VecDeque<Message>>,
    spare: Vec<Vec<u8>>,
    batch: Batch,
    /// The peers with which a request has failed, as some libraries have it when one is dead. The channel takes them.
    pub(super) failures: Vec<(usize, Error)>,
}

impl Pending {
    pub(super) fn new(api: &'static Api) -> Self {
        Self {
            api,
            all: Vec::new(),
            backlogs: BTreeMap::new(),
            spare: Vec::new(),
            batch: Batch::default(),
            failures: Vec::new(),
        }
    }

    /// A message with null requests, and an empty buffer that has `room` bytes of capacity.
    pub(super) fn add(&mut self, peer: usize, purpose: Purpose, room: usize) -> &mut Message {
        let is_send = matches!(purpose, Purpose::Send { .. });
        let mut buffer = is_send.then(|| self.spare.pop()).flatten().unwrap_or_default();
        buffer.reserve(room);
        let index = self.all.len();
        self.all.push(Message {
            peer,
            purpose,
            has_failed: false,
            requests: [self.api.constants.no_request; 2],
            buffer,
        });
        &mut self.all[index]
    }

    /// Says whether any request has completed, among all or only the recent ones.
    pub(super) fn test(&mut self, tests_all: bool) -> Result<bool> {
        self.test_from(if tests_all { 0 } else { self.all.len().saturating_sub(RECENT) })
    }

    fn test_from(&mut self, first: usize) -> Result<bool> {
        let pending = self.all.iter_mut().enumerate().skip(first);
        let requests =
            pending.flat_map(|(index, it)| it.requests.iter_mut().map(move |request| (index, request)));
        let mut failures = Vec::new();
        // SAFETY: the requests are the messages', and the channel may call MPI.
        let outcome =
            unsafe { self.batch.test(self.api, requests, |index, error| failures.push((index, error))) };
        failures.into_iter().for_each(|(index, error)| self.fail(index, error));
        outcome
    }

    pub(super) fn newest_request(&mut self, index: usize) -> &mut Handle {
        &mut self.all.last_mut().expect("one was just added").requests[index]
    }

    /// Takes the outcome of starting a request of the newest message, and says whether it has started.
    pub(super) fn note_start(&mut self, request: usize, outcome: Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        let newest = self.all.len() - 1;
        self.all[newest].requests[request] = self.api.constants.no_request;
        self.fail(newest, error);
        false
    }

    #[cold]
    fn fail(&mut self, index: usize, error: Error) {
        self.all[index].has_failed = true;
        self.failures.push((self.all[index].peer, error));
    }

    /// Says whether the newest message is a send that has left already.
    pub(super) fn take_newest_if_sent(&mut self) -> Result<bool> {
        let mut newest = self.all.len() - 1;
        self.test_from(newest)?;
        if let Some((_, purpose)) = self.take_finished(&mut newest) {
            return Ok(matches!(purpose, Purpose::Send { .. }));
        }
        let peer = self.all[newest].peer;
        let is_send =
            |message: &&Message| message.peer == peer && matches!(message.purpose, Purpose::Send { .. });
        if self.backlogs.contains_key(&peer) || self.all.iter().filter(is_send).nth(TESTED_SENDS).is_some() {
            self.backlogs.entry(peer).or_default().extend(self.all.pop());
        }
        Ok(false)
    }

    /// Removes the first message from `position` on that is over, and moves `position` there. One that has failed
    /// comes as a control message, since nothing follows from it.
    pub(super) fn take_finished(&mut self, position: &mut usize) -> Option<(usize, Purpose)> {
        let over = [self.api.constants.no_request; 2];
        *position += self.all[*position..].iter().position(|message| message.requests == over)?;
        let Message { peer, purpose, has_failed, mut buffer, .. } = self.all.remove(*position);
        if matches!(purpose, Purpose::Send { .. }) {
            buffer.clear();
            self.spare.extend((self.spare.len() < SPARE_BUFFERS).then_some(buffer));
            self.all.extend(self.backlogs.get_mut(&peer).and_then(VecDeque::pop_front));
            self.backlogs.extract_if(peer..=peer, |_, backlog| backlog.is_empty()).for_each(drop);
        }
        Some((peer, if has_failed { Purpose::Control } else { purpose }))
    }

    pub(super) fn peers(&self) -> impl Iterator<Item = usize> {
        self.all.iter().map(|message| message.peer)
    }

    pub(super) fn any(&self, is_wanted: impl Fn(Purpose) -> bool) -> bool {
        self.all.iter().any(|message| is_wanted(message.purpose))
    }

    pub(super) fn has(&self, peer: usize, purpose: Purpose) -> bool {
        self.all.iter().any(|message| (message.peer, message.purpose) == (peer, purpose))
    }

    /// Whether the sink is still to hear of a frame to or from `peer`.
    pub(super) fn owe_a_report(&self, peer: usize) -> bool {
        self.all.iter().any(|message| {
            message.peer == peer && matches!(message.purpose, Purpose::Send { .. } | Purpose::Land)
        })
    }

    /// Lets the frames to `peer` that were copied whole go on unreported.
    pub(super) fn disown(&mut self, peer: usize) {
        let no_request = self.api.constants.no_request;
        self.all.extend(self.backlogs.remove(&peer).unwrap_or_default());
        for message in self.all.iter_mut().filter(|it| it.peer == peer && it.requests[1] == no_request) {
            if let Purpose::Send { .. } = message.purpose {
                message.purpose = Purpose::Control;
            }
        }
    }

    /// The peer and purpose of each message for which the library has memory of the core's.
    pub(super) fn borrowers(&self) -> impl Iterator<Item = (usize, Purpose)> {
        let messages = self.all.iter().chain(self.backlogs.values().flatten());
        messages.filter(|message| self.is_borrower(message)).map(|message| (message.peer, message.purpose))
    }

    /// Whether that message is among the [`borrowers`](Self::borrowers).
    pub(super) fn borrows(&self, peer: usize, purpose: Purpose) -> bool {
        let backlog = self.backlogs.get(&peer);
        let waiting =
            backlog.and_then(|backlog| backlog.get(backlog.partition_point(|it| it.purpose < purpose)));
        self.all
            .iter()
            .chain(waiting)
            .any(|it| (it.peer, it.purpose) == (peer, purpose) && self.is_borrower(it))
    }

    fn is_borrower(&self, message: &Message) -> bool {
        matches!(message.purpose, Purpose::Send { .. } | Purpose::Land)
            && message.requests[1] != self.api.constants.no_request
    }
}
