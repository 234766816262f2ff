//! What windows of files read, when, and what they hold.

use std::fs;
use std::os::unix::fs::FileExt;
use std::process::Command;
use std::sync::Barrier;
use std::thread;

use comm_bytes::{Backing, Bytes};

use crate::support::{bytes_read, file_of, pattern, peak_heap};

#[test]
fn nothing_is_read_until_it_is_used_and_then_only_that_part() {
    let contents = pattern(100_000);
    let file = file_of(&contents);
    let ((whole, left, right), read) = bytes_read(|| {
        let whole = Bytes::from_file(&file, 1000, 90_000).unwrap();
        let (left, right) = whole.clone().split_at(30_000).unwrap();
        assert!(format!("{right:?}").contains("offset: 31000, loaded: false"));
        assert_eq!((whole.alignment(), whole.chunks(7).unwrap().count()), (64, 12_858));
        (whole, left, right.slice(5..105).unwrap())
    });
    assert_eq!(read, 0);

    assert_eq!(bytes_read(|| right.read().unwrap()), (&contents[31_005..31_105], 100));
    assert_eq!(bytes_read(|| right.clone().read().unwrap().len()), (100, 0));
    assert!(right.alignment() >= 64);
    assert!(right.is_loaded() && !left.is_loaded() && !whole.is_loaded());
}

#[test]
fn parts_of_a_loaded_window_share_its_memory() {
    let file = file_of(&pattern(1000));
    let whole = Bytes::open(&file).unwrap();
    let early_clone = whole.clone();
    let address = whole.read().unwrap().as_ptr().addr();
    let (addresses, read) = bytes_read(|| {
        let (left, right) = whole.clone().split_at(300).unwrap();
        [early_clone, left, right, whole.slice(999..).unwrap()]
            .map(|part| part.read().unwrap().as_ptr().addr())
    });
    assert_eq!((addresses, read), ([address, address, address + 300, address + 999], 0));
}

#[test]
fn many_threads_cause_one_load() {
    const LEN: usize = 8 << 20;
    let contents = pattern(LEN);
    let file = file_of(&contents);
    for _ in 0..5 {
        let (window, start) = (Bytes::open(&file).unwrap(), Barrier::new(8));
        let race = || {
            let mine = window.clone();
            start.wait();
            bytes_read(|| assert!(mine.read().unwrap() == contents)).1
        };
        let read: usize = thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(race)).into_iter().map(|racer| racer.join().unwrap()).sum()
        });
        // The C library reads a few bytes of settings when a thread first needs an arena.
        assert!((LEN..LEN + 4096).contains(&read), "read {read} bytes");
    }
}

#[test]
fn copy_into_and_chunks_and_equality_leave_a_window_unloaded_in_bounded_memory() {
    let contents = pattern(8 << 20);
    let (file, twin) = (file_of(&contents), file_of(&contents));
    let window = Bytes::open(&file).unwrap();
    let mut copy = vec![0u64; 1 << 20];

    assert_eq!(peak_heap(|| window.copy_into(&mut copy).unwrap()), 0);
    assert!(bytemuck::cast_slice::<u64, u8>(&copy) == contents);
    let peak = peak_heap(|| {
        for (chunk, expected) in window.chunks(100_000).unwrap().zip(contents.chunks(100_000)) {
            assert!(chunk.read().unwrap() == expected);
        }
    });
    assert!((100_000..101_000).contains(&peak), "held {peak} bytes");
    assert!(peak_heap(|| assert!(window == contents && window == Bytes::open(&twin).unwrap())) < 1 << 20);
    twin.as_file().write_all_at(&[255], (8 << 20) - 1).unwrap();
    assert!(window != Bytes::open(&twin).unwrap() && Bytes::open(&twin).unwrap() != contents);
    assert!(!window.is_loaded());
}

#[test]
fn into_vec_and_modify_read_a_window_once_into_its_final_place() {
    let file = file_of(&pattern(1 << 20));
    let window = Bytes::open(&file).unwrap();
    assert_eq!(peak_heap(|| drop(window.clone().into_vec::<f64>().unwrap())), 1 << 20);
    assert!(peak_heap(|| window.clone().modify().unwrap().fill(0)) < (1 << 20) + 1000);
    assert!(!window.is_loaded());

    let mut only = window;
    let address = only.read().unwrap().as_ptr();
    assert_eq!(only.modify().unwrap().as_ptr(), address);
    assert_eq!(only.backing(), Backing::Heap);
}

#[test]
fn a_window_beyond_4_gib_reads_correctly() {
    const OFFSET: u64 = (5 << 30) + 3;
    let file = file_of(b"");
    file.as_file().write_all_at(b"far away", OFFSET).unwrap();
    file.as_file().write_all_at(b"wrapped!", OFFSET % (1 << 32)).unwrap();

    assert_eq!(Bytes::from_file(&file, OFFSET - 2, 10).unwrap().read().unwrap(), b"\0\0far away");
    let (near, far) = Bytes::open(&file).unwrap().split_at(OFFSET as usize).unwrap();
    assert_eq!((near.len() as u64, far.read().unwrap()), (OFFSET, &b"far away"[..]));
    // SAFETY: nothing writes the file any more.
    assert_eq!(unsafe { Bytes::map_file(&file, OFFSET, 8) }.unwrap(), b"far away");
}

#[test]
fn a_hundred_thousand_windows_hold_one_descriptor() {
    let contents = pattern(100_000);
    let path = file_of(&contents).into_temp_path();
    let real_path = path.canonicalize().unwrap();
    let descriptors = || {
        let targets =
            fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|at| fs::read_link(at.path()));
        targets.filter(|target| *target == real_path).count()
    };
    let (mut rest, mut windows) = (Bytes::open(&path).unwrap(), Vec::new());
    while !rest.is_empty() {
        let (first, others) = rest.split_at(1).unwrap();
        windows.push(first);
        rest = others;
    }
    assert_eq!((windows.len(), descriptors()), (100_000, 1));
    assert!(windows.iter().zip(&contents).all(|(window, &byte)| window.read().unwrap() == [byte]));

    let child = Command::new("ls").args(["-l", "/proc/self/fd/"]).output().unwrap();
    let inherited = String::from_utf8_lossy(&child.stdout);
    assert!(child.status.success() && !inherited.contains(real_path.to_str().unwrap()), "{inherited}");
    drop((windows, rest));
    assert_eq!(descriptors(), 0);
}

#[test]
fn a_renamed_replaced_or_deleted_file_still_reads() {
    let folder = tempfile::tempdir().unwrap();
    let (path, moved) = (folder.path().join("data"), folder.path().join("moved"));
    fs::write(&path, b"original").unwrap();
    let (left, right) = Bytes::open(&path).unwrap().split_at(4).unwrap();

    fs::rename(&path, &moved).unwrap();
    fs::write(&path, b"impostor").unwrap();
    assert_eq!(left.read().unwrap(), b"orig");
    fs::remove_file(&moved).unwrap();
    assert_eq!(right.read().unwrap(), b"inal");
}

#[test]
fn empty_windows_are_valid_everywhere() {
    let (empty, file) = (file_of(b""), file_of(b"abc"));
    assert_eq!(Bytes::open(&empty).unwrap().read().unwrap(), b"");
    assert_eq!(Bytes::from_file(&file, 3, 0).unwrap().modify().unwrap(), b"");
    // SAFETY: nothing writes the file any more.
    assert_eq!(unsafe { Bytes::map_file(&empty, 0, 0) }.unwrap().read().unwrap(), b"");
    for at in [0, 3] {
        let (left, right) = Bytes::open(&file).unwrap().split_at(at).unwrap();
        assert_eq!((left.read().unwrap(), right.read().unwrap()), b"abc".split_at(at));
    }
}
