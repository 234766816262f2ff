//! The one descriptor that tells of a set of sockets and deadlines.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

/// The limit of a wait that only looks.
pub const NO_TIME: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

/// What an event is about.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    /// A time that was asked for has come.
    Alarm,
    /// Somebody is calling.
    Listener,
    /// A caller that has proved nothing yet, by its number.
    Stranger(u32),
    /// Any socket to this rank.
    Peer(usize),
}

impl Source {
    fn encode(self) -> EventData {
        EventData::new_u64(match self {
            Self::Peer(rank) => rank as u64,
            Self::Stranger(number) => 1 << 32 | u64::from(number),
            Self::Listener => 2 << 32,
            Self::Alarm => 3 << 32,
        })
    }

    /// From an event of the set.
    #[inline]
    pub fn decode(data: EventData) -> Self {
        match (data.u64() >> 32, data.u64() as u32) {
            (0, rank) => Self::Peer(rank as usize),
            (1, number) => Self::Stranger(number),
            (2, _) => Self::Listener,
            _ => Self::Alarm,
        }
    }
}

/// An epoll set with a timer in it, so that a poll reads no clock and a sleep needs no limit.
#[derive(Debug)]
pub struct Events {
    epoll: Arc<OwnedFd>,
    timer: OwnedFd,
    alarm: Cell<Option<Instant>>,
}

impl Events {
    /// An empty set.
    pub fn new() -> io::Result<Self> {
        let epoll = Arc::new(epoll::create(epoll::CreateFlags::CLOEXEC)?);
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        epoll::add(&epoll, &timer, Source::Alarm.encode(), EventFlags::IN)?;
        Ok(Self { epoll, timer, alarm: Cell::new(None) })
    }

    /// Reports `source` whenever `descriptor` can be read.
    pub fn watch(&self, descriptor: OwnedFd, source: Source) -> io::Result<Watched> {
        comm_core::internal::withhold_socket(&descriptor);
        epoll::add(&self.epoll, &descriptor, source.encode(), EventFlags::IN)?;
        Ok(Watched { descriptor: Some(descriptor), epoll: Arc::clone(&self.epoll) })
    }

    /// Reports [`Source::Alarm`] at `time` or before.
    pub fn wake_at(&self, time: Instant) {
        if self.alarm.get().is_none_or(|alarm| time < alarm) {
            self.alarm.set(Some(time));
            self.set_timer(time.saturating_duration_since(Instant::now()).max(Duration::from_nanos(1)));
        }
    }

    /// Forgets every time that was asked for.
    pub fn silence_alarm(&self) {
        self.alarm.set(None);
        self.set_timer(Duration::ZERO);
    }

    fn set_timer(&self, after: Duration) {
        let it_value = Timespec { tv_sec: after.as_secs() as i64, tv_nsec: after.subsec_nanos().into() };
        let time = Itimerspec { it_interval: NO_TIME, it_value };
        // Only a bad descriptor or a bad time is refused.
        let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &time);
    }
}

impl AsFd for Events {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

/// A descriptor in the set.
#[derive(Debug)]
pub struct Watched {
    /// `None` once it has left the set.
    descriptor: Option<OwnedFd>,
    epoll: Arc<OwnedFd>,
}

impl Watched {
    /// Changes what is reported of it, and when.
    pub fn report(&self, source: Source, when: EventFlags) {
        // Changing an entry allocates nothing, so it cannot fail.
        let _ = epoll::modify(&self.epoll, self, source.encode(), when);
    }

    /// Takes it out of the set.
    pub fn into_descriptor(mut self) -> OwnedFd {
        self.leave().expect("it leaves the set only when it is consumed")
    }

    fn leave(&mut self) -> Option<OwnedFd> {
        self.descriptor.take().inspect(|descriptor| _ = epoll::delete(&self.epoll, descriptor))
    }
}

impl AsFd for Watched {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_ref().expect("it leaves the set only when it is consumed").as_fd()
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        // Closing would leave it in the set while a child that is being started holds a copy.
        self.leave();
    }
}
