//! Array files.

mod bad_input;
mod faults;
mod round_trips;

use std::fs;
use std::path::Path;

use unicomm::patterns::Block;
use unicomm::{Result, Team};

use crate::config;

/// Runs a rank on each of `nodes`.
fn run<R: Send>(nodes: &[usize], body: impl Fn(&Team) -> Result<R> + Sync) -> Vec<R> {
    let body = |team: Team| body(&team).and_then(|result| team.finalize().map(|()| result));
    config().threads_on_nodes(nodes, body).unwrap()
}

/// A directory in memory, where a sync takes no time.
fn scratch() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn names_in(directory: &Path) -> Vec<String> {
    let names =
        fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names = Vec::from_iter(names);
    names.sort();
    names
}

/// A file as the format's specification lays it out.
fn file_of(version: u8, text: &str, data: &[u8]) -> Vec<u8> {
    let len = (text.len() as u32 + 1).to_le_bytes();
    [b"\x93NUMPY", &[version, 0][..], &len[..if version == 1 { 2 } else { 4 }], text.as_bytes(), b"\n", data]
        .concat()
}

/// This rank's share of the last dimension.
fn columns(team: &Team, global_shape: &[usize]) -> Block {
    let (last, mut start, mut shape) =
        (global_shape.len() - 1, vec![0; global_shape.len()], global_shape.to_vec());
    let bound = |rank| global_shape[last] * rank / team.size();
    (start[last], shape[last]) = (bound(team.rank()), bound(team.rank() + 1) - bound(team.rank()));
    Block::new(global_shape, &start, &shape).unwrap()
}
