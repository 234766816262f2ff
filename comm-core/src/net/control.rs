//! What ranks tell other nodes for the sake of reports, errors and traces.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::arrival::{Arriving, Placed};
use super::{Frame, LockedLink, NetworkState, Token};
use crate::base::exit_state::ExitState;
use crate::base::label::TeamId;
use crate::base::status::{Account, LastError, MOST_RANKS, Petition, Refusal};
use crate::base::trace_file::TraceFile;
use crate::seam::link::Loss;

/// How long other ranks have to say what became of a rank that cannot be reached.
const AWAIT_EXPLANATION: Duration = Duration::from_millis(400);

/// Many ranks may ask at once, and an account takes system calls.
const KEEP_ACCOUNTS: Duration = Duration::from_millis(100);

/// The most ranks that one answer names as failed. One member of a team is enough to end its waits.
const MOST_FAILURES: usize = 256;

pub(crate) const LONGEST_TRACE: usize = 256 << 10;

/// What the ranks of this node keep in common. Ranks count within the job.
pub(crate) trait Roster: Send + Sync {
    /// One for each rank of the node.
    fn accounts(&self) -> Vec<Account>;
    /// The nanoseconds for which a rank of the node has looked for work in vain.
    fn stuck_for(&self, rank: usize) -> u64;
    fn grant_report(&self, petition: Petition) -> bool;
    fn renew_report(&self);
    /// For a rank of the node: whether it is out of all its teams, and its last error.
    fn standing_of(&self, rank: usize) -> Option<(bool, Option<LastError>)>;
    /// Tells the node that one of its ranks is out of the job.
    fn depart(&self, rank: usize, exit_state: ExitState);
    /// These three are about ranks of any node that did not leave in good order.
    fn note_failure(&self, rank: usize, exit_state: ExitState);
    fn failure_of(&self, rank: usize) -> Option<ExitState>;
    fn failures(&self) -> Vec<(usize, ExitState)>;
}

/// What has come for one inquiry.
#[derive(Default)]
pub(crate) struct Answers {
    pub(crate) accounts: Vec<Account>,
    pub(crate) may_report: Option<bool>,
}

#[derive(Default)]
pub(super) struct Control {
    inquiries: BTreeMap<Token, Answers>,
    /// By rank in the job, this rank's own too.
    last_errors: BTreeMap<usize, LastError>,
    trace_file: Option<Arc<TraceFile>>,
    /// Those of this node, and when they were read.
    accounts: Option<(Instant, Vec<Account>)>,
}

/// For the members of a team on this node, by rank in the job: their count of its collectives.
pub(crate) type Counters = BTreeMap<usize, NonNull<AtomicU64>>;

impl LockedLink {
    pub(crate) fn open_inquiry(&mut self) -> Token {
        let token = self.state.draw_token();
        self.state.control.inquiries.insert(token, Answers::default());
        token
    }

    pub(crate) fn answers(&mut self, inquiry: Token) -> &mut Answers {
        self.state.control.inquiries.entry(inquiry).or_default()
    }

    pub(crate) fn close_inquiry(&mut self, inquiry: Token) {
        self.state.control.inquiries.remove(&inquiry);
    }

    /// # Safety
    /// The counters stay mapped until the team's channel is removed.
    pub(crate) unsafe fn lend_counters(&mut self, team: TeamId, counters: Counters) {
        if let Some(channel) = self.state.channels.get_mut(&team) {
            channel.counters = counters;
        }
    }

    /// Tells all peers that are in contact. The others hear it with the answer to their watch.
    pub(crate) fn tell_last_error(&mut self, error: Option<LastError>) {
        let state = &mut self.state;
        state.set_last_error(state.rank, error);
        for peer in state.peers.in_contact() {
            state.answer_with(peer, Frame::LastError {}, body_of(error));
        }
        self.empty_outbox();
    }

    pub(crate) fn last_error_of(&self, peer: usize) -> Option<LastError> {
        self.state.control.last_errors.get(&peer).copied()
    }

    pub(crate) fn tell_refusal(&mut self, peer: usize, team: TeamId, refusal: &Refusal) {
        self.state.answer_with(peer, Frame::Refusal { team }, bytemuck::bytes_of(refusal).into());
        self.empty_outbox();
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
        self.state.answer_with(0, Frame::Trace {}, lines.into());
        self.empty_outbox();
    }

    pub(crate) fn is_sending_to(&self, peer: usize) -> bool {
        !self.state.peers[peer].sending.is_empty()
    }

    /// Whether `peer` cannot be reached, and nobody has said why.
    pub(crate) fn is_unexplained(&self, peer: usize) -> bool {
        let known = &self.state.peers[peer];
        matches!(known.loss, Some(Loss::Unreachable(_))) && known.reported_exit.is_none()
    }

    /// How `peer` came to be lost. For one that was never reached, others get a moment to say that.
    pub(super) fn exit_state_of(&self, peer: usize) -> Option<ExitState> {
        let (known, exit_state) = (&self.state.peers[peer], self.loss_of(peer)?.exit_state());
        let is_early = || {
            self.state.peers.size > 2 && known.lost_at.is_some_and(|then| then.elapsed() < AWAIT_EXPLANATION)
        };
        match (exit_state, self.state.node.failure_of(peer).or(known.reported_exit)) {
            (ExitState::Unreached, _) if known.reported_exit.is_none() && is_early() => None,
            (ExitState::Unreached, Some(said)) => Some(said),
            (ExitState::Died, said) if known.has_said_farewell => said.or(Some(ExitState::Left)),
            _ => Some(exit_state),
        }
    }

    /// Marks the peers that `init` has brought into contact. Each of them says when it leaves the world, so one whose
    /// connection closes without that has died.
    pub(crate) fn mark_acquaintances(&mut self) {
        self.state.is_initialized = true;
        for peer in self.state.peers.in_contact() {
            self.state.peers[peer].is_acquainted = true;
            self.state.note_death(peer);
        }
    }
}

fn body_of(error: Option<LastError>) -> Vec<u8> {
    bytemuck::cast_slice(error.map(LastError::across_nodes).as_slice()).into()
}

fn records<T: Pod>(body: &[u8]) -> impl Iterator<Item = T> {
    body.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

impl NetworkState {
    /// Room for the body of one of this module's frames, if it is whole records and not too many.
    pub(super) fn place_control(frame: Frame, len: usize) -> Placed {
        let (record, most) = match frame {
            Frame::Accounts { .. } => (size_of::<Account>(), MOST_RANKS),
            Frame::LastError {} | Frame::Exited { .. } => (size_of::<LastError>(), 1),
            Frame::Refusal { .. } => (size_of::<Refusal>(), 1),
            Frame::Trace {} => (1, LONGEST_TRACE),
            Frame::Failures {} => (size_of::<[u32; 2]>(), MOST_FAILURES),
            _ => return None,
        };
        let mut body = (len.is_multiple_of(record) && len <= most * record).then(|| vec![0; len])?;
        Some((NonNull::new(body.as_mut_ptr())?, Arriving::Control(frame, body)))
    }

    /// Takes in what [`place_control`](Self::place_control) found room for, except records that make no sense.
    pub(super) fn take_control(&mut self, peer: usize, frame: Frame, body: &[u8]) {
        let size = self.peers.size;
        let last_error =
            || records(body).map(LastError::across_nodes).find(|error| (error.origin as usize) < size);
        match frame {
            Frame::Accounts { inquiry } if let Some(answers) = self.control.inquiries.get_mut(&inquiry) => {
                let is_sound = |account: &Account| {
                    account.waiting.awaited().chain([account.rank as usize]).all(|rank| rank < size)
                };
                answers.accounts.extend(records(body).filter(is_sound));
            }
            Frame::LastError {} => self.set_last_error(peer, last_error()),
            Frame::Exited { rank, exit_state } if rank < size as u64 => {
                let known = &mut self.peers[rank as usize];
                known.reported_exit = known.reported_exit.or(ExitState::from_code(exit_state as u32));
                self.control.last_errors.extend(last_error().map(|error| (rank as usize, error)));
            }
            Frame::Refusal { team } if let Some(channel) = self.channels.get_mut(&team) => {
                let is_its = |refusal: &Refusal| channel.members.get(refusal.rank as usize) == Some(&peer);
                if let Some(refusal) = records(body).find(is_its) {
                    channel.refusals.insert(peer, refusal);
                }
            }
            Frame::Trace {} if let Some(file) = &self.control.trace_file => file.append(body),
            Frame::Failures {} => {
                for [rank, code] in records::<[u32; 2]>(body).filter(|&[rank, _]| (rank as usize) < size) {
                    ExitState::from_code(code).inspect(|&state| self.node.note_failure(rank as usize, state));
                }
            }
            _ => {}
        }
    }

    /// Acts on a frame with no body, if it is one of this module's.
    pub(super) fn answer_control(&mut self, peer: usize, frame: Frame) -> Option<()> {
        match frame {
            Frame::Inquire { inquiry, team } => {
                let mut kept =
                    self.control.accounts.take().filter(|(then, _)| then.elapsed() < KEEP_ACCOUNTS);
                let (_, accounts) = kept.get_or_insert_with(|| (Instant::now(), self.node.accounts()));
                let counters = self.channels.get(&team).map(|channel| &channel.counters);
                let with_count = |account: &Account| {
                    let counter = counters.and_then(|counters| counters.get(&(account.rank as usize)));
                    // SAFETY: the promise of whoever lent the counters.
                    let collectives =
                        counter.map_or(u64::MAX, |counter| unsafe { counter.as_ref() }.load(Relaxed));
                    Account { collectives, ..*account }
                };
                let accounts = Vec::from_iter(accounts.iter().map(with_count));
                self.control.accounts = kept;
                self.answer_with(peer, Frame::Accounts { inquiry }, bytemuck::cast_slice(&accounts).into());
            }
            Frame::Petition { inquiry, waited, collective, lease } => {
                let granted = self.node.grant_report(Petition { waited, collective, lease }).into();
                self.answer(peer, Frame::Ruling { inquiry, granted });
            }
            Frame::Ruling { inquiry, granted } => {
                if let Some(answers) = self.control.inquiries.get_mut(&inquiry) {
                    // Where two ranks of a node were asked, the second finds the first one's grant.
                    *answers.may_report.get_or_insert(false) |= granted != 0;
                }
            }
            Frame::Farewell {} => self.peers[peer].has_said_farewell = true,
            Frame::StillWaiting {} => self.node.renew_report(),
            Frame::AskExit { rank } => {
                self.answer_about(peer, usize::try_from(rank).ok().filter(|&rank| rank < self.peers.size)?);
                let failures = self.node.failures().into_iter().take(MOST_FAILURES);
                let failures = Vec::from_iter(failures.map(|(rank, state)| [rank as u32, state as u32]));
                self.answer_with(peer, Frame::Failures {}, bytemuck::cast_slice(&failures).into());
            }
            _ => return None,
        }
        Some(())
    }

    fn answer_about(&mut self, peer: usize, rank: usize) {
        let (known, node) = (&self.peers[rank], &self.node);
        let (has_left, error) = node.standing_of(rank).unwrap_or_else(|| {
            (
                known.has_left_world || known.reported_exit.is_some(),
                self.control.last_errors.get(&rank).copied(),
            )
        });
        if let Some(exit_state) = node.failure_of(rank).or(has_left.then_some(ExitState::Left)) {
            let frame = Frame::Exited { rank: rank as u64, exit_state: exit_state as u64 };
            self.answer_with(peer, frame, body_of(error));
        }
    }

    fn set_last_error(&mut self, rank: usize, error: Option<LastError>) {
        match error {
            Some(error) => self.control.last_errors.insert(rank, error),
            None => self.control.last_errors.remove(&rank),
        };
    }

    pub(super) fn answer_with_last_error(&mut self, peer: usize) {
        if let Some(&error) = self.control.last_errors.get(&self.rank) {
            self.answer_with(peer, Frame::LastError {}, body_of(Some(error)));
        }
    }

    /// Tells this node of the death of `peer`, if this rank has seen it.
    pub(super) fn note_death(&self, peer: usize) {
        let known = &self.peers[peer];
        if known.is_acquainted && !known.has_left_world && known.loss == Some(Loss::Closed) {
            self.node.note_failure(peer, ExitState::Died);
        }
    }
}
