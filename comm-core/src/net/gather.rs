//! Gathers the short frames of a burst, so that those for one peer share a system call.
//!
//! A *burst* is the program's messages and one-sided calls, for as long as they follow each other closely and with no wait.
//! Its first frame to each peer goes at once, unless the bursts before make it likely that more will follow. The others are
//! copied into that peer's *batch*, and count as sent. A batch goes as one frame: when it is full or as long as expected, with
//! a frame that cannot wait, at the next wait, or when the timer ends.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::request::Keep;
use super::{Frame, Lent, LockedLink, Network};
use crate::base::bursts::{Bursts, PAUSE};
use crate::base::copy::Copier;
use crate::base::tiny::or_tiny;
use crate::seam::link::Head;

/// The longest body that is gathered, and the longest batch, which every link sends in one piece.
const LONGEST_GATHERED: usize = or_tiny(16 << 10, 1 << 10);
pub(super) const LONGEST_BATCH: usize = or_tiny(56 << 10, 4 << 10);

/// How long a frame stays in a batch at most, if the rank does not wait.
const LONGEST_STAY: Duration = Duration::from_micros(400);

/// A burst to one peer that is this short gains nothing by gathering, if the timer has to send its batch. So the next burst
/// sends that many frames at once. Longer ones count as alike.
const FEW_FRAMES: u32 = 8;

/// If the timer has had to send a burst's first frame, so many bursts send theirs at once.
const BURSTS_AFTER_MISS: i32 = 64;

/// With so many batches for a peer still in the link, its frames are no longer copied, and their callers wait.
const MOST_UNSENT: usize = 8;
const MOST_SPARE: usize = 16;

/// What precedes each body in a batch: the frame's head, and the body's length. Only the words that differ from those of
/// the record before are written, behind a byte with a bit for each. So 64 short puts fit one Ethernet packet.
pub(super) type Record = [u64; 7];

/// When a frame has to leave.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Timing {
    Now,
    InBurst,
    /// The caller sends another to that peer before it unlocks the link.
    WithNext,
}

/// What threads use of this without the link's lock.
pub(super) struct Timer {
    /// Readable when the progress thread must send the batches.
    pub(super) descriptor: OwnedFd,
    /// Whether there may be any. It tells a thread to take the lock, which is what orders them.
    has_batches: AtomicBool,
    /// Whether it is to be set when the program serves a request, so that the thread looks soon after the last. These two are hints.
    pub(super) follows_requests: AtomicBool,
    pub(super) is_set: AtomicBool,
}

impl Timer {
    pub(super) fn new() -> rustix::io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let descriptor = time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        let (has_batches, follows_requests, is_set) = Default::default();
        Ok(Self { descriptor, has_batches, follows_requests, is_set })
    }

    pub(super) fn has_batches(&self) -> bool {
        self.has_batches.load(Relaxed)
    }

    /// Zero turns it off. Either way it stops being readable.
    fn set(&self, after: Duration) {
        self.is_set.store(!after.is_zero(), Relaxed);
        let it_value = Timespec::try_from(after).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        // Only a bad descriptor or a bad time is refused.
        let _ = time::timerfd_settime(&self.descriptor, TimerfdTimerFlags::empty(), &setting);
    }
}

pub(super) struct Gathering {
    /// `None` while no thread watches it. No frame then outlasts the lock.
    pub(super) timer: Option<Arc<Timer>>,
    timer_set_at: Option<Instant>,
    /// The number of the burst, and when the link last took a frame of it.
    burst: u64,
    sent_at: Option<Instant>,
    /// When it began, and whether that was so soon after the last one that both can share a setting of the timer.
    began_at: Option<Instant>,
    is_in_loop: bool,
    /// The peers whose batches the timer is set for.
    peers: Vec<usize>,
    /// Empty vectors, for batches that go and that come.
    spare: Vec<Vec<u8>>,
    pub(super) copier: Copier,
}

/// What is gathered for one peer.
#[derive(Default)]
pub(super) struct Batch {
    bytes: Vec<u8>,
    last: Record,
    is_listed: bool,
    /// The last burst that had frames for the peer.
    burst: u64,
    frames: Bursts,
    /// How many frames of a burst go at once, if nothing is expected of it and that is more than the first.
    at_once: u32,
    /// How many earlier batches the link has not finished with.
    pub(super) unsent: usize,
}

impl Gathering {
    pub(super) fn new() -> Self {
        let (timer, timer_set_at, burst, sent_at, began_at, is_in_loop, peers, spare) = Default::default();
        Self {
            timer,
            timer_set_at,
            burst,
            sent_at,
            began_at,
            is_in_loop,
            peers,
            spare,
            copier: Copier::cached(),
        }
    }

    pub(super) fn take_spare(&mut self) -> Vec<u8> {
        self.spare.pop().unwrap_or_default()
    }

    pub(super) fn keep_spare(&mut self, mut bytes: Vec<u8>) {
        bytes.clear();
        self.spare.extend((self.spare.len() < MOST_SPARE).then_some(bytes));
    }

    #[inline]
    pub(super) fn note_sent(&mut self) {
        self.sent_at = Some(Instant::now());
    }

    /// Calls in quick succession share one setting, and keep the timer from ever ending.
    fn set_timer(&mut self) {
        let now = Instant::now();
        if self.timer_set_at.is_none_or(|then| now - then > LONGEST_STAY / 2) {
            self.timer_set_at = Some(now);
            self.timer.iter().for_each(|timer| timer.set(LONGEST_STAY));
        }
    }

    /// For a poll of the program's that has served a request.
    pub(super) fn note_served(&mut self) {
        if self.timer.as_ref().is_some_and(|timer| timer.follows_requests.load(Relaxed)) {
            self.set_timer();
        }
    }

    /// Counts a frame of a burst. If it is one to gather, sees to it that its batch will go.
    #[inline]
    fn holds_back(&mut self, peer: usize, batch: &mut Batch) -> bool {
        if self.peers.is_empty() && self.sent_at.is_none_or(|then| then.elapsed() > PAUSE) {
            let now = Instant::now();
            self.is_in_loop = self.began_at.replace(now).is_some_and(|then| now - then < LONGEST_STAY / 2);
            (self.burst, self.sent_at) = (self.burst + 1, Some(now));
        }
        if std::mem::replace(&mut batch.burst, self.burst) != self.burst {
            batch.frames.begin(FEW_FRAMES);
        }
        batch.frames.count();
        let is_held = match batch.frames.expected() {
            _ if batch.frames.is_complete() => false,
            // Two frames need no timer otherwise, and a setting of its own costs as much as one of them.
            Some(frames) if frames > 2 || self.is_in_loop => true,
            _ => batch.frames.len > batch.at_once.max(1),
        };
        let Some(timer) = self.timer.as_ref().filter(|_| is_held) else { return false };
        if self.peers.is_empty() {
            timer.has_batches.store(true, Relaxed);
            self.set_timer();
        }
        self.peers.extend((!std::mem::replace(&mut batch.is_listed, true)).then_some(peer));
        true
    }
}

impl LockedLink {
    /// Copies a frame into its peer's batch, if that is the better way. If not, the frame is the peer's next to go.
    ///
    /// # Safety
    /// `body` is readable.
    #[inline]
    pub(super) unsafe fn gather(&mut self, peer: usize, head: &Head, body: Lent, timing: Timing) -> bool {
        let (len, is_short) = (1 + size_of::<Record>() + body.len(), body.len() <= LONGEST_GATHERED);
        let mut batch = &mut self.state.peers[peer].batch;
        if !batch.bytes.is_empty() && (!is_short || batch.bytes.len() + len > LONGEST_BATCH) {
            self.send_batch(peer);
            batch = &mut self.state.peers[peer].batch;
        }
        let gathering = &mut self.state.gathering;
        let may_stay = is_short
            && (timing == Timing::WithNext || timing == Timing::InBurst && gathering.holds_back(peer, batch));
        if batch.bytes.is_empty() {
            if !may_stay || batch.unsent >= MOST_UNSENT {
                return false;
            }
            (batch.bytes, batch.last) = (gathering.take_spare(), Record::default());
        }
        if timing == Timing::Now && batch.is_listed {
            // A flush, for example. The next burst's batch should wait for it too.
            batch.frames.count();
        }
        let &[a, b, c, d, e, f] = head;
        batch.bytes.reserve(len);
        // SAFETY: the caller's promise, and room for the longest record and the body has just been reserved.
        unsafe {
            let start = batch.bytes.as_mut_ptr().add(batch.bytes.len());
            let (mut changed, mut end) = (0, start.add(1));
            for (index, word) in [a, b, c, d, e, f, body.len() as u64].into_iter().enumerate() {
                if std::mem::replace(&mut batch.last[index], word) != word {
                    end.cast::<[u8; 8]>().write(word.to_le_bytes());
                    (changed, end) = (changed | 1 << index, end.add(8));
                }
            }
            start.write(changed);
            gathering.copier.copy(end, body.as_ptr().cast(), body.len());
            batch.bytes.set_len(end.offset_from_unsigned(batch.bytes.as_ptr()) + body.len());
        }
        if !may_stay {
            self.send_batch(peer);
        }
        true
    }

    fn send_batch(&mut self, peer: usize) {
        let mut bytes = std::mem::take(&mut self.state.peers[peer].batch.bytes);
        let body = Lent::from(bytes.as_mut_slice());
        if !body.is_empty() {
            // SAFETY: the vector is kept.
            unsafe { self.hand_to_link(peer, Frame::Batch {}, body, 0, Keep::Batch(bytes)) };
        }
    }

    fn send_batches(&mut self, is_overdue: bool) {
        while let Some(peer) = self.state.gathering.peers.pop() {
            let batch = &mut self.state.peers[peer].batch;
            let is_late = is_overdue && !batch.bytes.is_empty();
            batch.at_once = if is_late && batch.frames.len <= FEW_FRAMES { batch.frames.len } else { 0 };
            if is_late && batch.frames.expected().is_some() {
                batch.frames.back_off(BURSTS_AFTER_MISS);
            }
            batch.is_listed = false;
            self.send_batch(peer);
        }
        self.state.gathering.timer.iter().for_each(|timer| timer.has_batches.store(false, Relaxed));
    }

    /// Sends all batches, for a thread that waits.
    #[inline]
    pub(super) fn end_burst(&mut self) {
        self.state.gathering.sent_at = None;
        if !self.state.gathering.peers.is_empty() {
            self.send_batches(false);
        }
    }

    /// Sends all batches because the timer has ended. The burst may well go on.
    pub(super) fn send_overdue_batches(&mut self) {
        let gathering = &mut self.state.gathering;
        // It may have been set again while this thread waited for the lock.
        if gathering.timer_set_at.take_if(|then| then.elapsed() > LONGEST_STAY / 2).is_some() {
            gathering.timer.iter().for_each(|timer| timer.set(Duration::ZERO));
            self.send_batches(true);
            self.state.gathering.note_sent();
        }
    }

    /// For a link whose progress thread has stopped.
    pub(super) fn stop_gathering(&mut self) {
        self.end_burst();
        self.state.gathering.timer = None;
    }

    /// A rank that does nothing but send must still learn that its batches have left.
    #[inline]
    pub(super) fn make_room_for(&mut self, peer: usize) {
        if self.state.peers[peer].batch.unsent >= MOST_UNSENT {
            self.poll_link(None);
        }
    }
}

impl Network {
    /// Sends what has been gathered, for a call that waits but may not poll.
    #[inline]
    pub(crate) fn end_burst(&self) {
        if self.shared.timer.has_batches() {
            self.lock().end_burst();
        }
    }
}

/// Takes the first frame off a batch, unless that is cut short. `record` is that of the frame before, or zeros.
#[inline]
pub(super) fn next_frame<'a>(batch: &mut &'a [u8], record: &mut Record) -> Option<(Head, &'a [u8])> {
    let mut changed = *batch.split_off_first()?;
    while changed != 0 {
        let word = batch.split_off(..size_of::<u64>())?.try_into().ok()?;
        *record.get_mut(changed.trailing_zeros() as usize)? = u64::from_le_bytes(word);
        changed &= changed - 1;
    }
    let [head @ .., len] = *record;
    Some((head, batch.split_off(..usize::try_from(len).ok()?)?))
}
