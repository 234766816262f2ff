//! Choosing between two ways of moving bytes by timing both while the program runs.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// The most timed turns between two trials of the slower way, when the two are close.
const TURNS_BETWEEN_TRIALS: f32 = 32.0;

/// A trial of ways that must settle costs two turns or three, so a new leader is not challenged at once.
const SETTLED_TURNS_BEFORE_TRIAL: u32 = 8;

/// One of the two ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Way {
    #[default]
    Usual,
    Alternative,
}

impl Way {
    pub(super) fn other(self) -> Self {
        if self == Self::Usual { Self::Alternative } else { Self::Usual }
    }
}

/// Keeps to the faster way and tries the slower one now and then, because which is faster changes:
/// with the load on the machine, and when a hypervisor moves a core away from its neighbour.
#[derive(Debug, Default)]
pub(crate) struct Tuner {
    /// Recent nanoseconds per byte of each way, or 0 before its first turn.
    costs: [Cell<f32>; 2],
    leader: Cell<Way>,
    /// The leader's turns since the last trial, and how many it gets before the next.
    turns: Cell<u32>,
    patience: Cell<u32>,
    /// The way of the last turn that was to be [settled](Self::record_settled).
    last: Cell<Option<Way>>,
}

impl Tuner {
    /// The way for a turn that is not timed.
    #[inline]
    pub(crate) fn leader(&self) -> Way {
        self.leader.get()
    }

    /// The way for a timed turn. It stays the same until a turn is [recorded](Self::record).
    pub(crate) fn pick(&self) -> Way {
        // A way's first turn is slow, with cold caches and page tables, so it always gets a second.
        let fewest = if self.last.get().is_some() { 1 } else { 2 };
        let is_trial_due = self.turns.get() >= self.patience.get().max(fewest);
        if is_trial_due { self.leader().other() } else { self.leader() }
    }

    /// Notes how long moving `bytes` took.
    pub(crate) fn record(&self, way: Way, took: Duration, bytes: usize) {
        self.update(way, took.as_nanos().max(1) as f32 / bytes as f32);
    }

    /// Like [`record`](Self::record), for ways that leave the caches in different states. The first turn after a
    /// change pays for the other way, or lives off it, so only those after it count. Says whether this one did.
    /// The alternative's time counts `handicap` times, for what it costs others.
    pub(crate) fn record_settled(&self, way: Way, began: Instant, bytes: usize, handicap: f32) -> bool {
        let counts = self.has_settled(way);
        if counts {
            let weight = if way == Way::Alternative { handicap } else { 1.0 };
            self.record(way, began.elapsed().mul_f32(weight), bytes);
        }
        counts
    }

    fn has_settled(&self, way: Way) -> bool {
        self.last.replace(Some(way)) == Some(way)
    }

    fn update(&self, way: Way, cost: f32) {
        let (own, other) = (&self.costs[way as usize], self.costs[way.other() as usize].get());
        if way == self.leader() {
            // Interruptions only ever add time, so a slow turn is believed less than a fast one.
            let known = own.get();
            let is_believed = known == 0.0 || cost < known;
            own.set(if is_believed { cost } else { known + (cost.min(2.0 * known) - known) / 4.0 });
            let overtaken = other > 0.0 && own.get() > other;
            self.turns.set(if overtaken { u32::MAX } else { self.turns.get().saturating_add(1) });
        } else {
            let was_cold = own.replace(cost) == 0.0 && self.last.get().is_none();
            self.turns.set(0);
            if cost < other {
                // One turn proves little, so the old leader soon gets a chance to win its place back.
                self.leader.set(way);
                self.patience.set(if self.last.get().is_some() { SETTLED_TURNS_BEFORE_TRIAL } else { 0 });
            } else if !was_cold {
                // The further behind the loser is, the more a trial costs, and the rarer it becomes.
                let gap = (cost / other).min(4.0);
                self.patience
                    .set((8 * self.patience.get().max(4)).min((TURNS_BETWEEN_TRIALS * gap * gap) as u32));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `turns` turns at fixed costs and counts those that went to the alternative.
    fn alternative_turns(tuner: &Tuner, costs: [f32; 2], turns: usize) -> usize {
        let turn = |_: &usize| {
            let way = tuner.pick();
            tuner.update(way, costs[way as usize]);
            way == Way::Alternative
        };
        (0..turns).filter(turn).count()
    }

    #[test]
    fn the_faster_way_gets_nearly_every_turn_and_a_change_is_noticed() {
        let tuner = Tuner::default();
        assert!((1..30).contains(&alternative_turns(&tuner, [1.0, 2.0], 1000)));
        assert!(alternative_turns(&tuner, [6.0, 2.0], 1000) > 970, "the usual way became slow");
        assert!(alternative_turns(&tuner, [1.0, 2.0], 1000) < 200, "the usual way became fast again");
    }

    #[test]
    fn a_slow_start_is_soon_forgotten() {
        let tuner = Tuner::default();
        alternative_turns(&tuner, [50.0, 2.0], 3);
        assert!(alternative_turns(&tuner, [1.0, 2.0], 20) <= 3);
    }

    #[test]
    fn a_way_that_is_fast_only_straight_after_the_other_does_not_win() {
        let (tuner, mut before) = (Tuner::default(), Way::Usual);
        let mut turn = |_: &usize| {
            let way = tuner.pick();
            let cost = match (std::mem::replace(&mut before, way), way) {
                (Way::Usual, Way::Usual) => 1.0,
                (Way::Usual, Way::Alternative) => 0.8,
                (Way::Alternative, _) => 3.0,
            };
            if tuner.has_settled(way) {
                tuner.update(way, cost);
            }
            way == Way::Alternative
        };
        assert!((2..20).contains(&(0..1000).filter(&mut turn).count()));
    }

    #[test]
    fn one_interrupted_turn_changes_nothing() {
        let tuner = Tuner::default();
        alternative_turns(&tuner, [1.0, 1.5], 10);
        tuner.update(Way::Usual, 500.0);
        assert_eq!(tuner.pick(), Way::Usual);
    }
}
