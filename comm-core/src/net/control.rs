//! What ranks tell other nodes for the sake of reports, errors and traces.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::Pod;

use super::request::Outgoing;
use super::{Frame, LockedLink, NetworkState, Token};
use crate::base::exit_state::ExitState;
use crate::base::label::TeamId;
use crate::base::status::{Account, LastError, MOST_RANKS, Refusal, ReportRequest};
use crate::base::trace_file::TraceFile;
use crate::seam::link::Loss;

/// How long other ranks have to say what became of a rank that cannot be reached.
const AWAIT_EXPLANATION: Duration = Duration::from_millis(400);

/// Many ranks may ask at once, and an account takes system calls.
const KEEP_ACCOUNTS: Duration = Duration::from_millis(100);

/// The most ranks that one answer names as failed. One member of a team is enough to end its waits.
const MOST_FAILURES: usize = 256;

pub(crate) const LONGEST_TRACE: usize = 256 << 10;

const LONGEST_KEY: usize = 64 << 10;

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
    pub(super) last_errors: BTreeMap<usize, LastError>,
    trace_file: Option<Arc<TraceFile>>,
    /// Those of this node, and when they were read.
    accounts: Option<(Instant, Vec<Account>)>,
}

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

    /// Tells all peers that are in contact. The others hear it with the answer to their watch.
    pub(crate) fn tell_last_error(&mut self, error: Option<LastError>) {
        self.state.set_last_error(self.state.rank, error);
        for peer in self.state.peers.in_contact() {
            self.tell_with(peer, Frame::LastError {}, body_of(error));
        }
    }

    pub(crate) fn last_error_of(&self, peer: usize) -> Option<LastError> {
        self.state.control.last_errors.get(&peer).copied()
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

    /// Whether `peer` cannot be reached, and nobody has said why.
    pub(crate) fn is_unexplained(&self, peer: usize) -> bool {
        let known = &self.state.peers[peer];
        matches!(known.loss, Some(Loss::Unreachable(_))) && known.reported_exit.is_none()
    }

    /// How `peer` came to be lost. For one that was never reached, others get a moment to say that.
    pub(super) fn exit_state_of(&self, peer: usize) -> Option<ExitState> {
        let known = &self.state.peers[peer];
        let said = || self.state.node.failure_of(peer).or(known.reported_exit);
        let is_early = || known.lost_at.is_some_and(|then| then.elapsed() < AWAIT_EXPLANATION);
        match known.loss.as_ref()? {
            Loss::Broken(_) => Some(ExitState::CutOff),
            Loss::Closed if known.has_said_farewell => said().or(Some(ExitState::Left)),
            Loss::Closed => Some(ExitState::Died),
            _ if known.reported_exit.is_none() && self.state.peers.size > 2 && is_early() => None,
            _ => said().or(Some(ExitState::Unreached)),
        }
    }

    /// Marks the peers that `init` has brought into contact. Each of them says when it leaves the world, so one whose
    /// connection closes without that has died.
    pub(crate) fn mark_contacted_peers(&mut self) {
        self.state.is_initialized = true;
        for peer in self.state.peers.in_contact() {
            self.state.peers[peer].is_acquainted = true;
            self.state.note_death(peer);
        }
    }
}

pub(super) fn body_of(error: Option<LastError>) -> Vec<u8> {
    bytemuck::cast_slice(error.map(LastError::across_nodes).as_slice()).into()
}

fn records<T: Pod>(body: &[u8]) -> impl Iterator<Item = T> {
    body.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

/// For a frame whose body is kept whole: the size of the records in it, and how many there may be.
pub(super) fn records_in(frame: Frame) -> Option<(usize, usize)> {
    Some(match frame {
        Frame::Accounts { .. } => (size_of::<Account>(), MOST_RANKS),
        Frame::LastError {} | Frame::Exited { .. } => (size_of::<LastError>(), 1),
        Frame::Refusal { .. } => (size_of::<Refusal>(), 1),
        Frame::Trace {} => (1, LONGEST_TRACE),
        Frame::Failures {} => (size_of::<[u32; 2]>(), MOST_FAILURES),
        Frame::Key { .. } => (1, LONGEST_KEY),
        _ => return None,
    })
}

impl NetworkState {
    /// Takes in a body of [records](records_in), except those that make no sense.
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
            Frame::Key { window } => self.outbox.push(Outgoing::Learn(peer, window, body.into())),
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
                self.control.accounts.take_if(|(then, _)| then.elapsed() >= KEEP_ACCOUNTS);
                let read = || (Instant::now(), self.node.accounts());
                let mut accounts = self.control.accounts.get_or_insert_with(read).1.clone();
                for account in &mut accounts {
                    let counter =
                        self.channels.get(&team).and_then(|it| it.counters.get(&(account.rank as _)));
                    // SAFETY: the promise of whoever opened the channel.
                    account.collectives = counter.map_or(u64::MAX, |it| unsafe { it.as_ref() }.load(Relaxed));
                }
                self.answer_with(peer, Frame::Accounts { inquiry }, bytemuck::cast_slice(&accounts).into());
            }
            Frame::ReportRequest { inquiry, waited, collective, lease } => {
                let granted = self.node.grant_report(ReportRequest { waited, collective, lease }).into();
                self.answer(peer, Frame::ReportAnswer { inquiry, granted });
            }
            Frame::ReportAnswer { inquiry, granted } => {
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
        let heard_error = self.control.last_errors.get(&rank).copied();
        let heard = (known.has_left_world || known.reported_exit.is_some(), heard_error);
        let (has_left, error) = node.standing_of(rank).unwrap_or(heard);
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

    /// Tells this node of the death of `peer`, if this rank has seen it.
    pub(super) fn note_death(&self, peer: usize) {
        let known = &self.peers[peer];
        if known.is_acquainted && !known.has_left_world && known.loss == Some(Loss::Closed) {
            self.node.note_failure(peer, ExitState::Died);
        }
    }
}
