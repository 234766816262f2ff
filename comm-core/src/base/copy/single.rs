//! Choosing between two copies through a ring and one copy by the kernel.

use std::time::Instant;

use super::{Tuner, Way};
use crate::base::settings::Choice;

/// Below this, the system calls of a single copy cost more than the copy that they save.
pub(crate) const SINGLE_COPY_FROM: usize = 256 << 10;

/// What the time of a single copy does not show. Where one rank sends, it takes the lines of that rank's
/// buffer, which slows its next write to them. Where all send, it disturbs the caches less than the rings do.
const HANDICAPS: [f32; 2] = [1.25, 0.9];

/// A tuner for each of a few classes of length, each twice the last; [`Way::Alternative`] is the single copy.
#[derive(Debug)]
pub(crate) struct SingleCopy {
    choice: Choice,
    handicap: f32,
    tuners: [Tuner; 8],
}

impl SingleCopy {
    pub(crate) fn new(choice: Choice, is_one_way: bool) -> Self {
        let handicap = if is_one_way { HANDICAPS[0] } else { HANDICAPS[1] };
        Self { choice, handicap, tuners: Default::default() }
    }

    fn tuner(&self, len: usize) -> &Tuner {
        &self.tuners[((len / SINGLE_COPY_FROM).max(1).ilog2() as usize).min(self.tuners.len() - 1)]
    }

    pub(crate) fn is_allowed(&self) -> bool {
        self.choice != Choice::Off
    }

    /// The way to move `len` bytes and to [record](Self::record), or `None` for the ring, untimed.
    pub(crate) fn pick(&self, len: usize) -> Option<Way> {
        match self.choice {
            Choice::Auto if len >= SINGLE_COPY_FROM => Some(self.tuner(len).pick()),
            Choice::On if len >= SINGLE_COPY_FROM => Some(Way::Alternative),
            _ => None,
        }
    }

    pub(crate) fn record(&self, way: Way, began: Instant, len: usize) {
        self.tuner(len).record_settled(way, began, len, self.handicap);
    }

    /// The kernel has refused, and would again.
    pub(crate) fn give_up(&mut self) {
        self.choice = Choice::Off;
    }
}
