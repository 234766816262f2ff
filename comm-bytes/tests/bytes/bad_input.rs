//! Bad input is an error that names the path and the numbers.

use std::ffi::OsStr;
use std::io::ErrorKind;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use comm_bytes::{Backing, Bytes, Error, Pool, SharedMemory, Storage};
use rustix::fs::{CWD, Mode};

use crate::support::{assert_names, file_of, pattern};

fn name(path: &impl AsRef<Path>) -> &str {
    path.as_ref().to_str().unwrap()
}

#[test]
fn a_missing_file() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("absent.bin");
    let error = Bytes::from_file(&path, 0, 0).unwrap_err();
    assert!(matches!(&error, Error::File { cause, .. } if cause.kind() == ErrorKind::NotFound));
    assert_names(&error, &[name(&path), "No such file"]);

    for odd in [&b""[..], b"nul\0inside", b"not \xff unicode"] {
        assert!(matches!(Bytes::open(OsStr::from_bytes(odd)), Err(Error::File { .. })));
    }
}

#[test]
fn a_directory_a_pipe_a_socket_and_a_device() {
    let folder = tempfile::tempdir().unwrap();
    let (pipe, socket) = (folder.path().join("one"), folder.path().join("two"));
    rustix::fs::mkfifoat(CWD, &pipe, Mode::RWXU).unwrap();
    let _listener = UnixListener::bind(&socket).unwrap();
    let device = "/dev/null".into();
    let cases = [(folder.path().into(), "directory"), (pipe, "pipe"), (socket, "socket"), (device, "device")];
    for (path, kind) in cases {
        // On a thread, because opening a pipe that nobody writes can wait for ever.
        let (answer, answered) = mpsc::channel();
        let opened = path.clone();
        thread::spawn(move || answer.send(Bytes::from_file(opened, 0, 0)));
        let error = answered.recv_timeout(Duration::from_secs(30)).expect("from_file hangs").unwrap_err();
        assert!(matches!(error, Error::NotAFile { .. }), "{error}");
        assert_names(&error, &[name(&path), kind]);
    }
}

#[test]
fn a_file_that_does_not_know_its_length() {
    assert_names(&Bytes::open("/proc/self/status").unwrap_err(), &["/proc/self/status", "unknown length"]);
}

#[test]
fn a_window_past_the_end_or_one_that_overflows() {
    let file = file_of(&pattern(1234));
    for (offset, len) in [(0, 1235), (1200, 35), (1235, 0), (1 << 63, 1), (u64::MAX, 2), (7, u64::MAX)] {
        // SAFETY: nothing writes the file any more.
        let mapped = unsafe { Bytes::map_file(&file, offset, len) };
        for error in [Bytes::from_file(&file, offset, len).unwrap_err(), mapped.unwrap_err()] {
            assert!(matches!(error, Error::PastEnd { file_len: 1234, .. }), "{error}");
            assert_names(&error, &[name(&file), &format!("{len} bytes at offset {offset}"), "1234 bytes"]);
            assert_eq!(error.to_string().contains("overflows"), offset.checked_add(len).is_none());
        }
    }
}

#[test]
fn a_cut_that_does_not_fit() {
    let file = file_of(&pattern(100));
    let window = Bytes::open(&file).unwrap();
    let error = window.clone().split_at(101).unwrap_err();
    assert!(matches!(error, Error::OutOfRange { len: 100, .. }));
    assert_names(&error, &[name(&file), "split at 101", "100 bytes"]);
    assert_names(&Bytes::new().split_at(usize::MAX).unwrap_err(), &["18446744073709551615", "0 bytes"]);

    assert_names(&window.slice(90..=100).unwrap_err(), &[name(&file), "90..101", "100 bytes"]);
    assert_names(&window.slice(..=usize::MAX).unwrap_err(), &["0..18446744073709551616"]);
    assert_names(&window.slice((Bound::Excluded(9), Bound::Excluded(9))).unwrap_err(), &["10..9"]);
    assert_names(&window.chunks(0).unwrap_err(), &["at least 1"]);
    assert_names(&window.shard(4, 4, 1).unwrap_err(), &["part 4 among 4"]);
    assert_names(&window.shard(0, 0, 1).unwrap_err(), &["part 0 among 0"]);
    assert_names(&window.shard(0, 4, 8).unwrap_err(), &[name(&file), "100 bytes", "8 bytes each"]);
    assert_names(&window.shard(0, 4, 0).unwrap_err(), &["0 bytes each"]);
    assert_names(&window.copy_into(&mut [0u32; 26]).unwrap_err(), &[name(&file), "104 bytes", "100 bytes"]);
}

#[test]
fn a_view_of_the_wrong_size_or_alignment() {
    let window = Bytes::open(file_of(&pattern(10))).unwrap();
    assert_names(&window.view::<f32>().unwrap_err(), &["10 bytes", "f32", "4 bytes each"]);
    assert!(matches!(window.view::<()>(), Err(Error::ElementSize { .. })));
    assert!(matches!(window.clone().into_vec::<u64>(), Err(Error::ElementSize { .. })));
    assert!(!window.is_loaded());

    let mut odd = Bytes::zeroed(10).unwrap().slice(2..).unwrap();
    assert!(matches!(odd.view::<f64>(), Err(Error::Misaligned { needed: 8, found: 2, .. })));
    assert!(matches!(odd.view_mut::<f64>(), Err(Error::Misaligned { needed: 8, found: 2, .. })));
    assert_eq!(odd.into_vec::<f64>().unwrap(), [0.0]);
    for alignment in [0, 3] {
        assert_names(&Bytes::zeroed_aligned(8, alignment).unwrap_err(), &["power of two"]);
    }
}

#[test]
fn an_allocation_that_cannot_be_met() {
    for len in [1 << 46, isize::MAX as usize, usize::MAX] {
        for error in [Bytes::zeroed(len).unwrap_err(), Pool::new(usize::MAX).take(len).unwrap_err()] {
            assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
            assert_names(&error, &[&len.to_string()]);
        }
    }
    assert!(matches!(Bytes::zeroed_aligned(1, 1 << 62), Err(Error::OutOfMemory { .. })));

    // Sparse, and within what ext4 allows.
    const LEN: u64 = 15 << 40;
    let file = file_of(b"start");
    file.as_file().set_len(LEN).unwrap();
    let mut window = Bytes::open(&file).unwrap();
    let errors = [
        window.read().map(drop),
        window.modify().map(drop),
        window.clone().into_vec::<u8>().map(drop),
        SharedMemory::copy_of(&window).map(drop),
    ];
    for error in errors.map(Result::unwrap_err) {
        assert!(matches!(error, Error::OutOfMemory { .. }), "{error}");
        assert_names(&error, &[name(&file), &LEN.to_string()]);
    }
    assert_eq!(window.slice(..5).unwrap().read().unwrap(), b"start");
}

#[test]
fn a_storage_that_breaks_its_contract() {
    struct Dwindling(AtomicUsize);
    impl Storage for Dwindling {
        fn backing(&self) -> Backing {
            Backing::Other("dwindling")
        }
        fn as_slice(&self) -> &[u8] {
            &[0; 8][..self.0.swap(1, Ordering::Relaxed)]
        }
    }
    let mut bytes = Bytes::from_storage(Dwindling(AtomicUsize::new(8)));
    assert_names(&bytes.read().unwrap_err(), &["dwindling"]);
    assert!(bytes.modify().is_err() && bytes.copy_into(&mut [0u8; 8]).is_err() && bytes != [0; 8]);
}
