//! Shared memory is lent only once nobody can change it.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::process::Command;

use comm_bytes::{Bytes, Error, SharedMemory};
use rustix::fs::{FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;

use crate::support::{file_of, pattern, peak_heap};

#[test]
fn another_process_reads_it_and_nobody_writes_it() {
    let contents = pattern((2 << 20) + 5);
    let window = Bytes::open(file_of(&contents)).unwrap();
    let mut memory = None;
    assert!(peak_heap(|| memory = Some(SharedMemory::copy_of(&window).unwrap())) < 1 << 20);
    let memory = memory.unwrap();
    let mapped = memory.map().unwrap();

    let descriptor = || memory.as_fd().try_clone_to_owned().unwrap();
    assert!(Command::new("cat").stdin(descriptor()).output().unwrap().stdout == contents);
    assert!(File::from(descriptor()).write_at(b"x", 0).is_err());
    assert_eq!(rustix::fs::ftruncate(&memory, 0), Err(Errno::PERM));
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert_eq!(rustix::fs::fallocate(&memory, punch, 0, 4096), Err(Errno::PERM));

    SharedMemory::try_from(descriptor()).unwrap().map().unwrap().modify().unwrap().fill(0);
    drop(memory);
    assert!(mapped == contents && !window.is_loaded());
}

#[test]
fn memory_that_could_still_change_is_refused() {
    let sealed_with = |seals| {
        let memory =
            rustix::fs::memfd_create("test", MemfdFlags::ALLOW_SEALING | MemfdFlags::CLOEXEC).unwrap();
        rustix::io::write(&memory, b"data").unwrap();
        rustix::fs::fcntl_add_seals(&memory, seals).unwrap();
        SharedMemory::try_from(memory)
    };
    let (write, shrink) = (SealFlags::WRITE, SealFlags::SHRINK);
    for seals in [SealFlags::empty(), write, shrink, SealFlags::FUTURE_WRITE | shrink] {
        assert!(matches!(sealed_with(seals), Err(Error::NotSealed { .. })), "{seals:?}");
    }
    assert_eq!(sealed_with(write | shrink).unwrap().map().unwrap(), b"data");

    let ordinary = OwnedFd::from(file_of(b"data").into_file());
    assert!(matches!(SharedMemory::try_from(ordinary), Err(Error::NotSealed { .. })));
}
