//! Looks for what a job has left behind. The private cluster has its own processes, network, `/dev/shm` and
//! temporary directories, so whatever is there comes from the soak.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::launcher::CLUSTER;
use crate::plan::NODES;

/// A variable with the job's number, which all of its processes inherit.
pub(super) const MARK: &str = "SOAK_JOB";

pub(super) fn is_in_cluster() -> bool {
    Path::new(CLUSTER).join(NODES[NODES.len() - 1]).exists()
}

/// The name of each host, and the directory in `/proc` of a process on it.
fn hosts() -> Result<Vec<(&'static str, PathBuf)>> {
    let mut hosts = vec![("head", PathBuf::from("/proc/self"))];
    for node in NODES {
        hosts.push((
            node,
            Path::new("/proc").join(fs::read_to_string(format!("{CLUSTER}/{node}.pid"))?.trim()),
        ));
    }
    Ok(hosts)
}

/// After the job's launcher has ended, it must have no process, and no host may have a file.
pub(super) fn check_job(job: usize) -> Result<()> {
    let mark = format!("{MARK}={job}");
    for process in fs::read_dir("/proc")? {
        let process = process?.path();
        let read =
            |name| String::from_utf8_lossy(&fs::read(process.join(name)).unwrap_or_default()).into_owned();
        let is_marked = read("environ").split('\0').any(|variable| variable == mark);
        ensure!(!is_marked, "it left a process behind: {}", read("cmdline").replace('\0', " "));
    }
    for (host, process) in hosts()? {
        for directory in [process.join("root/dev/shm"), Path::new(CLUSTER).join(host)] {
            let file = fs::read_dir(directory)?.next().transpose()?.map(|file| file.path());
            ensure!(
                file.is_none(),
                "it left a file behind on {host}: {}",
                file.unwrap_or_default().display()
            );
        }
    }
    Ok(())
}

/// After the last job, nothing may be bound to a port or to an abstract name.
pub(super) fn check_sockets() -> Result<()> {
    for (host, process) in hosts()? {
        for table in ["tcp", "tcp6", "udp", "udp6", "unix"] {
            let text = fs::read_to_string(process.join("net").join(table)).unwrap_or_default();
            // A connection that the kernel is still closing has the inode 0.
            let is_held = |line: &&str| match table {
                "unix" => line.contains(" @"),
                _ => line.split_whitespace().nth(9) != Some("0"),
            };
            let socket = text.lines().skip(1).find(is_held);
            ensure!(
                socket.is_none(),
                "a {table} socket was left behind on {host}: {}",
                socket.unwrap_or_default()
            );
        }
    }
    Ok(())
}
