//! The text of a report or a timeout: who holds up a wait, and what they are doing instead.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::inquiry::Accounts;
use crate::base::error::list_ranks;
use crate::base::label::WORLD;
use crate::base::status::{Account, Waiting};
use crate::group::Group;
use crate::progress::{Awaited, Waiter};

const MOST_RANKS_DESCRIBED: usize = 256;
const MOST_LINES: usize = 12;

/// The members that a wait is for. In a collective on several nodes, those that have not arrived.
pub(super) fn missing(group: &Group, awaited: &Awaited, accounts: &Accounts) -> Vec<usize> {
    let others = || (0..group.size()).filter(|&rank| rank != group.rank);
    let (Awaited::Collective(neighbours, number), Some(_)) = (awaited, &group.span) else {
        return awaited.ranks().filter(|it| !it.is_empty()).map_or_else(|| others().collect(), Vec::from);
    };
    let select = |test: &dyn Fn(usize, &Account) -> bool| {
        let passes = |rank| accounts.get(&rank).is_some_and(|it| it.as_ref().is_none_or(|it| test(rank, it)));
        Some(Vec::from_iter(others().filter(|&rank| passes(group.members[rank])))).filter(|it| !it.is_empty())
    };
    let is_inside = |it: &Account| it.waiting.has(Waiting::COLLECTIVE) && it.waiting.team == group.name;
    let inside = accounts.values().flatten().filter(|it| is_inside(it));
    let needed = BTreeSet::from_iter(inside.flat_map(|it| it.waiting.awaited()));
    select(&|_, it| it.is_stopped != 0 || it.collectives < *number)
        // All have called it, so some rank has started it in a scope and turned away, or is slow inside it.
        .or_else(|| select(&|rank, it| needed.contains(&rank) && !is_inside(it)))
        .unwrap_or_else(|| neighbours.clone())
}

/// Its ranks count within the job, as do those of the lines that follow it.
pub(super) fn headline(waiter: Waiter<'_>, waited: Duration, awaited: &Awaited, missing: &[usize]) -> String {
    let Waiter { group, operation, caller, .. } = waiter;
    let list = |ranks: BTreeSet<usize>| list_ranks(&Vec::from_iter(ranks));
    let whom = match awaited.ranks() {
        Some([_, ..]) => list(missing.iter().map(|&rank| group.members[rank]).collect()),
        _ => "any rank".into(),
    };
    let team = match group.name {
        WORLD => format!("the team of all {} ranks", group.size()),
        _ => format!("a team of the job's {}", list(group.members.iter().copied().collect())),
    };
    let (site, rank) = (caller.site(), group.job.rank);
    format!("{operation}{site} on rank {rank} has waited {waited:.1?} for {whom}, in {team}")
}

/// A line for each thing that the `missing` members are doing, and the ranks that they wait for in turn.
pub(super) fn doings(group: &Group, missing: &[usize], accounts: &Accounts) -> Vec<String> {
    let mut next = VecDeque::from_iter(missing.iter().map(|&rank| group.members[rank]));
    let (mut seen, mut parties) = (BTreeSet::from([group.job.rank]), Vec::<(String, Vec<usize>)>::new());
    while let Some(rank) = next.pop_front().filter(|_| seen.len() <= MOST_RANKS_DESCRIBED) {
        if let Some(account) = accounts.get(&rank).filter(|_| seen.insert(rank)) {
            next.extend(account.iter().flat_map(|account| account.waiting.awaited()));
            let doing = account.map_or(NO_ANSWER.into(), |account| doing(group, &account));
            match parties.iter_mut().find(|party| party.0 == doing) {
                Some(party) => party.1.push(rank),
                None => parties.push((doing, vec![rank])),
            }
        }
    }
    let rest = (parties.len() > MOST_LINES || !next.is_empty()).then(|| "more ranks are not shown".into());
    let line = |(doing, mut ranks): (String, Vec<usize>)| {
        ranks.sort_unstable();
        match (list_ranks(&ranks), ranks.len(), accounts[&ranks[0]]) {
            (name, 1, Some(Account { process: process @ 1.., host, .. })) => {
                format!("{name} is {doing} ({name} is process {process} on {host})")
            }
            (names, count, _) => format!("{names} {} {doing}", if count == 1 { "is" } else { "are" }),
        }
    };
    parties.into_iter().take(MOST_LINES).map(line).chain(rest).collect()
}

/// An answer waits behind the data that was sent before it, on any part of its way, so its lack shows no fault.
const NO_ANSWER: &str =
    "not heard from: that node is cut off or stopped, or its answer is held up behind data";

fn doing(group: &Group, Account { waiting, is_gone, is_stopped, .. }: &Account) -> String {
    let team = if waiting.team == group.name { "" } else { " in another team" };
    let call = format!("in {}{}{team}", waiting.operation, waiting.site);
    let first = Vec::from_iter(BTreeSet::from_iter(waiting.awaited()));
    match (is_gone, is_stopped, waiting.operation.is_empty(), waiting.count as usize - first.len()) {
        (1.., ..) => "gone".into(),
        (_, 1.., true, _) => "stopped".into(),
        (_, 1.., false, _) => format!("stopped {call}"),
        (.., true, _) => "outside unicomm, or in calls that do not wait".into(),
        _ if first.is_empty() => format!("{call}, waiting for any rank"),
        (.., 0) => format!("{call}, waiting for {}", list_ranks(&first)),
        (.., more) => format!("{call}, waiting for {} and {more} more", list_ranks(&first)),
    }
}
