//! What cargo knows about the crates that are published.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::process::{cargo, stdout};

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

pub(super) struct Manifests {
    /// Each published crate, with its features and what each of those turns on.
    pub(super) crates: BTreeMap<String, BTreeMap<String, Vec<String>>>,
    pub(super) target: PathBuf,
}

impl Manifests {
    pub(super) fn read() -> Result<Self> {
        let text = stdout(&mut cargo(["metadata", "--locked", "--no-deps", "--format-version=1"]))?;
        let metadata: Value = serde_json::from_str(&text)?;
        let mut crates = BTreeMap::new();
        for package in metadata["packages"].as_array().context("cargo listed no packages")? {
            if package["publish"].is_null() {
                let name = package["name"].as_str().context("a package has no name")?;
                crates.insert(name.to_owned(), serde_json::from_value(package["features"].clone())?);
            }
        }
        Ok(Self { crates, target: serde_json::from_value(metadata["target_directory"].clone())? })
    }

    /// The arguments that make cargo work on those crates.
    pub(super) fn selection(&self) -> impl Iterator<Item = String> {
        self.crates.keys().map(|name| format!("--package={name}"))
    }
}
