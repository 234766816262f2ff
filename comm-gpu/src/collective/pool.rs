//! The flags and work space of one team's collectives.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

use comm_core::Result;
use comm_core::internal::agreement::Call;

use crate::heap::{Block, Heap, Site, Use};
use crate::kernels::{ONE_SHOT_BYTES, work_bytes};
use crate::local::Event;
use crate::team::Submission;
use crate::team::agreement::agree;
use crate::team::stream_state::StreamState;

/// The bytes of each half of the bounce space.
pub(super) const HALF: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Pool {
    /// The kernels' work space.
    pub(crate) work: Block,
    /// Two halves that take turns to hold what peers read, where the program's own buffer will not do.
    pub(super) bounce: Option<Block>,
    pub(super) rounds: Counter,
    pub(super) barriers: Counter,
    pub(super) one_shots: Counter,
    last: Event,
    last_stream: RefCell<Weak<StreamState>>,
}

#[derive(Debug, Default)]
pub(super) struct Counter(Cell<u64>);

impl Counter {
    /// Counts from 1.
    pub(super) fn next(&self) -> u64 {
        self.0.update(|count| count + 1);
        self.0.get()
    }
}

impl Pool {
    /// Collective. `is_mapped` says whether every rank has mapped every other.
    pub(crate) fn new(heap: &mut Heap, site: &Site<'_>, is_mapped: bool) -> Result<Self> {
        let size = site.team.size();
        // The packets of one-shot all-reduces come last, and would be most of a large team's work space.
        let unused = if is_mapped { 0 } else { 4 * size * ONE_SHOT_BYTES };
        Ok(Self {
            work: heap.take(site, work_bytes(size) - unused, Use::Flags)?,
            bounce: (is_mapped && size > 1).then(|| heap.take(site, 2 * HALF, Use::Data)).transpose()?,
            rounds: Counter::default(),
            barriers: Counter::default(),
            one_shots: Counter::default(),
            last: agree(site.team, Call::NewGpu, Event::new(site.control.device()))?,
            last_stream: RefCell::default(),
        })
    }

    /// Makes what `body` queues follow the team's last collective.
    pub(super) fn in_turn(&self, call: &Submission<'_>, body: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.last_stream.borrow().as_ptr() != Arc::as_ptr(&call.state) {
            self.last.hold(call.stream)?;
            self.last_stream.replace(Arc::downgrade(&call.state));
        }
        body()?;
        self.last.record(call.stream)
    }
}
