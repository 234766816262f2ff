//! Choosing between two copies through a ring and one copy by the kernel.

use std::time::Instant;

use super::{Race, Way};
use crate::settings::Choice;

/// Below this, the system calls of a single copy cost more than the copy that they save.
pub(crate) const SINGLE_COPY_FROM: usize = 256 << 10;

/// A single copy takes the lines of the sender's own buffer, which slows its next write to them.
const HANDICAP: f32 = 1.25;

/// A race for each of a few classes of length, each four times the last; [`Way::Rival`] is the single copy.
#[derive(Debug)]
pub(crate) struct SingleCopy {
    choice: Choice,
    races: [Race; 5],
}

impl SingleCopy {
    pub(crate) fn new(choice: Choice) -> Self {
        Self { choice, races: Default::default() }
    }

    fn race(&self, len: usize) -> &Race {
        &self.races[((len / SINGLE_COPY_FROM).max(1).ilog2() as usize / 2).min(self.races.len() - 1)]
    }

    pub(crate) fn is_allowed(&self) -> bool {
        self.choice != Choice::Off
    }

    /// The way to move `len` bytes and to [record](Self::record), or `None` for the ring, untimed.
    pub(crate) fn pick(&self, len: usize) -> Option<Way> {
        match self.choice {
            Choice::Auto if len >= SINGLE_COPY_FROM => Some(self.race(len).pick()),
            Choice::On if len >= SINGLE_COPY_FROM => Some(Way::Rival),
            _ => None,
        }
    }

    pub(crate) fn record(&self, way: Way, began: Instant, len: usize) {
        self.race(len).record(way, began, len, HANDICAP);
    }

    /// The kernel has refused, and would again.
    pub(crate) fn give_up(&mut self) {
        self.choice = Choice::Off;
    }
}
