//! Every call of the device header, and the example that uses it, from kernels of the program's own.

#[path = "../../../examples/gpu_heat/solve.rs"]
mod heat;

use std::ffi::CStr;
use std::sync::LazyLock;

use bytemuck::{Pod, Zeroable};
use comm_gpu::internal::Access;
use unicomm::gpu::{Flags, Gpu, KernelArray, KernelTeam, Module, Stream};
use unicomm::{Error, Result, Team};

use crate::support::*;

const SOURCE: &str = include_str!("../kernels/header.cu");
const RUN: usize = 301;
const FLAGS: usize = 16;

/// Who makes the calls, as in `header.cu`.
#[derive(Clone, Copy)]
enum Caller {
    FirstThread,
    LastWarp,
    WholeBlock,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Trial {
    team: KernelTeam,
    data: KernelArray,
    reals: KernelArray,
    flags: KernelArray,
    caller: u64,
}

/// The kernels of `header.cu`. A real driver needs the real compiler, and the stand-in has them already.
pub(crate) fn load(gpu: &Gpu) -> Result<Module> {
    let names = SOURCE.split("UNICOMM_KERNEL void ").skip(1).filter(|_| !is_real());
    let ptx: String = names.map(|rest| format!(".entry {}(", rest.split('(').next().unwrap())).collect();
    gpu.load_module(&ptx, SOURCE)
}

/// Queues a kernel of `header.cu` that uses no array but `flags`.
pub(crate) fn launch(
    gpu: &Gpu,
    module: &Module,
    name: &CStr,
    threads: u32,
    flags: &Flags,
    stream: &Stream,
) -> Result<()> {
    let trial = Trial { team: gpu.kernel_team(stream)?, flags: flags.kernel_array(), ..Trial::zeroed() };
    // SAFETY: that is the kernel's parameter, and the flags outlast the stream's work.
    unsafe { gpu.launch(module, name, 1, threads, &trial, stream) }
}

/// Says that the test was skipped if a real machine lacks the compiler. Otherwise the kernels are then in the
/// cache, so that ranks neither compile them side by side nor wait for each other meanwhile.
pub(crate) fn can_compile() -> bool {
    static IS_FOUND: LazyLock<bool> = LazyLock::new(|| {
        let loaded = unicomm::threads(1, |team| Ok(load(&Gpu::new(&team)?).map(drop)));
        !matches!(loaded.as_deref(), Ok([Err(Error::Library { .. })]))
    });
    let is_found = !is_real() || std::env::var_os("UNICOMM_JOB_RANK").is_some() || *IS_FOUND;
    if !is_found {
        _ = skip("the device header's tests need NVRTC or hiprtc");
    }
    is_found
}

/// [`on_ranks`], for a test that loads `header.cu`.
#[track_caller]
fn with_kernels(way: Way, ranks: usize, body: impl FnOnce(&Team, &Gpu, &Stream) -> Result<()>) -> Result<()> {
    let Some(config) = config(way, ranks).filter(|_| can_compile()) else { return Ok(()) };
    on_ranks_with(if lacks(Access::Atomics) { config.gpu_device(0) } else { config }, ranks, body)
}

/// Runs a kernel of `header.cu` to its end with all of its checks passed. Gives what the stream reported.
fn run(
    team: &Team,
    gpu: &Gpu,
    stream: &Stream,
    name: &CStr,
    threads: u32,
    caller: Caller,
) -> Result<Option<Error>> {
    let module = load(gpu)?;
    let data = gpu.alloc::<u32>(RUN * (2 * gpu.size() + 2))?;
    let (reals, flags) = (gpu.alloc::<f32>(2 * RUN)?, gpu.alloc_flags(FLAGS)?);
    let trial = Trial {
        team: gpu.kernel_team(stream)?,
        data: data.kernel_array(),
        reals: reals.kernel_array(),
        flags: flags.kernel_array(),
        caller: caller as u64,
    };
    // SAFETY: that is the kernel's parameter, and the arrays stay until the barrier.
    unsafe { gpu.launch(&module, name, 1, threads, &trial, stream) }?;
    let fault = stream.synchronize().err();
    team.barrier()?;
    let verdict = read(stream, flags.slice(..2))?;
    assert!(verdict == [0, 1], "{name:?} failed at line {} of header.cu, with {fault:?}", verdict[0]);
    Ok(fault)
}

#[test]
fn every_call_works_for_a_thread_a_warp_and_a_block() -> Result<()> {
    with_kernels(Way::Spinning, 3, |team, gpu, stream| {
        use Caller::*;
        // Whatever the width of a warp, the last of 67 threads has three.
        let most = if is_real() { 256 } else { 64 };
        for (threads, caller) in
            [(32, FirstThread), (64, LastWarp), (67, LastWarp), (33, WholeBlock), (most, WholeBlock)]
        {
            run(team, gpu, stream, c"header_calls", threads, caller)?.map_or(Ok(()), Err)?;
        }
        Ok(())
    })
}

#[test]
fn the_warps_of_a_block_make_different_calls_at_once() -> Result<()> {
    with_kernels(Way::Spinning, 2, |team, gpu, stream| {
        // The stand-in's warps have four threads.
        let threads = if is_real() { 203 } else { 15 };
        run(team, gpu, stream, c"header_warps", threads, Caller::WholeBlock)?.map_or(Ok(()), Err)
    })
}

#[test]
fn a_bad_argument_writes_nothing_and_is_reported() -> Result<()> {
    with_kernels(Way::Spinning, 1, |team, gpu, stream| {
        let fault = run(team, gpu, stream, c"header_bad_arguments", 33, Caller::WholeBlock)?;
        assert_invalid(fault.map_or(Ok(()), Err), "a bad operator, stride or pointer");
        Ok(())
    })
}

#[test]
fn bad_calls_fail_and_the_stream_reports_the_first() -> Result<()> {
    with_kernels(Way::Spinning, 2, |team, gpu, stream| {
        let fault = run(team, gpu, stream, c"header_faults", 1, Caller::FirstThread)?;
        assert_invalid(fault.map_or(Ok(()), Err), "past the end");
        gpu.barrier(stream)?;
        stream.synchronize()
    })
}

#[test]
fn an_empty_pool_of_contexts_is_reported_and_fills_again() -> Result<()> {
    with_kernels(Way::Spinning, 1, |team, gpu, stream| {
        let fault = run(team, gpu, stream, c"header_exhausted", 64, Caller::WholeBlock)?;
        assert_invalid(fault.map_or(Ok(()), Err), "asked for a context while all 256 were in use");
        run(team, gpu, stream, c"header_calls", 64, Caller::WholeBlock)?.map_or(Ok(()), Err)
    })
}

#[test]
fn a_rank_that_is_not_mapped_is_refused() -> Result<()> {
    with_kernels(Way::Staged, 2, |team, gpu, stream| {
        let fault = run(team, gpu, stream, c"header_unmapped", 64, Caller::WholeBlock)?;
        assert_invalid(fault.map_or(Ok(()), Err), "not mapped");
        Ok(())
    })
}

#[test]
fn the_heat_example_matches_a_serial_run() -> Result<()> {
    // The heat crosses every boundary between ranks, and comes back.
    for (ranks, rows, columns, steps) in [(1, 4, 5, 6), (3, 2, 9, 15), (2, 7, 700, 40)] {
        on_ranks(Way::Spinning, ranks, |_, gpu, _| {
            let (strip, plate) =
                (heat::on_gpus(gpu, rows, columns, steps)?, heat::serially(ranks * rows, columns, steps));
            assert!(
                strip == plate[gpu.rank() * strip.len()..][..strip.len()] && strip[strip.len() - 2] > 0.0
            );
            Ok(())
        })?;
    }
    Ok(())
}
