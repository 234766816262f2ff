//! The rows that run comm-net's own tests against each real UCX.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use super::table::{Label, Verdict};
use super::{Tester, launcher};
use crate::setup::Source::{self, Conda, Debian};
use crate::workspace;

#[derive(Clone, Copy, Debug)]
pub(super) struct Row {
    source: Source,
    /// Whether it runs the unit tests, which hold the bindings against the headers, or else the link's tests.
    is_header: bool,
}

/// `cargo test` runs the link's tests with Debian's UCX too, but skips them if that is absent.
pub(super) fn plan(full: bool) -> Vec<Row> {
    let rows = [(Debian, true), (Conda, true), (Conda, false), (Debian, false)];
    rows[..if full { 4 } else { 3 }].iter().map(|&(source, is_header)| Row { source, is_header }).collect()
}

impl Row {
    pub(super) fn label(self) -> Label {
        let source = if self.source == Debian { "debian" } else { "conda" };
        let check = if self.is_header { "header" } else { "link" };
        ["none", "", &format!("libucp-{source}-{check}")].map(str::to_owned)
    }
}

impl Tester<'_> {
    pub(super) fn with_ucx(&self, row: Row, label: &Label) -> Result<Verdict> {
        let prefix =
            if row.source == Debian { PathBuf::from("/usr") } else { workspace::environment("ompi5")? };
        let header = prefix.join("include/ucp/api/ucp.h");
        if !header.is_file() {
            return Ok(Verdict::Skipped(launcher::absent(&header, row.source)));
        }
        let program = if row.is_header { &self.programs.net_units } else { &self.programs.links };
        let variable = format!("CLUSTER_TEST_UCX={}", prefix.display());
        let words = ["env", &variable, &program.to_string_lossy(), "ucx::"].map(str::to_owned);
        self.run_tests(&words, Duration::from_secs(120), label)
    }
}
