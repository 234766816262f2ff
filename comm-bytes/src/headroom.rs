//! How much more memory this process can touch.
//!
//! Linux grants most requests and kills the process later, when it uses what it was given. Asking
//! first turns the requests that cannot succeed into errors.

use std::fs::read_to_string;
use std::path::{Path, PathBuf};

use crate::Error;

/// Asking takes tens of microseconds. From this length on, that is lost in the page faults.
const ASK_FROM: usize = 64 << 20;

/// An upper bound, in bytes, from the machine's available memory and swap and the limits of the process's
/// control groups, which is how Slurm and containers confine a job. `None` if the system does not say.
pub fn headroom() -> Option<u64> {
    estimate(&|path| read_to_string(path).unwrap_or_default())
}

/// Whether the first touch of a page of a memory file can raise SIGBUS. The kernel does that only where it
/// keeps strict account of commitments, since it charges such a file page by page.
pub fn first_touch_can_fail() -> bool {
    !read_to_string("/proc/sys/vm/overcommit_memory").is_ok_and(|mode| matches!(mode.trim(), "0" | "1"))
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

/// Gives the text of a file, which is empty if there is none.
type Read<'a> = &'a dyn Fn(&Path) -> String;

fn estimate(read: Read<'_>) -> Option<u64> {
    let [machine, zfs, groups] = ["/proc/meminfo", "/proc/spl/kstat/zfs/arcstats", "/proc/self/cgroup"]
        .map(|path| read(path.as_ref()));
    // ZFS gives its cache back on demand, down to a floor, but the kernel does not count it as available.
    let zfs_cache = field(&zfs, "size").unwrap_or(0).saturating_sub(field(&zfs, "c_min").unwrap_or(0));
    let available = field(&machine, "MemAvailable:")? * 1024 + zfs_cache;
    let mut room = Room {
        memory: u64::MAX,
        swap: field(&machine, "SwapFree:").unwrap_or(0) * 1024,
        both: u64::MAX,
        swappiness: number(read, "/proc/sys/vm/swappiness".as_ref()),
    };
    for (group, is_unified) in control_groups(&groups, "memory") {
        if is_unified { room.limit_v2(read, &group) } else { room.limit_v1(read, &group) }
    }
    // With a swappiness of 0 the kernel swaps when the machine is full, but not when a group is.
    let group_swap = if room.swappiness == Some(0) { 0 } else { room.swap };
    Some((available + room.swap).min(room.memory.saturating_add(group_swap)).min(room.both))
}

/// Given the text of `/proc/self/cgroup`: the directories of the groups in which `controller` may limit this process,
/// outermost first, each with whether it is of version 2.
pub fn control_groups(listing: &str, controller: &str) -> impl Iterator<Item = (PathBuf, bool)> {
    listing.lines().flat_map(move |line| {
        let (mount, own) = match Vec::from_iter(line.splitn(3, ':'))[..] {
            [_, "", own] => ("", own),
            [_, controllers, own] if controllers.split(',').any(|name| name == controller) => {
                (controller, own)
            }
            _ => return Vec::new(),
        };
        let groups = Vec::from_iter(Path::new(own.trim_start_matches('/')).ancestors());
        let directory = |group| (Path::new("/sys/fs/cgroup").join(mount).join(group), mount.is_empty());
        groups.into_iter().rev().map(directory).collect()
    })
}

/// The bytes that are left under the tightest limit of each kind. Of the memory that a group uses, only
/// anonymous and shared memory count: the kernel drops cached files.
struct Room {
    memory: u64,
    swap: u64,
    both: u64,
    /// That of the innermost group that has one.
    swappiness: Option<u64>,
}

impl Room {
    fn limit_v2(&mut self, read: Read<'_>, group: &Path) {
        if let Some(limit) = number(read, &group.join("memory.max")) {
            tighten(&mut self.memory, limit, sum(&read(&group.join("memory.stat")), &["anon", "shmem"]));
        }
        if let Some(limit) = number(read, &group.join("memory.swap.max")) {
            tighten(&mut self.swap, limit, number(read, &group.join("memory.swap.current")).unwrap_or(0));
        }
    }

    fn limit_v1(&mut self, read: Read<'_>, group: &Path) {
        let statistics = read(&group.join("memory.stat"));
        let used = sum(&statistics, &["total_rss", "total_shmem"]);
        // The statistics also have the limits of groups above, which a container cannot see.
        let limits = |own, above| number(read, &group.join(own)).into_iter().chain(field(&statistics, above));
        for limit in limits("memory.limit_in_bytes", "hierarchical_memory_limit") {
            tighten(&mut self.memory, limit, used);
        }
        for limit in limits("memory.memsw.limit_in_bytes", "hierarchical_memsw_limit") {
            tighten(&mut self.both, limit, used + sum(&statistics, &["total_swap"]));
        }
        self.swappiness = number(read, &group.join("memory.swappiness")).or(self.swappiness);
    }
}

fn tighten(room: &mut u64, limit: u64, used: u64) {
    *room = limit.saturating_sub(used).min(*room);
}

fn number(read: Read<'_>, path: &Path) -> Option<u64> {
    read(path).trim().parse().ok()
}

fn sum(text: &str, names: &[&str]) -> u64 {
    names.iter().filter_map(|name| field(text, name)).sum()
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
    use std::path::Path;

    /// The room of a process in `groups`, on a machine with 1,024,000 bytes of memory and `swap` KiB of swap.
    /// A relative name in `files` is under the groups' mount.
    fn room(swap: u64, groups: &str, files: &[(&str, &str)]) -> u64 {
        let machine = format!("MemTotal: 4000 kB\nMemAvailable:    1000 kB\nSwapFree: {swap} kB\n");
        let files = [&[("/proc/meminfo", &*machine), ("/proc/self/cgroup", groups)], files].concat();
        let read = |path: &Path| {
            let found = files.iter().rfind(|(name, _)| Path::new("/sys/fs/cgroup").join(name) == path);
            found.map_or(String::new(), |(_, text)| text.to_string())
        };
        super::estimate(&read).unwrap()
    }

    const LIMITS: [(&str, &str); 5] = [
        ("job/step/memory.max", "max\n"),
        ("job/memory.max", "500000\n"),
        ("job/memory.stat", "anon_thp 7\nanon 100000\nfile 390000\nshmem 50000\n"),
        ("memory/job/memory.limit_in_bytes", "300000\n"),
        ("memory/job/memory.stat", "total_rss 1000\ntotal_shmem 2000\ntotal_swap 500\n"),
    ];

    #[test]
    fn what_zfs_would_give_back_is_available() {
        let zfs = "name type data\nc_min    4    2000\nsize    4    9000\nhdr_size    4    5\n";
        assert_eq!(room(0, "", &[("/proc/spl/kstat/zfs/arcstats", zfs)]), 1_031_000);
    }

    #[test]
    fn the_tightest_enclosing_group_decides() {
        assert_eq!(room(0, "0::/elsewhere\n", &LIMITS), 1_024_000);
        assert_eq!(room(0, "0::/job/step\n", &LIMITS), 350_000);
        assert_eq!(room(0, "5:cpu:/job\n4:memory:/job\n", &LIMITS), 297_000);
        assert_eq!(room(0, "4:cpu,memory:/job/step\n", &LIMITS), 297_000);
        assert_eq!(super::estimate(&|_| String::new()), None);
    }

    #[test]
    fn swap_counts_as_far_as_groups_of_version_2_allow() {
        let with = |more: &[_]| room(100, "0::/job/step\n", &[&LIMITS, more].concat());
        assert_eq!(with(&[("job/memory.swap.max", "max\n")]), 452_400);
        assert_eq!(with(&[("job/step/memory.swap.max", "0\n")]), 350_000);
        assert_eq!(with(&[("job/step/memory.swap.max", "9000\n"), ("memory.swap.max", "10\n")]), 350_010);
        assert_eq!(with(&[("job/memory.swap.max", "900\n"), ("job/memory.swap.current", "200\n")]), 350_700);
        assert_eq!(with(&[("job/memory.swap.max", "900\n"), ("job/memory.swap.current", "999\n")]), 350_000);
        assert_eq!(with(&[("/proc/sys/vm/swappiness", "0\n")]), 350_000);
        assert_eq!(room(100, "0::/free\n", &[("free/memory.swap.max", "0\n")]), 1_024_000);
        assert_eq!(room(100, "0::/free\n", &[("/proc/sys/vm/swappiness", "0\n")]), 1_126_400);
    }

    #[test]
    fn swap_counts_as_far_as_groups_of_version_1_allow() {
        let with = |more: &[_]| room(100, "4:memory:/job/step\n0::/\n", &[&LIMITS, more].concat());
        assert_eq!(with(&[("memory/job/memory.memsw.limit_in_bytes", "9223372036854771712\n")]), 399_400);
        assert_eq!(with(&[("memory/job/memory.memsw.limit_in_bytes", "300000\n")]), 296_500);
        assert_eq!(with(&[("memory/job/memory.memsw.limit_in_bytes", "310000\n")]), 306_500);
        assert_eq!(with(&[("memory/job/step/memory.memsw.limit_in_bytes", "5000\n")]), 5000);
        assert_eq!(with(&[("memory/memory.stat", "hierarchical_memsw_limit 7000\ntotal_rss 1000\n")]), 6000);
        let (outer, inner) = ("memory/job/memory.swappiness", "memory/job/step/memory.swappiness");
        assert_eq!(with(&[(outer, "60\n"), (inner, "0\n")]), 297_000);
        assert_eq!(with(&[(outer, "0\n"), (inner, "60\n")]), 399_400);
    }
}
