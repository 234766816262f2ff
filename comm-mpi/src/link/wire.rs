//! How a frame is laid out in MPI messages.
//!
//! A frame begins with an *opening*: a [`Label`] and the start of the body, in one message that fits the
//! receive which every rank keeps posted. Any more of the body is a second message, the *rest*, whose
//! receive is posted with the length from the label. So no receive is ever shorter than its message.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use comm_core::internal::Head;

pub(super) const OPENING_TAG: c_int = 0;
pub(super) const REST_TAG: c_int = 1;

/// The longest opening. Up to here, copying a body at both ends costs less than a second message.
pub(super) const OPENING_BYTES: usize = 16 << 10;

/// What the opening carries of a body that needs a rest. It takes a body whose length is a power of two
/// below that length, which is where libraries change to a protocol with a round trip.
const LEAD_BYTES: usize = 1 << 10;

pub(super) const LABEL_BYTES: usize = size_of::<Label>();

/// The `len` of the last opening that a rank sends to a peer.
pub(super) const FAREWELL: u32 = u32::MAX;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Label {
    pub(super) head: Head,
    pub(super) from: u32,
    pub(super) len: u32,
}

impl Label {
    pub(super) fn of(opening: &[u8]) -> Self {
        bytemuck::pod_read_unaligned(&opening[..LABEL_BYTES])
    }

    /// The bytes of the body that are in the opening.
    pub(super) fn lead(&self) -> usize {
        match self.len as usize {
            _ if self.len == FAREWELL => 0,
            len if len <= OPENING_BYTES - LABEL_BYTES => len,
            _ => LEAD_BYTES,
        }
    }
}

/// What two ranks must have alike, or one could send more than the other has room for.
pub(super) fn card() -> Vec<u8> {
    format!("{LABEL_BYTES} {LEAD_BYTES} {OPENING_BYTES}").into_bytes()
}
