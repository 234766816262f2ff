//! Which launcher started this process, and which libraries belong to it.
//!
//! With another launcher's library, `MPI_Init` either aborts or makes each rank a job of its own. The
//! pairings that are known to fail are refused before it, and the rest by the size of the job after it.

use std::path::PathBuf;
use std::{env, fmt, fs};

use comm_core::{Error, Result};

use crate::raw::{Abi, Api};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    None,
    /// The `mpirun` of Open MPI up to 4.
    Orte,
    /// The `mpirun` of Open MPI from 5.
    Prrte,
    Hydra,
    Slurm {
        has_pmix: bool,
        has_pmi: bool,
    },
    /// One that no MPI library can speak to.
    Foreign(&'static str),
    /// Some other that speaks PMI, such as Cray's or Flux.
    Pmi,
}

#[derive(Debug)]
pub(crate) struct Launcher {
    kind: Kind,
    /// The number of ranks that it announces.
    size: usize,
    /// Its program on this node.
    program: Option<PathBuf>,
}

impl Launcher {
    pub(crate) fn detect() -> Self {
        let programs = ancestors().filter_map(|process| fs::read_link(format!("/proc/{process}/exe")).ok());
        Self::judge(&|name| env::var(name).ok().filter(|value| !value.is_empty()), programs)
    }

    fn judge(variable: &dyn Fn(&str) -> Option<String>, mut programs: impl Iterator<Item = PathBuf>) -> Self {
        let has = |name| variable(name).is_some();
        let size = |name| variable(name)?.trim().parse::<usize>().ok();
        let is_orte = has("OMPI_MCA_orte_launch") && !has("OMPI_VERSION");
        let slurm = Kind::Slurm { has_pmix: has("PMIX_RANK"), has_pmi: has("PMI_FD") };
        let announced: [(_, _, &[&str]); 6] = [
            (Kind::Foreign("unicomm's own launcher"), size("UNICOMM_JOB_SIZE"), &[]),
            (
                if is_orte { Kind::Orte } else { Kind::Prrte },
                size("OMPI_COMM_WORLD_SIZE"),
                &["orterun", "orted", "prte", "prted", "prterun"],
            ),
            // With a port in place of a descriptor, hydra announces only the ranks of this node.
            (
                Kind::Hydra,
                size("MPI_LOCALNRANKS").map(|here| size("PMI_SIZE").unwrap_or(here)),
                &["hydra_pmi_proxy"],
            ),
            (Kind::Foreign("torchrun"), size("WORLD_SIZE").filter(|&size| size > 1 && has("RANK")), &[]),
            (slurm, size("SLURM_STEP_NUM_TASKS"), &[]),
            (Kind::Pmi, size("PMI_SIZE"), &[]),
        ];
        let present = || announced.iter().filter_map(|&(kind, size, names)| Some((kind, size?, names)));
        // Launchers nest and pass each other's variables on, so the nearest ancestor decides.
        let nearest = programs.find_map(|program| {
            let name = program.file_name()?.to_str()?;
            let (kind, size, _) = present().find(|(_, _, names)| names.contains(&name))?;
            Some(Self { kind, size, program: Some(program) })
        });
        let (kind, size, _) = present().next().unwrap_or((Kind::None, 1, &[]));
        nearest.filter(|_| !has("UNICOMM_JOB_SIZE")).unwrap_or(Self { kind, size, program: None })
    }

    pub(super) fn prefers_mpich(&self) -> bool {
        matches!(self.kind, Kind::Hydra | Kind::Pmi | Kind::Slurm { has_pmix: false, .. })
    }

    /// Where the installation that the launcher comes from keeps its libraries.
    pub(super) fn library_directories(&self) -> Vec<PathBuf> {
        let Some(prefix) = self.program.as_ref().and_then(|program| program.parent()?.parent()) else {
            return Vec::new();
        };
        let debian = format!("lib/{}-linux-gnu", env::consts::ARCH);
        ["lib", "lib64", "lib/release", &debian].map(|name| prefix.join(name)).into()
    }

    /// Refuses a library that is known not to start under this launcher.
    pub(crate) fn admit(&self, api: &Api) -> Result<()> {
        if self.suits(api.abi, &api.version) {
            Ok(())
        } else {
            Err(self.mismatch(api, "cannot join its job"))
        }
    }

    /// Refuses a library that has started, but has not found the other ranks.
    pub(crate) fn confirm(&self, api: &Api, size: usize) -> Result<()> {
        if size > 1 || self.size <= 1 { Ok(()) } else { Err(self.mismatch(api, "has made it a job of one")) }
    }

    fn suits(&self, abi: Abi, version: &str) -> bool {
        let major =
            version.strip_prefix("Open MPI v").and_then(|rest| rest.split('.').next()?.parse::<u32>().ok());
        let is_open_mpi = abi == Abi::OpenMpi || major.is_some();
        match self.kind {
            Kind::Orte => is_open_mpi && major != Some(5) && major != Some(6),
            Kind::Prrte => is_open_mpi && major.is_none_or(|major| major >= 5),
            Kind::Hydra => !is_open_mpi,
            Kind::Slurm { has_pmix: false, has_pmi } if is_open_mpi => {
                has_pmi && major.is_none_or(|major| major < 5)
            }
            Kind::Foreign(_) => self.size == 1,
            Kind::None | Kind::Slurm { .. } | Kind::Pmi => true,
        }
    }

    fn mismatch(&self, api: &Api, outcome: &str) -> Error {
        let advice = match self.kind {
            Kind::Foreign(_) => {
                "use the library's mpiexec, or start unicomm without MPI (UNICOMM_BOOTSTRAP=local, or tcp \
                 under torchrun)"
            }
            Kind::Slurm { .. } => "give srun the --mpi that the library was built for, or set UNICOMM_LIBMPI",
            _ => "use the library's own mpiexec, or set UNICOMM_LIBMPI to the launcher's library",
        };
        Error::startup(format!(
            "the MPI library does not belong to the launcher: {self} started this process in a job of {}, \
             but {api} {outcome}; {advice}",
            self.size
        ))
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.kind {
            Kind::None => "no launcher",
            Kind::Orte => "mpirun of Open MPI 4 or older",
            Kind::Prrte => "mpirun of Open MPI 5 or newer",
            Kind::Hydra => "hydra",
            Kind::Slurm { has_pmix: true, .. } => "srun with PMIx",
            Kind::Slurm { has_pmi: true, .. } => "srun with PMI",
            Kind::Slurm { .. } => "srun with neither PMIx nor PMI",
            Kind::Foreign(name) => name,
            Kind::Pmi => "a launcher that sets PMI_SIZE",
        })?;
        self.program.iter().try_for_each(|program| write!(f, " ({})", program.display()))
    }
}

fn ancestors() -> impl Iterator<Item = u32> {
    let parent = |process: &u32| {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("PPid:"))?
            .trim()
            .parse()
            .ok()
    };
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent).take(64)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(variables: &str, programs: &[&str]) -> Launcher {
        let variable = |name: &str| {
            variables
                .split(' ')
                .find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))
                .map(str::to_owned)
        };
        Launcher::judge(&variable, programs.iter().map(PathBuf::from))
    }

    #[test]
    fn the_nearest_of_nested_launchers_decides() {
        let all = "OMPI_COMM_WORLD_SIZE=2 MPI_LOCALNRANKS=3 PMI_SIZE=6 SLURM_STEP_NUM_TASKS=4";
        let inner = judge(all, &["/bin/sh", "/opt/mpich/bin/hydra_pmi_proxy", "/usr/bin/prted"]);
        assert_eq!((inner.kind, inner.size), (Kind::Hydra, 6));
        assert_eq!(inner.library_directories()[0], PathBuf::from("/opt/mpich/lib"));
        assert_eq!(judge(all, &["/usr/bin/prted", "/usr/bin/hydra_pmi_proxy"]).size, 2);
        assert_eq!(judge("", &["/usr/bin/prted"]).kind, Kind::None);
    }

    #[test]
    fn each_launcher_admits_its_own_libraries() {
        let libraries = [
            (Abi::OpenMpi, "Open MPI v4.1.4"),
            (Abi::OpenMpi, "Open MPI v5.0.11"),
            (Abi::Mpich, "MPICH Version: 4.0.2"),
            (Abi::Standard, "MPICH Version: 5.0.2"),
        ];
        for (variables, expected) in [
            ("", [true; 4]),
            ("OMPI_COMM_WORLD_SIZE=2 OMPI_MCA_orte_launch=1", [true, false, false, false]),
            ("OMPI_COMM_WORLD_SIZE=2 OMPI_VERSION=5.0.11", [false, true, false, false]),
            ("MPI_LOCALNRANKS=2 PMI_SIZE=2", [false, false, true, true]),
            ("SLURM_STEP_NUM_TASKS=2 PMI_FD=5", [true, false, true, true]),
            ("UNICOMM_JOB_SIZE=2", [false; 4]),
            ("RANK=0 WORLD_SIZE=2", [false; 4]),
        ] {
            let launcher = judge(variables, &[]);
            assert_eq!(libraries.map(|(abi, version)| launcher.suits(abi, version)), expected, "{variables}");
        }
    }
}
