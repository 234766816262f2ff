//! The state of sends and receives that could not finish at once, and the cells that they exchange.

use std::ops::{Index, IndexMut};
use std::time::Instant;

use bytemuck::{Pod, Zeroable};

use super::matching::Filter;
use crate::base::label::{Label, TransferId};
use crate::net::Token;

/// The kinds of cell. A long message goes `OFFER`, `ACCEPT`, `CHUNK`..., or `OFFER`, `RELEASE`.
pub(crate) mod kind {
    /// A whole message. The word is its tag.
    pub(crate) const WHOLE: u32 = 0;
    /// An [`Offer`](super::Offer). The word is the message's tag.
    pub(crate) const OFFER: u32 = 1;
    /// Send the data. The word is the sender's transfer, the payload the receiver's.
    pub(crate) const ACCEPT: u32 = 2;
    /// The receiver has read the data itself or does not want it. The word is the sender's transfer.
    pub(crate) const RELEASE: u32 = 3;
    /// The next bytes. The word is the receiver's transfer.
    pub(crate) const CHUNK: u32 = 4;
    /// The sender cannot get the next bytes. The word is the receiver's transfer.
    pub(crate) const CUT: u32 = 5;
    /// Added to `WHOLE` or `OFFER` in the lane of collectives.
    pub(crate) const COLLECTIVE: u32 = 8;
}

/// A message whose data stays with the sender until a receive matches it.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Offer {
    pub(crate) len: u64,
    /// Where the data lies in the sender's memory, or 0 if it is not all there.
    pub(crate) address: u64,
    pub(crate) sender: u64,
}

#[derive(Clone, Copy)]
pub(crate) enum Stage {
    Free,
    /// A send that waits for room in the inbox, or for an earlier send to the same rank.
    Queued,
    Offered,
    /// A send whose chunks go to this transfer of the receiver.
    Streaming(TransferId),
    /// A receive that waits for a message.
    Posted(Filter),
    /// A receive that waits for chunks, since the given time if it is being timed.
    Filling(Option<Instant>),
    /// A receive that is over but for telling the sender.
    Releasing,
    /// A receive whose data the link is bringing.
    Carried,
    /// An accepted send whose pieces go to this request on another node, and whether the link has one now.
    Feeding {
        request: Token,
        is_lent: bool,
    },
    /// A whole message, or a scope's put or get, which is this request and can be given up.
    Reaching(Token),
    Done,
}

pub(crate) struct Transfer {
    pub(crate) stage: Stage,
    /// Of a send, with the destination in place of the source; of a receive, once it is matched.
    pub(crate) label: Label,
    /// Byte 0 of the message is, or would be, here.
    pub(crate) buffer: *mut u8,
    /// How far a receive may write the buffer, or how far a send may read it.
    pub(crate) limit: usize,
    pub(crate) moved: usize,
    /// The size of a receive's elements, or 0 for a send.
    pub(crate) element: usize,
    /// The sender gave up before the last byte.
    pub(crate) cut: bool,
    /// It is a receive that a whole message from another node is arriving in.
    pub(crate) owes_credit: bool,
    /// The scope that must see it finish, or 0 for a blocking call.
    pub(crate) owner: usize,
}

impl Transfer {
    pub(crate) fn new(stage: Stage, buffer: *mut u8, limit: usize, owner: usize) -> Self {
        Self {
            stage,
            label: Label::default(),
            buffer,
            limit,
            moved: 0,
            element: 0,
            cut: false,
            owes_credit: false,
            owner,
        }
    }
}

/// Transfers by number. A number is used again only after both ranks have finished with it.
#[derive(Default)]
pub(crate) struct Transfers {
    slots: Vec<Transfer>,
    free: Vec<TransferId>,
}

impl Transfers {
    pub(crate) fn insert(&mut self, transfer: Transfer) -> TransferId {
        match self.free.pop() {
            Some(id) => {
                self[id] = transfer;
                id
            }
            None => {
                self.slots.push(transfer);
                (self.slots.len() - 1) as TransferId
            }
        }
    }

    pub(crate) fn remove(&mut self, id: TransferId) -> Transfer {
        self.free.push(id);
        std::mem::replace(&mut self[id], Transfer::new(Stage::Free, std::ptr::null_mut(), 0, 0))
    }

    pub(crate) fn get(&self, id: TransferId) -> Option<&Transfer> {
        self.slots.get(id as usize)
    }

    /// The first transfer of a scope from `start` on.
    pub(crate) fn next_owned_by(&self, owner: usize, start: TransferId) -> Option<TransferId> {
        (start..self.slots.len() as TransferId).find(|&id| self[id].owner == owner)
    }
}

impl Index<TransferId> for Transfers {
    type Output = Transfer;

    #[inline]
    fn index(&self, id: TransferId) -> &Transfer {
        &self.slots[id as usize]
    }
}

impl IndexMut<TransferId> for Transfers {
    #[inline]
    fn index_mut(&mut self, id: TransferId) -> &mut Transfer {
        &mut self.slots[id as usize]
    }
}
