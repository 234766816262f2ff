//! The problem: the seven-point Laplacian with zeros beyond the cube, and a solution that is chosen in advance.

use unicomm::patterns::Block;

/// Each cell of a block: its index in the local array, and its place in the cube.
pub(crate) fn cells(block: &Block) -> impl Iterator<Item = (usize, [isize; 3])> {
    let size = block.global_shape()[0];
    let place =
        move |cell: usize| [cell / size / size, cell / size % size, cell % size].map(|at| at as isize);
    block.rows().flat_map(move |(first, row)| row.zip((first..).map(place)))
}

/// Multiplies the block's part of `vector` by the matrix. Its ghost cells must be up to date.
pub(crate) fn multiply(block: &Block, vector: &[f64], product: &mut [f64]) {
    let (row, plane) = (block.local_shape()[2], block.local_shape()[1] * block.local_shape()[2]);
    for at in block.rows().flat_map(|(_, cells)| cells) {
        let around: f64 = [1, row, plane].map(|step| vector[at - step] + vector[at + step]).iter().sum();
        product[at] = 6.0 * vector[at] - around;
    }
}

/// It has no symmetry, so a halo that is mirrored or misplaced cannot pass.
pub(crate) fn solution(place: [isize; 3], size: usize) -> f64 {
    let is_inside = place.iter().all(|at| (0..size as isize).contains(at));
    let [x, y, z] = place.map(|at| (at + 1) as f64 / size as f64);
    if is_inside { (3.0 * x + 5.0 * y * z).sin() + x * y * y } else { 0.0 }
}

/// The matrix times the solution, worked out with no halo.
pub(crate) fn right_hand_side([x, y, z]: [isize; 3], size: usize) -> f64 {
    let around = [-1, 1].map(|by| [[x + by, y, z], [x, y + by, z], [x, y, z + by]]);
    6.0 * solution([x, y, z], size) - around.as_flattened().iter().map(|&at| solution(at, size)).sum::<f64>()
}
