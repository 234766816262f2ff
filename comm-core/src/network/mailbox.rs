//! What arrives for each team, and who is known to be out of it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::hearsay::Counters;
use super::{Books, Frame, Token, Wire};
use crate::message::{Label, TransferId};
use crate::node::Fate;
use crate::team::{Departure, Refusal, WORLD};

/// The same on all of a team's ranks. The world is 0.
pub(crate) type TeamId = u64;

/// In a `Depart` frame, in place of a rank: the sender itself.
const SENDER: u64 = u64::MAX;

/// How old a peer's word about being stuck may be.
const SURVEY_EVERY: Duration = Duration::from_millis(100);

/// News for a team's endpoint. Ranks count within the team.
pub(crate) enum Letter {
    Whole(Label, Vec<u8>),
    Offer(Label, TransferId),
    /// The receiver wants the data for its errand, or with `None` does not.
    Answer {
        from: usize,
        transfer: TransferId,
        errand: Option<Token>,
    },
    Credit {
        from: usize,
        matched: u64,
    },
    Done {
        transfer: TransferId,
        errand: Token,
        cut: bool,
    },
}

pub(super) struct Mailbox {
    /// The rank in the job of each member.
    pub(super) members: Arc<[usize]>,
    pub(super) letters: VecDeque<Letter>,
    /// Tells the endpoint to take the lock, which is what orders the letters.
    has_letters: Arc<AtomicBool>,
    /// This rank's own `Depart`, once it is out.
    pub(super) own_departure: Option<Frame>,
    /// By rank in the job: who has said that it is out, and who has been asked to.
    departures: BTreeMap<usize, Departure>,
    watched: BTreeSet<usize>,
    pub(super) refusals: BTreeMap<usize, Refusal>,
    pub(super) counters: Counters,
}

impl Wire {
    /// Lets a team get frames. A frame for a team with no mailbox is taken to be for one that has ended.
    pub(crate) fn open_mailbox(&mut self, team: TeamId, members: Arc<[usize]>, has_letters: Arc<AtomicBool>) {
        let (letters, departures, watched, refusals, counters) = Default::default();
        let mailbox = Mailbox {
            members,
            letters,
            has_letters,
            own_departure: None,
            departures,
            watched,
            refusals,
            counters,
        };
        self.books.mailboxes.insert(team, mailbox);
    }

    /// Whether the team may still lend memory to the link.
    #[inline]
    pub(crate) fn is_open(&self, team: TeamId) -> bool {
        self.books.mailboxes.get(&team).is_some_and(|mailbox| mailbox.own_departure.is_none())
    }

    /// Swaps the team's letters for `empty`.
    #[inline]
    pub(crate) fn take_letters(&mut self, team: TeamId, empty: &mut VecDeque<Letter>) {
        if let Some(mailbox) = self.books.mailboxes.get_mut(&team) {
            mailbox.has_letters.store(false, Relaxed);
            std::mem::swap(&mut mailbox.letters, empty);
        }
    }

    /// Takes this rank out of a team: withdraws its errands, closes its windows, and tells the members
    /// that it is in contact with. The others find out if they ask.
    pub(crate) fn depart(&mut self, team: TeamId, departure: Departure) {
        let Some(mailbox) = self.books.mailboxes.get_mut(&team) else { return };
        if mailbox.own_departure.is_some() {
            return;
        }
        let frame = Frame::Depart { team, cause: departure.rank as u64, fate: departure.fate as u64 };
        (mailbox.own_departure, mailbox.letters) = (Some(frame), VecDeque::new());
        let members = mailbox.members.clone();
        self.withdraw_team(team);
        self.close_windows_of(team);
        for &peer in members.iter() {
            if self.books.peers[peer].is_in_contact {
                self.tell(peer, frame);
            }
        }
        // A peer that came into contact after this rank left some team has not been told of that.
        self.books.is_finished = self.books.mailboxes.values().all(|mailbox| mailbox.own_departure.is_some());
        for peer in 0..self.books.peers.len() {
            if self.books.is_finished && self.books.peers[peer].is_in_contact {
                self.tell(peer, Frame::Farewell {});
            }
        }
    }

    /// Forgets a team that this rank is out of.
    pub(crate) fn remove_mailbox(&mut self, team: TeamId) {
        let Some(Mailbox { own_departure, members, .. }) = self.books.mailboxes.remove(&team) else { return };
        if let Some(frame @ Frame::Depart { cause, fate, .. }) = own_departure
            && (fate != Fate::Left as u64 || members[cause as usize] != self.books.rank)
        {
            self.books.failed.insert(team, frame);
        }
    }

    /// Why `rank`, a member on another node, is out of the team, if it is known to be. All that it sent
    /// is in the mailbox by then.
    pub(crate) fn departure_of(&self, team: TeamId, rank: usize) -> Option<Departure> {
        let mailbox = self.books.mailboxes.get(&team)?;
        let peer = mailbox.members[rank];
        let said = mailbox.departures.get(&peer).map(|&departure| match departure.rank {
            usize::MAX => Departure { rank, ..departure },
            _ => departure,
        });
        said.or_else(|| Some(Departure { rank, fate: self.fate_of(peer)? }))
    }

    /// Makes sure that this rank will hear when a member is out. Returns whether that took a new connection.
    pub(crate) fn watch(&mut self, team: TeamId, rank: usize) -> bool {
        let Some(mailbox) = self.books.mailboxes.get_mut(&team) else { return false };
        let peer = mailbox.members[rank];
        let is_new = !self.books.peers[peer].is_in_contact;
        if mailbox.watched.insert(peer) {
            self.tell(peer, Frame::Watch { team });
        }
        is_new
    }

    /// Whether `peer` is lost or has lately said that it has had nothing to do for `span`. Asks it again.
    pub(crate) fn is_stuck(&mut self, peer: usize, span: Duration) -> bool {
        let known = &mut self.books.peers[peer];
        let is_recent = |at: Instant| at.elapsed() < 2 * SURVEY_EVERY;
        let is_stuck =
            known.loss.is_some() || known.stuck.is_some_and(|(stuck, at)| stuck >= span && is_recent(at));
        if known.surveyed_at.is_none_or(|at| at.elapsed() >= SURVEY_EVERY) {
            known.surveyed_at = Some(Instant::now());
            self.tell(peer, Frame::Survey {});
        }
        is_stuck
    }
}

impl Books {
    #[inline]
    pub(super) fn deliver(&mut self, team: TeamId, letter: Letter) {
        if let Some(mailbox) = self.mailboxes.get_mut(&team).filter(|mailbox| mailbox.own_departure.is_none())
        {
            self.news += 1;
            mailbox.letters.push_back(letter);
            mailbox.has_letters.store(true, Relaxed);
        }
    }

    /// Takes back the letter about an errand that is finished, if it has not been read.
    pub(super) fn unsay_done(&mut self, token: Token) {
        for mailbox in self.mailboxes.values_mut() {
            mailbox
                .letters
                .retain(|letter| !matches!(letter, Letter::Done { errand, .. } if *errand == token));
        }
    }

    /// Answers a watch if this rank is out already. If not, the watcher is now in contact and will be told.
    pub(super) fn answer_watch(&mut self, peer: usize, team: TeamId) {
        let left = Frame::Depart { team, cause: SENDER, fate: Fate::Left as u64 };
        let departure = match self.mailboxes.get(&team) {
            Some(mailbox) => mailbox.own_departure,
            None => Some(self.failed.get(&team).copied().unwrap_or(left)),
        };
        self.answer_with_last_error(peer);
        departure.into_iter().for_each(|frame| self.answer(peer, frame));
    }

    /// Returns `None` if the frame makes no sense.
    pub(super) fn note_departure(&mut self, peer: usize, team: TeamId, cause: u64, fate: u64) -> Option<()> {
        let fate = Fate::from_code(fate.try_into().ok()?)?;
        if team == WORLD {
            self.peers[peer].has_left_world = true;
            if cause == peer as u64 {
                self.node.note_harm(peer, fate);
            }
        }
        if let Some(mailbox) = self.mailboxes.get_mut(&team) {
            (cause == SENDER || cause < mailbox.members.len() as u64).then_some(())?;
            mailbox.departures.entry(peer).or_insert(Departure { rank: cause as usize, fate });
        }
        Some(())
    }
}
