//! Builds the programs of `gpu-test`, and gathers them in one folder.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::PROGRAMS;
use crate::process;

const MOST_BYTES: u64 = 60 << 20;

const SCRIPT: &str =
    "#!/bin/sh\nhere=$(dirname \"$0\")\nexec \"$here/xtask\" gpu-test --packed \"$here\" \"$@\"\n";

/// The programs, with a copy of this one to run them.
pub(crate) fn into(folder: &Path, is_quick: bool) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    fs::create_dir_all(&folder).with_context(|| format!("could not make {}", folder.display()))?;
    programs(&folder, is_quick)?;
    strip(&std::env::current_exe()?, &folder.join("xtask"))?;
    let script = folder.join("gpu-test");
    fs::write(&script, SCRIPT)?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;

    let mut names: Vec<_> = PROGRAMS.iter().map(|program| program.name).chain(["xtask"]).collect();
    names.dedup();
    let bytes = names.iter().map(|name| Ok(folder.join(name).metadata()?.len())).sum::<Result<u64>>()?;
    ensure!(
        bytes <= MOST_BYTES,
        "the programs take {} MiB, and should fit {}",
        bytes >> 20,
        MOST_BYTES >> 20
    );
    println!(
        "Packed {} MiB. Copy {} to the machine, and run gpu-test in it.",
        bytes.div_ceil(1 << 20),
        folder.display()
    );
    Ok(())
}

pub(super) fn programs(folder: &Path, is_quick: bool) -> Result<()> {
    let mut cargo = process::cargo(["build", "--message-format=json-render-diagnostics"]);
    cargo.args((!is_quick).then_some("--release"));
    cargo.args(["--no-default-features", "--features=unicomm/cuda,unicomm/hip"]);
    for program in PROGRAMS {
        cargo.args(["--package", program.package, &format!("--{}", program.kind), program.name]);
    }
    let messages = process::stdout(cargo.stderr(Stdio::inherit()))?;
    let messages: Vec<Value> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    PROGRAMS.iter().try_for_each(|program| {
        let is_it = |message: &&Value| {
            message["target"]["kind"][0] == program.kind && message["target"]["name"] == program.name
        };
        let built = messages.iter().filter(is_it).find_map(|message| message["executable"].as_str());
        strip(
            built.with_context(|| format!("cargo built no {}", program.name))?.as_ref(),
            &folder.join(program.name),
        )
    })
}

fn strip(from: &Path, to: &Path) -> Result<()> {
    process::stdout(Command::new("strip").arg("-o").args([to, from])).map(drop)
}
