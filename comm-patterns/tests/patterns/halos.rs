//! Halo exchanges against the global array, which every rank can work out alone.

use bytemuck::Pod;
use comm_test::random::Random;
use unicomm::patterns::{Grid, Halo, HaloPlan};
use unicomm::{Result, Team};

use crate::{LAYOUTS, cases, config, indices, run};

/// What an exchange does with a cell of the local array. The number names a cell of the whole job.
#[derive(Clone, Copy)]
enum Role {
    Owned(usize),
    Ghost(usize),
    Untouched,
}

/// Runs several steps of `plan` with a random type and number of fields and components, and checks every element.
fn check(team: &Team, plan: HaloPlan, roles: &[Role], random: &mut Random) -> Result<()> {
    let sizes = [random.pick(&[0, 1, 1, 1, 2, 3]), random.pick(&[0, 1, 1, 1, 1, 2, 3, 5, 11])];
    let plan = plan.fields(sizes[0]).components(sizes[1]);
    let mut own = Random::new(&[random.key(), team.rank()]);
    let scramble = |value: usize| (value as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    match random.one_in(3) {
        true => steps(team, plan.build(team)?, (roles, sizes), &mut own, |it| (scramble(it) >> 56) as u8),
        false => steps(team, plan.build(team)?, (roles, sizes), &mut own, scramble),
    }
}

fn steps<T: Pod + PartialEq>(
    team: &Team,
    mut halo: Halo<T>,
    (roles, [fields, components]): (&[Role], [usize; 2]),
    random: &mut Random,
    element: impl Fn(usize) -> T,
) -> Result<()> {
    assert_eq!(halo.local_len(), roles.len() * components);
    for step in 0..4 {
        let arrays = |is_after: bool| {
            let value = |field: usize, index: usize| match (roles[index / components], is_after) {
                (Role::Owned(cell), _) | (Role::Ghost(cell), true) => {
                    element(1 + ((cell * components + index % components) * fields + field) * 4 + step)
                }
                _ => element(usize::MAX - team.rank()),
            };
            let array = |field| Vec::from_iter((0..roles.len() * components).map(|at| value(field, at)));
            Vec::from_iter((0..fields).map(array))
        };
        let mut data = arrays(false);
        let is_split = random.one_in(2);
        if is_split {
            let mut source = data.clone();
            halo.start(team, &Vec::from_iter(source.iter().map(Vec::as_slice)))?;
            source.iter_mut().for_each(|array| array.fill(T::zeroed()));
            std::thread::yield_now();
        }
        let mut slices = Vec::from_iter(data.iter_mut().map(Vec::as_mut_slice));
        if is_split { halo.finish(team, &mut slices) } else { halo.exchange(team, &mut slices) }?;
        assert!(data == arrays(true), "rank {} has wrong cells after step {step} of {halo:?}", team.rank());
    }
    Ok(())
}

fn roles_on_grid(grid: &Grid, widths: &[usize], has_corners: bool) -> Vec<Role> {
    let block = grid.block();
    let role = |local: Vec<usize>| {
        let (mut cell, mut outside) = (0, 0);
        for (d, &len) in block.global_shape().iter().enumerate() {
            let within = local[d] as isize - widths[d] as isize;
            let global = block.start()[d] as isize + within;
            if block.shape()[d] == 0 || !(grid.periodic()[d] || (0..len as isize).contains(&global)) {
                return Role::Untouched;
            }
            outside += usize::from(!(0..block.shape()[d] as isize).contains(&within));
            cell = cell * len + global.rem_euclid(len as isize) as usize;
        }
        match outside {
            0 => Role::Owned(cell),
            _ if outside == 1 || has_corners => Role::Ghost(cell),
            _ => Role::Untouched,
        }
    };
    indices(block.with_ghosts(widths).unwrap().local_shape()).into_iter().map(role).collect()
}

fn check_grid(team: &Team, grid: &Grid, widths: &[usize], random: &mut Random) -> Result<()> {
    let has_corners = random.one_in(2);
    let plan = if has_corners { HaloPlan::with_corners(grid, widths) } else { HaloPlan::faces(grid, widths) };
    check(team, plan, &roles_on_grid(grid, widths, has_corners), random)
}

/// Small arrays, so that blocks are uneven or empty, and widths reach past neighbours and around the array.
#[test]
fn ghost_cells_of_random_grids_equal_the_global_array() {
    for (index, layout) in LAYOUTS.into_iter().enumerate() {
        run(layout, |team| {
            for case in 0..cases(16) {
                let mut random = Random::new(&[index, case]);
                let dimensions = random.pick(&[1, 2, 2, 3, 3, 4]);
                let (longest, widest) = [(12, 15), (20, 5), (6, 2), (3, 1)][dimensions - 1];
                let mut draw = |most: usize| if random.one_in(20) { 0 } else { 1 + random.below(most) };
                let cells = Vec::from_iter((0..dimensions).map(|_| draw(longest)));
                let widths = Vec::from_iter((0..dimensions).map(|_| random.below(widest + 2)));
                let periodic = Vec::from_iter((0..dimensions).map(|_| random.one_in(2)));
                let mut shape = vec![0; dimensions];
                if random.one_in(3) {
                    shape[random.below(dimensions)] = team.size();
                }
                check_grid(team, &Grid::with_shape(team, &cells, &periodic, &shape)?, &widths, &mut random)?;
            }
            Ok(())
        });
    }
}

#[test]
fn every_rank_of_a_periodic_cube_has_26_neighbours() {
    run(&Vec::from_iter((0..27).map(|rank| rank % 3)), |team| {
        let (grid, widths) = (Grid::with_shape(team, &[7, 8, 9], &[true; 3], &[3; 3])?, [1, 2, 1]);
        let halo = HaloPlan::with_corners(&grid, &widths).build(team)?;
        let roles = roles_on_grid(&grid, &widths, true);
        steps(team, halo, (&roles, [1, 1]), &mut Random::new(&[team.rank()]), |value| value)
    });
}

#[test]
fn long_columns_and_rows_cross_between_processes() {
    let body = |team: Team| {
        for (case, cells) in [[700, 3], [3, 700], [700, 4], [4, 700]].iter().enumerate() {
            let grid = Grid::with_shape(&team, cells, &[true; 2], &[2, 2])?;
            check_grid(&team, &grid, &[1, 2], &mut Random::new(&[case]))?;
        }
        team.finalize()
    };
    config().processes(4, body).unwrap();
}

/// Runs are copied in several ways, which their length and alignment choose. Both ends of a row may go together.
#[test]
fn runs_of_every_length_are_copied_whole_and_no_further() {
    run(&[0, 0], |team| {
        for len in (1..=18).chain([31, 32, 33, 63, 64, 65, 127, 128, 129, 191, 192, 193, 1100]) {
            let (shape, widths) = ([[2, 1], [1, 2]][len % 2], [1, len]);
            let grid = Grid::with_shape(team, &[2, 2 * len + 1], &[true; 2], &shape)?;
            let (halo, roles) =
                (HaloPlan::faces(&grid, &widths).build(team)?, roles_on_grid(&grid, &widths, false));
            steps(team, halo, (&roles, [1, 1]), &mut Random::new(&[len]), |value| (value % 251) as u8)?;
        }
        Ok(())
    });
}

/// Both ranks send more than a socket or a frame holds before either receives.
#[test]
fn huge_faces_cross_between_nodes() {
    const FACE: usize = 17 << 20;
    run(&[0, 1], |team| {
        let (grid, me) = (Grid::new(team, &[2], &[false])?, team.rank());
        let mut halo = HaloPlan::faces(&grid, &[1]).components(FACE).build::<u8>(team)?;
        let face = |rank: usize| Vec::from_iter((0..17).map(|byte| byte + 100 * rank as u8)).repeat(1 << 20);
        let mut cells = face(me).repeat(3);
        halo.exchange(team, &mut [&mut cells])?;
        assert!(cells[2 * (1 - me) * FACE..][..FACE] == face(1 - me));
        Ok(())
    });
}

/// Some pairs of ranks share nothing, and some share cells one way. A rank may need its own cells.
#[test]
fn ghost_cells_of_random_meshes_equal_their_owners() {
    for (index, layout) in LAYOUTS.into_iter().enumerate() {
        run(layout, |team| {
            for case in 0..cases(8) {
                let (mut random, me, size) = (Random::new(&[index, case]), team.rank(), team.size());
                let owned = Vec::from_iter((0..size).map(|_| random.pick(&[0, 1, 7, 60])));
                let mut roles = Vec::from_iter((0..owned[me]).map(|cell| Role::Owned(cell * size + me)));
                let mut lists = Vec::new();
                // Each pair gets up to two lists.
                for pair in indices(&[2, size, size]) {
                    let (from, to) = (pair[1], pair[2]);
                    let (count, is_run) = (random.below(2) * random.below(owned[from] + 1), random.one_in(2));
                    let cell = |at| if is_run { at } else { random.below(owned[from]) };
                    let (cells, mut order) = (Vec::from_iter((0..count).map(cell)), Vec::from_iter(0..count));
                    if random.one_in(2) {
                        random.shuffle(&mut order);
                    }
                    let ghosts = Vec::from_iter(order.iter().map(|at| roles.len() + at));
                    if to == me {
                        roles.extend(vec![Role::Untouched; count + 1]);
                        (0..count).for_each(|at| roles[ghosts[at]] = Role::Ghost(cells[at] * size + from));
                    }
                    lists.push((from, to, cells, ghosts));
                }
                let mut plan = HaloPlan::from_lists(roles.len());
                for (from, to, cells, ghosts) in lists {
                    plan = if from == me { plan.send(to, &cells) } else { plan };
                    plan = if to == me { plan.receive(from, &ghosts) } else { plan };
                }
                check(team, plan, &roles, &mut random)?;
            }
            Ok(())
        });
    }
}

/// Rank 0 needs nothing, so only the protocol keeps it from overwriting what rank 1 has yet to read.
#[test]
fn a_sender_cannot_run_away_from_its_receiver() {
    for layout in [[0, 0], [0, 1]] {
        run(&layout, |team| {
            let plan = HaloPlan::from_lists(1);
            let plan = if team.rank() == 0 { plan.send(1, &[0]) } else { plan.receive(0, &[0]) };
            let mut halo = plan.build::<usize>(team)?;
            for step in 0..20 {
                let mut cell = [if team.rank() == 0 { step } else { 99 }];
                halo.start(team, &[&cell])?;
                std::thread::sleep(std::time::Duration::from_millis(team.rank() as u64));
                halo.finish(team, &mut [&mut cell])?;
                assert_eq!(cell, [step]);
            }
            Ok(())
        });
    }
}

/// More messages than an inbox holds arrive while their receiver waits in the exchange.
#[test]
fn a_waiting_exchange_takes_in_the_teams_messages() {
    run(&[0, 0], |team| {
        let grid = Grid::new(team, &[2], &[true])?;
        let (mut halo, mut cells) = (HaloPlan::faces(&grid, &[1]).build(team)?, [9, team.rank(), 9]);
        let (sent, received) = if team.rank() == 0 { (2000, 0) } else { (0, 2000) };
        (0..sent).try_for_each(|number: usize| team.send(&[number], 1, 0))?;
        halo.exchange(team, &mut [&mut cells])?;
        assert_eq!(cells[0], 1 - team.rank());
        (0..received)
            .try_for_each(|number| team.recv_vec::<usize>(0, 0).map(|got| assert_eq!(got.0, [number])))
    });
}
