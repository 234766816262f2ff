//! Captures, graphs and buffer ids at the driver seam, and the stand-in's rules for them.

use comm_gpu::internal::kernels::{self, Kernel};
use comm_gpu::internal::{Allocation, Current, Launch, Memory, RawEvent};
use unicomm::gpu::{Gpu, Stream, Vendor};
use unicomm::{Error, Result};

use crate::support::*;

type Misuse<'a> = Box<dyn Fn() -> Result<()> + 'a>;

const SHAPE: Launch = Launch { grid: [1; 3], block: [1; 3], shared_bytes: 0 };

/// Runs `body` in a process of its own, with two streams, an event and 16 zeros of pinned memory.
#[track_caller]
fn alone(body: impl FnOnce(&Current<'_>, [&Stream; 2], RawEvent, u64) -> Result<()>) -> Result<()> {
    on_ranks(Way::Spinning, 1, |_, gpu, stream| {
        let (device, side) = (gpu.device(), gpu.device().stream()?);
        let (driver, memory) = (device.enter()?, Allocation::new(device, 16, Memory::Pinned)?);
        let event = driver.create_event()?;
        // SAFETY: the memory is the host's, and the event is this function's.
        unsafe {
            (memory.start() as *mut u8).write_bytes(0, 16);
            body(&driver, [stream, &side], event, memory.start())?;
            driver.destroy_event(event)
        }
    })
}

fn status<T>(outcome: Result<T>) -> i32 {
    match outcome {
        Ok(_) => 0,
        Err(Error::Backend { code, .. }) => code,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn a_graph_with_a_fork_runs_at_each_replay_and_not_before() -> Result<()> {
    // SAFETY: every handle is alive, the ranges are in the 16 bytes, and the host reads them between replays.
    alone(|driver, [stream, side], event, at| unsafe {
        let (main, fork, bytes) = (stream.raw(), side.raw(), || (at as *const [u8; 4]).read_volatile());
        let mut ids = Vec::new();
        let mut shift = || {
            ids.push(driver.capture_of(main)?.unwrap());
            driver.copy(at + 3, at + 2, 1, main)?;
            assert_eq!(driver.capture_of(fork)?, None);
            driver.record(event, main).and(driver.wait_event(fork, event))?;
            assert_eq!(driver.capture_of(fork)?.as_ref(), ids.last());
            driver.copy(at + 2, at + 1, 1, fork)?;
            driver.record(event, fork).and(driver.wait_event(main, event))?;
            driver.fill(at + 1, 7, 1, main)
        };
        let graphs = [capture(stream, &mut shift)?, capture(stream, &mut shift)?];
        driver.synchronize_device()?;
        assert_ne!(ids[0], ids[1]);
        assert_eq!((driver.capture_of(main)?, driver.capture_of(fork)?, bytes()), (None, None, [0; 4]));
        for (on, expected) in [(stream, [0, 7, 0, 0]), (side, [0, 7, 7, 0]), (stream, [0, 7, 7, 7])] {
            graphs[0].replay(on)?;
            driver.synchronize_stream(on.raw())?;
            assert_eq!(bytes(), expected);
        }
        Ok(())
    })
}

#[test]
fn the_stand_in_spoils_a_capture_as_the_vendors_do() -> Result<()> {
    if is_real() {
        return leave_out("it is about the stand-in");
    }
    // SAFETY: every handle is alive, and the ranges are in the 16 bytes.
    alone(|driver, [stream, side], event, at| unsafe {
        let (main, fork) = (stream.raw(), side.raw());
        let mut misuses: Vec<(i32, Misuse<'_>)> = vec![
            (900, Box::new(|| driver.synchronize_stream(main))),
            (900, Box::new(|| driver.stream_is_done(main).map(drop))),
            (900, Box::new(|| driver.synchronize_device())),
            (905, Box::new(|| driver.record(event, fork).and(driver.wait_event(main, event)))),
            (907, Box::new(|| driver.record(event, main).and(driver.event_is_done(event).map(drop)))),
        ];
        if driver.vendor() == Vendor::Cuda {
            let allocate: extern "C" fn(*mut u64, usize) -> i32 =
                driver_symbol(stream.device(), c"cuMemAlloc_v2")?;
            let ended = capture(stream, || {
                assert_eq!(allocate(&mut 0, 8), 900);
                Ok(())
            });
            assert_eq!(status(ended), 901);
            misuses.push((900, Box::new(|| driver.wait_value(at, 0, main))));
            misuses.push((900, Box::new(|| driver.write_value(at, 0, main))));
        }
        for (expected, misuse) in misuses {
            let ended = capture(stream, || {
                assert_eq!((status(misuse()), status(driver.fill(at, 1, 1, main))), (expected, 901));
                assert_invalid(driver.capture_of(main), "invalidated");
                Ok(())
            });
            assert_eq!(status(ended), 901);
        }
        let unjoined = || driver.record(event, main).and(driver.wait_event(fork, event));
        assert_eq!(status(capture(stream, unjoined)), 904);
        assert_eq!([status(driver.event_is_done(event)), status(driver.wait_event(fork, event))], [907; 2]);
        Ok(())
    })
}

#[test]
fn allocations_are_made_found_and_freed_beside_a_capture() -> Result<()> {
    // SAFETY: the allocations are this test's, and nothing uses them.
    alone(|driver, [stream, side], _, pinned| unsafe {
        set_variable("STAND_IN_EARLY_FREE", "1");
        let mut found = Vec::new();
        capture(stream, || {
            for _ in 0..2 {
                let base = driver.allocate(4 << 20, Memory::Device)?;
                let extent = driver.allocation_at(base + (4 << 20) - 1)?.unwrap();
                assert_eq!(
                    (extent.base, extent.bytes, extent.device),
                    (base, 4 << 20, stream.device().number())
                );
                driver.free(base, Memory::Device)?;
                assert_eq!(driver.allocation_at(base)?, None);
                found.push(extent);
            }
            for host in [pinned, &raw const found as u64] {
                assert_eq!(driver.allocation_at(host)?, None);
            }
            driver.synchronize_stream(side.raw())
        })?;
        assert!(found[0].id != found[1].id && (is_real() || found[0].base == found[1].base), "{found:?}");
        Ok(())
    })
}

#[test]
fn the_stand_in_counts_a_threads_calls_and_aborts_a_stale_replay() -> Result<()> {
    if is_real() {
        return leave_out("it is about the stand-in");
    }
    for gone in ["nothing", "module", "memory"] {
        // SAFETY: the kernel reads no argument, and the stand-in ends the process before it uses what is gone.
        let outcome = alone(|driver, [stream, _], event, at| unsafe {
            set_variable("STAND_IN_EARLY_FREE", "1");
            let (device, main, argument) = (stream.device(), stream.raw(), [0u128; 256]);
            let module = driver.load_module(device.number(), kernels::PTX, kernels::SOURCE)?.0;
            let (empty, mut base) =
                (driver.function(module, Kernel::Empty.name())?, driver.allocate(8, Memory::Device)?);
            let names = [c"stand_in_launches", c"stand_in_stream_operations", c"stand_in_host_waits"];
            let counts = || names.map(|name| ask_stand_in(device, name).unwrap());
            let (before, work) = (counts(), || {
                driver
                    .launch(empty, SHAPE, &[argument.as_ptr().cast()], main)
                    .and(driver.copy(at, base, 8, main))
            });
            work().and(driver.record(event, main)).and(driver.synchronize_stream(main))?;
            assert_eq!(counts(), [before[0] + 1, before[1] + 3, before[2] + 1]);
            let graph = capture(stream, work)?;
            match gone {
                "module" => driver.unload_module(module)?,
                "memory" => {
                    base = driver.free(base, Memory::Device).and(driver.allocate(8, Memory::Device))?
                }
                _ => {}
            }
            graph.replay(stream).and(driver.synchronize_stream(main))?;
            driver.free(base, Memory::Device).and(driver.unload_module(module))
        });
        assert_eq!(
            outcome.map_err(|error| error.to_string().contains("SIGABRT")).err(),
            (gone != "nothing").then_some(true)
        );
    }
    Ok(())
}

#[test]
fn the_stand_in_counts_imports_and_lets_them_outlive_their_memory() -> Result<()> {
    if is_real() {
        return leave_out("it is about the stand-in");
    }
    // SAFETY: the stand-in's device memory is the host's, and barriers order the accesses.
    on_ranks(Way::Sharing, 2, |team, gpu, _| unsafe {
        set_variable("STAND_IN_EARLY_FREE", "1");
        let (driver, mut imports) = (gpu.device().enter()?, Vec::new());
        for generation in [1, 2] {
            let (base, mut all) = (driver.allocate(8, Memory::Device)?, [bytemuck::Zeroable::zeroed(); 2]);
            (base as *mut u64).write(generation);
            team.all_gather(&[driver.export(base)?], &mut all)?;
            let [first, again] = [(); 2].map(|()| driver.import(&all[1 - team.rank()]).unwrap());
            assert_eq!(first, again);
            driver.close(again).and(team.barrier()).and(driver.free(base, Memory::Device))?;
            imports.push(first);
        }
        assert_eq!(Vec::from_iter(imports.iter().map(|&at| (at as *const u64).read())), [1, 2]);
        imports.into_iter().try_for_each(|import| driver.close(import))
    })
}

#[test]
fn processes_on_made_up_nodes_map_only_their_own() -> Result<()> {
    let Some(config) = config(Way::Sharing, 3) else { return Ok(()) };
    config.processes_on_nodes(&[0, 7, 0], |team| {
        let gpu = Gpu::new(&team)?;
        assert_eq!(team.topology().node(), team.rank() % 2);
        assert_eq!([0, 1, 2].map(|rank| gpu.is_mapped(rank)), [0, 1, 0].map(|node| node == team.rank() % 2));
        gpu.finalize().and(team.finalize())
    })
}
