//! Builds the programs that every launcher then starts, unchanged.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{process, workspace};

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

    pub(super) fn build(release: bool) -> Result<Self> {
        // The same selection as `cargo test --workspace`, so that the two share their work.
        let mut cargo =
            process::cargo(["test", "--workspace", "--no-run", "--message-format=json-render-diagnostics"]);
        let output = cargo
            .args(release.then_some("--release"))
            .arg("--quiet")
            .current_dir(workspace::root())
            .stderr(Stdio::inherit())
            .output()
            .context("could not start cargo")?;
        ensure!(output.status.success(), "the tests do not build");

        let messages: Vec<Value> = output
            .stdout
            .split(|&byte| byte == b'\n')
            .filter_map(|line| serde_json::from_slice(line).ok())
            .collect();
        let find = |kind: &str, name: &str| {
            let is_wanted = |message: &&Value| {
                let target = &message["target"];
                target["kind"][0] == kind
                    && target["name"] == name
                    && message["profile"]["test"] == matches!(kind, "test" | "lib")
            };
            let path = messages.iter().filter(is_wanted).find_map(|message| message["executable"].as_str());
            path.map(PathBuf::from).with_context(|| format!("cargo built no {kind} named {name}"))
        };
        let unicomm = find("bin", "unicomm")?;
        let scratch = unicomm.with_file_name("cluster-test");
        std::fs::create_dir_all(&scratch).with_context(|| format!("could not make {}", scratch.display()))?;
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
            unicomm,
            scratch,
        })
    }
}
