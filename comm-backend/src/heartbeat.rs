//! Notices dead peers and silent networks for a link that cannot: MPI, or UCX on its UD transport.
//!
//! Beats sent through that main link could not tell either from a peer that is only stopped. A kernel can, so each
//! peer also gets an idle connection of the TCP link. That may run on another network, so a peer that it loses
//! counts as lost only if it answers no ping through the main link either.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::internal::{Addresses, Head, Link, Loss, Sink, warn};

/// A busy rank checks once in this many polls, since that costs a system call.
const POLLS_PER_CHECK: u32 = 1024;

/// A rank that rests checks this often.
const BETWEEN_CHECKS: Duration = Duration::from_millis(10);

/// A longer gap between checks means that this rank was stopped, which must not count against a peer.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// How long a peer whose connection has closed gets to answer. Its last messages come in meanwhile.
const AFTER_CLOSE: Duration = Duration::from_millis(300);

/// The only two frames. Each end says hello once, and goodbye if its main link ends in good order.
const HELLO: Head = [0; 6];
const GOODBYE: Head = [1; 6];

/// What a [`Heartbeat`] needs of the main link.
pub trait Ping {
    /// Sends something that only a live peer answers.
    fn ping(&mut self, peer: usize);

    /// Whether that answer has yet to come.
    fn awaits_answer(&self, peer: usize) -> bool;
}

/// Watches the peers of a main link through a second link.
pub struct Heartbeat {
    /// `None` once it has failed, which the job can do without.
    link: Option<Box<dyn Link>>,
    rank: usize,
    timeout: Duration,
    events: Events,
    /// For how long this rank has been checking. The times below are on this clock.
    age: Duration,
    /// The peers that have been sent a hello, and when.
    called: BTreeMap<usize, Duration>,
    /// The peers that have been pinged, how they were lost, and when each must have answered.
    suspects: Vec<(usize, Loss, Duration)>,
    /// Whether a live peer's port has refused a call, as behind a firewall. Refusals then show nothing.
    is_firewalled: bool,
    expects_ends: bool,
    polls_until_check: u32,
    last_check: Instant,
}

#[derive(Default)]
struct Events {
    /// The peers that are due a hello, unless they have had one.
    to_call: Vec<usize>,
    /// The last frame from each peer.
    heard: BTreeMap<usize, Head>,
    losses: Vec<(usize, Loss)>,
    has_connected: bool,
}

impl Sink for Events {
    fn place(&mut self, from: usize, head: &Head, len: usize) -> Option<NonNull<u8>> {
        self.to_call.push(from);
        self.heard.insert(from, *head);
        (len == 0).then(NonNull::dangling)
    }

    fn landed(&mut self, _: usize) {
        self.has_connected = true;
    }

    fn done(&mut self, _: u64) {
        self.has_connected = true;
    }

    fn lost(&mut self, peer: usize, loss: Loss) {
        self.losses.push((peer, loss));
    }
}

impl std::fmt::Debug for Heartbeat {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Heartbeat").field("rank", &self.rank).finish_non_exhaustive()
    }
}

fn say(link: &mut dyn Link, peer: usize, head: &Head) {
    // SAFETY: there is no body.
    unsafe { link.send(peer, head, NonNull::slice_from_raw_parts(NonNull::dangling(), 0), 0) };
}

impl Heartbeat {
    /// Takes over a link that has just been opened. `timeout` is `UNICOMM_LINK_TIMEOUT`.
    pub fn new(link: Box<dyn Link>, rank: usize, timeout: Duration) -> Self {
        Self {
            link: Some(link),
            rank,
            timeout,
            events: Events::default(),
            age: Duration::ZERO,
            called: BTreeMap::new(),
            suspects: Vec::new(),
            is_firewalled: false,
            expects_ends: false,
            polls_until_check: 0,
            last_check: Instant::now(),
        }
    }

    /// The endpoint address of its link.
    pub fn address(&self) -> Vec<u8> {
        self.link.as_ref().map(|link| link.address()).unwrap_or_default()
    }

    /// Hands over the ranks' [`address`](Self::address)es.
    pub fn start(&mut self, addresses: Addresses) -> Result<()> {
        self.link.as_mut().map_or(Ok(()), |link| link.start(addresses))
    }

    /// Watches `peer` from the next check on.
    pub fn watch(&mut self, peer: usize) {
        self.events.to_call.push(peer);
        self.polls_until_check = 0;
    }

    /// From now on a peer may end in good order at any time, and it owes no goodbye unless it has said hello.
    pub fn expect_ends(&mut self) {
        self.expects_ends = true;
    }

    /// Call it before a sleep. Gives the longest that this may last.
    pub fn rest(&mut self) -> Duration {
        if self.last_check.elapsed() >= BETWEEN_CHECKS {
            self.polls_until_check = 0;
        }
        LONGEST_GAP
    }

    /// Call it at every poll of the main link. Gives a peer that is lost: [`Loss::Closed`] if its process has
    /// ended, [`Loss::Reset`] if it seems to have, and otherwise [`Loss::Broken`].
    #[inline]
    pub fn poll(&mut self, main: &mut impl Ping) -> Option<(usize, Loss)> {
        self.polls_until_check = self.polls_until_check.saturating_sub(1);
        if self.polls_until_check > 0 { None } else { self.check(main) }
    }

    #[cold]
    fn check(&mut self, main: &mut dyn Ping) -> Option<(usize, Loss)> {
        let last_check = std::mem::replace(&mut self.last_check, Instant::now());
        self.age += (self.last_check - last_check).min(LONGEST_GAP);
        // What moved may be a step of a handshake, whose next step should not wait.
        self.polls_until_check = if self.listen() { 0 } else { POLLS_PER_CHECK };
        while let Some((peer, loss)) = self.events.losses.pop() {
            if let Some(deadline) = self.deadline_after(peer, &loss) {
                main.ping(peer);
                self.suspects.push((peer, loss, deadline));
            }
        }
        for (_, loss, _) in self.suspects.extract_if(.., |(peer, ..)| !main.awaits_answer(*peer)) {
            self.is_firewalled |= matches!(loss, Loss::Refused(_));
        }
        let overdue = self.suspects.extract_if(.., |(.., deadline)| *deadline <= self.age).next();
        overdue.map(|(peer, loss, _)| match loss {
            Loss::Closed => (peer, Loss::Closed),
            Loss::Reset | Loss::Refused(_) => (peer, Loss::Reset),
            Loss::Broken(how) => (peer, Loss::Broken(how + ", and the link itself does not reach it")),
            Loss::Unreachable(_) => {
                let how = format!("nothing has reached it in {:?} (UNICOMM_LINK_TIMEOUT)", self.timeout);
                (peer, Loss::Broken(how))
            }
        })
    }

    /// Calls the peers that are new, takes in what has happened, and says whether that was anything.
    fn listen(&mut self) -> bool {
        let to_call = std::mem::take(&mut self.events.to_call);
        let Some(link) = &mut self.link else { return false };
        for peer in to_call {
            self.called.entry(peer).or_insert_with(|| {
                say(&mut **link, peer, &HELLO);
                self.age
            });
        }
        link.poll(&mut self.events).unwrap_or_else(|error| {
            warn(format_args!(
                "rank {} may miss dead peers and silent networks from now on: {error}",
                self.rank
            ));
            self.link = None;
            false
        })
    }

    /// When a peer that the second link has lost must have answered a ping. `None` if that loss shows nothing.
    fn deadline_after(&self, peer: usize, loss: &Loss) -> Option<Duration> {
        let soon = self.age + self.timeout / 10;
        match (loss, self.events.heard.get(&peer)) {
            (_, Some(&GOODBYE)) => None,
            (Loss::Broken(_), _) => Some(soon),
            (_, None) if self.expects_ends => None,
            (Loss::Closed | Loss::Reset, _) => Some(self.age + AFTER_CLOSE),
            (Loss::Refused(_), _) => (!self.is_firewalled).then_some(soon),
            // Behind a firewall that drops every call, a peer that is only stopped would look the same. A short
            // outage can make a call fail early.
            (Loss::Unreachable(_), _) => {
                let called = self.called.get(&peer).filter(|_| self.events.has_connected)?;
                Some(soon.max(*called + self.timeout))
            }
        }
    }

    /// Tells the peers that this rank's end is no death.
    pub fn end(mut self) {
        if let Some(link) = &mut self.link {
            self.called.keys().for_each(|&peer| say(&mut **link, peer, &GOODBYE));
        }
    }
}
