//! The symmetric heap: segments that grow in number, and blocks at the same place in every rank's.
//!
//! All ranks make the same decisions in the same order, so each keeps its own lists of free and taken blocks.

mod array;
mod registration;
mod segment;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

use comm_core::internal::Lease;
use comm_core::internal::agreement::Call;
use comm_core::{Error, Op, Result, Team};

pub(crate) use self::array::Place;
pub use self::array::{Flags, KernelArray, Remote, RemoteFlag, Symmetric};
use self::registration::Registered;
pub use self::registration::Registration;
use self::segment::{Hold, Segment};
use crate::Stream;
use crate::driver::{Address, Memory};
use crate::kernels::Offer;
use crate::local::{Allocation, Horizon, RECLAIM_LIMIT, Span, is_idle};
use crate::team::agreement::{agree, on_all};
use crate::team::peers::{Peers, Route};
use crate::tracker::lock;

const ALIGNMENT: usize = 256;
/// Drivers put smaller allocations in one page of this size, and a handle would expose all of it.
const PAGE: usize = 2 << 20;
/// A new segment is as large as all before it, within these bounds, so that small arrays share few handles.
const LEAST_GROWTH: usize = 16 << 20;
const MOST_GROWTH: usize = 256 << 20;

/// A byte of the heap as every rank names it: a segment's number, above an offset.
pub(crate) type Location = u64;
const OFFSET_BITS: u32 = 48;

fn location(segment: usize, offset: usize) -> Location {
    (segment as u64) << OFFSET_BITS | offset as u64
}

fn split(location: Location) -> (usize, usize) {
    ((location >> OFFSET_BITS) as usize, (location & ((1 << OFFSET_BITS) - 1)) as usize)
}

/// The segments by their numbers, for any thread.
#[derive(Debug, Default)]
pub(crate) struct Directory(Mutex<Vec<Option<Arc<Segment>>>>);

impl Directory {
    fn all(&self) -> Vec<(usize, Arc<Segment>)> {
        lock(&self.0)
            .iter()
            .enumerate()
            .filter_map(|(number, segment)| Some((number, segment.clone()?)))
            .collect()
    }

    fn get(&self, number: usize) -> Option<Arc<Segment>> {
        lock(&self.0).get(number)?.clone()
    }

    /// Where `bytes` from a location on `rank` are mapped here, if they lie in one segment.
    pub(crate) fn resolve(&self, rank: usize, location: Location, bytes: usize) -> Option<Span> {
        self.hold(rank, location, bytes).map(|(_, span)| span)
    }

    /// The same, with what keeps this rank's part of that segment allocated.
    pub(crate) fn hold(
        &self,
        rank: usize,
        location: Location,
        bytes: usize,
    ) -> Option<(impl Sized + use<>, Span)> {
        let (number, offset) = split(location);
        let segment = self.get(number).filter(|segment| segment.bases[rank] != 0)?;
        let span = Span { start: segment.bases[rank] + offset as u64, bytes };
        (offset.checked_add(bytes)? <= segment.own.bytes()).then_some((segment, span))
    }

    /// Where the other ranks have mapped some of this rank's memory, if that is in the heap.
    fn offer(&self, span: Span) -> Option<Offer> {
        lock(&self.0).iter().flatten().find_map(|segment| {
            let offset = span.start.checked_sub(segment.own.start())?;
            let bases = segment.table.start() + ((segment.bases.len() + 1) * size_of::<Address>()) as u64;
            (offset as usize + span.bytes <= segment.own.bytes()).then_some(Offer { bases, offset })
        })
    }
}

/// A range of the heap. It is used again once every rank has dropped it, and the work queued until then is done.
#[derive(Debug)]
pub(crate) struct Block {
    segment: Arc<Segment>,
    pub(crate) location: Location,
    directory: Arc<Directory>,
    dropped: Arc<OnceLock<Horizon>>,
}

impl Block {
    /// Its start on `rank` as that is mapped here, or 0.
    #[inline]
    pub(crate) fn address(&self, rank: usize) -> Address {
        match self.segment.bases[rank] {
            0 => 0,
            base => base + split(self.location).1 as u64,
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // If the device cannot tell when the work is done, `collect` asks again.
        if let (2.., Ok(horizon)) =
            (Arc::strong_count(&self.dropped), Horizon::now(self.segment.own.device()))
        {
            _ = self.dropped.set(horizon);
        }
    }
}

/// What the heap's collective calls need.
pub(crate) struct Site<'a> {
    pub(crate) team: &'a Team,
    pub(crate) peers: &'a Peers,
    pub(crate) control: &'a Stream,
    /// Waits for puts that have left their streams and have not landed.
    pub(crate) settle: &'a dyn Fn() -> Result<()>,
}

/// What a block is for.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Use {
    Data,
    /// Words that running kernels watch.
    Flags,
}

#[derive(Debug)]
pub(crate) struct Heap {
    hold: Arc<Hold>,
    /// It is the same on all ranks, so that they place their blocks alike.
    flag_memory: Memory,
    directory: Arc<Directory>,
    free: BTreeMap<Location, usize>,
    taken: BTreeMap<Location, (usize, Arc<OnceLock<Horizon>>)>,
    /// The program's own buffers, by the count of registrations at each.
    registered: BTreeMap<usize, Registered>,
    registrations: usize,
    /// The zeroed tables of buffers that are no longer registered, which graphs may still read.
    old_tables: Vec<Arc<Allocation>>,
}

impl Heap {
    /// Makes the first segment, which is for flags, and thereby finds out which ranks can be mapped. Collective.
    pub(crate) fn begin(team: &Team, peers: &mut Peers, control: &Stream) -> Result<Self> {
        let (device, hold) = (control.device(), Arc::new(Hold(Arc::new(Lease::new(team)?))));
        let is_uncached = on_all(team, device.driver().flag_memory() == Memory::Uncached)?;
        let flag_memory = if is_uncached { Memory::Uncached } else { Memory::FineGrained };
        let (mut segment, offers, exported) =
            Segment::allocate(team, peers, &hold, device, (PAGE, flag_memory))?;
        let mut outcome = Ok(());
        for (rank, offer) in offers.iter().enumerate() {
            let route = peers.paths[rank].route;
            let offered = if route == Route::Mapped { exported.clone() } else { Ok(()) };
            if let Err(error) = offered.and_then(|()| segment.map(rank, route, offer)) {
                outcome = outcome.and(peers.fall_back(rank, error));
            }
        }
        peers.settle(team)?;
        peers.by(Route::Staged).for_each(|rank| segment.bases[rank] = 0);
        let mut heap = Self {
            directory: Arc::default(),
            free: BTreeMap::new(),
            taken: BTreeMap::new(),
            registered: BTreeMap::new(),
            registrations: 0,
            old_tables: Vec::new(),
            hold,
            flag_memory,
        };
        heap.add(segment.complete(team, control, outcome)?);
        Ok(heap)
    }

    pub(crate) fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// Takes zeroed bytes on every rank. Collective, with the same arguments.
    pub(crate) fn take(&mut self, site: &Site<'_>, bytes: usize, purpose: Use) -> Result<Block> {
        // On AMD, a running kernel sees what a peer has written only in memory that is at least fine-grained.
        let memory = match purpose {
            Use::Data => Memory::FineGrained,
            Use::Flags => self.flag_memory,
        };
        let bytes = bytes.max(1).next_multiple_of(ALIGNMENT);
        self.collect(site)?;
        let (location, segment) = match self.find(bytes, memory) {
            Some(found) => found,
            None => self.make_room(site, bytes, memory)?,
        };
        let start = segment.own.start() + split(location).1 as u64;
        // This is also what keeps a rank from writing to the block before its owner has zeroed it.
        agree(site.team, Call::AllocOnGpu, site.control.zero(Span { start, bytes }))?;
        if let Some(rest @ 1..) = self.free.remove(&location).map(|free| free - bytes) {
            self.free.insert(location + bytes as u64, rest);
        }
        let dropped = Arc::new(OnceLock::new());
        self.taken.insert(location, (bytes, dropped.clone()));
        Ok(Block { segment, location, directory: self.directory.clone(), dropped })
    }

    /// The smallest free range that is long enough.
    fn find(&self, bytes: usize, memory: Memory) -> Option<(Location, Arc<Segment>)> {
        (self.free.iter())
            .filter(|&(_, &free)| free >= bytes)
            .filter_map(|(&location, &free)| Some((free, location, self.directory.get(split(location).0)?)))
            .filter(|(.., segment)| segment.memory == memory)
            .min_by_key(|&(free, ..)| free)
            .map(|(_, location, segment)| (location, segment))
    }

    fn make_room(
        &mut self,
        site: &Site<'_>,
        bytes: usize,
        memory: Memory,
    ) -> Result<(Location, Arc<Segment>)> {
        let (device, least) = (site.control.device(), bytes.next_multiple_of(PAGE));
        if on_all(site.team, is_idle(device))? {
            self.trim(site)?;
        }
        let held: usize = self.directory.all().iter().map(|(_, segment)| segment.own.bytes()).sum();
        let ample = if memory == Memory::Uncached { PAGE } else { held.clamp(LEAST_GROWTH, MOST_GROWTH) };
        let outcome = self.grow(site, least.max(ample), memory);
        if !on_all(site.team, matches!(outcome, Err(Error::OutOfMemory { .. })))? {
            return outcome;
        }
        // Dropped arrays may be waiting for their work.
        let began = std::time::Instant::now();
        let waited = site.control.wait_for(|| {
            Ok(began.elapsed() >= RECLAIM_LIMIT
                || self.taken.values().filter_map(|(_, dropped)| dropped.get()).all(Horizon::has_passed))
        });
        agree(site.team, Call::AllocOnGpu, waited)?;
        self.collect(site)?;
        match self.find(bytes, memory) {
            Some(found) => Ok(found),
            None => self.trim(site).and_then(|()| self.grow(site, least, memory)),
        }
    }

    fn grow(&mut self, site: &Site<'_>, bytes: usize, memory: Memory) -> Result<(Location, Arc<Segment>)> {
        let (mut segment, offers, exported) =
            Segment::allocate(site.team, site.peers, &self.hold, site.control.device(), (bytes, memory))?;
        let mapped = exported.and_then(|()| {
            (offers.iter().zip(&site.peers.paths).enumerate())
                .try_for_each(|(rank, (offer, path))| segment.map(rank, path.route, offer))
        });
        Ok(self.add(segment.complete(site.team, site.control, mapped)?))
    }

    fn add(&mut self, segment: Segment) -> (Location, Arc<Segment>) {
        let (mut segments, segment) = (lock(&self.directory.0), Arc::new(segment));
        let number = segments.iter().position(Option::is_none).unwrap_or_else(|| {
            segments.push(None);
            segments.len() - 1
        });
        segments[number] = Some(segment.clone());
        self.free.insert(location(number, 0), segment.own.bytes());
        (location(number, 0), segment)
    }

    /// Frees the blocks that no rank can touch any more. Collective.
    fn collect(&mut self, site: &Site<'_>) -> Result<()> {
        for (_, dropped) in self.taken.values() {
            if Arc::strong_count(dropped) == 1 && dropped.get().is_none() {
                _ = Horizon::now(site.control.device()).map(|horizon| dropped.set(horizon));
            }
        }
        let is_done = |dropped: &OnceLock<Horizon>| u8::from(dropped.get().is_some_and(Horizon::has_passed));
        let mut done: Vec<u8> = self.taken.values().map(|(_, dropped)| is_done(dropped)).collect();
        agree(site.team, Call::AllocOnGpu, if done.contains(&1) { (site.settle)() } else { Ok(()) })?;
        site.team.all_reduce(&mut done, Op::And)?;
        let mut done = done.into_iter();
        for (mut start, (mut bytes, _)) in self.taken.extract_if(.., |_, _| done.next() == Some(1)) {
            bytes += self.free.remove(&(start + bytes as u64)).unwrap_or(0);
            if let Some((&before, &free)) = self.free.range(..start).next_back()
                && before + free as u64 == start
            {
                (start, bytes) = (before, bytes + free);
            }
            self.free.insert(start, bytes);
        }
        Ok(())
    }

    /// Gives empty segments back to the driver. Collective.
    fn trim(&mut self, site: &Site<'_>) -> Result<()> {
        for (number, segment) in self.directory.all() {
            if self.free.get(&location(number, 0)) == Some(&segment.own.bytes()) {
                self.free.remove(&location(number, 0));
                lock(&self.directory.0)[number] = None;
                agree(site.team, Call::AllocOnGpu, segment.close())?;
                segment.set_free();
            }
        }
        Ok(())
    }

    /// Closes all of this rank's mappings, which no queued work uses.
    pub(crate) fn close(&mut self) -> Result<()> {
        self.registered.values_mut().try_for_each(Registered::close)?;
        self.directory.all().iter().try_for_each(|(_, segment)| segment.close())
    }

    /// Notes that every rank has done so.
    pub(crate) fn set_free(&mut self) {
        self.registered.values_mut().for_each(Registered::set_free);
        self.directory.all().iter().for_each(|(_, segment)| segment.set_free());
    }
}
