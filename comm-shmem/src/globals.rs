//! Making the executable's global and static variables symmetric.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::sync::OnceLock;

use comm_core::internal::untyped::Area;
use unicomm::{Op, Result, Team};

use crate::fork;
use crate::memory::Directory;
use crate::writers::Writers;

/// The executable's segments.
#[derive(Default)]
struct Image {
    /// Whole pages.
    variables: Vec<Range<usize>>,
    constants: Vec<Range<usize>>,
}

static CONSTANTS: OnceLock<Vec<Range<usize>>> = OnceLock::new();

/// Whether the range is read-only data, which is the same on every PE and so can be read here.
pub(crate) fn is_constant(start: *const u8, len: usize) -> bool {
    let holds = |range: &Range<usize>| range.contains(&start.addr()) && len <= range.end - start.addr();
    CONSTANTS.get().is_some_and(|ranges| ranges.iter().any(holds))
}

fn image() -> Image {
    unsafe extern "C" fn read_first(info: *mut libc::dl_phdr_info, _: usize, image: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and passes on the pointer given below.
        let (info, image) = unsafe { (&*info, &mut *image.cast::<Image>()) };
        // SAFETY: it has that many headers.
        let headers = unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
        // SAFETY: this has no requirements.
        let page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let range = |header: &libc::Elf64_Phdr| {
            let start = (info.dlpi_addr + header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        };
        // The loader makes the start of a writable segment read-only once it has relocated it.
        let protected = headers.iter().find(|header| header.p_type == libc::PT_GNU_RELRO).map_or(0..0, range);
        for header in headers.iter().filter(|header| header.p_type == libc::PT_LOAD) {
            let Range { start, end } = range(header);
            let start = if protected.contains(&start) { protected.end } else { start };
            if header.p_flags & libc::PF_W == 0 {
                image.constants.push(start..end);
            } else if start < end {
                image.variables.push(start / page * page..end.next_multiple_of(page));
            }
        }
        // The first object is the executable.
        1
    }
    let mut image = Image::default();
    // SAFETY: the callback takes an `Image`.
    unsafe { libc::dl_iterate_phdr(Some(read_first), (&raw mut image).cast()) };
    image
}

/// Moves the variables into symmetric memory, where they keep their addresses and values. Collective.
pub(crate) fn adopt(world: &Team, writers: &Writers) -> Result<Directory> {
    let (Image { variables, constants }, mut directory) = (image(), Directory::default());
    // PEs that run different executables share only the heap.
    let shape = (variables.iter().chain(&constants)).fold(0u64, |shape, range| {
        shape.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(range.len() as u64)
    });
    let mut extremes = [shape, !shape];
    world.all_reduce(&mut extremes, Op::Max)?;
    if extremes != [shape, !shape] {
        return Ok(directory);
    }
    let mut adopted = Vec::new();
    for range in variables {
        let start =
            NonNull::new(ptr::with_exposed_provenance_mut(range.start)).expect("nothing is mapped at 0");
        let pages = NonNull::slice_from_raw_parts(start, range.len());
        // SAFETY: the executable's writable pages are private, and stay mapped.
        let (area, moved) = unsafe { Area::adopt(world, pages, |work| writers.hold(pages, work)) }?;
        directory.insert(start.as_ptr(), area);
        adopted.push(moved);
    }
    fork::keep_apart(adopted);
    CONSTANTS.get_or_init(|| constants);
    Ok(directory)
}
