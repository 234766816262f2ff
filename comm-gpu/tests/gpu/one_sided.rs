//! Puts, gets, signals and waits.

use unicomm::gpu::Gpu;
use unicomm::{Cmp, Result, Signal};

use crate::support::*;

in_every_way!(data_arrives_before_its_signal, waits_hold_their_stream_until_the_flag_compares);

fn data_arrives_before_its_signal(way: Way) -> Result<()> {
    const LONGEST: usize = (5 << 20) + 13;
    on_ranks(way, 3, |team, gpu, stream| {
        let (me, right, left) = (gpu.rank(), (gpu.rank() + 1) % 3, (gpu.rank() + 2) % 3);
        let is_mapped =
            |rank| rank == me || way != Way::Staged && (way != Way::Mixed || rank != 2 && me != 2);
        assert!((0..3).all(|rank| gpu.is_mapped(rank) == is_mapped(rank)) && !gpu.is_mapped(3));
        let (inbox, flags) = (gpu.alloc::<u8>(LONGEST + 4)?, gpu.alloc_flags(2)?);
        let local = gpu.device().alloc::<u8>(LONGEST + 1)?;
        for (round, len) in (1..).zip([0, 1, 8, 1000, 40_001, 1 << 20, LONGEST]) {
            let data = |rank: usize| pattern(10 * len + rank, len);
            let (source, before) = (local.slice(1..=len), read(stream, inbox.slice(..len + 4))?);
            stream.upload(source, &data(me))?;
            team.barrier()?;
            gpu.put_signal(inbox.at(right, 3), source, flags.at(right, 1), Signal::Set(round), stream)?;
            gpu.wait_until(flags.at(me, 1), Cmp::Ge, round, stream)?;
            let expected = [&before[..3], &data(left), &before[len + 3..]].concat();
            assert_same(&read(stream, inbox.slice(..len + 4))?, &expected, ("put_signal", len));

            team.barrier()?;
            gpu.get(inbox.at(left, 3), source, stream)?;
            assert_same(&read(stream, source)?, &data(right), ("get", len));

            // The later of two puts wins, and the host's barrier adds no ordering of its own.
            team.barrier()?;
            gpu.put(inbox.at(left, 0), source, stream)?;
            gpu.fence(stream)?;
            stream.upload(source, &data(me + 5))?;
            gpu.put(inbox.at(left, 0), source, stream)?;
            gpu.quiet(stream)?;
            stream.synchronize()?;
            team.barrier()?;
            assert_same(&read(stream, inbox.slice(..len))?, &data(right + 5), ("put", len));
        }
        for _ in 0..20 {
            (0..3).try_for_each(|rank| gpu.signal(flags.at(rank, 0), Signal::Add(me as u64 + 1), stream))?;
        }
        gpu.barrier(stream)?;
        assert_eq!(read(stream, flags.slice(..))?, [120, 7]);
        Ok(())
    })
}

fn waits_hold_their_stream_until_the_flag_compares(way: Way) -> Result<()> {
    on_ranks(way, 2, |team, gpu, stream| {
        let (flags, seen) = (gpu.alloc_flags(1)?, gpu.device().alloc::<u64>(1)?);
        // The comparison, its right side, a flag that does not pass, and one that does.
        for (cmp, value, held, passing) in [
            (Cmp::Eq, 5, 6, 5),
            (Cmp::Ne, 0, 0, 9),
            (Cmp::Ne, 4, 4, 3),
            (Cmp::Lt, 4, 4, 3),
            (Cmp::Le, 0, 1, 0),
            (Cmp::Le, 4, 5, 4),
            (Cmp::Gt, 4, 4, 5),
            (Cmp::Ge, 1 << 40, 7, 1 << 40),
            (Cmp::Ge, 1, 0, u64::MAX),
            (Cmp::Gt, 1 << 63, 1 << 63, (1 << 63) + 1),
        ] {
            if gpu.rank() == 0 {
                gpu.signal(flags.at(0, 0), Signal::Set(held), stream)?;
                stream.synchronize()?;
                gpu.wait_until(flags.at(0, 0), cmp, value, stream)?;
                stream.copy(flags.slice(..), &seen)?;
                team.barrier()?;
                assert_eq!(read(stream, &seen)?, [passing], "{cmp:?} {value}");
            } else {
                team.barrier()?;
                std::thread::sleep(std::time::Duration::from_millis(2));
                gpu.signal(flags.at(0, 0), Signal::Set(passing), stream)?;
            }
        }
        Ok(())
    })
}

#[test]
fn ranks_can_be_threads() -> Result<()> {
    let Some(config) = config(Way::Spinning, 1) else { return Ok(()) };
    config.processes(1, |_| {
        config.clone().gpu_spin(unicomm::Choice::Auto).threads(3, |team| {
            let gpu = Gpu::new(&team)?;
            let (stream, data) = (gpu.device().stream()?, gpu.alloc::<u64>(100_000)?);
            stream.upload(data.slice(..1), &[gpu.rank() as u64 + 1])?;
            gpu.put(data.at((gpu.rank() + 1) % 3, 1), data.slice(..1), &stream)?;
            gpu.barrier(&stream)?;
            assert_eq!(read(&stream, data.slice(1..2))?, [(gpu.rank() as u64 + 2) % 3 + 1]);
            gpu.all_reduce(&data, unicomm::Op::Sum, &stream)?;
            assert_eq!(read(&stream, data.slice(..3))?, [6, 6, 0]);
            gpu.finalize()
        })?;
        assert_nothing_is_left();
        Ok(())
    })
}
