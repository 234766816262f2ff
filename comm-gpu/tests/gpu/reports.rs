//! A long wait on the GPU is reported as one of the host is, even while the program is not in `synchronize`.

use std::time::Duration;

use unicomm::gpu::Gpu;
use unicomm::{Cmp, Op, Result, Signal};

use crate::header;
use crate::support::*;

/// The streams of ranks 0 and 1 wait in `call`. Rank 2 has queued its part too, but its stream is busy.
fn hold_up(way: Way, call: &str) -> Result<()> {
    let Some(config) = config(way, 3) else { return Ok(()) };
    let patience = Duration::from_millis(200);
    config.warn_after(patience).processes(3, |team| {
        let gpu = Gpu::new(&team)?;
        let (stream, module) = (gpu.device().stream()?, header::load(&gpu)?);
        let (data, flags, kernel_team) =
            (gpu.alloc::<u32>(4)?, gpu.alloc_flags(1)?, gpu.kernel_team(&stream)?);
        let hold = (gpu.rank() == 2).then(|| Hold::new(&stream)).transpose()?;
        match (call, gpu.rank()) {
            ("all_reduce", _) => gpu.all_reduce(&data, Op::Sum, &stream)?,
            ("wait_until", 2) => {
                (0..2).try_for_each(|to| gpu.signal(flags.at(to, 0), Signal::Set(1), &stream))?
            }
            ("wait_until", me) => gpu.wait_until(flags.at(me, 0), Cmp::Ge, 1, &stream)?,
            // SAFETY: that is the kernel's parameter.
            _ => unsafe { gpu.launch(&module, c"header_barrier", 1, 1, &kernel_team, &stream) }?,
        }
        // Ranks 0 and 1 are in no call of unicomm meanwhile, and rank 2 goes on only after they have woken.
        std::thread::sleep(patience + short_timeout() / 2);
        team.barrier()?;
        drop(hold);
        gpu.finalize()
    })
}

fn is_reported(way: Way, call: &str, whom: &str) -> Result<()> {
    if own_case().is_some() {
        return hold_up(way, call);
    } else if config(way, 3).is_none() || !header::can_compile() {
        return Ok(());
    }
    let line = include_str!("reports.rs").lines().position(|line| line.contains(&format!("gpu.{call}(")));
    let named = line.map_or(call.to_owned(), |line| format!("{call} at {}:{}", file!(), line + 1));
    let lines = complaints_in(call);
    let reports =
        Vec::from_iter(lines.iter().filter(|line| line.contains(&named) && line.contains("has waited")));
    assert!(matches!(reports[..], [line] if line.contains(whom)), "{named}: {lines:#?}");
    Ok(())
}

#[test]
fn a_collective_that_spins() -> Result<()> {
    is_reported(Way::Spinning, "all_reduce", "for rank 2")
}

#[test]
fn a_collective_on_a_shared_gpu() -> Result<()> {
    is_reported(Way::Sharing, "all_reduce", "for rank 2")
}

#[test]
fn a_wait_that_spins() -> Result<()> {
    is_reported(Way::Spinning, "wait_until", "for any rank")
}

#[test]
fn a_wait_on_a_shared_gpu() -> Result<()> {
    is_reported(Way::Sharing, "wait_until", "for any rank")
}

#[test]
fn a_collective_of_the_device_header() -> Result<()> {
    is_reported(Way::Spinning, "a kernel", "for rank 2")
}
