//! Where the executable's variables and constants are, from its program headers.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::OnceLock;
use std::{ptr, slice};

use rustix::param::page_size;

#[derive(Default)]
pub(crate) struct Executable {
    /// Whole pages.
    variables: Vec<Range<usize>>,
    pub(crate) constants: Vec<Range<usize>>,
    /// A hash of the segments' lengths and of the notes, which hold the linker's build id.
    pub(crate) identity: u64,
    /// Whether the C library, with its own variables, is a part of it.
    pub(crate) is_static: bool,
}

/// Consecutive pages of variables, and where they lie in a file that holds all of them.
#[derive(Clone, Copy)]
pub(crate) struct Pages {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) offset: u64,
}

impl Executable {
    pub(crate) fn get() -> &'static Self {
        static EXECUTABLE: OnceLock<&Executable> = OnceLock::new();
        // On the heap, since the child of a fork reads it before it has any variables.
        EXECUTABLE.get_or_init(|| {
            let executable = Box::leak(Box::<Self>::default());
            // SAFETY: the callback takes an `Executable`.
            unsafe { libc::dl_iterate_phdr(Some(read_first), ptr::from_mut(executable).cast()) };
            executable
        })
    }

    /// Whether the calls that a forked child makes before it has variables lead through the executable's code,
    /// which needs them. They do if a sanitizer's run-time library is linked in.
    pub(crate) fn interposes_libc(&self) -> bool {
        let calls = [libc::memcpy as *const (), libc::syscall as *const ()];
        !self.is_static && calls.iter().any(|call| self.constants.iter().any(|it| it.contains(&call.addr())))
    }

    pub(crate) fn variables(&self) -> impl Iterator<Item = Pages> {
        self.variables.iter().scan(0, |end, range| {
            let offset = std::mem::replace(end, *end + range.len() as u64);
            Some(Pages { start: ptr::with_exposed_provenance_mut(range.start), len: range.len(), offset })
        })
    }
}

unsafe extern "C" fn read_first(info: *mut libc::dl_phdr_info, _: usize, executable: *mut c_void) -> c_int {
    // SAFETY: the loader describes an object, and passes on the pointer that it was given.
    let (info, executable) = unsafe { (&*info, &mut *executable.cast::<Executable>()) };
    // SAFETY: it has that many headers.
    let headers = unsafe { slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
    let of_type = |kind| headers.iter().filter(move |header| header.p_type == kind);
    let range = |header: &libc::Elf64_Phdr| {
        let start = (info.dlpi_addr + header.p_vaddr) as usize;
        start..start + header.p_memsz as usize
    };
    let (page, mut identity) = (page_size(), DefaultHasher::new());
    // The loader makes the start of a writable segment read-only once it has relocated it.
    let protected = of_type(libc::PT_GNU_RELRO).next().map_or(0..0, range);
    for header in of_type(libc::PT_LOAD) {
        let Range { start, end } = range(header);
        let start = if protected.contains(&start) { protected.end } else { start };
        header.p_memsz.hash(&mut identity);
        if header.p_flags & libc::PF_W == 0 {
            executable.constants.push(start..end);
        } else if start < end {
            executable.variables.push(start / page * page..end.next_multiple_of(page));
        }
    }
    for note in of_type(libc::PT_NOTE).map(range) {
        if executable.constants.iter().any(|range| range.start <= note.start && note.end <= range.end) {
            // SAFETY: the note lies in a segment that is mapped and never written.
            unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<u8>(note.start), note.len()) }
                .hash(&mut identity);
        }
    }
    (executable.identity, executable.is_static) =
        (identity.finish(), of_type(libc::PT_INTERP).next().is_none());
    // The first object is the executable.
    1
}
