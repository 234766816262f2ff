//! Tells every node which ranks are out of the job.
//!
//! Each node keeps one log of exits in its shared memory. Any rank adds what it sees: a process of its node that has ended, a
//! connection that has closed or gone silent, or another node's news. The node's lowest rank that is left, its *watcher*, sends
//! what is new in the log to the node's neighbours in the [`overlay`]. While no rank has ended, nothing is sent.
//!
//! Only a rank's own word, its node's, or an orderly close by its kernel is evidence that it has ended. The log may have a rank
//! before there is any, and has it again when there is.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::arrival::Arriving;
use super::control::body_of;
use super::exiting::Receipts;
use super::{Frame, LockedLink, NetworkState, overlay};
use crate::base::exit_state::{CERTAIN, Exit, ExitState};
use crate::seam::link::Loss;

/// How long the log has to say what became of a rank that cannot be reached.
const AWAIT_EXPLANATION: Duration = Duration::from_millis(400);

/// Ranks often end together. So news that can wait does, for this long, before it takes a new connection.
pub(super) const HOLD_BACK: Duration = Duration::from_millis(100);

pub(super) const MOST_EXITS: usize = 4096;

#[derive(Default)]
pub(super) struct Detector {
    /// Whether news is passed on, which is from the end of `init` to the end of `finalize`.
    is_on: bool,
    /// The node's epoch when that was last done, and when it must be done again in any case.
    epoch: u64,
    pub(super) due: Option<Instant>,
    /// How much of the log has been read, the last that it says of each rank, and the ranks that failed, in its order.
    read: usize,
    pub(super) exits: FxHashMap<usize, Exit>,
    pub(super) failed: Vec<usize>,
    /// The ranks that have been given up since that was last acted on.
    given_up: Vec<usize>,
    /// How much of the log each neighbour has been sent, with whose first errors, and since when a new one has been without it.
    sent: BTreeMap<usize, (usize, BTreeSet<u32>)>,
    held_since: Option<Instant>,
    /// This rank's own exit, once it has no team left, and the receipts that it then awaits.
    farewell: Option<Exit>,
    receipts: Option<Receipts>,
}

impl NetworkState {
    fn read_log(&mut self) {
        let (detector, log, size) = (&mut self.detector, self.node.exit_log(), self.peers.size);
        let unread = log[detector.read..].iter();
        for exit in unread.map_while(|word| Exit::unpack(word.load(SeqCst), size)) {
            detector.read += 1;
            detector.exits.insert(exit.rank, exit);
            detector.failed.extend(exit.exit_state.is_failure().then_some(exit.rank));
            if exit.exit_state.certainty() < CERTAIN {
                self.peers[exit.rank].lost_at.get_or_insert_with(Instant::now);
            }
            if exit.exit_state == ExitState::CutOff {
                self.peers[exit.rank].is_given_up = true;
                detector.given_up.push(exit.rank);
            }
        }
    }

    /// Adds to the log, unless that is as certain about the rank. Whoever writes a word has read all before it, so none is there twice.
    pub(super) fn log_exit(&mut self, exit: Exit) {
        let is_weaker = |known: &Exit| known.exit_state.certainty() < exit.exit_state.certainty();
        while self.detector.exits.get(&exit.rank).is_none_or(is_weaker) {
            let error =
                self.node.last_error_of(exit.rank).or(self.control.last_errors.get(&exit.rank).copied());
            error.filter(|error| !error.text.is_empty()).inspect(|&error| self.node.note_first_error(error));
            let end = &self.node.exit_log()[self.detector.read];
            if end.compare_exchange(0, exit.pack(), SeqCst, SeqCst).is_ok() {
                self.node.advance_epoch();
            }
            self.read_log();
        }
    }

    /// What this rank's own connection shows, if anything.
    fn exit_seen(&self, peer: usize) -> Option<Exit> {
        let has_died = |rank| {
            self.detector
                .exits
                .get(&rank)
                .is_some_and(|it| matches!(it.exit_state, ExitState::Died | ExitState::Reset))
        };
        let exit_state = match self.peers[peer].loss.as_ref()? {
            _ if let Some(exit) = self.peers[peer].farewell => return Some(exit),
            Loss::Closed => ExitState::Died,
            Loss::Reset => ExitState::Reset,
            Loss::Broken(_) => ExitState::CutOff,
            // It may have left in good order, but then its node's watcher would have said so, had that not died.
            Loss::Refused(_) => {
                let before = self.placement.ranks_beside(peer).take_while(|&rank| rank < peer).last();
                before.is_some_and(has_died).then_some(ExitState::Reset)?
            }
            Loss::Unreachable(_) => return None,
        };
        Some(Exit::new(peer, exit_state))
    }

    pub(super) fn is_left(&self, rank: usize) -> bool {
        !self.detector.exits.contains_key(&rank) && self.peers[rank].loss.is_none()
    }

    /// This rank's node and the number of nodes, and the watcher of any node as far as is known.
    fn cube(&self) -> ((usize, usize), impl Fn(usize) -> Option<usize>) {
        let own = self.placement.node_of[self.rank] as usize;
        ((own, self.placement.node_count()), |node| {
            self.placement.ranks_on(node).find(|&it| self.is_left(it))
        })
    }

    /// The next rank on the way to `to`, which is on another node.
    pub(super) fn next_hop(&self, to: usize) -> usize {
        let ((cube, watcher), target) = (self.cube(), self.placement.node_of[to] as usize);
        let contact = |node| if node == target { Some(to) } else { watcher(node) };
        (cube.0 ^ target).checked_ilog2().and_then(|bit| overlay::neighbour(cube, bit, contact)).unwrap_or(to)
    }

    /// Whom this rank keeps up to date, if no lower rank of its node is left to do that.
    fn neighbours(&self) -> Vec<usize> {
        if self.placement.ranks_beside(self.rank).any(|rank| rank < self.rank && self.is_left(rank)) {
            return Vec::new();
        }
        let (cube, watcher) = self.cube();
        let mut neighbours = overlay::neighbours(cube, watcher);
        // A node that has gone silent would take a timeout for each of its ranks in turn, so all are called at once.
        let is_cut = |&rank: &usize| matches!(self.peers[rank].loss, Some(Loss::Broken(_)));
        for rank in
            self.detector.sent.keys().copied().chain(self.detector.failed.iter().copied()).filter(is_cut)
        {
            neighbours.extend(self.placement.ranks_beside(rank).filter(|&other| self.is_left(other)));
        }
        neighbours
    }

    /// What a peer must hear first, when it comes into contact.
    pub(super) fn greet(&mut self, peer: usize) {
        if self.peers[peer].is_given_up {
            let exit = Exit::new(peer, ExitState::CutOff).pack();
            self.answer_with(peer, Frame::Exits {}, exit.to_ne_bytes().into());
        } else if let Some(exit) = self.detector.farewell {
            self.answer(peer, Frame::Farewell { exit: exit.pack() });
        }
    }
}

/// A link ends only when it has nothing left to deliver, or never will.
impl Drop for NetworkState {
    fn drop(&mut self) {
        self.detector.farewell.inspect(|_| self.node.finish(self.rank));
    }
}

impl LockedLink {
    /// Marks the peers that `init` has brought into contact. Each of them says farewell, so one whose connection closes
    /// without that has died.
    pub(crate) fn start_detector(&mut self) {
        (self.state.is_initialized, self.state.detector.is_on) = (true, true);
        self.state
            .peers
            .in_contact()
            .into_iter()
            .for_each(|peer| self.state.peers[peer].is_acquainted = true);
        self.spread_news();
    }

    /// All ranks are about to end together.
    pub(crate) fn stop_detector(&mut self) {
        self.state.detector.is_on = false;
    }

    /// Tells the peers in contact that this rank has no team left.
    pub(crate) fn say_farewell(&mut self, exit: Exit) {
        if self.state.detector.farewell.replace(exit).is_none() {
            self.state.peers.in_contact().into_iter().for_each(|peer| self.state.greet(peer));
            self.empty_outbox();
            self.state.lifelines.iter_mut().for_each(|lifelines| lifelines.tell(exit.pack(), |_| true));
            self.state.detector.receipts = self.state.detector.is_on.then(|| Receipts::ask(self));
            self.spread_news();
        }
    }

    /// Gives up ranks that may be alive.
    pub(crate) fn give_up_ranks(&mut self, ranks: impl Iterator<Item = usize>) {
        ranks.for_each(|rank| self.state.log_exit(Exit::new(rank, ExitState::CutOff)));
        self.spread_news();
    }

    #[inline]
    pub(crate) fn spread_any_news(&mut self) {
        let Detector { epoch, due, .. } = self.state.detector;
        if epoch != self.state.node.epoch() || due.is_some_and(|due| due <= Instant::now()) {
            self.spread_news();
        }
    }

    #[cold]
    pub(super) fn spread_news(&mut self) {
        (self.state.detector.epoch, self.state.detector.due) = (self.state.node.epoch(), None);
        if !self.state.detector.is_on || self.link.is_none() {
            return;
        }
        if let Some(mut receipts) = self.state.detector.receipts.take() {
            match receipts.are_in(self) {
                true => self.state.node.finish(self.state.rank),
                false => {
                    (self.state.detector.receipts, self.state.detector.due) =
                        (Some(receipts), Some(Instant::now()))
                }
            }
        }
        self.state.read_log();
        self.state.node.exits().into_iter().for_each(|exit| self.state.log_exit(exit));
        for peer in self.state.peers.select(|peer| peer.loss.is_some()) {
            self.state.exit_seen(peer).inspect(|&exit| self.state.log_exit(exit));
        }
        for rank in std::mem::take(&mut self.state.detector.given_up) {
            self.shut_out(rank);
        }
        self.send_log();
        self.spread_alarms();
    }

    fn shut_out(&mut self, rank: usize) {
        if rank == self.state.rank {
            let cause = format!("the others have given up rank {rank}, since they could not reach it");
            return self.end_link(&Loss::Broken(cause));
        }
        let exit = Exit::new(rank, ExitState::CutOff).pack();
        self.state.lifelines.iter_mut().for_each(|lifelines| lifelines.tell(exit, |peer| peer == rank));
        let peer = &mut self.state.peers[rank];
        let is_writing = matches!(peer.arriving, Some(Arriving::Writing(_)));
        if is_writing && self.link.as_mut().is_some_and(|link| link.divert(rank)) {
            peer.arriving = Some(Arriving::Nothing);
        }
        if peer.is_in_contact {
            self.state.greet(rank);
            self.empty_outbox();
        }
    }

    fn send_log(&mut self) {
        let (node, len) = (self.state.node.clone(), self.state.detector.read);
        for peer in if len > 0 { self.state.neighbours() } else { Vec::new() } {
            let detector = &mut self.state.detector;
            if !self.state.peers[peer].is_in_contact {
                let until = *detector.held_since.get_or_insert_with(Instant::now) + HOLD_BACK;
                if detector.farewell.is_some() {
                    continue;
                } else if detector.failed.is_empty() && Instant::now() < until {
                    detector.due.get_or_insert(until);
                    continue;
                }
            }
            let (sent, origins) = detector.sent.entry(peer).or_default();
            let (from, mut errors) = (std::mem::replace(sent, len), node.first_errors());
            errors.retain(|error| origins.insert(error.origin));
            errors
                .into_iter()
                .for_each(|it| self.tell_with(peer, Frame::LastError { is_first: 1 }, body_of(Some(it))));
            for words in node.exit_log()[from..len].chunks(MOST_EXITS) {
                let body = words.iter().flat_map(|word| word.load(SeqCst).to_ne_bytes());
                self.tell_with(peer, Frame::Exits {}, body.collect());
            }
        }
        if self.state.detector.due.is_none() {
            self.state.detector.held_since = None;
        }
    }

    /// What the log says about a rank.
    pub(crate) fn exit_of(&self, rank: usize) -> Option<Exit> {
        self.state.detector.exits.get(&rank).copied()
    }

    /// Whether nothing says that a rank of another node is out of the job.
    pub(crate) fn is_left(&self, rank: usize) -> bool {
        self.state.is_left(rank)
    }

    /// What the log says about a peer that is lost, or else its own farewell.
    fn last_word_on(&self, peer: usize) -> Option<ExitState> {
        let farewell = self.state.peers[peer].farewell.filter(|_| self.loss_of(peer).is_some());
        self.exit_of(peer)
            .into_iter()
            .chain(farewell)
            .map(|it| it.exit_state)
            .min_by_key(|it| CERTAIN - it.certainty())
    }

    fn may_be_explained(&self, peer: usize) -> bool {
        self.state.peers[peer].lost_at.is_some_and(|then| then.elapsed() < AWAIT_EXPLANATION)
    }

    /// How `peer` came to be lost to this rank, once all that it sent has arrived.
    pub(crate) fn exit_state_of(&self, peer: usize) -> Option<ExitState> {
        let (known, said) = (&self.state.peers[peer], self.last_word_on(peer));
        let cut_off = said.filter(|&it| it == ExitState::Died).or(Some(ExitState::CutOff));
        match known.loss.as_ref() {
            _ if known.is_given_up => cut_off,
            None => None,
            Some(Loss::Broken(_)) => cut_off,
            Some(Loss::Closed) => said.or(Some(ExitState::Died)),
            Some(Loss::Reset) => said.or(Some(ExitState::Reset)),
            Some(_) if said.is_none() && self.state.peers.size > 2 && self.may_be_explained(peer) => None,
            Some(_) => said.or(Some(ExitState::Unreached)),
        }
    }

    /// If `peer` is gone: whether there is evidence that it has ended. That is given some time to come.
    pub(crate) fn has_ended(&self, peer: usize) -> Option<bool> {
        let is_certain = self.last_word_on(peer).is_some_and(|it| it.certainty() == CERTAIN)
            || self.loss_of(peer) == Some(&Loss::Closed);
        (is_certain || !self.is_left(peer) && !self.may_be_explained(peer)).then_some(is_certain)
    }

    /// Why this rank has no link any more, if so.
    pub(crate) fn own_loss(&self) -> Option<&Loss> {
        self.state.peers.unknown.loss.as_ref()
    }
}
