//! Finds this machine's fast network cards in sysfs, which takes microseconds and loads nothing.

use std::fs;
use std::path::Path;

/// The fast cards that are up, by name.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Cards {
    /// InfiniBand, RoCE, iWARP, Omni-Path and EFA, for which UCX may have a transport.
    pub(super) rdma: Vec<String>,
    /// Slingshot, for which it has none.
    pub(super) other: Vec<String>,
}

impl Cards {
    pub(super) fn under(sysfs: &Path) -> Self {
        let class = sysfs.join("class/infiniband");
        let mut rdma = names_in(&class);
        rdma.retain(|name| !is_software(name, &class.join(name)) && has_active_port(&class.join(name)));
        Self { rdma, other: names_in(&sysfs.join("class/cxi")) }
    }
}

/// Soft-RoCE and soft-iWARP are slower than the sockets beside them. Both name the interface that they use.
fn is_software(name: &str, device: &Path) -> bool {
    name.starts_with("rxe") || name.starts_with("siw") || device.join("parent").exists()
}

fn has_active_port(device: &Path) -> bool {
    let ports = device.join("ports");
    // The file reads like `4: ACTIVE`.
    let is_active = |state: String| state.split_whitespace().last() == Some("ACTIVE");
    names_in(&ports)
        .iter()
        .any(|port| fs::read_to_string(ports.join(port).join("state")).is_ok_and(is_active))
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.filter_map(|entry| entry.file_name().into_string().ok()).collect();
    names.sort();
    names
}
