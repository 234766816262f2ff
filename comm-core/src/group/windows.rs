//! Keeps this rank's part of a region open to other nodes until every rank has dropped it.
//!
//! A drop only sets a bit here and counts on the node. The next collective's header says that some count has risen, and
//! the ranks then find out which bits all of them have set.

use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;

use super::Group;
use crate::base::system::lock;
use crate::net::WindowId;

/// All ranks add and remove the same windows in the same order, so a window has the same key on all.
#[derive(Default)]
pub(super) struct Windows {
    open: Slab<WindowId>,
    dropped: Vec<u64>,
}

impl Group {
    /// Lists a window that all ranks have opened, and returns its key.
    pub(crate) fn list_window(&self, window: WindowId) -> usize {
        let Windows { open, dropped } = &mut *lock(&self.windows);
        let key = open.insert(window);
        dropped.resize(dropped.len().max(key / 64 + 1), 0);
        key
    }

    pub(crate) fn drop_window(&self, key: usize) {
        if self.segment.region.is_held_here() {
            lock(&self.windows).dropped[key / 64] |= 1 << (key % 64);
            self.segment.header().drops.fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn windows_open(&self) -> usize {
        lock(&self.windows).open.len()
    }

    /// A bit for each key. A window that this rank's puts have yet to land in is left for a later collective.
    pub(crate) fn dropped_windows(&self) -> Vec<u64> {
        let windows = lock(&self.windows);
        let mut bits = windows.dropped.clone();
        let Some(locked) = self.span.as_ref().map(|span| span.network.lock()) else { return bits };
        for key in keys_in(&windows.dropped)
            .filter(|&key| windows.open.get(key).is_some_and(|&it| locked.is_putting_into(it)))
        {
            bits[key / 64] &= !(1 << (key % 64));
            self.segment.header().drops.fetch_add(1, Relaxed);
        }
        bits
    }

    /// Removes the windows with these bits, or with `None` all.
    pub(crate) fn remove_windows(&self, bits: Option<&[u64]>) {
        let (Some(span), Windows { open, dropped }) = (&self.span, &mut *lock(&self.windows)) else { return };
        let all_or_own = |(word, own): (usize, &u64)| bits.map_or(u64::MAX, |bits| bits[word] & own);
        for key in keys_in(&Vec::from_iter(dropped.iter().enumerate().map(all_or_own))) {
            dropped[key / 64] &= !(1 << (key % 64));
            open.try_remove(key).inspect(|&window| span.network.lock().remove_window(window));
        }
    }
}

fn keys_in(bits: &[u64]) -> impl Iterator<Item = usize> {
    let words = bits.iter().enumerate().filter(|(_, bits)| **bits != 0);
    words.flat_map(|(word, bits)| {
        (0..64).filter(move |bit| bits >> bit & 1 == 1).map(move |bit| 64 * word + bit)
    })
}
