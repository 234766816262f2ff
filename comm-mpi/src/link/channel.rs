//! The requests of one link: what it sends and receives, and how they complete.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::{self, NonNull};

use comm_core::internal::{Head, LONGEST_BODY, Loss, Sink};
use comm_core::{BackendErrorKind, Error, Result};

use super::wire::{FAREWELL, LABEL_BYTES, Label, OPENING_BYTES, OPENING_TAG, REST_TAG};
use crate::raw::{Api, Batch, Handle, RawStatus};

/// The most buffers of openings that are kept for later.
const SPARE_BUFFERS: usize = 16;

/// Every method needs MPI to be running with `MPI_THREAD_MULTIPLE`. After an error none may be called,
/// and the channel must be leaked, because the library may still use its buffers.
pub(super) struct Channel {
    pub(super) api: &'static Api,
    pub(super) communicator: Handle,
    pub(super) rank: usize,
    /// The receive of the next opening from anybody. It is posted by the poll after the last one came,
    /// which keeps that off the path of a reply.
    pub(super) posted: Handle,
    inbox: Vec<u8>,
    pub(super) peers: Vec<Peer>,
    /// The peers that a message has gone to or come from, and whose loss is still to be reported.
    pub(super) met: Vec<usize>,
    pub(super) flights: Vec<Flight>,
    spare: Vec<Vec<u8>>,
    batch: Batch,
}

#[derive(Default)]
pub(super) struct Peer {
    is_met: bool,
    /// It is set with the farewell to this peer, after which nothing is sent to it.
    loss: Option<Loss>,
    has_left: bool,
    is_landing: bool,
    /// The openings that came while a rest was landing.
    held: VecDeque<Vec<u8>>,
}

/// A frame that the library is still moving.
pub(super) struct Flight {
    peer: usize,
    requests: [Handle; 2],
    /// An opening on its way out, or room for a rest that nobody wants.
    buffer: Vec<u8>,
    purpose: Purpose,
}

#[derive(Clone, Copy, PartialEq)]
enum Purpose {
    Send { token: u64 },
    Farewell,
    Land,
    Discard,
}

impl Channel {
    /// # Safety
    ///
    /// The communicator is live, has `size` ranks, and is used by nothing but their channels.
    pub(super) unsafe fn new(api: &'static Api, communicator: Handle, rank: usize, size: usize) -> Self {
        Self {
            api,
            communicator,
            rank,
            posted: api.constants.no_request,
            inbox: vec![0; OPENING_BYTES],
            peers: (0..size).map(|_| Peer::default()).collect(),
            met: Vec::new(),
            flights: Vec::new(),
            spare: Vec::new(),
            batch: Batch::default(),
        }
    }

    /// # Safety
    ///
    /// As for `Link::send`.
    pub(super) unsafe fn send(
        &mut self,
        to: usize,
        head: &Head,
        body: NonNull<[u8]>,
        token: u64,
    ) -> Result<bool> {
        assert!(body.len() <= LONGEST_BODY, "a body is too long for a link");
        if self.meet(to).loss.is_some() {
            return Ok(false);
        }
        let Api { functions, constants, .. } = self.api;
        let label = Label { head: *head, from: self.rank as u32, len: body.len() as u32 };
        let (start, lead) = (body.cast::<u8>().as_ptr(), label.lead());
        let index = self.launch(to, &label, Purpose::Send { token });
        let Flight { requests, buffer, .. } = &mut self.flights[index];
        let parts =
            [(buffer.as_mut_ptr(), LABEL_BYTES + lead), (start.wrapping_add(lead), body.len() - lead)];
        // SAFETY: the buffer has room for an opening, and is the flight's until its requests complete. The
        // caller keeps the body readable for as long.
        unsafe {
            ptr::copy_nonoverlapping(start, parts[0].0.add(LABEL_BYTES), lead);
            for ((request, (data, len)), tag) in requests.iter_mut().zip(parts).zip([OPENING_TAG, REST_TAG]) {
                if len > 0 {
                    let (len, to) = (len as c_int, to as c_int);
                    let code = functions.isend(
                        data.cast(),
                        len,
                        constants.byte,
                        to,
                        tag,
                        self.communicator,
                        request,
                    );
                    self.api.check("MPI_Isend", code)?;
                }
            }
            if !(test(self.api, &mut requests[0])? && test(self.api, &mut requests[1])?) {
                return Ok(false);
            }
        }
        self.retire(index);
        Ok(true)
    }

    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let (api, over) = (self.api, self.api.constants.no_request);
        if self.posted == over {
            let (data, known) = (self.inbox.as_mut_ptr().cast(), &api.constants);
            let (len, from) = (OPENING_BYTES as c_int, known.any_source);
            // SAFETY: no opening is longer than the inbox, which is left alone until the request completes.
            let code = unsafe {
                api.functions.irecv(
                    data,
                    len,
                    known.byte,
                    from,
                    OPENING_TAG,
                    self.communicator,
                    &mut self.posted,
                )
            };
            api.check("MPI_Irecv", code)?;
        }
        // Each test may cost a system call, so one covers all requests.
        // SAFETY: the requests are this channel's.
        let has_moved = unsafe {
            if self.flights.is_empty() {
                test(api, &mut self.posted)?
            } else {
                let flying = self.flights.iter_mut().flat_map(|flight| &mut flight.requests);
                self.batch.test(api, flying.chain([&mut self.posted]))?
            }
        };
        if !has_moved {
            return Ok(false);
        }
        let mut is_parting = false;
        while let Some(index) = self.flights.iter().position(|flight| flight.requests == [over; 2]) {
            let (from, purpose) = self.retire(index);
            match purpose {
                Purpose::Send { token } => sink.done(token),
                Purpose::Farewell => {}
                Purpose::Land | Purpose::Discard => {
                    if purpose == Purpose::Land {
                        sink.landed(from);
                    }
                    self.peers[from].is_landing = false;
                    while !self.peers[from].is_landing
                        && let Some(opening) = self.peers[from].held.pop_front()
                    {
                        self.take(&opening, sink)?;
                    }
                }
            }
            is_parting |= self.peers[from].loss.is_some();
        }
        if self.posted == over {
            let inbox = std::mem::take(&mut self.inbox);
            is_parting |= self.take(&inbox, sink)?;
            self.inbox = inbox;
        }
        if is_parting {
            self.report_losses(sink);
        }
        Ok(true)
    }

    /// Whether the library has any memory of the core's, or that of the send `token`.
    pub(super) fn holds_lent_memory(&self, only: Option<u64>) -> bool {
        self.flights.iter().any(|flight| match flight.purpose {
            Purpose::Send { token } if only.is_none_or(|only| only == token) => {
                flight.requests[1] != self.api.constants.no_request
            }
            purpose => purpose == Purpose::Land && only.is_none(),
        })
    }

    pub(super) fn is_landing(&self, from: usize) -> bool {
        self.flights.iter().any(|flight| flight.peer == from && flight.purpose == Purpose::Land)
    }

    pub(super) fn is_discarding(&self) -> bool {
        self.flights.iter().any(|flight| flight.purpose == Purpose::Discard)
    }

    /// Whether every peer that was met has taken all that was sent to it, and will send no more.
    pub(super) fn has_parted(&self) -> bool {
        self.flights.is_empty() && self.peers.iter().all(|peer| peer.has_left || !peer.is_met)
    }

    /// Sends `peer` its last message, unless that has been done.
    pub(super) fn part(&mut self, peer: usize, loss: Loss) -> Result<()> {
        if self.peers[peer].loss.is_some() {
            return Ok(());
        }
        self.peers[peer].loss = Some(loss);
        let label = Label { head: Head::default(), from: self.rank as u32, len: FAREWELL };
        let index = self.launch(peer, &label, Purpose::Farewell);
        let (Flight { requests: [request, _], buffer, .. }, api) = (&mut self.flights[index], self.api);
        let (data, len, to) = (buffer.as_ptr().cast(), LABEL_BYTES as c_int, peer as c_int);
        // Synchronous, so that its completion shows that the peer has taken every opening.
        // SAFETY: the buffer is the flight's until the request completes.
        let code = unsafe {
            api.functions.issend(data, len, api.constants.byte, to, OPENING_TAG, self.communicator, request)
        };
        api.check("MPI_Issend", code)
    }

    /// Deals with an opening, and says whether its sender is being parted from.
    fn take(&mut self, opening: &[u8], sink: &mut dyn Sink) -> Result<bool> {
        let label = Label::of(opening);
        let (from, len, lead) = (label.from as usize, label.len as usize, label.lead());
        if from >= self.peers.len() || len > LONGEST_BODY && label.len != FAREWELL {
            let detail = format!("the link got a frame of {len} bytes from rank {from}, which no rank sends");
            return Err(Error::backend("MPI", BackendErrorKind::Other, 0, detail));
        }
        let peer = self.meet(from);
        if peer.is_landing {
            peer.held.push_back(opening[..LABEL_BYTES + lead].to_vec());
            return Ok(false);
        }
        if label.len == FAREWELL {
            peer.has_left = true;
            return self.part(from, Loss::Closed).map(|()| true);
        }
        let Some(place) = peer.loss.is_none().then(|| sink.place(from, &label.head, len)).flatten() else {
            self.part(from, Loss::Broken(format!("it sent a frame of {len} bytes that was refused")))?;
            // The sender cannot have its memory back until the rest is taken.
            if len > lead {
                let mut buffer = Vec::with_capacity(len - lead);
                // SAFETY: the flight owns the room.
                unsafe {
                    self.receive_rest(from, buffer.as_mut_ptr(), len - lead, buffer, Purpose::Discard)?
                };
            }
            return Ok(true);
        };
        // SAFETY: the sink has lent `len` bytes until it is told that they have landed.
        unsafe {
            if len > lead {
                self.receive_rest(from, place.as_ptr().add(lead), len - lead, Vec::new(), Purpose::Land)?;
            }
            ptr::copy_nonoverlapping(opening[LABEL_BYTES..][..lead].as_ptr(), place.as_ptr(), lead);
        }
        if len == lead {
            sink.landed(from);
        }
        Ok(false)
    }

    /// # Safety
    ///
    /// The next rest from `from` has `len` bytes, which `data` has room for until the flight is over.
    unsafe fn receive_rest(
        &mut self,
        from: usize,
        data: *mut u8,
        len: usize,
        buffer: Vec<u8>,
        purpose: Purpose,
    ) -> Result<()> {
        let Api { functions, constants, .. } = self.api;
        self.peers[from].is_landing = true;
        let index = self.flights.len();
        self.flights.push(Flight { peer: from, requests: [constants.no_request; 2], buffer, purpose });
        let (request, len, from) = (&mut self.flights[index].requests[1], len as c_int, from as c_int);
        // SAFETY: the caller vouches for the room.
        let code = unsafe {
            functions.irecv(data.cast(), len, constants.byte, from, REST_TAG, self.communicator, request)
        };
        self.api.check("MPI_Irecv", code)
    }

    /// MPI cannot take back a request, so a loss waits for the peer's flights. A link that has ended
    /// goes on taking messages for that reason.
    fn report_losses(&mut self, sink: &mut dyn Sink) {
        self.met.retain(|&peer| {
            let is_due = |flight: &Flight| {
                flight.peer == peer && matches!(flight.purpose, Purpose::Send { .. } | Purpose::Land)
            };
            let loss = self.peers[peer].loss.clone().filter(|_| !self.flights.iter().any(is_due));
            loss.map(|loss| sink.lost(peer, loss)).is_none()
        });
    }

    fn meet(&mut self, rank: usize) -> &mut Peer {
        let peer = &mut self.peers[rank];
        if !std::mem::replace(&mut peer.is_met, true) {
            self.met.push(rank);
        }
        peer
    }

    /// Adds a flight whose buffer begins with `label`, and has room for the rest of its opening.
    fn launch(&mut self, peer: usize, label: &Label, purpose: Purpose) -> usize {
        let mut buffer = self.spare.pop().unwrap_or_default();
        buffer.clear();
        buffer.reserve(LABEL_BYTES + label.lead());
        buffer.extend_from_slice(bytemuck::bytes_of(label));
        self.flights.push(Flight { peer, requests: [self.api.constants.no_request; 2], buffer, purpose });
        self.flights.len() - 1
    }

    fn retire(&mut self, index: usize) -> (usize, Purpose) {
        let Flight { peer, buffer, purpose, .. } = self.flights.swap_remove(index);
        if matches!(purpose, Purpose::Send { .. }) && self.spare.len() < SPARE_BUFFERS {
            self.spare.push(buffer);
        }
        (peer, purpose)
    }
}

/// Whether the request is over, in which case it is null afterwards.
///
/// # Safety
///
/// It is null, or pending and the caller's alone.
pub(super) unsafe fn test(api: &Api, request: &mut Handle) -> Result<bool> {
    if *request != api.constants.no_request {
        // SAFETY: the caller vouches for the request.
        api.check("MPI_Test", unsafe { api.functions.test(request, &mut 0, &mut RawStatus::default()) })?;
    }
    Ok(*request == api.constants.no_request)
}
