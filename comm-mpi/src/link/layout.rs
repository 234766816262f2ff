//! How frames are laid out in MPI messages.
//!
//! Before anything else a rank sends a peer an empty *knock*, which the peer finds by probing. From then on
//! the peer keeps a receive posted for that rank. No receive is for any source: in MPICH 5.0.2 over UCX,
//! such a receive never completes if its message came first.
//!
//! A frame begins with an *opening*: a [`Label`] and the start of the body, in one message that fits the
//! posted receive. Any more of the body is a second message, the *rest*, whose receive is posted with the
//! length from the label. So no receive is ever shorter than its message.

use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use comm_core::internal::Head;

use crate::raw::Api;

pub(super) const KNOCK_TAG: c_int = 0;
pub(super) const OPENING_TAG: c_int = 1;
pub(super) const REST_TAG: c_int = 2;

pub(super) const LABEL_BYTES: usize = size_of::<Label>();

/// The `len` of the last opening that a rank sends to a peer.
pub(super) const FAREWELL: usize = usize::MAX;

/// What the opening carries of a body that needs a rest. It takes a body whose length is a power of two
/// below that length, which is where libraries change to a protocol with a round trip.
const LEAD_BYTES: usize = 4 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Label {
    pub(super) head: Head,
    pub(super) len: usize,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    /// The longest opening. Up to here, copying a body at both ends costs less than a second message.
    pub(super) opening_bytes: usize,
}

impl Layout {
    /// As measured over TCP. Open MPI sends less than 64 KiB at once, so two such messages beat a longer one.
    pub(super) fn of(api: &Api) -> Self {
        Self { opening_bytes: if api.version.contains("Open MPI") { 60 << 10 } else { 96 << 10 } }
    }

    /// How much of a body of `len` bytes is in its opening.
    pub(super) fn lead(self, len: usize) -> usize {
        if len <= self.opening_bytes - LABEL_BYTES { len } else { LEAD_BYTES }
    }

    /// What two ranks must have alike, or one could send more than the other has room for.
    pub(super) fn signature(self) -> Vec<u8> {
        format!("{LABEL_BYTES} {LEAD_BYTES} {};", self.opening_bytes).into_bytes()
    }
}
