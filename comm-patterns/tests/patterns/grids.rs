//! Grids and blocks.

use comm_test::random::Random;
use unicomm::patterns::{Block, Grid};

use crate::{LAYOUTS, assert_fails, cases, indices, run};

#[test]
fn blocks_cover_the_array_once_and_neighbours_touch() {
    for layout in LAYOUTS {
        run(layout, |team| {
            for case in 0..cases(8) {
                let mut random = Random::new(&[layout.len(), case]);
                let shape = Vec::from_iter((0..1 + random.below(4)).map(|_| random.below(8)));
                let periodic = Vec::from_iter(shape.iter().map(|_| random.one_in(2)));
                let grid = Grid::new(team, &shape, &periodic)?;
                let coordinates = Vec::from_iter(grid.coordinates().iter().map(|&at| at as isize));
                assert_eq!(grid.rank_at(&coordinates), Some(team.rank()));
                assert_eq!(grid.block_of(team.rank()).as_ref(), Some(grid.block()));
                assert_eq!((grid.block_of(team.size()), grid.rank_at(&[])), (None, None));

                let mut owners = vec![0; shape.iter().product()];
                for block in (0..team.size()).filter_map(|rank| grid.block_of(rank)) {
                    for (first, row) in block.rows() {
                        owners[first..][..row.len()].iter_mut().for_each(|count| *count += 1);
                    }
                }
                assert!(owners.iter().all(|&count| count == 1), "{grid:?}");

                for d in 0..shape.len() {
                    let (at, ranks) = (grid.coordinates()[d], grid.shape()[d]);
                    let next = grid.neighbour(d, 1).and_then(|rank| grid.block_of(rank));
                    let (mut start, is_last) = (grid.block().start().to_vec(), at + 1 == ranks);
                    start[d] = if is_last { 0 } else { start[d] + grid.block().shape()[d] };
                    let expected = (periodic[d] || !is_last).then_some(&start[..]);
                    assert_eq!(next.as_ref().map(Block::start), expected, "{grid:?}");
                    assert_eq!(grid.neighbour(d, isize::MAX).is_some(), periodic[d]);
                }
            }
            Ok(())
        });
    }
}

#[test]
fn the_rows_of_a_block_skip_its_ghost_cells() {
    let block = Block::new(&[4, 5, 6], &[1, 2, 3], &[2, 2, 3]).unwrap().with_ghosts(&[1, 0, 2]).unwrap();
    assert_eq!((block.local_shape(), block.local_len()), (&[4, 2, 7][..], 56));
    assert_eq!(Vec::from_iter(block.rows()), [(45, 16..19), (51, 23..26), (75, 30..33), (81, 37..40)]);
    assert_fails(Block::new(&[4], &[usize::MAX], &[2]), "InvalidArgument", "is not in an array");
    assert_fails(block.with_ghosts(&[1, usize::MAX, 1]), "InvalidArgument", "too many cells");
}

#[test]
fn each_node_gets_a_square_however_its_ranks_are_numbered() {
    let layout = Vec::from_iter((0..16).map(|rank| rank % 4));
    run(&layout, |team| {
        let grid = Grid::new(team, &[400, 400], &[false; 2])?;
        assert_eq!(grid.shape(), [4, 4]);
        let node_at = |y: usize, x: usize| layout[grid.rank_at(&[y as isize, x as isize]).unwrap()];
        assert!(indices(&[4, 4]).iter().all(|at| node_at(at[0], at[1]) == node_at(at[0] & 2, at[1] & 2)));
        Ok(())
    });
}

#[test]
fn a_team_along_some_dimensions_is_in_the_order_of_the_grid() {
    run(&[0, 1, 0, 1, 0, 1], |team| {
        let grid = Grid::with_shape(team, &[9, 9, 9], &[false; 3], &[0, 1, 2])?;
        let [y, 0, x] = grid.coordinates()[..] else { panic!("{grid:?}") };
        for (dimensions, expected) in
            [(&[2][..], vec![[y, 0], [y, 1]]), (&[0, 1], vec![[0, x], [1, x], [2, x]]), (&[], vec![[y, x]])]
        {
            let along = grid.team_along(team, dimensions)?;
            let mut members = vec![[9, 9]; along.size()];
            along.all_gather(&[[y, x]], &mut members)?;
            assert_eq!(members, expected);
            along.finalize()?;
        }
        assert_fails(grid.team_along(team, &[3]), "InvalidArgument", "no dimension 3");
        assert_fails(grid.team_along(team, &[team.rank() % 2]), "Mismatch", "along [1]");
        Ok(())
    });
}

#[test]
fn a_bad_grid_is_refused_on_every_rank() {
    run(&[0, 0, 1], |team| {
        let is_odd = team.rank() == 1;
        assert_fails(Grid::new(team, &[], &[]), "InvalidArgument", "1 to 64 dimensions");
        assert_fails(Grid::new(team, &[usize::MAX; 2], &[true; 2]), "InvalidArgument", "too many cells");
        assert_fails(Grid::with_shape(team, &[8, 8], &[true; 2], &[2, 0]), "InvalidArgument", "do not fill");
        let periodic = vec![true; 1 + usize::from(is_odd)];
        assert_fails(Grid::new(team, &[8], &periodic), "InvalidArgument", "`periodic` has 2 entries");
        assert_fails(Grid::new(team, &[8], &[is_odd]), "Mismatch", "rank 1 made a grid of [3] ranks");
        assert_fails(Grid::new(team, &[8 + usize::from(is_odd)], &[true]), "Mismatch", "over [9] cells");
        Ok(())
    });
}
