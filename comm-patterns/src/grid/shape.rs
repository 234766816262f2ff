//! Chooses how many ranks lie along each dimension, and which rank lies where.

use std::collections::BTreeMap;

use comm_core::Topology;

use super::{coordinates_of, position_of};

/// Cuts an array into `parts` blocks, with a number of them along each dimension that `allows` accepts.
///
/// It prefers the fewest empty blocks, then the smallest largest block with one layer of halo, and then cuts
/// in the earlier dimensions, whose faces are contiguous in memory.
pub(super) fn choose(
    global_shape: &[usize],
    periodic: &[bool],
    parts: usize,
    allows: impl Fn(usize, usize) -> bool,
) -> Option<Vec<usize>> {
    let divisors = Vec::from_iter((1..=parts).filter(|&divisor| parts.is_multiple_of(divisor)));
    // Both measures are products over the dimensions, so the best cut extends a best cut of the later ones.
    // This holds that for each number of blocks: how many have cells, the size of the largest, and the cut.
    let mut best = BTreeMap::from([(1, (1, 1_u128, Vec::new()))]);
    for (d, &len) in global_shape.iter().enumerate().rev() {
        let mut extended = BTreeMap::<usize, (usize, u128, Vec<usize>)>::new();
        for &count in divisors.iter().filter(|&&count| allows(d, count)) {
            let faces = if periodic[d] && count > 1 { 2 } else { (count - 1).min(2) };
            let padded = len.max(1).div_ceil(count) as u128 + faces as u128;
            for (blocks, (filled, size, cut)) in &best {
                let (filled, size) = (filled * count.min(len.max(1)), size.saturating_mul(padded));
                let is_no_worse = |old: &(usize, u128, _)| (old.0, size) <= (filled, old.1);
                let blocks = blocks * count;
                if parts.is_multiple_of(blocks) && extended.get(&blocks).is_none_or(is_no_worse) {
                    extended.insert(blocks, (filled, size, [&[count], &cut[..]].concat()));
                }
            }
        }
        best = extended;
    }
    best.remove(&parts).map(|(.., cut)| cut)
}

/// The rank at each position of a grid of `shape`, in row-major order.
///
/// The grid is cut into equal tiles, as large as can be with no tile on two nodes, and each node fills whole
/// tiles. Where the nodes have equally many ranks, each is one tile.
pub(super) fn place(
    topology: &Topology,
    global_shape: &[usize],
    periodic: &[bool],
    shape: &[usize],
) -> Vec<usize> {
    let nodes = || (0..topology.node_count()).map(|node| topology.ranks_on(node));
    let size = shape.iter().product::<usize>();
    let in_tile = nodes().map(<[usize]>::len).fold(0, greatest_common_divisor);
    let tiles = choose(global_shape, periodic, size / in_tile, |d, count| shape[d].is_multiple_of(count))
        .expect("a divisor of a product is a product of divisors");
    let tile = Vec::from_iter(shape.iter().zip(&tiles).map(|(ranks, tiles)| ranks / tiles));

    let mut ranks = vec![0; size];
    for (index, &rank) in nodes().flatten().enumerate() {
        let (outer, inner) =
            (coordinates_of(index / in_tile, &tiles), coordinates_of(index % in_tile, &tile));
        ranks[position_of((0..shape.len()).map(|d| outer[d] * tile[d] + inner[d]), shape)] = rank;
    }
    ranks
}

fn greatest_common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    fn choose(global_shape: &[usize], parts: usize) -> Vec<usize> {
        super::choose(global_shape, &vec![false; global_shape.len()], parts, |_, _| true).unwrap()
    }

    #[test]
    fn the_cut_follows_the_array() {
        assert_eq!(choose(&[512; 3], 2), [2, 1, 1]);
        assert_eq!(choose(&[512; 3], 64), [4, 4, 4]);
        assert_eq!(choose(&[8192; 3], 128_000).iter().product::<usize>(), 128_000);
        assert_eq!(choose(&[100, 1600], 16), [1, 16]);
        assert_eq!(choose(&[1, 1000, 1000], 9), [1, 3, 3]);
        // No rank is left without cells if that can be helped.
        assert_eq!(choose(&[2, 3], 6), [2, 3]);
        assert_eq!(choose(&[0, 5], 5), [1, 5]);
    }
}
