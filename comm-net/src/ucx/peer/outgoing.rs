//! Starts frames, puts and gets to one peer, and follows each to its end.

use std::collections::{HashMap, HashSet, VecDeque};
use std::mem;
use std::ptr::NonNull;
use std::rc::Rc;

use comm_core::internal::{Head, Loss, Sink};

use super::{Local, Peer, Stage};
use crate::ucx::codec::{FIRST_NUMBER, Label};
use crate::ucx::safe::{LONGEST_COPY, Payload, Purpose, RemoteKey};

pub(super) struct Outgoing {
    /// The number of the next message.
    next: u64,
    pub(super) is_connected: bool,
    /// What waits for the connection, or for puts to land. Unlike what UCX has, all of it can be recalled.
    backlog: VecDeque<(u64, Work)>,
    /// The operations in which UCX has the core's memory.
    lent: HashSet<u64>,
    /// The tokens for the landing of puts: those that need a flush, and those that the one in flight will confirm.
    unflushed: Vec<u64>,
    flushing: Vec<u64>,
    windows: HashMap<u64, RemoteWindow>,
    farewell: Farewell,
}

pub(in crate::ucx) enum Work {
    Frame(Head, Payload),
    Put { window: u64, offset: usize, data: Payload, landing: u64 },
    Get { window: u64, offset: usize, into: NonNull<[u8]> },
}

/// A peer's window. Its key needs an endpoint, so it is unpacked on first use.
pub(in crate::ucx) struct RemoteWindow {
    base: u64,
    packed: Vec<u8>,
    key: Option<Rc<RemoteKey>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Farewell {
    Unsaid,
    Said,
    Flushed,
}

/// UCX `registers` what it is lent, unless it has only its TCP transport.
pub(in crate::ucx) fn payload(bytes: NonNull<[u8]>, registers: bool) -> Payload {
    if bytes.len() <= LONGEST_COPY || registers && is_read_only(bytes.cast()) {
        Payload::Brief(bytes)
    } else {
        Payload::Lent(bytes)
    }
}

/// UCX registers what it is lent for writing, which an RDMA card refuses for a constant or a mapped file.
/// A body lies in one allocation, so its first page speaks for all. A kernel before 5.14 cannot tell.
fn is_read_only(address: NonNull<u8>) -> bool {
    let is_refused = |address: *mut u8| {
        let page = address.map_addr(|address| address & !(rustix::param::page_size() - 1));
        // SAFETY: this only takes the fault that a write would, and changes no byte.
        unsafe { libc::madvise(page.cast(), 1, libc::MADV_POPULATE_WRITE) != 0 }
    };
    is_refused(address.as_ptr()) && !is_refused(&mut 0)
}

impl RemoteWindow {
    /// # Safety
    ///
    /// The peer packed `packed` for its memory at `base`.
    pub(in crate::ucx) unsafe fn new(base: u64, packed: &[u8]) -> Self {
        Self { base, packed: packed.to_vec(), key: None }
    }
}

impl Default for Outgoing {
    fn default() -> Self {
        Self {
            next: FIRST_NUMBER,
            is_connected: false,
            backlog: VecDeque::new(),
            lent: HashSet::new(),
            unflushed: Vec::new(),
            flushing: Vec::new(),
            windows: HashMap::new(),
            farewell: Farewell::Unsaid,
        }
    }
}

impl Outgoing {
    /// Whether this rank's farewell is at the peer.
    pub(super) fn has_left(&self) -> bool {
        self.farewell == Farewell::Flushed
    }

    /// Whether `work` may go to UCX, if nothing is before it in the backlog.
    #[inline]
    fn may_begin(&self, work: &Work) -> bool {
        self.is_connected && (self.flushing.is_empty() || !matches!(work, Work::Frame(..)))
    }

    pub(super) fn give_back(&mut self, purpose: Purpose) {
        if let Purpose::Send(token) | Purpose::Put(token) | Purpose::Get(token) = purpose {
            self.lent.remove(&token);
        }
    }
}

impl Peer {
    /// Returns `true` if it was a frame and has left. Otherwise `token` or the peer's loss is reported later.
    ///
    /// # Safety
    ///
    /// The memory is valid as `Link::send`, `Native::put` and `Native::get` require.
    #[inline]
    pub(in crate::ucx) unsafe fn submit(&mut self, local: &Local, token: u64, mut work: Work) -> bool {
        if !matches!(self.stage, Stage::Open) {
            return false;
        }
        if self.outgoing.backlog.is_empty() && self.outgoing.may_begin(&work) {
            // SAFETY: the caller vouches for the memory.
            return unsafe { self.begin(local, token, work) };
        }
        if let Work::Frame(_, bytes @ Payload::Brief(_)) | Work::Put { data: bytes @ Payload::Brief(_), .. } =
            &mut work
        {
            // SAFETY: likewise.
            unsafe { bytes.own() };
        }
        self.outgoing.backlog.push_back((token, work));
        self.connect(local);
        false
    }

    pub(in crate::ucx) fn recall(&mut self, local: &Local, token: u64) -> bool {
        let backlog = &mut self.outgoing.backlog;
        let Ok(at) = backlog.binary_search_by_key(&token, |&(waiting, _)| waiting) else {
            // Once the peer is cut off, it is no longer known which of its operations have lent memory.
            let is_known = !matches!(self.stage, Stage::Releasing(..));
            return is_known && !self.outgoing.lent.contains(&token);
        };
        match &mut backlog[at].1 {
            // SAFETY: the bytes are lent until this call returns.
            Work::Frame(_, bytes) | Work::Put { data: bytes, .. } => unsafe { bytes.own() },
            Work::Get { .. } => {
                backlog.remove(at);
                self.track(local, Purpose::Get(token), true);
            }
        }
        true
    }

    pub(in crate::ucx) fn learn(&mut self, number: u64, window: RemoteWindow) {
        self.outgoing.windows.insert(number, window);
    }

    pub(in crate::ucx) fn forget(&mut self, window: u64) {
        self.outgoing.windows.remove(&window);
    }

    /// Takes the next step after an operation has succeeded.
    pub(super) fn follow_up(&mut self, local: &Local, sink: &mut dyn Sink, purpose: Purpose) {
        match purpose {
            Purpose::Send(token) | Purpose::Put(token) | Purpose::Get(token) => sink.done(token),
            Purpose::FlushPuts => {
                self.outgoing.flushing.drain(..).for_each(|token| sink.done(token));
                self.flush_puts(local);
                self.begin_backlog(local, sink);
            }
            Purpose::Connect => self.say_hello(local),
            Purpose::Greet => self.flush(local, Purpose::FlushGreeting),
            Purpose::FlushGreeting => {
                self.outgoing.is_connected = true;
                self.begin_backlog(local, sink);
            }
            Purpose::Farewell => self.flush(local, Purpose::FlushFarewell),
            Purpose::FlushFarewell => {
                self.outgoing.farewell = Farewell::Flushed;
                if local.leaving == Some(false) {
                    self.cut(Loss::Closed);
                }
            }
            Purpose::Ping => self.handshake.is_pinged = false,
            Purpose::Hello | Purpose::Receive => {}
        }
    }

    fn begin_backlog(&mut self, local: &Local, sink: &mut dyn Sink) {
        while matches!(self.stage, Stage::Open)
            && self.outgoing.backlog.front().is_some_and(|(_, work)| self.outgoing.may_begin(work))
            && let Some((token, work)) = self.outgoing.backlog.pop_front()
        {
            // SAFETY: what is in the backlog is owned, or still lent since `submit`.
            if unsafe { self.begin(local, token, work) } {
                sink.done(token);
            }
        }
    }

    /// One flush confirms all the puts that have begun since the last one did.
    fn flush_puts(&mut self, local: &Local) {
        let outgoing = &mut self.outgoing;
        if outgoing.flushing.is_empty() && !outgoing.unflushed.is_empty() && matches!(self.stage, Stage::Open)
        {
            mem::swap(&mut outgoing.flushing, &mut outgoing.unflushed);
            self.flush(local, Purpose::FlushPuts);
        }
    }

    /// Says it once, when the connection stands and the backlog has gone.
    pub(super) fn say_farewell(&mut self, local: &Local, wants_answer: bool) {
        let Outgoing { farewell, is_connected, ref backlog, .. } = self.outgoing;
        if farewell == Farewell::Unsaid && is_connected && backlog.is_empty() {
            self.outgoing.farewell = Farewell::Said;
            let label = Label::Farewell { wants_answer };
            // SAFETY: no memory is lent.
            let has_ended =
                unsafe { self.send(local, Purpose::Farewell, &label, Payload::Owned(Vec::new())) };
            has_ended.into_iter().for_each(|has_ended| self.track(local, Purpose::Farewell, has_ended));
        }
    }

    /// The peer would only throw the backlog away.
    pub(super) fn answer_farewell(&mut self, local: &Local) {
        self.outgoing.backlog.clear();
        self.say_farewell(local, false);
    }

    /// Hands `work` to UCX, and returns like `submit`, whose contract it has.
    #[inline]
    unsafe fn begin(&mut self, local: &Local, token: u64, work: Work) -> bool {
        let is_lent = matches!(
            work,
            Work::Frame(_, Payload::Lent(_)) | Work::Put { data: Payload::Lent(_), .. } | Work::Get { .. }
        );
        // SAFETY: the caller vouches for the memory and the range. Each key is this endpoint's.
        let (purpose, has_ended) = unsafe {
            match work {
                Work::Frame(head, body) => {
                    match self.send(local, Purpose::Send(token), &Label::Frame(head), body) {
                        Some(true) => return true,
                        has_ended => (Purpose::Send(token), has_ended),
                    }
                }
                Work::Put { window, offset, data, landing } => {
                    self.outgoing.unflushed.push(landing);
                    let target = self.locate(window, offset).zip(self.endpoint.as_ref());
                    (
                        Purpose::Put(token),
                        target.map(|((key, at), endpoint)| endpoint.put(token, data, &key, at)),
                    )
                }
                Work::Get { window, offset, into } => {
                    let source = self.locate(window, offset).zip(self.endpoint.as_ref());
                    (
                        Purpose::Get(token),
                        source.map(|((key, at), endpoint)| endpoint.get(token, into, &key, at)),
                    )
                }
            }
        };
        if let Some(has_ended) = has_ended {
            self.track(local, purpose, has_ended);
            if is_lent && !has_ended {
                self.outgoing.lent.insert(token);
            }
            self.flush_puts(local);
        }
        false
    }

    /// Whether it has ended already, if there is an endpoint. It has the contract of `Endpoint::send`.
    #[inline]
    unsafe fn send(&mut self, local: &Local, purpose: Purpose, label: &Label, body: Payload) -> Option<bool> {
        let (header, words) = local.codec.header(self.rank, self.outgoing.next, label);
        self.outgoing.next += 1;
        // SAFETY: the caller vouches for the body.
        self.endpoint.as_ref().map(|endpoint| unsafe { endpoint.send(purpose, &header, words, body) })
    }

    /// The key to a window and the address of `offset` in it. Without them the peer is lost.
    fn locate(&mut self, window: u64, offset: usize) -> Option<(Rc<RemoteKey>, u64)> {
        let Some(RemoteWindow { base, packed, key }) = self.outgoing.windows.get_mut(&window) else {
            self.cut(Loss::Broken(format!("this rank has no key to its window {window}")));
            return None;
        };
        let address = *base + offset as u64;
        if key.is_none() {
            // SAFETY: the maker of the window vouched for the key.
            match unsafe { self.endpoint.as_ref()?.unpack(packed) } {
                Ok(unpacked) => *key = Some(unpacked),
                Err(failure) => {
                    self.on_failure(&failure);
                    return None;
                }
            }
        }
        key.clone().map(|key| (key, address))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_constant_is_copied_and_a_vector_is_lent() {
        static CONSTANT: [u8; 1 << 16] = [1; _];
        assert!(matches!(payload(CONSTANT[..].into(), true), Payload::Brief(_)));
        assert!(matches!(payload(CONSTANT.to_vec()[..].into(), true), Payload::Lent(_)));
        assert!(matches!(payload(CONSTANT[..].into(), false), Payload::Lent(_)));
    }
}
