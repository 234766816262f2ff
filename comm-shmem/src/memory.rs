//! The symmetric heap, and the directory of all symmetric memory.

use std::collections::BTreeMap;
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
}

struct Entry {
    /// The same on all PEs.
    number: u64,
    area: Box<Area>,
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
    pub(crate) fn insert(&mut self, start: *const u8, area: Area, usage: Usage) {
        (self.made, self.heap) = (self.made + 1, self.heap.combine(usage, Add::add));
        self.entries.insert(start.addr(), Entry { number: self.made, area: Box::new(area), usage });
    }

    fn remove(&mut self, start: *const u8) -> Option<Entry> {
        self.entries
            .remove(&start.addr())
            .inspect(|entry| self.heap = self.heap.combine(entry.usage, Sub::sub))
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
    let outcome = thread.library.world.with(|world| {
        if size <= left || limit == usize::MAX {
            Area::new(world, size, align, may_defer, heap.footprint)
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
    let usage = Usage { requested: size, footprint: area.footprint(), resident_at_once };
    thread.library.directory.change(|directory| directory.insert(start, area, usage));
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
    let area = thread.library.directory.change(|directory| directory.remove(start));
    thread.note_removal();
    drop(area);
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
            area.part_of(pe).map_or(ptr::null_mut(), |part| part.as_ptr().wrapping_add(offset))
        }
        None if globals::is_constant(address, 1) => address.cast_mut(),
        None => ptr::null_mut(),
    }
}
