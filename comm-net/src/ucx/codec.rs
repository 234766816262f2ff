//! What this link adds to the bytes that it sends, and checks when they arrive.

use std::cell::RefCell;

use comm_core::internal::{ByRank, Head};
use hmac_sha256::HMAC;

use super::safe::Header;

/// The number of a pair's first message. Only 32 bits travel, and starting here makes them wrap early.
pub(super) const FIRST_NUMBER: u64 = u32::MAX as u64 - 20;

const SEAL_LEN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Label {
    /// The sender's connection stands. It is not one of the numbered messages.
    Hello,
    Frame(Head),
    /// The sender's last message. An answer tells it that all the others have arrived.
    Farewell {
        wants_answer: bool,
    },
}

/// Tells this job's messages, endpoint addresses and keys from any others.
pub(super) struct Codec {
    secret: [u8; 32],
    /// By peer: what this rank's messages to it carry, and what those from it must. Each is good for one
    /// direction of one pair, so whoever takes over a dead rank's port learns nothing of use.
    stamps: RefCell<ByRank<Option<[u64; 2]>>>,
    rank: u32,
}

impl Codec {
    pub(super) fn new(secret: &[u8; 32], rank: u32, size: usize) -> Self {
        Self { secret: *secret, stamps: RefCell::new(ByRank::new(size, None, |_, _| None)), rank }
    }

    #[inline]
    fn stamps_of(&self, peer: usize) -> [u64; 2] {
        let known = self.stamps.borrow()[peer];
        known.unwrap_or_else(|| *self.stamps.borrow_mut()[peer].insert(self.derive_stamps(peer as u32)))
    }

    #[cold]
    fn derive_stamps(&self, peer: u32) -> [u64; 2] {
        let (low, high) = (self.rank.min(peer), self.rank.max(peer));
        let digest = HMAC::mac(format!("unicomm ucx stamp {low} {high}"), self.secret);
        let [up, down, ..] = bytemuck::cast::<_, [u64; 4]>(digest).map(u64::from_le);
        if self.rank < peer { [up, down] } else { [down, up] }
    }

    /// A header and how many of its words count.
    #[inline]
    pub(super) fn header(&self, to: usize, number: u64, label: &Label) -> (Header, usize) {
        let (stamp, origin) = (self.stamps_of(to)[0], u64::from(self.rank) << 32 | u64::from(number as u32));
        match *label {
            Label::Hello => ([stamp, origin, 0, 0, 0, 0, 0, 0].map(u64::to_le), 2),
            Label::Frame([a, b, c, d, e, f]) => ([stamp, origin, a, b, c, d, e, f].map(u64::to_le), 8),
            Label::Farewell { wants_answer } => {
                ([stamp, origin, wants_answer.into(), 0, 0, 0, 0, 0].map(u64::to_le), 3)
            }
        }
    }

    /// The sender, the low bits of the message's number, and its label. `None` if it is not this job's.
    #[inline]
    pub(super) fn read(&self, header: &[u8]) -> Option<(usize, u32, Label)> {
        let ([stamp, origin, rest @ ..], []) = header.as_chunks::<8>() else { return None };
        let label = match rest {
            [] => Label::Hello,
            [wants_answer] => Label::Farewell { wants_answer: *wants_answer != [0; 8] },
            head => Label::Frame(<[[u8; 8]; 6]>::try_from(head).ok()?.map(u64::from_le_bytes)),
        };
        let origin = u64::from_le_bytes(*origin);
        let from = (origin >> 32) as usize;
        let is_in_job = from < self.stamps.borrow().size;
        (is_in_job && u64::from_le_bytes(*stamp) == self.stamps_of(from)[1]).then_some((
            from,
            origin as u32,
            label,
        ))
    }

    /// UCX parses addresses and keys with no regard to their lengths, so they travel under a seal that says
    /// who made them, and for which `window`, if any.
    pub(super) fn seal(&self, window: Option<u64>, contents: &[u8]) -> Vec<u8> {
        [&self.digest(self.rank as usize, window, contents), contents].concat()
    }

    pub(super) fn unseal<'a>(&self, maker: usize, window: Option<u64>, sealed: &'a [u8]) -> Option<&'a [u8]> {
        let (seal, contents) = sealed.split_first_chunk()?;
        (*seal == self.digest(maker, window, contents)).then_some(contents)
    }

    /// The same codec for another thread.
    pub(super) fn recipe(&self) -> impl Fn() -> Self + Send + Sync + use<> {
        let (secret, rank, size) = (self.secret, self.rank, self.stamps.borrow().size);
        move || Self::new(&secret, rank, size)
    }

    fn digest(&self, maker: usize, window: Option<u64>, contents: &[u8]) -> [u8; SEAL_LEN] {
        let mut hash = HMAC::new(self.secret);
        hash.update(format!("unicomm ucx seal {maker} {window:?};"));
        hash.update(contents);
        let digest = hash.finalize();
        std::array::from_fn(|at| digest[at])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_header_of_this_job_and_pair_is_read() {
        let [sender, codec, other, stranger] =
            [(1, 5), (1, 3), (1, 4), (2, 3)].map(|(job, rank)| Codec::new(&[job; 32], rank, 6));
        for label in
            [Label::Hello, Label::Frame([1, 2, 3, 4, 5, u64::MAX]), Label::Farewell { wants_answer: true }]
        {
            let (header, words) = sender.header(3, 1 << 32 | 9, &label);
            let bytes: &[u8] = bytemuck::cast_slice(&header[..words]);
            assert_eq!((codec.read(bytes), stranger.read(bytes)), (Some((5, 9, label)), None));
            assert_eq!((other.read(bytes), sender.read(bytes)), (None, None));
            for len in [0, 8, bytes.len() - 1] {
                assert_eq!(codec.read(&bytes[..len]), None);
            }
            assert_eq!(codec.read(&[bytes, &[0; 16]].concat()), None);
        }
    }
}
