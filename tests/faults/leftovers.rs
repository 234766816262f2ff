//! A census of the private cluster's processes, files and ports.

use std::collections::BTreeSet;
use std::fs;

/// Whether the process exists, and has not ended.
pub(crate) fn is_alive(process: &str) -> bool {
    let status = fs::read_to_string(format!("/proc/{process}/stat")).unwrap_or_default();
    status.rsplit_once(") ").is_some_and(|(_, rest)| !rest.starts_with(['Z', 'X']))
}

/// With those that have ended and are not reaped, whose other threads may still hold descriptors.
pub(crate) fn processes() -> BTreeSet<String> {
    names_in("/proc").filter(|name| name.parse::<u32>().is_ok()).collect()
}

/// What is in each host's `/dev/shm` and `TMPDIR`, the ports on which it listens, and its named Unix sockets.
pub(crate) fn files_and_ports() -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for host in ["head", "n1", "n2"] {
        let holder = fs::read_to_string(format!("/run/cluster/{host}.pid")).unwrap_or("self".into());
        let holder = format!("/proc/{}", holder.trim());
        for directory in [format!("{holder}/root/dev/shm"), format!("/run/cluster/{host}")] {
            found.extend(names_in(&directory).map(|name| format!("file {name} on {host}")));
        }
        for table in ["tcp", "tcp6", "udp", "udp6", "unix"] {
            let text = fs::read_to_string(format!("{holder}/net/{table}")).unwrap_or_default();
            for line in text.lines().skip(1) {
                // 0A is a listening TCP socket, and 07 a bound UDP one.
                if let ("unix", [_, _, _, _, _, _, _, name]) | (_, [_, name, _, "0A" | "07", ..]) =
                    (table, &Vec::from_iter(line.split_whitespace())[..])
                {
                    found.insert(format!("port {table} {name} on {host}"));
                }
            }
        }
    }
    found
}

fn names_in(directory: &str) -> impl Iterator<Item = String> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into_owned())
}
