//! Idle TCP connections by which a rank's death is told from a split of the network, in a job that keeps going.
//!
//! A process that dies with something unread resets its connections, and its ports then refuse calls. A firewall can do both to a
//! rank that lives. But nothing is ever unread on a lifeline, so the kernel closes it in good order, which no firewall does.
//! That is needed only if the dead rank's node has no survivor to say so.

use std::collections::{BTreeMap, BTreeSet};
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use super::{LockedLink, Network};
use crate::base::exit_state::{Exit, ExitState};
use crate::seam::link::{Head, Link, Loss, Sink};

/// A rank has a lifeline to so many on each side of it, spread evenly over the job. In a small job that is all others.
const EACH_SIDE: usize = 8;

/// How long `init` waits for them to connect, after which they do so in the background.
const PATIENCE: Duration = Duration::from_secs(2);
const BETWEEN_POLLS: Duration = Duration::from_millis(10);

/// A frame has one word. The first is this, and any other is an [`Exit`] that is to be logged when the lifeline ends.
const HELLO: u64 = 0;

pub(super) struct Lifelines {
    link: Box<dyn Link>,
    events: Events,
    polled_at: Instant,
}

#[derive(Default)]
struct Events {
    /// The peers that are not lost, and those of them whose hello has yet to leave.
    peers: BTreeSet<usize>,
    unsent: BTreeSet<usize>,
    heard: BTreeMap<usize, u64>,
    exits: Vec<u64>,
}

impl Sink for Events {
    fn place(&mut self, from: usize, head: &Head, len: usize) -> Option<NonNull<u8>> {
        let heard = self.heard.entry(from).or_insert(HELLO);
        *heard = if *heard == HELLO { head[0] } else { *heard };
        (len == 0).then(NonNull::dangling)
    }

    fn landed(&mut self, _: usize) {}

    fn done(&mut self, peer: u64) {
        self.unsent.remove(&(peer as usize));
    }

    fn lost(&mut self, peer: usize, loss: Loss) {
        self.peers.remove(&peer);
        self.exits.extend(match self.heard.remove(&peer) {
            Some(HELLO) => (loss == Loss::Closed).then(|| Exit::new(peer, ExitState::Died).pack()),
            said => said,
        });
    }
}

impl Lifelines {
    /// Each rank chooses those that choose it.
    pub(super) fn new(link: Box<dyn Link>, rank: usize, node_of: &[u32]) -> Self {
        let size = node_of.len();
        let steps = (1..=EACH_SIDE).map(|step| (step * size).div_ceil(2 * EACH_SIDE + 1));
        let peers = steps.flat_map(|step| [step, size - step]).map(|step| (rank + step) % size);
        let peers = peers.filter(|&peer| node_of[peer] != node_of[rank]).collect();
        let mut lifelines =
            Self { link, events: Events { peers, ..Events::default() }, polled_at: Instant::now() };
        lifelines.tell(HELLO, |_| true);
        lifelines
    }

    /// Tells each peer that is `chosen` of this rank's own exit, or that the peer has been given up.
    pub(super) fn tell(&mut self, word: u64, chosen: impl Fn(usize) -> bool) {
        let nothing = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
        for &peer in self.events.peers.iter().filter(|&&peer| chosen(peer)) {
            // SAFETY: there is no body.
            if !unsafe { self.link.send(peer, &[word, 0, 0, 0, 0, 0], nothing, peer as u64) } {
                self.events.unsent.insert(peer);
            }
        }
    }
}

impl Network {
    pub(crate) fn connect_lifelines(&self) {
        let (began, mut locked) = (Instant::now(), self.lock());
        let Some(Lifelines { link, events, .. }) = &mut locked.state.lifelines else { return };
        while began.elapsed() < PATIENCE
            && events
                .peers
                .iter()
                .any(|peer| events.unsent.contains(peer) || !events.heard.contains_key(peer))
        {
            if !link.poll(events).unwrap_or(false) {
                link.rest();
                std::thread::sleep(began.elapsed() / 16);
            }
        }
    }
}

impl LockedLink {
    /// If their link fails, there is only less evidence.
    pub(super) fn poll_lifelines(&mut self) {
        let size = self.state.peers.size;
        let Some(it) = self.state.lifelines.as_mut().filter(|it| it.polled_at.elapsed() >= BETWEEN_POLLS)
        else {
            return;
        };
        it.polled_at = Instant::now();
        it.link.rest();
        while it.link.poll(&mut it.events).unwrap_or(false) && it.polled_at.elapsed() < BETWEEN_POLLS {}
        let exits =
            std::mem::take(&mut it.events.exits).into_iter().filter_map(|word| Exit::unpack(word, size));
        exits.for_each(|exit| self.state.log_exit(exit));
    }
}
