//! Builds the facade with no feature, with each alone, and with all.

use std::process::Command;

use anyhow::Result;

use super::manifests::Manifests;
use crate::process::{self, cargo, stdout};

pub(crate) fn run() -> Result<()> {
    let (manifests, pmix) = (Manifests::read()?, pmix_directories()?);
    let features = Vec::from_iter(manifests.crates["unicomm"].keys().map(String::as_str));
    let all = features.join(",");
    for features in features.into_iter().filter(|&feature| feature != "default").chain(["", &all]) {
        process::run(
            cargo(["clippy", "--locked", "--quiet", "--package=unicomm", "--no-default-features"])
                .args(["--features", features, "--", "-D", "warnings"])
                .envs(pmix.clone())
                .envs([("MPICC", "mpicc.openmpi"), ("HIP_PATH", "/usr")]),
        )?;
    }
    Ok(())
}

/// What the feature `link-pmix` needs.
pub(crate) fn pmix_directories() -> Result<[(&'static str, String); 2]> {
    let directory = |variable| {
        stdout(Command::new("pkg-config").args(["--variable", variable, "pmix"]))
            .map(|text| text.trim().to_owned())
    };
    Ok([("PMIX_INCLUDE_DIR", directory("includedir")?), ("PMIX_LIB_DIR", directory("libdir")?)])
}
