//! The layouts that machines have: one visible GPU for each rank, PCIe, shared GPUs, and drivers that lack something.

use std::time::{Duration, Instant};

use unicomm::gpu::{Gpu, Stream};
use unicomm::{Choice, Cmp, Op, Result, Signal, Team};

use crate::header;
use crate::support::*;

/// Runs `body` with the default settings, after `prepare` has described each rank's machine to the stand-in.
#[track_caller]
fn on_layout(
    ranks: usize,
    prepare: impl FnOnce(usize),
    body: impl FnOnce(&Team) -> Result<()>,
) -> Result<()> {
    if is_real() {
        return leave_out("it needs the stand-in's devices");
    }
    let Some(config) = config_on(None, Way::Spinning, ranks) else { return Ok(()) };
    config.gpu_spin(Choice::Auto).gpu_map(Choice::Auto).processes(ranks, |team| {
        prepare(team.rank());
        body(&team)?;
        assert_nothing_is_left();
        team.finalize()
    })
}

fn over_pcie(_: usize) {
    set_variable("STAND_IN_PCIE", "1");
}

/// The links are PCIe, which no rank can find out.
fn one_visible_each(rank: usize) {
    over_pcie(rank);
    set_variable("CUDA_VISIBLE_DEVICES", rank.to_string());
}

/// A bit of everything, on three ranks.
fn exercise(gpu: &Gpu, stream: &Stream) -> Result<()> {
    let (me, data, flags) = (gpu.rank(), gpu.alloc::<u32>(100_000)?, gpu.alloc_flags(1)?);
    stream.upload(data.slice(..1), &[me as u32 + 1])?;
    for _ in 0..20 {
        gpu.signal(flags.at(0, 0), Signal::Add(1), stream)?;
    }
    gpu.put_signal(
        data.at((me + 1) % 3, 1),
        data.slice(..1),
        flags.at((me + 1) % 3, 0),
        Signal::Add(100),
        stream,
    )?;
    let expected = if me == 0 { 160 } else { 100 };
    gpu.wait_until(flags.at(me, 0), Cmp::Ge, expected, stream)?;
    gpu.barrier(stream)?;
    gpu.all_reduce(data.slice(..1), Op::Sum, stream)?;
    gpu.all_reduce(&data, Op::Sum, stream)?;
    assert_eq!(
        (read(stream, data.slice(..2))?, read(stream, flags.slice(..))?),
        (vec![18, 6], vec![expected])
    );
    Ok(())
}

#[test]
fn gpus_without_atomics_are_mapped_and_lose_no_signal() -> Result<()> {
    for prepare in [over_pcie, one_visible_each] {
        on_layout(3, prepare, |team| {
            let gpu = Gpu::new(team)?;
            assert!((0..3).all(|rank| gpu.is_mapped(rank)));
            let (stream, module, flags) = (gpu.device().stream()?, header::load(&gpu)?, gpu.alloc_flags(1)?);
            exercise(&gpu, &stream)?;
            header::launch(&gpu, &module, c"header_adds", 2, &flags, &stream)?;
            header::launch(&gpu, &module, c"header_atomic", 1, &flags, &stream)?;
            assert_invalid(stream.synchronize(), "no atomics");
            gpu.barrier(&stream)?;
            assert_eq!(read(&stream, flags.slice(..))?, [if gpu.rank() == 0 { 3 * 2 * 8 } else { 0 }]);
            gpu.finalize()
        })?;
    }
    Ok(())
}

#[test]
fn staged_signals_take_the_lock_too() -> Result<()> {
    let prepare = |rank: usize| {
        over_pcie(rank);
        set_variable("CUDA_VISIBLE_DEVICES", "0,1,3");
    };
    on_layout(3, prepare, |team| {
        let gpu = Gpu::new(team)?;
        assert_eq!(gpu.is_mapped(0), gpu.rank() < 2);
        exercise(&gpu, &gpu.device().stream()?)?;
        gpu.finalize()
    })
}

#[test]
fn staging_inside_a_node_gets_one_warning_with_the_reason() -> Result<()> {
    let Some(case) = own_case() else {
        if is_real() {
            return leave_out("it needs the stand-in's devices");
        } else if config(Way::Staged, 3).is_none() {
            return Ok(());
        }
        for (case, reason) in [
            ("no access", "no peer access"),
            ("STAND_IN_REFUSE_IMPORTS", "cuIpcOpenMemHandle"),
            ("STAND_IN_REFUSE_EXPORTS", "cuIpcGetMemHandle"),
        ] {
            let lines = complaints_in(case);
            let is_right = |line: &str| line.contains("through the host") && line.contains(reason);
            assert!(matches!(&lines[..], [line] if is_right(line)), "{case}: {lines:?}");
        }
        assert_eq!(complaints_in("mapped"), [""; 0]);
        return Ok(());
    };
    let prepare = |_| match &*case {
        "no access" => set_variable("CUDA_VISIBLE_DEVICES", "1,2,3"),
        variable => set_variable(variable, "1"),
    };
    on_layout(3, prepare, |team| {
        (0..2).try_for_each(|_| {
            let gpu = Gpu::new(team)?;
            assert_eq!(gpu.is_mapped(0) && gpu.is_mapped(2), case == "mapped");
            exercise(&gpu, &gpu.device().stream()?)?;
            gpu.finalize()
        })
    })
}

#[test]
fn ranks_that_share_a_gpu_with_another_team_do_not_spin() -> Result<()> {
    // Ranks 0 and 1 have a GPU each, which ranks 2 and 3 open only later.
    on_layout(
        4,
        |_| set_variable("CUDA_VISIBLE_DEVICES", "0,1"),
        |team| {
            use_many_queues();
            let pair = team.split(team.rank() / 2, team.rank())?;
            let early = (team.rank() < 2).then(|| Gpu::new(&pair)).transpose()?;
            team.barrier()?;
            let gpu = early.map_or_else(|| Gpu::new(&pair), Ok)?;
            let (stream, data, flags) = (gpu.device().stream()?, gpu.alloc::<u32>(1)?, gpu.alloc_flags(1)?);
            stream.upload(&data, &[1])?;
            team.barrier()?;
            for round in 1..=2 {
                stream.synchronize()?;
                let hold = (gpu.rank() == 1).then(|| Hold::new(&stream)).transpose()?;
                let began = Instant::now();
                match (round, gpu.rank()) {
                    (1, _) => gpu.all_reduce(&data, Op::Sum, &stream)?,
                    (_, 0) => gpu.wait_until(flags.at(0, 0), Cmp::Ne, 0, &stream)?,
                    _ => gpu.signal(flags.at(0, 0), Signal::Set(u64::MAX), &stream)?,
                }
                if gpu.rank() == 0 {
                    std::thread::sleep(Duration::from_millis(15));
                    let running = ask_stand_in(gpu.device(), c"stand_in_running_kernels")?;
                    // On a busy machine the driver can seem stalled after 50 ms, and then waits rightly spin.
                    assert!(running == 0 || began.elapsed() >= Duration::from_millis(50), "round {round}");
                }
                pair.barrier()?;
                drop(hold);
            }
            assert_eq!(read(&stream, &data)?, [2]);
            gpu.finalize()
        },
    )
}

#[test]
fn a_driver_without_stream_values_serves_every_path() -> Result<()> {
    for visible in ["0,1,2", "0", "0,3"] {
        let prepare = |_| {
            set_variable("STAND_IN_NO_STREAM_VALUES", "1");
            set_variable("CUDA_VISIBLE_DEVICES", visible);
        };
        on_layout(3, prepare, |team| {
            let gpu = Gpu::new(team)?;
            exercise(&gpu, &gpu.device().stream()?)?;
            gpu.finalize()
        })?;
    }
    Ok(())
}
