//! Lets the network answer for its node, and wake its threads, without knowing of shared memory.

use crate::base::exit_state::ExitState;
use crate::base::status::{Account, LastError, Petition};
use crate::net::{Roster, Sleeper};
use crate::shm::Node;
use crate::shm::team_segment::RankControl;

impl Sleeper for RankControl {
    fn wake(&self) {
        self.wake();
    }
}

impl Roster for Node {
    fn accounts(&self) -> Vec<Account> {
        self.ranks_here().map(|rank| self.account_of(rank)).collect()
    }

    fn stuck_for(&self, rank: usize) -> u64 {
        self.stuck_for(rank)
    }

    fn grant_report(&self, petition: Petition) -> bool {
        self.grant_report(petition)
    }

    fn renew_report(&self) {
        self.renew_report();
    }

    fn standing_of(&self, rank: usize) -> Option<(bool, Option<LastError>)> {
        Some((self.has_left(rank)?, self.status(rank).last_error.read()))
    }

    fn depart(&self, rank: usize, exit_state: ExitState) {
        self.depart(rank, exit_state);
    }

    fn note_failure(&self, rank: usize, exit_state: ExitState) {
        self.note_harm(rank, exit_state);
    }

    fn failure_of(&self, rank: usize) -> Option<ExitState> {
        self.failure_of(rank)
    }

    fn failures(&self) -> Vec<(usize, ExitState)> {
        self.failures().collect()
    }
}
