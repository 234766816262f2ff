//! Ranks that disagree, die, leave or dawdle give errors, and the GPU's waits end.

use std::time::Duration;

use comm_gpu::internal::Event;
use unicomm::gpu::{Gpu, Stream};
use unicomm::{Cmp, Error, Op, Result, Signal, Team};

use crate::support::*;

in_every_way!(a_dead_rank_ends_waits, a_timeout_ends_waits);

/// Waits as a program does in the vendor's library, where this crate cannot interrupt it.
fn drain(stream: &Stream) -> Result<()> {
    // SAFETY: the stream is alive, and of this device.
    unsafe { stream.device().enter()?.synchronize_stream(stream.raw()) }
}

fn a_dead_rank_ends_waits(way: Way) -> Result<()> {
    let Some(config) = config(way, 3) else { return Ok(()) };
    config.processes(3, |team| {
        let gpu = Gpu::new(&team)?;
        let (stream, flags, data) = (gpu.device().stream()?, gpu.alloc_flags(1)?, gpu.alloc::<f32>(100_000)?);
        // The last rank's stream never gets past this, so the others' stop in the collectives.
        if gpu.rank() == 2 {
            gpu.wait_until(flags.at(2, 0), Cmp::Ge, 1, &stream)?;
        }
        gpu.all_reduce(data.slice(..4), Op::Sum, &stream)?;
        gpu.all_reduce(&data, Op::Sum, &stream)?;
        gpu.barrier(&stream)?;
        gpu.wait_until(flags.at(gpu.rank(), 0), Cmp::Eq, 5, &stream)?;
        team.barrier()?;
        if gpu.rank() == 2 {
            // With this status the launcher leaves the verdict to the other ranks.
            std::process::exit(0);
        }
        drain(&stream)?;
        assert_lost(gpu.check(), 2);
        assert_lost(stream.synchronize(), 2);
        assert_lost(gpu.barrier(&stream), 2);
        // The stream and the device still work.
        assert_eq!(read(&stream, &gpu.device().alloc::<u8>(2)?)?, [0, 0]);
        assert_lost(gpu.finalize(), 2);
        Ok(())
    })
}

fn a_timeout_ends_waits(way: Way) -> Result<()> {
    let Some(config) = config(way, 1) else { return Ok(()) };
    config.timeout(Duration::from_millis(300)).processes(1, |team| {
        let gpu = Gpu::new(&team)?;
        let (stream, flags) = (gpu.device().stream()?, gpu.alloc_flags(1)?);
        gpu.wait_until(flags.at(0, 0), Cmp::Ge, 1, &stream)?;
        // More than the driver's queue holds, so that this thread is stuck in the driver when the time is up.
        let queued = (0..if is_real() { 5000 } else { 5 }).try_for_each(|_| gpu.launch_empty(&stream));
        queued.and_then(|()| drain(&stream))?;
        let error = stream.synchronize().unwrap_err();
        assert!(
            matches!(error, Error::Timeout { .. }) && error.to_string().contains("wait_until"),
            "{error:?}"
        );
        Ok(())
    })
}

/// Runs `body` on two ranks that need not end well.
#[track_caller]
fn on_pair(way: Way, body: impl FnOnce(&Team, Gpu, &Stream) -> Result<()>) -> Result<()> {
    let Some(config) = config(way, 2) else { return Ok(()) };
    config.processes(2, |team| {
        let gpu = Gpu::new(&team)?;
        let stream = gpu.device().stream()?;
        body(&team, gpu, &stream)?;
        // The team from which it was made is not harmed.
        team.finalize()
    })
}

#[test]
fn a_rank_that_leaves_ends_waits() -> Result<()> {
    for way in [Way::Spinning, Way::Sharing, Way::Staged] {
        on_pair(way, |team, gpu, stream| {
            let (flags, data) = (gpu.alloc_flags(1)?, gpu.alloc::<u8>(1)?);
            if gpu.rank() == 1 {
                drop(gpu);
                return team.barrier();
            }
            team.barrier()?;
            let queued = match way {
                Way::Staged => gpu.get(data.at(1, 0), &data, stream),
                _ => gpu.wait_until(flags.at(0, 0), Cmp::Ge, 1, stream),
            };
            assert_lost(queued.and_then(|()| stream.synchronize()), 1);
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn dropping_a_gpu_with_work_queued_fails_the_team_and_does_not_wait() -> Result<()> {
    on_pair(Way::Sharing, |team, gpu, stream| {
        let (flags, done) = (gpu.alloc_flags(1)?, Event::new(gpu.device())?);
        gpu.wait_until(flags.at(gpu.rank(), 0), Cmp::Ge, 1, stream)?;
        // This follows a wait that is given up, so its target must not take it for success.
        gpu.signal(flags.at(1 - gpu.rank(), 0), Signal::Set(1), stream)?;
        done.record(stream)?;
        team.barrier()?;
        if gpu.rank() == 0 {
            assert_lost(stream.synchronize(), 1);
        } else {
            drop(gpu);
            assert!(matches!(stream.synchronize(), Err(Error::Unusable { .. })));
        }
        assert!(done.is_done()?);
        Ok(())
    })
}

#[test]
fn abort_ends_a_job_whose_gpus_are_waiting() -> Result<()> {
    for way in [Way::Spinning, Way::Sharing] {
        let outcome = on_pair(way, |team, gpu, stream| {
            let flags = gpu.alloc_flags(1)?;
            gpu.wait_until(flags.at(gpu.rank(), 0), Cmp::Ge, 1, stream)?;
            team.barrier()?;
            if gpu.rank() == 1 {
                team.abort(7);
            }
            stream.synchronize()
        });
        assert!(
            matches!(&outcome, Err(error @ Error::PeerLost { rank: 1, .. }) if error.to_string().contains('7')),
            "{outcome:?}"
        );
    }
    Ok(())
}

#[test]
fn a_fault_of_the_device_fails_the_team() -> Result<()> {
    if is_real() && unicomm::gpu::Device::open(0)?.vendor() != unicomm::gpu::Vendor::Cuda {
        return leave_out("on AMD's GPUs a fault ends the process");
    }
    if !crate::header::can_compile() {
        return Ok(());
    }
    for finder in ["synchronize", "download", "another stream", "check"] {
        on_pair(Way::Sharing, |team, gpu, stream| {
            let (flags, module, other) =
                (gpu.alloc_flags(1)?, crate::header::load(&gpu)?, gpu.device().stream()?);
            if gpu.rank() == 0 {
                gpu.wait_until(flags.at(0, 0), Cmp::Ge, 1, stream)?;
                team.barrier()?;
                assert_lost(stream.synchronize(), 1);
                return team.barrier();
            }
            team.barrier()?;
            // SAFETY: the store faults, and changes no memory.
            unsafe { gpu.launch(&module, c"header_bad_store", 1, 1, &8u64, stream) }?;
            _ = drain(stream);
            let outcome = match finder {
                "synchronize" => stream.synchronize(),
                "download" => read(stream, flags.slice(..)).map(drop),
                "another stream" => other.synchronize(),
                _ => gpu.check(),
            };
            assert!(matches!(outcome, Err(Error::Backend { .. })), "{finder}: {outcome:?}");
            // This rank keeps its `Gpu`, so only the failure can end the other's wait.
            team.barrier()
        })?;
    }
    Ok(())
}
