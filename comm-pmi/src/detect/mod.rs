//! Works out which launcher started this process.
//!
//! Launchers nest, and each passes on the variables of those around it. docs/launching.md has the order.

#[cfg(test)]
mod tests;

use std::{fmt, fs};

use comm_core::internal::{Bootstrap, Settings};
use comm_core::{BootstrapChoice, Error, Result};

use crate::client::wire;
use crate::{ancestors, local, single, tcp, variables};

/// The job sizes that launchers announce, whether or not they offer a way to reach the other ranks.
const ANNOUNCED_SIZES: [&str; 2] = ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE"];

/// What started this process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Launcher {
    /// Nothing did: this is the only rank.
    None,
    /// unicomm's own launcher.
    Local,
    /// torchrun, or something that sets its variables.
    Torchrun,
    /// `srun`, with neither PMIx nor PMI.
    Slurm,
    /// One that serves PMIx.
    Pmix,
    /// One that serves the PMI wire protocol.
    Pmi,
}

/// The variables of one process.
type Variables<'a> = Box<dyn Fn(&str) -> Option<String> + 'a>;

/// Everything that detection looks at.
struct Evidence<'a> {
    variables: Variables<'a>,
    is_local_rank: bool,
    has_pmi_descriptor: bool,
    /// The variables that each ancestor started with, from the parent upwards.
    ancestors: Box<dyn Iterator<Item = Variables<'a>> + 'a>,
}

impl Launcher {
    /// Looks at this process's surroundings. It loads nothing and contacts nobody.
    pub fn detect(settings: &Settings) -> Result<Self> {
        let evidence = Evidence {
            variables: Box::new(variables::value),
            is_local_rank: local::is_rank(),
            has_pmi_descriptor: wire::has_descriptor(),
            ancestors: Box::new(
                std::iter::once_with(ancestors::of_this_process).flatten().map_while(variables_of),
            ),
        };
        evidence.judge(settings.bootstrap)
    }

    /// Joins the job that this launcher started.
    pub fn connect(self, settings: &Settings) -> Result<Box<dyn Bootstrap>> {
        Ok(match self {
            Self::None => Box::new(single::Single::new()),
            Self::Local => Box::new(local::connect(settings)?),
            Self::Torchrun => Box::new(tcp::from_torchrun(settings)?),
            Self::Slurm => Box::new(tcp::from_slurm(settings)?),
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
        })
    }

    /// The variables that this launcher sets anew for each rank.
    fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Torchrun => &["TORCHELASTIC_RUN_ID", "RANK"],
            Self::Pmi => &["PMI_FD", "PMI_RANK", "PMI_PORT", "PMI_ID"],
            Self::Pmix => &["PMIX_NAMESPACE", "PMIX_RANK"],
            Self::None | Self::Local | Self::Slurm => &[],
        }
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::None => "none",
            Self::Local => "local",
            Self::Torchrun => "torchrun",
            Self::Slurm => "slurm",
            Self::Pmix => "pmix",
            Self::Pmi => "pmi",
        })
    }
}

impl Evidence<'_> {
    fn judge(self, choice: BootstrapChoice) -> Result<Launcher> {
        match choice {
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
            BootstrapChoice::Tcp if self.has("RANK") && self.has("WORLD_SIZE") => Ok(Launcher::Torchrun),
            BootstrapChoice::Tcp if self.has("SLURM_STEP_NUM_TASKS") => Ok(Launcher::Slurm),
            _ => Err(Error::setting(
                "UNICOMM_BOOTSTRAP",
                "`tcp` needs torchrun's RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, or the \
                 SLURM_STEP_NUM_TASKS of an srun step, and found neither; set them, or unset it",
            )),
        }
    }

    fn automatically(mut self) -> Result<Launcher> {
        // A stale WORLD_SIZE of 1 must not turn another launcher's ranks into jobs of one.
        let torch_has_peers =
            self.has("RANK") && self.has("WORLD_SIZE") && !self.is_alone("RANK", "WORLD_SIZE");
        let has_agent = self.has("TORCHELASTIC_RUN_ID");
        let has_pmix = (self.has("PMIX_NAMESPACE") || self.has("PMIX_RANK")) && !self.has_outer_steps_pmix();
        let candidates = [
            (Launcher::Torchrun, has_agent && torch_has_peers),
            (Launcher::Pmi, self.has_pmi_descriptor || self.has("PMI_PORT") && self.has("PMI_ID")),
            (Launcher::Pmix, has_pmix),
        ];
        let candidates: Vec<_> =
            candidates.into_iter().filter(|found| found.1).map(|found| found.0).collect();
        match candidates[..] {
            [] => {}
            [only] => return Ok(only),
            [first, ..] => return Ok(self.innermost(&candidates).unwrap_or(first)),
        }
        if torch_has_peers {
            return Ok(Launcher::Torchrun);
        }
        if self.has("PMI_FD") {
            // Connecting says what is wrong with the descriptor.
            return Ok(Launcher::Pmi);
        }

        // A batch script has SLURM_NTASKS and SLURM_PROCID too, but no step.
        let step = self.get("SLURM_STEP_NUM_TASKS");
        let size = step.as_deref().unwrap_or("1");
        for name in ANNOUNCED_SIZES {
            if self.get(name).is_some_and(|announced| announced != size && announced != "1") {
                return Err(self.unusable(name));
            }
        }
        if step.is_some() && !self.is_alone("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") {
            return Ok(Launcher::Slurm);
        }
        let traces = [
            ("SLURM_PROCID", self.get("SLURM_PROCID").is_some_and(|rank| rank != "0")),
            ("PMI_RANK", self.has("PMI_RANK") && !self.is_alone("PMI_RANK", "PMI_SIZE")),
            ("PMI_PORT", self.has("PMI_PORT")),
            ("WORLD_SIZE", self.has("MASTER_ADDR") && self.get("WORLD_SIZE").is_some_and(|size| size != "1")),
        ];
        match traces.into_iter().find(|trace| trace.1) {
            Some((name, _)) => Err(self.unusable(name)),
            None if has_agent && self.has("RANK") => Ok(Launcher::Torchrun),
            None => Ok(Launcher::None),
        }
    }

    /// `srun` passes its caller's variables on, so a step without PMIx has those of the step that started
    /// it, such as an interactive shell. Slurm names a namespace after its job and step.
    fn has_outer_steps_pmix(&self) -> bool {
        let names = ["PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_STEP_NUM_TASKS"];
        let [Some(namespace), Some(job), Some(step), Some(_)] = names.map(|name| self.get(name)) else {
            return false;
        };
        // Another job's id proves nothing: the parts of a heterogeneous job share the first's namespace.
        namespace.strip_prefix(&format!("slurm.pmix.{job}.")).is_some_and(|owner| owner != step)
    }

    /// A launcher does not itself have the variables that it gives its ranks. So, going upwards, the
    /// nearest launcher is the first whose variables change.
    fn innermost(&mut self, candidates: &[Launcher]) -> Option<Launcher> {
        let own = &self.variables;
        self.ancestors.find_map(|theirs| {
            let changed =
                |launcher: &Launcher| launcher.markers().iter().any(|name| theirs(name) != own(name));
            candidates.iter().copied().find(changed)
        })
    }

    fn unusable(&self, name: &str) -> Error {
        Error::startup(format!(
            "{name}={} says that a launcher started this process as one of several ranks, but there is no \
             way to reach the others: that needs PMIX_RANK, PMI_FD, RANK with WORLD_SIZE, or an srun step. \
             If the variable is left over from an outer job, unset it or set UNICOMM_BOOTSTRAP=local",
            self.get(name).unwrap_or_default().escape_debug()
        ))
    }

    fn is_alone(&self, rank: &str, size: &str) -> bool {
        self.get(size).is_some_and(|size| size == "1") && self.get(rank).is_none_or(|rank| rank == "0")
    }

    fn get(&self, name: &str) -> Option<String> {
        (self.variables)(name)
    }

    fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }
}

fn variables_of(process: u32) -> Option<Variables<'static>> {
    let block = String::from_utf8_lossy(&fs::read(format!("/proc/{process}/environ")).ok()?).into_owned();
    Some(Box::new(move |name| {
        let value = block.split('\0').find_map(|pair| pair.strip_prefix(name)?.strip_prefix('='))?.trim();
        (!value.is_empty()).then(|| value.to_owned())
    }))
}
