//! Teams on several nodes, whose data goes through NCCL or through the hosts.

use std::time::Duration;

use unicomm::gpu::{Gpu, Stream};
use unicomm::{BackendErrorKind, Choice, Cmp, Config, Error, Op, Result, Team};

use crate::collectives::{exercise, moves, reduce, sum_halves};
use crate::mismatches::{disagree_in_collectives, disagree_in_messages};
use crate::support::*;

/// Defines a module with a test of each way between nodes for the function of the same name.
macro_rules! both_ways {
    ($($(#[$about:meta])? $name:ident),*) => {$(
        mod $name {
            #[test]
            $(#[$about])?
            fn by_nccl() -> unicomm::Result<()> {
                super::$name(unicomm::Choice::On)
            }

            #[test]
            $(#[$about])?
            fn through_the_hosts() -> unicomm::Result<()> {
                super::$name(unicomm::Choice::Off)
            }
        }
    )*};
}

both_ways!(
    every_call_is_right,
    survivors_carry_on,
    #[ignore = "slow; `cargo xtask gpu-check` runs it"]
    long_calls_go_in_pieces,
    #[ignore = "slow; `cargo xtask gpu-check` runs it"]
    ranks_that_disagree_are_told
);

/// Runs a process for each entry of `node_of`. NCCL takes only ranks with a GPU each.
#[track_caller]
fn on_nodes(
    node_of: &[usize],
    nccl: Choice,
    change: impl FnOnce(Config) -> Config,
    body: impl FnOnce(Team, Gpu, &Stream) -> Result<()>,
) -> Result<()> {
    if is_real() && nccl == Choice::On && unicomm::gpu::devices()?.len() < node_of.len() {
        return leave_out("NCCL needs a GPU for each rank");
    }
    let Some(mut config) = config(Way::Spinning, node_of.len()) else { return Ok(()) };
    let me = (0..node_of.len()).find(|&rank| is_rank(rank));
    if is_real() && nccl == Choice::On {
        config = config.gpu_device(me.unwrap_or(0));
    }
    change(config.gpu_nccl(nccl)).processes_on_nodes(node_of, |team| {
        set_variable("STAND_IN_MACHINE", node_of[team.rank()].to_string());
        let gpu = Gpu::new(&team)?;
        assert_eq!(gpu.uses_nccl(), nccl == Choice::On);
        let stream = gpu.device().stream()?;
        body(team, gpu, &stream)
    })
}

#[track_caller]
fn ending_well(
    node_of: &[usize],
    nccl: Choice,
    body: impl FnOnce(&Team, &Gpu, &Stream) -> Result<()>,
) -> Result<()> {
    on_nodes(
        node_of,
        nccl,
        |config| config,
        |team, gpu, stream| {
            body(&team, &gpu, stream).and_then(|()| gpu.finalize()).and_then(|()| team.finalize())
        },
    )
}

fn every_call_is_right(nccl: Choice) -> Result<()> {
    // The nodes are unequal, are no power of two, and do not have consecutive ranks.
    for node_of in [&[0, 1][..], &[0, 1, 0, 2, 0, 1]] {
        ending_well(node_of, nccl, |team, gpu, stream| {
            [0, 1, 10_007].into_iter().try_for_each(|len| exercise(team, gpu, stream, len))?;
            sum_halves(gpu, stream)
        })?;
    }
    Ok(())
}

fn long_calls_go_in_pieces(nccl: Choice) -> Result<()> {
    const LEN: usize = (3 << 20) + 5;
    ending_well(&[0, 0, 1], nccl, |team, gpu, stream| {
        let (first, second) = (gpu.device().alloc::<u8>(3 * LEN)?, gpu.device().alloc::<u8>(3 * LEN)?);
        moves(gpu, stream, first.slice(..), second.slice(..), LEN)?;
        reduce(team, gpu, stream, gpu.device().alloc::<u64>(3 * LEN / 8)?.slice(..), Op::Sum)?;
        reduce(team, gpu, stream, gpu.device().alloc::<unicomm::bf16>(2_200_001)?.slice(..), Op::Sum)
    })
}

fn ranks_that_disagree_are_told(nccl: Choice) -> Result<()> {
    ending_well(&[0, 0, 1], nccl, |team, gpu, stream| {
        disagree_in_collectives(team, gpu, stream).and_then(|()| disagree_in_messages(team, gpu, stream))
    })
}

/// Rank 3 dies while the others' streams wait for it. They shrink the team, and use a new `Gpu`.
fn survivors_carry_on(nccl: Choice) -> Result<()> {
    on_nodes(
        &[0, 0, 1, 1],
        nccl,
        |config| config,
        |team, gpu, stream| {
            let (data, flags) = (gpu.alloc::<f32>(100_000)?, gpu.alloc_flags(1)?);
            if gpu.rank() == 3 {
                gpu.wait_until(flags.at(3, 0), Cmp::Ge, 1, stream)?;
            }
            gpu.all_reduce(&data, Op::Sum, stream)?;
            team.barrier()?;
            if gpu.rank() == 3 {
                // With this status the launcher leaves the verdict to the other ranks.
                std::process::exit(0);
            }
            assert_lost(stream.synchronize(), 3);
            drop((data, flags, gpu));
            let team = team.shrink()?;
            let gpu = Gpu::new(&team)?;
            assert_eq!((gpu.size(), gpu.uses_nccl()), (3, nccl == Choice::On));
            exercise(&team, &gpu, stream, 1001)?;
            gpu.finalize().and_then(|()| team.finalize())
        },
    )
}

#[test]
fn an_all_reduce_sends_at_most_twice_its_vector_from_each_node() -> Result<()> {
    const LEN: usize = 60_001;
    if is_real() {
        return leave_out("only the stand-in counts its bytes");
    }
    for node_of in [&[0, 0, 0, 1, 1, 1][..], &[0, 1, 1, 2, 3, 3, 3]] {
        ending_well(node_of, Choice::On, |team, gpu, stream| {
            let data = gpu.device().alloc::<f32>(LEN)?;
            let sent = || (0..gpu.size()).map(|peer| nccl_bytes_sent(gpu.device(), peer)).sum::<u64>();
            let before = sent();
            gpu.all_reduce(&data, Op::Sum, stream)?;
            stream.synchronize()?;
            let mut by_node = [0; 4];
            by_node[node_of[team.rank()]] = sent() - before;
            assert!(by_node[node_of[team.rank()]] > 0, "every GPU's link is used");
            team.all_reduce(&mut by_node, Op::Sum)?;
            assert!(by_node.iter().all(|&bytes| bytes <= 2 * 4 * LEN as u64), "{by_node:?}");
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
#[ignore = "slow; `cargo xtask gpu-check` runs it"]
fn a_send_that_nobody_matches_times_out_and_names_its_target() -> Result<()> {
    for (node_of, nccl) in [([0, 0, 1], Choice::On), ([0, 0, 1], Choice::Off), ([0, 1, 0], Choice::Off)] {
        let timed = |config: Config| if is_rank(0) { config.timeout(short_timeout()) } else { config };
        on_nodes(&node_of, nccl, timed, |team, gpu, stream| {
            let data = gpu.device().alloc::<u8>(8)?;
            let queued = match gpu.rank() {
                0 => gpu.group(stream, |group| group.send(&data, 1).and_then(|()| group.send(&data, 2))),
                1 => gpu.recv(&data, 0, stream),
                _ => Ok(()),
            };
            let outcome = queued.and_then(|()| stream.synchronize());
            if gpu.rank() == 0 {
                assert!(
                    matches!(&outcome, Err(Error::Timeout { missing, .. }) if *missing == [2]),
                    "{outcome:?}"
                );
                return (1..3).try_for_each(|rank| team.send::<u8>(&[], rank, 0));
            }
            team.recv::<u8>(&mut [], 0, 0).map(drop)
        })?;
    }
    Ok(())
}

#[test]
fn an_error_of_nccl_fails_the_team_on_every_rank() -> Result<()> {
    if is_real() {
        return leave_out("only the stand-in fails on request");
    }
    on_nodes(
        &[0, 1],
        Choice::On,
        |config| config,
        |_, gpu, stream| {
            let data = gpu.device().alloc::<f32>(1000)?;
            if gpu.rank() == 1 {
                set_variable("STAND_IN_NCCL_FAULT", "network");
            }
            match gpu.all_reduce(&data, Op::Sum, stream).and_then(|()| stream.synchronize()) {
                Err(Error::Backend { kind, .. }) if gpu.rank() == 1 => {
                    assert_ne!(kind, BackendErrorKind::Unsupported)
                }
                outcome => assert_lost(outcome, 1),
            }
            while ask_stand_in(gpu.device(), c"stand_in_nccl_communicators")? > 0 {
                std::thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        },
    )
}
