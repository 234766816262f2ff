//! Heat spreads through a plate in GPU memory. The kernel in `relax.cu` exchanges the halos itself.
//!
//!     UNICOMM_RANKS=2 cargo run --release --features cuda,hip --example gpu_heat -- [SIZE [STEPS]]

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use bytemuck::{Pod, Zeroable};
use unicomm::gpu::{DeviceArray, DeviceTeam, Gpu};

const USAGE: &str = "usage: gpu_heat [SIZE [STEPS]], by default gpu_heat 1024 500";

/// The temperature of the top edge. The other edges stay at zero.
const HOT: f64 = 100.0;

/// The kernel's parameter, field for field.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Step {
    team: DeviceTeam,
    plates: DeviceArray,
    arrived: DeviceArray,
    rows: u64,
    columns: u64,
    step: u64,
}

fn main() -> ExitCode {
    if let Err(error) = run() {
        eprintln!("gpu_heat: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn run() -> Result<(), Box<dyn Error>> {
    let (columns, steps) = options()?;
    let world = unicomm::init()?;
    let (me, ranks) = (world.rank(), world.size());
    let rows = columns.div_ceil(ranks).max(2);
    let cells = (rows + 2) * columns;

    let gpu = Gpu::new(&world)?;
    if let Some(far) =
        [me.saturating_sub(1), (me + 1).min(ranks - 1)].into_iter().find(|&rank| !gpu.is_mapped(rank))
    {
        return Err(format!("kernels on rank {me} cannot reach the GPU of its neighbour, rank {far}").into());
    }
    // NVIDIA's driver takes the PTX, and AMD's compiles the source.
    let module = gpu.load(include_str!("relax.ptx"), include_str!("relax.cu"))?;
    let stream = gpu.device().stream()?;
    let (plates, arrived) = (gpu.alloc::<f64>(2 * cells)?, gpu.alloc_flags(2)?);
    if me == 0 {
        println!("Heating a plate of {} x {columns} cells, {rows} rows on each rank", rows * ranks);
        for plate in [0, cells] {
            stream.upload(plates.slice(plate..plate + columns), &vec![HOT; columns])?;
        }
    }
    gpu.barrier(&stream)?;
    stream.synchronize()?;

    let start = Instant::now();
    let mut now = Step {
        team: gpu.device_team(),
        plates: plates.device_view(),
        arrived: arrived.device_view(),
        rows: rows as u64,
        columns: columns as u64,
        step: 0,
    };
    while now.step < steps as u64 {
        // SAFETY: `Step` is the kernel's parameter, and the arrays outlive the work on all ranks.
        unsafe { gpu.launch(&module, c"relax", rows as u32, 256, &now, &stream) }?;
        now.step += 1;
    }
    // A neighbour's last halo may still be on its way here.
    gpu.barrier(&stream)?;
    stream.synchronize()?;
    let elapsed = start.elapsed();

    let mut strip = vec![0.0; rows * columns];
    let first = steps % 2 * cells + columns;
    stream.download(plates.slice(first..first + strip.len()), &mut strip)?;
    let mut plate = vec![0.0; if me == 0 { ranks * strip.len() } else { 0 }];
    world.gather(&strip, &mut plate, 0)?;
    drop((plates, arrived, module, stream));
    gpu.finalize()?;
    world.finalize()?;

    if me == 0 {
        println!("{steps} steps took {elapsed:.2?}");
        if plate != solve_serially(rows * ranks, columns, steps) {
            return Err("the result differs from a serial run".into());
        }
        println!("Every cell matches a serial run");
    }
    Ok(())
}

fn options() -> Result<(usize, usize), String> {
    let mut arguments = std::env::args_os().skip(1);
    let mut number = |name, default, most| {
        let Some(text) = arguments.next() else { return Ok(default) };
        let number = text.to_string_lossy().parse().ok().filter(|number| (1..=most).contains(number));
        number.ok_or_else(|| format!("{name} must be a whole number from 1 to {most}, not {text:?}\n{USAGE}"))
    };
    let options = (number("SIZE", 1024, 16_384)?, number("STEPS", 500, 1_000_000_000)?);
    arguments.next().map_or(Ok(options), |extra| Err(format!("{extra:?} is one argument too many\n{USAGE}")))
}

/// The same steps on the host, with the terms added in the same order.
fn solve_serially(rows: usize, columns: usize, steps: usize) -> Vec<f64> {
    let mut old = vec![0.0; (rows + 2) * columns];
    old[..columns].fill(HOT);
    let mut fresh = old.clone();
    for _ in 0..steps {
        for row in 1..=rows {
            for at in row * columns + 1..(row + 1) * columns - 1 {
                fresh[at] = (old[at - columns] + old[at + columns] + old[at - 1] + old[at + 1]) * 0.25;
            }
        }
        std::mem::swap(&mut old, &mut fresh);
    }
    old[columns..][..rows * columns].to_vec()
}
