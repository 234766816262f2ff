//! The flags and work space of one team's collectives.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Weak};

use comm_core::Result;

use crate::Stream;
use crate::heap::{Block, Heap, Site};
use crate::kernels::{ONE_SHOT_BYTES, work_bytes};
use crate::local::{Event, Span};
use crate::team::agreement::{agree, on_all};
use crate::team::lane::Lane;

/// The bytes of each half of the bounce space.
pub(super) const HALF: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Pool {
    /// The kernels' work space.
    pub(crate) work: Block,
    /// A word for each rank, in which it counts the meetings that its stream has come to.
    pub(super) arrivals: Block,
    waited_arrivals: usize,
    /// Two halves that take turns to hold what peers read, where the program's own buffer will not do.
    pub(super) bounce: Option<Block>,
    /// A word in which the streams count the collectives that they have come to, for a peer whose wait times
    /// out. Only a mapped team in which some rank has a timeout keeps it.
    pub(crate) begun: Option<Block>,
    collectives: Counter,
    pub(super) rounds: Counter,
    pub(super) meetings: Counter,
    pub(super) one_shots: Counter,
    last: Event,
    last_lane: RefCell<Weak<Lane>>,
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
    pub(crate) fn new(heap: &mut Heap, site: &Site<'_>, is_mapped: bool, has_timeout: bool) -> Result<Self> {
        let size = site.team.size();
        // The packets of one-shot all-reduces come last, and would be most of a large team's work space.
        let unused = if is_mapped && site.peers.spins { 0 } else { 4 * size * ONE_SHOT_BYTES };
        let has_peers = is_mapped && size > 1;
        let is_timed = has_peers && !on_all(site.team, !has_timeout)?;
        Ok(Self {
            work: heap.take(site, work_bytes(size) - unused)?,
            arrivals: heap.take(site, size * 8)?,
            waited_arrivals: if has_peers && !site.peers.spins { size } else { 0 },
            bounce: has_peers.then(|| heap.take(site, 2 * HALF)).transpose()?,
            begun: is_timed.then(|| heap.take(site, 8)).transpose()?,
            collectives: Counter::default(),
            rounds: Counter::default(),
            meetings: Counter::default(),
            one_shots: Counter::default(),
            last: agree(site.team, "Gpu::new", Event::new(site.control.device()))?,
            last_lane: RefCell::default(),
        })
    }

    /// Those of this rank's arrival flags on which streams wait.
    pub(crate) fn arrivals(&self, rank: usize) -> Span {
        Span { start: self.arrivals.address(rank), bytes: self.waited_arrivals * 8 }
    }

    /// Makes what `body` queues follow the team's last collective.
    pub(super) fn in_turn(
        &self,
        rank: usize,
        lane: &Arc<Lane>,
        stream: &Stream,
        body: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        if self.last_lane.borrow().as_ptr() != Arc::as_ptr(lane) {
            self.last.hold(stream)?;
            self.last_lane.replace(Arc::downgrade(lane));
        }
        if let Some(begun) = &self.begun {
            // SAFETY: that is a word of this rank's heap.
            unsafe {
                stream.device().enter()?.write_value(
                    begun.address(rank),
                    self.collectives.next(),
                    stream.raw(),
                )
            }?;
        }
        body()?;
        self.last.record(stream)
    }
}
