//! The facts in the report. Their names are the keys of the JSON, so they only ever grow in number.

use std::collections::BTreeSet;
use std::{env, thread};

use comm_backend::{ReadSettings, launchers};
use comm_core::Error;
use comm_core::Simd;
use comm_core::internal::Settings;
use comm_pmi::Job;
use comm_pmi::internal::{Launcher, libraries};
use serde::Serialize;

/// Rises when a key is removed or changes its meaning.
const FORMAT_VERSION: u32 = 1;

/// What launchers tell their ranks, besides the variables in their table. None of these holds a secret.
const MORE_LAUNCHER_VARIABLES: &[&str] = &[
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "OMPI_VERSION",
    "PMIX_VERSION",
    "PMI_FD",
    "PMI_ID",
    "PMI_PORT",
    "SLURM_STEP_ID",
    "SLURM_STEP_NODELIST",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_USE_AGENT_STORE",
];

#[derive(Serialize)]
pub(super) struct Report {
    version: u32,
    pub(super) unicomm: &'static str,
    pub(super) system: String,
    /// Absent if detection failed.
    pub(super) launcher: Option<String>,
    pub(super) launcher_variables: Vec<Variable>,
    pub(super) job: Option<Layout>,
    pub(super) link: Link,
    pub(super) libraries: Vec<Library>,
    pub(super) gpu_drivers: Vec<super::gpu::Gpus>,
    pub(super) cpu: Cpu,
    pub(super) settings: Vec<Setting>,
    pub(super) warnings: Vec<String>,
    pub(super) errors: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Variable {
    pub(super) name: &'static str,
    pub(super) value: String,
}

#[derive(Serialize)]
pub(super) struct Layout {
    pub(super) id: String,
    pub(super) size: usize,
    pub(super) nodes: Vec<Node>,
}

#[derive(Serialize)]
pub(super) struct Node {
    pub(super) host: String,
    pub(super) ranks: Vec<usize>,
}

#[derive(Serialize)]
pub(super) struct Link {
    /// As `UNICOMM_LINK` spells it.
    pub(super) name: &'static str,
    pub(super) reason: String,
    /// Whether there is a job on several nodes. Otherwise it is what such a job would take.
    pub(super) needed: bool,
}

#[derive(Serialize)]
pub(super) struct Library {
    pub(super) name: &'static str,
    pub(super) path: Option<String>,
    pub(super) version: Option<String>,
    pub(super) attempts: Vec<Attempt>,
}

#[derive(Serialize)]
pub(super) struct Attempt {
    pub(super) candidate: String,
    pub(super) reason: String,
}

#[derive(Serialize)]
pub(super) struct Cpu {
    pub(super) model: Option<String>,
    /// How many this process may use.
    pub(super) allowed_cpus: usize,
    pub(super) features: Vec<&'static str>,
    /// The widest reduction kernels that it can run.
    pub(super) simd: String,
}

#[derive(Serialize)]
pub(super) struct Setting {
    pub(super) name: &'static str,
    pub(super) value: String,
    pub(super) origin: String,
}

impl Report {
    pub(super) fn gather(
        settings: &Settings,
        launcher: Option<Launcher>,
        job: Option<&Job>,
        link: Link,
        errors: &[Error],
    ) -> Self {
        let variable =
            |&name| Some(Variable { name, value: env::var_os(name)?.to_string_lossy().into_owned() });
        let mut names = BTreeSet::from_iter(MORE_LAUNCHER_VARIABLES);
        for known in launchers::ALL.into_iter().filter(|&known| *known != launchers::LOCAL) {
            names.extend(known.marks.iter().chain([&known.rank]).chain(&known.nodes).chain(&known.job));
        }
        let libraries = libraries(settings).into_iter().map(|library| Library {
            name: library.name,
            path: library.location,
            version: library.version,
            attempts: (library.attempts.into_iter())
                .map(|attempt| Attempt { candidate: attempt.candidate, reason: attempt.reason })
                .collect(),
        });
        let gpu_drivers = super::gpu::survey(settings);
        let errors =
            errors.iter().map(Error::to_string).chain(gpu_drivers.iter().filter_map(|gpus| gpus.error()));
        let errors = errors.collect();
        Self {
            version: FORMAT_VERSION,
            unicomm: env!("CARGO_PKG_VERSION"),
            system: crate::machine::system(),
            launcher: launcher.map(|launcher| launcher.to_string()),
            launcher_variables: names.into_iter().filter_map(variable).collect(),
            job: job.map(Layout::of),
            link,
            libraries: libraries.collect(),
            gpu_drivers,
            cpu: Cpu::this(),
            settings: (settings.entries())
                .map(|entry| Setting {
                    name: entry.name,
                    value: entry.value,
                    origin: entry.origin.to_string(),
                })
                .collect(),
            warnings: Settings::warnings(),
            errors,
        }
    }

    pub(super) fn json(&self) -> String {
        serde_json::to_string_pretty(self).expect("it holds only text, numbers and lists") + "\n"
    }
}

impl Layout {
    fn of(job: &Job) -> Self {
        let node = |node| Node {
            host: job.host_name(node).unwrap_or_default().to_owned(),
            ranks: job.ranks_on(node).to_vec(),
        };
        Self { id: job.id().to_owned(), size: job.size(), nodes: (0..job.node_count()).map(node).collect() }
    }
}

impl Cpu {
    fn this() -> Self {
        macro_rules! detected {
            ($test:ident: $($name:tt)*) => {
                [$(std::arch::$test!($name).then_some($name)),*].into_iter().flatten().collect()
            };
        }
        #[cfg(target_arch = "x86_64")]
        let features = detected!(is_x86_feature_detected:
            "sse4.2" "avx" "avx2" "fma" "f16c" "ermsb" "avx512f" "avx512bw" "avx512dq" "avx512vl" "avx512bf16" "avx512fp16");
        #[cfg(target_arch = "aarch64")]
        let features = detected!(is_aarch64_feature_detected: "neon" "lse" "fp16" "bf16" "sve" "sve2");

        Self {
            model: crate::machine::cpu_model(),
            allowed_cpus: thread::available_parallelism().map_or(1, usize::from),
            features,
            simd: Simd::best().to_string(),
        }
    }
}
