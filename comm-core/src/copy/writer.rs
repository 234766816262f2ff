//! Writing bytes that another core reads next, through the caches or past them.

use std::cell::Cell;
use std::time::Instant;

use super::{Copier, Race, Way};
use crate::settings::Choice;

/// Below this, the fence after streaming stores costs more than they can save.
pub(crate) const STREAM_FROM: usize = 4 << 10;

/// Reading the clock costs as much as copying a kilobyte, so one copy is timed in this many bytes.
const BYTES_BETWEEN_TIMINGS: usize = 64 << 10;

/// Streamed bytes cost the reader more too, since it finds them in memory and not in a cache.
const STREAMING_HANDICAP: f32 = 1.8;

/// Copies for one reader or one group of readers.
///
/// An ordinary store must first take the line from the cache of whoever read it last. Between cores
/// that share a cache that is cheap; between others, streaming stores are several times faster.
#[derive(Debug)]
pub(crate) struct Writer {
    copier: Copier,
    streaming: Choice,
    race: Race,
    untimed_bytes: Cell<usize>,
}

impl Writer {
    pub(crate) fn new(copier: Copier, streaming: Choice) -> Self {
        Self { copier, streaming, race: Race::default(), untimed_bytes: Cell::new(0) }
    }

    /// # Safety
    /// As for [`Copier::copy`].
    #[inline(always)]
    pub(crate) unsafe fn write(&self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len < STREAM_FROM { self.copier.copy(to, from, len) } else { self.write_long(to, from, len) }
        }
    }

    /// # Safety
    /// As for [`Copier::copy`], with `len` at least [`STREAM_FROM`].
    unsafe fn write_long(&self, to: *mut u8, from: *const u8, len: usize) {
        let copy = |way| {
            let bulk = self.copier.streaming.filter(|_| way == Way::Rival).unwrap_or(self.copier.cached);
            // SAFETY: the caller's promise.
            unsafe { bulk(to, from, len) }
        };
        match self.streaming {
            Choice::On => copy(Way::Rival),
            Choice::Off => copy(Way::Usual),
            Choice::Auto if self.untimed_bytes.get() + len < BYTES_BETWEEN_TIMINGS => {
                self.untimed_bytes.set(self.untimed_bytes.get() + len);
                copy(self.race.leader());
            }
            Choice::Auto => {
                self.untimed_bytes.set(0);
                let (way, began) = (self.race.pick(), Instant::now());
                copy(way);
                self.race.record(way, began, len, STREAMING_HANDICAP);
            }
        }
    }
}
