//! A program that makes its streams and memory through cudarc, which loads the driver by itself.

use std::process::Command;

use comm_backend::Wanted;
use cudarc::driver::{CudaContext, DevicePtr};
use unicomm::gpu::{Device, Gpu, Stream, Vendor};
use unicomm::{Op, Result};

use crate::support::*;

/// Makes the name that cudarc tries first lead to the stand-in: the loader knows a loaded library by its soname,
/// and looks symbols up in what that depends on.
fn answer_to_libcuda() {
    static ALIAS: Wanted = Wanted {
        name: "alias",
        setting: "",
        sonames: &[],
        bare_name: "",
        required: &[],
        elsewhere: Vec::new,
    };
    let folder = tempfile::tempdir().unwrap();
    let mut linker = Command::new("cc");
    linker.args(["-shared", "-Wl,-soname,libcuda.so,--no-as-needed", "-o", "alias.so"]);
    assert!(
        linker
            .arg(comm_test::gpu::stand_in::library().unwrap())
            .current_dir(&folder)
            .status()
            .unwrap()
            .success()
    );
    ALIAS.search(Some(&folder.path().join("alias.so"))).require("cudarc needs it").unwrap();
}

#[track_caller]
fn with_cudarc(way: Way, body: impl FnOnce(&Gpu, &Stream) -> Result<()>) -> Result<()> {
    if is_real() && Device::open(0)?.vendor() != Vendor::Cuda {
        return leave_out("cudarc is for NVIDIA's GPUs");
    }
    let Some(config) = config_on(None, way, 2) else { return Ok(()) };
    config.processes(2, |team| {
        if !is_real() {
            answer_to_libcuda();
        }
        let gpu = Gpu::new(&team)?;
        body(&gpu, &gpu.device().stream()?)?;
        gpu.finalize()?;
        assert_nothing_is_left();
        team.finalize()
    })
}

#[test]
fn work_follows_the_order_of_its_stream() -> Result<()> {
    [Way::Spinning, Way::Sharing, Way::Staged].into_iter().try_for_each(mix_with_cudarcs_work)
}

fn mix_with_cudarcs_work(way: Way) -> Result<()> {
    with_cudarc(way, |gpu, _| {
        let me = gpu.rank();
        let context = CudaContext::new(gpu.device().number()).unwrap();
        for theirs in [context.new_stream().unwrap(), context.default_stream()] {
            let first = theirs.clone_htod(&[1.5f32, me as f32]).unwrap();
            let (mut data, mut sums) =
                (theirs.clone_htod(&[0.0f32; 2]).unwrap(), theirs.clone_htod(&[0.0f32; 2]).unwrap());
            // SAFETY: it is never captured.
            let stream = unsafe { gpu.device().stream_from_cudarc(&theirs) }?;
            // SAFETY: the memory outlives the copy back to the host.
            let view = unsafe { gpu.device().slice_from_raw(data.device_ptr(&theirs).0 as *mut f32, 2) }?;

            // Nothing runs until all of this is queued, so only the stream's order can give the right sums.
            let hold = Hold::new(&stream)?;
            theirs.memcpy_dtod(&first, &mut data).unwrap();
            gpu.all_reduce(view, Op::Sum, &stream)?;
            theirs.memcpy_dtod(&data, &mut sums).unwrap();
            drop(hold);
            assert_eq!(theirs.clone_dtoh(&sums).unwrap(), [3.0, 1.0]);
            theirs.synchronize().unwrap();
            gpu.check()?;

            drop((first, data, sums, theirs));
            gpu.barrier(&stream)?;
            stream.synchronize()?;
        }
        context.check_err().unwrap();
        Ok(())
    })
}

#[test]
fn a_stream_of_another_device_is_refused() -> Result<()> {
    if is_real() && unicomm::gpu::devices()?.len() < 2 {
        return skip("it needs two GPUs");
    }
    with_cudarc(Way::Sharing, |gpu, _| {
        let theirs = CudaContext::new(1).unwrap().new_stream().unwrap();
        // SAFETY: it is never captured.
        assert_invalid(unsafe { gpu.device().stream_from_cudarc(&theirs) }, "on CUDA device 1");
        Ok(())
    })
}

#[test]
fn a_stream_of_another_context_is_refused() -> Result<()> {
    with_cudarc(Way::Sharing, |gpu, _| {
        let theirs = CudaContext::new_non_primary(0, 0).unwrap().default_stream();
        // SAFETY: it is never captured.
        assert_invalid(unsafe { gpu.device().stream_from_cudarc(&theirs) }, "primary context");
        Ok(())
    })
}
