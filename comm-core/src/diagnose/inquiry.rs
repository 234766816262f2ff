//! Gathering the accounts of ranks, from which a report, a timeout and the proof of a deadlock are all made.
//!
//! A rank reads about its own node in shared memory. About another it asks one rank there, whose progress thread
//! answers for the whole node. It never blocks: the wait goes on, and looks again as answers come.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use bytemuck::Zeroable;

use crate::base::status::{Account, Purpose};
use crate::group::Group;
use crate::net::{Frame, Network, Token};

/// A question goes by way of other nodes. If no answer at all comes for the first of these times, a rank on the way may be
/// stopped, and some on the node itself are asked directly. After the second the inquiry ends.
const PATIENCE: [Duration; 2] = [Duration::from_millis(150), Duration::from_secs(1)];
const STAND_INS: usize = 3;

/// If the whole network is slow, many ranks inquire at once and none gets answers. So that they do not all connect to every node,
/// only so many nodes are asked directly until one answers that way first.
const MOST_TRIED: usize = 3;

/// By rank in the job. `None` if its node has not answered.
pub(super) type Accounts = BTreeMap<usize, Option<Account>>;

/// One round of questions.
pub(super) struct Inquiry<'a> {
    group: &'a Group,
    pub(super) purpose: Purpose,
    /// The numbers under which answers are kept: those by way of other nodes, and the direct ones.
    ticket: Option<(&'a Network, [Token; 2])>,
    /// How many more nodes may be asked directly.
    tries_left: usize,
    /// When it is to begin, and then when it last asked a new node or had an answer.
    active_at: Instant,
    /// The nodes that have been asked, each with the ranks that have been directly.
    asked: BTreeMap<u32, BTreeSet<usize>>,
    pub(super) accounts: Accounts,
}

impl Drop for Inquiry<'_> {
    fn drop(&mut self) {
        self.ticket
            .inspect(|(network, tokens)| tokens.iter().for_each(|&it| network.lock().close_inquiry(it)));
    }
}

impl<'a> Inquiry<'a> {
    pub(super) fn new(group: &'a Group, purpose: Purpose, delay: Duration) -> Self {
        let ticket = group
            .job
            .network
            .as_deref()
            .map(|network| (network, [(); 2].map(|()| network.lock().open_inquiry())));
        let (asked, accounts) = Default::default();
        Self {
            group,
            purpose,
            ticket,
            tries_left: MOST_TRIED,
            active_at: Instant::now() + delay,
            asked,
            accounts,
        }
    }

    /// Asks about the `first` ranks, and those that they wait for in turn, up to `most` in all. Says whether there is no
    /// more to be heard.
    pub(super) fn gather(&mut self, first: impl Iterator<Item = usize>, most: usize) -> bool {
        if Instant::now() < self.active_at {
            return false;
        }
        let answers = self.ticket.map(|(network, tokens)| {
            let mut locked = network.lock();
            tokens.map(|it| locked.take_answers(it))
        });
        let [routed, direct] = answers.unwrap_or_default();
        for (account, is_direct) in
            routed.into_iter().map(|it| (it, false)).chain(direct.into_iter().map(|it| (it, true)))
        {
            let known = self.accounts.entry(account.rank as usize).or_default();
            if is_direct && known.is_none() {
                self.tries_left = usize::MAX;
            }
            // A rank that has dropped the team knows less than one that has not.
            let known = known.get_or_insert(account);
            (known.collectives, self.active_at) =
                (known.collectives.min(account.collectives), Instant::now());
        }
        let (mut next, mut seen, mut wanted) = (VecDeque::from_iter(first), BTreeSet::new(), BTreeMap::new());
        while let Some(rank) = next.pop_front().filter(|_| seen.len() < most) {
            match seen.insert(rank).then(|| self.account_of(rank)) {
                Some(Some(account)) => next.extend(account.waiting.awaited()),
                Some(None) => wanted.entry(self.group.job.node_of(rank)).or_insert_with(Vec::new).push(rank),
                None => {}
            }
        }
        // Ranks that inquire together begin with different nodes.
        let own = self.group.job.node_of(self.group.job.rank);
        wanted.range(own..).chain(wanted.range(..own)).for_each(|(&node, ranks)| self.ask(node, ranks));
        wanted.is_empty() || self.active_at.elapsed() >= PATIENCE[1]
    }

    fn account_of(&mut self, rank: usize) -> Option<Account> {
        let (group, job, known) = (self.group, &self.group.job, self.accounts.entry(rank).or_default());
        if known.is_none() && job.is_on_node(rank) {
            let mut on_node = group.topology.neighbours().iter();
            let member = on_node.position(|&it| group.members[it] == rank).map(|it| group.segment.member(it));
            let collectives = member.map_or(u64::MAX, |member| member.record.called.load(Relaxed));
            *known = Some(Account { collectives, ..job.node.account_of(rank) });
        } else if known.is_none() && job.has_exited(rank) {
            *known = Some(Account { is_gone: 1, collectives: u64::MAX, ..Account::zeroed() });
        }
        *known
    }

    /// The `wanted` ranks are on `node`. The first of them are asked first.
    fn ask(&mut self, node: u32, wanted: &[usize]) {
        let Some((network, [routed, direct])) = self.ticket else { return };
        let (from, team, purpose) = (self.group.job.rank as u64, self.group.name, self.purpose as u64);
        let frame = |to: usize, inquiry| Frame::Inquire { to: to as u64, from, inquiry, team, purpose };
        let mut locked = network.lock();
        let Some(asked) = self.asked.get_mut(&node) else {
            (_, self.active_at) = (self.asked.insert(node, BTreeSet::new()), Instant::now());
            return locked.route(wanted[0], frame(wanted[0], routed), Vec::new());
        };
        asked.retain(|&rank| locked.is_left(rank));
        for rank in wanted.iter().copied().chain(network.placement.ranks_beside(wanted[0])) {
            let is_refused = asked.is_empty() && self.tries_left == 0;
            if self.active_at.elapsed() < PATIENCE[0] || asked.len() == STAND_INS || is_refused {
                break;
            } else if locked.is_left(rank) && asked.insert(rank) {
                self.tries_left -= usize::from(asked.len() == 1);
                locked.tell(rank, frame(rank, direct));
            }
        }
    }
}
