//! Short non-blocking collectives that are in flight together share frames, and give what they would one by one.

use std::sync::Barrier;

use comm_test::order;
use comm_test::random::Random;
use unicomm::{Error, Op, Result, Team};

use crate::link::Fabric;
use crate::{simulate, term};

/// Single ranks, pairs that join a neighbour first, and ranks that were dealt out in turn.
const LAYOUTS: [&[u32]; 3] = [&[0, 1], &[0, 0, 0, 1, 2, 2], &[0, 1, 2, 3, 0, 1, 2, 0]];

/// Waits for a call, and checks its result.
type Finish = Box<dyn FnOnce() -> Result<()>>;

/// The kinds of call that can follow another.
const SHORT_KINDS: usize = 9;

/// Starts a call of some kind, whose data depends on `number`.
fn start(team: &Team, kind: usize, number: usize) -> Result<Finish> {
    let (me, size, root) = (team.rank(), team.size(), number % team.size());
    let (len, ranks) = (number % 4, Vec::from_iter((0..size).map(|rank| rank + number)));
    macro_rules! gives {
        ($request:expr, $part:expr, $expected:expr) => {{
            let (request, expected) = ($request?, $expected);
            Box::new(move || request.wait().map(|got| assert_eq!($part(got), expected, "call {number}")))
        }};
    }
    let (whole, second) = (|data: Vec<usize>| data, |(_, data): (Vec<usize>, Vec<usize>)| data);
    let sum = |len| vec![ranks.iter().sum::<usize>(); len];
    Ok(match kind {
        0 => gives!(team.start_barrier(), |()| 0, 0),
        1 => {
            let sum = order::fold(team, false, |rank| term(rank + number), |left, right| left + right);
            gives!(team.start_all_reduce(vec![term(me + number); len], Op::Sum), |data| data, vec![sum; len])
        }
        2 => {
            let expected = if me == root { sum(len) } else { vec![ranks[me]; len] };
            gives!(team.start_reduce(vec![ranks[me]; len], Op::Sum, root), whole, expected)
        }
        3 => {
            let request = team.start_reduce_scatter(ranks.clone(), vec![0], Op::Sum);
            gives!(request, second, vec![ranks[me] * size])
        }
        4 => gives!(
            team.start_broadcast(vec![ranks[me] as u8; len], root),
            |data| data,
            vec![ranks[root] as u8; len]
        ),
        5 => {
            let expected = if me == root { ranks.clone() } else { vec![0; size] };
            gives!(team.start_gather(vec![ranks[me]], vec![0; size], root), second, expected)
        }
        6 => gives!(team.start_scatter(ranks.clone(), vec![0], root), second, vec![ranks[me]]),
        7 => gives!(team.start_all_gather(vec![ranks[me]], vec![0; size]), second, ranks),
        8 => {
            let request =
                team.start_all_to_all(Vec::from_iter(ranks.iter().map(|to| to * me)), vec![0; size]);
            gives!(request, second, Vec::from_iter((0..size).map(|from| ranks[me] * from)))
        }
        9 => gives!(team.start_scan(vec![1], Op::Sum), whole, vec![me + 1]),
        10 => gives!(team.start_all_reduce(vec![ranks[me]; 3000], Op::Sum), whole, sum(3000)),
        _ => gives!(
            team.start_all_gather_varying(vec![ranks[me]], vec![0; size], &vec![1; size]),
            second,
            ranks
        ),
    })
}

/// Runs `body` on each layout. It is given a way to run a step on all ranks during which no frame arrives.
fn with_held_frames(body: impl Fn(&Team, &Fabric, &dyn Fn(&mut dyn FnMut())) -> Result<()> + Sync) {
    for node_of in LAYOUTS {
        let (fabric, all) = (Fabric::new(node_of.len(), 0), Barrier::new(node_of.len()));
        let hold = |is_on| {
            all.wait().is_leader().then(|| fabric.set_lock_step(is_on));
            all.wait();
        };
        simulate(node_of, &fabric, |team| {
            body(team, &fabric, &|step| {
                hold(true);
                step();
                hold(false);
            })
        });
    }
}

#[test]
fn they_share_frames() {
    const CALLS: usize = 60;
    with_held_frames(|team, fabric, while_held| {
        let mut calls = Vec::new();
        while_held(&mut || {
            (team.rank() == 0).then(|| fabric.take_sent());
            calls.extend((0..CALLS).map(|number| start(team, number % SHORT_KINDS, number)))
        });
        calls.into_iter().try_for_each(|finish| finish?())?;
        if team.rank() == 0 {
            // One by one, it would send one or two for each.
            let frames = fabric.take_sent()[0];
            assert!(frames < CALLS as u64 / 3, "{frames}");
        }
        Ok(())
    });
}

#[test]
fn ranks_may_have_different_numbers_in_flight() {
    for (seed, node_of) in LAYOUTS.into_iter().chain([&[[0; 18], [1; 18]].concat()[..19]]).enumerate() {
        simulate(node_of, &Fabric::new(node_of.len(), seed), |team| {
            let (kinds, own) = (&mut Random::new(&[seed]), &mut Random::new(&[seed, team.rank() + 1]));
            let mut calls = Vec::new();
            for number in 0..60 {
                calls.push(start(team, kinds.below(SHORT_KINDS + 3), number)?);
                if own.below(4 * team.size()) == 0 {
                    calls.drain(..).try_for_each(|finish| finish())?;
                }
            }
            calls.into_iter().rev().try_for_each(|finish| finish())
        });
    }
}

#[test]
fn a_mismatch_among_them_is_found() {
    with_held_frames(|team, _, while_held| {
        for odd in [1, team.size() - 1] {
            let (other, mut calls) = (team.duplicate()?, Vec::new());
            let op = |number| if (number, team.rank()) == (4, odd) { Op::Max } else { Op::Sum };
            while_held(&mut || {
                calls.extend((0..7).map(|number| other.start_all_reduce([number], op(number))))
            });
            for (number, call) in calls.into_iter().enumerate() {
                // The wait for an earlier one may see the team's failure first.
                match call?.wait() {
                    Ok(sum) => {
                        assert!(number < 4 && sum == [number * team.size()], "call {number} gave {sum:?}")
                    }
                    Err(error) => {
                        let names_it = error.to_string().contains(&format!("rank {odd} called"));
                        assert!(number > 4 || names_it && matches!(error, Error::Mismatch { .. }), "{error}")
                    }
                }
            }
        }
        Ok(())
    });
}

#[test]
fn one_that_uses_the_result_of_another_runs_after_it() {
    /// Lends one number to several calls, as Python can.
    struct Alias(*mut usize);

    // SAFETY: the number outlasts the calls, which are all that use it.
    unsafe impl Send for Alias {}

    impl AsMut<[usize]> for Alias {
        fn as_mut(&mut self) -> &mut [usize] {
            // SAFETY: likewise, and a call keeps only the address.
            unsafe { std::slice::from_raw_parts_mut(self.0, 1) }
        }
    }

    with_held_frames(|team, _, while_held| {
        let (mut number, mut calls) = (1, Vec::new());
        let address = &raw mut number;
        while_held(&mut || calls.extend((0..4).map(|_| team.start_all_reduce(Alias(address), Op::Sum))));
        calls.into_iter().try_for_each(|call| call?.wait().map(drop))?;
        assert_eq!(number, team.size().pow(4));
        Ok(())
    });
}
