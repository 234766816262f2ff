//! Reads what this process holds.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use crate::event::Sample;

/// In the order of [`GAUGES`](crate::event::GAUGES).
pub(super) fn read() -> Sample {
    let heap = heap_in_use();
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let field = |name: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).expect(name);
        line.trim_end_matches("kB").trim().parse().unwrap()
    };
    let descriptors: Vec<_> =
        fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path()).collect();
    let is_memory_file =
        |path: &&PathBuf| path.read_link().is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:"));
    let blocks = descriptors.iter().filter(is_memory_file).map(|path| path.metadata().unwrap().blocks());
    [
        heap / 1024,
        field("RssAnon:"),
        field("RssShmem:"),
        blocks.sum::<u64>() / 2,
        fs::read_to_string("/proc/self/maps").unwrap().lines().count() as u64,
        descriptors.len() as u64,
        field("Threads:"),
    ]
}

/// The bytes that malloc has handed out, to Rust or to a C library. This shows a leak long before the
/// resident size does, which is read after malloc has given back what it can.
#[cfg(target_env = "gnu")]
fn heap_in_use() -> u64 {
    // SAFETY: neither call has a precondition.
    let heap = unsafe {
        libc::malloc_trim(0);
        libc::mallinfo2()
    };
    (heap.uordblks + heap.hblkhd) as u64
}

/// Other C libraries do not say, which leaves the resident size to judge by.
#[cfg(not(target_env = "gnu"))]
fn heap_in_use() -> u64 {
    0
}
