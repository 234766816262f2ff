//! Hands out ranges of the node's file and takes them back, with no lock that a stopped or dead rank could hold.
//!
//! A table lists the ranges that are in use. The free space is whatever lies between them, so neighbours that are
//! freed merge by themselves. A claim enters its range in the table, and stands if it then moves the cursor before
//! another does. So whoever reads the cursor finds all claims that stand; all accesses are `SeqCst` for that.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

/// A name is a serial number above the index of a slot, and a slot's state is the same above its holders.
const LOW_BITS: u32 = 20;
pub(super) const MOST_SLOTS: u64 = 1 << LOW_BITS;

/// A search reads every slot, so with many in use only one claim in `slots / SLOTS_PER_CLAIM` looks for the lowest gap.
const SLOTS_PER_CLAIM: u64 = 64;

#[derive(Default)]
#[repr(C)]
pub(super) struct Counters {
    /// How many searches there have been, and the end of the last claim.
    cursor: AtomicU64,
    /// The number of a search, and the end of the gap that it found.
    gap_end: AtomicU64,
    serial: AtomicU64,
    /// How many slots have ever been used, and where to begin looking for a free one.
    used: AtomicU64,
    first_free: AtomicU64,
}

#[derive(Default)]
#[repr(C)]
pub(super) struct Slot {
    /// Its start and end, or 0 if the slot is free.
    range: AtomicU64,
    state: AtomicU64,
}

/// A view of the table, in units that let a place fit in 32 bits.
pub(super) struct Ranges<'a> {
    pub(super) counters: &'a Counters,
    pub(super) slots: &'a [Slot],
    /// What can be handed out. It does not begin at 0.
    pub(super) space: Range<u64>,
}

fn pack(high: u64, low: u64) -> u64 {
    high << 32 | low
}

fn unpack(word: u64) -> Range<u64> {
    word >> 32..word & u64::from(u32::MAX)
}

impl Ranges<'_> {
    /// Takes `len` units, at least one, at a multiple of `align`. Returns their name, which is never 0 and never
    /// used again. The caller is their first holder.
    pub(super) fn claim(&self, len: u64, align: u64) -> Option<u64> {
        let Counters { cursor, gap_end, serial, used, first_free } = self.counters;
        let serial = serial.fetch_add(1, SeqCst) + 1;
        let fits = |gap: &Range<u64>| gap.start.next_multiple_of(align) + len <= gap.end;
        let wants_lowest = serial.is_multiple_of(used.load(SeqCst) / SLOTS_PER_CLAIM + 1);
        loop {
            let seen = cursor.load(SeqCst);
            let (last, end) = (unpack(seen), unpack(gap_end.load(SeqCst)));
            let (search, gap) = match last.end..end.end {
                gap if last.start == end.start && fits(&gap) && !wants_lowest => (last.start, gap),
                _ if wants_lowest => (last.start + 1, self.gaps().find(fits)?),
                _ => (last.start + 1, self.gaps().filter(fits).max_by_key(|gap| gap.end - gap.start)?),
            };
            let (start, first) = (gap.start.next_multiple_of(align), first_free.load(SeqCst));
            let take = |&index: &u64| {
                self.slot(index).range.compare_exchange(0, pack(start, start + len), SeqCst, SeqCst).is_ok()
            };
            let index = (first..self.slots.len() as u64).chain(0..first).find(take)?;
            used.fetch_max(index + 1, SeqCst);
            if cursor.compare_exchange(seen, pack(search, start + len), SeqCst, SeqCst).is_ok() {
                let _ = first_free.compare_exchange(first, index + 1, SeqCst, SeqCst);
                gap_end.store(pack(search, gap.end), SeqCst);
                self.slot(index).state.store(serial << LOW_BITS | 1, SeqCst);
                return Some(serial << LOW_BITS | index);
            }
            self.free(index);
        }
    }

    /// Holds the range with the name 0, which all ranks know without being told. All hold it before any claims.
    pub(super) fn hold_first(&self, len: u64, align: u64) -> Option<Range<u64>> {
        let start =
            Some(self.space.start.next_multiple_of(align)).filter(|start| start + len <= self.space.end)?;
        self.slots[0].range.store(pack(start, start + len), SeqCst);
        self.slots[0].state.fetch_add(1, SeqCst);
        self.counters.used.fetch_max(1, SeqCst);
        Some(start..start + len)
    }

    /// Adds a holder to a claim, unless the last has let go. So a rank that comes late cannot reach a later claim.
    pub(super) fn hold(&self, name: u64) -> Option<Range<u64>> {
        let slot = self.slots.get((name % MOST_SLOTS) as usize).filter(|_| name != 0)?;
        let add = |state: u64| {
            (state >> LOW_BITS == name >> LOW_BITS && !state.is_multiple_of(MOST_SLOTS)).then_some(state + 1)
        };
        slot.state.fetch_update(SeqCst, SeqCst, add).ok().map(|_| unpack(slot.range.load(SeqCst)))
    }

    /// Takes a holder away. The last one calls `clear`, and frees the range if that succeeds.
    pub(super) fn release(&self, name: u64, clear: impl FnOnce(Range<u64>) -> bool) {
        let slot = self.slot(name);
        if slot.state.fetch_sub(1, SeqCst) % MOST_SLOTS == 1 && clear(unpack(slot.range.load(SeqCst))) {
            self.free(name % MOST_SLOTS);
        }
    }

    /// No slot from this one on has ever been used.
    pub(super) fn used(&self) -> u64 {
        self.counters.used.load(SeqCst)
    }

    fn slot(&self, name: u64) -> &Slot {
        &self.slots[(name % MOST_SLOTS) as usize]
    }

    fn free(&self, index: u64) {
        self.slot(index).range.store(0, SeqCst);
        self.counters.first_free.fetch_min(index, SeqCst);
    }

    /// In ascending order. Where a claim that will not stand overlaps another, some end before they start.
    fn gaps(&self) -> impl Iterator<Item = Range<u64>> {
        let slots = &self.slots[..self.used() as usize];
        let mut taken = Vec::from_iter(slots.iter().map(|slot| slot.range.load(SeqCst)));
        taken.sort_unstable();
        let (mut start, end) = (self.space.start, self.space.end);
        let ranges = taken.into_iter().map(unpack).chain(std::iter::once(end..end));
        ranges.map(move |range| {
            let gap = start..range.start;
            start = start.max(range.end);
            gap
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn racing_claims_never_overlap_and_what_they_free_merges() {
        let (counters, slots) = (Counters::default(), [(); 512].map(|()| Slot::default()));
        let ranges = Ranges { counters: &counters, slots: &slots, space: 1..8000 };
        let owners = Vec::from_iter((0..8000).map(|_| AtomicU64::new(0)));
        let pass = |mut range: Range<u64>, from, to| {
            range.all(|unit| owners[unit as usize].swap(to, SeqCst) == from)
        };
        let churn = |most_held: usize| {
            let mut held = Vec::new();
            for step in 0..3000 {
                let name = ranges.claim(1 + step * 7 % 13, 1 << (step % 3)).unwrap();
                let range = ranges.hold(name).unwrap();
                assert!(range.start.is_multiple_of(1 << (step % 3)) && pass(range, 0, name));
                ranges.release(name, |_| panic!("it has another holder"));
                held.push(name);
                while held.len() > if step == 2999 { 0 } else { most_held } {
                    let name = held.swap_remove(step as usize * 31 % held.len());
                    ranges.release(name, |range| pass(range, name, 0));
                    assert_eq!(ranges.hold(name), None, "a rank that comes late");
                }
            }
        };
        std::thread::scope(|scope| _ = [0, 3, 50, 100].map(|most| scope.spawn(move || churn(most))));
        assert!(ranges.claim(7999, 1).is_some() && ranges.claim(1, 1).is_none());
    }
}
