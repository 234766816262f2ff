//! Keeps the lists in `api/` equal to the public API.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::manifests::Manifests;
use crate::process::{self, cargo, stdout};
use crate::{toolchain, workspace};

const RUST_VERSION: &str = env!("CARGO_PKG_RUST_VERSION");

/// Every feature that adds items and needs no header.
const FEATURES: &str = "--features=unicomm/blas,unicomm/bytes,unicomm/cuda,unicomm/hip,unicomm/serde";

/// Their libraries have only hidden items.
const WITHOUT_API: [&str; 4] = ["comm-backend", "comm-cli", "comm-net", "comm-shmem"];

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Change nothing, and fail if a list is out of date.
    #[arg(long)]
    pub(crate) check: bool,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    let rustc = toolchain::version()?;
    ensure!(
        rustc.starts_with(&format!("{RUST_VERSION}.")),
        "the API was not compared: its lists come from the rustdoc of Rust {RUST_VERSION}, whose output differs from \
         that of this Rust {rustc}; run `cargo +{RUST_VERSION} xtask api`"
    );
    let manifests = Manifests::read()?;
    let mut lists = items(&manifests)?;
    lists.extend([("features", features(&manifests)), ("settings", settings()?)]);

    let mut changed = Vec::new();
    for (name, list) in lists {
        let path = workspace::root().join(format!("api/{name}.txt"));
        let old = fs::read_to_string(&path).unwrap_or_default();
        if old == list {
            continue;
        }
        println!("api/{name}.txt");
        for (sign, these, others) in [('-', &old, &list), ('+', &list, &old)] {
            let only_here = these.lines().filter(|line| !others.lines().any(|other| other == *line));
            only_here.for_each(|line| println!("{sign} {line}"));
        }
        changed.push(name);
        if !arguments.check {
            fs::write(&path, list).with_context(|| format!("could not write {}", path.display()))?;
        }
    }
    ensure!(
        changed.is_empty() || !arguments.check,
        "the public API has changed in {}; a line that goes breaks its users, and if the change is meant, run \
         `cargo xtask api` and commit api/",
        changed.join(", ")
    );
    Ok(())
}

fn items(manifests: &Manifests) -> Result<Vec<(&str, String)>> {
    let names = manifests.crates.keys().map(String::as_str).filter(|name| !WITHOUT_API.contains(name));
    process::run(
        cargo(["doc", "--locked", "--quiet", "--no-deps", "--lib", FEATURES])
            .args(names.clone().map(|name| format!("--package={name}")))
            .env("RUSTDOC", workspace::root().join("xtask/rustdoc-json"))
            .env("RUSTDOCFLAGS", "-Z unstable-options --output-format=json"),
    )?;
    process::run(&mut cargo(["build", "--locked", "--quiet", "--package=api-listing"]))?;
    let list = |name: &str| {
        let json = manifests.target.join(format!("doc/{}.json", name.replace('-', "_")));
        stdout(Command::new(manifests.target.join("debug/api-listing")).arg(json))
    };
    names.map(|name| Ok((name, list(name)?))).collect()
}

fn features(manifests: &Manifests) -> String {
    let mut list = String::new();
    for (name, features) in &manifests.crates {
        for (feature, implied) in features {
            let own = implied.iter().filter(|implied| features.contains_key(*implied));
            list += &format!("{name}/{feature}{}\n", String::from_iter(own.map(|own| format!(" +{own}"))));
        }
    }
    list
}

/// From the manual's table, which a test holds to the one in the code.
fn settings() -> Result<String> {
    let page = fs::read_to_string(workspace::root().join("docs/settings.md"))?;
    let setting = |row: &str| match Vec::from_iter(row.split('|').map(str::trim))[..] {
        ["", name, _, accepts, _, ""] if name.starts_with("`UNICOMM_") => {
            Some(format!("{}: {accepts}\n", name.trim_matches('`')))
        }
        _ => None,
    };
    let mut lines = Vec::from_iter(page.lines().filter_map(setting));
    lines.sort();
    Ok(lines.concat())
}
