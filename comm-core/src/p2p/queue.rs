//! A queue from which entries leave in any order, and are found by source and tag however many wait.
//!
//! Programs mostly receive in the order of sending, so a search looks at the front first. Only one that
//! fails there indexes the rest, and only for the kind of search that it is.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;

/// How many places at the front a search looks through before it turns to an index.
const FRONT: usize = 8;

/// A long queue is indexed afresh several times as it drains. The indexes keep their room through that.
const CLEARINGS_PER_PEAK: u8 = 8;

/// Which of source and tag a search goes by: a bit for each.
pub(super) type Shape = usize;

pub(super) const SHAPES: usize = 4;

/// An entry's place in the order of arrival. It holds until the queue next changes.
pub(super) type Place = usize;

/// Names an entry for as long as it is in its queue. Later entries have greater ones.
pub(super) type Stamp = u64;

pub(super) trait Keyed {
    /// What a search of this shape finds the entry by, if it finds it at all.
    fn key(&self, shape: Shape) -> Option<u64>;
}

/// The places that have each key, as a chain. An entry that leaves stays in it until a search comes by.
#[derive(Default)]
struct Index {
    /// The first and the last place of each chain.
    chains: FxHashMap<u64, (Place, Place)>,
    /// For each place that has been indexed, the next in its chain.
    next: Vec<Place>,
}

impl Index {
    /// Indexes the next place.
    #[inline]
    fn push(&mut self, key: Option<u64>) {
        let place = self.next.len();
        self.next.push(place);
        if let Some(key) = key {
            let (_, last) = self.chains.entry(key).or_insert((place, place));
            self.next[std::mem::replace(last, place)] = place;
        }
    }

    /// Keeps room for `places`: getting memory anew costs more than filling it.
    fn clear(&mut self, places: usize) {
        self.chains.clear();
        self.chains.shrink_to(places);
        self.next.clear();
        self.next.shrink_to(2 * places);
    }

    fn first(&mut self, key: u64, is_taken: impl Fn(Place) -> bool) -> Option<Place> {
        let (first, last) = self.chains.get_mut(&key)?;
        while !is_taken(*first) {
            if first == last {
                return None;
            }
            *first = self.next[*first];
        }
        Some(*first)
    }
}

pub(super) struct Queue<T> {
    /// An entry that leaves from behind the first leaves a gap.
    slots: VecDeque<(Stamp, Option<T>)>,
    pushed: Stamp,
    first: Place,
    gaps: usize,
    indexes: Option<Box<[Index; SHAPES]>>,
    is_indexed: bool,
    /// The most places that have been indexed lately, and how often the indexes have been cleared since.
    peak: usize,
    clearings: u8,
    /// A bit for each shape that finds some entry that has come since the queue was last empty.
    shapes: u8,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self {
            slots: VecDeque::new(),
            pushed: 0,
            first: 0,
            gaps: 0,
            indexes: None,
            is_indexed: false,
            peak: 0,
            clearings: 0,
            shapes: 0,
        }
    }
}

impl<T: Keyed> Queue<T> {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.slots.is_empty()
    }

    #[inline(always)]
    pub(super) fn push(&mut self, entry: T) -> Stamp {
        let shapes =
            (0..SHAPES).fold(0, |shapes, shape| shapes | u8::from(entry.key(shape).is_some()) << shape);
        self.shapes = if self.slots.is_empty() { shapes } else { self.shapes | shapes };
        self.pushed += 1;
        self.slots.push_back((self.pushed, Some(entry)));
        self.pushed
    }

    /// The first entry that `fits`. `keys` gives, for each shape, the key that such entries have, if any can.
    #[inline(always)]
    pub(super) fn find(
        &mut self,
        fits: impl Fn(&T) -> bool,
        keys: impl FnOnce() -> [Option<u64>; SHAPES],
    ) -> Option<Place> {
        if self.slots.front()?.1.as_ref().is_some_and(&fits) {
            return Some(self.first);
        }
        // Once there is an index, it is quicker than a look at more than the first.
        let front = if self.is_indexed { 1 } else { FRONT }.min(self.slots.len());
        match (1..front).find(|&offset| self.slots[offset].1.as_ref().is_some_and(&fits)) {
            Some(offset) => Some(self.first + offset),
            None if self.slots.len() == front => None,
            None => self.look_up(keys()),
        }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.slots.iter().filter_map(|slot| slot.1.as_ref())
    }

    /// The place of an entry that is in the queue.
    pub(super) fn place_of(&self, stamp: Stamp) -> Place {
        self.first + self.slots.partition_point(|slot| slot.0 < stamp)
    }

    #[inline(never)]
    fn look_up(&mut self, keys: [Option<u64>; SHAPES]) -> Option<Place> {
        self.is_indexed = true;
        let entry = |place: Place| self.slots.get(place.checked_sub(self.first)?)?.1.as_ref();
        let (indexes, mut found) = (self.indexes.get_or_insert_default(), None::<Place>);
        for shape in 0..SHAPES {
            let (index, Some(key), 1) = (&mut indexes[shape], keys[shape], self.shapes >> shape & 1) else {
                continue;
            };
            for place in index.next.len()..self.first + self.slots.len() {
                index.push(entry(place).and_then(|entry| entry.key(shape)));
            }
            if let Some(place) = index.first(key, |place| entry(place).is_some()) {
                found = Some(found.map_or(place, |other| other.min(place)));
            }
        }
        found
    }

    #[inline]
    pub(super) fn get(&self, place: Place) -> &T {
        self.slots[place - self.first].1.as_ref().expect("a place that was just found has an entry")
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, place: Place) -> T {
        if place == self.first && self.gaps == 0 && !self.is_indexed {
            return self
                .slots
                .pop_front()
                .and_then(|slot| slot.1)
                .expect("a place that was just found has an entry");
        }
        self.remove_anywhere(place)
    }

    #[inline(never)]
    fn remove_anywhere(&mut self, place: Place) -> T {
        let entry =
            self.slots[place - self.first].1.take().expect("a place that was just found has an entry");
        self.gaps += 1;
        while self.slots.pop_front_if(|slot| slot.1.is_none()).is_some() {
            (self.first, self.gaps) = (self.first + 1, self.gaps - 1);
        }
        // The removals since the last time pay for closing the gaps, and for indexing again.
        let entries = self.slots.len() - self.gaps;
        if entries <= FRONT / 2 || self.first + self.gaps > 8 * entries {
            if let Some(indexes) = self.indexes.as_mut().filter(|_| self.is_indexed) {
                let used = self.first + self.slots.len();
                (self.peak, self.clearings) = match self.clearings {
                    ..CLEARINGS_PER_PEAK if used < self.peak => (self.peak, self.clearings + 1),
                    _ => (used, 0),
                };
                indexes.iter_mut().for_each(|index| index.clear(self.peak));
            }
            self.slots.retain(|slot| slot.1.is_some());
            (self.first, self.gaps, self.is_indexed) = (0, 0, false);
        }
        entry
    }

    #[cfg(test)]
    pub(super) fn places(&self) -> usize {
        self.slots.len()
    }
}
