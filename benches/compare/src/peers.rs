//! Finds the peers among what is installed.

use std::collections::BTreeMap;
use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use crate::process;

const QUERY_DEADLINE: Duration = Duration::from_secs(30);

/// A library to compare with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub(crate) enum Peer {
    /// Open MPI 4.
    Ompi4,
    /// Open MPI 5 or later.
    Ompi5,
    /// MPICH 4.
    Mpich4,
    /// MPICH 5 or later.
    Mpich5,
    /// Open MPI 5 or later, over UCX and UCC.
    Ucx,
    /// The OpenSHMEM of Open MPI 5 or later.
    Oshmem,
}

impl Peer {
    /// Its name in the tables and on the command line.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ompi4 => "ompi4",
            Self::Ompi5 => "ompi5",
            Self::Mpich4 => "mpich4",
            Self::Mpich5 => "mpich5",
            Self::Ucx => "ucx",
            Self::Oshmem => "oshmem",
        }
    }

    /// What it is, at a version.
    pub(crate) fn describe(self, version: &str) -> String {
        match self {
            Self::Ompi4 | Self::Ompi5 => format!("Open MPI {version}"),
            Self::Mpich4 | Self::Mpich5 => format!("MPICH {version}"),
            Self::Ucx => format!("Open MPI {version} over UCX and UCC"),
            Self::Oshmem => format!("OpenSHMEM of Open MPI {version}"),
        }
    }

    /// The oldest version that counts as this peer.
    pub(crate) fn major_version(self) -> &'static str {
        if matches!(self, Self::Ompi4 | Self::Mpich4) { "4" } else { "5" }
    }
}

/// The programs that build and start a peer's jobs.
#[derive(Clone, Debug)]
pub(crate) struct Installation {
    pub(crate) version: String,
    pub(crate) compiler: PathBuf,
    pub(crate) launcher: PathBuf,
}

/// Looks under `prefixes` and then on `PATH`, and keeps the first installation of each peer.
pub(crate) fn find(prefixes: &[PathBuf]) -> BTreeMap<Peer, Installation> {
    let path = env::var_os("PATH").unwrap_or_default();
    let mut found = BTreeMap::new();
    for directory in prefixes.iter().map(|prefix| prefix.join("bin")).chain(env::split_paths(&path)) {
        // Debian's names come first: it can point plain mpicc and mpiexec at different libraries.
        for suffix in [".openmpi", ".mpich", ""] {
            for (peer, installation) in examine(&directory, suffix) {
                found.entry(peer).or_insert(installation);
            }
        }
    }
    found
}

/// The peers that one pair of `mpicc` and `mpiexec` gives.
fn examine(directory: &Path, suffix: &str) -> Vec<(Peer, Installation)> {
    let program = |name: &str| Some(directory.join(name)).filter(|path| path.is_file());
    let (Some(compiler), Some(launcher)) =
        (program(&format!("mpicc{suffix}")), program(&format!("mpiexec{suffix}")))
    else {
        return Vec::new();
    };
    let Some((peer, version)) = identify(&ask(&launcher, "--version")) else { return Vec::new() };
    let mpi = Installation { version, compiler, launcher };
    let mut peers = vec![(peer, mpi.clone())];
    if peer == Peer::Ompi5 {
        let components = ask(&directory.join("ompi_info"), "--parsable");
        if components.contains("mca:pml:ucx:") && components.contains("mca:coll:ucc:") {
            peers.push((Peer::Ucx, mpi.clone()));
        }
        if let (Some(compiler), Some(launcher)) = (program("oshcc"), program("oshrun")) {
            peers.push((Peer::Oshmem, Installation { compiler, launcher, ..mpi }));
        }
    }
    peers
}

/// What a program prints for one flag. One that fails is reported and has said nothing.
fn ask(program: &Path, flag: &str) -> String {
    match process::run(Command::new(program).arg(flag), QUERY_DEADLINE) {
        Ok(finished) => finished.stdout,
        Err(error) => {
            eprintln!("compare: passing over {}: {error:#}", program.display());
            String::new()
        }
    }
}

/// Reads the library and its version from the output of `mpiexec --version`.
fn identify(banner: &str) -> Option<(Peer, String)> {
    let after = |marker: &str| banner.split_once(marker)?.1.split_whitespace().next();
    let (version, fourth, later) = if banner.contains("HYDRA") {
        (after("Version:")?, Peer::Mpich4, Peer::Mpich5)
    } else {
        (after("(Open MPI)").or_else(|| after("(OpenRTE)"))?, Peer::Ompi4, Peer::Ompi5)
    };
    match version.split('.').next()?.parse::<u32>().ok()? {
        ..4 => None,
        4 => Some((fourth, version.into())),
        5.. => Some((later, version.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::{Peer, identify};

    #[test]
    fn launchers_are_told_apart_by_their_banners() {
        let hydra = |version| format!("HYDRA build details:\n    Version:      {version}\n    CC: gcc\n");
        assert_eq!(identify(&hydra("4.0.2")), Some((Peer::Mpich4, "4.0.2".into())));
        assert_eq!(identify(&hydra("5.0.2")), Some((Peer::Mpich5, "5.0.2".into())));
        assert_eq!(identify(&hydra("3.4")), None);
        assert_eq!(identify("mpiexec.openmpi (OpenRTE) 4.1.4\n"), Some((Peer::Ompi4, "4.1.4".into())));
        assert_eq!(identify("mpiexec (Open MPI) 5.0.11\n"), Some((Peer::Ompi5, "5.0.11".into())));
        assert_eq!(identify("Intel(R) MPI Library for Linux* OS, Version 2021.11"), None);
    }
}
