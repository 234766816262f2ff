//! Tests of the calls that move `Bytes` between ranks.

mod failures;
mod transfers;

use std::time::Duration;

use tempfile::NamedTempFile;
use unicomm::Config;
use unicomm::bytes::Bytes;

/// The smallest ring, so that short files take many rounds and wrap it, and a deadline for every wait.
fn config() -> Config {
    Config::new().ring_size(64 << 10).timeout(Duration::from_secs(60))
}

/// Bytes that do not repeat at any power of two, so that a wrong offset shows.
fn pattern(len: usize) -> Vec<u8> {
    let mut data = (0..251).collect::<Vec<u8>>().repeat(len.div_ceil(251));
    data.truncate(len);
    data
}

fn file_of(contents: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, contents).unwrap();
    file
}

/// An unloaded window with these contents, which does not start where its file does.
fn window_of(contents: &[u8]) -> Bytes {
    Bytes::from_file(file_of(&[b"odd", contents, b"end"].concat()), 3, contents.len() as u64).unwrap()
}
