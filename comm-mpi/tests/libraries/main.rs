//! Tests against real MPI installations. `cargo xtask cluster-test libmpi` runs them with each.

mod cases;
mod headers;
mod launched;
mod link;

use std::io::Write;

/// Goes past the harness, which hides what a passing test prints.
fn skip(reason: &str) {
    _ = writeln!(std::io::stderr(), "skipped: {reason}");
}
