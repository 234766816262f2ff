//! Builds each library's program and starts jobs of it, on this machine alone.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::options::Options;
use crate::peers::{Installation, Peer};
use crate::process::{self, Ended};
use crate::ranks;

const SOURCES: [(&str, &str); 5] = [
    ("calls.h", include_str!("../peers/calls.h")),
    ("harness.h", include_str!("../peers/harness.h")),
    ("mpi.c", include_str!("../peers/mpi.c")),
    ("patterns.h", include_str!("../peers/patterns.h")),
    ("shmem.c", include_str!("../peers/shmem.c")),
];

/// Keeps every peer's traffic to shared memory and loopback, and lets root run Open MPI.
const PEER_ENVIRONMENT: [(&str, &str); 7] = [
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
    ("OMPI_MCA_btl", "self,vader"),
    ("UCX_TLS", "sm,self"),
    ("FI_SOCKETS_IFACE", "lo"),
    ("FI_TCP_IFACE", "lo"),
    // Otherwise hwloc knocks on the ports of ten X displays.
    ("HWLOC_COMPONENTS", "-gl"),
];

/// What a job does.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Job {
    Cases,
    Matching,
    Start,
}

/// One library's program, ready to run.
#[derive(Debug)]
pub(crate) struct Program {
    pub(crate) name: &'static str,
    pub(crate) description: String,
    pub(crate) executable: PathBuf,
    /// The peer and its launcher. unicomm starts its own ranks.
    peer: Option<(Peer, PathBuf)>,
    /// Whether it is one of the programs in `peers`.
    is_in_c: bool,
}

/// Compiles a peer's program, with the sources put beside it.
pub(crate) fn compile(peer: Peer, installation: &Installation, executable: &Path) -> Result<()> {
    for (name, text) in SOURCES {
        fs::write(executable.with_file_name(name), text)
            .with_context(|| format!("could not write {name}"))?;
    }
    let source = executable.with_file_name(if peer == Peer::Oshmem { "shmem.c" } else { "mpi.c" });
    let mut command = Command::new(&installation.compiler);
    command.arg("-O2").arg(source).arg("-o").arg(executable);
    // conda's wrappers name a compiler that does not come with them, and its MPICH sets no rpath.
    let compiler = env::var_os("CC").unwrap_or_else(|| "cc".into());
    command.envs(["OMPI_CC", "OSHMEM_CC", "MPICH_CC"].map(|variable| (variable, &compiler)));
    if let Some(bin) = installation.compiler.parent() {
        command.args(["-Xlinker", "-rpath", "-Xlinker"]).arg(bin.with_file_name("lib"));
    }
    process::run(&mut command, Duration::from_secs(120)).map(drop)
}

impl Program {
    /// This executable, which is also unicomm's program.
    pub(crate) fn unicomm() -> Result<Self> {
        let build = if cfg!(debug_assertions) { ", NOT OPTIMISED" } else { "" };
        let description = format!("unicomm {}{build}", env!("CARGO_PKG_VERSION"));
        let executable = env::current_exe().context("could not find this executable")?;
        Ok(Self { name: "unicomm", description, executable, peer: None, is_in_c: false })
    }

    /// The OpenSHMEM peer's program, compiled in `directory` against unicomm's library under `prefix`.
    pub(crate) fn unicomm_from_c(prefix: &Path, directory: &Path) -> Result<Self> {
        let [compiler, launcher] = ["oshcc", "oshrun"].map(|name| prefix.join("bin").join(name));
        let executable = directory.join("unicomm");
        compile(Peer::Oshmem, &Installation { version: String::new(), compiler, launcher }, &executable)?;
        Ok(Self {
            name: "unicomm",
            description: "unicomm's OpenSHMEM".into(),
            executable,
            peer: None,
            is_in_c: true,
        })
    }

    /// Compiles a peer's program in `directory`.
    pub(crate) fn build(peer: Peer, installation: &Installation, directory: &Path) -> Result<Self> {
        let executable = directory.join(peer.name());
        compile(peer, installation, &executable)?;
        Ok(Self::of_peer(peer, installation, executable))
    }

    pub(crate) fn of_peer(peer: Peer, installation: &Installation, executable: PathBuf) -> Self {
        let description = peer.describe(&installation.version);
        Self {
            name: peer.name(),
            description,
            executable,
            peer: Some((peer, installation.launcher.clone())),
            is_in_c: true,
        }
    }

    /// Whether it has any of the cases that were asked for.
    pub(crate) fn has_cases(&self, options: &Options) -> bool {
        let is_mpi = self.peer.as_ref().is_some_and(|(peer, _)| *peer != Peer::Oshmem);
        options.cases().iter().any(|case| !(is_mpi && case.operation.is_one_sided()))
    }

    /// Runs one job to its end.
    pub(crate) fn run(&self, job: Job, options: &Options) -> Result<Ended> {
        let mut command = self.launch(2, options);
        command.envs(options.sweep.then_some(("COMPARE_UNALIGNED", "1")));
        command.envs(options.one_placement.then_some(("COMPARE_ONE_PLACEMENT", "1")));
        command.args((!self.is_in_c).then_some(ranks::FLAG));
        let page =
            tempfile::NamedTempFile::new_in("/dev/shm").context("could not make a file in /dev/shm")?;
        let words: Vec<OsString> = match job {
            Job::Start => vec!["start".into()],
            Job::Matching => vec!["matching".into()],
            Job::Cases if self.is_in_c => {
                let sizes = options.sizes().into_iter().map(|bytes| bytes.to_string().into());
                ["cases".into(), page.path().into()].into_iter().chain(sizes).collect()
            }
            Job::Cases => {
                let cases = options.cases().into_iter().map(|case| ranks::argument(case).into());
                ["cases".into()].into_iter().chain(cases).collect()
            }
        };
        let finished = process::run(command.args(words), Duration::from_secs(options.deadline.into()))?;
        // Under another library's launcher, a program runs as several jobs of one rank, and succeeds.
        ensure!(
            finished.stdout.lines().any(|line| line == "ranks 2"),
            "{command:?} did not make one job of 2 ranks; are its launcher and compiler of one library?"
        );
        Ok(finished)
    }

    /// The command that starts `ranks` ranks, free to run on both of this process's cores.
    pub(crate) fn launch(&self, ranks: usize, options: &Options) -> Command {
        let Some((peer, launcher)) = &self.peer else {
            let mut command = Command::new(&self.executable);
            command.env("UNICOMM_RANKS", ranks.to_string());
            return command;
        };
        let mut command = Command::new(launcher);
        command.envs(PEER_ENVIRONMENT).args(["-n", &ranks.to_string()]);
        let flags = match peer {
            Peer::Mpich4 | Peer::Mpich5 => "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1",
            Peer::Ompi4 => "--mca pml ob1 --mca oob_tcp_if_include lo",
            Peer::Ompi5 => "--mca pml ob1",
            Peer::Ucx => {
                "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any \
                 --mca coll_ucc_enable 1 --mca coll_ucc_priority 100"
            }
            Peer::Oshmem => "",
        };
        command.args(flags.split_whitespace());
        if !matches!(peer, Peer::Mpich4 | Peer::Mpich5) {
            // Told that there are two slots, Open MPI yields when more ranks than that wait.
            command.args(["--host", "localhost:2", "--bind-to", "none"]);
            command.args((ranks > 2).then_some("--oversubscribe"));
        }
        // The default heap of 256 MiB has to hold the array and a work array of the same size.
        let largest = options.sizes().pop().filter(|&bytes| bytes > 32 << 20);
        if let (Peer::Oshmem, Some(bytes)) = (peer, largest) {
            command.env("SHMEM_SYMMETRIC_SIZE", format!("{}M", 4 * (bytes >> 20).max(64)));
        }
        command.arg(&self.executable);
        command
    }
}
