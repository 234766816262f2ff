//! What precedes each body on the wire: the core's head, then a word with a mark and the body's length.

use comm_core::internal::{Head, LONGEST_BODY};

/// Shows at once if the two ends ever disagree about where a frame begins.
const MARK: u64 = u32::from_le_bytes(*b"uni1") as u64;

pub(super) const HEADER: usize = size_of::<Head>() + size_of::<u64>();

pub(super) type Header = [u8; HEADER];

#[inline]
pub(super) fn encode(&[a, b, c, d, e, f]: &Head, len: usize) -> Header {
    bytemuck::cast([a, b, c, d, e, f, MARK << 32 | len as u64].map(u64::to_le))
}

/// The head and the length of the body, or what is wrong with them.
#[inline]
pub(super) fn decode(header: &Header) -> Result<(Head, usize), String> {
    let [head @ .., last] = bytemuck::cast::<_, [u64; 7]>(*header).map(u64::from_le);
    match (last >> 32, last as u32 as usize) {
        (MARK, len @ ..=LONGEST_BODY) => Ok((head, len)),
        (MARK, len) => Err(format!("it sent a frame of {len} bytes, but the longest is {LONGEST_BODY}")),
        _ => Err("it sent something that is not a frame".into()),
    }
}
