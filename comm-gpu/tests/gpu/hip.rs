//! What only the HIP back end does, on its stand-in.

use std::path::Path;

use unicomm::gpu::Gpu;
use unicomm::{Choice, Config, Result, Signal, Team};

use crate::support::*;

/// Runs `body` on two ranks, with the stand-in built against the headers that are named or installed.
#[track_caller]
fn on_hip(adjust: fn(Config) -> Config, body: impl FnOnce(&Team) -> Result<()>) -> Result<()> {
    if is_real() {
        return leave_out("it is about the stand-in");
    }
    let installed = Path::new("/usr/include/hip/hip_version.h").exists().then(|| "/usr/include".into());
    let Some(include) = hip_headers().or(installed) else { return skip("HIP's headers are not installed") };
    let Some(config) = config_on(Some(include), Way::Spinning, 2) else { return Ok(()) };
    adjust(config).processes(2, |team| {
        // What the stand-in compiles must stay out of the user's cache.
        set_variable("XDG_CACHE_HOME", env!("CARGO_TARGET_TMPDIR"));
        body(&team)
    })
}

#[test]
fn a_signal_flushes_its_targets_host_data_path() -> Result<()> {
    on_hip(std::convert::identity, |team| {
        set_variable("STAND_IN_DESKTOP", "1");
        let gpu = Gpu::new(team)?;
        let stream = &gpu.device().stream()?;
        let info = gpu.device().info();
        assert_eq!((info.architecture.as_str(), info.multiprocessors), ("gfx908:xnack-", 2));
        let (data, flag, other) = (gpu.alloc::<u8>(16)?, gpu.alloc_flags(1)?, 1 - gpu.rank());
        let register = gpu.device().enter()?.flush_register(other).unwrap() as *mut u32;
        // SAFETY: the stand-in's register is a word of this process, and no kernel runs.
        unsafe { register.write(0) };
        gpu.put_signal(data.at(other, 8), data.slice(..8), flag.at(other, 0), Signal::Set(1), stream)?;
        stream.synchronize()?;
        // SAFETY: likewise.
        assert_eq!(unsafe { register.read() }, 1);
        gpu.finalize()
    })
}

#[test]
fn gpus_without_uuids_are_told_apart_and_mapped_over_pcie() -> Result<()> {
    let unforced = |config: Config| config.gpu_map(Choice::Auto);
    on_hip(unforced, |team| {
        set_variable("STAND_IN_DESKTOP", "1");
        let gpu = Gpu::new(team)?;
        assert!(gpu.device().info().uuid.starts_with(format!("0000:0{}", team.rank()).as_bytes()));
        assert!(gpu.is_mapped(1 - team.rank()));
        gpu.finalize()
    })
}

#[test]
fn flags_are_uncached_from_hip_5_7_on() -> Result<()> {
    on_hip(std::convert::identity, |team| {
        set_variable("STAND_IN_HIP_5_VERSION", "50731921");
        let gpu = Gpu::new(team)?;
        let (data, flags, device) = (gpu.alloc::<u64>(1)?, gpu.alloc_flags(1)?, gpu.device());
        // SAFETY: that is its type.
        let is_uncached =
            unsafe { driver_symbol::<extern "C" fn(u64) -> i32>(device, c"stand_in_is_uncached") }?;
        let starts = [flags.slice(..).span("a test", device)?.start, data.as_mut_ptr() as u64];
        assert_eq!(starts.map(|start| is_uncached(start)), [1, 0]);
        gpu.finalize()
    })
}

#[test]
fn a_gpu_that_needs_flushing_is_mapped_only_if_it_is_visible() -> Result<()> {
    on_hip(
        |config| config.gpu_map(Choice::Auto),
        |team| {
            set_variable("CUDA_VISIBLE_DEVICES", team.rank().to_string());
            let gpu = Gpu::new(team)?;
            assert!(!gpu.is_mapped(1 - team.rank()));
            gpu.finalize()
        },
    )
}
