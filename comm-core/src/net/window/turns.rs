//! Tells a rank on another node when its turn at a lock has come, so that it does not have to ask again and again.
//!
//! That is only a hint, after which the rank reads the lock for itself.

use std::collections::BTreeMap;
use std::sync::Weak;
use std::time::{Duration, Instant};

use super::WindowId;
use crate::base::update::{Action, Update};
use crate::net::progress::Shared;
use crate::net::{Frame, LockedLink, NetworkState};

/// A rank of this node releases a lock without a frame. So the progress thread looks after a part of the time that the turn
/// has lasted, within these limits.
const PART_OF_TURN: u32 = 8;
const BETWEEN_LOOKS: [Duration; 2] = [Duration::from_micros(20), Duration::from_millis(10)];

/// A word's window and offset, and the bit at which it has the ticket being served.
type Counter = (WindowId, u64, u64);

#[derive(Default)]
pub(in crate::net) struct Turns {
    /// For each lock of this rank that ranks of other nodes wait for: who has which ticket.
    waiting: BTreeMap<Counter, BTreeMap<u32, usize>>,
    changed_at: Option<Instant>,
    pub(in crate::net) thread: Weak<Shared>,
    /// How often this rank has been told of a turn of its own.
    pub(in crate::net) called: u64,
}

impl Turns {
    pub(in crate::net) fn longest_sleep(&self) -> Duration {
        let pause = |then: Instant| (then.elapsed() / PART_OF_TURN).clamp(BETWEEN_LOOKS[0], BETWEEN_LOOKS[1]);
        self.changed_at.filter(|_| !self.waiting.is_empty()).map_or(Duration::MAX, pause)
    }
}

impl NetworkState {
    /// Returns `None` if the request makes no sense.
    pub(in crate::net) fn await_turn(&mut self, peer: usize, counter: Counter, ticket: u32) -> Option<()> {
        (counter.2 <= 32).then_some(())?;
        if self.turns.waiting.is_empty() {
            self.turns.changed_at = Some(Instant::now());
            self.turns.thread.upgrade().inspect(|thread| thread.wake());
        }
        self.turns.waiting.entry(counter).or_default().insert(ticket, peer);
        Some(())
    }
}

impl LockedLink {
    #[inline]
    pub(in crate::net) fn call_any_turns(&mut self) {
        if !self.state.turns.waiting.is_empty() {
            self.call_turns();
        }
    }

    #[cold]
    fn call_turns(&mut self) {
        let (load, mut due) = (Update::of::<u64>(Action::Load), Vec::new());
        self.state.turns.waiting.retain(|&(window, offset, shift), tickets| {
            let window = self.state.windows.get(&window).filter(|window| !window.is_closed);
            let Some(word) = window.and_then(|window| window.word(offset, load)) else { return false };
            // SAFETY: the word lies in the window and is aligned.
            let serving = (unsafe { load.apply(word, 0, 0) } >> shift) as u32;
            due.extend(tickets.remove(&serving));
            // A rank may have had its turn since the last look.
            while tickets.first_key_value().is_some_and(|(first, _)| (first.wrapping_sub(serving) as i32) < 0)
            {
                tickets.pop_first();
            }
            !tickets.is_empty()
        });
        for peer in due {
            self.state.turns.changed_at = Some(Instant::now());
            self.tell(peer, Frame::Turn {});
        }
    }

    pub(crate) fn turns_called(&self) -> u64 {
        self.state.turns.called
    }
}
