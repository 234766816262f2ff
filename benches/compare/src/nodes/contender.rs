//! The programs that are timed between two nodes, and the command line of each.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_cli::timing::{Case, allowed_cores};

use crate::layouts::Layout;
use crate::options::{Link, Options};
use crate::peers::{self, Installation, Peer};
use crate::program::{self, Program};
use crate::{process, ranks};

const SCRIPTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../xtask/cluster");
const REMOTE_SHELL: &str = "/run/cluster/rsh";

/// Confines a rank, with all its threads, to the first argument on every other node and to the second on the rest.
const PIN: &str = r#"core=$1; node=$(uname -n); [ $((${node#n} % 2)) = 1 ] || core=$2; shift 2; exec taskset -c "$core" "$@""#;

/// Gives all nodes' routes the congestion control in the first argument.
const SET_CONGESTION: &str = r#"for node in /run/cluster/n*.pid; do
    nsenter -t "$(cat $node)" -n ip route replace 10.77.0.0/24 dev eth0 congctl "$1" || exit
done; shift; exec "$@""#;

/// Namespaces share enough for UCX to find a way between them through memory.
const OVER_TCP: [&str; 4] = [
    "UCX_TLS=tcp,self",
    "FI_PROVIDER=tcp",
    "HWLOC_COMPONENTS=-gl",
    "COMPARE_SENT_BYTES=/sys/class/net/eth0/statistics/tx_bytes",
];

/// One way to run an MPI library over TCP.
struct Way {
    /// The names of its own program, and of unicomm over it.
    names: [&'static str; 2],
    peer: Peer,
    variables: &'static [&'static str],
    /// The compiler wrapper and library of the standard ABI, if it is that.
    standard: Option<[&'static str; 2]>,
    remark: &'static str,
}

const OPEN_MPI_TCP: &[&str] = &["OMPI_MCA_pml=ob1", "OMPI_MCA_btl=tcp,self"];
pub(crate) const OPEN_MPI_UCX: &[&str] = &[
    "OMPI_MCA_pml=ucx",
    "OMPI_MCA_pml_ucx_tls=any",
    "OMPI_MCA_pml_ucx_devices=any",
    "OMPI_MCA_coll_ucc_enable=1",
    "OMPI_MCA_coll_ucc_priority=100",
];

#[rustfmt::skip]
const WAYS: [Way; 7] = [
    Way { names: ["ompi4", "link/ompi4"], peer: Peer::Ompi4, variables: OPEN_MPI_TCP, standard: None, remark: "" },
    Way { names: ["ompi5", "link/ompi5"], peer: Peer::Ompi5, variables: OPEN_MPI_TCP, standard: None, remark: "" },
    Way { names: ["ucx", "link/ucx"], peer: Peer::Ucx, variables: OPEN_MPI_UCX, standard: None, remark: "" },
    Way { names: ["mpich4", "link/mpich4"], peer: Peer::Mpich4, variables: &[], standard: None, remark: "" },
    Way { names: ["mpich5", "link/mpich5"], peer: Peer::Mpich5, variables: &[], standard: None, remark: "" },
    Way {
        names: ["ofi", "link/ofi"], peer: Peer::Mpich5, variables: &["MPIR_CVAR_CH4_NETMOD=ofi"], standard: None,
        remark: " over libfabric",
    },
    Way {
        names: ["standard", "link/standard"], peer: Peer::Mpich5, variables: &[],
        standard: Some(["mpicc_abi", "../lib/libmpi_abi.so.1"]), remark: " with the standard ABI",
    },
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Task {
    Cases,
    Idle,
}

/// What a contender's times are held against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Role {
    /// unicomm over a link of its own, against the best peer.
    Own,
    Peer,
    /// unicomm over the library of this peer, against that.
    Over(&'static str),
}

#[derive(Debug)]
pub(crate) struct Contender {
    pub(crate) name: &'static str,
    pub(crate) description: String,
    pub(crate) role: Role,
    pub(super) launcher: Vec<OsString>,
    pub(super) variables: Vec<OsString>,
    pub(super) executable: PathBuf,
}

/// Those that take part, each link to a library next to that library, and the peers that are absent.
pub(crate) fn enlist(options: &Options, directory: &Path) -> Result<(Vec<Contender>, Vec<&'static str>)> {
    let unicomm = Program::unicomm()?;
    let (mut contenders, mut absent) = (Vec::new(), Vec::new());
    for (link, name, value) in [(Link::Tcp, "unicomm/tcp", "tcp"), (Link::Ucx, "unicomm/ucx", "ucx")] {
        contenders.extend(options.links.contains(&link).then(|| Contender {
            name,
            description: format!("{} with UNICOMM_LINK={value}", unicomm.description),
            role: Role::Own,
            launcher: [&format!("{SCRIPTS}/torchrun-variables"), "29500", "n1,n2"].map(Into::into).into(),
            variables: vec![format!("UNICOMM_LINK={value}").into()],
            executable: unicomm.executable.clone(),
        }));
    }

    let is_wanted = |way: &&Way| options.peers.as_ref().is_none_or(|named| named.contains(&way.peer));
    let installed = peers::find(&options.prefixes);
    for way in WAYS.iter().filter(is_wanted) {
        let Some(mut installation) = installed.get(&way.peer).cloned() else {
            let name = way.peer.name();
            ensure!(options.peers.is_none(), "{name} is missing; run `cargo xtask setup`, or pass --prefix");
            absent.push(way.names[0]);
            continue;
        };
        let mut variables: Vec<OsString> = way.variables.iter().map(Into::into).collect();
        if let Some([compiler, library]) = way.standard {
            installation.compiler.set_file_name(compiler);
            if !installation.compiler.is_file() {
                absent.push(way.names[0]);
                continue;
            }
            variables.push(
                format!("UNICOMM_LIBMPI={}", installation.compiler.with_file_name(library).display()).into(),
            );
        }
        let (executable, launcher) =
            (directory.join(way.names[0]), launcher(way.peer, &installation, Layout { nodes: 2, each: 1 }));
        program::compile(way.peer, &installation, &executable)?;
        contenders.push(Contender {
            name: way.names[0],
            description: way.peer.describe(&installation.version) + way.remark,
            role: Role::Peer,
            launcher: launcher.clone(),
            variables: variables.clone(),
            executable,
        });
        variables.push("UNICOMM_LINK=mpi".into());
        contenders.extend(options.links.contains(&Link::Mpi).then(|| Contender {
            name: way.names[1],
            description: format!("{} with UNICOMM_LINK=mpi over that", unicomm.description),
            role: Role::Over(way.names[0]),
            launcher,
            variables,
            executable: unicomm.executable.clone(),
        }));
    }
    Ok((contenders, absent))
}

pub(crate) fn launcher(peer: Peer, installation: &Installation, layout: Layout) -> Vec<OsString> {
    let hosts = Vec::from_iter((1..=layout.nodes).map(|node| format!("n{node}:{}", layout.each))).join(",");
    let (ranks, remote) =
        (layout.ranks(), if peer == Peer::Ompi4 { "--mca plm_rsh" } else { "--prtemca plm_ssh" });
    let flags = match peer {
        Peer::Mpich4 | Peer::Mpich5 => {
            format!("-launcher ssh -launcher-exec {REMOTE_SHELL} -hosts {hosts} -n {ranks}")
        }
        _ => format!(
            "--allow-run-as-root --bind-to none {remote}_agent {REMOTE_SHELL} {remote}_no_tree_spawn 1 -H {hosts} -n {ranks}"
        ),
    };
    std::iter::once(installation.launcher.clone().into()).chain(flags.split(' ').map(Into::into)).collect()
}

/// What starts a job in new nodes. Its ranks' variables and its program come next.
pub(crate) fn on_nodes(nodes: usize, launcher: &[OsString], options: &Options) -> Result<Command> {
    let mut command = Command::new(format!("{SCRIPTS}/nodes"));
    if let Some(name) = &options.congestion {
        command.args(["sh", "-c", SET_CONGESTION, "congestion", name]);
    }
    command.env("CLUSTER_NODES", nodes.to_string()).env("HWLOC_COMPONENTS", "-gl").args(launcher);
    command.args(["sh", "-c", PIN, "pin"]).args(allowed_cores()?.iter().map(usize::to_string));
    command.arg("env").args(OVER_TCP);
    Ok(command)
}

impl Contender {
    pub(super) fn does(&self, task: Task) -> bool {
        task == Task::Cases || self.role != Role::Peer
    }

    /// What starts a job in a new pair of nodes, without the program's arguments.
    pub(crate) fn command(&self, options: &Options) -> Result<Command> {
        let mut command = on_nodes(2, &self.launcher, options)?;
        command.args(&self.variables).arg(&self.executable);
        Ok(command)
    }

    /// Runs one job, and gives what it printed. Both nodes see `directory`.
    pub(super) fn run(&self, task: Task, options: &Options, directory: &Path) -> Result<String> {
        let mut command = self.command(options)?;
        let page = tempfile::NamedTempFile::new_in(directory).context("could not make a file to meet in")?;
        match (task, self.role) {
            (Task::Idle, _) => command.args([ranks::FLAG, "idle"]),
            (Task::Cases, Role::Peer) => {
                command.arg("across").arg(page.path()).args(options.sizes().iter().map(usize::to_string))
            }
            (Task::Cases, _) => {
                let cases = options.cases().into_iter().map(ranks::argument);
                command.args([ranks::FLAG, "across"]).arg(directory).args(cases)
            }
        };
        let output = process::run(&mut command, Duration::from_secs(options.deadline.into()))?.stdout;
        ensure!(output.lines().any(|line| line == "ranks 2"), "{command:?} did not make one job of 2 ranks");
        if task == Task::Cases {
            options.cases().into_iter().try_for_each(|case| check_traffic(&output, case))?;
        }
        Ok(output)
    }
}

/// In either case a round cannot do without its bytes leaving rank 0, so the network must have had them.
fn check_traffic(output: &str, case: Case) -> Result<()> {
    let prefix = format!("sent {} {} ", case.operation.name(), case.bytes);
    let sent = output.lines().find_map(|line| line.strip_prefix(&prefix)?.parse::<usize>().ok());
    let sent = sent.with_context(|| format!("it did not say what it sent in {case}"))?;
    ensure!(sent >= case.bytes, "a round of {case} put {sent} bytes on the network, so it went another way");
    Ok(())
}

#[cfg(test)]
mod tests {
    use comm_cli::timing::Operation;

    #[test]
    fn a_run_through_shared_memory_is_refused() {
        let check = |output| super::check_traffic(output, Operation::PingPong.of(8)).is_ok();
        assert!(check("ranks 2\nsent pingpong 8 96\n"));
        assert!(!check("sent pingpong 8 0\n") && !check("sent pingpong 80 96\n"));
    }
}
