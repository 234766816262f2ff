//! A driver may block a call until the device is idle, block other threads meanwhile, and run different streams in
//! one queue. None of that may stop a wait from ending.

use std::thread::sleep;
use std::time::Duration;

use comm_gpu::internal::{Event, RawModule, kernels};
use unicomm::gpu::{Device, Gpu};
use unicomm::{Choice, Cmp, Error, Op, Result, Signal};

use crate::header;
use crate::support::*;

in_every_way!(queueing_never_waits_for_the_device, a_first_kernel_does_not_stop_rescue);

/// Long enough, as a rule, for another rank to get stuck in its driver.
const HEAD_START: Duration = Duration::from_millis(100);

/// A module of the program's own, or of a library such as cuBLAS, none of whose kernels has been loaded.
struct Lazy(Device, RawModule);

impl Lazy {
    fn new(device: &Device) -> Result<Self> {
        let (module, _) = device.enter()?.load_module(device.number(), kernels::PTX, kernels::SOURCE)?;
        Ok(Self(device.clone(), module))
    }

    /// Does what a kernel's first launch does.
    fn load_kernel(self) -> Result<()> {
        let driver = self.0.enter()?;
        // SAFETY: the module is alive, and none of its kernels is launched.
        unsafe {
            driver.function(self.1, kernels::Kernel::Fold.name()).and_then(|_| driver.unload_module(self.1))
        }
    }
}

#[test]
fn the_stand_in_blocks_where_a_driver_may() -> Result<()> {
    if is_real() {
        return leave_out("it is about the stand-in");
    }
    on_ranks(Way::Spinning, 1, |_, gpu, stream| {
        let (device, other) = (gpu.device(), gpu.device().stream()?);
        let (array, event, lazy) = (device.alloc::<u8>(2)?, Event::new(device)?, Lazy::new(device)?);
        let hold = Hold::new(stream)?;
        std::thread::scope(|scope| {
            let mut calls = vec![
                scope.spawn(|| {
                    other.copy(array.slice(..1), array.slice(1..)).and_then(|()| other.synchronize())
                }),
                scope.spawn(|| device.pinned(1).map(drop)),
                scope.spawn(|| {
                    device.enter()?.create_stream(false).and_then(|raw| {
                        // SAFETY: the stream is new.
                        unsafe { device.enter()?.destroy_stream(raw) }
                    })
                }),
            ];
            sleep(HEAD_START);
            calls.push(scope.spawn(|| lazy.load_kernel()));
            // This ends only once it finds the context locked.
            let (answers, answered) = std::sync::mpsc::sync_channel(0);
            let event = &event;
            scope.spawn(move || while answers.send(event.is_done()).is_ok() {});
            while answered.recv_timeout(HEAD_START).is_ok() {
                sleep(Duration::from_millis(1));
            }
            let finished = Vec::from_iter(calls.iter().map(|call| call.is_finished()));
            drop((hold, answered));
            assert_eq!(finished, [false; 4]);
            calls.into_iter().try_for_each(|call| call.join().unwrap())
        })
    })
}

fn queueing_never_waits_for_the_device(way: Way) -> Result<()> {
    if !header::can_compile() {
        return Ok(());
    }
    let Some(config) = config(way, 2) else { return Ok(()) };
    config.processes(2, |team| {
        let older = Gpu::new(&team)?.device().stream()?;
        let gpu = Gpu::new(&team)?;
        let (held, newer, module) = (gpu.device().stream()?, gpu.device().stream()?, header::load(&gpu)?);
        let (data, flags) = (gpu.alloc::<u8>(3 << 20)?, gpu.alloc_flags(2)?);
        if gpu.rank() == 0 {
            gpu.wait_until(flags.at(0, 0), Cmp::Ge, 1, &held)?;
            // Each is the first call of its kind on its stream.
            for (at, stream) in [(0, &older), (1 << 20, &newer)] {
                let part = data.slice(at..at + (1 << 20));
                stream.upload(part, &pattern(at, 1 << 20))?;
                gpu.put_signal(data.at(1, at), part, flags.at(1, 1), Signal::Add(1), stream)?;
                header::launch(&gpu, &module, c"header_wait", 1, &flags, stream)?;
            }
        }
        team.barrier()?;
        if gpu.rank() == 1 {
            gpu.signal(flags.at(0, 0), Signal::Set(1), &held)?;
            gpu.wait_until(flags.at(1, 1), Cmp::Ge, 2, &held)?;
            let expected = [pattern(0, 1 << 20), pattern(1 << 20, 1 << 20)].concat();
            assert_same(&read(&held, data.slice(..2 << 20))?, &expected, way);
        }
        gpu.finalize()
    })
}

#[test]
fn a_local_array_needs_no_new_stream() -> Result<()> {
    if is_real() {
        return leave_out("only the stand-in counts its streams");
    }
    on_ranks(Way::Sharing, 1, |_, gpu, stream| {
        let before = ask_stand_in(gpu.device(), c"stand_in_streams_made")?;
        assert_eq!(read(stream, &gpu.device().alloc::<u8>(3)?)?, [0; 3]);
        assert_eq!(ask_stand_in(gpu.device(), c"stand_in_streams_made")?, before);
        Ok(())
    })
}

/// Rank 0 waits in some way and is then stuck in its driver. Rank 1 ends that wait only after a put, a quiet and
/// a get, which rank 0 must carry out.
#[track_caller]
fn delivers_behind(wait: &str, spin: Choice) -> Result<()> {
    const LEN: usize = (1 << 20) + 1001;
    if !header::can_compile() {
        return Ok(());
    }
    let Some(config) = config(Way::Staged, 2) else { return Ok(()) };
    config.gpu_spin(spin).gpu_device(0).processes(2, |team| {
        let (gpu, other) = (Gpu::new(&team)?, Gpu::new(&team)?);
        let (stream, module, lazy) = (gpu.device().stream()?, header::load(&gpu)?, Lazy::new(gpu.device())?);
        let (data, flags) = (gpu.alloc::<u8>(2 * LEN)?, gpu.alloc_flags(1)?);
        let (first, second) = (data.slice(..LEN), data.slice(LEN..));
        stream.upload(first, &pattern(gpu.rank(), LEN))?;
        stream.synchronize()?;
        team.barrier()?;
        if gpu.rank() == 1 {
            sleep(HEAD_START);
            gpu.put(data.at(0, LEN), first, &stream)?;
            gpu.quiet(&stream)?;
            gpu.get(data.at(0, 0), second, &stream)?;
            gpu.signal(flags.at(0, 0), Signal::Add(1), &stream)?;
        }
        match wait {
            "barrier" => gpu.barrier(&stream)?,
            "another team" => other.barrier(&stream)?,
            "flag" if gpu.rank() == 0 => gpu.wait_until(flags.at(0, 0), Cmp::Ge, 1, &stream)?,
            "kernel" if gpu.rank() == 0 => header::launch(&gpu, &module, c"header_wait", 1, &flags, &stream)?,
            _ => {}
        }
        lazy.load_kernel()?;
        assert_same(&read(&stream, second)?, &pattern(1 - gpu.rank(), LEN), wait);
        gpu.finalize().and_then(|()| other.finalize())
    })
}

#[test]
fn a_first_kernel_behind_a_wait_does_not_stop_delivery() -> Result<()> {
    [Choice::On, Choice::Off].into_iter().try_for_each(|spin| delivers_behind("flag", spin))
}

#[test]
fn a_first_kernel_behind_a_collective_does_not_stop_delivery() -> Result<()> {
    for wait in ["barrier", "another team"] {
        [Choice::On, Choice::Off].into_iter().try_for_each(|spin| delivers_behind(wait, spin))?;
    }
    Ok(())
}

#[test]
fn a_first_kernel_behind_a_kernel_that_waits_does_not_stop_delivery() -> Result<()> {
    delivers_behind("kernel", Choice::On)
}

/// Rank 0 is stuck in its driver, behind a collective and a wait, when rank 1 dies or its own time is up.
fn a_first_kernel_does_not_stop_rescue(way: Way) -> Result<()> {
    // A timeout takes long, so it is tried once for each kind of wait.
    for dies in [true].into_iter().chain(matches!(way, Way::Spinning | Way::Sharing).then_some(false)) {
        let Some(mut config) = config(way, 2) else { return Ok(()) };
        if !dies && is_rank(0) {
            config = config.timeout(short_timeout());
        }
        config.processes(2, |team| {
            let gpu = Gpu::new(&team)?;
            let (stream, flags, lazy) =
                (gpu.device().stream()?, gpu.alloc_flags(1)?, Lazy::new(gpu.device())?);
            let wait = || gpu.wait_until(flags.at(gpu.rank(), 0), Cmp::Ge, 1, &stream);
            if gpu.rank() == 1 {
                wait().and_then(|()| gpu.barrier(&stream))?;
                team.barrier()?;
                if dies {
                    sleep(HEAD_START);
                    std::process::exit(0);
                }
                lazy.load_kernel()?;
                assert_lost(stream.synchronize(), 0);
                return Ok(());
            }
            gpu.barrier(&stream).and_then(|()| wait())?;
            team.barrier()?;
            lazy.load_kernel()?;
            match stream.synchronize() {
                Err(Error::Timeout { missing, .. }) if !dies => assert_eq!(missing, [1]),
                other if dies => assert_lost(other, 1),
                other => panic!("{other:?}"),
            }
            Ok(())
        })?;
    }
    Ok(())
}

#[test]
fn threads_that_share_a_hardware_queue_run_collectives() -> Result<()> {
    for way in [Way::Sharing, Way::Staged] {
        let Some(config) = config(way, 1) else { return Ok(()) };
        config.processes(1, |_| {
            set_variable("CUDA_DEVICE_MAX_CONNECTIONS", "1");
            config.clone().gpu_device(0).threads(3, |team| {
                let gpu = Gpu::new(&team)?;
                let (stream, data) = (gpu.device().stream()?, gpu.alloc::<u64>(700_000)?);
                stream.upload(data.slice(699_999..), &[1])?;
                for _ in 0..3 {
                    gpu.barrier(&stream)?;
                    gpu.all_reduce(data.slice(699_999..), Op::Sum, &stream)?;
                }
                gpu.broadcast(&data, 1, &stream)?;
                assert_eq!(read(&stream, data.slice(699_998..))?, [0, 27]);
                gpu.finalize()
            })?;
            assert_nothing_is_left();
            Ok(())
        })?;
    }
    Ok(())
}
