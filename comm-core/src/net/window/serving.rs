//! Serves other nodes' puts, gets and atomics.
//!
//! Every request is checked against its window here, whatever the rank that sent it has checked. One
//! for a window that has been closed gets no answer: its sender finds that this rank has left the team.

use std::ptr::NonNull;

use super::{Memory, Window, WindowId};
use crate::base::copy::Copier;
use crate::base::update::Update;
use crate::net::arrival::{Arriving, Placed, room_for};
use crate::net::request::{Keep, Outgoing, bodies};
use crate::net::{Frame, NetworkState};
use crate::seam::link::LONGEST_BODY;

/// A put whose body is arriving.
pub(in crate::net) struct Writing {
    _regions: [Option<Memory>; 2],
    then: Then,
}

enum Then {
    Nothing,
    Signal(Update, NonNull<u8>, u64),
    /// The body goes to a room of its own, and this takes it from there.
    Unpack(Box<dyn FnOnce()>),
}

/// Elements that lie `stride` bytes apart in a window.
struct Strided {
    start: NonNull<u8>,
    element: usize,
    stride: usize,
    count: usize,
    copier: Copier,
}

impl Strided {
    /// The address of each element in the window, and in a packed copy.
    fn places(&self, packed: &mut Vec<u8>) -> impl Iterator<Item = (*mut u8, *mut u8)> {
        let (start, packed) = (self.start.as_ptr(), packed.as_mut_ptr());
        (0..self.count)
            .map(move |n| (start.wrapping_add(n * self.stride), packed.wrapping_add(n * self.element)))
    }
}

impl Writing {
    /// # Safety
    /// The body has been written where `place_put` said.
    #[inline(always)]
    pub(in crate::net) unsafe fn finish(self) {
        match self.then {
            Then::Nothing => {}
            // SAFETY: `place_put` checked the flag, which is still mapped.
            Then::Signal(update, flag, value) => _ = unsafe { update.apply(flag, value, 0) },
            Then::Unpack(unpack) => unpack(),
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

    pub(super) fn word(&self, offset: u64, update: Update) -> Option<NonNull<u8>> {
        self.at(offset, update.width() as u64).filter(|word| word.addr().get().is_multiple_of(update.width()))
    }

    fn strided(&self, offset: u64, element: u64, stride: u64, count: u64) -> Option<Strided> {
        let start = self.at(offset, count.checked_sub(1)?.checked_mul(stride)?.checked_add(element)?)?;
        let is_sane = element > 0 && element.checked_mul(count)? <= LONGEST_BODY as u64;
        let [element, stride, count] = [element, stride, count].map(|number| number as usize);
        is_sane.then_some(Strided { start, element, stride, count, copier: self.copier })
    }
}

impl NetworkState {
    fn window(&self, id: WindowId) -> Option<&Window> {
        self.windows.get(&id).filter(|window| !window.is_closed)
    }

    /// A body that comes `IN_BATCH` lands before its window can be removed, and so need not keep it mapped.
    #[inline(always)]
    pub(in crate::net) fn place_put<const IN_BATCH: bool>(&mut self, frame: Frame, len: usize) -> Placed {
        self.served += 1;
        let (Frame::Put { window, offset }
        | Frame::PutSignal { window, offset, .. }
        | Frame::AtomicEach { window, offset, .. }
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
            then = Then::Signal(update, flags.word(flag_offset, update)?, value);
            regions[1] = (!IN_BATCH).then(|| flags.region.clone());
        }
        let window = self.window(window);
        regions[0] = window.filter(|_| !IN_BATCH).map(|window| window.region.clone());
        let room = match (window, frame) {
            (None, _) => self.discard(len)?.0,
            (Some(window), Frame::PutStrided { element, stride, .. }) => {
                let count = (len as u64).checked_div(element).filter(|it| it * element == len as u64)?;
                let (to, (room, mut packed)) =
                    (window.strided(offset, element, stride, count)?, room_for(len)?);
                // SAFETY: it runs once the body has come, and every element lies in the window, which is kept mapped.
                then = Then::Unpack(Box::new(move || unsafe {
                    to.places(&mut packed).for_each(|(place, data)| to.copier.copy(place, data, to.element));
                }));
                room
            }
            (Some(window), Frame::AtomicEach { update, .. }) => {
                let update = Update::from_code(update).filter(|update| len.is_multiple_of(update.width()))?;
                let words = window.word(offset, update).and(window.at(offset, len as u64))?;
                let (room, values) = room_for(len)?;
                // SAFETY: likewise.
                then = Then::Unpack(Box::new(move || unsafe {
                    update.apply_to_each(words, values.as_ptr(), len)
                }));
                room
            }
            (Some(window), _) => window.at(offset, len as u64)?,
        };
        Some((room, Arriving::Writing(Writing { _regions: regions, then })))
    }

    /// Serves a get or an atomic. Returns `None` if the request makes no sense.
    pub(in crate::net) fn serve(&mut self, peer: usize, frame: Frame) -> Option<()> {
        self.served += 1;
        let (Frame::Get { request, window, offset, .. }
        | Frame::GetStrided { request, window, offset, .. }
        | Frame::Atomic { request, window, offset, .. }) = frame
        else {
            return None;
        };
        let Some(window) = self.window(window) else { return Some(()) };
        let answer = Frame::Data { request };
        match frame {
            Frame::Get { len, .. } => {
                let data = NonNull::slice_from_raw_parts(window.at(offset, len)?, len as usize);
                let region = window.region.clone();
                for (_, body) in bodies(data) {
                    self.outbox.push(Outgoing::Frame(peer, answer, body, Keep::Memory(region.clone())));
                }
            }
            Frame::GetStrided { element, stride, count, .. } => {
                let from = window.strided(offset, element, stride, count)?;
                let mut packed = bytemuck::allocation::try_zeroed_vec(from.element * from.count).ok()?;
                for (place, data) in from.places(&mut packed) {
                    // SAFETY: every element lies in the window, and the vector has room for all.
                    unsafe { from.copier.copy(data, place, from.element) };
                }
                self.answer_with(peer, answer, packed);
            }
            Frame::Atomic { update, value, expected, .. } => {
                let update = Update::from_code(update)?;
                // SAFETY: the word lies in the window and is aligned.
                let old = unsafe { update.apply(window.word(offset, update)?, value, expected) };
                if request != 0 {
                    self.answer_with(peer, answer, old.to_ne_bytes().into());
                }
            }
            _ => return None,
        }
        Some(())
    }
}
