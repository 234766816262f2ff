//! The launchers that unicomm knows, and what their variables say about this process.
//!
//! Start-up through a launcher and start-up through MPI both read this table, so that neither takes a rank
//! of a larger job for a job of one.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fmt, fs};

/// The variables that a launcher gives its ranks.
#[derive(Debug, PartialEq, Eq)]
pub struct Known {
    /// One word for it.
    pub name: &'static str,
    /// Any of these shows that it started the process.
    pub marks: &'static [&'static str],
    /// Holds the rank.
    pub rank: &'static str,
    /// The first of these that is set holds the size of the job.
    pub sizes: &'static [&'static str],
    /// Holds the number of nodes.
    pub nodes: Option<&'static str>,
    /// Holds a name that tells the job from others.
    pub job: Option<&'static str>,
}

const fn known(
    name: &'static str,
    marks: &'static [&'static str],
    rank: &'static str,
    sizes: &'static [&'static str],
) -> Known {
    Known { name, marks, rank, sizes, nodes: None, job: None }
}

/// PALS and ALPS announce no size of their own. Slurm and Flux set their variables too, for Cray's MPI.
const CRAY_SIZES: &[&str] = &["PMI_SIZE", "FLUX_JOB_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"];

/// unicomm's own launcher.
pub const LOCAL: Known = known("local", &["UNICOMM_JOB_SIZE"], "UNICOMM_JOB_RANK", &["UNICOMM_JOB_SIZE"]);
/// Open MPI's `mpirun`.
pub const OPEN_MPI: Known =
    known("mpirun", &["OMPI_COMM_WORLD_SIZE"], "OMPI_COMM_WORLD_RANK", &["OMPI_COMM_WORLD_SIZE"]);
/// MPICH's `mpiexec`. With a port in place of a descriptor, it announces only the ranks of this node.
pub const HYDRA: Known = known("hydra", &["MPI_LOCALNRANKS"], "PMI_RANK", &["PMI_SIZE", "MPI_LOCALNRANKS"]);
/// torchrun, or anything that sets its variables.
pub const TORCHRUN: Known = known("torchrun", &["WORLD_SIZE"], "RANK", &["WORLD_SIZE"]);
/// A step of `srun`. A batch script has `SLURM_PROCID` too, but no step.
pub const SLURM: Known = Known {
    nodes: Some("SLURM_STEP_NUM_NODES"),
    job: Some("SLURM_JOB_ID"),
    ..known("slurm", &["SLURM_STEP_NUM_TASKS"], "SLURM_PROCID", &["SLURM_STEP_NUM_TASKS"])
};
/// `flux run`.
pub const FLUX: Known = Known {
    nodes: Some("FLUX_JOB_NNODES"),
    job: Some("FLUX_JOB_ID"),
    ..known("flux", &["FLUX_TASK_RANK", "FLUX_JOB_SIZE"], "FLUX_TASK_RANK", &["FLUX_JOB_SIZE"])
};
/// IBM's `jsrun`.
pub const JSRUN: Known = known(
    "jsrun",
    &["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"],
    "JSM_NAMESPACE_RANK",
    &["JSM_NAMESPACE_SIZE"],
);
/// The `mpiexec` of Cray PALS.
pub const PALS: Known =
    Known { job: Some("PALS_APID"), ..known("pals", &["PALS_RANKID"], "PALS_RANKID", CRAY_SIZES) };
/// Cray's `aprun`.
pub const APRUN: Known = known("aprun", &["ALPS_APP_PE"], "ALPS_APP_PE", CRAY_SIZES);
/// Any launcher that serves PMI.
pub const PMI: Known = known("pmi", &["PMI_RANK", "PMI_SIZE"], "PMI_RANK", &["PMI_SIZE"]);
/// Any launcher that serves PMIx, such as `prterun`. Only its server knows the size.
pub const PMIX: Known = known("pmix", &["PMIX_RANK", "PMIX_NAMESPACE"], "PMIX_RANK", &[]);
/// A Kubernetes PyTorchJob whose pods run the program with no torchrun in between.
pub const PYTORCH_JOB: Known = Known {
    nodes: Some("PET_NNODES"),
    ..known("pytorchjob", &["PET_NNODES"], "PET_NODE_RANK", &["PET_NNODES"])
};

/// Every launcher. One that sets another's variables besides its own comes before that one.
pub const ALL: [&Known; 12] =
    [&LOCAL, &OPEN_MPI, &HYDRA, &TORCHRUN, &FLUX, &JSRUN, &SLURM, &PALS, &APRUN, &PMI, &PMIX, &PYTORCH_JOB];

/// What one launcher's variables say. It displays as those variables with their values.
#[derive(Clone, Copy, Debug)]
pub struct Announcement<'a> {
    /// The launcher.
    pub launcher: &'static Known,
    /// The rank, as it is written.
    pub rank: Option<&'a str>,
    /// The variable that holds the size, and its value.
    pub size: Option<(&'static str, &'a str)>,
}

impl Announcement<'_> {
    /// The size of the job, if it is given as a number.
    pub fn size(&self) -> Option<usize> {
        // torchrun's range of nodes, such as `2:2`, is a size only if it leaves no choice.
        let text = self.size?.1;
        text.split_once(':').filter(|(least, most)| least == most).map_or(text, |both| both.0).parse().ok()
    }

    /// Whether it shows that the job has no other rank.
    pub fn is_alone(&self) -> bool {
        self.size() == Some(1) && self.may_be_first()
    }

    /// Whether the rank is 0, or is not given.
    pub fn may_be_first(&self) -> bool {
        self.rank.is_none_or(|rank| rank == "0")
    }
}

impl fmt::Display for Announcement<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.rank.map(|rank| (self.launcher.rank, rank)).into_iter().chain(self.size);
        let pairs = pairs.map(|(name, value)| format!("{name}={}", value.escape_debug()));
        f.write_str(&Vec::from_iter(pairs).join(" with "))
    }
}

/// Variables by name. They are trimmed, and an empty one is absent.
#[derive(Clone, Debug, Default)]
pub struct Variables(BTreeMap<String, String>);

impl Variables {
    /// The value of one.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|value| !value.is_empty())
    }

    /// Reads `NAME=value` items with `separator` between them. The last for a name counts.
    pub fn split(text: &str, separator: char) -> Self {
        text.split(separator).filter_map(|item| item.split_once('=')).collect()
    }
}

impl<T: AsRef<str>> FromIterator<(T, T)> for Variables {
    fn from_iter<I: IntoIterator<Item = (T, T)>>(pairs: I) -> Self {
        let owned = |(name, value): (T, T)| (name.as_ref().into(), value.as_ref().trim().into());
        Self(pairs.into_iter().map(owned).collect())
    }
}

/// What `/proc` shows of a process.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// Its command line.
    pub title: String,
    /// Its executable file.
    pub program: Option<PathBuf>,
    /// The variables with which it started.
    pub variables: Option<Variables>,
}

impl Process {
    fn read(id: impl fmt::Display) -> Self {
        let text = |file| Some(String::from_utf8_lossy(&fs::read(format!("/proc/{id}/{file}")).ok()?).into());
        Self {
            title: text("cmdline").unwrap_or_default(),
            program: fs::read_link(format!("/proc/{id}/exe")).ok(),
            variables: text("environ").map(|block: String| Variables::split(&block, '\0')),
        }
    }
}

/// The ids of this process's parent, of its parent, and so on, as far as `/proc` shows them.
pub fn ancestor_ids() -> impl Iterator<Item = u32> {
    let parent = |process: &u32| {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    // The bound matters only if ids are reused during the walk.
    std::iter::successors(Some(std::os::unix::process::parent_id()), parent)
        .take_while(|&id| id != 0)
        .take(64)
}

/// The variables of a process and the processes above it, without what Slurm has passed on from another job.
#[derive(Debug)]
pub struct Environment {
    variables: Variables,
    /// The process itself, then its ancestors upwards. Most jobs never need them.
    lineage: OnceCell<Vec<Process>>,
}

impl Environment {
    /// That of this process.
    pub fn current() -> Self {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables = env::vars_os().map(|(name, value)| (text(name), text(value))).collect();
        Self { variables, lineage: OnceCell::new() }.without_left_overs()
    }

    /// That of a process which started with `variables`, below `ancestors`.
    pub fn new(variables: Variables, ancestors: impl IntoIterator<Item = Process>) -> Self {
        let own = Process { variables: Some(variables.clone()), ..Process::default() };
        let lineage = OnceCell::from(Vec::from_iter([own].into_iter().chain(ancestors)));
        Self { variables, lineage }.without_left_overs()
    }

    /// The value of a variable.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.variables.get(name)
    }

    /// Whether a variable is set.
    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The processes above this one, from its parent upwards.
    pub fn ancestors(&self) -> &[Process] {
        &self.lineage()[1..]
    }

    /// What `launcher` says, if its variables are there.
    pub fn find(&self, launcher: &'static Known) -> Option<Announcement<'_>> {
        let is_there = launcher.marks.iter().any(|name| self.has(name))
            && match *launcher {
                // The name WORLD_SIZE is too common to mean anything alone.
                TORCHRUN => self.has("RANK") || self.has("MASTER_ADDR"),
                // These variables are then torchrun's options.
                PYTORCH_JOB => !self.has("TORCHELASTIC_RUN_ID"),
                _ => true,
            };
        let size = launcher.sizes.iter().find_map(|&name| Some((name, self.get(name)?)));
        is_there.then(|| Announcement { launcher, rank: self.get(launcher.rank), size })
    }

    /// The job of several ranks that torch's variables describe. Each of its ranks is often started alone,
    /// by an `srun` or `mpirun` of its own, so it takes precedence over any launcher's job of one.
    pub fn torch_job(&self) -> Option<Announcement<'_>> {
        [&TORCHRUN, &PYTORCH_JOB].into_iter().find_map(|known| self.find(known).filter(|it| !it.is_alone()))
    }

    fn lineage(&self) -> &[Process] {
        self.lineage.get_or_init(|| {
            [Process::read("self")].into_iter().chain(ancestor_ids().map(Process::read)).collect()
        })
    }

    /// `srun` and `sbatch` pass on all of their caller's variables, those of the caller's launcher too.
    fn without_left_overs(mut self) -> Self {
        let Some(job) = self.get("SLURM_JOB_ID") else { return self };
        // The child of slurmstepd is the task or the batch script, as Slurm started it.
        let pair = self.lineage().windows(2).find(|pair| pair[1].title.starts_with("slurmstepd:"));
        let is_batch = pair.is_some_and(|pair| pair[1].title.contains(".batch]"));
        let at_start = pair.and_then(|pair| pair[0].variables.as_ref());
        let is_inherited = |names: &[&str]| {
            at_start.is_some_and(|start| names.iter().all(|name| start.get(name) == self.get(name)))
        };
        // The parts of a heterogeneous job have ids of their own, and share the first's namespace.
        let parts = self.variables.0.iter().filter(|(name, _)| {
            name.starts_with("SLURM_JOB_ID_HET_GROUP_") || name.starts_with("SLURM_JOB_ID_PACK_GROUP_")
        });
        let parts = Vec::from_iter(parts.map(|(_, id)| id.as_str()));
        let is_another_steps = |name: Option<&str>| {
            let Some((its_job, its_step)) = name.and_then(|name| name.split_once('.')) else { return false };
            let is_this_job = its_job == job || parts.contains(&job) && parts.contains(&its_job);
            !is_this_job || self.get("SLURM_STEP_ID").is_some_and(|step| step != its_step)
        };

        let pmix = ["PMIX_NAMESPACE", "PMIX_RANK"];
        let mpirun = ["OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PRTE_LAUNCHED", pmix[0], pmix[1]];
        let pmi = ["PMI_FD", "PMI_RANK", "PMI_SIZE"];
        let step = ["SLURM_STEP_NUM_TASKS", "SLURM_STEP_ID"];
        let namespace = self.get(pmix[0]).and_then(|name| name.strip_prefix("slurm.pmix."));
        let left_over: [(&[&str], bool); 4] = [
            (&pmix, is_another_steps(namespace)),
            (&mpirun, mpirun[..3].iter().any(|name| self.has(name)) && is_inherited(&mpirun)),
            (&pmi, is_another_steps(self.get("PMI_JOBID")) && self.find(&HYDRA).is_none()),
            (&step, is_batch && is_inherited(&step)),
        ];
        for name in left_over.into_iter().filter(|group| group.1).flat_map(|group| group.0) {
            self.variables.0.remove(*name);
        }
        self
    }
}
