//! The state of sends and receives that could not finish at once.

use bytemuck::{Pod, Zeroable};

use super::queue::Stamp;
use crate::base::label::{Label, TransferId};
use crate::net::Token;

/// A message whose data stays with the sender until a receive matches it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Offer {
    pub(super) len: u64,
    /// Where the data lies in the sender's memory, or 0 if it is not all there or the sender is on another node.
    pub(super) address: u64,
    pub(super) sender: TransferId,
    /// Whether the sender may have turned to other work.
    pub(super) is_nonblocking: u32,
}

#[derive(Clone, Copy)]
pub(super) enum Stage {
    /// A send that waits for credit, for room in the inbox, or for an earlier send to the same rank.
    Queued,
    Offered,
    /// An accepted send, the receiver's number for it, and whether the link has a piece of it now.
    Sending {
        receiver: Token,
        is_lent: bool,
    },
    /// A receive that waits for a message. Its label has the source and the lane that it asks for.
    Posted(Stamp),
    /// A receive that has yet to tell this transfer of the sender whether it wants the data.
    Answering {
        sender: TransferId,
        accepts: bool,
    },
    Receiving,
    /// A whole message, put or get that the link has as this request, and that can be given up.
    Lent(Token),
    Done,
}

pub(super) struct Transfer {
    pub(super) stage: Stage,
    /// Of a send, with the destination in place of the source; of a receive, once it is matched.
    pub(super) label: Label,
    /// Byte 0 of the message is, or would be, here.
    pub(super) buffer: *mut u8,
    /// How far a receive may write the buffer, or how far a send may read it.
    pub(super) limit: usize,
    pub(super) moved: usize,
    /// The size of a receive's elements, or 0 for a send.
    pub(super) element: usize,
    /// The sender gave up before the last byte.
    pub(super) cut: bool,
    /// It is a receive from any source, and whether its sender was lost before the last byte.
    pub(super) is_from_any: bool,
    pub(super) is_lost: bool,
    /// It is a receive that a whole message from another node is arriving in.
    pub(super) owes_credit: bool,
    /// It is a receive that was waiting when its offer came.
    pub(super) takes_ahead: bool,
    /// Nobody will ask for it, so it is forgotten as soon as it is done.
    pub(super) is_detached: bool,
    /// It is listed among the endpoint's finished transfers when it is done.
    pub(super) is_watched: bool,
    /// For a receive that has no buffer until it is matched. Until then `buffer` is this function's first argument.
    pub(super) allocate: Option<Allocate>,
}

/// Gives room for a message of so many bytes, or less if there is no memory.
pub(crate) type Allocate = unsafe fn(*mut u8, usize) -> *mut [u8];

impl Transfer {
    #[inline]
    pub(super) fn new(label: Label, buffer: *mut u8, limit: usize, element: usize) -> Self {
        Self {
            stage: Stage::Queued,
            label,
            buffer,
            limit,
            moved: 0,
            element,
            cut: false,
            owes_credit: false,
            is_detached: false,
            takes_ahead: false,
            is_watched: false,
            is_from_any: false,
            is_lost: false,
            allocate: None,
        }
    }

    /// Gives a receive its message.
    #[inline]
    pub(super) fn match_with(&mut self, label: Label) {
        self.label = label;
        if let Some(allocate) = self.allocate.take() {
            // SAFETY: whoever started the receive keeps the argument valid.
            let room = unsafe { allocate(self.buffer, label.bytes) };
            (self.buffer, self.limit) = (room.cast(), room.len());
        }
    }
}
