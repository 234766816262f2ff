//! The symmetric heap, and the directory of all symmetric memory.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::ops::{Add, Sub};
use std::ptr;

use comm_core::internal::untyped::Area;
use unicomm::Error;

use crate::collectives::all_have;
use crate::failure::Call;
use crate::globals;
use crate::library::{self, Stage};
use crate::teams::{self, TeamHandle};
use crate::thread_state::{Place, ThreadState};

/// A PE's blocks are resident at once up to this many bytes together. That gives the buffers of most programs
/// huge pages in the nearest memory, which pages that come one by one at their first touch do not get.
const RESIDENT_AT_ONCE: usize = 32 << 20;

/// So many freed blocks, of so many bytes together, are kept for later requests. New memory takes system calls and
/// several rounds among the PEs, where a spare block takes one round.
const MOST_SPARES: usize = 16;
const MOST_SPARE_BYTES: usize = 4 << 20;

/// A range of this PE's addresses that is its part of an area.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) start: usize,
    pub(crate) len: usize,
    pub(crate) area: *const Area,
}

impl Block {
    pub(crate) const NONE: Self = Self { start: 0, len: 0, area: ptr::null() };

    #[inline(always)]
    pub(crate) fn holds(self, address: usize) -> bool {
        address.wrapping_sub(self.start) < self.len
    }
}

/// The areas, by the address at which the program sees them.
#[derive(Default)]
pub(crate) struct Directory {
    entries: BTreeMap<usize, Entry>,
    made: u64,
    heap: Usage,
    /// The oldest first. All PEs allocate and free in the same order, so all have the same.
    spares: VecDeque<Box<Area>>,
}

struct Entry {
    /// The same on all PEs.
    number: u64,
    area: Box<Area>,
    /// The spare block that it is the beginning of.
    whole: Option<Box<Area>>,
    usage: Usage,
}

/// What a block of the heap counts as, or all of them together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    requested: usize,
    footprint: usize,
    resident_at_once: usize,
}

impl Usage {
    fn combine(self, other: Self, by: fn(usize, usize) -> usize) -> Self {
        Self {
            requested: by(self.requested, other.requested),
            footprint: by(self.footprint, other.footprint),
            resident_at_once: by(self.resident_at_once, other.resident_at_once),
        }
    }
}

impl Directory {
    pub(crate) fn insert(&mut self, start: *const u8, area: Area, whole: Option<Box<Area>>, usage: Usage) {
        (self.made, self.heap) = (self.made + 1, self.heap.combine(usage, Add::add));
        self.entries.insert(start.addr(), Entry { number: self.made, area: Box::new(area), whole, usage });
    }

    fn remove(&mut self, start: *const u8) {
        let Some(Entry { area, whole, usage, .. }) = self.entries.remove(&start.addr()) else { return };
        self.heap = self.heap.combine(usage, Sub::sub);
        // Clearing a block that gets its pages on first touch would make it resident.
        if usage.resident_at_once > 0 && usage.footprint <= MOST_SPARE_BYTES {
            self.spares.push_back(whole.unwrap_or(area));
        }
        while self.spares.len() > MOST_SPARES || self.spare_bytes() > MOST_SPARE_BYTES {
            self.spares.pop_front();
        }
    }

    fn spare_bytes(&self) -> usize {
        self.spares.iter().map(|spare| spare.footprint()).sum()
    }

    /// The shortest spare block that has `size` bytes, unless more than half of it would be wasted.
    fn take_spare(&mut self, size: usize) -> Option<Box<Area>> {
        let lens = self.spares.iter().map(|spare| spare.bytes.len()).zip(0..);
        let (_, index) = lens.filter(|&(len, _)| len >= size && len / 2 <= size).min()?;
        self.spares.remove(index)
    }

    pub(crate) fn find(&self, address: usize) -> Option<Block> {
        let (&start, Entry { area, .. }) = self.entries.range(..=address).next_back()?;
        Some(Block { start, len: area.bytes.len(), area: &raw const **area })
            .filter(|block| block.holds(address))
    }

    /// A name for a symmetric address that is the same on all PEs. Other addresses have zeros.
    pub(crate) fn name_of(&self, address: usize) -> [u64; 2] {
        let name = |block: Block| [self.entries[&block.start].number, (address - block.start) as u64];
        self.find(address).map_or([0; 2], name)
    }
}

/// New memory is zeros. Returns null, on all PEs, if the request cannot be met.
pub(crate) fn allocate(call: Call, size: usize, align: usize) -> *mut u8 {
    allocate_replacing(call, size, align, 0)
}

/// The limit on the heap does not count the `replaced` bytes, which are about to be freed.
fn allocate_replacing(call: Call, size: usize, align: usize, replaced: usize) -> *mut u8 {
    let (thread, _call) = (ThreadState::get(call), call.enter());
    if size == 0 || !align.is_power_of_two() {
        return ptr::null_mut();
    }
    // The PEs meet below, which this makes a barrier.
    thread.quiet(call);
    let (heap, limit) =
        (thread.library.directory.read(|directory| directory.heap), thread.library.heap_limit);
    let (left, may_defer) =
        (limit - (heap.requested - replaced), size > RESIDENT_AT_ONCE - heap.resident_at_once);
    let (fits, directory) = (size <= left || limit == usize::MAX, &thread.library.directory);
    let (whole, spare_bytes) = directory.change(|directory| {
        // Spare blocks must not be the reason why a large request fails.
        if size > MOST_SPARE_BYTES {
            directory.spares.clear();
        }
        let is_plain = fits && align == 1 && !may_defer;
        (is_plain.then(|| directory.take_spare(size)).flatten(), directory.spare_bytes())
    });
    let outcome = thread.library.world.with(|world| {
        if let Some(whole) = &whole {
            // SAFETY: it is long enough, and all PEs have completed their calls and met to free it. If one has taken
            // another block, it asks for another size, which fails the call.
            unsafe { whole.reuse(world, size) }
        } else if fits {
            Area::new(world, size, align, may_defer, heap.footprint + spare_bytes)
        } else if all_have(world, [size as u64])? {
            Err(Error::out_of_memory(format!(
                "{size} bytes cannot be met: SHMEM_SYMMETRIC_SIZE leaves {left} of {limit}"
            )))
        } else {
            Err(Error::mismatch(format!("the PEs ask for different sizes; this one asks for {size} bytes")))
        }
    });
    let area = match outcome {
        Err(error @ Error::OutOfMemory { .. }) => {
            crate::environment::debug(call, &error);
            return ptr::null_mut();
        }
        outcome => call.check(outcome),
    };
    let (start, resident_at_once) = (area.bytes.as_mut_ptr(), if may_defer { 0 } else { size });
    let footprint = whole.as_deref().unwrap_or(&area).footprint();
    let usage = Usage { requested: size, footprint, resident_at_once };
    directory.change(|directory| directory.insert(start, area, whole, usage));
    start
}

/// The allocation that starts at `start`.
fn allocated(call: Call, thread: &ThreadState, start: *mut u8) -> &Area {
    // The program sees its global variables elsewhere than the area has them.
    let place = thread.find(start, 1).filter(|place| place.area.bytes.as_mut_ptr() == start);
    place.map(|place| place.area).unwrap_or_else(|| {
        call.fail(format_args!("{start:p} did not come from shmem_malloc, or has been freed already"))
    })
}

pub(crate) fn free(call: Call, start: *mut u8) {
    // Destructors of static objects may run after the library has ended, which has freed everything.
    if start.is_null() || !matches!(library::stage(), Stage::Uninitialized | Stage::Running) {
        return;
    }
    let (thread, _call) = (ThreadState::get(call), call.enter());
    allocated(call, thread, start);
    // A barrier, in which the PEs compare their blocks.
    thread.quiet(call);
    let name = thread.library.directory.read(|directory| directory.name_of(start.addr()));
    if !call.check(thread.library.world.with(|world| all_have(world, name))) {
        call.fail(format_args!("the PEs name different blocks; this one names {start:p}"));
    }
    thread.library.directory.change(|directory| directory.remove(start));
    thread.note_removal();
}

pub(crate) fn reallocate(call: Call, old: *mut u8, size: usize) -> *mut u8 {
    if old.is_null() {
        return allocate(call, size, 1);
    }
    let area = allocated(call, ThreadState::get(call), old);
    let new = allocate_replacing(call, size, 1, area.bytes.len());
    if !new.is_null() {
        // SAFETY: puts to the old block have landed, and none to the new can start before the barrier below.
        unsafe { area.copy_to(allocated(call, ThreadState::get(call), new)) };
    }
    if !new.is_null() || size == 0 {
        free(call, old);
    }
    new
}

pub(crate) fn is_accessible(call: Call, address: *const u8, pe: c_int) -> c_int {
    let thread = ThreadState::get(call);
    let is_symmetric = thread.find(address, 1).is_some() || globals::is_constant(address, 1);
    (is_symmetric && (pe as usize) < thread.library.world.members.len()).into()
}

pub(crate) fn pointer(call: Call, team: TeamHandle, address: *const u8, pe: c_int) -> *mut u8 {
    let thread = ThreadState::get(call);
    let in_world = teams::with(call, team, |state| state.members.get(pe as usize).copied());
    let Some(pe) = in_world.flatten() else { return ptr::null_mut() };
    match thread.find(address, 1) {
        Some(_) if pe == thread.library.pe => address.cast_mut(),
        Some(Place { area, offset }) => {
            area.bytes.as_mut_ptr_on(pe).map_or(ptr::null_mut(), |part| part.wrapping_add(offset))
        }
        None if globals::is_constant(address, 1) => address.cast_mut(),
        None => ptr::null_mut(),
    }
}
