//! Which launcher started this process, and which libraries belong to it.
//!
//! With another launcher's library, `MPI_Init` either aborts or makes each rank a job of its own. The
//! pairings that are known to fail are refused before it, and the rest by the size of the job after it.

use std::path::PathBuf;
use std::{env, fmt};

use comm_backend::launchers::{self, Announcement, Environment};
use comm_core::{Error, Result};

use crate::raw::{Abi, Api};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    None,
    /// The `mpirun` of Open MPI up to 4.
    Orte,
    /// The `mpirun` of Open MPI from 5, or its `prterun`.
    Prrte,
    Hydra,
    Slurm {
        has_pmix: bool,
        has_pmi: bool,
    },
    /// One that no MPI library can speak to.
    Foreign(&'static str),
    /// Some other, such as Cray's or Flux, by its name in the table.
    Other(&'static str),
}

impl Kind {
    fn of(announced: &Announcement<'_>, environment: &Environment) -> Self {
        let has = |name| environment.has(name);
        match *announced.launcher {
            launchers::LOCAL => Self::Foreign("unicomm's own launcher"),
            launchers::TORCHRUN => Self::Foreign("torchrun"),
            launchers::PYTORCH_JOB => Self::Foreign("a PyTorchJob"),
            launchers::OPEN_MPI if has("OMPI_MCA_orte_launch") && !has("OMPI_VERSION") => Self::Orte,
            launchers::OPEN_MPI => Self::Prrte,
            launchers::PMIX if has("PRTE_LAUNCHED") => Self::Prrte,
            launchers::HYDRA => Self::Hydra,
            launchers::SLURM => Self::Slurm { has_pmix: has("PMIX_RANK"), has_pmi: has("PMI_FD") },
            _ => Self::Other(announced.launcher.name),
        }
    }

    /// The names of the program that starts its ranks on a node.
    fn programs(self) -> &'static [&'static str] {
        match self {
            Self::Orte | Self::Prrte => &["orterun", "orted", "prte", "prted", "prterun"],
            Self::Hydra => &["hydra_pmi_proxy"],
            _ => &[],
        }
    }
}

#[derive(Debug)]
pub(crate) struct Launcher {
    kind: Kind,
    /// Whether it has shown that the job has no other rank.
    is_alone: bool,
    /// Whether it gives no size, and no rank but 0.
    may_be_alone: bool,
    /// The variables that say so, with their values.
    variables: String,
    /// Its program on this node.
    program: Option<PathBuf>,
}

impl Launcher {
    pub(crate) fn detect() -> Self {
        Self::judge(&Environment::current())
    }

    fn judge(environment: &Environment) -> Self {
        let found = launchers::ALL.into_iter().filter_map(|known| environment.find(known));
        // A stale WORLD_SIZE of 1 says nothing about the launcher, nor does a step of one that Cray's runs in.
        let has_cray_peers = [&launchers::PALS, &launchers::APRUN, &launchers::PMI]
            .into_iter()
            .any(|known| environment.find(known).is_some_and(|it| !it.is_alone()));
        let found = found.filter(|it| match *it.launcher {
            launchers::TORCHRUN => !it.is_alone(),
            launchers::SLURM => !it.is_alone() || !has_cray_peers,
            _ => true,
        });
        let found = Vec::from_iter(found.map(|announced| (Kind::of(&announced, environment), announced)));
        // Launchers nest and pass each other's variables on, so the nearest ancestor decides.
        let nearest = environment.ancestors().iter().find_map(|process| {
            let name = process.program.as_ref()?.file_name()?.to_str()?;
            Some((*found.iter().find(|(kind, _)| kind.programs().contains(&name))?, process.program.clone()))
        });
        let nearest = nearest.filter(|_| environment.find(&launchers::LOCAL).is_none());
        let Some(((kind, announced), program)) = nearest.or(found.first().map(|&first| (first, None))) else {
            return Self {
                kind: Kind::None,
                is_alone: true,
                may_be_alone: true,
                variables: String::new(),
                program: None,
            };
        };
        // A job of one in a wider job is still one rank of that.
        let wider = environment.torch_job().filter(|_| *announced.launcher != launchers::LOCAL);
        let may_be_alone = announced.size.is_none() && announced.may_be_first() && wider.is_none();
        let (kind, announced) = match wider {
            Some(wider) if announced.is_alone() => (Kind::of(&wider, environment), wider),
            _ => (kind, announced),
        };
        // With a port, hydra gives the rank under another name, and counts only the ranks of this node.
        let is_alone = announced.is_alone()
            && (kind != Kind::Hydra || environment.get("PMI_ID").is_none_or(|id| id == "0"));
        Self { kind, is_alone, may_be_alone, variables: announced.to_string(), program }
    }

    pub(super) fn prefers_mpich(&self) -> bool {
        let is_pmi = |name| ![launchers::PMIX.name, launchers::JSRUN.name].contains(&name);
        matches!(self.kind, Kind::Hydra | Kind::Slurm { has_pmix: false, .. })
            || matches!(self.kind, Kind::Other(name) if is_pmi(name))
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
        if size > 1 || self.allows_job_of_one(api.abi, &api.version) {
            Ok(())
        } else {
            Err(self.mismatch(api, "has made it a job of one"))
        }
    }

    /// Where the launcher gives no size, only a library that is known to ask it can be believed.
    fn allows_job_of_one(&self, abi: Abi, version: &str) -> bool {
        let asks_launcher = match self.kind {
            Kind::Prrte => true,
            Kind::Other(name) if name == launchers::PMIX.name => abi == Abi::OpenMpi,
            _ => version.contains("CRAY MPICH"),
        };
        self.is_alone || self.may_be_alone && asks_launcher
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
            Kind::Foreign(_) => self.is_alone,
            Kind::None | Kind::Slurm { .. } | Kind::Other(_) => true,
        }
    }

    fn mismatch(&self, api: &Api, outcome: &str) -> Error {
        let advice = match self.kind {
            Kind::Foreign(_) => {
                "use the library's mpiexec, or start without MPI: unset UNICOMM_BOOTSTRAP and UNICOMM_LINK"
            }
            Kind::Slurm { .. } => "give srun the --mpi that the library was built for, or set UNICOMM_LIBMPI",
            _ => "use the library's own mpiexec, or set UNICOMM_LIBMPI to the launcher's library",
        };
        Error::startup(format!(
            "the MPI library does not belong to the launcher: {self} started this process with {}, \
             but {api} {outcome}; {advice}",
            self.variables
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
            Kind::Other(name) => return write!(f, "the launcher `{name}`"),
        })?;
        self.program.iter().try_for_each(|program| write!(f, " ({})", program.display()))
    }
}

#[cfg(test)]
mod tests {
    use comm_backend::launchers::{Process, Variables};

    use super::*;

    fn judge(variables: &str, programs: &[&str]) -> Launcher {
        let process = |path: &&str| Process { program: Some(path.into()), ..Process::default() };
        Launcher::judge(&Environment::new(Variables::split(variables, ' '), programs.iter().map(process)))
    }

    #[test]
    fn a_job_of_one_is_believed_only_if_the_launcher_agrees() {
        let libraries = [
            (Abi::OpenMpi, "Open MPI v5.0.11"),
            (Abi::Mpich, "MPICH Version: 4.0.2"),
            (Abi::Mpich, "MPI VERSION : CRAY MPICH version 8.1.25.17"),
        ];
        for (variables, expected) in [
            ("", [true; 3]),
            ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 PALS_RANKID=0", [true; 3]),
            ("FLUX_TASK_RANK=0 FLUX_JOB_SIZE=4", [false; 3]),
            ("JSM_NAMESPACE_RANK=0 JSM_NAMESPACE_SIZE=2", [false; 3]),
            ("PALS_RANKID=0", [false, false, true]),
            ("PALS_RANKID=3", [false; 3]),
            ("SLURM_STEP_NUM_TASKS=1 PALS_RANKID=3", [false; 3]),
            ("ALPS_APP_PE=1", [false; 3]),
            ("PET_NNODES=2", [false; 3]),
            ("PMIX_RANK=0", [true, false, false]),
            ("PMIX_RANK=1", [false; 3]),
            ("PMIX_RANK=0 PRTE_LAUNCHED=1", [true, false, false]),
            ("OMPI_COMM_WORLD_SIZE=1 RANK=0 WORLD_SIZE=2", [false; 3]),
            ("MPI_LOCALNRANKS=1 PMI_ID=1", [false; 3]),
        ] {
            let launcher = judge(variables, &[]);
            let is_believed =
                |(abi, version)| launcher.suits(abi, version) && launcher.allows_job_of_one(abi, version);
            assert_eq!(libraries.map(is_believed), expected, "{variables}");
        }
    }

    #[test]
    fn the_nearest_of_nested_launchers_decides() {
        let all = "OMPI_COMM_WORLD_SIZE=2 MPI_LOCALNRANKS=3 PMI_SIZE=6 SLURM_STEP_NUM_TASKS=4";
        let inner = judge(all, &["/bin/sh", "/opt/mpich/bin/hydra_pmi_proxy", "/usr/bin/prted"]);
        assert_eq!((inner.kind, &*inner.variables), (Kind::Hydra, "PMI_SIZE=6"));
        assert_eq!(inner.library_directories()[0], PathBuf::from("/opt/mpich/lib"));
        assert_eq!(judge(all, &["/usr/bin/prted", "/usr/bin/hydra_pmi_proxy"]).kind, Kind::Prrte);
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
