//! Tracing the loss of a member back to the first failure, in whichever team that was.
//!
//! Inside a team a departure carries its cause along. Between teams it cannot: a rank that fails in one
//! returns its error and merely drops the others. So each rank also publishes its last error, until it shows
//! by making a new team that it has got over it.

use std::time::{Duration, Instant};

use super::{Departure, Group};
use crate::Error;
use crate::job::{Job, lock};
use crate::node::{Fate, LastError};
use crate::slate::Text;

/// What a rank gives up this soon after an error, it gives up because of it.
const AFTERMATH: Duration = Duration::from_secs(1);

impl Job {
    fn publish(&self, error: Option<LastError>) {
        let (mut failed_at, slate) = (lock(&self.failed_at), &self.node.diary(self.rank).last_error);
        if std::mem::replace(&mut *failed_at, error.map(|_| Instant::now())).is_some() || error.is_some() {
            error.map_or_else(|| slate.wipe(), |error| slate.write(error));
            self.network.iter().for_each(|network| network.lock().tell_last_error(error));
        }
    }

    pub(super) fn forget_last_error(&self) {
        self.publish(None);
    }

    pub(super) fn has_just_failed(&self) -> bool {
        lock(&self.failed_at).is_some_and(|then| then.elapsed() < AFTERMATH)
    }

    fn last_error_of(&self, rank: usize) -> Option<LastError> {
        match &self.network {
            Some(network) if !self.is_near(rank) => network.lock().last_error_of(rank),
            _ => self.node.diary(rank).last_error.read(),
        }
    }
}

impl Group {
    /// Keeps an error that began on this rank for those who will lose the rank because of it.
    pub(crate) fn note_own_error(&self, error: &Error) {
        let rank = self.job.rank as u32;
        self.note(LastError { named: rank, origin: rank, fate: Fate::Failed as u64, text: Text::new(error) });
    }

    fn note(&self, error: LastError) {
        if self.check().is_ok() && self.commons.region.is_held_here() {
            self.job.publish(Some(error));
        }
    }

    /// What lies behind a departure: as its rank has said, or else as another member has heard.
    fn history_of(&self, Departure { rank, fate }: Departure) -> LastError {
        let named = self.members[rank] as u32;
        let says_more =
            |error: &LastError| error.named == named && (error.origin != named || !error.text.is_empty());
        let heard = || self.members.iter().find_map(|&other| self.job.last_error_of(other).filter(says_more));
        let plain = LastError { named, origin: named, fate: fate as u64, text: Text::new("") };
        self.job.last_error_of(self.members[rank]).or_else(heard).unwrap_or(plain)
    }

    /// Fails the team because `call` needs a member that is gone.
    pub(crate) fn lose(&self, call: &str, departure: Departure) -> Error {
        let link_failure = self.job.network.as_ref().and_then(|network| network.lock().link_failure());
        if let Some(error) = link_failure.filter(|_| departure.fate == Fate::CutOff) {
            return self.fail(error);
        }
        let history = self.history_of(departure);
        let (origin, lost) = (history.origin as usize, departure.rank);
        let fate = Fate::from_code(history.fate as u32).unwrap_or(Fate::Failed);
        let (story, first) = if origin == self.members[lost] {
            (self.tell(origin, departure.fate, &history), departure)
        } else {
            // A rank that has only left some other team has done this one no wrong.
            let is_out =
                |&rank: &usize| rank != self.rank && (fate.is_mishap() || self.departure_of(rank).is_some());
            let first = self.members.iter().position(|&member| member == origin).filter(is_out);
            let (cause, effect) = (self.tell(origin, fate, &history), self.name_in_error(self.members[lost]));
            let story = format!("{effect} has ended after an error, whose first cause is that {cause}");
            (story, first.map_or(departure, |rank| Departure { rank, fate }))
        };
        self.note(LastError { named: self.members[first.rank] as u32, ..history });
        self.job.blame(origin);
        let detail = format!("{call} on rank {} cannot finish: {story}", self.rank);
        self.close(Error::peer_lost(first.rank, detail), first)
    }

    /// Fails the team with the mismatch that another member has found in the collective that this rank is in.
    pub(crate) fn share_mismatch(&self, departure: Departure) -> Error {
        let history = self.history_of(departure);
        self.note(LastError { named: self.members[departure.rank] as u32, ..history });
        let detail = match history.text.is_empty() {
            true => {
                format!("the ranks disagree about a collective; see the error of rank {}", departure.rank)
            }
            false => history.text.to_string(),
        };
        self.close(Error::mismatch(detail), departure)
    }

    /// Says what became of a rank of the job.
    fn tell(&self, rank: usize, fate: Fate, history: &LastError) -> String {
        let (name, error) = (self.name_in_error(rank), history.text);
        let what = match fate {
            Fate::Left if !error.is_empty() => "has left the team",
            Fate::Left => "has left the team; it may have returned early",
            Fate::Failed | Fate::Disagreed if !error.is_empty() => {
                return format!("{name} has failed: {error}");
            }
            Fate::Failed | Fate::Disagreed => "has failed; see its own error",
            Fate::Panicked => "has panicked",
            Fate::Died => "has died",
            Fate::CutOff | Fate::Unreached => &self.describe_cut(rank),
        };
        if error.is_empty() {
            format!("{name} {what}")
        } else {
            format!("{name} {what}, after this error: {error}")
        }
    }

    fn name_in_error(&self, in_job: usize) -> String {
        match self.members.iter().position(|&member| member == in_job) {
            Some(rank) if rank == in_job => format!("rank {rank}"),
            Some(rank) => format!("rank {rank} (rank {in_job} of the job)"),
            None => format!("rank {in_job} of the job"),
        }
    }
}
