//! Finding ranks that wait for each other.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::group::Group;
use crate::shm::Account;

/// A younger wait may be for something that is on its way.
const SETTLED: Duration = Duration::from_millis(100);

/// A wait that needs each of some ranks.
struct Need {
    ranks: Vec<usize>,
    /// The team, if the wait is in one of its collectives.
    collective_of: Option<u64>,
}

/// Describes a deadlock among the ranks of the job that were `heard` of within the last `span`, by a wait in `group`.
/// In doubt it finds none.
pub(super) fn deadlock(group: &Group, heard: &BTreeMap<usize, Account>, span: Duration) -> Option<String> {
    // Between nodes a collective waits for neighbours, which may have started it in a scope and be only passing it on.
    let holds_up = |rank: usize, number: u64| {
        let (Some(account), Some(member)) =
            (heard.get(&rank), group.members.iter().position(|&it| it == rank))
        else {
            return false;
        };
        let called = match group.is_remote(member) {
            true => account.collectives,
            false => group.segment.member(group.local_rank_of(member)).record.called.load(Relaxed),
        };
        called < number || account.waiting.is_collective != 0 && account.waiting.team == group.name
    };
    let need_of = |(&rank, account): (&usize, &Account)| {
        let waiting = account.waiting;
        // The accounts are from different moments. A stopped rank may have been sent all that it needs.
        let is_stuck = account.exit_state == 0
            && account.is_stopped == 0
            && Duration::from_nanos(account.waited) >= span + SETTLED;
        let collective_of = (waiting.is_collective != 0).then_some(waiting.team);
        let is_needed = |&other: &usize| match collective_of {
            Some(team) if team != group.name => group.job.network.is_none(),
            Some(_) if group.span.is_some() => holds_up(other, waiting.number),
            _ => true,
        };
        let ranks = waiting.awaited().filter(is_needed).collect();
        (is_stuck && waiting.is_choice == 0).then_some((rank, Need { ranks, collective_of }))
    };
    find(&heard.iter().filter_map(need_of).collect()).map(|cycle| describe(&cycle))
}

/// Ranks of which each needs the next, and the last the first.
///
/// Neighbours in a collective wait for each other in the ordinary course of things, so a cycle must have some other wait.
fn find(needs: &BTreeMap<usize, Need>) -> Option<Vec<usize>> {
    let is_deadlock = |cycle: &Vec<usize>| {
        let first = needs[&cycle[0]].collective_of;
        first.is_none() || cycle.iter().any(|rank| needs[rank].collective_of != first)
    };
    needs.keys().filter_map(|&start| shortest_through(start, needs)).find(is_deadlock)
}

fn shortest_through(start: usize, needs: &BTreeMap<usize, Need>) -> Option<Vec<usize>> {
    let (mut needed_by, mut next) = (BTreeMap::new(), VecDeque::from([start]));
    while let Some(rank) = next.pop_front() {
        for &needed in needs.get(&rank).iter().flat_map(|need| &need.ranks).filter(|&&needed| needed != rank)
        {
            if needed == start {
                let mut cycle =
                    Vec::from_iter(std::iter::successors(Some(rank), |rank| needed_by.get(rank).copied()));
                cycle.reverse();
                return Some(cycle);
            }
            needed_by.entry(needed).or_insert_with(|| {
                next.push_back(needed);
                rank
            });
        }
    }
    None
}

fn describe(cycle: &[usize]) -> String {
    let chain = Vec::from_iter(cycle[1..].iter().chain(&cycle[..1]).map(|rank| format!("rank {rank}")));
    let (first, chain) = (cycle[0], chain.join(", which waits for "));
    format!("this is a deadlock, unless another thread ends it: rank {first} waits for {chain}")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cycle(waits: &[(usize, &[usize], Option<u64>)]) -> Option<Vec<usize>> {
        let needs = waits
            .iter()
            .map(|&(rank, ranks, team)| (rank, Need { ranks: ranks.into(), collective_of: team }));
        find(&needs.collect())
    }

    #[test]
    fn only_a_closed_chain_with_a_wait_outside_the_collective_counts() {
        assert_eq!(cycle(&[(0, &[1], None), (1, &[2], None), (3, &[3], None)]), None);
        assert_eq!(cycle(&[(0, &[1], Some(7)), (1, &[0, 2], Some(7))]), None);
        assert_eq!(cycle(&[(0, &[1], Some(7)), (1, &[0], Some(8))]), Some(vec![0, 1]));
        let ring =
            cycle(&[(0, &[4], None), (2, &[3], None), (3, &[9, 4], Some(7)), (4, &[2], None)]).unwrap();
        assert!(
            describe(&ring)
                .ends_with("rank 2 waits for rank 3, which waits for rank 4, which waits for rank 2")
        );
    }
}
