//! Heat spreads through a plate in GPU memory. The kernel in `relax.cu` exchanges the halos itself.
//!
//!     UNICOMM_RANKS=2 cargo run --release --features cuda,hip --example gpu_heat -- [SIZE [STEPS]]

mod solve;

use std::error::Error;
use std::process::ExitCode;
use std::time::Instant;

use unicomm::gpu::Gpu;

const USAGE: &str = "usage: gpu_heat [SIZE [STEPS]], by default gpu_heat 1024 500";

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
    let gpu = Gpu::new(&world)?;
    if let Some(far) = (me.saturating_sub(1)..ranks.min(me + 2)).find(|&rank| !gpu.is_mapped(rank)) {
        return Err(format!("kernels on rank {me} cannot reach the GPU of its neighbour, rank {far}").into());
    }
    if me == 0 {
        println!("Heating a plate of {} x {columns} cells, {rows} rows on each rank", rows * ranks);
    }

    let start = Instant::now();
    let strip = solve::on_gpus(&gpu, rows, columns, steps)?;
    let elapsed = start.elapsed();
    gpu.finalize()?;

    let mut plate = vec![0.0; if me == 0 { ranks * strip.len() } else { 0 }];
    world.gather(&strip, &mut plate, 0)?;
    world.finalize()?;
    if me == 0 {
        println!("Solved in {elapsed:.2?}");
        if plate != solve::serially(rows * ranks, columns, steps) {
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
