//! Lets a rank that waits for a signal fetch the data that comes with it while the rest is being written.
//!
//! Otherwise the lines cross twice, one way after the other: the writer takes them all, and only then does
//! the reader take them back. All of this is a hint. A wrong one costs time, since a prefetch reads nothing.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::segment::Segment;
use crate::copy::{self, Writer, piece_size};
use crate::team::Group;

/// Below two pieces there is nothing to overlap.
const SHORTEST: usize = 8 << 10;

const LINE: usize = 64;

/// The bits of the word that count lines. The rest is the first line's address, over `LINE`.
const COUNT_BITS: u32 = 20;

/// How many lines a waiter fetches between two looks at its flag.
const LINES_AT_A_TIME: u64 = 64;

/// Which lines of a member's memory a `put_signal` has written so far, or 0.
#[repr(transparent)]
pub(crate) struct Landing(AtomicU64);

impl Segment {
    /// Writes a range of `rank`'s part piece by piece and tells it of each, unless that is of no use.
    ///
    /// # Safety
    /// As for `Copier::copy`. `to` lies in the part of `rank`, which is on this node.
    pub(super) unsafe fn land(
        &self,
        writer: &Writer,
        rank: usize,
        (to, from, len): (*mut u8, *const u8, usize),
    ) -> bool {
        let (group, seat) = (&self.group, self.group.seat_of(rank));
        let fits =
            (SHORTEST..=group.job.copier.caches().private.min(LINE << (COUNT_BITS - 1))).contains(&len);
        let is_of_use = fits && group.job.spins && seat != group.seat;
        let Some(address) = is_of_use.then(|| self.region().address_for(seat, to)).flatten() else {
            return false;
        };
        let (landing, piece) = (&group.commons.member(seat).landing.0.0, piece_size(len));
        for at in (0..len).step_by(piece) {
            landing.store(((address / LINE) as u64) << COUNT_BITS | (at / LINE) as u64, Relaxed);
            // SAFETY: the caller's promise, for a part of the range.
            unsafe {
                let (to, from, left) = (to.add(at), from.add(at), len - at);
                if left > piece { writer.write(to, from, piece) } else { writer.write_last(to, from, left) }
            }
        }
        landing.store(0, Relaxed);
        true
    }
}

/// How far one wait has fetched, in the form of a [`Landing`].
#[derive(Default)]
pub(super) struct Fetched(Cell<u64>);

impl Fetched {
    /// Fetches some more of what has landed.
    #[inline]
    pub(super) fn follow(&self, group: &Group) {
        let landed = group.own().landing.0.0.load(Relaxed);
        if landed != 0 {
            self.fetch_towards(landed);
        }
    }

    #[inline(never)]
    fn fetch_towards(&self, landed: u64) {
        let start = landed >> COUNT_BITS << COUNT_BITS;
        let from = if (start..=landed).contains(&self.0.get()) { self.0.get() } else { start };
        self.0.set(landed.min(from + LINES_AT_A_TIME));
        let line = (start >> COUNT_BITS) + (from - start);
        copy::prepare_to_read(
            std::ptr::without_provenance(line as usize * LINE),
            (self.0.get() - from) as usize * LINE,
        );
    }
}
