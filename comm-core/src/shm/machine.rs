//! What this machine's cores and caches are like.

use std::path::Path;

use comm_bytes::internal::control_groups;
use rustix::thread::{CpuSet, sched_getaffinity};

/// The words in a mask of cores.
pub(super) const CORE_WORDS: usize = CpuSet::MAX_CPU / 64;

/// The cores that this thread may run on. If the kernel has too many to tell, all.
pub(super) fn allowed_cores() -> [u64; CORE_WORDS] {
    let Ok(allowed) = sched_getaffinity(None) else { return [u64::MAX; CORE_WORDS] };
    std::array::from_fn(|word| {
        (0..64).fold(0, |mask, bit| mask | u64::from(allowed.is_set(word * 64 + bit)) << bit)
    })
}

/// How many cores' worth of time the process's control groups allow it, if they set a limit.
pub(super) fn core_quota() -> Option<f64> {
    quota_in(&|path| std::fs::read_to_string(path).unwrap_or_default())
}

fn quota_in(read: &dyn Fn(&Path) -> String) -> Option<f64> {
    let quota = |(group, is_unified): (std::path::PathBuf, bool)| {
        let files: &[_] = if is_unified { &["cpu.max"] } else { &["cpu.cfs_quota_us", "cpu.cfs_period_us"] };
        let text = Vec::from_iter(files.iter().map(|name| read(&group.join(name)))).join(" ");
        // No limit is "max" or -1.
        let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
        Some(numbers.next()?? as f64 / numbers.next()?? as f64)
    };
    control_groups(&read("/proc/self/cgroup".as_ref()), "cpu").filter_map(quota).min_by(f64::total_cmp)
}

/// The size of a core's second-level cache, or a typical one if the kernel does not say.
pub(crate) fn private_cache_size() -> usize {
    cache_size(2).unwrap_or(1 << 20)
}

/// Likewise for the third level, which cores share.
pub(crate) fn shared_cache_size() -> usize {
    cache_size(3).unwrap_or(32 << 20)
}

/// How many cores share that one.
pub(super) fn cores_per_cache() -> usize {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/cpu0/cache/index3/shared_cpu_list").ok();
    list.and_then(|list| super::domains::parse_list(&list))
        .map_or(usize::MAX, |runs| runs.into_iter().flatten().count())
}

/// Entries 0 and 1 are the two first-level caches, so from there on the index is the level.
fn cache_size(level: usize) -> Option<usize> {
    let text =
        std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{level}/size")).ok()?;
    text.trim().strip_suffix('K')?.parse::<u32>().ok().filter(|&kib| kib > 0).map(|kib| (kib as usize) << 10)
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_tightest_enclosing_group_sets_the_quota() {
        let files = [
            ("job/cpu.max", "150000 100000\n"),
            ("job/step/cpu.max", "max 100000\n"),
            ("job/step/task/cpu.max", "400000 100000\n"),
            ("cpu/cpu.cfs_quota_us", "-1\n"),
            ("cpu/cpu.cfs_period_us", "100000\n"),
            ("cpu/old/cpu.cfs_quota_us", "25000\n"),
            ("cpu/old/cpu.cfs_period_us", "50000\n"),
        ];
        let quota = |groups: &str| {
            super::quota_in(&|path| match path.strip_prefix("/sys/fs/cgroup") {
                Ok(path) => files.iter().find(|file| path == file.0).map_or("", |file| file.1).into(),
                Err(_) => groups.into(),
            })
        };
        assert_eq!(quota("0::/job/step/task\n"), Some(1.5));
        assert_eq!(quota("3:cpuset:/job\n2:cpu,cpuacct:/old\n0::/\n"), Some(0.5));
        assert_eq!(quota("3:cpuset:/old\n2:cpu,cpuacct:/\n0::/free\n"), None);
    }
}
