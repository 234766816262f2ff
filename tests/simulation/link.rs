//! A link between threads, whose frames arrive after seeded delays or in lock step.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use comm_core::internal::{Addresses, Head, Link, Native, Sink};
use comm_test::random::Random;
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use unicomm::Result;

use crate::native::Direct;

/// Most frames take up to this long, and one in sixteen up to sixteen times as long.
const USUAL_DELAY_IN_MICROSECONDS: usize = 500;

/// A rank's thread reads what has come and acts on it between two polls, so after so many in vain it is waiting.
const POLLS_IN_VAIN: u32 = 3;

/// The time of a frame that waits for the next step.
const HELD: Duration = Duration::MAX;

struct Parcel {
    from: usize,
    head: Head,
    body: Vec<u8>,
}

/// By when they are due and then by when they were sent.
type Parcels = BTreeMap<(Duration, u64), Parcel>;

struct Port {
    /// Readable when a frame is due.
    timer: OwnedFd,
    parcels: Mutex<Parcels>,
    is_stopped: AtomicBool,
    polls_in_vain: AtomicU32,
    frames_with_data: AtomicU64,
    frames: AtomicU64,
}

impl Port {
    fn new() -> Self {
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).unwrap();
        let (parcels, is_stopped, polls_in_vain, frames_with_data, frames) = Default::default();
        Self { timer, parcels, is_stopped, polls_in_vain, frames_with_data, frames }
    }

    fn set_timer(&self, parcels: &Parcels, now: Duration) {
        let first = parcels.keys().next().filter(|(due, _)| *due != HELD);
        // Zero turns it off.
        let left = first.map_or(Duration::ZERO, |(due, _)| due.saturating_sub(now) + Duration::from_nanos(1));
        let setting = Itimerspec { it_interval: Timespec::default(), it_value: left.try_into().unwrap() };
        time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting).unwrap();
    }
}

/// All that lies between the ranks.
pub(crate) struct Fabric {
    seed: usize,
    began: Instant,
    ports: Box<[Port]>,
    sent: AtomicU64,
    is_in_lock_step: AtomicBool,
    /// Whether the links that are opened from now on have their own put and get.
    pub(crate) is_native: AtomicBool,
}

impl Fabric {
    pub(crate) fn new(ranks: usize, seed: usize) -> Arc<Self> {
        comm_backend::reserve_descriptors(4 * ranks).unwrap();
        let ports = (0..ranks).map(|_| Port::new()).collect();
        let (sent, is_in_lock_step, is_native) = Default::default();
        Arc::new(Self { seed, began: Instant::now(), ports, sent, is_in_lock_step, is_native })
    }

    pub(crate) fn open(self: &Arc<Self>, rank: usize) -> Box<dyn Link> {
        let random = Random::new(&[self.seed, rank]);
        Box::new(Simulated {
            fabric: self.clone(),
            rank,
            random,
            due: HashMap::new(),
            unreported: Vec::new(),
            direct: self.is_native.load(SeqCst).then(Direct::default),
        })
    }

    /// From now on frames are held until a [`step`](Self::step), or no longer.
    pub(crate) fn set_lock_step(&self, is_on: bool) {
        self.is_in_lock_step.store(is_on, SeqCst);
        self.step();
    }

    /// The same for only the frames to `rank`.
    pub(crate) fn set_stopped(&self, rank: usize, is_on: bool) {
        self.ports[rank].is_stopped.store(is_on, SeqCst);
        self.step();
    }

    /// Whether `rank` can do nothing before another frame comes.
    pub(crate) fn is_waiting(&self, rank: usize) -> bool {
        self.ports[rank].polls_in_vain.load(SeqCst) >= POLLS_IN_VAIN
    }

    /// Lets all held frames arrive, and says whether any has data. The others only ask who is still there.
    pub(crate) fn step(&self) -> bool {
        // All are locked first, so that no answer to one of these frames is among them.
        let mut queues = Vec::from_iter(self.ports.iter().map(|port| port.parcels.lock().unwrap()));
        let mut has_data = false;
        for (port, parcels) in self.ports.iter().zip(&mut queues) {
            for ((_, number), parcel) in parcels.split_off(&(HELD, 0)) {
                has_data |= !parcel.body.is_empty();
                parcels.insert((self.began.elapsed(), number), parcel);
            }
            port.set_timer(parcels, self.began.elapsed());
            port.polls_in_vain.store(0, SeqCst);
        }
        has_data
    }

    /// All the frames that `rank` has sent.
    pub(crate) fn frames_of(&self, rank: usize) -> usize {
        self.ports[rank].frames.load(SeqCst) as usize
    }

    /// The frames with data that each rank has sent since the last call.
    pub(crate) fn take_sent(&self) -> Vec<u64> {
        self.ports.iter().map(|port| port.frames_with_data.swap(0, SeqCst)).collect()
    }
}

struct Simulated {
    fabric: Arc<Fabric>,
    rank: usize,
    random: Random,
    /// When the last frame to each peer is due, which the next may not be before.
    due: HashMap<usize, Duration>,
    /// Sends that were said not to have left yet.
    unreported: Vec<u64>,
    direct: Option<Direct>,
}

impl Link for Simulated {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn start(&mut self, _: Addresses) -> Result<()> {
        Ok(())
    }

    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        self.direct.iter_mut().for_each(Direct::land_puts);
        let mut copy = vec![0; body.len()];
        // SAFETY: the caller keeps the body readable, and this copy allows for others writing it.
        unsafe {
            comm_core::internal::Copier::cached().copy(copy.as_mut_ptr(), body.as_ptr().cast(), body.len())
        };
        let (fabric, random) = (&self.fabric, &mut self.random);
        let longest = USUAL_DELAY_IN_MICROSECONDS * if random.below(16) == 0 { 16 } else { 1 };
        let due = self.due.entry(to).or_default();
        *due = (fabric.began.elapsed() + Duration::from_micros(random.below(longest) as u64)).max(*due);

        let mut parcels = fabric.ports[to].parcels.lock().unwrap();
        let is_held = fabric.is_in_lock_step.load(SeqCst) || fabric.ports[to].is_stopped.load(SeqCst);
        let key = (if is_held { HELD } else { *due }, fabric.sent.fetch_add(1, SeqCst));
        parcels.insert(key, Parcel { from: self.rank, head: *head, body: copy });
        fabric.ports[to].set_timer(&parcels, fabric.began.elapsed());
        fabric.ports[self.rank].polls_in_vain.store(0, SeqCst);
        fabric.ports[self.rank].frames_with_data.fetch_add((!body.is_empty()).into(), SeqCst);
        fabric.ports[self.rank].frames.fetch_add(1, SeqCst);
        let is_late = !is_held && random.pick(&[true, false, false, false]);
        self.unreported.extend(is_late.then_some(token));
        !is_late
    }

    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        let (port, mut moved) = (&self.fabric.ports[self.rank], !self.unreported.is_empty());
        self.unreported.drain(..).for_each(|token| sink.done(token));
        moved |= self.direct.as_mut().is_some_and(|direct| direct.poll(sink));
        let mut parcels = port.parcels.lock().unwrap();
        while let Some(entry) =
            parcels.first_entry().filter(|entry| entry.key().0 <= self.fabric.began.elapsed())
        {
            let Parcel { from, head, body } = entry.remove();
            let room = sink.place(from, &head, body.len()).expect("the core accepts its own frames");
            // SAFETY: the sink has lent that many bytes.
            unsafe { comm_core::internal::Copier::cached().copy(room.as_ptr(), body.as_ptr(), body.len()) };
            sink.landed(from);
            moved = true;
        }
        if moved {
            port.set_timer(&parcels, self.fabric.began.elapsed());
            port.polls_in_vain.store(0, SeqCst);
        } else if std::thread::current().name().is_some_and(|name| name.starts_with("rank ")) {
            port.polls_in_vain.fetch_add(1, SeqCst);
        }
        Ok(moved)
    }

    fn recall(&mut self, _: usize, _: u64) -> bool {
        true
    }

    fn divert(&mut self, _: usize) -> bool {
        true
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.fabric.ports[self.rank].timer.as_fd())
    }

    fn rest(&mut self) -> Duration {
        if self.unreported.is_empty() && self.direct.is_none() { Duration::MAX } else { Duration::ZERO }
    }

    fn native(&mut self) -> Option<&mut dyn Native> {
        Some(self.direct.as_mut()?)
    }

    fn close(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}
