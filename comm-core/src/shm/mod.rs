//! The memory that all ranks of one machine share, and what it says about each of them.
//!
//! A node has one sparse memory file. It begins with the roster: an entry for each of the node's ranks, the table
//! of [`ranges`] in use, and the log of exits. Each process's count of the ranges that it holds follows. Everything after that
//! is handed out as [`Region`]s.

mod allotment;
pub(crate) mod domains;
mod exits;
pub(crate) mod handover;
pub(crate) mod inbox;
pub(crate) mod machine;
#[cfg(any(loom, unicomm_sanitize))]
mod one_mapping;
mod ranges;
mod rank_table;
mod region;
pub(crate) mod rounds;
mod single_copy;
mod staging;
mod status;
pub(crate) mod team_segment;
pub(crate) mod tree;

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use comm_bytes::internal::{Mapping, MemoryFile};
use rustix::param::page_size;

use ranges::{Ranges, Slot};
use rank_table::{CAPACITY, RankTable};
pub(crate) use region::Region;
use status::RankStatus;
use team_segment::Padded;

use self::domains::Domain;
use crate::base::exit_state::CERTAIN;
use crate::base::seqlock::Seqlock;
use crate::base::settings::Settings;
use crate::base::status::LastError;

pub(crate) use crate::base::status::MOST_RANKS;

use crate::{Error, Result};

#[repr(C, align(128))]
struct Header {
    epoch: Padded<AtomicU64>,
    next_sweep: AtomicU64,
    /// When an inquiry for each purpose last came by.
    inquired_at: [AtomicU64; 3],
    /// Each with one more than its origin. Whoever sets that writes the record.
    first_errors: [(AtomicU32, Seqlock<LastError, { size_of::<LastError>() / 8 }>); 8],
    ranges: ranges::Counters,
    /// The bytes of allocations that have passed their check and are not resident yet.
    promised: AtomicU64,
    device_users: [AtomicU64; 256],
    /// The ranks of this node, whose places here are those of their entries.
    ranks: [AtomicU32; CAPACITY],
}

#[repr(C, align(128))]
struct RankEntry {
    exit_state: crate::base::sync::AtomicU32,
    teams: AtomicU32,
    /// Whether it will send nothing more, and whether its process has ended.
    is_finished: AtomicBool,
    has_ended: AtomicBool,
    /// The ring size that it was configured with, which is never 0 once it has registered.
    ring_size: AtomicU64,
    token: single_copy::Token,
    domain: AtomicU64,
    cores: [AtomicU64; machine::CORE_WORDS],
    status: RankStatus,
}

/// Where things lie at the beginning of the file.
#[derive(Clone, Copy, Debug)]
struct Shape {
    job_size: usize,
    entries: usize,
    slots: usize,
}

impl Shape {
    /// A region takes at least a page, and the counts of holds take at most a sixteenth of the file.
    fn new(job_size: usize, file_size: u64) -> Self {
        let entries = job_size.min(CAPACITY);
        let slots = (file_size / page_size().max(16 * entries) as u64).min(ranges::MOST_SLOTS) as usize;
        Self { job_size, entries, slots }
    }

    fn slots_at(self) -> usize {
        size_of::<Header>() + self.entries * size_of::<RankEntry>()
    }

    fn exit_log_at(self) -> usize {
        self.slots_at() + self.slots * size_of::<Slot>()
    }

    fn exit_log_len(self) -> usize {
        self.job_size * (usize::from(CERTAIN) + 1)
    }

    fn roster_len(self) -> usize {
        (self.exit_log_at() + self.exit_log_len() * size_of::<AtomicU64>()).next_multiple_of(page_size())
    }

    /// Each entry has a byte for each slot.
    fn holds_at(self, entry: usize) -> u64 {
        self.roster_len() as u64 + entry as u64 * self.slots.next_multiple_of(page_size()) as u64
    }
}

/// A ring that is well above a core's private cache has left its reader's cache by the time it is
/// written again, which makes the write cheap.
pub(crate) fn ring_size(settings: &Settings) -> usize {
    let fitted = || (2 * machine::private_cache_size()).clamp(2 << 20, 4 << 20);
    settings.ring_size.unwrap_or_else(fitted).next_power_of_two()
}

fn too_many_ranks() -> Error {
    Error::startup(format!("more than {MOST_RANKS} ranks are on one node; use more nodes"))
}

/// One process's view of the node.
#[derive(Debug)]
pub struct Node {
    file: MemoryFile,
    file_size: u64,
    shape: Shape,
    roster: Mapping,
    /// The counts of this process's holds, which are those of the first rank that it registered.
    holds: OnceLock<Mapping>,
    /// Which entries are of threads of this process. They cannot die on their own, and the kernel does not
    /// tell a process of its own record locks.
    is_here: Box<[AtomicBool]>,
    /// See [`single_copy`].
    token: Box<u64>,
}

impl AsFd for Node {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Node {
    /// A node with no rank yet.
    pub fn create(job_size: usize) -> Result<Self> {
        let file = MemoryFile::create("unicomm", MemoryFile::largest())
            .map_err(|cause| Error::system("create the job's shared memory", cause))?;
        Self::open(file, job_size)
    }

    /// The node whose descriptor another process has handed over.
    pub fn open(file: MemoryFile, job_size: usize) -> Result<Self> {
        let failed = |cause| Error::system("map the job's shared memory", cause);
        let file_size = file.size().map_err(failed)?;
        let shape @ Shape { entries, .. } = Shape::new(job_size, file_size);
        let len = shape.roster_len();
        if file_size < shape.holds_at(entries) {
            return Err(region::file_size_limit(file_size));
        }
        let roster = file.map(0, len, 1).map_err(|cause| region::cannot_map(len, cause))?;
        Ok(Self {
            file,
            file_size,
            shape,
            roster,
            holds: OnceLock::new(),
            token: Box::new(u64::from_ne_bytes(crate::base::system::random().map_err(failed)?)),
            is_here: (0..entries).map(|_| AtomicBool::new(false)).collect(),
        })
    }

    fn header(&self) -> &Header {
        // SAFETY: the roster begins with a header, which is all atomics and valid as zeros.
        unsafe { self.roster.start().cast().as_ref() }
    }

    pub(crate) fn job_size(&self) -> usize {
        self.shape.job_size
    }

    /// A table in which the GPU back end notes which ranks use each device.
    pub(crate) fn device_users(&self) -> &[AtomicU64] {
        &self.header().device_users
    }

    fn entries(&self) -> &[RankEntry] {
        let first = self.roster.start().as_ptr().wrapping_add(size_of::<Header>());
        // SAFETY: so many entries follow the header; they are all atomics and valid as zeros.
        unsafe { std::slice::from_raw_parts(first.cast(), self.is_here.len()) }
    }

    /// The bytes in a unit of [`ranges`](Self::ranges): a page, unless the file may be larger than 16 TiB.
    fn unit(&self) -> u64 {
        (self.file_size.min(1 << 50) >> 32).next_power_of_two().max(page_size() as u64)
    }

    fn ranges(&self) -> Ranges<'_> {
        let (shape, unit) = (self.shape, self.unit());
        let first = self.roster.start().as_ptr().wrapping_add(shape.slots_at());
        // SAFETY: so many slots follow the entries; they are all atomics and valid as zeros.
        let slots = unsafe { std::slice::from_raw_parts(first.cast(), shape.slots) };
        let start = shape.holds_at(shape.entries).div_ceil(unit);
        let end = (self.file_size / unit).min(u32::MAX.into());
        Ranges { counters: &self.header().ranges, slots, space: start..end }
    }

    fn ranks(&self) -> RankTable<'_> {
        RankTable(&self.header().ranks[..self.is_here.len()])
    }

    fn index_of(&self, rank: usize) -> usize {
        self.ranks().find(rank).expect("only ranks of this node are looked up")
    }

    fn entry(&self, rank: usize) -> &RankEntry {
        &self.entries()[self.index_of(rank)]
    }

    pub(crate) fn status(&self, rank: usize) -> &RankStatus {
        &self.entry(rank).status
    }

    /// Enters this rank in the roster. Peers may rely on that after the next fence.
    ///
    /// The rank holds a record lock on byte `rank` of the file for as long as it lives. The kernel
    /// drops it however the process ends and children do not inherit it, so peers can ask who lives
    /// with no descriptor per peer. Closing any descriptor of the file drops it too, so there is one.
    pub fn register(&self, rank: usize, settings: &Settings) -> Result<()> {
        let taken =
            || Error::startup(format!("rank {rank} was claimed twice; check how the job is launched"));
        let index = self.ranks().insert(rank).ok_or_else(too_many_ranks)?;
        if self.is_here[index].swap(true, Relaxed) {
            return Err(taken());
        }
        self.record_lock(libc::F_SETLK, rank).map_err(|cause| match cause.raw_os_error() {
            Some(libc::EAGAIN | libc::EACCES) => taken(),
            _ => Error::system("lock this rank's entry in shared memory", cause),
        })?;
        if self.holds.get().is_none() {
            let _ = self.holds.set(self.map_holds(index)?);
        }
        let entry = self.entry(rank);
        entry.token.publish(&self.token);
        self.set_domain(rank, Domain::own());
        for (word, allowed) in entry.cores.iter().zip(machine::allowed_cores()) {
            word.store(allowed, Relaxed);
        }
        // Pairs with the acquire in `ring_size_of`.
        entry.ring_size.store(ring_size(settings) as u64, Release);
        Ok(())
    }

    /// The ring size that `rank` registered with, or `None` if it is not on this node.
    fn ring_size_of(&self, rank: usize) -> Option<usize> {
        Some(self.entries()[self.ranks().find(rank)?].ring_size.load(Acquire) as usize)
            .filter(|&size| size != 0)
    }

    /// The ranks on this node, in ascending order.
    pub fn ranks_here(&self) -> impl Iterator<Item = usize> {
        let mut ranks =
            Vec::from_iter(self.ranks().ranks().filter(|&rank| self.ring_size_of(rank).is_some()));
        ranks.sort_unstable();
        ranks.into_iter()
    }

    /// Every rank of the node reads the same roster, so all come to the same result.
    pub fn check_entries(&self) -> Result<()> {
        let entries =
            Vec::from_iter(self.ranks_here().filter_map(|rank| Some((rank, self.ring_size_of(rank)?))));
        if entries.len() > MOST_RANKS {
            return Err(too_many_ranks());
        }
        let Some([(rank, own), (peer, theirs)]) = entries.array_windows().find(|[a, b]| a.1 != b.1) else {
            return Ok(());
        };
        let found = format!("rank {rank} has {own} bytes and rank {peer} has {theirs}");
        Err(Error::setting("UNICOMM_RING_SIZE", found + "; give all ranks the same value"))
    }

    pub(crate) fn set_domain(&self, rank: usize, domain: Domain) {
        self.entry(rank).domain.store(domain.pack(), Relaxed);
    }

    pub(crate) fn domain_of(&self, rank: usize) -> Domain {
        Domain::unpack(self.entry(rank).domain.load(Relaxed))
    }

    /// How many ranks may be running on cores that share `rank`'s last-level cache.
    pub(crate) fn cache_sharers(&self, rank: usize) -> usize {
        let own = self.domain_of(rank).cache;
        let alike = self.ranks_here().filter(|&other| self.domain_of(other).cache == own).count();
        alike.min(machine::cores_per_cache())
    }

    /// How many ranks there are, and how many cores they may run on.
    fn ranks_and_cores(&self) -> (usize, usize) {
        let entries = Vec::from_iter(self.ranks_here().map(|rank| self.entry(rank)));
        let in_any_mask =
            |word: usize| entries.iter().fold(0, |all, entry| all | entry.cores[word].load(Relaxed));
        (entries.len(), (0..machine::CORE_WORDS).map(|word| in_any_mask(word).count_ones() as usize).sum())
    }

    /// Whether the ranks outnumber the cores that they may run on.
    pub(crate) fn is_crowded(&self) -> bool {
        let (ranks, cores) = self.ranks_and_cores();
        ranks > cores
    }

    /// Whether they could keep more cores busy than this process's control group pays for.
    pub(crate) fn is_throttled(&self) -> bool {
        let (ranks, cores) = self.ranks_and_cores();
        !cfg!(loom) && machine::core_quota().is_some_and(|quota| quota < ranks.min(cores) as f64)
    }

    fn record_lock(&self, command: libc::c_int, rank: usize) -> std::io::Result<libc::flock> {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let mut lock = libc::flock { l_type, l_whence, l_start: rank as _, l_len: 1, l_pid: 0 };
        // SAFETY: both lock commands take a pointer to a `flock`, and the descriptor is open.
        match unsafe { libc::fcntl(self.file.as_fd().as_raw_fd(), command, &raw mut lock) } {
            0 => Ok(lock),
            _ => Err(std::io::Error::last_os_error()),
        }
    }

    /// The process of another rank, or `None` if it has ended. It is 0 if this process cannot name it.
    pub(crate) fn process_of(&self, rank: usize) -> Option<libc::pid_t> {
        if self.is_here[self.index_of(rank)].load(Relaxed) {
            return Some(std::process::id() as libc::pid_t);
        }
        match self.record_lock(libc::F_GETLK, rank) {
            Ok(lock) if lock.l_type == libc::F_UNLCK as libc::c_short => None,
            Ok(lock) => Some(lock.l_pid.max(0)),
            Err(_) => Some(0),
        }
    }

    /// Announces that `bytes` are about to become resident, until the result is dropped. That holds what the node had
    /// already promised.
    pub(crate) fn promise(&self, bytes: u64) -> impl Deref<Target = u64> {
        // A request that no machine can meet is refused by itself, and must not overflow the sum.
        let (sum, bytes) = (&self.header().promised, if bytes < 1 << 48 { bytes } else { 0 });
        scopeguard::guard(sum.fetch_add(bytes, Relaxed), move |_| _ = sum.fetch_sub(bytes, Relaxed))
    }

    /// The bytes of all regions that are in memory or in swap.
    pub(crate) fn resident(&self) -> u64 {
        self.file.resident().unwrap_or(0)
    }
}
