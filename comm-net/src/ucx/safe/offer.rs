//! The receiver's side of a rendezvous.

use std::ffi::c_void;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::worker::Shared;
use super::{Purpose, Ticket, log};

/// A body that can be fetched. Dropping it declines, which ends the sender's operation.
pub(crate) struct Offer {
    pub(super) shared: Rc<Shared>,
    pub(super) descriptor: Option<NonNull<c_void>>,
    pub(super) len: usize,
}

impl Offer {
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Fetches the body from `peer`. Returns `true` if it is all there. Otherwise an event follows.
    ///
    /// # Safety
    ///
    /// `into` has room for the body, and stays writable until the operation ends or the worker goes.
    pub(crate) unsafe fn receive(mut self, peer: usize, into: NonNull<u8>) -> bool {
        let descriptor = self.descriptor.take().map_or(ptr::null_mut(), NonNull::as_ptr);
        let (shared, into) = (&self.shared, into.as_ptr().cast());
        // SAFETY: the descriptor was kept for this call, which takes it over. The caller vouches for `into`.
        shared.start(Ticket { peer, purpose: Purpose::Receive }, |_, parameters| unsafe {
            (shared.call().ucp_am_recv_data_nbx)(shared.handle, descriptor, into, self.len, parameters)
        })
    }
}

impl Drop for Offer {
    fn drop(&mut self) {
        if let Some(descriptor) = self.descriptor {
            let shared = &self.shared;
            // SAFETY: the descriptor was kept and never used, and its callback has returned.
            log::capturing(|| unsafe {
                (shared.call().ucp_am_data_release)(shared.handle, descriptor.as_ptr())
            });
        }
    }
}
