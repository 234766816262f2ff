//! What only the HIP back end does, on its stand-in.

use unicomm::{Choice, Result, Signal};

use crate::support::*;

#[test]
fn a_signal_flushes_its_targets_host_data_path() -> Result<()> {
    if is_real() || std::env::var_os("XTASK_HIP_HEADERS").is_none() {
        return skip("it needs the stand-in for HIP; run `cargo xtask gpu-check`");
    }
    on_ranks(Way::Spinning, 2, |team, gpu, stream| {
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
        team.barrier()
    })
}

#[test]
fn gpus_without_uuids_are_told_apart_and_not_mapped_over_pcie() -> Result<()> {
    if is_real() || std::env::var_os("XTASK_HIP_HEADERS").is_none() {
        return skip("it needs the stand-in for HIP; run `cargo xtask gpu-check`");
    }
    let Some(config) = config(Way::Spinning, 2) else { return Ok(()) };
    config.gpu_map(Choice::Auto).processes(2, |team| {
        set_variable("STAND_IN_DESKTOP", "1");
        let gpu = unicomm::gpu::Gpu::new(&team)?;
        assert!(gpu.device().info().uuid.starts_with(format!("0000:0{}", team.rank()).as_bytes()));
        assert!(!gpu.is_mapped(1 - team.rank()));
        gpu.finalize()
    })
}
