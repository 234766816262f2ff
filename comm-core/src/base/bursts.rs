//! Foretells how many calls a burst will have, so that its first ones can wait for the rest.

use std::time::Duration;

/// A pause of this length ends a burst. It is about what a frame costs over TCP.
pub(crate) const PAUSE: Duration = Duration::from_micros(10);

/// So many bursts in a row must have been like the one before.
const SURE_AFTER: i32 = 2;

#[derive(Default)]
pub(crate) struct Bursts {
    /// The calls of this burst so far, and those of the last.
    pub(crate) len: u32,
    last: u32,
    /// Whether the last two were equally long.
    is_exact: bool,
    /// How many in a row have been like the one before. It starts below zero after a call has waited in vain.
    streak: i32,
}

impl Bursts {
    /// Begins the next burst. Bursts of more than `many` calls count as alike, whatever their lengths.
    #[inline]
    pub(crate) fn begin(&mut self, many: u32) {
        self.is_exact = self.len == self.last;
        let is_alike = self.len > 1 && (self.is_exact || self.len.min(self.last) > many);
        self.streak = if is_alike || self.streak < 0 { SURE_AFTER.min(self.streak + 1) } else { 0 };
        self.last = std::mem::take(&mut self.len);
    }

    #[inline]
    pub(crate) fn count(&mut self) {
        self.len = self.len.saturating_add(1);
    }

    /// The length that this burst is likely to have, roughly.
    #[inline]
    pub(crate) fn expected(&self) -> Option<u32> {
        (self.streak == SURE_AFTER).then_some(self.last)
    }

    /// Whether the call that was counted last is likely to end the burst.
    #[inline]
    pub(crate) fn is_complete(&self) -> bool {
        self.is_exact && self.expected() == Some(self.len)
    }

    /// Expects nothing of the next so many bursts. That spreads the cost of a call that has waited in vain.
    pub(crate) fn back_off(&mut self, bursts: i32) {
        self.streak = -bursts;
    }
}

#[test]
fn only_bursts_that_repeat_are_expected() {
    let mut bursts = Bursts::default();
    // For each burst: what was expected of it, and whether its last call was known for the last.
    let run = |bursts: &mut Bursts, lens: &[u32]| {
        Vec::from_iter(lens.iter().map(|&len| {
            bursts.begin(8);
            (0..len).for_each(|_| bursts.count());
            (bursts.expected().unwrap_or(0), bursts.is_complete())
        }))
    };
    let none = (0, false);
    assert_eq!(run(&mut bursts, &[1, 1, 1, 1, 2, 3, 2, 3]), [none; 8]);
    assert_eq!(run(&mut bursts, &[2, 2, 2, 2, 1, 2]), [none, none, none, (2, true), (2, false), none]);
    assert_eq!(run(&mut bursts, &[20, 30, 40, 40, 40]), [none, none, none, (40, false), (40, true)]);
    bursts.back_off(3);
    assert_eq!(run(&mut bursts, &[40; 5]), [none, none, none, none, (40, true)]);
}
