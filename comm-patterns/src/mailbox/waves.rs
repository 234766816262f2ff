//! Sums over all ranks, called *waves*, whose messages the mailbox carries itself so that they can share those of batches.
//!
//! The ranks of each node add up along a tree. Its root takes part in a recursive doubling, and passes the result down.
//! In a team on one node, all ranks take part in that.

use comm_core::Team;

/// The children of a rank in its node's tree.
const FAN_IN: usize = 8;

#[derive(Clone, Copy)]
enum Step {
    Send(usize),
    /// Adds the sum that comes from this rank.
    Add(usize),
    /// Takes the result from this rank.
    Replace(usize),
}

pub(super) struct Waves {
    steps: Vec<Step>,
    /// The next step, if a wave is running.
    next: Option<usize>,
    sum: i64,
    /// The sums that have come, with their senders, oldest first. A rank sends another at most one in each wave.
    arrived: Vec<(usize, i64)>,
}

/// What a wave needs of its caller, or has for it.
pub(super) enum Event {
    Send { to: usize, sum: i64 },
    Done(i64),
}

impl Waves {
    pub(super) fn new(team: &Team) -> Self {
        let (me, topology) = (team.rank(), team.topology());
        let (tree, roots) = match topology.node_count() {
            1 => (&[me][..], topology.ranks_on(0).to_vec()),
            count => {
                let roots = (0..count).map(|node| topology.ranks_on(node)[0]).collect();
                (topology.ranks_on(topology.node()), roots)
            }
        };
        let place_in = |ranks: &[usize]| ranks.iter().position(|&rank| rank == me);
        let place = place_in(tree).expect("a rank is on its own node");
        let mut children = Vec::from_iter(tree.iter().skip(FAN_IN * place + 1).take(FAN_IN).copied());
        // Each root past a power of two is the child of another.
        let doubling = 1 << roots.len().ilog2();
        let with_parent = |parent| vec![Step::Send(parent), Step::Replace(parent)];
        let middle = match place_in(&roots) {
            None => with_parent(tree[(place - 1) / FAN_IN]),
            Some(root) if root >= doubling => with_parent(roots[root - doubling]),
            Some(root) => {
                children.extend(roots.get(root + doubling));
                let partners = (0..doubling.ilog2()).map(|bit| roots[root ^ 1 << bit]);
                partners.flat_map(|partner| [Step::Send(partner), Step::Add(partner)]).collect()
            }
        };
        let (up, down) = (children.iter().copied().map(Step::Add), children.iter().copied().map(Step::Send));
        Self { steps: up.chain(middle).chain(down.rev()).collect(), next: None, sum: 0, arrived: Vec::new() }
    }

    pub(super) fn is_running(&self) -> bool {
        self.next.is_some()
    }

    /// Whether a wave that began now would send to `rank` at once.
    pub(super) fn would_begin_with(&self, rank: usize) -> bool {
        !self.is_running() && matches!(self.steps.first(), Some(&Step::Send(to)) if to == rank)
    }

    /// The rank that the running wave waits for.
    pub(super) fn awaited(&self) -> Option<usize> {
        match *self.steps.get(self.next?)? {
            Step::Add(from) | Step::Replace(from) => Some(from),
            Step::Send(_) => None,
        }
    }

    pub(super) fn begin(&mut self, own: i64) {
        (self.next, self.sum) = (Some(0), own);
    }

    pub(super) fn arrive(&mut self, from: usize, sum: i64) {
        self.arrived.push((from, sum));
    }

    /// Goes on with the running wave, as far as the sums that have come allow.
    pub(super) fn advance(&mut self) -> Option<Event> {
        loop {
            let next = self.next?;
            let mut take = |from| {
                let index = self.arrived.iter().position(|&(sender, _)| sender == from)?;
                Some(self.arrived.remove(index).1)
            };
            match self.steps.get(next) {
                Some(&Step::Add(from)) => self.sum += take(from)?,
                Some(&Step::Replace(from)) => self.sum = take(from)?,
                Some(&Step::Send(to)) => {
                    self.next = Some(next + 1);
                    return Some(Event::Send { to, sum: self.sum });
                }
                None => {
                    self.next = None;
                    return Some(Event::Done(self.sum));
                }
            }
            self.next = Some(next + 1);
        }
    }
}
