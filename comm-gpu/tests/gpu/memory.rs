//! The heap, the lives of arrays and streams, and copies to and from the host.

use unicomm::bytes::{Backing, Bytes};
use unicomm::gpu::{Gpu, live_handles};
use unicomm::{Cmp, Error, Result, Signal};

use crate::support::*;

in_every_way!(dropped_arrays_last_until_their_work_is_done);

fn count(kind: &str) -> usize {
    live_handles().iter().filter(|handle| handle.kind == kind).count()
}

fn dropped_arrays_last_until_their_work_is_done(way: Way) -> Result<()> {
    if is_rank(0) || is_rank(1) {
        // The new array is zeroed on another stream while one is held.
        use_many_queues();
    }
    on_ranks(way, 2, |_, gpu, stream| {
        let me = gpu.rank();
        let (flags, inbox, shared) = (gpu.alloc_flags(1)?, gpu.alloc::<u8>(2000)?, gpu.alloc::<u8>(1000)?);
        let (local, place, held) =
            (gpu.device().alloc::<u8>(1000)?, shared.as_mut_ptr(), gpu.device().stream()?);
        stream.upload(&shared, &pattern(me, 1000))?;
        stream.upload(&local, &pattern(me + 2, 1000))?;
        stream.synchronize()?;
        let hold = Hold::new(&held)?;
        gpu.put(inbox.at(1 - me, 0), &shared, &held)?;
        gpu.put_signal(inbox.at(1 - me, 1000), &local, flags.at(1 - me, 0), Signal::Add(1), &held)?;
        // None of these may wait for the held stream, which only this thread can free.
        drop((shared, local, held));
        let next = gpu.alloc::<u8>(1000)?;
        assert_ne!(next.as_mut_ptr(), place);
        drop(hold);
        gpu.wait_until(flags.at(me, 0), Cmp::Ge, 1, stream)?;
        assert_same(
            &read(stream, &inbox)?,
            &[pattern(1 - me, 1000), pattern(3 - me, 1000)].concat(),
            "held puts",
        );
        Ok(())
    })
}

#[test]
fn the_heap_grows_and_reuses_what_all_have_dropped() -> Result<()> {
    on_ranks(Way::Sharing, 2, |_, gpu, stream| {
        let first = gpu.alloc::<u8>(4096)?;
        let place = first.as_mut_ptr();
        stream.upload(&first, &[7; 4096])?;
        stream.synchronize()?;
        let kept = (gpu.rank() == 0).then_some(first);
        let second = gpu.alloc::<u8>(4096)?;
        assert_ne!(second.as_mut_ptr(), place);
        drop((kept, second));
        let joined = gpu.alloc::<u8>(8192)?;
        assert_eq!((joined.as_mut_ptr(), read(stream, &joined)?), (place, vec![0; 8192]));

        let mappings = count("IPC mapping");
        for len in [34 << 20, 56 << 20] {
            let large = gpu.alloc::<u8>(len)?;
            // The segment of the one before has gone back to the driver.
            assert_eq!(count("IPC mapping"), mappings + 1);
            stream.upload(joined.slice(..1), &[gpu.rank() as u8 + 1])?;
            gpu.put(large.at(1 - gpu.rank(), len - 1), joined.slice(..1), stream)?;
            gpu.barrier(stream)?;
            assert_eq!(read(stream, large.slice(len - 2..))?, [0, 2 - gpu.rank() as u8]);
        }
        assert!(gpu.alloc::<f64>(0)?.is_empty());
        Ok(())
    })
}

#[test]
fn memory_that_one_rank_lacks_is_an_error_on_all() -> Result<()> {
    if is_real() && std::env::var_os("UNICOMM_TEST_GPU_ALONE").is_none() {
        return leave_out("one fills the GPU, and runs alone");
    }
    on_ranks(Way::Sharing, 2, |_, gpu, stream| {
        let memory = gpu.device().info().memory;
        // Straight from the driver, so that the stand-in never touches it.
        let take = || {
            comm_gpu::internal::Allocation::new(
                gpu.device(),
                memory / 4 * 3,
                comm_gpu::internal::Memory::Device,
            )
        };
        let hog = (gpu.rank() == 1).then(take).transpose()?;
        for len in [memory / 4, memory + 1, usize::MAX] {
            let error = gpu.alloc::<u8>(len).unwrap_err();
            assert!(matches!(error, Error::OutOfMemory { .. }), "{error:?}");
        }
        assert!(matches!(gpu.device().alloc::<u64>(usize::MAX), Err(Error::OutOfMemory { .. })));
        drop(hog);
        assert_eq!(read(stream, gpu.alloc::<u8>(memory / 4)?.slice(..2))?, [0, 0]);
        Ok(())
    })
}

#[test]
fn buffers_of_every_backing_reach_the_device() -> Result<()> {
    on_ranks(Way::Sharing, 1, |_, gpu, stream| {
        const LEN: usize = (9 << 20) + 7;
        let (array, data, file) =
            (gpu.device().alloc::<u8>(LEN)?, pattern(1, LEN + 5), tempfile::NamedTempFile::new().unwrap());
        std::fs::write(&file, &data).unwrap();
        let window = Bytes::from_file(&file, 5, LEN as u64)?;
        stream.upload_bytes(&array, &window)?;
        assert_same(&read(stream, &array)?, &data[5..], "a file");
        assert!(!window.is_loaded());
        file.as_file().set_len(100).unwrap();
        assert!(matches!(stream.upload_bytes(&array, &window), Err(Error::Bytes(_))));

        let mut pinned = gpu.device().pinned(LEN)?;
        assert!(pinned.read()?[..4096] == [0; 4096]);
        pinned.modify()?.copy_from_slice(&data[..LEN]);
        assert_eq!(pinned.backing(), Backing::Other("pinned"));
        // The copy has yet to run when the buffer is changed and dropped.
        let hold = Hold::new(stream)?;
        stream.upload_bytes(&array, &pinned)?;
        pinned.modify()?.fill(0);
        drop((pinned, hold));
        assert_same(&read(stream, &array)?, &data[..LEN], "pinned memory");
        Ok(())
    })
}

#[test]
fn the_programs_own_streams_and_memory_serve() -> Result<()> {
    on_ranks(Way::Sharing, 2, |_, gpu, stream| {
        let (device, array) = (gpu.device(), gpu.device().alloc::<i32>(4)?);
        // SAFETY: the stream and the array outlive all that is made from them.
        let (streams, view) = unsafe {
            let streams = [stream.as_raw(), std::ptr::null_mut()].map(|raw| device.stream_from_raw(raw));
            (streams, device.slice_from_raw(array.as_mut_ptr().add(1), 3)?)
        };
        for own in streams {
            let own = own?;
            own.upload(view, &[1, 2, 3])?;
            gpu.all_reduce(view, unicomm::Op::Sum, &own)?;
            assert_eq!(read(&own, &array)?, [0, 2, 4, 6]);
        }
        Ok(())
    })
}

#[test]
fn leaks_are_counted_with_their_place() -> Result<()> {
    let Some(config) = config(Way::Sharing, 2) else { return Ok(()) };
    config.processes(2, |team| {
        let gpu = Gpu::new(&team)?;
        let (stream, survivor) = (gpu.device().stream()?, gpu.alloc::<u8>(3)?);
        let line = line!() + 1;
        std::mem::forget(gpu.device().alloc::<u8>(1)?);
        gpu.finalize()?;
        assert_eq!(read(&stream, &survivor)?, [0; 3]);
        drop((stream, survivor));
        let left = live_handles();
        assert_eq!(
            left.iter().map(|left| (left.kind, left.made_at.line())).collect::<Vec<_>>(),
            [("device allocation", line)]
        );
        team.finalize()
    })
}

#[test]
fn a_process_lists_its_leaks_when_it_ends_well() -> Result<()> {
    const CASE: &str = "LEAK_CASE";
    let Some(config) = config(Way::Sharing, 1) else { return Ok(()) };
    let line = line!() + 5;
    if let Ok(case) = std::env::var(CASE) {
        let each = config.threads(1, |team| {
            let gpu = Gpu::new(&team)?;
            for _ in 0..2 {
                let array = gpu.device().alloc::<u8>(1)?;
                std::mem::forget((case != "none").then_some(array));
            }
            gpu.finalize()
        });
        std::process::exit(each.map(|_| i32::from(case == "failure"))?);
    }
    let complaint = |case: &str, setting: &str| {
        let mut again = std::process::Command::new(std::env::current_exe().unwrap());
        again.args(["--exact", std::thread::current().name().unwrap()]);
        let output = again.env(CASE, case).env("UNICOMM_GPU_REPORT_LEAKS", setting).output().unwrap();
        assert_eq!(output.status.code(), Some(i32::from(case == "failure")), "{output:?}");
        String::from_utf8(output.stderr).unwrap()
    };
    let (report, leak) =
        (complaint("leak", ""), format!("2 x device allocation on device 0, made at {}:{line}:", file!()));
    assert!(
        report.contains("never freed") && report.contains(&leak) && report.lines().count() == 2,
        "{report}"
    );
    assert_eq!([complaint("none", ""), complaint("leak", "off"), complaint("failure", "")], [""; 3]);
    Ok(())
}

#[test]
fn a_dropped_gpu_frees_its_heap_once_its_peers_have_let_go() -> Result<()> {
    let Some(config) = config(Way::Sharing, 3) else { return Ok(()) };
    config.processes(3, |team| {
        // The stand-in ends a process that frees what another still has mapped.
        let gpu = Gpu::new(&team)?;
        let kept = Some(gpu.alloc::<u8>(1)?).filter(|_| team.rank() == 1);
        team.barrier()?;
        if team.rank() == 2 {
            std::process::exit(0);
        }
        let pair_meets =
            || team.send(&[0u8], 1 - team.rank(), 0).and_then(|()| team.recv(&mut [0u8], 1 - team.rank(), 0));
        drop(gpu);
        pair_meets()?;
        // Rank 1 still has an array, and with it its mapping of the other's.
        assert!(count("device allocation") > 0);
        pair_meets()?;
        drop(kept);
        while !live_handles().is_empty() {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        Ok(())
    })
}
