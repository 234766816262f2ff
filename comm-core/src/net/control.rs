//! What ranks tell other nodes for the sake of reports, errors and traces.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::detector::MOST_EXITS;
use super::request::Outgoing;
use super::{Frame, LockedLink, NetworkState, Token};
use crate::base::exit_state::{Departure, Exit};
use crate::base::label::TeamId;
use crate::base::status::{Account, Deadlock, LastError, MOST_RANKS, Purpose, Refusal, vote_len};
use crate::base::trace_file::TraceFile;

/// Many ranks may time out at once, and an account takes system calls.
const KEEP_ACCOUNTS: Duration = Duration::from_millis(100);

/// The polls in which a link must come to rest.
const MOST_POLLS: usize = 64;

pub(crate) const LONGEST_TRACE: usize = 256 << 10;

const LONGEST_KEY: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Control {
    /// What has come for each open inquiry.
    inquiries: BTreeMap<Token, Vec<Account>>,
    /// By rank in the job, this rank's own too.
    pub(super) last_errors: BTreeMap<usize, LastError>,
    trace_file: Option<Arc<TraceFile>>,
    /// Those of this node, and when they were read.
    accounts: Option<(Instant, Vec<Account>)>,
}

impl LockedLink {
    pub(crate) fn open_inquiry(&mut self) -> Token {
        let token = self.state.draw_token();
        self.state.control.inquiries.insert(token, Vec::new());
        token
    }

    pub(crate) fn take_answers(&mut self, inquiry: Token) -> Vec<Account> {
        std::mem::take(self.state.control.inquiries.entry(inquiry).or_default())
    }

    pub(crate) fn close_inquiry(&mut self, inquiry: Token) {
        self.state.control.inquiries.remove(&inquiry);
    }

    /// Sends a frame that is passed on until it reaches `to`, and so needs no connection to that rank.
    pub(crate) fn route(&mut self, to: usize, frame: Frame, body: Vec<u8>) {
        self.tell_with(self.state.next_hop(to), frame, body);
    }

    /// Whether all that has reached this rank has been taken in, and each peer has confirmed all that it was sent.
    /// Asks for what confirmations are missing.
    pub(crate) fn is_settled(&mut self) -> bool {
        let mut is_settled = (0..MOST_POLLS).any(|_| {
            // A link may look at only some of its peers, unless it has been about to sleep.
            self.link.iter_mut().for_each(|link| _ = link.rest());
            self.poll(None);
            self.state.is_quiet
        });
        for peer in self.state.peers.select(|peer| peer.is_in_contact && peer.is_reachable()) {
            let known = &mut self.state.peers[peer];
            known.writes += u64::from(std::mem::take(&mut known.is_unconfirmed));
            is_settled &= (known.natives == 0) & self.flush(peer).is_none();
        }
        is_settled
    }

    /// Tells all peers that are in contact. The others hear it with the answer to their watch.
    pub(crate) fn tell_last_error(&mut self, error: Option<LastError>) {
        self.state.set_last_error(self.state.rank, error);
        for peer in self.state.peers.in_contact() {
            self.tell_with(peer, Frame::LastError { is_first: 0 }, body_of(error));
        }
    }

    /// As `peer` has told it, or else as far as its exit does.
    pub(crate) fn last_error_of(&self, peer: usize) -> Option<LastError> {
        self.state.control.last_errors.get(&peer).copied().or_else(|| {
            let Departure { rank, exit_state } = self.exit_of(peer)?.cause;
            let first =
                self.state.node.first_errors().into_iter().find(|error| error.origin as usize == rank);
            first.or((rank != peer).then(|| LastError::new(rank, exit_state)))
        })
    }

    pub(crate) fn tell_refusal(&mut self, peer: usize, team: TeamId, refusal: &Refusal) {
        self.tell_with(peer, Frame::Refusal { team }, bytemuck::bytes_of(refusal).into());
    }

    /// The last refusal that each member on another node has told of.
    pub(crate) fn refusals(&self, team: TeamId) -> Vec<Refusal> {
        let channel = self.state.channels.get(&team);
        channel.map_or_else(Vec::new, |channel| channel.refusals.values().copied().collect())
    }

    pub(crate) fn receive_traces(&mut self, file: Option<Arc<TraceFile>>) {
        self.state.control.trace_file = file;
    }

    /// It counts as a write, so a flush of rank 0 waits until the lines are in the file.
    pub(crate) fn send_trace(&mut self, lines: &[u8]) {
        self.state.peers[0].writes += 1;
        self.tell_with(0, Frame::Trace {}, lines.into());
    }

    pub(crate) fn is_sending_to(&self, peer: usize) -> bool {
        !self.state.peers[peer].sending.is_empty()
    }
}

pub(super) fn body_of(error: Option<LastError>) -> Vec<u8> {
    bytemuck::cast_slice(error.map(LastError::across_nodes).as_slice()).into()
}

fn records<T: Pod>(body: &[u8]) -> impl Iterator<Item = T> {
    body.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// For a frame whose body is kept whole, in a job of `size`: the size of the records in it, and how many there may be.
pub(super) fn records_in(frame: Frame, size: usize) -> Option<(usize, usize)> {
    Some(match frame {
        Frame::Accounts { .. } => (size_of::<Account>(), MOST_RANKS),
        Frame::Deadlock { .. } => (size_of::<Deadlock>(), MOST_RANKS),
        Frame::LastError { .. } => (size_of::<LastError>(), 1),
        Frame::Refusal { .. } => (size_of::<Refusal>(), 1),
        Frame::Trace {} => (1, LONGEST_TRACE),
        Frame::Exits {} => (size_of::<u64>(), MOST_EXITS),
        Frame::Vote { .. } => (size_of::<u64>(), vote_len(size)),
        Frame::Key { .. } => (1, LONGEST_KEY),
        _ => return None,
    })
}

impl NetworkState {
    /// Takes in a body of [records](records_in), except those that make no sense.
    pub(super) fn take_control(&mut self, peer: usize, frame: Frame, body: &[u8]) {
        let size = self.peers.size;
        let is_remote = |rank: u64| {
            let node_of = &self.placement.node_of;
            node_of.get(rank as usize).is_some_and(|&node| node != node_of[self.rank])
        };
        match frame {
            Frame::Inquire { to, .. } | Frame::Accounts { to, .. } | Frame::Deadlock { to }
                if is_remote(to) =>
            {
                self.answer_with(self.next_hop(to as usize), frame, body.into());
            }
            Frame::Inquire { from, inquiry, team, purpose, .. } if is_remote(from) => {
                let (accounts, to) = (self.accounts(team, purpose), from as usize);
                let hop = if to == peer { peer } else { self.next_hop(to) };
                self.answer_with(
                    hop,
                    Frame::Accounts { to: from, inquiry },
                    bytemuck::cast_slice(&accounts).into(),
                );
            }
            Frame::Accounts { inquiry, .. }
                if let Some(answers) = self.control.inquiries.get_mut(&inquiry) =>
            {
                let is_sound = |account: &Account| {
                    account.waiting.awaited().chain([account.rank as usize]).all(|rank| rank < size)
                };
                answers.extend(records(body).filter(is_sound));
            }
            Frame::Deadlock { .. } => records(body).for_each(|deadlock| self.node.tell_deadlock(deadlock)),
            Frame::Exits {} => {
                records(body).filter_map(|it| Exit::unpack(it, size)).for_each(|it| self.log_exit(it))
            }
            Frame::Vote { team, number } => self.note_vote(peer, team, number, records(body).collect()),
            Frame::LastError { is_first } => {
                match (
                    records(body).map(LastError::across_nodes).find(|it| (it.origin as usize) < size),
                    is_first,
                ) {
                    (error, 0) => self.set_last_error(peer, error),
                    (error, _) => error.into_iter().for_each(|error| self.node.note_first_error(error)),
                }
            }
            Frame::Refusal { team } if let Some(channel) = self.channels.get_mut(&team) => {
                let is_its = |refusal: &Refusal| channel.members.get(refusal.rank as usize) == Some(&peer);
                if let Some(refusal) = records(body).find(is_its) {
                    channel.refusals.insert(peer, refusal);
                }
            }
            Frame::Key { window } => self.outbox.push(Outgoing::Learn(peer, window, body.into())),
            Frame::Trace {} if let Some(file) = &self.control.trace_file => file.append(body),
            _ => {}
        }
    }

    fn accounts(&mut self, team: TeamId, purpose: u64) -> Vec<Account> {
        let purpose = [Purpose::Standstill, Purpose::Report, Purpose::Timeout][purpose.min(2) as usize];
        self.control
            .accounts
            .take_if(|(then, _)| purpose != Purpose::Timeout || then.elapsed() >= KEEP_ACCOUNTS);
        let read = || (Instant::now(), self.node.accounts(purpose));
        let mut accounts = self.control.accounts.get_or_insert_with(read).1.clone();
        for account in &mut accounts {
            let counter = self.channels.get(&team).and_then(|it| it.shared.called.get(&(account.rank as _)));
            // SAFETY: the promise of whoever opened the channel.
            account.collectives = counter.map_or(u64::MAX, |it| unsafe { it.as_ref() }.load(Relaxed));
        }
        accounts
    }

    fn set_last_error(&mut self, rank: usize, error: Option<LastError>) {
        match error {
            Some(error) => self.control.last_errors.insert(rank, error),
            None => self.control.last_errors.remove(&rank),
        };
    }
}
