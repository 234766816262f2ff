//! Small records with text in them, which ranks leave in shared memory for each other's messages.

use std::fmt::{self, Write};
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};

use bytemuck::{Pod, Zeroable};

/// Up to `N` bytes of text. It may be another rank's, so it is shown without control characters.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Text<const N: usize>([u8; N]);

impl<const N: usize> Text<N> {
    /// What is too long loses a part near its beginning, since the end of a path says the most.
    pub fn new(text: impl fmt::Display) -> Self {
        let (mut text, mut bytes) = (text.to_string(), [0; N]);
        if text.len() > N {
            let gap = text.floor_char_boundary(N / 3)..text.ceil_char_boundary(text.len() - (N - N / 3 - 3));
            text.replace_range(gap, "...");
        }
        bytes[..text.len()].copy_from_slice(text.as_bytes());
        Self(bytes)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0[0] == 0
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = String::from_utf8_lossy(self.0.split(|&byte| byte == 0).next().unwrap_or_default());
        text.chars().try_for_each(|next| f.write_char(if next.is_control() { '?' } else { next }))
    }
}

/// Room in shared memory for a `T` of `WORDS` words, with one writer at a time. As zeros it is blank.
#[repr(C)]
pub(crate) struct Seqlock<T, const WORDS: usize> {
    /// Odd while there is a record. Every change raises it.
    version: AtomicU64,
    words: [AtomicU64; WORDS],
    record: PhantomData<T>,
}

impl<T: Pod, const WORDS: usize> Seqlock<T, WORDS> {
    pub(crate) fn write(&self, record: T) {
        self.wipe();
        // Pairs with the fence in `read`: who sees any of the new words sees that the version has changed.
        fence(Release);
        const { assert!(size_of::<T>() == 8 * WORDS) };
        for (word, bytes) in self.words.iter().zip(bytemuck::bytes_of(&record).as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        // Pairs with the acquire in `read`.
        self.version.fetch_add(1, Release);
    }

    pub(crate) fn wipe(&self) {
        self.version.store(self.version.load(Relaxed).next_multiple_of(2), Relaxed);
    }

    /// It never waits for the writer, which may have died: a record that is being replaced reads as none.
    pub(crate) fn read(&self) -> Option<T> {
        let version = Some(self.version.load(Acquire)).filter(|version| version % 2 == 1)?;
        let words = self.words.each_ref().map(|word| word.load(Relaxed));
        fence(Acquire);
        (self.version.load(Relaxed) == version)
            .then(|| bytemuck::pod_read_unaligned(bytemuck::cast_slice(&words)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_text_keeps_both_ends_and_is_cut_between_characters() {
        for padding in 0..4 {
            let long = format!("{}é{}:12", "a".repeat(padding), "語".repeat(40));
            let shown = Text::<32>::new(&long).to_string();
            let (head, tail) = shown.split_once("...").unwrap();
            assert!(long.starts_with(head) && long.ends_with(tail) && tail.ends_with("語:12"), "{shown}");
        }
        assert_eq!(Text::<4>::new("a\x1b\nb").to_string(), "a??b");
    }
}
