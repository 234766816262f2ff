//! Bad arguments get an error that says what was found, change nothing, and leave the team usable.

use unicomm::{Cmp, Complex, Indexed, Op, Result, Signal, Team};

use crate::support::assert_mentions;

cases! {
    a_rank_out_of_range,
    a_root_out_of_range,
    buffers_of_the_wrong_length,
    counts_that_do_not_fit,
    an_operator_that_the_type_lacks,
    an_access_past_the_end,
    a_stride_past_the_end,
    a_wait_on_a_flag_of_another_rank,
    a_rank_outside_the_allocating_team,
    an_alignment_that_is_no_power_of_two,
    a_split_that_does_not_fit,
    elements_of_no_size,
}

/// Asserts that each call is refused with a message that holds the given words.
macro_rules! assert_refused {
    ($words:expr; $($call:expr;)*) => {
        $(assert_mentions(&assert_fails!($call, InvalidArgument { .. }), $words);)*
    };
}

fn still_works(team: &Team) -> Result<()> {
    let mut count = [1_u64];
    team.all_reduce(&mut count, Op::Sum)?;
    assert_eq!(count, [team.size() as u64]);
    assert!(team.try_probe::<u8>(None, None)?.is_none());
    team.barrier()
}

fn a_rank_out_of_range(team: &Team) -> Result<()> {
    let (me, into) = (team.rank(), &mut [0_u8]);
    for rank in [team.size(), usize::MAX] {
        assert_refused! { &[&rank.to_string()];
            team.send(&[1_u8], rank, 0);
            team.recv(into, rank, 0);
            team.recv_vec::<u8>(rank, 0);
            team.probe::<u8>(rank, 0);
            team.try_probe::<u8>(rank, 0);
            team.send_recv(&[1_u8], rank, into, me, 0);
            team.send_recv(&[1_u8], me, into, rank, 0);
            team.scope(|scope| scope.send(&[1_u8], rank, 0).map(drop));
            team.scope(|scope| scope.recv(into, rank, 0).map(drop));
        }
    }
    still_works(team)
}

fn a_root_out_of_range(team: &Team) -> Result<()> {
    let (mut one, mut all, counts) = ([7_u64], vec![7_u64; team.size()], vec![1; team.size()]);
    let mut array = team.alloc::<u64>(1)?;
    for root in [team.size(), 1 << 32, usize::MAX] {
        assert_refused! { &[&root.to_string()];
            team.broadcast(&mut one, root);
            team.reduce(&mut one, Op::Sum, root);
            team.reduce_with(&mut one, u64::max, root);
            team.gather(&one, &mut all, root);
            team.scatter(&all, &mut one, root);
            team.gather_varying(&one, &mut all, &counts, root);
            team.scatter_varying(&all, &counts, &mut one, root);
            team.broadcast_symmetric(&mut array, root);
            team.scope(|scope| scope.broadcast(&mut one, root).map(drop));
        }
    }
    assert_eq!((one, all), ([7], vec![7; team.size()]));
    team.get(array.at(0, 0), &mut one)?;
    still_works(team)
}

fn buffers_of_the_wrong_length(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    for len in [100 * size - 1, 100 * size + 1] {
        let (mut mine, mut right, mut wrong) = ([7_u64; 100], vec![7_u64; 100 * size], vec![7_u64; len]);
        // Each rank names itself as the root, so that each is refused.
        assert_refused! { &[&len.to_string()];
            team.all_gather(&mine, &mut wrong);
            team.gather(&mine, &mut wrong, me);
            team.scatter(&wrong, &mut mine, me);
            team.reduce_scatter(&wrong, &mut mine, Op::Sum);
            team.all_to_all(&right, &mut wrong);
            team.all_to_all(&wrong, &mut right);
            team.scope(|scope| scope.all_gather(&mine, &mut wrong).map(drop));
        }
        if size > 1 {
            let mut array = team.alloc::<u64>(len)?;
            assert_refused! { &[&len.to_string()];
                team.all_to_all(&wrong.clone(), &mut wrong);
                team.all_gather_symmetric(&mut array);
                team.all_to_all_symmetric(&mut array);
                team.reduce_scatter_symmetric(&mut array, Op::Sum);
            }
        }
        assert!(mine.iter().chain(&right).chain(&wrong).all(|&value| value == 7));
    }
    still_works(team)
}

fn counts_that_do_not_fit(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let (mut mine, mut all, good) = ([7_u8; 2], vec![7_u8; 2 * size], vec![2; size]);
    let mut wrapping = good.clone();
    wrapping[0] = usize::MAX;
    wrapping[size - 1] = 5;
    for counts in [vec![], vec![2; size + 1], vec![1; size], vec![3; size], wrapping] {
        assert_refused! { &["count"];
            team.all_gather_varying(&mine, &mut all, &counts);
            team.gather_varying(&mine, &mut all, &counts, me);
            team.scatter_varying(&all, &counts, &mut mine, me);
            team.all_to_all_varying(&all.clone(), &counts, &mut all, &good);
            team.all_to_all_varying(&all.clone(), &good, &mut all, &counts);
        }
    }
    assert_refused! { &["count"];
        team.all_gather_varying(&mine[..1], &mut all, &good);
        team.gather_varying(&mine[..1], &mut all, &good, me);
        team.scatter_varying(&all, &good, &mut mine[..1], me);
        team.all_to_all_varying(&vec![1; size], &vec![1; size], &mut all, &good);
    }
    assert!(mine.iter().chain(&all).all(|&value| value == 7));
    still_works(team)
}

fn an_operator_that_the_type_lacks(team: &Team) -> Result<()> {
    let mut array = team.alloc::<f64>(1)?;
    assert_refused! { &["Xor", "f64"];
        team.all_reduce(&mut [1.0_f64], Op::Xor);
        team.all_reduce::<f64>(&mut [], Op::Xor);
        team.reduce(&mut [1.0_f64], Op::Xor, 0);
        team.scan(&mut [1.0_f64], Op::Xor);
        team.exclusive_scan(&mut [1.0_f64], Op::Xor);
        team.reduce_scatter(&vec![1.0_f64; team.size()], &mut [0.0], Op::Xor);
        team.all_reduce_symmetric(&mut array, Op::Xor);
    }
    assert_refused! { &["Min", "Complex<f32>"];
        team.all_reduce(&mut [Complex::new(1.0_f32, 0.0)], Op::Min);
    }
    assert_refused! { &["Sum", "Indexed<f64>"];
        team.all_reduce(&mut [Indexed::new(1.0_f64, 0)], Op::Sum);
    }
    still_works(team)
}

fn an_access_past_the_end(team: &Team) -> Result<()> {
    let (array, flags) = (team.alloc::<u64>(10)?, team.alloc_atomic::<u64>(10)?);
    let (me, mut into) = (team.rank(), [7_u64; 3]);
    // The last three overflow when multiplied by the element's size or added to the length.
    for index in [8, 10, 11, 1 << 61, usize::MAX - 1, usize::MAX] {
        assert_refused! { &[&index.to_string(), "10"];
            team.put(array.at(me, index), &[1; 3]);
            team.get(array.at(me, index), &mut into);
            team.put_signal(array.at(me, index), &[1; 3], flags.at(me, 0), Signal::Set(1));
            team.scope(|scope| scope.put(array.at(me, index), &[1; 3]).map(drop));
            team.scope(|scope| scope.get(array.at(me, index), &mut into).map(drop));
        }
    }
    for index in [10, 1 << 61, usize::MAX] {
        assert_refused! { &[&index.to_string(), "10"];
            team.put_signal(array.at(me, 0), &[1; 3], flags.at(me, index), Signal::Set(1));
            team.load(flags.at(me, index));
            team.store(flags.at(me, index), 1);
            team.fetch_add(flags.at(me, index), 1);
            team.compare_exchange(flags.at(me, index), 0, 1);
            team.wait_until(flags.at(me, index), Cmp::Eq, 0);
        }
    }
    assert_refused! { &["11"];
        team.put(array.at(me, 11), &[]);
    }
    team.put(array.at(me, 10), &[])?;

    let mut mine = [1; 10];
    team.get(array.at(me, 0), &mut mine)?;
    assert_eq!((mine, into, team.load(flags.at(me, 0))?), ([0; 10], [7; 3], 0));
    still_works(team)
}

fn a_stride_past_the_end(team: &Team) -> Result<()> {
    let array = team.alloc::<u64>(10)?;
    let (start, mut local) = (array.at(team.rank(), 0), [7_u64; 10]);
    let huge = 1 << 63;
    for (stride, local_stride, count) in
        [(0, 1, 3), (1, 0, 3), (5, 1, 3), (1, 5, 3), (1, 1, 11), (huge, 1, 3), (1, huge, 3)]
    {
        assert_refused! { &[];
            team.put_strided(start, stride, &local, local_stride, count);
            team.get_strided(start, stride, &mut local, local_stride, count);
        }
    }
    assert_eq!(local, [7; 10]);
    team.get(start, &mut local)?;
    assert_eq!(local, [0; 10]);
    still_works(team)
}

fn a_wait_on_a_flag_of_another_rank(team: &Team) -> Result<()> {
    let flags = team.alloc_atomic::<u64>(1)?;
    let other = team.rank() + 1;
    // Every comparison holds, so only the check can make these fail.
    let both = [flags.at(team.rank(), 0), flags.at(other, 0)];
    assert_refused! { &[&other.to_string()];
        team.wait_until(both[1], Cmp::Eq, 0);
        team.test(both[1], Cmp::Eq, 0);
        team.wait_until_any(&both, Cmp::Eq, 0);
        team.wait_until_all(&both, Cmp::Eq, 0);
        team.test_any(&both, Cmp::Eq, 0);
        team.test_all(&both, Cmp::Eq, 0);
    }
    // No flag at all could never end the wait.
    assert_refused! { &[];
        team.wait_until_any::<u64>(&[], Cmp::Eq, 0);
    }
    still_works(team)
}

fn a_rank_outside_the_allocating_team(team: &Team) -> Result<()> {
    let pair = team.split(team.rank() / 2, 0)?;
    let (mut array, flags) = (pair.alloc::<u64>(1)?, pair.alloc_atomic::<u64>(1)?);
    for rank in [pair.size(), usize::MAX] {
        assert_refused! { &[&rank.to_string()];
            pair.put(array.at(rank, 0), &[1]);
            team.put(array.at(rank, 0), &[1]);
            team.get(array.at(rank, 0), &mut [0]);
            team.fetch_add(flags.at(rank, 0), 1);
        }
    }
    assert_refused! { &["team"];
        team.with_local(&mut array, |_| ());
        team.all_reduce_symmetric(&mut array, Op::Sum);
    }
    pair.with_local(&mut array, |mine| assert_eq!(mine, [0]))?;
    still_works(team)
}

fn an_alignment_that_is_no_power_of_two(team: &Team) -> Result<()> {
    for align in [0, 3, 96] {
        assert_refused! { &[&align.to_string(), "power of two"];
            team.alloc_aligned::<u64>(1, align);
        }
    }
    assert_fails!(team.alloc_aligned::<u64>(1, 1 << 62), InvalidArgument { .. } | OutOfMemory { .. });
    still_works(team)
}

fn a_split_that_does_not_fit(team: &Team) -> Result<()> {
    let size = team.size();
    assert_refused! { &[];
        team.split_strided(size, 1, 1);
        team.split_strided(0, 1, size + 1);
        team.split_strided(0, 0, 2);
        team.split_strided(0, 1 << 63, 3);
        team.split_2d(0);
    }
    still_works(team)
}

/// Lengths are counted in bytes and divided by the element's size, which is zero here. A call may work or
/// be refused, but must not panic.
fn elements_of_no_size(team: &Team) -> Result<()> {
    let me = team.rank();
    let results = [
        team.send_recv(&[(); 3], me, &mut [(); 3], me, 0).map(drop),
        team.send::<u8>(&[], me, 0).and_then(|()| team.recv_vec::<()>(me, 0)).map(drop),
        team.broadcast(&mut [(); 3], 0),
        team.all_gather(&[()], &mut vec![(); team.size()]),
        team.all_reduce_with(&mut [(); 3], |(), ()| ()),
        team.alloc::<()>(3).and_then(|array| team.put(array.at(me, 0), &[(); 3])),
    ];
    for result in results.into_iter().filter(Result::is_err) {
        assert_fails!(result, InvalidArgument { .. });
    }
    while team.try_probe::<u8>(me, 0)?.is_some() {
        team.recv::<u8>(&mut [], me, 0)?;
    }
    still_works(team)
}
