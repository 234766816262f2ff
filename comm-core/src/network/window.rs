//! This rank's symmetric memory as ranks on other nodes reach it, and its own way into theirs.
//!
//! Every request is checked against its window here, whatever the rank that sent it has checked. One
//! for a window that has been closed gets no answer: its sender finds that this rank has left the team.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use super::arrival::{Arriving, Placed, room_for};
use super::errand::{Keep, Outgoing, bodies};
use super::mailbox::TeamId;
use super::{Books, Frame, Owner, Token, Wire};
use crate::copy::Copier;
use crate::link::LONGEST_BODY;
use crate::node::Region;
use crate::symmetric::Update;

/// The same on all of a team's ranks.
pub(crate) type WindowId = u64;

/// A native put waits until it has landed and a frame does not, so short puts are better off as frames.
const SHORTEST_NATIVE_PUT: usize = 16 << 10;

/// This rank's part of a region.
pub(super) struct Window {
    team: TeamId,
    region: Arc<Region>,
    memory: NonNull<[u8]>,
    copier: Copier,
    /// Whether it is only kept mapped, for native transfers that peers may still have under way.
    is_closed: bool,
    /// Whether this rank has stopped making native transfers with the team's windows.
    is_retired: bool,
    own_key: Option<Vec<u8>>,
    /// The peers whose key has been asked for, and whether it has been learnt.
    keys: BTreeMap<usize, bool>,
}

/// A put whose body is arriving.
pub(super) struct Writing {
    _regions: [Option<Arc<Region>>; 2],
    then: Then,
}

enum Then {
    Nothing,
    Signal(Update, NonNull<u8>, u64),
    /// The body is in the vector's room, and its elements go `stride` bytes apart.
    Spread {
        packed: Vec<u8>,
        len: usize,
        element: usize,
        stride: usize,
        to: NonNull<u8>,
        copier: Copier,
    },
}

impl Writing {
    /// # Safety
    /// The body has been written where `place_put` said.
    pub(super) unsafe fn finish(self) {
        // SAFETY: `place_put` checked the places, which the regions keep mapped.
        unsafe {
            match self.then {
                Then::Nothing => {}
                Then::Signal(update, flag, value) => _ = update.apply(flag, value, 0),
                Then::Spread { packed, len, element, stride, to, copier } => {
                    for index in 0..len / element {
                        copier.copy(
                            to.add(index * stride).as_ptr(),
                            packed.as_ptr().add(index * element),
                            element,
                        );
                    }
                }
            }
        }
    }
}

impl Window {
    /// The address of `len` bytes from `offset`, if they lie in the window.
    fn at(&self, offset: u64, len: u64) -> Option<NonNull<u8>> {
        let fits = offset.checked_add(len)? <= self.memory.len() as u64;
        // SAFETY: the offset is within the memory.
        fits.then(|| unsafe { self.memory.cast::<u8>().add(offset as usize) })
    }

    fn word(&self, offset: u64, update: Update) -> Option<NonNull<u8>> {
        self.at(offset, update.width() as u64).filter(|word| word.addr().get().is_multiple_of(update.width()))
    }

    fn strided(&self, offset: u64, element: u64, stride: u64, count: u64) -> Option<NonNull<u8>> {
        let is_sane = element > 0 && element.checked_mul(count)? <= LONGEST_BODY as u64;
        self.at(offset, count.checked_sub(1)?.checked_mul(stride)?.checked_add(element)?).filter(|_| is_sane)
    }
}

impl Books {
    fn window(&self, id: WindowId) -> Option<&Window> {
        self.windows.get(&id).filter(|window| !window.is_closed)
    }

    pub(super) fn place_put(&mut self, frame: Frame, len: usize) -> Placed {
        self.served += 1;
        let (Frame::Put { window, offset }
        | Frame::PutSignal { window, offset, .. }
        | Frame::PutStrided { window, offset, .. }) = frame
        else {
            return None;
        };
        // The data's window may have been closed with its team, and the flag's be another team's.
        let (mut regions, mut then) = ([None, None], Then::Nothing);
        if let Frame::PutSignal { update, flag_window, flag_offset, value, .. } = frame
            && let Some(flags) = self.window(flag_window)
        {
            let update = Update::from_code(update)?;
            (regions[1], then) =
                (Some(flags.region.clone()), Then::Signal(update, flags.word(flag_offset, update)?, value));
        }
        let Some(window) = self.window(window) else {
            let (room, _) = self.discard(len)?;
            return Some((room, Arriving::Writing(Writing { _regions: regions, then })));
        };
        regions[0] = Some(window.region.clone());
        let room = match frame {
            Frame::PutStrided { element, stride, .. } => {
                let count =
                    (len as u64).checked_div(element).filter(|count| count * element == len as u64)?;
                let (to, copier) = (window.strided(offset, element, stride, count)?, window.copier);
                let (room, packed) = room_for(len)?;
                then = Then::Spread {
                    packed,
                    len,
                    element: element as usize,
                    stride: stride as usize,
                    to,
                    copier,
                };
                room
            }
            _ => window.at(offset, len as u64)?,
        };
        Some((room, Arriving::Writing(Writing { _regions: regions, then })))
    }

    /// Serves a get or an atomic. Returns `None` if the request makes no sense.
    pub(super) fn serve(&mut self, peer: usize, request: Frame) -> Option<()> {
        self.served += 1;
        let (Frame::Get { errand, window, offset, .. }
        | Frame::GetStrided { errand, window, offset, .. }
        | Frame::Atomic { errand, window, offset, .. }) = request
        else {
            return None;
        };
        let Some(window) = self.window(window) else { return Some(()) };
        match request {
            Frame::Get { len, .. } => {
                let (data, region) = (
                    NonNull::slice_from_raw_parts(window.at(offset, len)?, len as usize),
                    window.region.clone(),
                );
                for (_, body) in bodies(data) {
                    self.outbox.push(Outgoing::Frame(
                        peer,
                        Frame::Data { errand },
                        body,
                        Keep::Region(region.clone()),
                    ));
                }
            }
            Frame::GetStrided { element, stride, count, .. } => {
                let (from, element) = (window.strided(offset, element, stride, count)?, element as usize);
                let mut packed = bytemuck::allocation::try_zeroed_vec::<u8>(element * count as usize).ok()?;
                for (index, into) in packed.chunks_mut(element).enumerate() {
                    // SAFETY: every element lies in the window.
                    unsafe {
                        window.copier.copy(
                            into.as_mut_ptr(),
                            from.add(index * stride as usize).as_ptr(),
                            element,
                        )
                    };
                }
                self.answer_with(peer, Frame::Data { errand }, packed);
            }
            Frame::Atomic { update, value, expected, .. } => {
                let update = Update::from_code(update)?;
                // SAFETY: the word lies in the window and is aligned.
                let old = unsafe { update.apply(window.word(offset, update)?, value, expected) };
                if errand != 0 {
                    self.answer_with(peer, Frame::Data { errand }, old.to_ne_bytes().into());
                }
            }
            _ => return None,
        }
        Some(())
    }
}

impl Wire {
    /// Lets the team's other nodes reach `memory`, which lies in `region`.
    pub(crate) fn open_window(
        &mut self,
        team: TeamId,
        id: WindowId,
        region: Arc<Region>,
        memory: NonNull<[u8]>,
        copier: Copier,
    ) {
        let (own_key, keys) = Default::default();
        let window =
            Window { team, region, memory, copier, is_closed: false, is_retired: false, own_key, keys };
        if self.is_open(team) {
            self.books.windows.insert(id, window);
        }
    }

    /// Forgets a window that no rank will use again.
    pub(crate) fn remove_window(&mut self, id: WindowId) {
        if let Some(native) = self.link.as_mut().and_then(|link| link.native()) {
            native.conceal(id);
        }
        self.books.windows.remove(&id);
    }

    /// Starts no more native transfers with the team's windows.
    pub(crate) fn retire_windows_of(&mut self, team: TeamId) {
        self.books
            .windows
            .values_mut()
            .filter(|window| window.team == team)
            .for_each(|window| window.is_retired = true);
    }

    pub(super) fn close_windows_of(&mut self, team: TeamId) {
        let mut unexposed = Vec::new();
        for (&id, window) in self.books.windows.iter_mut().filter(|(_, window)| window.team == team) {
            window.is_closed = true;
            unexposed.extend(window.own_key.is_none().then_some(id));
        }
        unexposed.into_iter().for_each(|id| self.remove_window(id));
    }

    /// [`send`](Self::send) for frames that write to the peer's symmetric memory, which a flush covers.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    pub(crate) unsafe fn write(
        &mut self,
        peer: usize,
        data: NonNull<[u8]>,
        owner: Owner,
        frame: impl Fn(usize, bool) -> Frame,
    ) -> Option<Token> {
        self.books.peers[peer].writes += 1;
        // SAFETY: the caller's promise.
        unsafe { self.send(peer, data, owner, frame) }
    }

    /// Starts a native put, which has landed when its errand is finished, if that is the better way.
    ///
    /// # Safety
    /// The range lies in the peer's window, and `data` stays readable until the errand is finished or withdrawn.
    pub(crate) unsafe fn put_natively(
        &mut self,
        peer: usize,
        (id, offset): (WindowId, usize),
        data: NonNull<[u8]>,
    ) -> Option<Token> {
        (data.len() >= SHORTEST_NATIVE_PUT && self.has_native_way(peer, id)).then_some(())?;
        // SAFETY: the caller's promise, and the key has been learnt.
        self.start_native(peer, data, Owner::Caller, |native, at, part, token| unsafe {
            native.put(peer, id, offset + at, part, token);
        })
    }

    /// Starts a get.
    ///
    /// # Safety
    /// The range lies in the peer's window. Otherwise as for [`ask`](Self::ask).
    pub(crate) unsafe fn get(
        &mut self,
        peer: usize,
        (id, offset): (WindowId, usize),
        into: NonNull<[u8]>,
        owner: Owner,
    ) -> Token {
        let request =
            |errand| Frame::Get { errand, window: id, offset: offset as u64, len: into.len() as u64 };
        // SAFETY: the caller's promise; a native get is made only once the key has been learnt.
        unsafe {
            let start = |native: &mut dyn crate::link::Native, at, part, token| {
                native.get(peer, id, offset + at, part, token)
            };
            let native = self.has_native_way(peer, id).then(|| self.start_native(peer, into, owner, start));
            native.flatten().unwrap_or_else(|| self.ask(peer, into, owner, request))
        }
    }

    /// Asks for word of the writes so far, unless it has come. Returns what [`has_landed`](Self::has_landed) takes.
    pub(crate) fn flush(&mut self, peer: usize) -> Option<u64> {
        let writes = Some(self.books.peers[peer].writes).filter(|&writes| !self.has_landed(peer, writes));
        writes.inspect(|&writes| self.tell(peer, Frame::Flush { writes }))
    }

    pub(crate) fn has_landed(&self, peer: usize, writes: u64) -> bool {
        let peer = &self.books.peers[peer];
        peer.landed >= writes && peer.strays == 0
    }

    /// Whether a native transfer can start now: it has its key, and can overtake no write. The first
    /// use of a peer's window asks for the key, and frames serve until that has come.
    fn has_native_way(&mut self, peer: usize, id: WindowId) -> bool {
        let known = &self.books.peers[peer];
        let is_clear = known.loss.is_none() && known.landed >= known.writes;
        let has_native = self.link.as_mut().is_some_and(|link| link.native().is_some());
        let window = self
            .books
            .windows
            .get_mut(&id)
            .filter(|window| has_native && !window.is_closed && !window.is_retired);
        let Some(window) = window else { return false };
        if let Some(&is_learnt) = window.keys.get(&peer) {
            return is_learnt && is_clear;
        }
        window.keys.insert(peer, false);
        self.tell(peer, Frame::AskKey { window: id });
        false
    }

    /// If the memory cannot be registered, no key is sent and the peer goes on with frames.
    pub(super) fn send_key(&mut self, peer: usize, id: WindowId) {
        let native = self.link.as_mut().and_then(|link| link.native());
        let window =
            self.books.windows.get_mut(&id).filter(|window| !window.is_closed && !window.memory.is_empty());
        let (Some(native), Some(window)) = (native, window) else { return };
        if window.own_key.is_none() {
            // SAFETY: the window keeps its region until it has been concealed or the link has ended.
            window.own_key = unsafe { native.expose(id, window.memory) }.ok();
        }
        if let Some(mut key) = window.own_key.clone() {
            let body = key.as_mut_slice().into();
            // SAFETY: the vector is kept.
            unsafe { self.transmit(peer, Frame::Key { window: id }, body, 0, Keep::Bytes(key)) };
        }
    }

    pub(super) fn learn_key(&mut self, peer: usize, id: WindowId, key: &[u8]) {
        let native = self
            .link
            .as_mut()
            .and_then(|link| link.native())
            .filter(|_| self.books.peers[peer].loss.is_none());
        let asked = self.books.windows.get_mut(&id).and_then(|window| window.keys.get_mut(&peer));
        if let (Some(native), Some(is_learnt @ false)) = (native, asked) {
            *is_learnt = native.learn(peer, id, key).is_ok();
        }
    }
}
