//! No borrow escapes through `mem::forget`, an early error or a panic. What must not even compile is in
//! `tests/compile_fail.md`.

use std::hint::black_box;
use std::mem;
use std::panic::{AssertUnwindSafe, catch_unwind};

use unicomm::{Op, Result, Team};

use crate::messages::partner;
use crate::support::data::{assert_same, long, pattern};
use crate::support::{dawdle, neighbours, panic_quietly};

cases! {
    a_scope_completes_forgotten_requests,
    a_cancelled_receive_never_touches_its_buffer,
    a_cancelled_send_never_delivers_what_was_written_later,
    a_receive_cancelled_halfway_stops_writing,
    a_collective_cancelled_halfway_gives_no_wrong_data,
    a_panic_in_a_reduction_function_fails_the_team,
    a_panic_in_with_local_closes_the_array,
    no_other_collective_can_end_a_phase,
    a_forgotten_array_or_context_blocks_nothing,
}

fn assert_panics<R>(body: impl FnOnce() -> R) {
    assert!(catch_unwind(AssertUnwindSafe(body)).is_err(), "the panic did not come through");
}

#[allow(clippy::forget_non_drop, reason = "it must stay harmless if requests come to have a destructor")]
fn a_scope_completes_forgotten_requests(team: &Team) -> Result<()> {
    let (me, (left, right), len) = (team.rank(), neighbours(team), long(team));
    let (mut data, mut into, mut total) = (pattern(&[me], len), vec![0; len], [1_u64]);
    if me == 0 {
        dawdle();
    }
    team.scope(|scope| {
        mem::forget(scope.recv(&mut into, left, 0)?);
        mem::forget(scope.send(&data, right, 0)?);
        mem::forget(scope.all_reduce(&mut total, Op::Sum)?);
        Ok(())
    })?;
    black_box(&mut data).fill(0);
    assert_same(&into, &pattern(&[left], len), "a forgotten receive");
    assert_eq!(total, [team.size() as u64]);
    Ok(())
}

fn a_cancelled_receive_never_touches_its_buffer(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let (mut first, mut second, mut later) = ([0_u8], [0_u8], [0_u8]);
    assert_panics(|| {
        team.scope::<()>(|scope| {
            scope.recv(&mut first, left, 0)?;
            panic_quietly()
        })
    });
    let result = team.scope(|scope| {
        scope.recv(&mut second, None, None)?;
        team.send(&[0_u8], usize::MAX, 0)
    });
    assert_fails!(result, InvalidArgument { .. });
    // No peer was left halfway, so the team goes on.
    team.barrier()?;
    team.send_recv(&[9], right, &mut later, left, 0)?;
    assert_eq!(black_box([first, second, later]), [[0], [0], [9]]);
    Ok(())
}

fn a_cancelled_send_never_delivers_what_was_written_later(team: &Team) -> Result<()> {
    let (copy, len) = (team.duplicate()?, long(team));
    let mut data = pattern(&[], len);
    if let Some((other, true)) = partner(team) {
        assert_panics(|| {
            copy.scope::<()>(|scope| {
                scope.send(&data, other, 0)?;
                panic_quietly()
            })
        });
        black_box(&mut data).fill(0xee);
    }
    team.barrier()?;
    match partner(team) {
        Some((other, false)) => match copy.recv_vec::<u8>(other, 0) {
            Ok((found, _)) => assert_same(&found, &data, "a cancelled send"),
            failed => drop(assert_fails!(failed, PeerLost { .. } | Unusable { .. })),
        },
        // If the message was withdrawn whole, only the sender's leaving ends the wait.
        _ => drop(copy),
    }
    team.barrier()
}

fn a_receive_cancelled_halfway_stops_writing(team: &Team) -> Result<()> {
    let (copy, len) = (team.duplicate()?, 4 * long(team));
    let mut data = pattern(&[], len);
    match partner(team) {
        Some((other, true)) => {
            if let failed @ Err(_) = copy.send(&data, other, 0) {
                assert_fails!(failed, PeerLost { .. } | Unusable { .. });
            }
        }
        // The probe fails if another pair has failed the team already.
        Some((other, false)) if copy.probe::<u8>(other, 0).is_ok() => assert_panics(|| {
            copy.scope::<()>(|scope| {
                let _ = scope.recv(&mut data, other, 0).and_then(|receive| receive.test());
                panic_quietly()
            })
        }),
        _ => {}
    }
    data.fill(0xee);
    team.barrier()?;
    assert_same(black_box(&data), &vec![0xee; len], "a buffer after its scope");
    Ok(())
}

fn a_collective_cancelled_halfway_gives_no_wrong_data(team: &Team) -> Result<()> {
    for len in [1, long(team) / 8] {
        let copy = team.duplicate()?;
        let mut data = vec![1_u64; len];
        if team.rank() == 0 {
            assert_panics(|| {
                copy.scope::<()>(|scope| {
                    scope.all_reduce(&mut data, Op::Sum)?;
                    panic_quietly()
                })
            });
            data.fill(1000);
            team.barrier()?;
            assert!(*black_box(&data) == vec![1000; len]);
        } else {
            match copy.all_reduce(&mut data, Op::Sum) {
                Ok(()) => assert!(data == vec![team.size() as u64; len]),
                failed => drop(assert_fails!(failed, PeerLost { .. } | Unusable { .. })),
            }
            team.barrier()?;
        }
    }
    Ok(())
}

fn a_panic_in_a_reduction_function_fails_the_team(team: &Team) -> Result<()> {
    if team.size() == 1 {
        return Ok(());
    }
    let copy = team.duplicate()?;
    let mut data = vec![1_u64; long(team) / 8];
    let call = AssertUnwindSafe(|| copy.all_reduce_with(&mut data, |_, _| panic_quietly()));
    // Whichever ranks fold panic, and any others are told.
    assert!(!matches!(catch_unwind(call), Ok(Ok(()))));
    assert_fails!(copy.barrier(), PeerLost { .. } | Unusable { .. });
    team.barrier()
}

/// Rank 0 leaves its closure early, while the others still hold their slices.
fn a_panic_in_with_local_closes_the_array(team: &Team) -> Result<()> {
    let copy = team.duplicate()?;
    let mut array = copy.alloc::<u8>(64)?;
    if team.rank() == 0 {
        assert_panics(|| {
            copy.with_local::<u8, ()>(&mut array, |_| {
                team.barrier().unwrap();
                panic_quietly()
            })
        });
        for rank in 0..team.size() {
            assert_fails!(team.put(array.at(rank, 0), &[0xff; 64]), Unusable { .. });
            assert_fails!(team.context()?.get(array.at(rank, 0), &mut [0]), Unusable { .. });
        }
        team.barrier()?;
    } else {
        let result = copy.with_local(&mut array, |mine| {
            team.barrier().and_then(|()| team.barrier()).unwrap();
            assert_eq!(black_box(mine), [0; 64]);
        });
        assert_fails!(result, PeerLost { .. } | Unusable { .. });
        assert_fails!(team.put(array.at(0, 0), &[0xff]), Unusable { .. });
    }
    assert!(copy.with_local(&mut array, |_| panic!("the slice was lent again")).is_err());
    Ok(())
}

/// Rank 0 waits at the end of the phase. The others, still holding their slices, make a collective call that
/// must not pass for theirs.
fn no_other_collective_can_end_a_phase(team: &Team) -> Result<()> {
    if team.size() == 1 {
        return Ok(());
    }
    for nested in [false, true] {
        let copy = team.duplicate()?;
        let (mut array, mut other) = (copy.alloc::<u8>(64)?, copy.alloc::<u8>(64)?);
        let result = copy.with_local(&mut array, |_| {
            if copy.rank() != 0 {
                let inner = if nested { copy.with_local(&mut other, |_| ()) } else { copy.barrier() };
                assert_fails!(inner, Mismatch { .. });
            }
        });
        assert_fails!(result, Mismatch { .. });
        assert_fails!(team.put(array.at(1, 0), &[0xff]), Unusable { .. });
    }
    Ok(())
}

fn a_forgotten_array_or_context_blocks_nothing(team: &Team) -> Result<()> {
    let copy = team.duplicate()?;
    let (mut array, context) = (copy.alloc::<u8>(1)?, copy.context()?);
    context.put(array.at(neighbours(team).1, 0), &[5])?;
    mem::forget(context);
    copy.with_local(&mut array, |mine| assert_eq!(mine, [5]))?;
    mem::forget(array);
    copy.finalize()
}
