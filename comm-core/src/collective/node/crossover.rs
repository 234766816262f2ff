//! Choosing between a reduction in one round, in which each rank folds everything, and one in two, in which
//! each folds a share. Both give the same bits.
//!
//! One round saves a barrier and reads some *extra* bytes. How many bytes a barrier is worth depends on how
//! far apart the cores are, and rises tenfold where ranks share them. So the cost model settles only the clear
//! cases. Between those, one rank, the *judge*, times the two ways for each doubling of the extra bytes. All ranks must take
//! the same way, so the judge's sync slot in each call names the way for its next.

use std::collections::BTreeSet;
use std::time::Instant;

use crate::base::copy::{Tuner, Way};
use crate::base::tiny::or_tiny;
use crate::group::Group;
use crate::shm::rounds::{self, Draft, INLINE, Round};

/// Up to here the extra bytes cost less than any barrier. Until it has measured, a tuner assumes twice as many.
const ALWAYS_CHEAPER: usize = or_tiny(4 << 10, 256);

const CLASSES: usize = 7;

/// The word of the judge's payload that names the next way.
const VERDICT: usize = INLINE / 8 - 1;

/// Reading the clock twice is a hundredth of this. Shorter calls are timed only now and then.
const NANOSECONDS_BETWEEN_TIMINGS: u128 = 5000;

/// Calls whose costs differ, and which are tuned apart.
#[derive(Clone, Copy)]
pub(crate) enum Contest {
    All,
    Root,
    Scan,
    Symmetric,
}

/// What the cost model says about a call.
#[derive(Clone, Copy)]
pub(crate) enum Forecast {
    OneRound,
    TwoRounds,
    TooClose(Trial),
}

impl Forecast {
    /// For vectors of `len` bytes, of which one round reads `extra_vectors` more than two would. If the call is too
    /// close, `len` is above [`INLINE`] and fits a round.
    #[inline]
    pub(crate) fn new(
        group: &Group,
        contest: Contest,
        judge: usize,
        len: usize,
        extra_vectors: usize,
    ) -> Self {
        let extra = len.saturating_mul(extra_vectors);
        // In a large team one round would have each rank read every other's slot.
        let is_large = group.local_size() > super::MOST_IN_ONE_LEVEL;
        let [cheap, dear] = limits(rounds::capacity(&group.segment.layout));
        if len <= INLINE || !is_large && extra <= cheap {
            Self::OneRound
        } else if is_large || extra > dear {
            Self::TwoRounds
        } else {
            let class = ((extra - 1) / ALWAYS_CHEAPER).ilog2() as usize;
            Self::TooClose(Trial { contest, class, judge, began: None })
        }
    }
}

/// The extra bytes between which a tuner decides. More crowd a core's own cache, by whose size the rings are cut.
#[inline]
pub(crate) fn limits(capacity: usize) -> [usize; 2] {
    [ALWAYS_CHEAPER.min(capacity), capacity.min(ALWAYS_CHEAPER << CLASSES)]
}

/// One call's part in a tuner.
#[derive(Clone, Copy)]
pub(crate) struct Trial {
    contest: Contest,
    class: usize,
    /// The rank with the most to do in one round.
    judge: usize,
    began: Option<(Way, Instant)>,
}

#[derive(Default)]
struct Class {
    /// The judges whose next call takes the alternative way, which all ranks know alike. The usual way is the model's guess.
    alternatives: BTreeSet<usize>,
    tuner: Tuner,
    /// How many more calls the judge leaves untimed.
    untimed: u32,
}

impl Class {
    fn set_next(&mut self, judge: usize, is_alternative: bool) {
        _ = if is_alternative { self.alternatives.insert(judge) } else { self.alternatives.remove(&judge) };
    }
}

/// A rank's view of all of a team's tuners.
#[derive(Default)]
pub(crate) struct Crossovers(Option<Box<[[Class; CLASSES]; 4]>>);

impl Crossovers {
    fn class(&mut self, trial: &Trial) -> &mut Class {
        &mut self.0.get_or_insert_default()[trial.contest as usize][trial.class]
    }

    /// Says whether the call whose first sync slot is `draft` takes one round. Its data must stay out of the payload.
    pub(crate) fn start(&mut self, trial: &mut Trial, group: &Group, draft: &mut Draft) -> bool {
        let class = self.class(trial);
        let way = if class.alternatives.contains(&trial.judge) { Way::Alternative } else { Way::Usual };
        if group.local_rank == trial.judge {
            let is_alternative_next = class.tuner.pick() == Way::Alternative;
            class.set_next(trial.judge, is_alternative_next);
            draft.payload[VERDICT] = is_alternative_next.into();
            if class.untimed == 0 || way != class.tuner.leader() {
                trial.began = Some((way, Instant::now()));
            } else {
                class.untimed -= 1;
            }
        }
        (way == Way::Usual) == (trial.class == 0)
    }

    /// Takes the judge's word from the call's first round.
    pub(crate) fn hear(&mut self, trial: &Trial, group: &Group, round: &Round<'_>) {
        if group.local_rank != trial.judge {
            self.class(trial).set_next(trial.judge, round.payload(trial.judge)[VERDICT] != 0);
        }
    }

    /// Ends a call on vectors of `len` bytes.
    pub(crate) fn finish(&mut self, trial: &Trial, len: usize) {
        if let Some((way, began)) = trial.began {
            let class = self.class(trial);
            if class.tuner.record_settled(way, began, len, 1.0) && way == class.tuner.leader() {
                class.untimed =
                    (NANOSECONDS_BETWEEN_TIMINGS / began.elapsed().as_nanos().max(1)).min(16) as u32;
            }
        }
    }
}
