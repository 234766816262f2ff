//! Times the GPU verbs against the driver's own copy and launch, and against NCCL on several GPUs.
//!
//! `cargo xtask gpu-test` builds it, and runs it with each argument that `main` knows. With `--quick` after
//! that it takes too few samples for its figures to mean anything.

mod nccl;

use std::time::Instant;

use bytemuck::cast_slice;
use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_gpu::internal::nccl::Nccl;
use comm_gpu::internal::{NVRTC, choose};
use unicomm::gpu::{Device, Gpu, Stream, Vendor, devices};
use unicomm::{Choice, Cmp, Config, Error, Op, Result, Signal, Team};

use self::nccl::Reference;

const LONG: usize = 64 << 20;
const SAMPLES: usize = 15;

type Work<'a> = &'a dyn Fn() -> Result<()>;

/// The median seconds for each call of each work, in batches of `calls` that end with a wait. The works
/// take turns, so that a change of clock speed touches all alike.
fn time<const N: usize>(stream: &Stream, calls: usize, works: [Work<'_>; N]) -> Result<[f64; N]> {
    let (count, calls) = if has_option("--quick") { (1, calls.min(2)) } else { (SAMPLES, calls) };
    let mut samples = [(); N].map(|()| Vec::new());
    for _ in 0..=count {
        for (work, samples) in works.iter().zip(&mut samples) {
            let began = Instant::now();
            (0..calls).try_for_each(|_| work())?;
            // The vendor's own wait, the same for every work.
            // SAFETY: the stream is alive, and of this device.
            unsafe { stream.device().enter()?.synchronize_stream(stream.raw()) }?;
            samples.push(began.elapsed().as_secs_f64() / calls as f64);
        }
    }
    stream.synchronize()?;
    Ok(samples.map(|mut samples| {
        samples[1..].sort_by(f64::total_cmp);
        samples[1 + count / 2]
    }))
}

/// A row with our time, and the peer's if there is one. Rank 0 prints it.
fn row(team: &Team, what: &str, bytes: usize, ours: f64, peer: Option<(&str, f64)>) {
    let show = |time: f64| match bytes {
        ..1048576 => format!("{:.2} us", time * 1e6),
        _ => format!("{:.1} GB/s", bytes as f64 / time / 1e9),
    };
    let peer = peer
        .map_or(" | |".to_owned(), |(name, time)| format!("{name} | {} | {:.2}", show(time), ours / time));
    if team.rank() == 0 {
        println!("| {what} | {} | {peer} |", show(ours));
    }
}

/// Elements whose period is no power of two.
fn repeated<T: Copy>(len: usize, element: impl Fn(usize) -> T) -> Vec<T> {
    const PERIOD: usize = 100_003;
    let mut all = (0..len.min(PERIOD)).map(element).collect::<Vec<_>>().repeat(len.div_ceil(PERIOD));
    all.truncate(len);
    all
}

/// Rank 0 works while rank 1 leaves its GPU alone.
fn one_sided(team: &Team, gpu: &Gpu, stream: &Stream, path: &str) -> Result<()> {
    let (inbox, flags) = (gpu.alloc::<u8>(LONG)?, gpu.alloc_flags(1)?);
    let (source, spare) = (gpu.device().alloc::<u8>(LONG)?, gpu.device().alloc::<u8>(LONG)?);
    stream.upload(&source, &repeated(LONG, |at| ((at * 2654435761) >> 13) as u8))?;
    stream.synchronize()?;
    team.barrier()?;
    if team.rank() == 0 {
        let put = || gpu.put(inbox.at(1, 0), &source, stream).and_then(|()| gpu.quiet(stream));
        let get = || gpu.get(inbox.at(1, 0), &spare, stream);
        let calls = if gpu.is_mapped(1) { 50 } else { 1 };
        let [put, get, copy] = time(stream, calls, [&put, &get, &|| stream.copy(&source, &spare)])?;
        row(team, &format!("put, 64 MiB, {path}"), LONG, put, Some(("device copy", copy)));
        row(team, &format!("get, 64 MiB, {path}"), LONG, get, Some(("device copy", copy)));
        let signal =
            || gpu.put_signal(inbox.at(1, 0), source.slice(..8), flags.at(1, 0), Signal::Add(1), stream);
        for (calls, how) in [(500, "back to back"), (1, "and a wait")] {
            let [signal, empty] = time(stream, calls, [&signal, &|| gpu.launch_empty(stream)])?;
            row(team, &format!("put_signal, 8 B, {how}, {path}"), 8, signal, Some(("empty launch", empty)));
        }
    }
    team.barrier()
}

fn together(team: &Team, gpu: &Gpu, stream: &Stream, path: &str) -> Result<()> {
    let (me, flags, data) = (gpu.rank(), gpu.alloc_flags(1)?, gpu.alloc::<f32>(LONG / 4)?);
    let turns = std::cell::Cell::new(0);
    let ping_pong = || {
        turns.update(|turns| turns + 1);
        let ping = || {
            gpu.put_signal(data.at(1 - me, 0), data.slice(2..4), flags.at(1 - me, 0), Signal::Add(1), stream)
        };
        let pong = || gpu.wait_until(flags.at(me, 0), Cmp::Ge, turns.get(), stream);
        if me == 0 { ping().and_then(|()| pong()) } else { pong().and_then(|()| ping()) }
    };
    row(team, &format!("round trip, 8 B, {path}"), 8, time(stream, 10, [&ping_pong])?[0], None);
    row(team, &format!("barrier, {path}"), 0, time(stream, 10, [&|| gpu.barrier(stream)])?[0], None);
    all_reduce(team, gpu, stream, path, None)
}

fn all_reduce(team: &Team, gpu: &Gpu, stream: &Stream, path: &str, nccl: Option<&Reference>) -> Result<()> {
    // The greatest of these stays what it is, however often it is reduced.
    let term = |rank: usize, at: usize| ((at + 331 * rank) % 1000) as f32;
    let (data, mine) = (gpu.alloc::<f32>(LONG / 4)?, repeated(LONG / 4, |at| term(team.rank(), at)));
    let greatest = repeated(LONG / 4, |at| (0..team.size()).map(|rank| term(rank, at)).fold(0.0, f32::max));
    for (bytes, size, calls) in
        [(8, "8 B", 20), (32 << 10, "32 KiB", 20), (1 << 20, "1 MiB", 10), (LONG, "64 MiB", 2)]
    {
        let what = format!("all_reduce, {size}, {} ranks, {path}", team.size());
        let (len, ours) = (bytes / 4, || gpu.all_reduce(data.slice(..bytes / 4), Op::Max, stream));
        // A time counts only for the right result.
        let verify = |whose: &str, work: Work<'_>| -> Result<()> {
            let mut found = vec![0.0; len];
            stream.upload(data.slice(..len), &mine[..len])?;
            work()?;
            stream.download(data.slice(..len), &mut found)?;
            let is_right = cast_slice::<f32, u8>(&found) == cast_slice::<f32, u8>(&greatest[..len]);
            assert!(is_right, "{whose} gives a wrong result in {what}");
            Ok(())
        };
        verify("unicomm", &ours)?;
        match nccl {
            Some(nccl) => {
                // SAFETY: the array is on the communicator's device, and has that many elements.
                let theirs = || unsafe { nccl.all_reduce_max(data.as_mut_ptr(), len, stream) };
                verify(&nccl.name, &theirs)?;
                let [ours, theirs] = time(stream, 5 * calls, [&ours, &theirs])?;
                row(team, &what, bytes, ours, Some((&nccl.name, theirs)));
            }
            None => row(team, &what, bytes, time(stream, calls, [&ours])?[0], None),
        }
    }
    Ok(())
}

#[track_caller]
fn job(config: Config, ranks: usize, body: impl FnOnce(&Team, &Gpu, &Stream) -> Result<()>) -> Result<()> {
    config.processes(ranks, |team| {
        let gpu = Gpu::new(&team)?;
        body(&team, &gpu, &gpu.device().stream()?)?;
        gpu.finalize()?;
        team.finalize()
    })
}

fn has_option(name: &str) -> bool {
    std::env::args_os().any(|argument| argument == name)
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

/// Says where the libraries are that `unicomm info` leaves out, or where they were looked for.
fn list_libraries() -> Result<()> {
    let settings = Settings::from_env()?;
    let driver = choose(&settings)?;
    let nvrtc = (driver.vendor() == Vendor::Cuda).then(|| {
        let found = NVRTC.search(settings.libnvrtc.as_deref(), driver.into()).require("some rows need it");
        (NVRTC.wanted.name, found.map(|library| library.path().to_owned()))
    });
    let nccl = (Nccl::name_for(driver.vendor()), Nccl::find(driver, &settings).map(|found| found.path));
    for (name, found) in nvrtc.into_iter().chain([nccl]) {
        match found {
            Ok(path) => println!("{name}: {}", path.display()),
            Err(error) => println!("{name}: none; {error}"),
        }
    }
    Ok(())
}

fn two_ranks(map: Choice) -> Result<()> {
    let count = devices()?.len();
    job(Config::new().gpu_map(map), 2, |team, gpu, stream| {
        let path = match (gpu.is_mapped(1 - gpu.rank()), count) {
            (true, 1) => "one GPU",
            (true, _) => "two GPUs",
            (false, _) => "staged",
        };
        one_sided(team, gpu, stream, path)?;
        together(team, gpu, stream, path)
    })
}

fn every_gpu() -> Result<()> {
    let count = devices()?.len();
    // An all-reduce of one rank moves no data, and NCCL refuses ranks that share a GPU.
    if count == 1 {
        eprintln!("skipped: it needs two GPUs");
        return Ok(());
    }
    job(Config::new(), count, |team, gpu, stream| {
        let nccl = Reference::join(team, gpu)?;
        if let (Err(reason), 0) = (&nccl, team.rank()) {
            eprintln!("skipped: {reason}");
        }
        all_reduce(team, gpu, stream, "a GPU each", nccl.as_ref().ok())
    })
}

fn main() -> Result<()> {
    match std::env::args_os().nth(1).unwrap_or_default().to_str() {
        Some("hold-driver") => hold_driver(),
        Some("libraries") => list_libraries(),
        Some("mapped") => two_ranks(Choice::Auto),
        Some("staged") => two_ranks(Choice::Off),
        Some("nccl") => every_gpu(),
        _ => Err(Error::invalid("gpu_bench", "give hold-driver, libraries, mapped, staged or nccl")),
    }
}
