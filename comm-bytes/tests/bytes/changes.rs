//! A window gives the contents that its file had when it was opened, or an error.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;
use std::thread;

use comm_bytes::{Bytes, Error, SharedMemory};

use crate::support::{assert_names, file_of, pattern};

/// Opens a window, has `change` change its file, and returns the error of each way of reading.
fn errors_after(change: impl FnOnce(&File, &Path)) -> Vec<Error> {
    let contents = pattern(9000);
    let file = file_of(&contents);
    let mut window = Bytes::from_file(&file, 1000, 8000).unwrap();
    let (loaded, sound) = (window.slice(..100).unwrap(), Bytes::from_vec(contents[1000..].to_vec()));
    loaded.read().unwrap();
    change(file.as_file(), file.path());

    let outcomes = [
        window.read().map(drop),
        window.modify().map(drop),
        window.view::<u32>().map(drop),
        window.view_mut::<u32>().map(drop),
        window.copy_into(&mut [0u8; 8000]),
        window.clone().into_vec::<u8>().map(drop),
        window.try_eq(&sound).map(drop),
        window.chunks(10).unwrap().next().unwrap().read().map(drop),
        SharedMemory::copy_of(&window).map(drop),
        #[cfg(feature = "bytes")]
        bytes::Bytes::try_from(window.clone()).map(drop),
    ];
    assert!(window != sound && window != contents[1000..] && window == window.clone());
    assert!(!window.is_loaded());
    assert_eq!(loaded, contents[1000..1100]);
    assert_eq!(Bytes::open(&file).unwrap(), fs::read(&file).unwrap());
    let errors = Vec::from(outcomes.map(Result::unwrap_err));
    errors.iter().for_each(|error| assert_names(error, &[file.path().to_str().unwrap(), "at offset 1000"]));
    errors
}

#[test]
fn a_file_that_shrinks_fails_every_way_of_reading() {
    for error in errors_after(|file, _| file.set_len(4321).unwrap()) {
        assert!(matches!(error, Error::Shrunk { .. }), "{error}");
        assert_names(&error, &["from 9000 to 4321"]);
    }
}

#[test]
fn a_file_that_is_written_fails_every_way_of_reading() {
    let changes: [fn(&File, &Path); 4] = [
        |file, _| file.write_all_at(b"new", 5000).unwrap(),
        |_, path| fs::write(path, [7; 9000]).unwrap(),
        |_, path| fs::write(path, [7; 9001]).unwrap(),
        |file, _| {
            let modified = file.metadata().unwrap().modified().unwrap();
            file.write_all_at(&[7; 9000], 0).unwrap();
            file.set_modified(modified).unwrap();
        },
    ];
    for error in changes.into_iter().flat_map(errors_after) {
        assert!(matches!(error, Error::Changed { .. }), "{error}");
    }
}

#[test]
fn new_permissions_and_links_are_no_change() {
    let folder = tempfile::tempdir().unwrap();
    let changes: [fn(&Path); 2] = [
        |path| fs::set_permissions(path, Permissions::from_mode(0o400)).unwrap(),
        |path| fs::hard_link(path, path.with_extension("link")).unwrap(),
    ];
    for (index, change) in changes.into_iter().enumerate() {
        let path = folder.path().join(index.to_string());
        fs::write(&path, b"contents").unwrap();
        let window = Bytes::open(&path).unwrap();
        change(&path);
        assert_eq!(window.read().unwrap(), b"contents");
    }
}

#[test]
fn a_write_that_is_under_way_at_the_open_is_seen_whole() {
    const LEN: usize = 64 << 20;
    let (file, contents) = (file_of(&vec![0; LEN]), vec![1; LEN]);
    let has_begun = || {
        let mut first = [0];
        file.as_file().read_exact_at(&mut first, 0).unwrap();
        first == [1]
    };
    thread::scope(|scope| {
        let writer = scope.spawn(|| file.as_file().write_all_at(&contents, 0).unwrap());
        while !has_begun() && !writer.is_finished() {
            thread::yield_now();
        }
        match Bytes::from_file(&file, LEN as u64 - 1, 1).unwrap().read() {
            Ok(last) => assert_eq!(last, [1], "the start is new, and the end is old"),
            Err(error) => assert!(matches!(error, Error::Changed { .. }), "{error}"),
        }
    });
}
