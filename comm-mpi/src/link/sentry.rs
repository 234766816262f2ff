//! Notices a silent network, which MPI does not.
//!
//! Beats sent through MPI could not tell that from a peer that is only stopped. A link of another kind can,
//! so peers that are met also get a connection there, which carries one empty frame. That link may run on
//! another network than MPI, so a peer that it loses is cut off only if it answers no ping through MPI either.

use std::ptr::NonNull;
use std::time::{Duration, Instant};

use comm_core::Result;
use comm_core::internal::{Head, Link, Loss, Sink};

use super::channel::Channel;

/// A busy rank makes a round once in this many polls, since that costs a system call.
const POLLS_PER_ROUND: u32 = 1024;

/// A rank that rests makes one this often.
const BETWEEN_ROUNDS: Duration = Duration::from_millis(10);

/// A longer gap between rounds means that this rank was stopped, which must not count against a peer.
const LONGEST_GAP: Duration = Duration::from_millis(100);

/// A node that is cut off needs only one witness, and a job on a fast network should not have a TCP
/// connection for every pair.
const MOST_CALLS: usize = 64;

/// A peer that is cut off, and how that showed.
pub(super) type Silence = (usize, String);

pub(super) struct Sentry {
    pub(super) link: Box<dyn Link>,
    timeout: Duration,
    news: News,
    /// For how long this rank has been making rounds. The times below are on this clock.
    age: Duration,
    /// The peers that this rank has called, and when.
    calls: Vec<(usize, Duration)>,
    /// The peers that have been pinged, and when each must have answered.
    suspects: Vec<(Silence, Duration)>,
    polls_until_round: u32,
    last_round: Instant,
}

#[derive(Default)]
struct News {
    losses: Vec<(usize, Loss)>,
    has_connected: bool,
}

impl Sink for News {
    fn place(&mut self, _: usize, _: &Head, len: usize) -> Option<NonNull<u8>> {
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

impl Sentry {
    pub(super) fn new(link: Box<dyn Link>, timeout: Duration) -> Self {
        let (news, age, calls, suspects) = Default::default();
        Self { link, timeout, news, age, calls, suspects, polls_until_round: 0, last_round: Instant::now() }
    }

    pub(super) fn rest(&mut self) {
        if self.last_round.elapsed() >= BETWEEN_ROUNDS {
            self.polls_until_round = 0;
        }
    }

    #[inline]
    pub(super) fn is_due(&mut self, channel: &Channel) -> bool {
        self.polls_until_round = self.polls_until_round.saturating_sub(1);
        self.polls_until_round == 0 || !channel.newly_met.is_empty()
    }

    /// Calls the peers that are new, and takes in what has happened. An error is the sentry's own link's.
    pub(super) fn listen(&mut self, channel: &mut Channel) -> Result<()> {
        let last_round = std::mem::replace(&mut self.last_round, Instant::now());
        self.age += (self.last_round - last_round).min(LONGEST_GAP);
        for peer in channel.newly_met.drain(..).take(MOST_CALLS - self.calls.len()) {
            self.calls.push((peer, self.age));
            let nothing = NonNull::slice_from_raw_parts(NonNull::dangling(), 0);
            // SAFETY: there is no body.
            unsafe { self.link.send(peer, &Head::default(), nothing, 0) };
        }
        // What moved may be a step of a handshake, whose next step should not wait.
        self.polls_until_round = if self.link.poll(&mut self.news)? { 0 } else { POLLS_PER_ROUND };
        Ok(())
    }

    /// Pings the peers that have been lost, and gives one that has not answered in time. An error is MPI's.
    pub(super) fn judge(&mut self, channel: &mut Channel) -> Result<Option<Silence>> {
        let soon = self.age + self.timeout / 10;
        for (peer, loss) in self.news.losses.drain(..) {
            let suspect = match (loss, self.calls.iter().find(|call| call.0 == peer)) {
                (Loss::Broken(how), _) => ((peer, how + ", and MPI does not reach it"), soon),
                // Behind a firewall that admits no call, a peer that is only stopped would look the same.
                (Loss::Unreachable(_), Some(&(_, called))) if self.news.has_connected => {
                    let how = format!("nothing has reached it in {:?} (UNICOMM_LINK_TIMEOUT)", self.timeout);
                    ((peer, how), soon.max(called + self.timeout))
                }
                _ => continue,
            };
            channel.ping(peer)?;
            self.suspects.push(suspect);
        }
        self.suspects.retain(|((peer, _), _)| channel.awaits_answer(*peer));
        let overdue = self.suspects.iter().position(|(_, deadline)| *deadline <= self.age);
        Ok(overdue.map(|index| self.suspects.swap_remove(index).0))
    }
}
