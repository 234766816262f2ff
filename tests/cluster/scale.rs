//! Many ranks, and very long messages.

use std::time::Duration;

use unicomm::{Choice, Op, Result, Team};

use crate::support::data::{assert_same, long, pattern};
use crate::support::job::{Job, report};
use crate::support::run::{Deadline, Tuning, Way, full, run};
use crate::support::{neighbours, proc_bytes};
use crate::{
    allocation, atomics, collectives, messages, mismatch, one_sided, phases, reductions, scopes, teams,
};

/// Large teams exchange their headers in another pattern than small ones.
fn cases_for_large_teams(team: &Team) -> Result<()> {
    let cases = [
        messages::every_length_arrives_intact,
        messages::any_source_hears_everyone_in_their_order,
        collectives::broadcast_reaches_everyone,
        collectives::gather_and_scatter_keep_rank_order,
        collectives::all_gather_keeps_rank_order,
        collectives::all_to_all_transposes,
        collectives::counts_may_vary_by_rank,
        collectives::back_to_back_collectives_do_not_overrun_a_slow_rank,
        reductions::every_form_matches_a_serial_fold_around_each_switch,
        reductions::a_sum_has_the_same_bits_at_every_length,
        reductions::a_function_that_does_not_commute_folds_in_rank_order,
        scopes::several_collectives_run_at_once,
        mismatch::on_the_kind,
        mismatch::on_the_length,
        mismatch::on_the_root,
        mismatch::on_the_counts,
        mismatch::when_only_one_rank_is_refused,
        teams::a_split_orders_by_key_and_then_by_rank,
        allocation::live_arrays_never_overlap,
        one_sided::signals_from_many_ranks_add_up,
        atomics::the_lock_loses_no_update,
        phases::with_local_sees_earlier_puts_and_no_later_ones,
        phases::in_place_collectives_move_their_blocks,
        phases::an_in_place_collective_is_ordered_with_puts_around_it,
    ];
    cases.into_iter().try_for_each(|case| case(team).and_then(|()| team.barrier()))
}

#[test]
fn seventeen_processes() {
    let _deadline = Deadline::new("17 processes");
    run(Way::Processes, 17, Tuning::FORCED.config(), &cases_for_large_teams);
}

#[test]
fn thirty_three_threads() {
    let _deadline = Deadline::new("33 threads");
    run(Way::Threads, 33, Tuning::PLAIN.config(), &|team| {
        if full() {
            return cases_for_large_teams(team);
        }
        collectives::counts_may_vary_by_rank(team)?;
        reductions::every_form_matches_a_serial_fold_around_each_switch(team)?;
        phases::in_place_collectives_move_their_blocks(team)?;
        mismatch::on_the_kind(team)
    });
}

#[test]
fn a_hundred_and_twenty_eight_threads() {
    let _deadline = Deadline::after(Duration::from_secs(900), "128 threads");
    run(Way::Threads, 128, Tuning::PLAIN.config(), &|team| {
        if full() {
            return cases_for_large_teams(team);
        }
        collectives::all_to_all_transposes(team)?;
        reductions::a_sum_has_the_same_bits_at_every_length(team)?;
        reductions::halves_are_rounded_once(team)?;
        mismatch::when_only_one_rank_is_refused(team)
    });
}

/// The bits of a result depend on neither the binding nor the tree that follows from it.
#[test]
fn made_up_domains_change_no_result() {
    let _deadline = Deadline::new("made-up domains");
    // Ranks that share cores ignore their domains, so these pretend not to.
    run(Way::Threads, 21, Tuning::PLAIN.config().spin(Choice::On), &|world| {
        let me = world.rank() as u32;
        for cache in [me / 4, me % 5, me * me % 11, me] {
            comm_core::internal::testing::set_domain(world, cache, cache / 3);
            let team = world.duplicate()?;
            reductions::short_sums_have_the_documented_bits(&team)?;
            team.finalize()?;
        }
        Ok(())
    });
}

#[test]
fn resident_shared_memory_grows_with_the_ranks_and_not_their_square() {
    let job = Job::of(|world, _| {
        let (me, size) = (world.rank(), world.size());
        // Every pair talks, and enough passes to fill each ring however few the ranks are.
        let (data, mut into) = (vec![0_u8; 4000], vec![0_u8; 4000]);
        for step in 0..128 {
            let distance = 1 + step % (size - 1);
            for len in [8, 4000] {
                world.send_recv(&data[..len], (me + distance) % size, &mut into, None, step as u32)?;
            }
        }
        let ((left, right), mut long) = (neighbours(&world), vec![0_u64; long(&world) / 8]);
        world.send_recv(&long.clone(), right, &mut long, left, 999)?;
        world.all_reduce(&mut long, Op::Sum)?;
        world.all_to_all(&vec![0_u8; 2048 * size], &mut vec![0_u8; 2048 * size])?;
        world.barrier()?;
        // A page counts once in all, shared out among the processes that map it.
        report(proc_bytes("/proc/self/smaps_rollup", "Pss_Shmem"));
        world.finalize()
    });
    let per_rank = [8, 32, 128].map(|ranks| {
        // The smallest ring that 128 ranks accept as it is; a smaller one would be raised for them alone.
        let outcome = job.run(ranks, "", &[("UNICOMM_RING_SIZE", "256k")]);
        assert_eq!((outcome.status, outcome.reports().len()), (Some(0), ranks), "{outcome:#?}");
        outcome.reports().iter().map(|bytes| bytes.parse::<usize>().unwrap()).sum::<usize>() / ranks
    });
    println!("shared bytes for each of 8, 32 and 128 ranks: {per_rank:?}");
    assert!(per_rank[0] >= 256 << 10, "the rings were not counted: {per_rank:?}");
    // Were the total to grow with the square, each of 128 ranks would hold 16 times as much as each of 8.
    assert!(per_rank.iter().all(|&bytes| bytes <= per_rank[0] * 3 / 2), "{per_rank:?}");
}

#[test]
#[ignore = "needs 9 GiB of memory"]
fn lengths_above_four_gibibytes() {
    const LEN: usize = (4 << 30) + 12_345;
    let _deadline = Deadline::after(Duration::from_secs(900), "lengths above 4 GiB");
    for tuning in [Tuning::PLAIN, Tuning::FORCED] {
        run(Way::Processes, 2, tuning.config(), &|team| {
            let piece = |key| pattern(&[key], 4093 * 256);
            let check = |data: &[u8], piece: Vec<u8>, what| {
                data.chunks(piece.len()).for_each(|chunk| assert_same(chunk, &piece[..chunk.len()], what));
            };
            let mut data = pattern(&[team.rank()], LEN);
            if team.rank() == 0 {
                team.send(&data, 1, 0)?;
            } else {
                assert_eq!(team.probe::<u8>(0, 0)?.len, LEN);
                assert_eq!(team.recv(&mut data, 0, 0)?.len, LEN);
                check(&data, piece(0), "a message");
                data.fill(7);
            }
            team.broadcast(&mut data, 1)?;
            check(&data, vec![7; 1 << 20], "a broadcast");
            Ok(())
        });
    }
}
