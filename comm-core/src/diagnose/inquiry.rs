//! Finding out who holds up a wait, and what they are doing instead.
//!
//! A rank reads about its own node in shared memory. About another it asks one rank there, whose progress thread
//! answers for the whole node. It never blocks: the wait goes on, and looks again as answers come.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::cycle;
use crate::base::error::list_ranks;
use crate::base::exit_state::ExitState;
use crate::base::label::WORLD;
use crate::group::Group;
use crate::net::{Frame, Network, Token};
use crate::progress::Awaited;
use crate::shm::Account;

/// If the rank that was asked is silent for the first of these, it may be stopped, and some more on its node
/// are asked. After the second the node counts as silent.
const PATIENCE: [Duration; 2] = [Duration::from_millis(150), Duration::from_secs(1)];
const STAND_INS: usize = 3;
const MOST_NEW_NODES: usize = 64;
const LONGEST: Duration = Duration::from_secs(5);

/// One rank reports, but all may time out. Those ask every node only in a team of so few ranks, and in a larger one
/// follow the chain of waits, which is as long as the tree is deep.
const MOST_RANKS_FOR_ALL_TO_ASK: usize = 128;

const MOST_RANKS_DESCRIBED: usize = 256;
const MOST_LINES: usize = 12;

/// A number under which answers are kept, until this is dropped.
pub(super) struct Ticket<'a>(pub(super) &'a Network, pub(super) Token);

impl<'a> Ticket<'a> {
    pub(super) fn new(network: &'a Network) -> Self {
        Self(network, network.lock().open_inquiry())
    }
}

impl Drop for Ticket<'_> {
    fn drop(&mut self) {
        self.0.lock().close_inquiry(self.1);
    }
}

pub(super) struct Findings {
    /// The ranks that the wait is for, within the team. In a collective, those that have not arrived.
    pub(super) missing: Vec<usize>,
    /// What those are doing, and the ranks that they wait for in turn; and last, any deadlock among them.
    pub(super) doings: Vec<String>,
}

pub(super) struct Inquiry<'a> {
    group: &'a Group,
    ticket: Option<Ticket<'a>>,
    asks_all_nodes: bool,
    began: Instant,
    /// When each node was first asked, and whether its stand-ins have been.
    asked: BTreeMap<u32, (Instant, bool)>,
    /// What has been heard, and who has been looked for in vain. These ranks count within the job.
    accounts: BTreeMap<usize, Account>,
    wanted: Vec<usize>,
}

impl<'a> Inquiry<'a> {
    pub(super) fn new(group: &'a Group, is_only_one: bool) -> Self {
        Self {
            group,
            ticket: group.job.network.as_deref().map(Ticket::new),
            asks_all_nodes: is_only_one || group.size() <= MOST_RANKS_FOR_ALL_TO_ASK,
            began: Instant::now(),
            asked: BTreeMap::new(),
            accounts: BTreeMap::new(),
            wanted: Vec::new(),
        }
    }

    /// Returns what was found, once there is no more to be heard.
    pub(super) fn advance(&mut self, awaited: &Awaited) -> Option<Findings> {
        if let Some(Ticket(network, inquiry)) = self.ticket {
            for account in network.lock().answers(inquiry).accounts.drain(..) {
                // A rank that has dropped the team knows less than one that has not.
                let known = self.accounts.entry(account.rank as usize).or_insert(account);
                known.collectives = known.collectives.min(account.collectives);
            }
        }
        let group = self.group;
        let missing = match awaited {
            Awaited::Collective(neighbours, number) if group.span.is_some() => self.late(neighbours, *number),
            _ => match awaited.ranks() {
                Some(ranks) if !ranks.is_empty() => ranks.into(),
                _ => (0..group.size()).filter(|&rank| rank != group.rank).collect(),
            },
        };
        let doings = self.doings(&missing);
        (!self.ask() || self.began.elapsed() >= LONGEST).then_some(Findings { missing, doings })
    }

    fn account_of(&mut self, rank: usize) -> Option<Account> {
        if self.group.job.is_on_node(rank) {
            return Some(self.group.job.node.account_of(rank));
        }
        let account = self.accounts.get(&rank).copied();
        self.wanted.extend(account.is_none().then_some(rank));
        account
    }

    /// Who holds up collective `number` of a team on several nodes, in which this rank waits for `neighbours`.
    fn late(&mut self, neighbours: &[usize], number: u64) -> Vec<usize> {
        let group = self.group;
        let ends = self.ends_of_chains(neighbours);
        let mut is_late = |rank: usize| {
            let in_job = group.members[rank];
            if !group.is_remote(rank) {
                let called = group.segment.member(group.local_rank_of(rank)).record.called.load(Relaxed);
                return called < number || ends.get(&in_job) == Some(&true);
            }
            let is_asked = self.asks_all_nodes || self.accounts.contains_key(&in_job);
            ends.get(&in_job) == Some(&true)
                || is_asked && self.account_of(in_job).is_none_or(|account| account.collectives < number)
        };
        let mut late = Vec::from_iter((0..group.size()).filter(|&rank| is_late(rank)));
        // All have called it, so some rank has started it in a scope and turned away, or is slow inside it.
        if late.is_empty() {
            late.extend((0..group.size()).filter(|&rank| ends.contains_key(&group.members[rank])));
        }
        if late.is_empty() { neighbours.into() } else { late }
    }

    /// Follows the waits in this team's collectives to the ranks of the job that are in none. With each comes
    /// whether it is stopped or silent.
    fn ends_of_chains(&mut self, neighbours: &[usize]) -> BTreeMap<usize, bool> {
        let (group, mut ends) = (self.group, BTreeMap::new());
        let mut next = Vec::from_iter(neighbours.iter().map(|&rank| group.members[rank]));
        let mut seen = BTreeSet::from([group.job.rank]);
        while let Some(rank) = next.pop() {
            if seen.insert(rank) {
                match self.account_of(rank).filter(|account| account.is_stopped == 0) {
                    Some(Account { waiting, .. })
                        if waiting.is_collective != 0 && waiting.team == group.name =>
                    {
                        next.extend(waiting.awaited());
                    }
                    account => _ = ends.insert(rank, account.is_none()),
                }
            }
        }
        ends
    }

    fn doings(&mut self, missing: &[usize]) -> Vec<String> {
        let group = self.group;
        let mut heard = BTreeMap::from([(group.job.rank, group.job.node.account_of(group.job.rank))]);
        let mut next = VecDeque::from_iter(missing.iter().map(|&rank| group.members[rank]));
        let mut seen = BTreeSet::from([group.job.rank]);
        let mut parties: Vec<(String, Vec<usize>, Option<Account>)> = Vec::new();
        while let Some(rank) = next.pop_front().filter(|_| seen.len() <= MOST_RANKS_DESCRIBED) {
            if seen.insert(rank) {
                let account = self.account_of(rank);
                next.extend(account.iter().flat_map(|account| account.waiting.awaited()));
                heard.extend(account.map(|account| (rank, account)));
                let doing =
                    account.map_or("silent: nothing on that node answers".into(), |it| self.doing(&it));
                match parties.iter_mut().find(|party| party.0 == doing) {
                    Some(party) => party.1.push(rank),
                    None => parties.push((doing, vec![rank], account)),
                }
            }
        }
        let is_cut_short = parties.len() > MOST_LINES || !next.is_empty();
        let line = |(doing, mut ranks, account): (String, Vec<usize>, Option<Account>)| {
            ranks.sort_unstable();
            let (names, verb) = (list_ranks(&ranks), if ranks.len() == 1 { "is" } else { "are" });
            match account.filter(|account| ranks.len() == 1 && account.process != 0) {
                Some(Account { process, host, .. }) => {
                    format!("{names} {verb} {doing} ({names} is process {process} on {host})")
                }
                None => format!("{names} {verb} {doing}"),
            }
        };
        let rest = is_cut_short.then(|| "more ranks are not shown".into());
        let deadlock = cycle::deadlock(group, &heard, self.began.elapsed());
        parties.into_iter().take(MOST_LINES).map(line).chain(rest).chain(deadlock).collect()
    }

    fn doing(&self, account: &Account) -> String {
        let waiting = &account.waiting;
        let team = if waiting.team == self.group.name { "" } else { " in another team" };
        let call = format!("in {}{}{team}", waiting.operation, waiting.site);
        let mut first = Vec::from_iter(waiting.awaited());
        first.sort_unstable();
        let exit_state = ExitState::from_code(account.exit_state);
        match (exit_state, account.is_stopped != 0, waiting.operation.is_empty()) {
            (Some(_), ..) => "gone".into(),
            (_, true, true) => "stopped".into(),
            (_, true, false) => format!("stopped {call}"),
            (_, false, true) => "outside unicomm, or in calls that do not wait".into(),
            _ => match waiting.count as usize - first.len() {
                _ if first.is_empty() => format!("{call}, waiting for any rank"),
                0 => format!("{call}, waiting for {}", list_ranks(&first)),
                more => format!("{call}, waiting for {} and {more} more", list_ranks(&first)),
            },
        }
    }

    /// Asks about the ranks that were looked for in vain, and says whether an answer may yet come.
    fn ask(&mut self) -> bool {
        let Some(Ticket(network, inquiry)) = self.ticket else { return false };
        let group = self.group;
        let frame = Frame::Inquire { inquiry, team: group.span.as_ref().map_or(WORLD, |span| span.id) };
        let (mut locked, mut is_open, mut new_nodes) = (network.lock(), false, 0);
        for rank in std::mem::take(&mut self.wanted) {
            let node = network.node_of[rank];
            let Some((then, has_asked_more)) = self.asked.get_mut(&node) else {
                if new_nodes < MOST_NEW_NODES {
                    self.asked.insert(node, (Instant::now(), false));
                    locked.tell(rank, frame);
                }
                (is_open, new_nodes) = (true, new_nodes + 1);
                continue;
            };
            is_open |= then.elapsed() < PATIENCE[1];
            if then.elapsed() >= PATIENCE[0] && !std::mem::replace(has_asked_more, true) {
                // Members first, since only they can tell who has called the team's collectives.
                let can_answer = |&other: &usize| other != rank && locked.loss_of(other).is_none();
                let mut others = Vec::from_iter(network.ranks_beside(rank).filter(can_answer));
                others.sort_by_cached_key(|other| group.members.contains(other));
                for &other in others.iter().rev().take(STAND_INS) {
                    locked.tell(other, frame);
                }
            }
        }
        is_open
    }
}
