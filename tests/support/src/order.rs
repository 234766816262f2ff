//! The order in which reductions fold, as the manual gives it, written apart from the library's.

use comm_core::Team;

fn nodes(team: &Team) -> Vec<&[usize]> {
    Vec::from_iter((0..team.topology().node_count()).map(|node| team.topology().ranks_on(node)))
}

fn has_nodes_in_order(team: &Team) -> bool {
    nodes(team).concat().is_sorted()
}

/// Neighbours, then pairs of neighbours, and so on.
fn pairwise<V>(mut values: Vec<V>, combine: &impl Fn(V, V) -> V) -> V {
    if values.len() == 1 {
        return values.remove(0);
    }
    let right = values.split_off(values.len().next_power_of_two() / 2);
    combine(pairwise(values, combine), pairwise(right, combine))
}

/// The nodes in groups of one or two, so that the groups number a power of two. The pairs come first.
fn corners(nodes: usize) -> Vec<Vec<usize>> {
    let (corners, mut rest) = (1 << nodes.ilog2(), 0..nodes);
    let size = |corner| if corner < nodes - corners { 2 } else { 1 };
    Vec::from_iter((0..corners).map(|corner| rest.by_ref().take(size(corner)).collect()))
}

fn fold_corners<V>(corners: &[Vec<usize>], total: &impl Fn(usize) -> V, combine: &impl Fn(V, V) -> V) -> V {
    let of_corner = |nodes: &Vec<usize>| pairwise(nodes.iter().map(|&node| total(node)).collect(), combine);
    pairwise(corners.iter().map(of_corner).collect(), combine)
}

/// Folds `value` of every rank. The user's `function`s keep to the order of the ranks.
pub fn fold<V>(team: &Team, is_function: bool, value: impl Fn(usize) -> V, combine: impl Fn(V, V) -> V) -> V {
    if is_function && !has_nodes_in_order(team) {
        return pairwise((0..team.size()).map(value).collect(), &combine);
    }
    let nodes = nodes(team);
    let total = |node: usize| pairwise(nodes[node].iter().map(|&rank| value(rank)).collect(), &combine);
    fold_corners(&corners(nodes.len()), &total, &combine)
}

/// Folds `value` of the first `count` ranks as a scan does on this rank.
pub fn prefix<V>(
    team: &Team,
    count: usize,
    value: impl Fn(usize) -> V,
    combine: impl Fn(V, V) -> V,
) -> Option<V> {
    if !has_nodes_in_order(team) {
        return (0..count).map(value).reduce(combine);
    }
    let (nodes, own) = (nodes(team), team.topology().node());
    let total = |node: usize| nodes[node].iter().map(|&rank| value(rank)).reduce(&combine).unwrap();
    let corners = corners(nodes.len());
    let corner = corners.iter().position(|nodes| nodes.contains(&own)).unwrap();
    // Each bit of the corner's number stands for a run of corners before it. The nearest is taken first.
    let runs = (0..usize::BITS).map(|bit| 1 << bit).filter(|width| corner & width != 0);
    let before = runs
        .map(|width| fold_corners(&corners[corner & !(2 * width - 1)..][..width], &total, &combine))
        .reduce(|right, left| combine(left, right));
    let partner = (corners[corner][0] != own).then(|| total(own - 1));
    let on_node = (nodes[own][0]..count).map(&value).reduce(&combine);
    [before, partner, on_node].into_iter().flatten().reduce(&combine)
}
