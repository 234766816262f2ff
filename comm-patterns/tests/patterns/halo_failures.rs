//! Plans that disagree, calls out of order, and neighbours that are lost.

use std::mem;
use std::time::Duration;

use unicomm::patterns::{Grid, Halo, HaloPlan};
use unicomm::{Error, Result, Team};

use crate::{assert_fails, config, run};

/// One cell for each rank.
fn ring(team: &Team) -> Result<Halo<u64>> {
    HaloPlan::faces(&Grid::new(team, &[team.size()], &[true])?, &[1]).build(team)
}

#[test]
fn plans_that_disagree_give_mismatch_on_every_rank() {
    run(&[0, 0, 1], |team| {
        let (me, odd) = (team.rank(), usize::from(team.rank() == 2));
        let grids = [Grid::new(team, &[6, 6], &[true; 2])?, Grid::new(team, &[6, 7], &[true; 2])?];
        let (plain, lists) = (HaloPlan::faces(&grids[0], &[1, 1]), HaloPlan::from_lists(4));
        let either = |usual: &HaloPlan, other| if me == 2 { other } else { usual.clone() };
        let pair = if me == 0 { lists.clone().send(2, &[0, 1]) } else { lists.clone() };
        for (plan, words) in [
            (HaloPlan::faces(&grids[0], &[1, 1 + odd]), "widths [1, 2]"),
            (HaloPlan::faces(&grids[odd], &[1, 1]), "[6, 7] cells"),
            (either(&plain, HaloPlan::with_corners(&grids[0], &[1, 1])), "corners"),
            (plain.clone().fields(1 + odd), "rank 2 built a halo for 2 fields"),
            (plain.clone().components(1 + odd), "2 x u64"),
            (either(&plain, lists.clone()), "from lists"),
            (pair.clone(), "rank 0 sends 2 cells to rank 2, which receives 0"),
            (
                either(&pair, lists.clone().receive(0, &[3])),
                "rank 0 sends 2 cells to rank 2, which receives 1",
            ),
            (either(&lists, lists.clone().receive(1, &[3])), "rank 1 sends 0 cells to rank 2"),
            (either(&lists, lists.clone().send(2, &[3])), "rank 2 sends 1 cells to rank 2"),
        ] {
            assert_fails(plan.build::<u64>(team), "Mismatch", words);
        }
        let built =
            if me == 2 { plain.build::<f64>(team).map(drop) } else { plain.build::<u64>(team).map(drop) };
        assert_fails(built, "Mismatch", "1 x f64");
        Ok(())
    });
}

#[test]
fn one_bad_plan_is_refused_on_every_rank() {
    run(&[0, 1], |team| {
        let (grid, lists) = (Grid::new(team, &[4, 4], &[true; 2])?, HaloPlan::from_lists(4));
        let alone = team.split(team.rank(), 0)?;
        let foreign = Grid::new(&alone, &[4], &[true])?;
        for (bad, variant, words) in [
            (HaloPlan::faces(&grid, &[1]), "InvalidArgument", "as many widths"),
            (HaloPlan::faces(&grid, &[usize::MAX, 1]), "InvalidArgument", "too many cells"),
            (HaloPlan::with_corners(&grid, &[1 << 28; 2]), "OutOfMemory", "cannot fit"),
            (HaloPlan::faces(&grid, &[1, 1]).fields(usize::MAX), "InvalidArgument", "too many"),
            (HaloPlan::faces(&grid, &[1, 1]).send(0, &[0]), "InvalidArgument", "from_lists"),
            (HaloPlan::faces(&foreign, &[1]), "InvalidArgument", "pass the grid's team"),
            (lists.clone().send(2, &[0]), "InvalidArgument", "no rank 2"),
            (lists.clone().send(0, &[usize::MAX, 0]), "InvalidArgument", "in an array of 4"),
            (lists.clone().receive(0, &[4]), "InvalidArgument", "has cell 4"),
            (lists.clone().receive(0, &[1]).receive(1, &[1]), "InvalidArgument", "received twice"),
        ] {
            let plan = if team.rank() == 1 { bad } else { lists.clone() };
            assert_fails(plan.build::<u64>(team), variant, words);
        }
        assert_fails(HaloPlan::faces(&grid, &[1, 1]).fields(1 << 52).build::<u64>(team), "OutOfMemory", "");
        Ok(())
    });
}

#[test]
fn a_refused_call_changes_nothing() {
    run(&[0, 0], |team| {
        let (mut halo, me, other) = (ring(team)?, team.rank() as u64, 1 - team.rank() as u64);
        let mut cells = [7, me, 7];
        assert_fails(halo.finish(team, &mut [&mut cells]), "InvalidArgument", "no exchange has been started");
        assert_fails(
            halo.start(team, &[&cells[1..]]),
            "InvalidArgument",
            "3 elements, and those given have [2]",
        );
        assert_fails(halo.start(team, &[&cells, &cells]), "InvalidArgument", "have [3, 3]");
        halo.start(team, &[&cells])?;
        assert_fails(halo.start(team, &[&cells]), "InvalidArgument", "has not been finished");
        assert_fails(halo.exchange(team, &mut [&mut cells]), "InvalidArgument", "has not been finished");
        assert_fails(halo.finish(team, &mut []), "InvalidArgument", "have []");
        halo.finish(team, &mut [&mut cells])?;
        assert_eq!(cells, [other, me, other]);
        Ok(())
    });
}

#[test]
fn a_halo_that_is_dropped_or_forgotten_after_its_start_still_delivers() {
    for layout in [[0, 0, 0], [0, 1, 2]] {
        run(&layout, |team| {
            let (mut halo, mut cells) = (ring(team)?, vec![7, team.rank() as u64, 7]);
            if team.rank() == 1 {
                team.barrier()?;
                halo.exchange(team, &mut [&mut cells])?;
                assert_eq!(cells, [0, 1, 2]);
                return Ok(());
            }
            halo.start(team, &[&cells])?;
            drop(cells);
            if team.rank() == 0 {
                drop(halo)
            } else {
                mem::forget(halo)
            }
            team.barrier()
        });
    }
}

/// Rank 1 is busy throughout, so the job is at no standstill.
#[test]
fn a_neighbour_that_leaves_is_named() {
    for layout in [[0, 0, 0, 0], [0, 0, 1, 1]] {
        let is_over = std::sync::Barrier::new(2);
        let body = |team: Team| {
            let plan = HaloPlan::from_lists(1);
            let plan = match team.rank() {
                0 => plan.receive(3, &[0]),
                3 => plan.send(0, &[0]),
                _ => plan,
            };
            let mut halo = plan.build::<u8>(&team)?;
            halo.exchange(&team, &mut [&mut [0]])?;
            let outcome = (team.rank() == 0).then(|| halo.exchange(&team, &mut [&mut [0]]));
            if team.rank() < 2 {
                is_over.wait();
            }
            Ok(outcome)
        };
        let outcome = config().threads_on_nodes(&layout, body).unwrap().remove(0);
        assert!(matches!(outcome, Some(Err(Error::PeerLost { rank: 3, .. }))), "{outcome:?}");
    }
}

/// The error passes from neighbour to neighbour, around a ring.
#[test]
fn a_rank_that_is_killed_fails_every_other() {
    let body = |team: Team| {
        let (mut halo, mut cells) = (ring(&team)?, [0; 3]);
        for step in 0..100 {
            if (team.rank(), step) == (2, 10) {
                halo.start(&team, &[&cells])?;
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                    .unwrap();
            }
            if let Err(error) = halo.exchange(&team, &mut [&mut cells]) {
                assert!(matches!(error, Error::PeerLost { rank: 2, .. }), "{error:?}");
                assert!(halo.finish(&team, &mut [&mut cells]).is_err());
                return Ok(());
            }
        }
        panic!("rank {} went on without rank 2", team.rank())
    };
    config().keep_going(true).processes(6, body).unwrap();
}

#[test]
fn a_finish_that_timed_out_names_the_late_rank_and_can_be_repeated() {
    let has_timed_out = std::sync::Barrier::new(2);
    // The limit is for every wait, so the ranks must not be slow elsewhere by that much.
    let outcome = config().timeout(Duration::from_secs(1)).threads(2, |team| {
        // Along the second dimension each rank is its own neighbour.
        let mut halo = HaloPlan::faces(&Grid::new(&team, &[2, 1], &[true; 2])?, &[1, 1]).build(&team)?;
        let mut cells = [7, 7, 7, 7, 1 + team.rank(), 7, 7, 7, 7];
        let first = (team.rank() == 0).then(|| halo.exchange(&team, &mut [&mut cells]));
        has_timed_out.wait();
        match first {
            Some(Err(Error::Timeout { missing, .. })) if missing == [1] => {
                halo.finish(&team, &mut [&mut cells])?
            }
            Some(other) => panic!("{other:?}"),
            None => halo.exchange(&team, &mut [&mut cells])?,
        }
        Ok(cells)
    });
    assert_eq!(outcome.unwrap(), [[7, 2, 7, 1, 1, 1, 7, 2, 7], [7, 1, 7, 2, 2, 2, 7, 1, 7]]);
}
