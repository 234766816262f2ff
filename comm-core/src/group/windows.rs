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

    /// A bit for each key.
    pub(crate) fn dropped_windows(&self) -> Vec<u64> {
        lock(&self.windows).dropped.clone()
    }

    /// Removes the windows with these bits, or with `None` all.
    pub(crate) fn remove_windows(&self, bits: Option<&[u64]>) {
        let (Some(span), Windows { open, dropped }) = (&self.span, &mut *lock(&self.windows)) else { return };
        for (word, own) in dropped.iter_mut().enumerate() {
            let mut left = bits.map_or(u64::MAX, |bits| bits[word] & *own);
            *own &= !left;
            while left != 0 {
                let key = 64 * word + left.trailing_zeros() as usize;
                open.try_remove(key).inspect(|&window| span.network.lock().remove_window(window));
                left &= left - 1;
            }
        }
    }
}
