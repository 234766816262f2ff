//! The symmetric heap: fresh memory, its limits, and when it is reused.

use rustix::process::{Resource, Rlimit, setrlimit};
use unicomm::{Op, Result, Team};

use crate::support::data::{Random, assert_same, pattern};
use crate::support::job::Job;
use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::{neighbours, proc_bytes};

cases! {
    memory_is_zeroed_even_when_reused,
    memory_has_the_alignment_asked_for,
    live_arrays_never_overlap,
    teams_allocate_independently,
    memory_is_not_reused_while_another_rank_holds_it,
    an_allocation_that_cannot_fit_fails_everywhere_and_the_job_goes_on,
    handles_that_outlive_their_team_give_errors,
}

fn memory_is_zeroed_even_when_reused(team: &Team) -> Result<()> {
    let (_, right) = neighbours(team);
    for len in [0, 1, 100, 4096, 70_000, 3 << 20].into_iter().flat_map(|len| [len; 3]) {
        let array = team.alloc::<u8>(len)?;
        let mut found = vec![1; len];
        team.get(array.at(right, 0), &mut found)?;
        assert_same(&found, &vec![0; len], "alloc");
        team.put(array.at(right, 0), &vec![0xff; len])?;
    }
    for _ in 0..3 {
        let flags = team.alloc_atomic::<u32>(100)?;
        for index in 0..100 {
            assert_eq!(team.swap(flags.at(right, index), 9)?, 0);
        }
    }
    Ok(())
}

fn memory_has_the_alignment_asked_for(team: &Team) -> Result<()> {
    let mut held = Vec::new();
    for align in [1, 64, 256, 4096, 1 << 16, 2 << 20] {
        let array = team.alloc_aligned::<u128>(3, align)?;
        assert_eq!(array.as_mut_ptr().addr() % align.max(align_of::<u128>()), 0);
        team.put(array.at(neighbours(team).1, 2), &[align as u128])?;
        team.barrier()?;
        // SAFETY: the array has three elements, and nobody writes it after the barrier.
        assert_eq!(unsafe { array.as_mut_ptr().add(2).read() }, align as u128);
        held.push((array, team.alloc::<u8>(1)?));
    }
    Ok(())
}

/// Ranks drop their handles at different times, so they need not agree on what is free.
pub(crate) fn live_arrays_never_overlap(team: &Team) -> Result<()> {
    let (me, (_, right)) = (team.rank(), neighbours(team));
    let (mut shared, mut own) = (Random::new(&[]), Random::new(&[me]));
    let mut held = Vec::new();
    for number in 0..80 {
        let most = 1 << shared.below(20);
        let len = shared.below(most);
        let array = team.alloc::<u8>(len)?;
        team.put(array.at(right, 0), &pattern(&[me, number], len))?;
        held.push((number, len, array));
        while held.len() > if number == 79 { 0 } else { own.below(24) } {
            let (number, len, array) = held.swap_remove(own.below(held.len()));
            let mut found = vec![0; len];
            team.quiet()?;
            team.get(array.at(right, 0), &mut found)?;
            assert_same(&found, &pattern(&[me, number], len), format_args!("array {number}"));
        }
    }
    Ok(())
}

fn teams_allocate_independently(team: &Team) -> Result<()> {
    let parity = team.rank() % 2;
    let half = team.split(parity, team.size() - team.rank())?;
    // The halves allocate different amounts, and then the whole team allocates.
    let arrays =
        (0..1 + 2 * parity).map(|_| half.alloc::<usize>(1000 + parity)).collect::<Result<Vec<_>>>()?;
    let common = team.alloc::<usize>(1000)?;
    for array in &arrays {
        // Whichever team makes the call, ranks count within the team that allocated.
        team.put(array.at(neighbours(&half).1, 0), &[half.rank(); 1000])?;
    }
    team.put(common.at(neighbours(team).1, 0), &[100 + team.rank(); 1000])?;
    team.barrier()?;
    let mut found = [0; 1000];
    for array in &arrays {
        half.get(array.at(half.rank(), 0), &mut found)?;
        assert_eq!(found, [neighbours(&half).0; 1000]);
    }
    team.get(common.at(team.rank(), 0), &mut found)?;
    assert_eq!(found, [100 + neighbours(team).0; 1000]);
    team.barrier()
}

fn memory_is_not_reused_while_another_rank_holds_it(team: &Team) -> Result<()> {
    let (me, holder) = (team.rank(), team.size() - 1);
    for len in [64, 1 << 20] {
        let old = team.alloc::<u8>(len)?;
        team.put(old.at(me, 0), &pattern(&[me], len))?;
        let old = (me == holder).then_some(old);
        team.barrier()?;
        let fresh = [team.alloc::<u8>(len)?, team.alloc::<u8>(len)?];
        let mut found = vec![0; len];
        if let Some(old) = &old {
            for rank in 0..team.size() {
                team.get(old.at(rank, 0), &mut found)?;
                assert_same(&found, &pattern(&[rank], len), "the part of a rank that let go");
                team.put(old.at(rank, 0), &vec![0xff; len])?;
            }
        }
        team.barrier()?;
        for array in &fresh {
            team.get(array.at(me, 0), &mut found)?;
            assert_same(&found, &vec![0; len], "a later array");
        }
    }
    Ok(())
}

fn an_allocation_that_cannot_fit_fails_everywhere_and_the_job_goes_on(team: &Team) -> Result<()> {
    let machine = proc_bytes("/proc/meminfo", "MemTotal") + proc_bytes("/proc/meminfo", "SwapTotal");
    // With several ranks on a node, each one's share would fit and only their sum does not.
    let topology = team.topology();
    let most = (0..topology.node_count()).map(|node| topology.ranks_on(node).len()).max().unwrap();
    for bytes in [machine / most + (64 << 20), 1 << 50] {
        assert_fails!(team.alloc::<u8>(bytes), OutOfMemory { .. });
    }
    for len in [1 << 61, usize::MAX] {
        assert_fails!(team.alloc::<u64>(len), OutOfMemory { .. } | InvalidArgument { .. });
        assert_fails!(team.alloc_atomic::<u64>(len), OutOfMemory { .. } | InvalidArgument { .. });
    }
    let mut array = team.alloc::<u64>(1)?;
    team.put(array.at(team.rank(), 0), &[1])?;
    team.all_reduce_symmetric(&mut array, Op::Sum)?;
    team.with_local(&mut array, |mine| assert_eq!(mine, [team.size() as u64]))
}

fn handles_that_outlive_their_team_give_errors(team: &Team) -> Result<()> {
    for finalize in [false, true] {
        let copy = team.duplicate()?;
        let (array, flags, lock) = (copy.alloc::<u64>(1)?, copy.alloc_atomic::<u64>(1)?, copy.alloc_lock()?);
        let context = copy.context()?;
        match finalize {
            true => copy.finalize()?,
            false => drop(copy),
        }
        assert_fails!(team.put(array.at(0, 0), &[1]), Unusable { .. });
        assert_fails!(team.get(array.at(0, 0), &mut [0]), Unusable { .. });
        assert_fails!(team.fetch_add(flags.at(0, 0), 1), Unusable { .. });
        assert_fails!(team.with_lock(&lock, || Ok(())), Unusable { .. });
        assert_fails!(context.put(array.at(0, 0), &[1]), Unusable { .. });
    }
    Ok(())
}

#[test]
fn the_heap_grows_and_gives_memory_back() {
    const BYTES: usize = 48 << 20;
    let _deadline = Deadline::new("the heap's growth");
    run(Way::Processes, 2, Tuning::Default.config(), &|team| {
        let resident = || proc_bytes("/proc/self/status", "RssShmem");
        let before = resident();
        for _ in 0..3 {
            let mut array = team.alloc::<u8>(BYTES)?;
            team.with_local(&mut array, |mine| mine.fill(1))?;
            assert!(resident() >= BYTES);
            drop(array);
            team.barrier()?;
            assert!(resident() < before + BYTES / 4, "{} bytes are still resident", resident());
        }
        Ok(())
    });
}

#[test]
fn teams_return_their_memory_to_the_pool() {
    let _deadline = Deadline::new("the pool of teams");
    run(Way::Processes, 2, Tuning::PLAIN.config(), &|team| {
        let churn = |rounds| {
            (0..rounds).try_for_each(|_| team.duplicate()?.broadcast(&mut vec![1_u8; 200_000], 0))?;
            team.barrier()?;
            let descriptors = std::fs::read_dir("/proc/self/fd").unwrap().count();
            Ok::<_, unicomm::Error>((proc_bytes("/proc/self/status", "RssShmem"), descriptors))
        };
        let (before, after) = (churn(10)?, churn(300)?);
        assert!(after.0 <= before.0 + (2 << 20) && after.1 <= before.1 + 8, "{before:?} became {after:?}");
        Ok(())
    });
}

#[test]
fn only_live_memory_counts_against_the_limit_on_file_size() {
    const LIMIT: usize = 24 << 20;
    if std::env::var_os("LIMIT_FILE_SIZE").is_some() {
        setrlimit(Resource::Fsize, Rlimit { current: Some(LIMIT as u64), maximum: Some(LIMIT as u64) })
            .unwrap();
    }
    let job = Job::of(|world, _| {
        let (me, size) = (world.rank(), world.size());
        // Each team has another first rank, which is the one that claims its memory.
        for round in 0..60 {
            let team = world.split(usize::from(me == round % size), (me + round) % size)?;
            let array = team.alloc::<u8>(200_000 + 4096 * round)?;
            let mut found = vec![1; array.len()];
            team.get(array.at(team.rank(), 0), &mut found)?;
            assert_same(&found, &vec![0; array.len()], "a range that was used before");
            team.put(array.at(team.rank(), 0), &vec![0xff; array.len()])?;
        }
        let mut growing = world.alloc::<u8>(1)?;
        for step in 1..=30 {
            growing = world.alloc::<u8>(step * LIMIT / 150 / size)?;
        }
        drop(growing);
        // Small ranges merge, a large one is free at once, and an allocation that fails keeps nothing.
        drop((0..100).map(|_| world.alloc::<u8>(LIMIT / 150 / size)).collect::<Result<Vec<_>>>()?);
        for _ in 0..5 {
            let _large = world.alloc::<u8>(LIMIT / 2 / size)?;
            let error = world.alloc::<u8>(LIMIT / 2 / size).unwrap_err();
            assert!(matches!(error, unicomm::Error::OutOfMemory { .. }), "{error:?}");
            assert!(me != 0 || error.to_string().contains("ulimit -f"), "{error}");
        }
        world.finalize()
    });
    let outcome = job.run(3, "", &[("LIMIT_FILE_SIZE", "1"), ("UNICOMM_RING_SIZE", "64k")]);
    assert_eq!(outcome.status, Some(0), "{outcome:#?}");
}
