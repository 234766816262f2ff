//! A UCX worker, and the callbacks through which it reports.
//!
//! UCX runs callbacks only inside calls that are made on the worker. A message goes straight to the
//! caller of `progress`. All else is queued as an [`Event`], so that no callback meets a borrow.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::ffi::{c_uint, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, NonNull};
use std::rc::Rc;
use std::slice;

use comm_core::Result;

use super::callbacks::{on_ended, on_message, on_received};
use super::context::as_a_guest;
use super::{Api, Context, Failure, Offer, RemoteKey, descriptors, log};
use crate::ucx::raw::*;

/// The longest header of a message.
pub(crate) type Header = [u64; 8];

/// The one kind of active message.
pub(super) const MESSAGE_ID: c_uint = 0;

/// How often a worker that is going away lets UCX finish closing its endpoints. It never sleeps.
const LAST_ROUNDS: usize = 1000;

/// Bodies up to this length are copied, which costs less than a system call and lets the core recall them. A spare slot
/// keeps its room for one.
pub(crate) const LONGEST_COPY: usize = 8 << 10;

/// What an operation is for. It comes back when the operation ends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ticket {
    pub(crate) peer: usize,
    pub(crate) purpose: Purpose,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Connect,
    Hello,
    Greet,
    FlushGreeting,
    Ping,
    Send(u64),
    Receive,
    Put(u64),
    Get(u64),
    FlushPuts,
    Farewell,
    FlushFarewell,
}

pub(crate) enum Event {
    Ended(Ticket, Result<(), Failure>),
    /// The endpoint to this peer has failed.
    Failed(usize, Failure),
}

/// What follows the header of a message that has arrived.
pub(crate) enum Body<'a> {
    Here(&'a [u8]),
    /// UCX has chosen a rendezvous, and the bytes are still the sender's.
    Offered(Offer),
}

/// A message's header, and the descriptor and length of its body.
type Announcement = (Vec<u8>, NonNull<c_void>, usize);

pub(super) type Receiver<'a> = &'a mut dyn FnMut(&[u8], Body<'_>);

pub(crate) struct Worker {
    pub(super) shared: Rc<Shared>,
    descriptor: RawFd,
    listeners: Vec<descriptors::Listener>,
    last_rounds: usize,
}

/// What callbacks reach. It is never borrowed mutably, and no cell stays borrowed across a call of UCX.
pub(super) struct Shared {
    pub(super) context: Rc<Context>,
    pub(super) handle: ucp_worker_h,
    pub(super) peers: RefCell<HashMap<ucp_ep_h, usize>>,
    events: RefCell<VecDeque<Event>>,
    /// Points at a [`Receiver`] during `progress`.
    pub(super) receiver: Cell<*mut c_void>,
    /// Each rendezvous that came during `progress`.
    pub(super) offers: RefCell<VecDeque<Announcement>>,
    /// Every slot ever made, and those of them that are free.
    slots: RefCell<Vec<NonNull<Slot>>>,
    spare: RefCell<Vec<NonNull<Slot>>>,
}

/// What UCX may use until an operation ends.
pub(super) struct Slot {
    pub(super) shared: *const Shared,
    pub(super) ticket: Ticket,
    pub(super) header: Header,
    pub(super) copy: Vec<u8>,
    pub(super) key: Option<Rc<RemoteKey>>,
}

impl Worker {
    /// Returns the worker's address too.
    pub(crate) fn new(context: &Rc<Context>) -> Result<(Self, Vec<u8>)> {
        let (api, call) = (&context.api, &context.api.call);
        let check = |status| api.check(status).map_err(|failure| failure.during("make a worker"));
        let parameters = ucp_worker_params_t {
            field_mask: UCP_WORKER_PARAM_FIELD_THREAD_MODE,
            thread_mode: UCS_THREAD_MODE_SERIALIZED,
            ..Default::default()
        };
        let mut attributes = ucp_worker_attr_t {
            field_mask: UCP_WORKER_ATTR_FIELD_ADDRESS
                | UCP_WORKER_ATTR_FIELD_ADDRESS_FLAGS
                | UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER,
            address_flags: UCP_WORKER_ADDRESS_FLAG_NET_ONLY,
            ..Default::default()
        };
        let before = descriptors::open();
        // SAFETY: each struct has the fields that its mask names. `shared` lasts as long as the worker that
        // is given its address. The worker's address is copied before it is released.
        as_a_guest(|| unsafe {
            let (mut handle, mut descriptor) = (ptr::null_mut(), -1);
            check((call.ucp_worker_create)(context.handle, &parameters, &mut handle))?;
            let shared = Rc::new(Shared {
                context: Rc::clone(context),
                handle,
                peers: RefCell::default(),
                events: RefCell::default(),
                receiver: Cell::default(),
                offers: RefCell::default(),
                slots: RefCell::default(),
                spare: RefCell::default(),
            });
            let handler = ucp_am_handler_param_t {
                field_mask: UCP_AM_HANDLER_PARAM_FIELD_ID
                    | UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                    | UCP_AM_HANDLER_PARAM_FIELD_CB
                    | UCP_AM_HANDLER_PARAM_FIELD_ARG,
                id: MESSAGE_ID,
                flags: UCP_AM_FLAG_WHOLE_MSG,
                cb: Some(on_message),
                arg: Rc::as_ptr(&shared).cast_mut().cast(),
            };
            check((call.ucp_worker_set_am_recv_handler)(handle, &handler))?;
            check((call.ucp_worker_query)(handle, &mut attributes))?;
            let address =
                slice::from_raw_parts(attributes.address.cast(), attributes.address_length).to_vec();
            (call.ucp_worker_release_address)(handle, attributes.address);
            if attributes.max_am_header < size_of::<Header>() {
                check(UCS_ERR_UNSUPPORTED)?;
            }
            check((call.ucp_worker_get_efd)(handle, &mut descriptor))?;
            // UCX warns of defaults for transports that it does not use, which would show up in a later error.
            log::take();
            let listeners = descriptors::Listener::find(&before, &address);
            Ok((Self { shared, descriptor, listeners, last_rounds: LAST_ROUNDS }, address))
        })
    }

    /// Lets UCX work, and hands each message that arrives to `receiver`. Returns whether anything moved.
    #[inline]
    pub(crate) fn progress(&self, mut receiver: Receiver<'_>) -> bool {
        let shared = &*self.shared;
        shared.receiver.set((&raw mut receiver).cast());
        // SAFETY: the worker is live, and one thread at a time has it.
        let moved = log::capturing(|| unsafe { (shared.call().ucp_worker_progress)(shared.handle) });
        shared.receiver.set(ptr::null_mut());
        for (header, descriptor, len) in std::iter::from_fn(|| shared.offers.borrow_mut().pop_front()) {
            let offer = Offer { shared: Rc::clone(&self.shared), descriptor: Some(descriptor), len };
            receiver(&header, Body::Offered(offer));
        }
        moved != 0
    }

    #[inline]
    pub(crate) fn next_event(&self) -> Option<Event> {
        self.shared.events.borrow_mut().pop_front()
    }

    /// Queues the event for an operation that succeeded at once.
    pub(crate) fn report_success(&self, ticket: Ticket) {
        self.shared.report(Event::Ended(ticket, Ok(())));
    }

    /// Whether no operation is under way.
    pub(crate) fn is_idle(&self) -> bool {
        self.shared.spare.borrow().len() == self.shared.slots.borrow().len()
    }

    pub(crate) fn has_events(&self) -> bool {
        !self.shared.events.borrow().is_empty()
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: it is open for as long as the worker lives.
        unsafe { BorrowedFd::borrow_raw(self.descriptor) }
    }

    /// Asks that the descriptor become readable when there is work. `false` means that there is some now.
    pub(crate) fn arm(&self) -> Result<bool, Failure> {
        // SAFETY: the worker is live, and its context has the wake-up feature.
        match log::capturing(|| unsafe { (self.shared.call().ucp_worker_arm)(self.shared.handle) }) {
            UCS_ERR_BUSY => Ok(false),
            status => self.shared.api().check(status).map(|()| true),
        }
    }

    /// Has it take in nothing more as it goes away.
    pub(crate) fn skip_last_rounds(&mut self) {
        self.last_rounds = 0;
    }

    /// Makes the descriptor readable.
    pub(crate) fn wake(&self) {
        // SAFETY: as for `arm`.
        unsafe { (self.shared.call().ucp_worker_signal)(self.shared.handle) };
    }

    /// Whether peers that have yet to connect over TCP still can.
    pub(crate) fn is_listening(&self) -> bool {
        self.listeners.iter().all(descriptors::Listener::is_open)
    }

    /// Its TCP connections and their inodes, good until UCX is next called. It keeps them from child programs.
    pub(crate) fn connections(&self) -> Vec<(BorrowedFd<'_>, u64)> {
        let connection = |descriptor| {
            // SAFETY: UCX closes what it watches only inside calls on the worker.
            let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
            rustix::net::sockopt::tcp_nodelay(socket).ok()?;
            Some((socket, rustix::fs::fstat(socket).ok()?.st_ino))
        };
        descriptors::seal_watched(self.descriptor).into_iter().filter_map(connection).collect()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        for _ in 0..self.last_rounds {
            if !self.progress(&mut |_, _| {}) && self.is_idle() {
                break;
            }
        }
        // The keys of operations that never ended would keep the worker alive for ever.
        for slot in self.shared.slots.borrow().iter() {
            // SAFETY: the slot is live. Without a `Worker` there is no progress, so nothing uses the key.
            drop(unsafe { (*slot.as_ptr()).key.take() });
        }
    }
}

impl Shared {
    pub(super) fn api(&self) -> &Api {
        &self.context.api
    }

    pub(super) fn call(&self) -> &Functions {
        &self.context.api.call
    }

    /// Starts an operation with `begin`, which has a slot to fill and the parameters to pass. Returns `true`
    /// if it has succeeded already. Otherwise an event follows.
    #[inline]
    pub(super) fn start(
        &self,
        ticket: Ticket,
        begin: impl FnOnce(*mut Slot, &ucp_request_param_t) -> ucs_status_ptr_t,
    ) -> bool {
        let spare = self.spare.borrow_mut().pop();
        let slot = spare.unwrap_or_else(|| {
            let slot = Slot { shared: self, ticket, header: [0; _], copy: Vec::new(), key: None };
            let slot = NonNull::from(Box::leak(Box::new(slot)));
            self.slots.borrow_mut().push(slot);
            slot
        });
        // SAFETY: nothing else uses a spare slot.
        unsafe { (*slot.as_ptr()).ticket = ticket };
        let parameters = ucp_request_param_t {
            op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK
                | UCP_OP_ATTR_FIELD_USER_DATA
                | UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            cb: match ticket.purpose {
                Purpose::Receive => on_received as ucp_am_recv_data_nbx_callback_t as *const c_void,
                _ => on_ended as ucp_send_nbx_callback_t as *const c_void,
            },
            user_data: slot.as_ptr().cast(),
            memory_type: UCS_MEMORY_TYPE_HOST,
            ..Default::default()
        };
        let outcome = log::capturing(|| begin(slot.as_ptr(), &parameters));
        let Some(status) = status_of(outcome) else { return false };
        // SAFETY: UCX has made no request, so it has finished with the slot.
        unsafe { self.recycle(slot) };
        if status != UCS_OK {
            self.report(Event::Ended(ticket, self.api().check(status)));
        }
        status == UCS_OK
    }

    pub(super) fn report(&self, event: Event) {
        self.events.borrow_mut().push_back(event);
    }

    /// # Safety
    ///
    /// The slot's operation has ended.
    #[inline]
    pub(super) unsafe fn recycle(&self, slot: NonNull<Slot>) {
        // SAFETY: nothing else uses it now.
        let Slot { key, copy, .. } = unsafe { &mut *slot.as_ptr() };
        *key = None;
        if copy.capacity() > LONGEST_COPY {
            *copy = Vec::new();
        }
        self.spare.borrow_mut().push(slot);
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: endpoints, keys and offers kept this alive, so they have gone. Callbacks that still come
        // find their slots cut off from `self`, and the slots are freed only afterwards.
        unsafe {
            self.slots.get_mut().iter().for_each(|slot| (*slot.as_ptr()).shared = ptr::null());
            log::capturing(|| (self.call().ucp_worker_destroy)(self.handle));
            self.slots.get_mut().iter().for_each(|slot| drop(Box::from_raw(slot.as_ptr())));
        }
    }
}

/// The status in a call's result, unless that is a request.
#[inline]
pub(super) fn status_of(outcome: ucs_status_ptr_t) -> Option<ucs_status_t> {
    let number = outcome.addr() as isize;
    (UCS_ERR_LAST.0.into()..=0).contains(&number).then_some(ucs_status_t(number as i8))
}
