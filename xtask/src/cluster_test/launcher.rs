//! The launchers that are tested, and the command line of each.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use anyhow::Result;

use crate::setup::Source;
use crate::{process, workspace};

/// What stands in for ssh inside the private cluster.
const REMOTE_SHELL: &str = "/run/cluster/rsh";

/// Namespaces share enough for UCX to find a way between them through memory.
pub(super) const UCX_OVER_TCP: &str = "UCX_TLS=tcp,self";

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Launcher {
    /// `UNICOMM_RANKS`.
    Variable,
    /// `unicomm run`.
    Run,
    OpenMpi(Source),
    Hydra(Source),
    /// hydra with `PMI_PORT` in place of `PMI_FD`.
    HydraPort(Source),
    /// `srun` with this `--mpi`.
    Slurm(&'static str),
    TorchrunVariables,
    /// The user's own command.
    Custom(Vec<String>),
}

/// Where the ranks go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Placement {
    OneNode(usize),
    /// The first half on one node, the rest on the other.
    Halves(usize),
    /// The last on one node, the rest on the other.
    LastApart(usize),
    /// On two nodes in turn.
    Interleaved(usize),
    /// Wherever the user's command puts them.
    Unknown,
}

/// Why something cannot run here.
#[derive(Clone, Debug)]
pub(super) struct Skip {
    pub(super) reason: String,
    /// What `--require` has to name for this to be a failure.
    pub(super) source: Option<Source>,
}

impl Placement {
    /// The numbers of ranks and of nodes.
    pub(super) fn counts(self) -> Option<(usize, usize)> {
        match self {
            Self::OneNode(ranks) => Some((ranks, 1)),
            Self::Halves(ranks) | Self::LastApart(ranks) | Self::Interleaved(ranks) => Some((ranks, 2)),
            Self::Unknown => None,
        }
    }

    pub(super) fn label(self) -> String {
        match self {
            Self::OneNode(ranks) => ranks.to_string(),
            Self::Halves(ranks) => format!("{}+{}", ranks.div_ceil(2), ranks / 2),
            Self::LastApart(ranks) => format!("{}+1", ranks - 1),
            Self::Interleaved(ranks) => format!("{}+{} interleaved", ranks.div_ceil(2), ranks / 2),
            Self::Unknown => "as given".to_owned(),
        }
    }

    /// Each rank's host in the private cluster.
    pub(super) fn hosts(self) -> Vec<&'static str> {
        let on_first = |rank| match self {
            Self::Halves(ranks) => rank < ranks.div_ceil(2),
            Self::LastApart(ranks) => rank + 1 < ranks,
            Self::Interleaved(_) => rank % 2 == 0,
            Self::OneNode(_) | Self::Unknown => true,
        };
        (0..self.counts().unwrap_or_default().0)
            .map(|rank| if on_first(rank) { "n1" } else { "n2" })
            .collect()
    }
}

impl Launcher {
    pub(super) fn name(&self) -> String {
        let version = |source: &Source| if *source == Source::Debian { 4 } else { 5 };
        match self {
            Self::Variable => "UNICOMM_RANKS".to_owned(),
            Self::Run => "unicomm-run".to_owned(),
            Self::OpenMpi(source) => format!("openmpi{}", version(source)),
            Self::Hydra(source) => format!("hydra{}", version(source)),
            Self::HydraPort(source) => format!("hydra{}-port", version(source)),
            Self::Slurm(plugin) => format!("slurm-{plugin}"),
            Self::TorchrunVariables => "torchrun-variables".to_owned(),
            Self::Custom(_) => "custom".to_owned(),
        }
    }

    pub(super) fn serves_pmix(&self) -> bool {
        matches!(self, Self::OpenMpi(_) | Self::Slurm("pmix"))
    }

    pub(super) fn serves_pmi(&self) -> bool {
        matches!(self, Self::Hydra(_) | Self::Slurm("pmi2"))
    }

    pub(super) fn spans_nodes(&self) -> bool {
        !matches!(self, Self::Variable | Self::Custom(_))
    }

    /// Says why this launcher cannot place ranks so on this machine, if it cannot.
    pub(super) fn obstacle(&self, placement: Placement) -> Result<Option<Skip>> {
        if let Some((program, source)) = self.program()?
            && !program.is_file()
        {
            return Ok(Some(absent(&program, source)));
        }
        let reason = if matches!(self, Self::Slurm(_)) && !rustix::process::geteuid().is_root() {
            Some("Slurm's daemons need root")
        } else if self.needs_cluster(placement) {
            cluster_obstacle()
        } else {
            None
        };
        Ok(reason.map(|reason| Skip { reason: reason.to_owned(), source: Some(Source::Debian) }))
    }

    /// The scripts that make the cluster in which [`words`](Self::words) runs.
    pub(super) fn surroundings(&self, placement: Placement) -> Vec<String> {
        let scripts = [("nodes", self.needs_cluster(placement)), ("slurm", matches!(self, Self::Slurm(_)))];
        scripts.into_iter().filter(|script| script.1).map(|(name, _)| script(name)).collect()
    }

    /// What goes before the program. `agents` keeps the ports that torchrun's agent would hold.
    pub(super) fn words(
        &self,
        placement: Placement,
        unicomm: &Path,
        agents: &mut Vec<TcpListener>,
    ) -> Result<Vec<String>> {
        let (ranks, nodes) = placement.counts().unwrap_or_default();
        let program = quoted(&self.program()?.map_or(unicomm.to_owned(), |found| found.0));
        let interleaved = matches!(placement, Placement::Interleaved(_));
        let most = placement.hosts().iter().filter(|&&host| host == "n1").count();
        let line = match self {
            Self::Custom(words) => return Ok(words.clone()),
            Self::Variable => format!("env UNICOMM_RANKS={ranks}"),
            Self::Run if nodes == 1 => format!("{program} run -n {ranks}"),
            Self::Run => {
                // The nodes share their cores, so each would bind its ranks to the same ones.
                let hosts = placement.hosts().join(",");
                format!("{program} run --no-bind --remote-shell {REMOTE_SHELL} --hosts {hosts}")
            }
            Self::OpenMpi(source) => {
                let agent =
                    if *source == Source::Debian { "--mca plm_rsh_agent" } else { "--prtemca plm_ssh_agent" };
                let order = if interleaved { "node" } else { "slot" };
                let spread = format!("{agent} {REMOTE_SHELL} -H n1:{most},n2:{most} --map-by {order}");
                let place = if nodes == 1 { "--oversubscribe" } else { &spread };
                format!("{program} --allow-run-as-root --bind-to none {place} -n {ranks}")
            }
            Self::Hydra(_) | Self::HydraPort(_) => {
                let port = if matches!(self, Self::HydraPort(_)) { "-pmi-port" } else { "" };
                let run = if interleaved { 1 } else { most };
                let spread = format!("-launcher ssh -launcher-exec {REMOTE_SHELL} -hosts n1:{run},n2:{run}");
                format!("{program} {port} {} -n {ranks}", if nodes == 1 { "-launcher fork" } else { &spread })
            }
            Self::Slurm(plugin) => {
                let order = match placement {
                    Placement::Interleaved(_) => "cyclic".to_owned(),
                    Placement::LastApart(_) => format!("plane={most}"),
                    _ => "block".to_owned(),
                };
                let limit = if nodes == 1 { String::new() } else { format!("--ntasks-per-node {most}") };
                format!("srun --mpi={plugin} -N {nodes} -n {ranks} {limit} --distribution {order}")
            }
            Self::TorchrunVariables => {
                let agent = TcpListener::bind("127.0.0.1:0")?;
                let port = agent.local_addr()?.port();
                agents.push(agent);
                let hosts = if nodes == 1 { vec!["localhost"; ranks] } else { placement.hosts() };
                format!("{} {port} {}", shell_words::quote(&script("torchrun-variables")), hosts.join(","))
            }
        };
        Ok(shell_words::split(&line)?)
    }

    fn needs_cluster(&self, placement: Placement) -> bool {
        // With a port, hydra's ranks call the host by name, and only the cluster is sure to know that.
        matches!(self, Self::Slurm(_) | Self::HydraPort(_))
            || placement.counts().is_some_and(|counts| counts.1 > 1)
    }

    /// The outside program that has to be installed.
    fn program(&self) -> Result<Option<(PathBuf, Source)>> {
        let debian = |name: &str| (process::find(name).unwrap_or_else(|| name.into()), Source::Debian);
        let conda = |name| anyhow::Ok((workspace::environment(name)?.join("bin/mpiexec"), Source::Conda));
        Ok(match self {
            Self::OpenMpi(Source::Debian) => Some(debian("mpirun.openmpi")),
            Self::OpenMpi(Source::Conda) => Some(conda("ompi5")?),
            Self::Hydra(Source::Debian) | Self::HydraPort(Source::Debian) => Some(debian("mpiexec.mpich")),
            Self::Hydra(Source::Conda) | Self::HydraPort(Source::Conda) => Some(conda("mpich5")?),
            Self::Slurm(_) => Some(debian("slurmctld")),
            Self::Variable | Self::Run | Self::TorchrunVariables | Self::Custom(_) => None,
        })
    }
}

pub(super) fn absent(file: &Path, source: Source) -> Skip {
    Skip { reason: format!("{} is absent; run `cargo xtask setup`", file.display()), source: Some(source) }
}

fn script(name: &str) -> String {
    workspace::root().join("xtask/cluster").join(name).to_string_lossy().into_owned()
}

fn quoted(path: &Path) -> String {
    shell_words::quote(&path.to_string_lossy()).into_owned()
}

fn cluster_obstacle() -> Option<&'static str> {
    static OBSTACLE: OnceLock<Option<String>> = OnceLock::new();
    let probe = || {
        let complaint = match Command::new(script("nodes")).arg("true").stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => return None,
            Ok(output) => {
                String::from_utf8_lossy(&output.stderr).lines().last().unwrap_or_default().to_owned()
            }
            Err(error) => error.to_string(),
        };
        Some(format!("nodes cannot be made of namespaces here ({complaint})"))
    };
    OBSTACLE.get_or_init(probe).as_deref()
}
