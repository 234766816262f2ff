//! What this machine's cores and caches are like.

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
