//! Finding out who holds up a wait, and what they are doing instead.
//!
//! A rank reads about its own node in shared memory. About another it asks one rank there, whose progress thread
//! answers for the whole node. It never blocks: the wait goes on, and looks again as answers come.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use crate::base::error::list_ranks;
use crate::base::label::WORLD;
use crate::base::status::Purpose;
use crate::group::Group;
use crate::net::{Frame, Network, Token};
use crate::progress::Awaited;
use crate::shm::{Account, Waiting};

/// A question goes by way of other nodes. If no answer at all comes for the first of these times, a rank on the way may be
/// stopped, and some on the node itself are asked directly. After the second the inquiry ends.
const PATIENCE: [Duration; 2] = [Duration::from_millis(150), Duration::from_secs(1)];
const STAND_INS: usize = 3;

/// More bytes than a question takes.
const SOME_DATA: u64 = 4096;

/// One rank reports, but all may time out. Those ask every node only in a team of so few ranks, and in a larger one
/// follow the chain of waits, which is as long as the tree is deep.
const MOST_RANKS_FOR_ALL_TO_ASK: usize = 128;

const MOST_RANKS_DESCRIBED: usize = 256;
const MOST_LINES: usize = 12;

pub(super) struct Findings {
    /// The ranks that the wait is for, within the team. In a collective, those that have not arrived.
    pub(super) missing: Vec<usize>,
    /// What those are doing, and the ranks that they wait for in turn.
    pub(super) doings: Vec<String>,
}

/// One round of questions.
pub(super) struct Inquiry<'a> {
    group: &'a Group,
    purpose: Purpose,
    /// The number under which answers are kept.
    ticket: Option<(&'a Network, Token)>,
    /// When it last asked a new node or had an answer.
    active_at: Instant,
    /// For each node that has been asked: who has been directly, and how many bytes had crossed by then.
    asked: BTreeMap<u32, (Vec<usize>, u64)>,
    /// What has been heard, and who has been looked for in vain. These ranks count within the job.
    pub(super) accounts: BTreeMap<usize, Account>,
    wanted: Vec<usize>,
}

impl Drop for Inquiry<'_> {
    fn drop(&mut self) {
        self.ticket.inspect(|(network, inquiry)| network.lock().close_inquiry(*inquiry));
    }
}

impl<'a> Inquiry<'a> {
    pub(super) fn new(group: &'a Group, purpose: Purpose) -> Self {
        let ticket = group.job.network.as_deref().map(|network| (network, network.lock().open_inquiry()));
        let (asked, accounts, wanted) = Default::default();
        Self { group, purpose, ticket, active_at: Instant::now(), asked, accounts, wanted }
    }

    fn listen(&mut self) {
        let Some((network, inquiry)) = self.ticket else { return };
        for account in network.lock().answers(inquiry).drain(..) {
            // A rank that has dropped the team knows less than one that has not.
            let known = self.accounts.entry(account.rank as usize).or_insert(account);
            (known.collectives, self.active_at) =
                (known.collectives.min(account.collectives), Instant::now());
        }
    }

    /// Asks about every rank of the job, and says whether there is no more to be heard.
    pub(super) fn survey(&mut self) -> bool {
        self.listen();
        // Members first, since only they can tell who has called the team's collectives.
        let (group, job) = (self.group, &self.group.job);
        group
            .members
            .iter()
            .copied()
            .chain(0..job.node.job_size())
            .for_each(|rank| _ = self.account_of(rank));
        !self.ask()
    }

    /// Asks only about the ranks that hold up the wait, and returns what was found once there is no more to be heard.
    pub(super) fn follow(&mut self, awaited: &Awaited) -> Option<Findings> {
        self.listen();
        let findings = self.findings(awaited);
        (!self.ask()).then_some(findings)
    }

    pub(super) fn findings(&mut self, awaited: &Awaited) -> Findings {
        let group = self.group;
        let missing = match awaited {
            Awaited::Collective(neighbours, number) if group.span.is_some() => self.late(neighbours, *number),
            _ => match awaited.ranks() {
                Some(ranks) if !ranks.is_empty() => ranks.into(),
                _ => (0..group.size()).filter(|&rank| rank != group.rank).collect(),
            },
        };
        Findings { doings: self.doings(&missing), missing }
    }

    fn account_of(&mut self, rank: usize) -> Option<Account> {
        let job = &self.group.job;
        if let Entry::Vacant(vacant) = self.accounts.entry(rank) {
            match self.ticket.filter(|_| !job.is_on_node(rank)) {
                None => _ = vacant.insert(job.node.account_of(rank)),
                Some((network, _)) if network.lock().has_ended(rank).is_some() => {
                    vacant.insert(Account {
                        rank: rank as u32,
                        is_gone: 1,
                        collectives: u64::MAX,
                        ..Account::zeroed()
                    });
                }
                Some(_) => self.wanted.push(rank),
            }
        }
        self.accounts.get(&rank).copied()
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
            let is_asked = group.size() <= MOST_RANKS_FOR_ALL_TO_ASK || self.accounts.contains_key(&in_job);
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
                        if waiting.has(Waiting::COLLECTIVE) && waiting.team == group.name =>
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
        let mut next = VecDeque::from_iter(missing.iter().map(|&rank| group.members[rank]));
        let mut seen = BTreeSet::from([group.job.rank]);
        let mut parties: Vec<(String, Vec<usize>, Option<Account>)> = Vec::new();
        while let Some(rank) = next.pop_front().filter(|_| seen.len() <= MOST_RANKS_DESCRIBED) {
            if seen.insert(rank) {
                let account = self.account_of(rank);
                next.extend(account.iter().flat_map(|account| account.waiting.awaited()));
                let doing = account.map_or_else(|| self.silence(rank), |it| self.doing(&it));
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
        parties.into_iter().take(MOST_LINES).map(line).chain(rest).collect()
    }

    fn doing(&self, account: &Account) -> String {
        let waiting = &account.waiting;
        let team = if waiting.team == self.group.name { "" } else { " in another team" };
        let call = format!("in {}{}{team}", waiting.operation, waiting.site);
        let mut first = Vec::from_iter(waiting.awaited());
        first.sort_unstable();
        match (account.is_gone != 0, account.is_stopped != 0, waiting.operation.is_empty()) {
            (true, ..) => "gone".into(),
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

    fn bytes_moved(&self, rank: usize) -> u64 {
        let Some((network, _)) = self.ticket else { return 0 };
        let locked = network.lock();
        network.placement.ranks_beside(rank).map(|peer| locked.bytes_moved(peer)).sum()
    }

    /// What to say of a rank whose node has not answered. An answer waits behind the data that was sent before it.
    fn silence(&self, rank: usize) -> String {
        let before = self.asked.get(&self.group.job.node_of(rank)).map_or(u64::MAX, |asked| asked.1);
        match self.bytes_moved(rank).saturating_sub(before) {
            SOME_DATA.. => "on a node that data is still moving to or from".into(),
            _ => "silent: nothing on that node answers".into(),
        }
    }

    /// Asks about the ranks that were looked for in vain, and says whether an answer may yet come.
    fn ask(&mut self) -> bool {
        let (group, mut nodes) = (self.group, BTreeSet::new());
        let Some((network, inquiry)) = self.ticket else { return false };
        let (from, team) = (group.job.rank as u64, group.span.as_ref().map_or(WORLD, |span| span.id));
        let purpose = self.purpose as u64;
        let frame = |to: usize| Frame::Inquire { to: to as u64, from, inquiry, team, purpose };
        for rank in
            std::mem::take(&mut self.wanted).into_iter().filter(|&it| nodes.insert(group.job.node_of(it)))
        {
            let bytes = self.bytes_moved(rank);
            let (mut locked, node) = (network.lock(), group.job.node_of(rank));
            let Some((stand_ins, _)) = self.asked.get_mut(&node) else {
                self.asked.insert(node, (Vec::new(), bytes));
                self.active_at = Instant::now();
                locked.route(rank, frame(rank), Vec::new());
                continue;
            };
            stand_ins.retain(|&other| locked.has_ended(other).is_none());
            if self.active_at.elapsed() >= PATIENCE[0] && stand_ins.len() < STAND_INS {
                let is_new = |other: &usize| !stand_ins.contains(other) && locked.has_ended(*other).is_none();
                let mut others = Vec::from_iter(network.placement.ranks_beside(rank).filter(is_new));
                others.sort_by_cached_key(|other| !group.members.contains(other));
                for other in others.into_iter().take(STAND_INS - stand_ins.len()) {
                    stand_ins.push(other);
                    locked.tell(other, frame(other));
                }
            }
        }
        !nodes.is_empty() && self.active_at.elapsed() < PATIENCE[1]
    }
}
