//! The patterns, through the public API and against serial answers.

mod grids;
mod halo_failures;
mod halos;
mod mailboxes;
mod npy;
mod values;

use std::time::Duration;

use unicomm::{Config, Result, Team};

/// The node of each rank: alone, on one node, and on even and uneven nodes, in order and not.
const LAYOUTS: [&[usize]; 6] = [&[0], &[0, 0], &[0, 1], &[0, 1, 0, 1], &[0, 0, 0, 0, 0, 0], &[0, 1, 0, 0, 2]];

/// A wait that would hang fails instead.
fn config() -> Config {
    Config::new().timeout(Duration::from_secs(60))
}

/// Runs `body` as a job that must succeed and leave its team usable.
fn run(layout: &[usize], body: impl Fn(&Team) -> Result<()> + Sync) {
    let outcome = config().threads_on_nodes(layout, |team| body(&team).and_then(|()| team.finalize()));
    outcome.unwrap_or_else(|error| panic!("on the nodes {layout:?}: {error:?}"));
}

/// How many random cases a test draws for each layout.
fn cases(usual: usize) -> usize {
    let is_full =
        std::env::var_os("CLUSTER_TEST_FULL").is_some_and(|value| !value.is_empty() && value != "0");
    if is_full { 50 * usual } else { usual }
}

/// Every index of an array of `shape`, in row-major order.
fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![Vec::new()], |firsts, &len| {
        firsts.iter().flat_map(|first| (0..len).map(|last| [&first[..], &[last]].concat())).collect()
    })
}

#[track_caller]
fn assert_fails<R>(outcome: Result<R>, variant: &str, words: &str) {
    let text = format!("{:?}", outcome.map(drop).expect_err("the call should have failed"));
    assert!(text.starts_with(variant) && text.contains(words), "wanted {variant} with {words:?}, got {text}");
}
