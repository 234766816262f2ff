//! A rank's inbox: one queue that all its peers write, so that memory grows with the ranks and not
//! with the pairs.
//!
//! The queue is a ring of cells, a cache line each, and a ring of bytes for payloads that do not fit
//! in a cell. A sender claims a cell and its bytes with one compare-exchange of the tail, fills
//! them, and stores the cell's sequence number. The owner takes cells strictly in order.

use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use super::team_segment::{Ring, TeamSegment};
use crate::base::copy::{self, Writer};
use crate::base::sync::{AtomicU32, Plain};
use crate::base::tiny::{first_count, or_tiny};

pub(crate) const CELLS: usize = or_tiny(256, 8);

/// The longest payload that travels in the cell itself.
pub(crate) const INLINE: usize = 40;

const LINE: usize = 64;

/// A sender's note is not ordered before its claim, which would cost every send. It has long been seen after this.
const NOTES_VISIBLE_AFTER: Duration = Duration::from_millis(5);

/// What a cell says. Only the endpoint gives meaning to `kind`, `contents`, `word` and the payload.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Envelope {
    pub(crate) kind: u16,
    pub(crate) contents: u16,
    pub(crate) from: u32,
    /// A tag, or the number of a transfer.
    pub(crate) word: u32,
    /// The bytes of payload.
    pub(crate) len: u32,
}

#[repr(C, align(64))]
pub(crate) struct Cell {
    /// One more than the number of the cell's latest claim, once that is filled.
    sequence: AtomicU32,
    /// Where a long payload starts, as a position in the ring of bytes.
    at: Plain<u32>,
    envelope: Plain<Envelope>,
    payload: Plain<[u8; INLINE]>,
}

const _: () = assert!(size_of::<Cell>() == LINE);

/// A point in the queue: cells and bytes so far. Both wrap, and only differences have meaning.
#[derive(Clone, Copy)]
struct Position {
    cells: u32,
    bytes: u32,
}

impl Default for Position {
    fn default() -> Self {
        Self::FIRST
    }
}

impl Position {
    /// What a word of zeros stands for. Every cell is filled once before a sequence number wraps to zero.
    const FIRST: Self = Self { cells: first_count(CELLS + 3), bytes: first_count(75 * LINE) };

    #[inline]
    fn unpack(word: u64) -> Self {
        let Self { cells, bytes } = Self::FIRST;
        Self { cells: cells.wrapping_add(word as u32), bytes: bytes.wrapping_add((word >> 32) as u32) }
    }

    /// What a sender notes before it tries to claim up to here in the inbox of `to`: never 0, and with 19 bits of the cells.
    #[inline]
    fn note(self, to: usize) -> u64 {
        u64::from(self.bytes) << 32 | u64::from(self.cells << 13) | (to as u64 + 1)
    }

    #[inline]
    fn pack(self) -> u64 {
        let Self { cells, bytes } = Self::FIRST;
        u64::from(self.bytes.wrapping_sub(bytes)) << 32 | u64::from(self.cells.wrapping_sub(cells))
    }
}

/// The longest payload. With the skip at the ring's end it takes at most half the ring, and the
/// owner holds back less than a quarter, so it always fits an inbox that has been emptied.
pub(crate) fn longest_payload(ring_size: usize) -> usize {
    ring_size / 4
}

/// Puts one cell in the inbox of local rank `to`. Returns false, having done nothing, if there is no room.
///
/// # Safety
/// `payload` is valid for `envelope.len` bytes, which is at most [`longest_payload`].
#[inline(always)]
pub(crate) unsafe fn post(
    segment: &TeamSegment,
    to: usize,
    envelope: Envelope,
    payload: *const u8,
    writer: &Writer,
) -> bool {
    let (member, len) = (segment.member(to), envelope.len as usize);
    let (ring_size, gap) = (segment.layout.ring_size, segment.gap_before(len));
    let Some(mut claim) = claim(segment, to, if len > INLINE { gap + len } else { 0 }) else {
        return false;
    };
    claim.bytes = claim.bytes.wrapping_add(gap as u32);
    let cell = &member.cells[claim.cells as usize % CELLS];
    // SAFETY: the claim gives this sender the cell and the bytes alone, until it stores the sequence.
    unsafe {
        if len > INLINE {
            let bytes = segment.ring(to, Ring::Inbox).add(claim.bytes as usize & (ring_size - 1));
            writer.write(bytes.as_ptr(), payload, len);
        } else {
            copy::short(cell.payload.as_ptr().cast(), payload, len);
        }
        // The owner is polling this line, so it is written in one burst, after the long copy.
        cell.at.write(claim.bytes);
        cell.envelope.write(envelope);
    }
    // Pairs with the acquire in `Reader::peek`.
    cell.sequence.store(claim.cells.wrapping_add(1), Release);
    member.control.wake();
    // Programs repeat themselves, so the next message is likely to be as long as this one.
    if (INLINE + 1..copy::STREAM_FROM).contains(&len) {
        let next = (claim.bytes as usize & (ring_size - 1)) + len.next_multiple_of(LINE) + gap;
        copy::prepare_to_write(segment.ring(to, Ring::Inbox).as_ptr().wrapping_add(next), len);
    }
    // A claim waits for the stores before it. The next few cells are of no use here: the owner polls them.
    copy::prepare_to_write(std::ptr::from_ref(&member.cells[(claim.cells as usize + 4) % CELLS]).cast(), 1);
    true
}

/// Claims the next cell and `len` bytes in one piece, and returns where they start.
#[inline(always)]
fn claim(segment: &TeamSegment, to: usize, len: usize) -> Option<Position> {
    let (member, ring_size) = (segment.member(to), segment.layout.ring_size as u32);
    let is_only_sender = segment.layout.size == 2;
    let len = len.next_multiple_of(LINE) as u32;
    loop {
        // Pairs with the release in `Reader::publish`: the owner is done with all before the head.
        // It is read before the tail so that it cannot be ahead of it.
        let head = Position::unpack(member.control.head.load(Acquire));
        let seen = member.tail.0.load(Relaxed);
        let mut start = Position::unpack(seen);
        let before_end = ring_size - (start.bytes & (ring_size - 1));
        if len > before_end {
            start.bytes = start.bytes.wrapping_add(before_end);
        }
        let end = Position { cells: start.cells.wrapping_add(1), bytes: start.bytes.wrapping_add(len) };
        segment.own().claiming.0.store(end.note(to), Relaxed);
        if end.cells.wrapping_sub(head.cells) > CELLS as u32 || end.bytes.wrapping_sub(head.bytes) > ring_size
        {
            if member.control.wanted.load(Relaxed) == 0 {
                member.control.wanted.store(1, Relaxed);
            }
            return None;
        }
        // A compare-exchange waits for the stores of the message before.
        if is_only_sender {
            member.tail.0.store(end.pack(), Relaxed);
            return Some(start);
        } else if member.tail.0.compare_exchange_weak(seen, end.pack(), Relaxed, Relaxed).is_ok() {
            return Some(start);
        }
    }
}

/// A filled cell at the front of the inbox. The payload stays valid until the cell is popped.
#[derive(Clone, Copy)]
pub(crate) struct Arrival {
    pub(crate) envelope: Envelope,
    pub(crate) payload: NonNull<u8>,
    at: u32,
}

/// The owner's end of an inbox.
#[derive(Default)]
pub(crate) struct Reader {
    head: Position,
    published: Position,
    /// The length of the latest payload.
    last_len: usize,
    /// The front cell, if it was found claimed and not filled, and when.
    blocked: Option<(u32, Instant)>,
}

impl Reader {
    /// Watches the place of the next payload too, if the last was a few lines long. They then cross
    /// beside the cell, and not after it. So do as many `more` cells.
    #[inline(always)]
    pub(crate) fn expect(&self, segment: &TeamSegment, more: usize) {
        for cell in (1..=more).map(|ahead| &segment.own().cells[(self.head.cells as usize + ahead) % CELLS]) {
            copy::prepare_to_read(std::ptr::from_ref(cell).cast(), 1);
        }
        if (INLINE + 1..=copy::WORTH_WATCHING).contains(&self.last_len) {
            let offset = self.head.bytes as usize & (segment.layout.ring_size - 1);
            let ring = segment.ring(segment.me, Ring::Inbox).as_ptr();
            copy::prepare_to_read(ring.wrapping_add(offset), self.last_len);
        }
    }

    #[inline(always)]
    pub(crate) fn peek(&self, segment: &TeamSegment) -> Option<Arrival> {
        let cell = &segment.own().cells[self.head.cells as usize % CELLS];
        // Pairs with the release in `post`.
        if cell.sequence.load(Acquire) != self.head.cells.wrapping_add(1) {
            return None;
        }
        // SAFETY: the sender has finished with the cell, and no other can claim it before `pop`.
        let (envelope, at) = unsafe { (cell.envelope.read(), cell.at.read()) };
        let payload = if envelope.len as usize > INLINE {
            let offset = at as usize & (segment.layout.ring_size - 1);
            // SAFETY: the offset is below the ring's size.
            unsafe { segment.ring(segment.me, Ring::Inbox).add(offset) }
        } else {
            NonNull::from(&cell.payload).cast()
        };
        Some(Arrival { envelope, payload, at })
    }

    /// Frees the cell that `peek` returned. Senders read the head on every send, so it is published
    /// only now and then, and stays in their caches in between.
    #[inline(always)]
    pub(crate) fn pop(&mut self, segment: &TeamSegment, arrival: Arrival) {
        let len = arrival.envelope.len as usize;
        self.last_len = len;
        self.head.cells = self.head.cells.wrapping_add(1);
        if len > INLINE {
            self.head.bytes = arrival.at.wrapping_add(len.next_multiple_of(LINE) as u32);
        }
        if self.head.cells.wrapping_sub(self.published.cells) as usize >= CELLS / 4
            || self.head.bytes.wrapping_sub(self.published.bytes) as usize >= segment.layout.ring_size / 4
        {
            self.publish(segment);
        }
    }

    #[inline(never)]
    fn publish(&mut self, segment: &TeamSegment) {
        let control = &segment.own().control;
        self.published = self.head;
        // Pairs with the acquire in `claim`.
        control.head.store(self.head.pack(), Release);
        if control.wanted.load(Relaxed) != 0 {
            control.wanted.store(0, Relaxed);
            segment.wake_all();
        }
    }

    /// The end of what has been sent so far, for [`is_past`](Self::is_past).
    pub(crate) fn mark(&self, segment: &TeamSegment) -> u32 {
        Position::unpack(segment.own().tail.0.load(Relaxed)).cells
    }

    pub(crate) fn is_past(&self, mark: u32) -> bool {
        self.head.cells.wrapping_sub(mark).cast_signed() >= 0
    }

    /// Steps over the front cell if it has been claimed for a while, and all members that may have claimed it are dead.
    pub(crate) fn skip_abandoned(&mut self, segment: &TeamSegment, is_dead: impl Fn(usize) -> bool) {
        let is_blocked = !self.is_past(self.mark(segment)) && self.peek(segment).is_none();
        let known = self.blocked.filter(|&(cell, _)| cell == self.head.cells);
        self.blocked = is_blocked.then(|| known.unwrap_or((self.head.cells, Instant::now())));
        if self.blocked.is_none_or(|(_, since)| since.elapsed() < NOTES_VISIBLE_AFTER) {
            return;
        }
        let cells = self.head.cells.wrapping_add(1);
        let notes = (0..segment.layout.size).map(|it| (it, segment.member(it).claiming.0.load(Relaxed)));
        let wanted = Position { cells, bytes: 0 }.note(segment.me) as u32;
        let claims = Vec::from_iter(notes.filter(|&(_, note)| note as u32 == wanted));
        // Of several that died in a race for the cell, the shortest claim frees nothing that is in use.
        let ends = claims.iter().map(|&(_, note)| (note >> 32) as u32);
        if let Some(bytes) = ends.min_by_key(|end| end.wrapping_sub(self.head.bytes))
            && claims.iter().all(|&(it, _)| is_dead(it))
            && self.peek(segment).is_none()
        {
            self.head = Position { cells, bytes };
            self.publish(segment);
        }
    }
}
