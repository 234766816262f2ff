//! A short form of the list of the ranks on a node.

/// The ranks of a node, as runs of a first rank, a stride and a count. Launchers' layouts take one run or few.
pub type Runs = Vec<[u32; 3]>;

/// `ranks` ascend.
pub fn runs_of(ranks: impl IntoIterator<Item = usize>) -> Runs {
    let mut runs = Runs::new();
    for rank in ranks.into_iter().map(|rank| rank as u32) {
        match runs.last_mut() {
            Some([first, stride, count @ 1]) => (*stride, *count) = (rank - *first, 2),
            Some([first, stride, count]) if rank == *first + *stride * *count => *count += 1,
            _ => runs.push([rank, 1, 1]),
        }
    }
    runs
}

/// In ascending order.
pub fn ranks_in(runs: &Runs) -> impl Iterator<Item = usize> {
    runs.iter().flat_map(|run| (0..run[2] as usize).map(|step| run[0] as usize + step * run[1] as usize))
}
