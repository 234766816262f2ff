//! Builds the programs that every launcher then starts, unchanged.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Arguments;
use crate::{dist, process, workspace};

pub(super) struct Programs {
    pub(super) across: PathBuf,
    pub(super) beside_mpi: PathBuf,
    pub(super) body: PathBuf,
    pub(super) conformance: PathBuf,
    pub(super) endings: PathBuf,
    pub(super) heat: PathBuf,
    pub(super) links: PathBuf,
    pub(super) net_units: PathBuf,
    pub(super) typed_mpi: PathBuf,
    pub(super) unicomm: PathBuf,
    /// A directory for logs and pictures, beside the programs so that every node can reach it.
    pub(super) scratch: PathBuf,
}

impl Programs {
    /// Where heat draws.
    pub(super) fn picture(&self) -> PathBuf {
        self.scratch.join("heat.png")
    }

    pub(super) fn new(built: &Built) -> Result<Self> {
        let find = |kind, name| built.find(kind, name);
        Ok(Self {
            across: find("test", "across")?,
            beside_mpi: find("test", "mpi")?,
            body: find("test", "cluster")?,
            conformance: find("test", "launchers")?,
            endings: find("test", "endings")?,
            heat: find("example", "heat")?,
            links: find("test", "links")?,
            net_units: find("lib", "comm_net")?,
            typed_mpi: find("test", "libraries")?,
            unicomm: find("bin", "unicomm")?,
            scratch: built.scratch()?,
        })
    }
}

/// What cargo said about the programs that it built.
pub(super) struct Built(Vec<Value>);

impl Built {
    /// Builds every test and what they run, or only what the part that was asked for needs.
    pub(super) fn new(arguments: &Arguments) -> Result<Self> {
        // The same selection as `cargo test --workspace` or `dist`, so that they share their work.
        let what: &[_] = match arguments {
            Arguments { faults: true, .. } => &["build", "--workspace", "--test=faults", "--bin=unicomm"],
            Arguments { shmem: true, .. } => &dist::BUILD,
            // `cargo test` itself would leave out comm-shmem, which no test links.
            _ => &["build", "--workspace", "--lib", "--tests", "--examples"],
        };
        let output = process::cargo(what.iter().copied())
            .arg("--message-format=json-render-diagnostics")
            .args(arguments.release.then_some("--release"))
            .arg("--quiet")
            .current_dir(workspace::root())
            .stderr(Stdio::inherit())
            .output()
            .context("could not start cargo")?;
        ensure!(output.status.success(), "the tests do not build");

        let lines = output.stdout.split(|&byte| byte == b'\n');
        Ok(Self(lines.filter_map(|line| serde_json::from_slice(line).ok()).collect()))
    }

    pub(super) fn find(&self, kind: &str, name: &str) -> Result<PathBuf> {
        let is_wanted = |message: &&Value| {
            let target = &message["target"];
            target["kind"][0] == kind
                && target["name"] == name
                && (kind == "test" || message["profile"]["test"] == (kind == "lib"))
        };
        let path = self.0.iter().filter(is_wanted).find_map(|message| message["executable"].as_str());
        path.map(PathBuf::from).with_context(|| format!("cargo built no {kind} named {name}"))
    }

    pub(super) fn shmem(&self) -> Result<dist::Parts> {
        dist::Parts::among(&self.0)
    }

    pub(super) fn scratch(&self) -> Result<PathBuf> {
        let scratch = self.find("bin", "unicomm")?.with_file_name("cluster-test");
        std::fs::create_dir_all(&scratch).with_context(|| format!("could not make {}", scratch.display()))?;
        Ok(scratch)
    }
}
