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
        let gpu = Gpu::new(team)?;
        let stream = &gpu.device().stream()?;
        let info = gpu.device().info();
        assert_eq!((info.architecture.as_str(), info.multiprocessors), ("gfx908:xnack-", 2));
        let (data, flag, other) = (gpu.alloc::<u8>(16)?, gpu.alloc_flags(1)?, 1 - gpu.rank());
        let register = gpu.device().enter()?.flush_register(other)?.unwrap() as *mut u32;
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
fn gpus_without_uuids_are_told_apart_and_not_mapped_over_pcie() -> Result<()> {
    let unforced = |config: Config| config.gpu_map(Choice::Auto);
    on_hip(unforced, |team| {
        set_variable("STAND_IN_DESKTOP", "1");
        let gpu = Gpu::new(team)?;
        assert!(gpu.device().info().uuid.starts_with(format!("0000:0{}", team.rank()).as_bytes()));
        assert!(!gpu.is_mapped(1 - team.rank()));
        gpu.finalize()
    })
}
