//! The symmetric heap, and the directory of all symmetric memory.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::ptr;

use comm_core::internal::untyped::Area;
use unicomm::{Error, Op};

use crate::failure::Call;
use crate::globals;
use crate::lane::{Lane, Place};
use crate::library::{self, Stage};
use crate::teams::{self, TeamHandle};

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
    /// Each with a number that is the same on all PEs.
    areas: BTreeMap<usize, (u64, Box<Area>)>,
    made: u64,
}

impl Directory {
    pub(crate) fn insert(&mut self, start: *const u8, area: Area) {
        self.made += 1;
        self.areas.insert(start.addr(), (self.made, Box::new(area)));
    }

    pub(crate) fn find(&self, address: usize) -> Option<Block> {
        let (&start, (_, area)) = self.areas.range(..=address).next_back()?;
        Some(Block { start, len: area.bytes.len(), area: &raw const **area })
            .filter(|block| block.holds(address))
    }
}

/// New memory is zeros. Returns null, on all PEs, if the request cannot be met.
pub(crate) fn allocate(call: Call, size: usize, align: usize) -> *mut u8 {
    let (lane, _call) = (Lane::get(call), call.enter());
    if size == 0 || !align.is_power_of_two() {
        return ptr::null_mut();
    }
    // The allocation is a meeting, which this makes a barrier.
    lane.quiet(call);
    let area = match lane.library.world.with(|world| Area::new(world, size, align)) {
        Err(error @ Error::OutOfMemory { .. }) => {
            crate::environment::debug(call, &error);
            return ptr::null_mut();
        }
        outcome => call.check(outcome),
    };
    let start = area.bytes.as_mut_ptr();
    lane.library.directory.change(|directory| directory.insert(start, area));
    start
}

/// The length of the allocation that starts at `start`.
fn allocated(call: Call, lane: &Lane, start: *mut u8) -> usize {
    // The program sees its global variables elsewhere than the area has them.
    let place = lane.find(start, 1).filter(|place| place.area.bytes.as_mut_ptr() == start);
    place.map(|place| place.area.bytes.len()).unwrap_or_else(|| {
        call.fail(format_args!("{start:p} did not come from shmem_malloc, or has been freed already"))
    })
}

pub(crate) fn free(call: Call, start: *mut u8) {
    // Destructors of static objects may run after the library has ended, which has freed everything.
    if start.is_null() || !matches!(library::stage(), Stage::Unborn | Stage::Running) {
        return;
    }
    let (lane, _call) = (Lane::get(call), call.enter());
    allocated(call, lane, start);
    // A barrier, in which the PEs compare their blocks.
    lane.quiet(call);
    let number = lane.library.directory.read(|directory| directory.areas[&start.addr()].0);
    let mut extremes = [number, !number];
    call.check(lane.library.world.with(|world| world.all_reduce(&mut extremes, Op::Max)));
    if extremes != [number, !number] {
        call.fail(format_args!("the PEs name different blocks; this one names {start:p}"));
    }
    let area = lane.library.directory.change(|directory| directory.areas.remove(&start.addr()));
    lane.note_removal();
    drop(area);
}

pub(crate) fn reallocate(call: Call, old: *mut u8, size: usize) -> *mut u8 {
    if old.is_null() {
        return allocate(call, size, 1);
    }
    let kept = allocated(call, Lane::get(call), old).min(size);
    let new = allocate(call, size, 1);
    if !new.is_null() {
        // SAFETY: both have that many bytes. Puts to the old block have landed, and none to the new can
        // start before the barrier below.
        unsafe { ptr::copy_nonoverlapping(old, new, kept) };
    }
    if !new.is_null() || size == 0 {
        free(call, old);
    }
    new
}

pub(crate) fn is_accessible(call: Call, address: *const u8, pe: c_int) -> c_int {
    let lane = Lane::get(call);
    let is_symmetric = lane.find(address, 1).is_some() || globals::is_constant(address, 1);
    (is_symmetric && (pe as usize) < lane.library.world.members.len()).into()
}

pub(crate) fn pointer(call: Call, team: TeamHandle, address: *const u8, pe: c_int) -> *mut u8 {
    let lane = Lane::get(call);
    let in_world = teams::with(call, team, |troop| troop.members.get(pe as usize).copied());
    let Some(pe) = in_world.flatten() else { return ptr::null_mut() };
    match lane.find(address, 1) {
        Some(_) if pe == lane.library.pe => address.cast_mut(),
        Some(Place { area, offset }) => {
            area.part_of(pe).map_or(ptr::null_mut(), |part| part.as_ptr().wrapping_add(offset))
        }
        None if globals::is_constant(address, 1) => address.cast_mut(),
        None => ptr::null_mut(),
    }
}
