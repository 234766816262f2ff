//! Which cache and which memory a rank is close to.

use std::ptr::NonNull;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The last-level cache and the NUMA node that all of a rank's cores share, where they share one.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Domain {
    pub(crate) cache: Option<u32>,
    pub(crate) numa_node: Option<u32>,
}

const CPUS: &str = "/sys/devices/system/cpu";

impl Domain {
    /// That of the calling thread.
    pub(crate) fn own() -> Self {
        let Ok(allowed) = sched_getaffinity(None) else { return Self::default() };
        Self::of(CPUS, &Vec::from_iter((0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core))))
    }

    fn of(cpus: &str, cores: &[usize]) -> Self {
        let lies_within = |list: String| {
            let ranges = parse_list(&list)?;
            let has = |core| ranges.iter().any(|range| range.contains(core));
            cores.iter().all(has).then(|| *ranges[0].start() as u32)
        };
        let first = format!("{cpus}/cpu{}", cores.first().unwrap_or(&0));
        let read = |file: &str| std::fs::read_to_string(format!("{first}/{file}")).ok();
        let mut entries = std::fs::read_dir(&first).into_iter().flatten().flatten();
        let node = entries.find_map(|it| it.file_name().to_str()?.strip_prefix("node")?.parse::<u32>().ok());
        let holds_all = |node: &u32| read(&format!("node{node}/cpulist")).and_then(lies_within).is_some();
        let cache = read("cache/index3/shared_cpu_list").and_then(lies_within);
        Self { cache, numa_node: node.filter(holds_all) }
    }

    /// As a word of shared memory, in which zero stands for the default.
    pub(crate) fn pack(self) -> u64 {
        let half = |number: Option<u32>| number.map_or(0, |number| u64::from(number) + 1);
        half(self.cache) << 32 | half(self.numa_node)
    }

    pub(crate) fn unpack(word: u64) -> Self {
        Self { cache: ((word >> 32) as u32).checked_sub(1), numa_node: (word as u32).checked_sub(1) }
    }
}

/// Reads a list of cores such as `0-7,64-71`.
pub(super) fn parse_list(list: &str) -> Option<Vec<std::ops::RangeInclusive<usize>>> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').map(range).collect()
}

/// Asks that the pages of a shared mapping come from `numa_node`, for every process that maps them. Only speed depends
/// on this, so a refusal is ignored.
pub(super) fn prefer(start: NonNull<u8>, len: usize, numa_node: u32) {
    let mut mask = vec![0_u64; numa_node as usize / 64 + 1];
    mask[numa_node as usize / 64] = 1 << (numa_node % 64);
    let (start, bits) = (start.as_ptr(), 64 * mask.len() + 1);
    // SAFETY: the call changes no byte. The kernel reads one bit less of the mask than it is told.
    unsafe { libc::syscall(libc::SYS_mbind, start, len, libc::MPOL_PREFERRED, mask.as_ptr(), bits, 0) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rank_has_the_domains_that_hold_all_its_cores() {
        let cpus = tempfile::tempdir().unwrap();
        for (file, list) in
            [("cache/index3/shared_cpu_list", "4-7,20-23\n"), ("node3/cpulist", "0-11,16-27\n")]
        {
            let path = cpus.path().join("cpu5").join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, list).unwrap();
        }
        let of = |cores: &[usize]| Domain::unpack(Domain::of(cpus.path().to_str().unwrap(), cores).pack());
        assert_eq!(of(&[5, 21]), Domain { cache: Some(4), numa_node: Some(3) });
        assert_eq!(of(&[5, 8]), Domain { cache: None, numa_node: Some(3) });
        assert_eq!(of(&[5, 12]), Domain::default());
        assert_eq!(of(&[6]), Domain::default());
    }
}
