//! Each rank's share of the node's cores.

use std::sync::atomic::Ordering::Relaxed;

use super::{Node, machine};

impl Node {
    /// How many threads `rank` can run without taking time from the job's other ranks; at least one.
    pub(crate) fn threads_for(&self, rank: usize) -> usize {
        let mask = |rank: usize| self.entry(rank).cores.each_ref().map(|word| word.load(Relaxed));
        // A container's quota can be less than the mask.
        let usable = std::thread::available_parallelism().map_or(1, usize::from);
        share(&mask(rank), &Vec::from_iter(self.ranks_here().map(mask)), usable)
    }
}

type Mask = [u64; machine::CORE_WORDS];

/// Each core counts in equal parts for the ranks that may run on it.
fn share(mine: &Mask, all: &[Mask], usable: usize) -> usize {
    let has = |mask: &Mask, core: usize| mask[core / 64] >> (core % 64) & 1 == 1;
    let parts: Vec<f64> = (0..64 * mine.len())
        .filter(|&core| has(mine, core))
        .map(|core| 1.0 / all.iter().filter(|mask| has(mask, core)).count() as f64)
        .collect();
    let mean = parts.iter().sum::<f64>() / parts.len() as f64;
    // Three thirds must not round down.
    ((mean * usable.min(parts.len()) as f64 + 1e-6) as usize).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cores_are_shared_by_the_ranks_that_may_run_on_them() {
        let of_first = |masks: &[u64], usable| {
            let widen = |&low| std::array::from_fn(|word| if word == 0 { low } else { 0 });
            let all: Vec<Mask> = masks.iter().map(widen).collect();
            share(&all[0], &all, usable)
        };
        assert_eq!(of_first(&[0xfff; 3], 12), 4, "unbound");
        assert_eq!(of_first(&[0x0f, 0xf0], 4), 4, "bound to cores");
        assert_eq!(of_first(&[0x0f, 0x0f, 0xf0, 0xf0], 4), 2, "bound to packages");
        assert_eq!(of_first(&[0b11; 5], 2), 1, "crowded");
        assert_eq!(of_first(&[u64::MAX; 2], 8), 4, "under a quota");
    }
}
