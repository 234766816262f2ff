//! Which CPUs each rank of the local launcher runs on.

use std::collections::BTreeMap;
use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs of each rank, from those that this process may use. Empty if the ranks do not fit.
pub(super) fn plan(ranks: usize) -> Vec<CpuSet> {
    let Ok(allowed) = sched_getaffinity(None) else { return Vec::new() };
    if ranks == 1 || ranks > allowed.count() as usize {
        return Vec::new();
    }
    // Both files begin with the lowest CPU that they list, which names the core or the package.
    let first_in = |cpu: usize, file: &str| {
        let list = fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/{file}")).ok()?;
        list.split(|c: char| !c.is_ascii_digit()).next()?.parse::<usize>().ok()
    };
    let mut cores = BTreeMap::<usize, Vec<usize>>::new();
    for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)) {
        cores.entry(first_in(cpu, "thread_siblings_list").unwrap_or(cpu)).or_default().push(cpu);
    }
    let mut cores = Vec::from_iter(cores.into_values());
    if cores.len() > 2 {
        // Some machines number their CPUs alternately between packages.
        cores.sort_by_cached_key(|core| first_in(core[0], "core_siblings_list"));
    }
    let to_set = |cpus: Vec<usize>| {
        let mut set = CpuSet::new();
        cpus.into_iter().for_each(|cpu| set.set(cpu));
        set
    };
    share(&cores, ranks).into_iter().map(to_set).collect()
}

/// Splits `cores`, each a list of hardware threads, between ranks that do not outnumber the threads.
///
/// While there are enough, a rank gets a run of whole cores and not just one: its own threads can then
/// spread, and two small jobs do not both crowd onto the first cores. Neighbouring ranks stay close.
fn share(cores: &[Vec<usize>], ranks: usize) -> Vec<Vec<usize>> {
    if ranks <= cores.len() {
        let start = |rank: usize| rank * cores.len() / ranks;
        return (0..ranks).map(|rank| cores[start(rank)..start(rank + 1)].concat()).collect();
    }
    let mut threads: Vec<_> = (cores.iter().enumerate())
        .flat_map(|(core, cpus)| cpus.iter().enumerate().map(move |(sibling, &cpu)| (sibling, core, cpu)))
        .collect();
    threads.sort_unstable();
    threads.truncate(ranks);
    threads.sort_unstable_by_key(|&(sibling, core, _)| (core, sibling));
    threads.into_iter().map(|(_, _, cpu)| vec![cpu]).collect()
}

#[cfg(test)]
mod tests {
    use super::share;

    #[test]
    fn ranks_share_a_core_only_when_they_outnumber_the_cores() {
        let cores = [vec![0, 1], vec![2, 3], vec![4], vec![6, 7]];
        assert_eq!(share(&cores, 2), [vec![0, 1, 2, 3], vec![4, 6, 7]]);
        assert_eq!(share(&cores, 4), cores);
        assert_eq!(share(&cores, 5), [[0], [1], [2], [4], [6]]);
        assert_eq!(share(&cores, 7), [[0], [1], [2], [3], [4], [6], [7]]);
    }
}
