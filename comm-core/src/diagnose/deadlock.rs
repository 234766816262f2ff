//! Proving that ranks can never go on, from their accounts.
//!
//! Accounts are read at different moments, so it takes three rounds of them. A rank counts as stuck if nothing of it has moved
//! since the first, when all that it had sent had arrived, and if it has looked again in vain since the second. No rank that
//! is stuck can then be the first to move, unless one that is not gives it cause.

use std::collections::{BTreeMap, BTreeSet};

use super::inquiry::Accounts;
use crate::base::status::{Account, Waiting};

/// The waits of a chain that an error shows.
const MOST_SHOWN: usize = 5;

/// What is known of the job besides. Ranks count within the job.
pub(super) struct Scene {
    pub(super) size: usize,
    /// The one team whose members are known, and those of them that may still act in it.
    pub(super) team: u64,
    pub(super) members: Vec<usize>,
}

/// The waits that are taken to be stuck, and `None` for each rank that is taken to be gone. Any other rank may act.
pub(super) type Standing = BTreeMap<usize, Option<Waiting>>;

#[derive(Default)]
pub(super) struct Rounds {
    /// For each rank that was stuck or gone in the last round: since when, for how many rounds, and when that was read.
    last: BTreeMap<usize, (u64, u32, u64)>,
    pub(super) count: u32,
}

impl Rounds {
    /// Takes in a round that began after the last had ended. Returns what is certain by now, and what may turn out to be so.
    pub(super) fn add(&mut self, accounts: &Accounts) -> [Standing; 2] {
        let (last, mut certain, mut possible) =
            (std::mem::take(&mut self.last), Standing::new(), Standing::new());
        self.count += 1;
        for (&rank, account) in accounts.iter().filter_map(|(rank, it)| Some((rank, it.as_ref()?))) {
            let (wait, since) = match account {
                Account { is_gone: 1.., .. } => (None, u64::MAX),
                Account { is_stopped: 0, waiting, .. } if waiting.has(Waiting::PASSIVE) => {
                    (Some(*waiting), waiting.idle_since)
                }
                _ => continue,
            };
            let (_, rounds, read_at) =
                last.get(&rank).copied().filter(|it| it.0 == since).unwrap_or_default();
            self.last.extend((since != 0).then_some((rank, (since, rounds + 1, account.read_at))));
            possible.insert(rank, wait);
            if rounds >= 2 && wait.is_none_or(|wait| wait.looked_at > read_at) {
                certain.insert(rank, wait);
            }
        }
        [certain, possible]
    }
}

/// The ranks that nobody can move but ranks of which the same is true.
pub(super) fn doomed(standing: &Standing, scene: &Scene) -> BTreeSet<usize> {
    // Three more vertices stand for any rank of the job, any member, and any member's call on the team itself.
    let [job, members, calls] = [0, 1, 2].map(|it| scene.size + it);
    let (mut moves, mut free) = (BTreeMap::<usize, Vec<usize>>::new(), Vec::new());
    // With a `team`, only a call on that team counts, which no other thread can make while the rank's wait holds it.
    let mut depend =
        |vertex: usize, rank: usize, team: Option<u64>, may_be_gone: bool| match standing.get(&rank) {
            _ if rank >= scene.size => moves.entry(rank).or_default().push(vertex),
            Some(None) if may_be_gone => {}
            Some(Some(it))
                if !it.has(Waiting::THREADED) || it.has(Waiting::HOLDS_TEAM) && team == Some(it.team) =>
            {
                moves.entry(rank).or_default().push(vertex);
            }
            _ => free.push(vertex),
        };
    (0..scene.size).for_each(|rank| depend(job, rank, None, true));
    for &rank in &scene.members {
        depend(members, rank, None, true);
        depend(calls, rank, Some(scene.team), true);
    }
    let waits = || standing.iter().filter_map(|(&rank, wait)| Some((rank, wait.as_ref()?)));
    for (rank, wait) in waits() {
        let team = wait.has(Waiting::NEEDS_TEAM).then_some(wait.team);
        // A wait that needs a rank that is gone is about to end by itself.
        wait.awaited().chain([rank]).for_each(|other| depend(rank, other, team, false));
        if wait.has(Waiting::BY_JOB) || wait.has(Waiting::BY_TEAM) && wait.team != scene.team {
            depend(rank, job, None, true);
        } else if wait.has(Waiting::BY_TEAM) {
            depend(rank, if team.is_some() { calls } else { members }, None, true);
        }
    }
    let mut doomed = BTreeSet::from_iter(waits().map(|(rank, _)| rank));
    while let Some(vertex) = free.pop() {
        doomed.remove(&vertex);
        free.extend(moves.remove(&vertex).into_iter().flatten());
    }
    doomed
}

/// Says who waits for whom, from a doomed rank on, until that comes back to one of them.
pub(super) fn chain(first: usize, standing: &Standing) -> String {
    let wait_of = |rank: usize| standing.get(&rank).copied().flatten();
    let (mut text, mut seen) = (format!("rank {first}"), vec![first]);
    while let Some(wait) = seen.last().and_then(|&rank| wait_of(rank)) {
        let which = if seen.len() == 1 { "" } else { ", which" };
        text += &format!("{which} is in {}{} and waits for ", wait.operation, wait.site);
        // The ranks of a collective wait for each other too, but the cause is one that is elsewhere.
        let is_alike =
            |rank| wait_of(rank).is_some_and(|it| (it.operation, it.site) == (wait.operation, wait.site));
        let Some(next) = wait.awaited().min_by_key(|&rank| (is_alike(rank), seen.contains(&rank))) else {
            return text + "any rank; all that are left are waiting too";
        };
        text += &format!("rank {next}");
        if seen.contains(&next) {
            break;
        } else if seen.len() == MOST_SHOWN {
            return text + ", and so on";
        }
        seen.push(next);
    }
    text
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;

    use super::*;

    const MESSAGE: u32 = Waiting::PASSIVE | Waiting::NEEDS_TEAM | Waiting::HOLDS_TEAM;

    fn wait(team: u64, flags: u32, ranks: &[u32]) -> Option<Waiting> {
        let first = std::array::from_fn(|index| ranks.get(index).copied().unwrap_or(0));
        Some(Waiting { team, flags, count: ranks.len() as u32, first, ..Waiting::zeroed() })
    }

    /// In a job of four ranks, of which the first three are team 1.
    fn doomed_of(waits: &[Option<Waiting>]) -> Vec<usize> {
        let scene = Scene { size: 4, team: 1, members: vec![0, 1, 2] };
        doomed(&waits.iter().copied().enumerate().collect(), &scene).into_iter().collect()
    }

    #[test]
    fn a_wait_is_doomed_only_if_all_that_could_move_it_are() {
        let (on, threaded) =
            (|rank| wait(1, MESSAGE, &[rank]), |team, rank| wait(team, MESSAGE | Waiting::THREADED, &[rank]));
        let (any, flag) = (wait(1, MESSAGE | Waiting::BY_TEAM, &[]), Waiting::PASSIVE | Waiting::BY_TEAM);
        assert_eq!(doomed_of(&[on(1), on(0), on(3)]), [0, 1]);
        assert_eq!(doomed_of(&[on(1), on(0), on(1)]), [0, 1, 2]);
        assert_eq!(doomed_of(&[wait(1, MESSAGE, &[1, 2]), on(0)]), []);
        assert_eq!(doomed_of(&[on(1), None]), []);
        assert_eq!(doomed_of(&[any, on(0)]), []);
        assert_eq!(doomed_of(&[any, on(0), None]), [0, 1]);
        assert_eq!(doomed_of(&[wait(2, MESSAGE | Waiting::BY_TEAM, &[]), on(0), None]), []);
        assert_eq!(doomed_of(&[threaded(1, 1), threaded(1, 0)]), [0, 1]);
        assert_eq!(doomed_of(&[threaded(1, 1), threaded(2, 0)]), []);
        assert_eq!(doomed_of(&[wait(1, flag, &[]), on(0), None]), [0, 1]);
        assert_eq!(doomed_of(&[wait(1, flag, &[]), threaded(1, 0), None]), []);
        assert_eq!(doomed_of(&[wait(1, flag | Waiting::THREADED, &[]), None, None]), []);
    }

    #[test]
    fn a_rank_is_stuck_only_if_it_has_looked_again_since_all_were_read() {
        let is_certain = |readings: &[[u64; 3]]| {
            let mut rounds = Rounds::default();
            let add = |&[idle_since, looked_at, read_at]: &[u64; 3]| {
                let waiting = Waiting { idle_since, looked_at, ..wait(1, MESSAGE, &[1]).unwrap() };
                !rounds.add(&[(0, Some(Account { waiting, read_at, ..Account::zeroed() }))].into())[0]
                    .is_empty()
            };
            readings.iter().map(add).collect::<Vec<_>>()
        };
        assert_eq!(is_certain(&[[1, 2, 3], [1, 4, 5], [1, 6, 7]]), [false, false, true]);
        assert_eq!(is_certain(&[[1, 2, 3], [1, 4, 5], [1, 4, 7], [1, 8, 9]]), [false, false, false, true]);
        assert_eq!(is_certain(&[[1, 2, 3], [4, 4, 5], [4, 6, 7]]), [false; 3]);
        assert_eq!(is_certain(&[[0, 0, 3], [0, 0, 5], [0, 6, 7]]), [false; 3]);
    }
}
