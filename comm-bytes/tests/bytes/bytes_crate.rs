//! Conversions to and from the `bytes` crate.

use comm_bytes::{Bytes, Error};

use crate::support::file_of;

#[test]
fn neither_direction_copies() {
    let theirs = bytes::Bytes::from(b"abcdef".to_vec());
    let ours = Bytes::from(theirs.clone()).slice(2..5).unwrap();
    assert_eq!(ours.read().unwrap().as_ptr(), theirs[2..].as_ptr());
    let back = bytes::Bytes::try_from(ours).unwrap();
    assert_eq!((&back[..], back.as_ptr()), (&b"cde"[..], theirs[2..].as_ptr()));

    let window = Bytes::from_file(file_of(b"abcdef"), 1, 3).unwrap();
    let theirs = bytes::Bytes::try_from(window.clone()).unwrap();
    assert_eq!((&theirs[..], theirs.as_ptr()), (&b"bcd"[..], window.read().unwrap().as_ptr()));
}

#[test]
fn a_window_that_cannot_load_is_an_error() {
    let file = file_of(b"abcdef");
    let window = Bytes::open(&file).unwrap();
    file.as_file().set_len(1).unwrap();
    assert!(matches!(bytes::Bytes::try_from(window), Err(Error::Shrunk { .. })));
}
