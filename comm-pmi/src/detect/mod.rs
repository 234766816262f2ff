//! Works out which launcher started this process.
//!
//! Launchers nest, and each passes on the variables of those around it. docs/launching.md has the order.

#[cfg(test)]
mod tests;

use std::fmt;

use comm_backend::launchers::{
    APRUN, Announcement, Environment, FLUX, JSRUN, Known, OPEN_MPI, PALS, PMI, PMIX, SLURM, TORCHRUN,
};
use comm_core::internal::{Bootstrap, Settings};
use comm_core::{BootstrapChoice, Error, Result};

use crate::client::wire;
use crate::{local, single, tcp};

/// The launchers whose variables still show a job when they offer neither PMIx nor PMI.
const ANNOUNCERS: [&Known; 6] = [&OPEN_MPI, &FLUX, &JSRUN, &PALS, &APRUN, &PMI];

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Nothing did: this is the only rank.
    None,
    /// unicomm's own launcher.
    Local,
    /// One that only sets variables, such as torchrun or `srun --mpi=none`. Its ranks meet by TCP.
    Tcp(&'static Known),
    /// One that serves PMIx.
    Pmix,
    /// One that serves the PMI wire protocol.
    Pmi,
}

/// Everything that detection looks at.
struct Evidence<'a> {
    environment: Environment,
    settings: &'a Settings,
    is_local_rank: bool,
    has_pmi_descriptor: bool,
}

impl Launcher {
    /// Looks at this process's surroundings. It loads nothing and contacts nobody.
    pub fn detect(settings: &Settings) -> Result<Self> {
        Evidence::gather(settings).judge()
    }

    /// Joins the job that this launcher started.
    pub fn connect(self, settings: &Settings) -> Result<Box<dyn Bootstrap>> {
        let bootstrap: Box<dyn Bootstrap> = match self {
            Self::None => return Ok(Box::new(single::Single::new())),
            Self::Local => return Ok(Box::new(local::connect(settings)?)),
            Self::Tcp(launcher) => return Ok(Box::new(tcp::join(launcher, settings)?)),
            Self::Pmi => Box::new(wire::connect(settings)?),
            #[cfg(feature = "pmix")]
            Self::Pmix => Box::new(crate::client::pmix::connect(settings)?),
            #[cfg(not(feature = "pmix"))]
            Self::Pmix => {
                return Err(Error::startup(
                    "this job starts through PMIx, but the program was built without the feature `pmix`; \
                     enable it, or use another launcher",
                ));
            }
        };
        // Under some launchers only the server knows that the job has one rank.
        if bootstrap.size() == 1
            && settings.bootstrap == BootstrapChoice::Auto
            && let Some(wider) = Evidence::gather(settings).torch_job()?
        {
            bootstrap.finalize()?;
            return wider.connect(settings);
        }
        Ok(bootstrap)
    }

    /// The variables that this launcher sets anew for each rank.
    fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Tcp(_) => &["TORCHELASTIC_RUN_ID", "RANK"],
            Self::Pmi => &["PMI_FD", "PMI_RANK", "PMI_PORT", "PMI_ID"],
            Self::Pmix => &["PMIX_NAMESPACE", "PMIX_RANK"],
            Self::None | Self::Local => &[],
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Local => "local",
            Self::Tcp(launcher) => launcher.name,
            Self::Pmix => "pmix",
            Self::Pmi => "pmi",
        })
    }
}

impl<'a> Evidence<'a> {
    fn gather(settings: &'a Settings) -> Self {
        let environment = Environment::current();
        // The descriptor of a variable that is left over may be open for something else.
        let has_pmi_descriptor = environment.has("PMI_FD") && wire::has_descriptor();
        Self { environment, settings, is_local_rank: local::is_rank(), has_pmi_descriptor }
    }

    fn judge(&self) -> Result<Launcher> {
        match self.settings.bootstrap {
            BootstrapChoice::Auto | BootstrapChoice::Local if self.is_local_rank => Ok(Launcher::Local),
            BootstrapChoice::Auto => self.automatically(),
            BootstrapChoice::Local => Ok(Launcher::None),
            _ if self.is_local_rank => Err(Error::setting(
                "UNICOMM_BOOTSTRAP",
                "it asks for an outside launcher, but unicomm's own started this rank; unset it, or set `local`",
            )),
            BootstrapChoice::Mpi => Err(Error::setting(
                "UNICOMM_BOOTSTRAP",
                "`mpi` needs a program that is built on the crate unicomm with its feature `mpi`; unset it",
            )),
            BootstrapChoice::Pmix => Ok(Launcher::Pmix),
            BootstrapChoice::Pmi => Ok(Launcher::Pmi),
            _ if self.has("RANK") && self.has("WORLD_SIZE") => Ok(Launcher::Tcp(&TORCHRUN)),
            _ if self.find(&SLURM).is_some() => Ok(Launcher::Tcp(&SLURM)),
            _ => self.by_variables()?.ok_or_else(|| {
                Error::setting(
                    "UNICOMM_BOOTSTRAP",
                    "`tcp` needs torchrun's RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or the \
                     SLURM_STEP_NUM_TASKS of an srun step, and found neither; set them, or unset it",
                )
            }),
        }
    }

    fn automatically(&self) -> Result<Launcher> {
        // A stale WORLD_SIZE of 1 must not turn another launcher's ranks into jobs of one.
        let torch_has_peers = self.has("RANK") && self.find(&TORCHRUN).is_some_and(|it| !it.is_alone());
        let has_agent = self.has("TORCHELASTIC_RUN_ID");
        let candidates = [
            (Launcher::Tcp(&TORCHRUN), has_agent && torch_has_peers),
            (Launcher::Pmi, self.has_pmi_descriptor || self.has("PMI_PORT") && self.has("PMI_ID")),
            (Launcher::Pmix, self.find(&PMIX).is_some()),
        ];
        let candidates = Vec::from_iter(candidates.into_iter().filter(|found| found.1).map(|found| found.0));
        match self.innermost(&candidates) {
            Some(nearest) if self.serves_one_rank(nearest) => Ok(self.torch_job()?.unwrap_or(nearest)),
            Some(nearest) => Ok(nearest),
            None if torch_has_peers => Ok(Launcher::Tcp(&TORCHRUN)),
            // Connecting says what is wrong with the descriptor.
            None if self.has("PMI_FD") => Ok(Launcher::Pmi),
            None => {
                let alone =
                    if has_agent && self.has("RANK") { Launcher::Tcp(&TORCHRUN) } else { Launcher::None };
                Ok(self.by_variables()?.unwrap_or(alone))
            }
        }
    }

    /// The job of several ranks that the variables show, where no launcher serves a store.
    fn by_variables(&self) -> Result<Option<Launcher>> {
        let step = self.find(&SLURM).filter(|step| !step.is_alone());
        // Slurm's plugins set other launchers' variables too. A job of another size is not the step.
        let is_another = |other: &Announcement<'_>| {
            !other.is_alone() && step.is_none_or(|step| ![step.size(), Some(1), None].contains(&other.size()))
        };
        if let Some(other) = ANNOUNCERS.into_iter().filter_map(|known| self.find(known)).find(is_another) {
            return self.join_or_refuse(other).map(Some);
        } else if step.is_some() {
            return Ok(Some(Launcher::Tcp(&SLURM)));
        }
        let rank = self.environment.get("SLURM_PROCID").filter(|&rank| rank != "0");
        let traces = [("SLURM_PROCID", rank), ("PMI_PORT", self.environment.get("PMI_PORT"))];
        match traces.into_iter().find_map(|(name, value)| Some(format!("{name}={}", value?.escape_debug()))) {
            Some(trace) => Err(unusable(trace)),
            None => self.torch_job(),
        }
    }

    fn torch_job(&self) -> Result<Option<Launcher>> {
        self.environment.torch_job().map(|announced| self.join_or_refuse(announced)).transpose()
    }

    fn join_or_refuse(&self, announced: Announcement<'_>) -> Result<Launcher> {
        let can_join = tcp::can_join(announced.launcher, &self.environment, self.settings);
        if can_join { Ok(Launcher::Tcp(announced.launcher)) } else { Err(unusable(announced)) }
    }

    /// Whether the variables show that the job of a launcher with a store has one rank.
    fn serves_one_rank(&self, launcher: Launcher) -> bool {
        let is_slurms =
            self.environment.get("PMIX_NAMESPACE").is_some_and(|it| it.starts_with("slurm.pmix."));
        let announcer = match launcher {
            Launcher::Pmi => &PMI,
            Launcher::Pmix if is_slurms => &SLURM,
            _ => return false,
        };
        self.find(announcer).is_some_and(|announced| announced.is_alone())
    }

    /// A launcher does not itself have the variables that it gives its ranks. So, going upwards, the
    /// nearest launcher is the first whose variables change. Failing that, it is the first candidate.
    fn innermost(&self, candidates: &[Launcher]) -> Option<Launcher> {
        let ancestors = if candidates.len() > 1 { self.environment.ancestors() } else { &[] };
        let nearest = ancestors.iter().map_while(|process| process.variables.as_ref()).find_map(|theirs| {
            let differs = |name: &&str| theirs.get(name) != self.environment.get(name);
            candidates.iter().copied().find(|launcher| launcher.markers().iter().any(differs))
        });
        nearest.or(candidates.first().copied())
    }

    fn find(&self, launcher: &'static Known) -> Option<Announcement<'_>> {
        self.environment.find(launcher)
    }

    fn has(&self, name: &str) -> bool {
        self.environment.has(name)
    }
}

fn unusable(variables: impl fmt::Display) -> Error {
    Error::startup(format!(
        "{variables} says that a launcher started this process as a rank of a job, but there is no way to \
         reach the other ranks. Have the launcher serve PMIx or PMI, or set UNICOMM_BOOTSTRAP=mpi to start \
         through its MPI library, or give each rank RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. If the \
         variables are left over from an outer job, unset them"
    ))
}
