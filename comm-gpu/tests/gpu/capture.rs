//! Calls among mapped ranks can be captured into graphs. The others are refused, and the capture is not harmed.

use unicomm::gpu::Gpu;
use unicomm::{Cmp, Error, Op, Result, Signal};

use crate::support::*;

#[test]
fn a_graph_is_right_in_every_replay() -> Result<()> {
    const LONG: usize = 100_000;
    for way in [Way::Spinning, Way::Sharing] {
        on_ranks(way, 3, |_, gpu, stream| {
            let (me, device) = (gpu.rank(), gpu.device());
            let (left, right, other) = ((me + 2) % 3, (me + 1) % 3, device.stream()?);
            let (input, sums) = (device.alloc::<u32>(LONG)?, device.alloc::<u32>(LONG)?);
            let (small, inbox, flags) =
                (device.alloc::<u32>(6)?, gpu.alloc::<u32>(LONG)?, gpu.alloc_flags(1)?);
            let (mut registration, one) = (Some(gpu.register(&input)?), input.slice(..1));
            let graph = capture(stream, || {
                gpu.all_reduce_into(&input, &sums, Op::Sum, stream)?;
                gpu.all_gather(one, small.slice(..3), stream)?;
                gpu.group(stream, |group| {
                    group.send(one, right).and_then(|()| group.recv(small.slice(3..4), left))
                })?;
                gpu.put_signal(inbox.at(right, 0), &input, flags.at(right, 0), Signal::Add(1), stream)?;
                gpu.wait_until(flags.at(me, 0), Cmp::Ge, 1, stream)?;
                gpu.barrier(stream)?;
                gpu.get(inbox.at(right, LONG - 1), small.slice(4..5), stream)?;
                stream.copy(inbox.slice(..1), small.slice(5..))?;
                gpu.barrier(stream)
            })?;
            assert_eq!(read(stream, &small)?, [0; 6], "a capture runs nothing");
            for round in 1..=5 {
                let (value, on) =
                    (|rank: usize| round * 10 + rank as u32, [stream, &other][round as usize % 2]);
                on.upload(&input, &vec![value(me); LONG])?;
                graph.replay(on)?;
                // Calls that are not captured mix with replays. This one has a single round, where the graph has seven.
                if round % 2 == 0 {
                    gpu.all_reduce(sums.slice(..1), Op::Max, on)?;
                }
                assert!(read(on, &sums)?.iter().all(|&sum| sum == 3 * value(1)), "round {round}");
                assert_eq!(read(on, &small)?, [0, 1, 2, left, me, left].map(value));
                assert_eq!(read(on, flags.slice(..))?, [u64::from(round)]);
                registration
                    .take_if(|_| round == 3)
                    .map_or(Ok(()), |registration| gpu.deregister(registration))?;
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn one_ranks_graph_does_not_disturb_the_calls_of_all() -> Result<()> {
    on_ranks(Way::Mixed, 3, |_, gpu, stream| {
        let (data, flags) = (gpu.device().alloc::<u8>(100_000)?, gpu.alloc_flags(1)?);
        let registration = gpu.register(&data)?;
        if gpu.rank() == 0 {
            capture(stream, || gpu.signal(flags.at(1, 0), Signal::Set(1), stream))?.replay(stream)?;
        }
        gpu.deregister(registration)
    })
}

#[test]
fn what_the_host_takes_part_in_is_refused() -> Result<()> {
    on_ranks(Way::Mixed, 3, |_, gpu, stream| {
        let (me, data, flags) = (gpu.rank(), gpu.alloc::<u32>(4)?, gpu.alloc_flags(1)?);
        let (one, local, far) = (data.slice(..1), gpu.device().alloc::<u32>(1)?, if me == 2 { 0 } else { 2 });
        stream.upload(one, &[1])?;
        let graph = capture(stream, || {
            for outcome in [
                gpu.all_reduce(one, Op::Sum, stream),
                gpu.barrier(stream),
                gpu.send(one, far, stream),
                gpu.put(data.at(far, 1), one, stream),
                gpu.get(data.at(far, 1), one, stream),
                gpu.signal(flags.at(far, 0), Signal::Add(1), stream),
                gpu.quiet(stream),
                stream.upload(one, &[7]),
                stream.download(one, &mut [0]),
                stream.synchronize(),
            ] {
                assert_invalid(outcome, "captured into a graph");
            }
            // This looks at every stream.
            drop(local);
            if me < 2 { gpu.put(data.at(1 - me, 3), one, stream) } else { Ok(()) }
        })?;
        gpu.all_reduce(one, Op::Sum, stream)?;
        graph.replay(stream)?;
        gpu.barrier(stream)?;
        assert_eq!(read(stream, &data)?, [3, 0, 0, if me < 2 { 3 } else { 0 }]);
        assert_eq!(read(stream, flags.slice(..))?, [0]);
        Ok(())
    })
}

#[test]
fn a_replay_after_the_end_of_its_gpu_is_an_error() -> Result<()> {
    let Some(config) = config(Way::Spinning, 2) else { return Ok(()) };
    config.processes(2, |team| {
        for is_finalized in [true, false] {
            let gpu = Gpu::new(&team)?;
            let (device, other) = (gpu.device().clone(), 1 - gpu.rank());
            let (stream, local) = (device.stream()?, device.alloc::<u32>(2)?);
            let (data, flags) = (gpu.alloc::<u32>(1)?, gpu.alloc_flags(1)?);
            stream.upload(&local, &[1, 5])?;
            let (first, second) = (local.slice(..1), local.slice(1..));
            let graph = capture(&stream, || {
                gpu.all_reduce(first, Op::Sum, &stream)?;
                gpu.put_signal(data.at(other, 0), first, flags.at(other, 0), Signal::Set(1), &stream)?;
                gpu.wait_until(flags.at(1 - other, 0), Cmp::Eq, 1, &stream)?;
                gpu.get(data.at(other, 0), second, &stream)?;
                gpu.group(&stream, |group| group.send(first, other).and_then(|()| group.recv(second, other)))
            })?;
            graph.replay(&stream)?;
            assert_eq!(read(&stream, &local)?, [2, 2]);
            team.barrier()?;
            drop((data, flags));
            if is_finalized {
                gpu.finalize()?
            } else {
                drop(gpu)
            }
            team.barrier()?;
            // This waits for the last work of the dropped one, and frees its memory.
            let later = device.stream()?;
            later.upload(&local, &[3, 4])?;
            later.synchronize()?;

            graph.replay(&later)?;
            let error = later.synchronize().unwrap_err();
            assert!(
                matches!(error, Error::Unusable { .. }) && error.to_string().contains("graph"),
                "{error:?}"
            );
            assert_eq!(read(&later, &local)?, [3, 4]);
        }
        team.barrier().map(|()| assert_nothing_is_left())
    })
}

#[test]
#[ignore = "slow; `cargo xtask gpu-check` runs it"]
fn a_replay_on_only_some_ranks_is_a_mismatch_or_a_timeout() -> Result<()> {
    for goes_on in [true, false] {
        let Some(mut config) = config(Way::Spinning, 2) else { return Ok(()) };
        if is_rank(0) && !goes_on {
            config = config.timeout(short_timeout());
        }
        config.processes(2, |team| {
            let gpu = Gpu::new(&team)?;
            let (stream, other, data) =
                (gpu.device().stream()?, gpu.device().stream()?, gpu.alloc::<u32>(1)?);
            let graph = capture(&stream, || gpu.all_reduce(&data, Op::Sum, &stream))?;
            match gpu.rank() {
                // No call of the team has had this stream.
                0 => graph.replay(&other)?,
                _ if goes_on => gpu.all_reduce(&data, Op::Sum, &other)?,
                _ => return team.recv::<u8>(&mut [], 0, 0).map(drop),
            }
            match other.synchronize() {
                Err(error @ Error::Mismatch { .. }) if goes_on => {
                    assert!(error.to_string().contains("the same graphs"))
                }
                Err(Error::Timeout { missing, .. }) if !goes_on && missing == [1] => {
                    team.send::<u8>(&[], 1, 0)?
                }
                other => panic!("{other:?}"),
            }
            Ok(())
        })?;
    }
    Ok(())
}
