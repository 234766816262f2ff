//! Choosing between two ways of moving bytes by timing both while the program runs.

use std::cell::Cell;
use std::time::Instant;

/// The most timed turns between two trials of the slower way, when the two are close.
const TURNS_BETWEEN_TRIALS: f32 = 32.0;

/// One of the two ways.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Way {
    #[default]
    Usual,
    Rival,
}

impl Way {
    fn other(self) -> Self {
        if self == Self::Usual { Self::Rival } else { Self::Usual }
    }
}

/// Keeps to the faster way and tries the slower one now and then, because which is faster changes:
/// with the load on the machine, and when a hypervisor moves a core away from its neighbour.
#[derive(Debug, Default)]
pub(crate) struct Race {
    /// Recent nanoseconds per byte of each way, or 0 before its first turn.
    costs: [Cell<f32>; 2],
    leader: Cell<Way>,
    /// The leader's turns since the last trial, and how many it gets before the next.
    turns: Cell<u32>,
    patience: Cell<u32>,
}

impl Race {
    /// The way for a turn that is not timed.
    #[inline]
    pub(crate) fn leader(&self) -> Way {
        self.leader.get()
    }

    /// The way for a turn that will be [recorded](Self::record).
    pub(crate) fn pick(&self) -> Way {
        // A way's first turn is slow, with cold caches and page tables, so it always gets a second.
        if self.turns.get() >= self.patience.get().max(2) { self.leader().other() } else { self.leader() }
    }

    /// Notes that `bytes` were moved since `began`. The rival's time counts `handicap` times, for what
    /// it costs others.
    pub(crate) fn record(&self, way: Way, began: Instant, bytes: usize, handicap: f32) {
        let cost = began.elapsed().as_nanos().max(1) as f32 / bytes as f32;
        self.update(way, if way == Way::Rival { cost * handicap } else { cost });
    }

    fn update(&self, way: Way, cost: f32) {
        let (own, other) = (&self.costs[way as usize], self.costs[way.other() as usize].get());
        if way == self.leader() {
            // Interruptions only ever add time, so a slow turn is believed less than a fast one.
            let known = own.get();
            own.set(if known == 0.0 || cost < known {
                cost
            } else {
                known + (cost.min(2.0 * known) - known) / 4.0
            });
            let overtaken = other > 0.0 && own.get() > other;
            self.turns.set(if overtaken { u32::MAX } else { self.turns.get().saturating_add(1) });
        } else {
            let was_cold = own.replace(cost) == 0.0;
            self.turns.set(0);
            if cost < other {
                // One turn proves little, so the old leader soon gets a chance to win its place back.
                self.leader.set(way);
                self.patience.set(0);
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

    /// Runs `turns` turns at fixed costs and counts those that went to the rival.
    fn rival_turns(race: &Race, costs: [f32; 2], turns: usize) -> usize {
        let turn = |_: &usize| {
            let way = race.pick();
            race.update(way, costs[way as usize]);
            way == Way::Rival
        };
        (0..turns).filter(turn).count()
    }

    #[test]
    fn the_faster_way_gets_nearly_every_turn_and_a_change_is_noticed() {
        let race = Race::default();
        assert!((1..30).contains(&rival_turns(&race, [1.0, 2.0], 1000)));
        assert!(rival_turns(&race, [6.0, 2.0], 1000) > 970, "the usual way became slow");
        assert!(rival_turns(&race, [1.0, 2.0], 1000) < 200, "the usual way became fast again");
    }

    #[test]
    fn a_slow_start_is_soon_forgotten() {
        let race = Race::default();
        rival_turns(&race, [50.0, 2.0], 3);
        assert!(rival_turns(&race, [1.0, 2.0], 20) <= 3);
    }

    #[test]
    fn one_interrupted_turn_changes_nothing() {
        let race = Race::default();
        rival_turns(&race, [1.0, 1.5], 10);
        race.update(Way::Usual, 500.0);
        assert_eq!(race.pick(), Way::Usual);
    }
}
