//! The atomics, futex and clock of comm-core in its build for loom.
//!
//! The protocols run unchanged, in real mappings with the real layout. Each word that they use there gets
//! one of loom's atomics as its shadow, found by its address, and each cache line of data one of its cells.

mod atomics;
mod weakening;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ops::Range;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, Relaxed};
use std::time::Duration;

pub use self::atomics::{AtomicI32, AtomicI64, AtomicIsize, AtomicU32, AtomicU64, AtomicUsize};
pub use self::weakening::{take_used, weaken};

/// No two ranks may use one line at once, which is stricter than needed, and what speed asks for anyway.
const LINE: usize = 64;

/// How time passes in a model.
#[derive(Clone, Copy, Default)]
pub struct Clock {
    /// Between two readings. At zero, a wait never gets past yielding.
    pub step: Duration,
    /// Whether only a wake-up ends a sleep, so that a lost one is a deadlock.
    pub sleeps_for_ever: bool,
}

/// Loom takes the making of an object for a write to it, so all are made before the ranks start.
struct Shadows<T> {
    spare: Vec<Rc<T>>,
    taken: HashMap<usize, Rc<T>>,
}

impl<T> Shadows<T> {
    fn new(make: fn() -> T) -> Self {
        Self { spare: (0..100).map(|_| Rc::new(make())).collect(), taken: HashMap::new() }
    }

    fn at(&mut self, address: usize) -> Rc<T> {
        self.taken.entry(address).or_insert_with(|| self.spare.pop().expect("the model is too large")).clone()
    }
}

/// One run of a model.
struct Execution {
    words: Shadows<loom::sync::atomic::AtomicU64>,
    lines: Shadows<loom::cell::UnsafeCell<()>>,
    shared: Vec<Range<usize>>,
    sleepers: Vec<(usize, loom::thread::Thread)>,
    clock: Clock,
    time: Duration,
    /// How many more yields may pass before the rest of the run is left to one schedule.
    yields_left: Option<usize>,
}

thread_local! {
    /// Loom's threads take turns on one of the system's, and never while this is borrowed.
    static EXECUTION: RefCell<Option<Execution>> = const { RefCell::new(None) };
}

fn with_execution<R>(access: impl FnOnce(&mut Execution) -> R) -> R {
    EXECUTION.with_borrow_mut(|execution| access(execution.as_mut().expect("this build runs only models")))
}

/// Forgets the last run. All shared memory is zeros again.
pub fn begin_execution(clock: Clock) {
    EXECUTION.set(Some(Execution {
        words: Shadows::new(|| loom::sync::atomic::AtomicU64::new(0)),
        lines: Shadows::new(|| loom::cell::UnsafeCell::new(())),
        shared: Vec::new(),
        sleepers: Vec::new(),
        clock,
        time: Duration::from_secs(1),
        yields_left: None,
    }));
}

/// Tries every schedule from here to the ranks' next `yields` yields. Two that wait can take turns for ever.
pub fn explore(yields: usize) {
    with_execution(|execution| execution.yields_left = Some(yields));
    loom::explore();
}

pub fn yield_now() {
    match with_execution(|execution| execution.yields_left) {
        Some(0) => loom::skip_branch(),
        left => with_execution(|execution| execution.yields_left = left.map(|left| left - 1)),
    }
    loom::thread::yield_now();
}

/// From now on, loom hears of the reads and writes in this range.
pub fn watch(start: *const u8, len: usize) {
    with_execution(|execution| execution.shared.push(start.addr()..start.addr() + len));
}

fn lines(start: *const u8, len: usize) -> Vec<Rc<loom::cell::UnsafeCell<()>>> {
    with_execution(|execution| {
        let is_shared = len > 0 && execution.shared.iter().any(|range| range.contains(&start.addr()));
        let lines = start.addr() / LINE..(start.addr() + len).div_ceil(LINE);
        lines.filter(|_| is_shared).map(|line| execution.lines.at(line)).collect()
    })
}

pub fn note_read(start: *const u8, len: usize) {
    lines(start, len).iter().for_each(|line| line.with(|_| ()));
}

pub fn note_write(start: *const u8, len: usize) {
    lines(start, len).iter().for_each(|line| line.with_mut(|_| ()));
}

#[track_caller]
pub fn fence(order: Ordering) {
    match weakening::apply("fence", order) {
        Relaxed => {}
        order => loom::sync::atomic::fence(order),
    }
}

pub fn now() -> u64 {
    with_execution(|execution| {
        execution.time += execution.clock.step;
        execution.time.as_nanos() as u64
    })
}

pub fn this_core() -> u32 {
    0
}

pub fn sleep_while(word: &AtomicU32, value: u32, _: Duration) {
    if !with_execution(|execution| execution.clock.sleeps_for_ever) {
        return yield_now();
    }
    // The kernel compares the latest value, which an update reads and a load need not.
    if word.fetch_add(0, Relaxed) == value {
        let sleeper = (std::ptr::from_ref(word).addr(), loom::thread::current());
        with_execution(|execution| execution.sleepers.push(sleeper));
        loom::thread::park();
    }
}

pub fn wake(word: &AtomicU32) {
    let is_on_it = |sleeper: &mut (usize, _)| sleeper.0 == std::ptr::from_ref(word).addr();
    let woken = with_execution(|execution| Vec::from_iter(execution.sleepers.extract_if(.., is_on_it)));
    woken.iter().for_each(|(_, thread)| thread.unpark());
}
