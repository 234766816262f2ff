//! Writing bytes that another core reads next, through the caches or past them.

use std::cell::Cell;
use std::time::Instant;

use super::stores::{StoreTuners, Stores};
use super::{Copier, instructions};
use crate::base::settings::Choice;

/// Below this, the fence after streaming stores costs more than they can save.
pub(crate) const STREAM_FROM: usize = 4 << 10;

/// Reading the clock costs as much as copying a kilobyte, so one copy is timed in this many bytes.
const BYTES_BETWEEN_TIMINGS: usize = 64 << 10;

/// What streamed bytes cost the reader, who finds them in memory and not in a cache, as a part of the time until
/// the copy returns.
const READERS_SHARE: f32 = 0.8;

/// The blocks in which a long range is copied from its end.
const BLOCK: usize = 32 << 10;

/// What comes after the range that is written.
#[derive(Clone, Copy)]
enum Beyond {
    NextWrite,
    /// Lines that others may be using.
    Unknown,
}

/// Copies for one reader or one group of readers.
///
/// An ordinary store must first take the line from the cache of whoever read it last. Between cores
/// that share a cache that is cheap; between others, streaming stores are several times faster. The string
/// instruction beats both on some processors, for some addresses.
#[derive(Debug)]
pub(crate) struct Writer {
    pub(crate) copier: Copier,
    streaming: Choice,
    /// For ranges that the reader could find in a cache, and for longer ones.
    tuners: [StoreTuners; 2],
    untimed_bytes: Cell<usize>,
}

impl Writer {
    pub(crate) fn new(copier: Copier, streaming: Choice) -> Self {
        Self { copier, streaming, tuners: Default::default(), untimed_bytes: Cell::new(0) }
    }

    /// Writes a range at whose end the next write will go on, as in a ring.
    ///
    /// # Safety
    /// As for [`Copier::copy`].
    #[inline(always)]
    pub(crate) unsafe fn write(&self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len < STREAM_FROM {
                self.copier.copy(to, from, len)
            } else {
                self.write_long(to, from, len, Beyond::NextWrite)
            }
        }
    }

    /// Writes a range, and leaves the lines beyond it where they are.
    ///
    /// # Safety
    /// As for [`Copier::copy`].
    #[inline(always)]
    pub(crate) unsafe fn write_last(&self, to: *mut u8, from: *const u8, len: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            if len < STREAM_FROM {
                self.copier.copy(to, from, len)
            } else {
                self.write_long(to, from, len, Beyond::Unknown)
            }
        }
    }

    /// # Safety
    /// As for [`Copier::copy`], with `len` at least [`STREAM_FROM`].
    unsafe fn write_long(&self, to: *mut u8, from: *const u8, len: usize, beyond: Beyond) {
        let is_due = self.untimed_bytes.get() + len >= BYTES_BETWEEN_TIMINGS;
        self.untimed_bytes.update(|bytes| if is_due { 0 } else { bytes + len });
        let is_timed = is_due && self.streaming != Choice::On;

        // The source, the target and the other cores' data all compete for the shared cache.
        let is_huge = len >= self.copier.caches.shared / 4;
        let tuners = &self.tuners[usize::from(is_huge)];
        let aligned_alike = (to.addr() ^ from.addr()).is_multiple_of(64);
        let stores = tuners.choose(self.streaming, aligned_alike, is_timed);

        let began = is_timed.then(Instant::now);
        // SAFETY: the caller's promise.
        unsafe { self.store(stores, to, from, len, beyond) };
        let Some(began) = began else { return };
        let readers_share =
            (stores == Stores::Streaming && !is_huge).then(|| began.elapsed().mul_f32(READERS_SHARE));
        // A short streaming copy fits the core's buffers, so on Zen 5 it returns in a fifth of its time.
        instructions::finish_stores();
        tuners.record(stores, aligned_alike, began.elapsed() + readers_share.unwrap_or_default(), len);
    }

    /// # Safety
    /// As for [`write_long`](Self::write_long).
    unsafe fn store(&self, stores: Stores, to: *mut u8, from: *const u8, len: usize, beyond: Beyond) {
        let Copier { loops, caches } = &self.copier;
        let string = loops.string.filter(|_| stores == Stores::String);
        // SAFETY: the caller's promise, for the range or for a part of it that is long enough.
        unsafe {
            match beyond {
                _ if stores == Stores::Streaming => (loops.streaming)(to, from, len),
                Beyond::NextWrite => string.unwrap_or(loops.claiming)(to, from, len),
                Beyond::Unknown if len < caches.private / 2 => string.unwrap_or(loops.cached)(to, from, len),
                // Programs write and read from the start. So when source and target do not fit the cache together,
                // the end of the source is what is still in it, and the start of the target what should be.
                Beyond::Unknown => {
                    for at in (0..len).step_by(BLOCK).rev() {
                        let (to, from, len) = (to.add(at), from.add(at), BLOCK.min(len - at));
                        match string {
                            Some(string) if len >= STREAM_FROM => string(to, from, len),
                            _ => self.copier.copy(to, from, len),
                        }
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::{Caches, Loops};
    use super::*;
    use crate::base::reduce::Simd;

    #[test]
    fn every_way_writes_exactly_its_range() {
        let copier = Copier::new(Simd::best(), Caches { private: 4 * BLOCK, shared: usize::MAX }, true);
        let source = Vec::from_iter((0..3 * BLOCK as u32).map(|i| (i % 251) as u8));
        for len in [STREAM_FROM, 2 * BLOCK - 1, 2 * BLOCK, 2 * BLOCK + 7, 2 * BLOCK + STREAM_FROM + 1] {
            for beyond in [Beyond::NextWrite, Beyond::Unknown] {
                for stores in [Stores::Loop, Stores::String, Stores::Streaming] {
                    let (writer, mut target) = (Writer::new(copier, Choice::Off), vec![255; 3 + len + 70]);
                    // SAFETY: both ranges lie in their vectors.
                    unsafe { writer.store(stores, target.as_mut_ptr().add(3), source.as_ptr(), len, beyond) };
                    assert!(target == [&[255; 3], &source[..len], &[255; 70]].concat(), "{len} bytes");
                }
            }
        }
    }

    thread_local! {
        /// Which of the three ways is the quick one, and how often each has been taken.
        static QUICK: Cell<usize> = const { Cell::new(0) };
        static TURNS: [Cell<usize>; 3] = const { [const { Cell::new(0) }; 3] };
    }

    fn pretend<const WAY: usize>(_: *mut u8, _: *const u8, _: usize) {
        TURNS.with(|turns| turns[WAY].update(|turns| turns + 1));
        if QUICK.get() != WAY {
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    #[test]
    fn the_quickest_of_the_three_ways_gets_most_turns() {
        let loops = Loops {
            cached: pretend::<0>,
            claiming: pretend::<0>,
            streaming: pretend::<1>,
            string: Some(pretend::<2>),
        };
        let copier = Copier { loops, caches: Caches { private: usize::MAX, shared: usize::MAX } };
        let (source, mut target) = (vec![0; BYTES_BETWEEN_TIMINGS], vec![0; BYTES_BETWEEN_TIMINGS]);
        for quick in 0..3 {
            QUICK.set(quick);
            let (writer, before) =
                (Writer::new(copier, Choice::Auto), TURNS.with(|turns| turns[quick].get()));
            // SAFETY: the ranges are the two vectors.
            (0..2000)
                .for_each(|_| unsafe { writer.write(target.as_mut_ptr(), source.as_ptr(), source.len()) });
            let turns = TURNS.with(|turns| turns[quick].get()) - before;
            assert!(turns > 1000, "way {quick} had {turns} turns of 2000");
        }
    }
}
