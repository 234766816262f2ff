//! The order in which reductions fold, as the manual gives it, written apart from the library's.

use unicomm::Team;

/// Folds `value` of every rank. The user's `function`s keep to the order of the ranks.
pub(crate) fn fold<V>(
    team: &Team,
    is_function: bool,
    value: impl Fn(usize) -> V,
    combine: impl Fn(V, V) -> V,
) -> V {
    let topology = team.topology();
    if topology.node_count() == 1 {
        return (0..team.size()).map(value).reduce(combine).unwrap();
    }
    let mut groups = Vec::from_iter((0..topology.node_count()).map(|node| topology.ranks_on(node)));
    if is_function {
        groups =
            groups.iter().flat_map(|ranks| ranks.chunk_by(|before, after| before + 1 == *after)).collect();
        groups.sort();
    }
    let of_group = |ranks: &[usize]| in_pairs(ranks.iter().map(|&rank| value(rank)).collect(), &combine);
    in_pairs(groups.into_iter().map(of_group).collect(), &combine)
}

fn in_pairs<V>(mut values: Vec<V>, combine: &impl Fn(V, V) -> V) -> V {
    while values.len() > 1 {
        let pairs = values.len() - values.len().next_power_of_two() / 2;
        let mut rest = values.into_iter();
        values = (0..pairs).map(|_| combine(rest.next().unwrap(), rest.next().unwrap())).collect();
        values.extend(rest);
    }
    values.remove(0)
}

/// Folds `value` of the first `count` ranks as a scan does.
pub(crate) fn prefix<V>(
    team: &Team,
    count: usize,
    value: impl Fn(usize) -> V,
    combine: impl Fn(V, V) -> V,
) -> Option<V> {
    let mut values = Vec::from_iter((0..count).map(value));
    while team.topology().node_count() > 1 && values.len() > 1 {
        // Pairs are made from the last rank backwards.
        let (odd, mut rest) = (values.len() % 2, values.into_iter());
        values = rest.by_ref().take(odd).collect();
        values.extend(std::iter::from_fn(|| Some(combine(rest.next()?, rest.next()?))));
    }
    values.into_iter().reduce(combine)
}
