//! Installs launchers, libraries and tools for testing, from Debian, conda-forge and PyPI.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::{process, workspace};

/// Open MPI 4, hydra 4, Slurm, PMIx and UCX with their headers, OpenBLAS, and what makes nodes of namespaces.
pub(crate) const DEBIAN_PACKAGES: &[&str] = &[
    "g++",
    "iproute2",
    "libmpich-dev",
    "libopenblas0-pthread",
    "libopenmpi-dev",
    "libpmix-dev",
    "libucx-dev",
    "mpich",
    "openmpi-bin",
    "pkg-config",
    "slurm-client",
    "slurmctld",
    "slurmd",
    "util-linux",
];

/// Each conda environment's name and packages.
const ENVIRONMENTS: &[(&str, &[&str])] = &[("ompi5", &["openmpi=5", "ucx", "ucc"]), ("mpich5", &["mpich=5"])];

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Install from this source alone.
    #[arg(long, value_enum)]
    only: Option<Source>,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Source {
    /// Open MPI 4, hydra 4 and Slurm. Needs root or sudo.
    Debian,
    /// Open MPI 5 and hydra 5, in $XTASK_CACHE (by default ~/.cache/unicomm). Needs micromamba.
    Conda,
}

pub(crate) fn run(arguments: &Arguments) -> Result<()> {
    if arguments.only != Some(Source::Conda) {
        debian(DEBIAN_PACKAGES)?;
    }
    if arguments.only != Some(Source::Debian) {
        conda()?;
    }
    Ok(())
}

pub(crate) fn debian(packages: &[&str]) -> Result<()> {
    ensure!(
        process::find("apt-get").is_some(),
        "this system has no apt-get; install the equivalents of {} and pass `--only conda`",
        packages.join(", ")
    );
    let missing: Vec<_> = packages.iter().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    process::run(apt_get().arg("update"))?;
    process::run(apt_get().args(["install", "--yes", "--no-install-recommends"]).args(missing))
}

fn is_installed(package: &str) -> bool {
    let query =
        Command::new("dpkg-query").args(["--show", "--showformat=${db:Status-Status}", package]).output();
    query.is_ok_and(|output| output.stdout == b"installed")
}

fn apt_get() -> Command {
    let mut command = Command::new(if rustix::process::geteuid().is_root() { "env" } else { "sudo" });
    command.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]);
    command
}

pub(crate) fn conda() -> Result<()> {
    ENVIRONMENTS.iter().try_for_each(|(name, packages)| conda_environment(name, "bin/mpiexec", packages))
}

/// Makes an environment, unless it has the file `proof` already.
pub(crate) fn conda_environment(name: &str, proof: &str, packages: &[&str]) -> Result<()> {
    let prefix = workspace::environment(name)?;
    if prefix.join(proof).exists() {
        return Ok(());
    }
    let installer = conda_installer()
        .context("none of micromamba, mamba and conda is on PATH; install one, or pass `--only debian`")?;
    process::run(
        Command::new(installer)
            .args(["create", "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"])
            .arg("--prefix")
            .arg(&prefix)
            .args(packages),
    )
}

/// Makes a virtual environment with these packages and what they need.
pub(crate) fn virtual_environment(name: &str, packages: &[&str]) -> Result<()> {
    from_pypi(name, packages, |prefix| {
        debian(&["python3-venv"])?;
        process::run(Command::new("python3").args(["-m", "venv"]).arg(prefix))?;
        process::run(Command::new(prefix.join("bin/pip")).args(["install", "--quiet"]).args(packages))
    })
}

/// Unpacks these wheels alone, into a folder that is laid out as `site-packages` is.
pub(crate) fn wheels(name: &str, packages: &[&str]) -> Result<()> {
    from_pypi(name, packages, |folder| {
        debian(&["python3-pip"])?;
        let mut pip = Command::new("python3");
        pip.args(["-m", "pip", "install", "--quiet", "--no-deps", "--target"]).arg(folder);
        process::run(pip.args(packages))
    })
}

/// Installs afresh, unless the last installation of the same packages came to its end.
fn from_pypi(name: &str, packages: &[&str], install: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let folder = workspace::environment(name)?;
    let (record, wanted) = (folder.join("installed.txt"), packages.join("\n"));
    if fs::read_to_string(&record).is_ok_and(|installed| installed == wanted) {
        return Ok(());
    }
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    install(&folder)?;
    Ok(fs::write(record, wanted)?)
}

pub(crate) fn conda_installer() -> Option<PathBuf> {
    ["micromamba", "mamba", "conda"].into_iter().find_map(process::find)
}
