//! The requests of one link: what it sends and receives, and how they complete.

use std::ffi::c_int;
use std::ptr::{self, NonNull};

use comm_backend::Ping;
use comm_core::internal::{ByRank, Head, LONGEST_BODY, Loss, Sink};
use comm_core::{BackendErrorKind, Error, Result};

use super::ending::forbid_finalizing;
use super::layout::{FAREWELL, KNOCK_TAG, LABEL_BYTES, Label, Layout, OPENING_TAG, REST_TAG};
use super::pending::{Pending, Purpose};
use crate::raw::{Api, Handle, RawStatus};

/// One poll in this many probes for knocks and tests every request. Each call may cost a system call.
const POLLS_PER_SWEEP: u32 = 16;

/// Every method needs MPI to be running with `MPI_THREAD_MULTIPLE`. After an error none may call it,
/// and the channel must be leaked, because the library may still use its buffers.
pub(super) struct Channel {
    pub(super) api: &'static Api,
    pub(super) communicator: Handle,
    pub(super) pending: Pending,
    layout: Layout,
    rank: usize,
    peers: ByRank<Peer>,
    /// For the heartbeat to take.
    pub(super) newly_met: Vec<usize>,
    /// The peers whose next opening needs a receive. The next poll posts it, off the path of a reply.
    unheard: Vec<usize>,
    /// The peers that have been sent their farewell, and whose loss is still to be reported.
    leaving: Vec<(usize, Loss)>,
    /// The peers that are dead or cut off. With any, the link can never end in good order.
    pub(super) abandoned: Vec<(usize, Loss)>,
    polls_until_sweep: u32,
}

#[derive(Default)]
struct Peer {
    /// Where its openings arrive. It is empty until the two have met.
    inbox: Vec<u8>,
    was_knocked: bool,
    has_knocked: bool,
    /// Nothing is sent to it after its farewell, and its frames are thrown away.
    was_dismissed: bool,
    has_left: bool,
}

impl Channel {
    /// # Safety
    ///
    /// The communicator is live, has `size` ranks, and is used by nothing but their channels.
    pub(super) unsafe fn new(api: &'static Api, communicator: Handle, rank: usize, size: usize) -> Self {
        Self {
            api,
            communicator,
            pending: Pending::new(api),
            layout: Layout::of(api),
            rank,
            peers: ByRank::new(size, Peer::default(), |_, _| Peer::default()),
            newly_met: Vec::new(),
            unheard: Vec::new(),
            leaving: Vec::new(),
            abandoned: Vec::new(),
            polls_until_sweep: 0,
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
        let (start, len, lead) = (body.cast::<u8>().as_ptr(), body.len(), self.layout.lead(body.len()));
        assert!(len <= LONGEST_BODY, "a body is too long for a link");
        // No frame may follow one that has failed.
        if self.peers[to].was_dismissed || self.pending.failures.iter().any(|&(peer, _)| peer == to) {
            return Ok(false);
        }
        self.knock(to);
        let (Api { functions, constants, .. }, comm) = (self.api, self.communicator);
        let message = self.pending.add(to, Purpose::Send { token }, LABEL_BYTES + lead);
        message.buffer.extend_from_slice(bytemuck::bytes_of(&Label { head: *head, len }));
        let opening = message.buffer.as_mut_ptr();
        let parts =
            [(opening, LABEL_BYTES + lead, OPENING_TAG), (start.wrapping_add(lead), len - lead, REST_TAG)];
        // SAFETY: the buffer has room for the opening, and is the message's until its requests complete. The
        // caller keeps the body readable for as long.
        unsafe {
            ptr::copy_nonoverlapping(start, opening.add(LABEL_BYTES), lead);
            for (index, (data, len, tag)) in parts.into_iter().enumerate().filter(|(_, part)| part.1 > 0) {
                let (data, len, request) = (data.cast(), len as c_int, self.pending.newest_request(index));
                let code = functions.isend(data, len, constants.byte, to as c_int, tag, comm, request);
                if !self.pending.note_start(index, self.api.check("MPI_Isend", code)) {
                    break;
                }
            }
        }
        self.pending.take_newest_if_sent()
    }

    /// Makes the next poll look at everything.
    pub(super) fn sweep_next(&mut self) {
        self.polls_until_sweep = 0;
    }

    pub(super) fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let is_sweep = self.polls_until_sweep == 0;
        self.polls_until_sweep = if is_sweep { POLLS_PER_SWEEP } else { self.polls_until_sweep } - 1;
        let was_knocked = is_sweep && self.answer_knock()?;
        while let Some(from) = self.unheard.pop() {
            let inbox = &mut self.peers[from].inbox;
            let (data, len) = (inbox.as_mut_ptr(), inbox.len());
            // SAFETY: no opening is longer than the inbox, which is left alone until the message is over.
            unsafe { self.receive(from, OPENING_TAG, Some(data), len, Purpose::Listen) };
        }
        if !self.pending.test(is_sweep)? && self.pending.failures.is_empty() {
            return Ok(was_knocked);
        }
        let mut position = 0;
        while let Some((peer, purpose)) = self.pending.take_finished(&mut position) {
            match purpose {
                Purpose::Send { token } => sink.done(token),
                Purpose::Control | Purpose::Ping => {}
                Purpose::Listen => self.take_opening(peer, sink)?,
                Purpose::Land => {
                    sink.landed(peer);
                    self.unheard.push(peer);
                }
                Purpose::Discard => self.unheard.push(peer),
            }
        }
        while let Some((peer, error)) = self.pending.failures.pop() {
            self.abandon(peer, Loss::Broken(error.to_string()), sink);
        }
        self.report_losses(sink);
        Ok(true)
    }

    /// MPI cannot take back a request, so a loss waits for the peer's messages. A link that has ended goes on
    /// taking messages for that reason.
    fn report_losses(&mut self, sink: &mut dyn Sink) {
        let due = self.leaving.extract_if(.., |(peer, _)| !self.pending.owe_a_report(*peer));
        due.for_each(|(peer, loss)| sink.lost(peer, loss));
    }

    /// Reports a peer whose messages may never end. It stays unreported while one of them has lent memory.
    pub(super) fn abandon(&mut self, peer: usize, loss: Loss, sink: &mut dyn Sink) {
        if !self.has_abandoned(peer) {
            forbid_finalizing(self.rank, peer, &loss);
            self.abandoned.push((peer, loss.clone()));
        }
        self.pending.disown(peer);
        self.dismiss(peer, loss);
        self.report_losses(sink);
    }

    pub(super) fn has_abandoned(&self, peer: usize) -> bool {
        self.abandoned.iter().any(|&(lost, _)| lost == peer)
    }

    /// Sends its farewell to every peer that was met, or with `everyone` to all.
    pub(super) fn dismiss_all(&mut self, everyone: bool) {
        let peers = match everyone {
            true => Vec::from_iter((0..self.peers.size).filter(|&peer| peer != self.rank)),
            false => self.peers.select(|peer| !peer.inbox.is_empty()),
        };
        peers.into_iter().for_each(|peer| self.dismiss(peer, Loss::Closed));
    }

    /// Whether every peer that was met has taken all that was sent to it, and will send no more.
    pub(super) fn has_parted(&self) -> bool {
        self.has_parted_from(|_| true)
    }

    /// The same for the peers that count.
    pub(super) fn has_parted_from(&self, counts: impl Fn(usize) -> bool) -> bool {
        let has_parted = |peer: &Peer| peer.inbox.is_empty() || peer.has_knocked && peer.has_left;
        !self.pending.peers().any(&counts)
            && !self.peers.select(|peer| !has_parted(peer)).into_iter().any(counts)
    }

    fn dismiss(&mut self, peer: usize, loss: Loss) {
        if !std::mem::replace(&mut self.peers[peer].was_dismissed, true) {
            self.leaving.push((peer, loss));
            self.knock(peer);
            let farewell = Label { head: Head::default(), len: FAREWELL };
            self.send_control(peer, Purpose::Control, OPENING_TAG, bytemuck::bytes_of(&farewell));
        }
    }

    pub(super) fn knock(&mut self, peer: usize) {
        if !std::mem::replace(&mut self.peers[peer].was_knocked, true) {
            self.meet(peer);
            self.send_control(peer, Purpose::Control, KNOCK_TAG, &[]);
        }
    }

    /// The send is synchronous, so that its completion shows that the peer has taken it.
    #[cold]
    fn send_control(&mut self, to: usize, purpose: Purpose, tag: c_int, bytes: &[u8]) {
        let (Api { functions, constants, .. }, comm) = (self.api, self.communicator);
        let message = self.pending.add(to, purpose, LABEL_BYTES);
        message.buffer.extend_from_slice(bytes);
        let (data, len, request) =
            (message.buffer.as_ptr().cast(), bytes.len() as c_int, &mut message.requests[0]);
        // SAFETY: the buffer is the message's until the request completes.
        let code = unsafe { functions.issend(data, len, constants.byte, to as c_int, tag, comm, request) };
        self.pending.note_start(0, self.api.check("MPI_Issend", code));
    }

    fn answer_knock(&mut self) -> Result<bool> {
        let Api { functions, constants, .. } = self.api;
        let (mut is_there, mut status) = (0, RawStatus::default());
        // SAFETY: the communicator is live.
        let code = unsafe {
            functions.iprobe(constants.any_source, KNOCK_TAG, self.communicator, &mut is_there, &mut status)
        };
        self.api.check("MPI_Iprobe", code)?;
        if is_there == 0 {
            return Ok(false);
        }
        let from = status.0[constants.source_index] as usize;
        self.peers[from].has_knocked = true;
        self.meet(from);
        self.sweep_next();
        // SAFETY: a knock is empty.
        unsafe { self.receive(from, KNOCK_TAG, None, 0, Purpose::Control) };
        Ok(true)
    }

    fn meet(&mut self, peer: usize) {
        if self.peers[peer].inbox.is_empty() {
            self.peers[peer].inbox = vec![0; self.layout.opening_bytes];
            self.unheard.push(peer);
            self.newly_met.push(peer);
        }
    }

    fn take_opening(&mut self, from: usize, sink: &mut dyn Sink) -> Result<()> {
        let peer = &mut self.peers[from];
        let Label { head, len } = bytemuck::pod_read_unaligned(&peer.inbox[..LABEL_BYTES]);
        if len == FAREWELL {
            peer.has_left = true;
            self.dismiss(from, Loss::Closed);
            return Ok(());
        } else if len > LONGEST_BODY {
            let detail = format!("the link got a frame of {len} bytes from rank {from}, which no rank sends");
            return Err(Error::backend("MPI", BackendErrorKind::Other, 0, detail));
        }
        let lead = self.layout.lead(len);
        let place = if peer.was_dismissed { None } else { sink.place(from, &head, len) };
        match place {
            // SAFETY: the sink has lent `len` bytes until it is told that they have landed.
            Some(place) => unsafe {
                ptr::copy_nonoverlapping(peer.inbox[LABEL_BYTES..].as_ptr(), place.as_ptr(), lead)
            },
            None => {
                self.dismiss(from, Loss::Broken(format!("it sent a frame of {len} bytes that was refused")))
            }
        }
        if len == lead {
            place.inspect(|_| sink.landed(from));
            self.unheard.push(from);
            return Ok(());
        }
        // Even a rest that nobody wants is taken, so that its sender gets its memory back.
        let purpose = if place.is_some() { Purpose::Land } else { Purpose::Discard };
        // SAFETY: as above, and the label gives the length of the next rest.
        unsafe {
            self.receive(from, REST_TAG, place.map(|place| place.as_ptr().add(lead)), len - lead, purpose);
        }
        Ok(())
    }

    /// Receives into `data`, or else into a buffer of the message's own.
    ///
    /// # Safety
    ///
    /// The message has at most `len` bytes, for which `data` has room until the receive is over.
    unsafe fn receive(
        &mut self,
        from: usize,
        tag: c_int,
        data: Option<*mut u8>,
        len: usize,
        purpose: Purpose,
    ) {
        let (Api { functions, constants, .. }, comm) = (self.api, self.communicator);
        let message = self.pending.add(from, purpose, if data.is_some() { 0 } else { len });
        let (data, request) = (data.unwrap_or(message.buffer.as_mut_ptr()).cast(), &mut message.requests[1]);
        // SAFETY: the caller vouches for the length and the room.
        let code =
            unsafe { functions.irecv(data, len as c_int, constants.byte, from as c_int, tag, comm, request) };
        self.pending.note_start(1, self.api.check("MPI_Irecv", code));
    }
}

impl Ping for Channel {
    /// Knocks again, to see whether the peer takes that.
    fn ping(&mut self, peer: usize) {
        self.knock(peer);
        self.send_control(peer, Purpose::Ping, KNOCK_TAG, &[]);
    }

    fn awaits_answer(&self, peer: usize) -> bool {
        self.pending.has(peer, Purpose::Ping) || self.has_abandoned(peer)
    }
}
