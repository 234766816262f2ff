//! Choosing among the three ways of storing a long range, by two tuners.

use std::cell::Cell;
use std::time::Duration;

use super::{Tuner, Way};
use crate::base::settings::Choice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stores {
    Loop,
    String,
    Streaming,
}

/// The loop is timed against the string instruction, and the better of them against streaming.
#[derive(Debug, Default)]
pub(super) struct StoreTuners {
    streaming: Tuner,
    /// For a source and a target that are aligned differently, and alike.
    string: [Tuner; 2],
    /// Which of the two last challenged streaming, for each alignment.
    challengers: [Cell<Way>; 2],
}

impl StoreTuners {
    /// The way for one turn. One that `is_timed` must be [recorded](Self::record).
    #[inline]
    pub(super) fn choose(&self, streaming: Choice, aligned_alike: bool, is_timed: bool) -> Stores {
        let way_of = |tuner: &Tuner| if is_timed { tuner.pick() } else { tuner.leader() };
        if streaming == Choice::On || streaming == Choice::Auto && way_of(&self.streaming) == Way::Alternative
        {
            return Stores::Streaming;
        }
        let way = if self.streaming.leader() == Way::Alternative {
            // These turns are rare already, and a rare share of them would never notice a change.
            let challenger = &self.challengers[usize::from(aligned_alike)];
            challenger.update(Way::other);
            challenger.get()
        } else {
            way_of(&self.string[usize::from(aligned_alike)])
        };
        if way == Way::Alternative { Stores::String } else { Stores::Loop }
    }

    pub(super) fn record(&self, stores: Stores, aligned_alike: bool, took: Duration, bytes: usize) {
        if stores == Stores::Streaming {
            return self.streaming.record(Way::Alternative, took, bytes);
        }
        let tuner = &self.string[usize::from(aligned_alike)];
        let way = if stores == Stores::String { Way::Alternative } else { Way::Usual };
        tuner.record(way, took, bytes);
        if way == tuner.leader() {
            self.streaming.record(Way::Usual, took, bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WAYS: [Stores; 3] = [Stores::Loop, Stores::String, Stores::Streaming];

    /// Runs 1000 timed turns at the given microseconds for each way, and counts those of each.
    fn run(tuners: &StoreTuners, streaming: Choice, aligned_alike: bool, costs: [u64; 3]) -> [usize; 3] {
        let mut turns = [0; 3];
        for _ in 0..1000 {
            let stores = tuners.choose(streaming, aligned_alike, true);
            tuners.record(stores, aligned_alike, Duration::from_micros(costs[stores as usize]), 1);
            turns[stores as usize] += 1;
        }
        turns
    }

    #[test]
    fn a_way_that_goes_from_slowest_to_quickest_takes_over() {
        for (quick, slow) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
            let (tuners, mut costs) = (StoreTuners::default(), [6; 3]);
            (costs[quick], costs[slow]) = (3, 12);
            assert!(run(&tuners, Choice::Auto, true, costs)[quick] > 950, "{costs:?}");
            assert_eq!(tuners.choose(Choice::Auto, true, false), WAYS[quick]);
            costs[slow] = 1;
            assert!(run(&tuners, Choice::Auto, true, costs)[slow] > 450, "{costs:?}");
            assert_eq!(tuners.choose(Choice::Auto, true, false), WAYS[slow]);
        }
    }

    #[test]
    fn each_alignment_has_its_own_winner() {
        let tuners = StoreTuners::default();
        run(&tuners, Choice::Off, true, [2, 1, 9]);
        run(&tuners, Choice::Off, false, [2, 8, 9]);
        assert_eq!([true, false].map(|alike| tuners.choose(Choice::Off, alike, false)), [WAYS[1], WAYS[0]]);
    }

    #[test]
    fn streaming_keeps_its_lead_when_alignments_alternate() {
        for first in 0..2 {
            let tuners = StoreTuners::default();
            run(&tuners, Choice::Off, true, [9, 6, 1]);
            run(&tuners, Choice::Off, false, [6, 9, 1]);
            let streams = |turn: &usize| {
                let alike = turn.is_multiple_of(2);
                let stores = tuners.choose(Choice::Auto, alike, true);
                let cost = if alike { [9, 6, 1] } else { [6, 9, 1] }[stores as usize];
                tuners.record(stores, alike, Duration::from_micros(cost), 1);
                stores == Stores::Streaming
            };
            assert!((first..2000).filter(streams).count() > 1900);
        }
    }

    #[test]
    fn a_setting_overrules_the_tuner() {
        assert_eq!(run(&StoreTuners::default(), Choice::On, true, [1, 1, 9])[2], 1000);
        assert_eq!(run(&StoreTuners::default(), Choice::Off, true, [9, 9, 1])[2], 0);
    }
}
