//! What one step has to work with.

use std::thread;

use comm_test::data::Buffer;
use comm_test::random::Random;
use unicomm::Team;

pub(super) struct Step<'a> {
    pub(super) team: &'a Team,
    /// Differs between all steps of a job.
    pub(super) number: usize,
    /// Gives the same on every rank of the team, as long as all draw from it alike.
    pub(super) shared: Random,
    /// For choices that other ranks need not know.
    pub(super) own: Random,
    /// The lengths in bytes at which the library changes algorithm.
    pub(super) switch_points: &'a [usize],
}

impl Step<'_> {
    /// A length in bytes that all ranks agree on. Most are short, so that many steps fit in a second.
    pub(super) fn length(&mut self) -> usize {
        let random = &mut self.shared;
        let length = match random.below(16) {
            0 => 0,
            1..=3 => random.pick(self.switch_points) + random.below(3) - 1,
            4 => random.any_scale(16 << 10..5 << 20),
            _ => random.any_scale(1..32 << 10),
        };
        // Each rank models all others, which in a large team takes too long.
        if self.team.size() > 8 { length % (128 << 10) } else { length }
    }

    pub(super) fn any_rank(&mut self) -> usize {
        self.shared.below(self.team.size())
    }

    /// A copy of `data` at any alignment, between guards.
    pub(super) fn buffer(&mut self, data: &[u8]) -> Buffer {
        Buffer::new(data, 1, &mut self.own)
    }

    pub(super) fn blank(&mut self, len: usize) -> Buffer {
        Buffer::blank(len, 1, &mut self.own)
    }

    /// Now and then sleeps, rarely for so long that the others go to sleep too.
    pub(super) fn dawdle(&mut self) {
        match self.own.below(1000) {
            0 => thread::sleep(self.own.microseconds(2000..60_000)),
            1..30 => thread::sleep(self.own.microseconds(1..2000)),
            _ => {}
        }
    }
}
