//! How much more memory this process can touch.
//!
//! Linux grants most requests and kills the process later, when it uses what it was given. Asking
//! first turns the requests that cannot succeed into errors.

use std::fs::read_to_string;
use std::path::Path;

use crate::Error;

/// Asking takes tens of microseconds. From this length on, that is lost in the page faults.
const ASK_FROM: usize = 64 << 20;

/// An upper bound, in bytes, from the machine's available memory and the limits of the process's
/// control groups, which is how Slurm and containers confine a job. `None` if the system does not say.
pub fn headroom() -> Option<u64> {
    let machine = read_to_string("/proc/meminfo").ok()?;
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let zfs = read_to_string("/proc/spl/kstat/zfs/arcstats").unwrap_or_default();
    estimate(&machine, &zfs, &groups, Path::new("/sys/fs/cgroup"))
}

/// Refuses a length that cannot become resident.
pub fn check(len: usize) -> Result<(), Error> {
    match (len >= ASK_FROM).then(headroom).flatten() {
        Some(room) if len as u64 > room => {
            Err(Error::out_of_memory(len, format!("only {room} bytes of memory are available")))
        }
        _ => Ok(()),
    }
}

fn estimate(machine: &str, zfs: &str, groups: &str, mount: &Path) -> Option<u64> {
    let swap = field(machine, "SwapFree:").unwrap_or(0) * 1024;
    // ZFS gives its cache back on demand, down to a floor, but the kernel does not count it as available.
    let zfs_cache = field(zfs, "size").unwrap_or(0).saturating_sub(field(zfs, "c_min").unwrap_or(0));
    let mut room = field(machine, "MemAvailable:")? * 1024 + zfs_cache;
    for line in groups.lines() {
        let mut parts = line.splitn(3, ':').skip(1);
        // Of what a group uses, only anonymous and shared memory count: the kernel drops cached files.
        let (root, limit, used) = match parts.next() {
            Some("") => (mount.to_owned(), "memory.max", ["anon", "shmem"]),
            Some("memory") => (mount.join("memory"), "memory.limit_in_bytes", ["total_rss", "total_shmem"]),
            _ => continue,
        };
        let own = root.join(parts.next().unwrap_or("").trim_start_matches('/'));
        for group in own.ancestors().take_while(|group| group.starts_with(&root)) {
            let read = |name| read_to_string(group.join(name)).unwrap_or_default();
            if let Ok(limit) = read(limit).trim().parse::<u64>() {
                let statistics = read("memory.stat");
                let used = used.iter().filter_map(|name| field(&statistics, name)).sum();
                room = room.min(limit.saturating_sub(used));
            }
        }
    }
    Some(room + swap)
}

/// The last number on the line that begins with `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.rev().find_map(|word| word.parse().ok()))?
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::estimate;

    const MACHINE: &str = "MemTotal: 4000 kB\nMemAvailable:    1000 kB\nSwapFree: 0 kB\n";

    #[test]
    fn what_zfs_would_give_back_is_available() {
        let zfs = "name type data\nc_min    4    2000\nsize    4    9000\nhdr_size    4    5\n";
        assert_eq!(estimate(MACHINE, zfs, "", "/absent".as_ref()), Some(1_031_000));
    }

    #[test]
    fn the_tightest_enclosing_group_decides() {
        let mount = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        };
        write("job/step/memory.max", "max\n");
        write("job/memory.max", "500000\n");
        write("job/memory.stat", "anon_thp 7\nanon 100000\nfile 390000\nshmem 50000\n");
        write("memory/job/memory.limit_in_bytes", "300000\n");
        write("memory/job/memory.stat", "total_rss 1000\ntotal_shmem 2000\n");

        assert_eq!(estimate(MACHINE, "", "0::/elsewhere\n", mount.path()), Some(1_024_000));
        assert_eq!(estimate(MACHINE, "", "0::/job/step\n", mount.path()), Some(350_000));
        assert_eq!(estimate(MACHINE, "", "5:cpu:/job\n4:memory:/job\n", mount.path()), Some(297_000));
        assert_eq!(estimate("", "", "0::/job\n", mount.path()), None);
    }
}
