//! Builds the programs of `gpu-test`, and gathers them in one folder.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::{process, setup, workspace};

/// Of an optimized pack, which may have to travel by a channel with a limit.
const MOST_BYTES: u64 = 60 << 20;

/// Each program's package, kind of target and name.
const PROGRAMS: [[&str; 3]; 7] = [
    ["comm-gpu", "test", "gpu"],
    ["comm-gpu", "bench", "gpu_bench"],
    ["comm-blas", "test", "blas"],
    ["comm-cli", "bin", "unicomm"],
    ["unicomm", "example", "gpu_all_reduce"],
    ["unicomm", "example", "gpu_heat"],
    ["xtask", "bin", "xtask"],
];

const SCRIPT: &str =
    "#!/bin/sh\nhere=$(dirname \"$0\")\nexec \"$here/xtask\" gpu-test --packed \"$here\" \"$@\"\n";

/// What a job on one machine needs of MPICH's wheel, which runs from any folder.
const MPICH_FILES: [&str; 8] = [
    "bin/mpiexec",
    "bin/hydra_pmi_proxy",
    "lib/libmpi.so.12",
    "lib/mpich/libfabric.so.1",
    "lib/mpich/libucm.so.0",
    "lib/mpich/libucp.so.0",
    "lib/mpich/libucs.so.0",
    "lib/mpich/libuct.so.0",
];

/// The programs, with a script that starts them.
pub(crate) fn into(folder: &Path, is_quick: bool, with_mpi: bool) -> Result<()> {
    let folder = std::path::absolute(folder)?;
    fs::create_dir_all(&folder).with_context(|| format!("could not make {}", folder.display()))?;
    let mut files = programs(&folder, is_quick)?;
    // Better here than on the machine with the GPU.
    super::rows::all(&folder, is_quick)?;
    let script = folder.join("gpu-test");
    fs::write(&script, SCRIPT)?;
    fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    if with_mpi {
        install_mpi()?;
        for file in MPICH_FILES {
            let to = folder.join("mpi").join(file);
            to.parent().map_or(Ok(()), fs::create_dir_all)?;
            fs::copy(workspace::environment(MPICH)?.join(file), &to)
                .with_context(|| format!("MPICH lacks {file}"))?;
            files.push(to);
        }
    }

    let bytes = files.iter().map(|file| Ok(file.metadata()?.len())).sum::<Result<u64>>()?;
    let mebibytes = bytes.div_ceil(1 << 20);
    ensure!(
        is_quick || bytes < MOST_BYTES,
        "the programs take {mebibytes} MiB, and should fit {}",
        MOST_BYTES >> 20
    );
    println!("Packed {mebibytes} MiB. Copy {} to the machine, and run gpu-test in it.", folder.display());
    Ok(())
}

const MPICH: &str = "mpich-for-pack";

pub(crate) fn install_mpi() -> Result<()> {
    setup::virtual_environment(MPICH, &["mpich==5.0.*"])
}

/// Gives the files that it has written.
pub(super) fn programs(folder: &Path, is_quick: bool) -> Result<Vec<PathBuf>> {
    let mut cargo = process::cargo(["build", "--message-format=json-render-diagnostics"]);
    cargo.args((!is_quick).then_some("--release")).arg("--features=unicomm/cuda,unicomm/hip");
    // Each unit has its own copy of what it inlines, which makes the programs too large for a pack.
    cargo.arg("--config=profile.release.codegen-units=1");
    for [package, kind, name] in PROGRAMS {
        cargo.args(["--package", package, &format!("--{kind}"), name]);
    }
    let messages = process::stdout(cargo.stderr(Stdio::inherit()))?;
    let messages: Vec<Value> = messages.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
    let copy = |[_, kind, name]: [&str; 3]| {
        let is_it =
            |message: &&Value| message["target"]["kind"][0] == kind && message["target"]["name"] == name;
        let built = messages.iter().filter(is_it).find_map(|message| message["executable"].as_str());
        strip(built.with_context(|| format!("cargo built no {name}"))?.as_ref(), folder.join(name))
    };
    let script = folder.join("gloo.py");
    fs::write(&script, include_str!("gloo.py"))?;
    let checks = folder.join("gpu_checks.py");
    fs::write(&checks, include_str!("../../../comm-py/tests/gpu_checks.py"))?;
    PROGRAMS.into_iter().map(copy).chain([Ok(script), Ok(checks)]).collect()
}

fn strip(from: &Path, to: PathBuf) -> Result<PathBuf> {
    process::stdout(Command::new("strip").arg("-o").args([&to, from])).map(|_| to)
}
