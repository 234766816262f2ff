//! A wait on the GPU that times out names the rank that is missing, and no other.

use unicomm::gpu::{Gpu, Stream};
use unicomm::{Cmp, Error, Op, Result};

use crate::header;
use crate::support::*;

/// All of three ranks `queue` a collective, but the stream of rank 1 never comes to it. Only rank 0 has a timeout.
#[track_caller]
fn with_rank_1_late<P>(
    way: Way,
    prepare: fn(&Gpu) -> Result<P>,
    queue: fn(&Gpu, &P, &Stream) -> Result<()>,
) -> Result<()> {
    let Some(mut config) = config(way, 3) else { return Ok(()) };
    if is_rank(0) {
        config = config.timeout(short_timeout());
    }
    config.processes(3, |team| {
        let gpu = Gpu::new(&team)?;
        let (stream, prepared, flags) = (gpu.device().stream()?, prepare(&gpu)?, gpu.alloc_flags(1)?);
        if gpu.rank() == 1 {
            gpu.wait_until(flags.at(1, 0), Cmp::Ge, 1, &stream)?;
        }
        match queue(&gpu, &prepared, &stream).and_then(|()| stream.synchronize()) {
            Err(error) if gpu.rank() == 0 => {
                let is_right = matches!(&error, Error::Timeout { missing, .. } if *missing == [1]);
                assert!(is_right && error.to_string().contains("for rank 1"), "{error:?}");
            }
            other => assert!(matches!(other, Err(Error::PeerLost { .. })), "{other:?}"),
        }
        Ok(())
    })
}

fn all_reduce(way: Way) -> Result<()> {
    with_rank_1_late(
        way,
        |gpu| gpu.alloc::<u32>(4),
        |gpu, data, stream| gpu.all_reduce(data, Op::Sum, stream),
    )
}

#[test]
fn in_a_collective_that_spins() -> Result<()> {
    all_reduce(Way::Spinning)
}

#[test]
#[ignore = "slow; `cargo xtask gpu-check` runs it"]
fn in_a_collective_on_a_shared_gpu() -> Result<()> {
    all_reduce(Way::Sharing)
}

#[test]
#[ignore = "slow; `cargo xtask gpu-check` runs it"]
fn in_a_staged_collective() -> Result<()> {
    all_reduce(Way::Staged)
}

#[test]
#[ignore = "slow; `cargo xtask gpu-check` runs it"]
fn in_a_collective_of_the_device_header() -> Result<()> {
    if !header::can_compile() {
        return Ok(());
    }
    with_rank_1_late(Way::Spinning, header::load, |gpu, module, stream| {
        // SAFETY: that is the kernel's parameter.
        unsafe { gpu.launch(module, c"header_barrier", 1, 1, &gpu.kernel_team(stream)?, stream) }
    })
}
