//! A connection to one peer, and the operations on it.

use std::ptr::{self, NonNull};
use std::rc::Rc;

use super::callbacks::on_failure;
use super::worker::{LONGEST_COPY, MESSAGE_ID, Shared, status_of};
use super::{Failure, Header, Purpose, Ticket, Worker, log};
use crate::ucx::raw::*;

/// Dropping it cuts the connection at once. Its operations then end with failures.
///
/// Each operation returns `true` if it has succeeded already. Otherwise an event follows.
pub(crate) struct Endpoint {
    shared: Rc<Shared>,
    handle: ucp_ep_h,
    peer: usize,
}

/// What opens a peer's window to one endpoint.
pub(crate) struct RemoteKey {
    shared: Rc<Shared>,
    handle: ucp_rkey_h,
}

/// Bytes to send.
pub(crate) enum Payload {
    Lent(NonNull<[u8]>),
    Owned(Vec<u8>),
    /// To be copied before the call returns.
    Brief(NonNull<[u8]>),
}

impl Endpoint {
    /// Begins to connect.
    ///
    /// # Safety
    ///
    /// `address` is that of a UCX worker. UCX trusts the lengths inside it.
    pub(crate) unsafe fn new(worker: &Worker, peer: usize, address: &[u8]) -> Result<Self, Failure> {
        let shared = &worker.shared;
        let parameters = ucp_ep_params_t {
            field_mask: UCP_EP_PARAM_FIELD_REMOTE_ADDRESS
                | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE
                | UCP_EP_PARAM_FIELD_ERR_HANDLER,
            address: address.as_ptr().cast(),
            err_mode: UCP_ERR_HANDLING_MODE_PEER,
            err_handler: ucp_err_handler_t {
                cb: Some(on_failure),
                arg: Rc::as_ptr(shared).cast_mut().cast(),
            },
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the caller vouches for the address, and the endpoint keeps `shared` alive.
        let status = log::capturing(|| unsafe {
            (shared.call().ucp_ep_create)(shared.handle, &parameters, &mut handle)
        });
        shared.api().check(status)?;
        shared.peers.borrow_mut().insert(handle, peer);
        Ok(Self { shared: Rc::clone(shared), handle, peer })
    }

    /// Sends a message whose header is the first `words` of `header`.
    ///
    /// # Safety
    ///
    /// Lent bytes stay readable until the operation ends or the worker goes, and brief ones for this call.
    #[inline]
    pub(crate) unsafe fn send(&self, purpose: Purpose, header: &Header, words: usize, body: Payload) -> bool {
        let len = size_of_val(&header[..words]);
        // UCX then sends a short body inline, instead of from where it lies.
        let is_short = matches!(body, Payload::Brief(bytes) if bytes.len() <= LONGEST_COPY);
        let hint = if is_short { UCP_OP_ATTR_FLAG_FAST_CMPL } else { 0 };
        // SAFETY: the slot is this operation's, and keeps the header in place. The caller vouches for the body.
        self.start(purpose, |call, slot, parameters| unsafe {
            let parameters =
                &ucp_request_param_t { op_attr_mask: parameters.op_attr_mask | hint, ..*parameters };
            (*slot).header = *header;
            let (header, body) = ((&raw const (*slot).header).cast(), body.settle(&mut (*slot).copy));
            (call.ucp_am_send_nbx)(self.handle, MESSAGE_ID, header, len, body.cast(), body.len(), parameters)
        })
    }

    /// Sends an empty message that makes the two ends exchange their ids, which keep-alive checks and long
    /// transfers need.
    pub(crate) fn greet(&self) -> bool {
        self.start(Purpose::Greet, |call, _, parameters| {
            let op_attr_mask = parameters.op_attr_mask | UCP_OP_ATTR_FIELD_FLAGS;
            let parameters =
                ucp_request_param_t { op_attr_mask, flags: UCP_AM_SEND_FLAG_REPLY, ..*parameters };
            // SAFETY: the endpoint is live, and no memory is passed.
            unsafe {
                (call.ucp_am_send_nbx)(self.handle, MESSAGE_ID, ptr::null(), 0, ptr::null(), 0, &parameters)
            }
        })
    }

    /// Ends when the connection stands and all earlier puts and messages are at the peer.
    pub(crate) fn flush(&self, purpose: Purpose) -> bool {
        // SAFETY: the endpoint is live.
        self.start(purpose, |call, _, parameters| unsafe { (call.ucp_ep_flush_nbx)(self.handle, parameters) })
    }

    /// # Safety
    ///
    /// `packed` is a key that this peer packed. UCX trusts the lengths inside it.
    pub(crate) unsafe fn unpack(&self, packed: &[u8]) -> Result<Rc<RemoteKey>, Failure> {
        let (unpack, mut handle) = (self.shared.call().ucp_ep_rkey_unpack, ptr::null_mut());
        // SAFETY: the caller vouches for the key.
        let status = log::capturing(|| unsafe { unpack(self.handle, packed.as_ptr().cast(), &mut handle) });
        self.shared.api().check(status)?;
        Ok(Rc::new(RemoteKey { shared: Rc::clone(&self.shared), handle }))
    }

    /// Ends when `data` can be used again, which may be before it is at the peer.
    ///
    /// # Safety
    ///
    /// This endpoint unpacked `key`, whose window has room at `address`. `data` is valid as for `send`.
    pub(crate) unsafe fn put(&self, token: u64, data: Payload, key: &Rc<RemoteKey>, address: u64) -> bool {
        // SAFETY: the slot is this operation's, and keeps the key. The caller vouches for the rest.
        self.start(Purpose::Put(token), |call, slot, parameters| unsafe {
            (*slot).key = Some(Rc::clone(key));
            let data = data.settle(&mut (*slot).copy);
            (call.ucp_put_nbx)(self.handle, data.cast(), data.len(), address, key.handle, parameters)
        })
    }

    /// # Safety
    ///
    /// As for `put`, and `into` stays writable until the operation ends or the worker goes.
    pub(crate) unsafe fn get(
        &self,
        token: u64,
        into: NonNull<[u8]>,
        key: &Rc<RemoteKey>,
        address: u64,
    ) -> bool {
        // SAFETY: as in `put`.
        self.start(Purpose::Get(token), |call, slot, parameters| unsafe {
            (*slot).key = Some(Rc::clone(key));
            (call.ucp_get_nbx)(self.handle, into.as_ptr().cast(), into.len(), address, key.handle, parameters)
        })
    }

    #[inline]
    fn start(
        &self,
        purpose: Purpose,
        begin: impl FnOnce(&Functions, *mut super::worker::Slot, &ucp_request_param_t) -> ucs_status_ptr_t,
    ) -> bool {
        let ticket = Ticket { peer: self.peer, purpose };
        self.shared.start(ticket, |slot, parameters| begin(self.shared.call(), slot, parameters))
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.shared.peers.borrow_mut().remove(&self.handle);
        let call = self.shared.call();
        let parameters = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS,
            flags: UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        // SAFETY: this owns the handle. A request that is freed early still runs to its end.
        log::capturing(|| unsafe {
            let outcome = (call.ucp_ep_close_nbx)(self.handle, &parameters);
            if status_of(outcome).is_none() {
                (call.ucp_request_free)(outcome);
            }
        });
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: operations that use the key hold it, so there are none. Its worker is live.
        unsafe { (self.shared.call().ucp_rkey_destroy)(self.handle) };
    }
}

impl Payload {
    /// Makes lent or brief bytes its own.
    ///
    /// # Safety
    ///
    /// They are readable.
    pub(crate) unsafe fn own(&mut self) {
        if let Self::Lent(bytes) | Self::Brief(bytes) = *self {
            let mut copy = Vec::new();
            // SAFETY: the caller vouches for them.
            unsafe { copy_into(&mut copy, bytes) };
            *self = Self::Owned(copy);
        }
    }

    /// Where the bytes are from now on, which is in `copy` unless they are lent.
    #[inline]
    unsafe fn settle(self, copy: &mut Vec<u8>) -> *const [u8] {
        match self {
            Self::Lent(bytes) => return bytes.as_ptr(),
            Self::Owned(bytes) => *copy = bytes,
            // SAFETY: the callers of `send` and `put` vouch for them.
            Self::Brief(bytes) => unsafe { copy_into(copy, bytes) },
        }
        ptr::slice_from_raw_parts(copy.as_ptr(), copy.len())
    }
}

/// It makes no reference to `bytes`, which others may be writing.
#[inline]
unsafe fn copy_into(copy: &mut Vec<u8>, bytes: NonNull<[u8]>) {
    copy.clear();
    copy.reserve_exact(bytes.len());
    // SAFETY: the source is readable, and there is room for it.
    unsafe {
        ptr::copy_nonoverlapping(bytes.as_ptr().cast(), copy.as_mut_ptr(), bytes.len());
        copy.set_len(bytes.len());
    }
}
