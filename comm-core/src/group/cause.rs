//! Tracing the loss of a member back to the first failure, in whichever team that was.
//!
//! Inside a team a departure carries its cause along. Between teams it cannot: a rank that fails in one
//! returns its error and merely drops the others. So each rank also publishes its last error, until it shows
//! by making a new team that it has got over it.

use std::time::{Duration, Instant};

use super::Group;
use crate::Error;
use crate::base::exit_state::{Departure, ExitState};
use crate::base::seqlock::Text;
use crate::base::status::LastError;
use crate::base::sync::now;
use crate::base::system::lock;
use crate::group::job::Job;

/// What a rank gives up this soon after an error, it gives up because of it.
const JUST_FAILED: Duration = Duration::from_secs(1);

/// A rank that ends later than this after losing another, which lives on, may have got over that.
const RECENT: Duration = Duration::from_secs(2);

impl Job {
    fn publish(&self, error: Option<LastError>) {
        let (mut failed_at, seqlock) = (lock(&self.failed_at), &self.node.status(self.rank).last_error);
        if std::mem::replace(&mut *failed_at, error.map(|_| Instant::now())).is_some() || error.is_some() {
            error.map_or_else(|| seqlock.wipe(), |error| seqlock.write(error));
            self.network.iter().for_each(|network| network.lock().tell_last_error(error));
        }
    }

    pub(crate) fn forget_last_error(&self) {
        self.publish(None);
    }

    pub(super) fn has_just_failed(&self) -> bool {
        lock(&self.failed_at).is_some_and(|then| then.elapsed() < JUST_FAILED)
    }

    fn last_error_of(&self, rank: usize) -> Option<LastError> {
        match &self.network {
            Some(network) if !self.is_on_node(rank) => network.lock().last_error_of(rank),
            _ => self.node.status(rank).last_error.read(),
        }
    }
}

impl Group {
    /// Keeps an error that began on this rank for those who will lose the rank because of it.
    pub(crate) fn note_own_error(&self, error: &Error, exit_state: ExitState) {
        let own = self.without_history(Departure { rank: self.rank, exit_state });
        self.note(error, LastError { text: Text::new(error), ..own });
    }

    fn note(&self, error: &Error, history: LastError) {
        if self.check().is_ok() && self.segment.region.is_held_here() {
            self.job.publish(Some(LastError { time: now(), ..history }));
            self.job.trace.iter().for_each(|trace| trace.note_error(error));
        }
    }

    /// Why a member of another node is out. If it could not reach one that is well on this node, the fault is taken for its own.
    pub(super) fn as_seen_here(&self, member: usize, why: Departure) -> Departure {
        let is_well = why.exit_state == ExitState::Unreached
            && !self.is_remote(why.rank)
            && self.departure_of(why.rank).is_none_or(|theirs| theirs.rank == member);
        if is_well { Departure { rank: member, exit_state: ExitState::Failed } } else { why }
    }

    /// What lies behind a departure: as its rank has said, or else as another member has heard.
    fn history_of(&self, departure: Departure) -> LastError {
        let bare @ LastError { named, .. } = self.without_history(departure);
        let says_more = |it: &LastError| it.named == named && (it.origin != named || !it.text.is_empty());
        let heard = || self.members.iter().find_map(|&other| self.job.last_error_of(other).filter(says_more));
        self.job.last_error_of(named as usize).or_else(heard).unwrap_or(bare)
    }

    fn without_history(&self, Departure { rank, exit_state }: Departure) -> LastError {
        LastError { time: 0, ..LastError::new(self.members[rank], exit_state) }
    }

    /// Fails the team because `call` needs a member that is gone.
    pub(crate) fn lose(&self, call: &str, departure: Departure) -> Error {
        if matches!(departure.exit_state, ExitState::Deadlocked | ExitState::Revoked) {
            return self.share_failure(departure);
        }
        let (error, first) = self.blame(call, departure);
        self.close(error, first)
    }

    /// The same error, but the team stays usable: other members may yet send what `call` wants.
    pub(crate) fn lose_sender(&self, call: &str, departure: Departure) -> Error {
        if matches!(departure.exit_state, ExitState::Deadlocked | ExitState::Revoked) {
            return self.share_failure(departure);
        }
        lock(&self.losses).reported = Some(departure);
        self.blame(call, departure).0
    }

    /// Makes the error for the loss of a member, publishes it, and returns it with its first cause.
    fn blame(&self, call: &str, departure: Departure) -> (Error, Departure) {
        let link_failure = self.job.network.as_ref().and_then(|network| network.lock().link_failure());
        if let Some(error) = link_failure.filter(|_| departure.exit_state == ExitState::CutOff) {
            return (self.fail(error), departure);
        }
        let mut history = self.history_of(departure);
        let (origin, lost) = (history.origin as usize, self.members[departure.rank]);
        let exit_state = ExitState::from_code(history.exit_state as u32).unwrap_or(ExitState::Failed);
        let member =
            self.members.iter().position(|&member| member == origin).filter(|&rank| rank != self.rank);
        let has_departed = origin != lost && member.is_some_and(|rank| self.departure_of(rank).is_some());
        let is_recent = Duration::from_nanos(now().wrapping_sub(history.time)) < RECENT;
        let (account, first) = if origin == lost {
            (self.describe(origin, departure.exit_state, &history), departure)
        } else if has_departed || is_recent || matches!(exit_state, ExitState::Died | ExitState::Reset) {
            let (cause, effect) = (self.describe(origin, exit_state, &history), self.name_in_error(lost));
            // A rank that has only left some other team has done this one no wrong.
            let first = member.filter(|_| has_departed || exit_state.is_failure());
            let account = format!("{effect} has ended after an error, whose first cause is that {cause}");
            (account, first.map_or(departure, |rank| Departure { rank, exit_state }))
        } else {
            let earlier = self.describe(origin, exit_state, &history);
            history = self.without_history(departure);
            let latest = self.describe(lost, departure.exit_state, &history);
            (format!("{latest}; earlier it had found that {earlier}"), departure)
        };
        let detail = format!("{call} on rank {} cannot finish: {account}", self.rank);
        let error = Error::peer_lost(first.rank, detail);
        // Those who hear of it from this rank may reach the other well enough.
        if matches!(departure.exit_state, ExitState::CutOff | ExitState::Unreached)
            && history.text.is_empty()
            && let Some(cut) = self.describe_cut(history.origin as usize)
        {
            history.text =
                Text::new(format_args!("is lost to rank {} of the job, for which it {cut}", self.job.rank));
        }
        self.note(&error, LastError { named: self.members[first.rank] as u32, ..history });
        self.job.blame(history.origin as usize);
        (error, first)
    }

    /// Fails the team with what another member has found, and is as true of this one: a mismatch in the collective that
    /// this rank is in, a deadlock, or that the team is revoked.
    pub(crate) fn share_failure(&self, departure: Departure) -> Error {
        let (history, rank) = (self.history_of(departure), departure.rank);
        let detail = |what: &str| match history.text.is_empty() {
            true => format!("{what}; see the error of rank {rank}"),
            false => history.text.to_string(),
        };
        let error = match departure.exit_state {
            ExitState::Revoked => Error::Revoked {
                detail: format!("rank {rank} has revoked the team; call shrink to get a new one"),
            },
            ExitState::Deadlocked => Error::Deadlock { detail: detail("the ranks are in a deadlock") },
            _ => Error::mismatch(detail("the ranks disagree about a collective")),
        };
        self.note(&error, LastError { named: self.members[rank] as u32, ..history });
        self.close(error, departure)
    }

    /// Fails the team because `call` is in a deadlock, in which the ranks of the `chain` wait for each other.
    pub(crate) fn fail_in_deadlock(&self, call: &str, chain: impl std::fmt::Display) -> Error {
        let detail = format!("{call} on rank {} is in a deadlock: {chain}", self.job.rank);
        let error = Error::Deadlock { detail };
        self.note_own_error(&error, ExitState::Failed);
        self.close(error.clone(), Departure { rank: self.rank, exit_state: ExitState::Deadlocked });
        error
    }

    /// Says what became of a rank of the job.
    fn describe(&self, rank: usize, exit_state: ExitState, history: &LastError) -> String {
        let (name, error) = (self.name_in_error(rank), history.text);
        let what = match exit_state {
            ExitState::Left if !error.is_empty() => "has left the team",
            ExitState::Left => "has left the team; it may have returned early",
            ExitState::Failed | ExitState::Disagreed | ExitState::Deadlocked if !error.is_empty() => {
                return format!("{name} has failed: {error}");
            }
            ExitState::Failed | ExitState::Disagreed | ExitState::Deadlocked => {
                "has failed; see its own error"
            }
            ExitState::Revoked => "has revoked a team",
            ExitState::Panicked => "has panicked",
            ExitState::Died => "has died",
            ExitState::Reset => "has died, or a firewall has reset its connections",
            ExitState::CutOff | ExitState::Unreached => {
                let heard = if error.is_empty() {
                    "could not be reached by another rank".into()
                } else {
                    error.to_string()
                };
                return format!("{name} {}", self.describe_cut(rank).unwrap_or(heard));
            }
        };
        let after = if error.is_empty() { "" } else { ", after this error: " };
        format!("{name} {what}{after}{error}")
    }

    fn name_in_error(&self, in_job: usize) -> String {
        match self.members.iter().position(|&member| member == in_job) {
            Some(rank) if rank == in_job => format!("rank {rank}"),
            Some(rank) => format!("rank {rank} (rank {in_job} of the job)"),
            None => format!("rank {in_job} of the job"),
        }
    }
}
