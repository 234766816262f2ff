//! Times the GPU verbs against the driver's own copy and launch, and against NCCL.
//!
//! `cargo xtask gpu-test` builds it, and runs it with each argument that `main` knows. With `--quick` after
//! that it takes too few samples for its figures to mean anything, and no target is judged.

mod collectives;
mod header;
mod nccl;
mod one_sided;
mod timing;

use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_gpu::internal::nccl::{Nccl, Version};
use comm_gpu::internal::{NVRTC, choose};
use unicomm::gpu::{Device, Gpu, Vendor, devices};
use unicomm::{Choice, Config, Error, Result, Team};

use self::nccl::Reference;
use self::timing::Rank;

/// From this release on, NCCL takes ranks that share a GPU if `NCCL_MULTI_RANK_GPU_ENABLE` is 1.
const SHARES_A_GPU: Version = Version(23000);

const PARTS: [(&str, fn() -> Result<()>); 10] = [
    ("hold-driver", hold_driver),
    ("libraries", list_libraries),
    ("targets", targets),
    ("mapped", || two_ranks(Choice::Auto)),
    ("staged", || two_ranks(Choice::Off)),
    ("graphs", || spinning(collectives::graphs)),
    ("registered", || spinning(collectives::registered)),
    ("header", || spinning(header::calls)),
    ("nccl", beside_nccl),
    ("nodes", two_nodes),
];

fn main() -> Result<()> {
    let wanted = std::env::args_os().nth(1).unwrap_or_default();
    match PARTS.iter().find(|(name, _)| wanted == *name) {
        Some((_, part)) => part(),
        None => Err(Error::invalid("gpu_bench", format!("give one of {:?}", PARTS.map(|(name, _)| name)))),
    }
}

/// Runs `body` with the GPU that the settings choose, or with this one.
fn on_gpu(
    team: Team,
    device: Option<usize>,
    path: &str,
    body: impl FnOnce(&Rank<'_>) -> Result<()>,
) -> Result<()> {
    let gpu = device.map_or_else(|| Gpu::new(&team), |number| Gpu::with_device(&team, number))?;
    body(&Rank { team: &team, gpu: &gpu, stream: &gpu.device().stream()?, path })?;
    gpu.finalize()?;
    team.finalize()
}

fn skip(reason: impl std::fmt::Display) -> Result<()> {
    eprintln!("skipped: {reason}");
    Ok(())
}

/// Where two ranks are.
fn pair() -> Result<&'static str> {
    Ok(if devices()?.len() == 1 { "one GPU" } else { "two GPUs" })
}

/// Says what the machine has, and then keeps the driver loaded until the input ends. Without its persistence
/// mode, a driver that no process holds shuts the GPUs down, and takes seconds to start them again.
fn hold_driver() -> Result<()> {
    let (count, device) = (devices()?.len(), Device::open(0)?);
    let (info, driver) = (device.info().clone(), choose(&Settings::from_env()?)?);
    drop(device);
    let (vendor, version, path) = (driver.vendor(), driver.version(), driver.path().display());
    println!("ready: {count} x {} ({}), {vendor} {version} from {path}", info.name, info.architecture);
    _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
    Ok(())
}

/// Says where NVRTC is, which `unicomm info` leaves out, or where it was looked for.
fn list_libraries() -> Result<()> {
    let settings = Settings::from_env()?;
    let driver = choose(&settings)?;
    if driver.vendor() == Vendor::Cuda {
        match NVRTC.search(settings.libnvrtc.as_deref(), driver.into()).require("some rows need it") {
            Ok(library) => println!("NVRTC: {}", library.path().display()),
            Err(error) => println!("NVRTC: none; {error}"),
        }
    }
    Ok(())
}

/// Both ranks take one GPU, so that no link between two is slower than the copy.
fn targets() -> Result<()> {
    Config::new().gpu_spin(Choice::On).processes(2, |team| {
        on_gpu(team, Some(0), "one GPU", |rank| {
            let missed = [one_sided::put_target(rank)?, collectives::queuing_target(rank)?];
            rank.team.barrier()?;
            rank.judge(missed.into_iter().flatten())
        })
    })
}

fn two_ranks(map: Choice) -> Result<()> {
    let pair = pair()?;
    Config::new().gpu_map(map).processes(2, |team| {
        on_gpu(team, None, pair, |rank| {
            let is_mapped = rank.gpu.is_mapped(1 - rank.gpu.rank());
            let rank = &Rank { path: if is_mapped { pair } else { "staged" }, ..*rank };
            one_sided::alone(rank)?;
            one_sided::round_trip(rank)?;
            collectives::common(rank, None)
        })
    })
}

/// Two ranks whose kernels wait for each other, even on one GPU.
fn spinning(body: fn(&Rank<'_>) -> Result<()>) -> Result<()> {
    let pair = pair()?;
    Config::new().gpu_spin(Choice::On).processes(2, |team| {
        on_gpu(team, None, pair, |rank| match rank.gpu.is_mapped(1 - rank.gpu.rank()) {
            true => body(rank),
            false => skip("the first two GPUs cannot map each other"),
        })
    })
}

fn beside_nccl() -> Result<()> {
    let settings = Settings::from_env()?;
    let (driver, count) = (choose(&settings)?, devices()?.len());
    let nccl = match Nccl::find(driver, &settings) {
        Ok(nccl) => nccl,
        Err(_) => return skip(format!("no usable {} was found", Nccl::name_for(driver.vendor()))),
    };
    if count == 1 && (driver.vendor() != Vendor::Cuda || nccl.version < SHARES_A_GPU) {
        return skip(format!("{nccl} needs two GPUs"));
    }
    Config::new().processes(count.max(2), |team| {
        on_gpu(team, None, if count == 1 { "one GPU" } else { "a GPU each" }, |rank| {
            collectives::common(rank, Some(&Reference::join(nccl, rank)?))
        })
    })
}

/// Divides the GPUs between two made-up nodes. NCCL sees through that, and may use the links between the GPUs.
fn two_nodes() -> Result<()> {
    let count = devices()?.len();
    let node_of = Vec::from_iter((0..count.max(2)).map(|rank| 2 * rank / count.max(2)));
    for (choice, path) in
        [(Choice::Off, "two nodes, through the hosts"), (Choice::Auto, "two nodes, through NCCL")]
    {
        Config::new().gpu_nccl(choice).processes_on_nodes(&node_of, |team| {
            let device = team.rank() % count;
            on_gpu(team, Some(device), path, |rank| match choice == Choice::Off || rank.gpu.uses_nccl() {
                true => collectives::common(rank, None),
                false => skip("the stage between nodes needs two GPUs and NCCL"),
            })
        })?;
    }
    Ok(())
}
