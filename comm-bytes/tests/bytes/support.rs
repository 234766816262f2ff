//! Sample data, and what the kernel and the allocator saw a thread do.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs::{self, File};
use std::io::Read;

use comm_bytes::Error;
use tempfile::NamedTempFile;

/// Bytes that do not repeat at any power of two, so that a wrong offset shows.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    let mut data = (0..251).collect::<Vec<u8>>().repeat(len.div_ceil(251));
    data.truncate(len);
    data
}

pub(crate) fn file_of(contents: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, contents).unwrap();
    file
}

#[track_caller]
pub(crate) fn assert_names(error: &Error, parts: &[&str]) {
    let message = error.to_string();
    for part in parts {
        assert!(message.contains(part), "{part:?} is missing from: {message}");
    }
}

/// Runs `body`, and counts the bytes that this thread read from files meanwhile.
pub(crate) fn bytes_read<R>(body: impl FnOnce() -> R) -> (R, usize) {
    // The count so far, and what asking for it adds.
    let sample = || {
        let mut text = String::new();
        let mut file = File::open("/proc/thread-self/io").expect("the kernel accounts for I/O by thread");
        let len = file.read_to_string(&mut text).unwrap();
        (text.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap(), len)
    };
    let (before, asking) = sample();
    let result = body();
    (result, sample().0 - before - asking)
}

/// Runs `body`, and gives the most heap memory that this thread held beyond what it had before.
pub(crate) fn peak_heap(body: impl FnOnce()) -> usize {
    HEAP.set((0, 0));
    body();
    HEAP.get().1 as usize
}

thread_local! {
    /// Bytes held now, and at most.
    static HEAP: Cell<(isize, isize)> = const { Cell::new((0, 0)) };
}

/// Counts memory, and ends the process if a block is freed with another layout than it was made with.
struct Checking;

#[global_allocator]
static ALLOCATOR: Checking = Checking;

fn with_header(layout: Layout) -> Option<(Layout, usize)> {
    Layout::new::<Layout>().extend(layout).ok()
}

fn count(change: isize) {
    let (held, peak) = HEAP.get();
    HEAP.set((held + change, peak.max(held + change)));
}

// SAFETY: each block is a block of the system allocator, less a header that keeps its alignment.
unsafe impl GlobalAlloc for Checking {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let Some((whole, header)) = with_header(layout) else { return std::ptr::null_mut() };
        // SAFETY: `whole` is not empty, and begins with room for a `Layout`.
        unsafe {
            let block = System.alloc(whole);
            if block.is_null() {
                return block;
            }
            count(layout.size() as isize);
            block.add(header).cast::<Layout>().sub(1).write_unaligned(layout);
            block.add(header)
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: `alloc` made this block, and wrote its layout just before it.
        unsafe {
            let made_with = block.cast::<Layout>().sub(1).read_unaligned();
            let Some((whole, header)) = with_header(layout).filter(|_| made_with == layout) else {
                eprintln!("a block of {made_with:?} was freed as {layout:?}");
                std::process::abort();
            };
            count(-(layout.size() as isize));
            System.dealloc(block.sub(header), whole);
        }
    }
}
