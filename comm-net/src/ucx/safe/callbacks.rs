//! What UCX calls back, always inside a call that this thread is making on the worker.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::slice;

use super::worker::{Receiver, Shared, Slot};
use super::{Body, Event};
use crate::ucx::raw::*;

pub(super) unsafe extern "C" fn on_message(
    shared: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    len: usize,
    parameters: *const ucp_am_recv_param_t,
) -> ucs_status_t {
    // SAFETY: the handler was set with the worker's `Shared`. Messages come only during `progress`, whose
    // receiver nothing else uses meanwhile. The header, and data that is no descriptor, last for this call.
    unsafe {
        let shared = &*shared.cast::<Shared>();
        let Some(receiver) = shared.receiver.get().cast::<Receiver<'_>>().as_mut() else { return UCS_OK };
        let bytes =
            |start: *const c_void, len| if len == 0 { &[] } else { slice::from_raw_parts(start.cast(), len) };
        match NonNull::new(data) {
            Some(descriptor) if (*parameters).recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV != 0 => {
                // The descriptor cannot be released inside this call, so the receiver has it afterwards.
                shared.offers.borrow_mut().push_back((bytes(header, header_len).to_vec(), descriptor, len));
                UCS_INPROGRESS
            }
            _ => {
                receiver(bytes(header, header_len), Body::Here(bytes(data, len)));
                UCS_OK
            }
        }
    }
}

pub(super) unsafe extern "C" fn on_ended(request: *mut c_void, status: ucs_status_t, slot: *mut c_void) {
    // SAFETY: the operation was started with its slot, which outlives the worker, and it has now ended. A
    // request may be freed in its callback.
    unsafe {
        let slot = NonNull::new_unchecked(slot.cast::<Slot>());
        let Some(shared) = (*slot.as_ptr()).shared.as_ref() else { return };
        (shared.call().ucp_request_free)(request);
        shared.report(Event::Ended((*slot.as_ptr()).ticket, shared.api().check(status)));
        shared.recycle(slot);
    }
}

pub(super) unsafe extern "C" fn on_received(
    request: *mut c_void,
    status: ucs_status_t,
    _: usize,
    slot: *mut c_void,
) {
    // SAFETY: these are the same arguments.
    unsafe { on_ended(request, status, slot) }
}

pub(super) unsafe extern "C" fn on_failure(shared: *mut c_void, endpoint: ucp_ep_h, status: ucs_status_t) {
    // SAFETY: the handler was set with the worker's `Shared`, which the endpoint keeps alive.
    let shared = unsafe { &*shared.cast::<Shared>() };
    if let Some(&peer) = shared.peers.borrow().get(&endpoint) {
        shared.report(Event::Failed(peer, shared.api().failure(status)));
    }
}
