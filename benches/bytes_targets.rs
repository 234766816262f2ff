//! Measures `Bytes` against its targets: the memory that four ranks need to scatter and to broadcast
//! a file of 1 GiB, and the time of a load and of a split, each as a ratio.
//!
//! Run it as `cargo bench -p benches --bench bytes_targets`. It fails if a target for memory is missed.

use std::fs;
use std::hint::black_box;
use std::io::Write;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use unicomm::bytes::Bytes;
use unicomm::{Config, Op, Team};

const RANKS: usize = 4;
const MIB: usize = 1 << 20;
const FILE_LEN: usize = 1024 * MIB;

/// The targets.
const MOST_BEYOND_SHARD: usize = 64 * MIB;
const MOST_SHARED_COPIES: f64 = 1.05;

fn main() -> Result<()> {
    let world = Config::new().ranks(RANKS).init()?;
    ensure!(world.size() == RANKS, "this measures {RANKS} ranks, and was started with {}", world.size());
    let is_root = world.rank() == 0;
    let file = if is_root { make_file()? } else { Bytes::new() };

    // The scatter comes first, because the peak is that of the process's whole life.
    let (beyond, scatter_seconds) = scatter(&world, &file)?;
    let (shared, shared_seconds) = copies(&world, || world.broadcast_shared(&file, 0))?;
    let (private, private_seconds) = copies(&world, || world.broadcast_bytes(&file, 0))?;
    world.finalize()?;

    if is_root {
        let beyond_mib = beyond as f64 / MIB as f64;
        println!("A file of {} MiB and {RANKS} ranks:", FILE_LEN / MIB);
        println!(
            "scatter_bytes     {scatter_seconds:.2} s  at most {beyond_mib:.1} MiB on a rank beyond its shard"
        );
        println!("broadcast_shared  {shared_seconds:.2} s  {shared:.3} copies on the node");
        println!("broadcast_bytes   {private_seconds:.2} s  {private:.3} copies on the node");
        ensure!(beyond < MOST_BEYOND_SHARD, "the scatter must stay under {} MiB", MOST_BEYOND_SHARD / MIB);
        ensure!(shared < MOST_SHARED_COPIES, "the shared broadcast must hold one copy");
        println!("\nMedian ratios of times:");
        loads()?;
        splits(&file)?;
    }
    Ok(())
}

/// Each side opens the file, reads it from the page cache into new memory, and frees both.
fn loads() -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    for (len, turns) in [(4 << 10, 5001), (256 << 10, 2001), (2 * MIB, 501), (16 * MIB, 101), (256 * MIB, 7)]
    {
        fs::write(&file, vec![1; len])?;
        file.as_file().sync_all()?;
        let ours = || Ok(black_box(Bytes::from_file(&file, 0, len as u64)?.read()?).len());
        let ratio = median_ratio(turns, ours, || Ok(black_box(fs::read(&file)?).len()))?;
        println!("load of {:6} KiB / std::fs::read        {ratio:.2}", len >> 10);
    }
    Ok(())
}

fn splits(file: &Bytes) -> Result<()> {
    let split = |bytes: &Bytes| {
        for _ in 0..1000 {
            black_box(black_box(bytes).clone().split_at(bytes.len() / 2)?);
        }
        Ok(())
    };
    let heap = (Bytes::zeroed(FILE_LEN)?, Bytes::zeroed(1 << 10)?);
    for (kind, (large, small)) in [("window", (file.clone(), file.slice(..1 << 10)?)), ("heap", heap)] {
        let ratio = median_ratio(501, || split(&large), || split(&small))?;
        println!("split of 1 GiB / split of 1 KiB, {kind:6}  {ratio:.2}");
    }
    Ok(())
}

/// The two take turns, because a machine's speed drifts by more than they differ.
fn median_ratio<R>(turns: usize, ours: impl Fn() -> Result<R>, peer: impl Fn() -> Result<R>) -> Result<f64> {
    let seconds = |work: &dyn Fn() -> Result<R>| {
        let started = Instant::now();
        work().map(|_| started.elapsed().as_secs_f64())
    };
    let ratios = (0..turns).map(|_| Ok(seconds(&ours)? / seconds(&peer)?));
    let mut ratios = ratios.collect::<Result<Vec<_>>>()?;
    ratios.sort_by(f64::total_cmp);
    Ok(ratios[turns / 2])
}

/// The highest peak of resident memory on any rank, less its shard. The program itself counts too.
fn scatter(world: &Team, file: &Bytes) -> Result<(usize, f64)> {
    let parts = (0..RANKS).map(|rank| file.shard(rank, RANKS, MIB)).collect::<Result<Vec<_>, _>>()?;
    let (shard, seconds) = timed(world, || world.scatter_bytes(&parts, 0))?;
    verify(&shard, world.rank() * (FILE_LEN / RANKS), FILE_LEN / RANKS)?;
    let mut beyond = [memory("status", "VmHWM:")?.saturating_sub(shard.len())];
    world.all_reduce(&mut beyond, Op::Max)?;
    Ok((beyond[0], seconds))
}

/// How much the ranks' proportional set sizes grow in all, in lengths of the file.
fn copies(world: &Team, broadcast: impl FnOnce() -> unicomm::Result<Bytes>) -> Result<(f64, f64)> {
    // A page counts by how many ranks have it mapped, so all must be at rest while any looks.
    let total = || {
        world.barrier()?;
        let mut bytes = [memory("smaps_rollup", "Pss:")? as f64];
        world.all_reduce(&mut bytes, Op::Sum)?;
        anyhow::Ok(bytes[0])
    };
    let before = total()?;
    let (data, seconds) = timed(world, broadcast)?;
    verify(&data, 0, FILE_LEN)?;
    Ok(((total()? - before) / FILE_LEN as f64, seconds))
}

fn timed(world: &Team, call: impl FnOnce() -> unicomm::Result<Bytes>) -> Result<(Bytes, f64)> {
    world.barrier()?;
    let started = Instant::now();
    Ok((call()?, started.elapsed().as_secs_f64()))
}

/// A deleted file in which each 8-byte word holds its own offset.
fn make_file() -> Result<Bytes> {
    let mut file = tempfile::NamedTempFile::new()?;
    for start in (0..FILE_LEN).step_by(MIB) {
        let block: Vec<_> = (start..start + MIB).step_by(8).map(usize::to_ne_bytes).collect();
        file.write_all(block.as_flattened())?;
    }
    file.as_file().sync_all()?;
    Ok(Bytes::open(file)?)
}

/// Checks every word, which also makes every page count for this rank.
fn verify(data: &Bytes, offset: usize, len: usize) -> Result<()> {
    let expected = (offset..offset + len).step_by(8);
    ensure!(data.view::<usize>()?.iter().copied().eq(expected), "the data from offset {offset} is wrong");
    Ok(())
}

/// A figure of the kernel's about this process, in bytes.
fn memory(file: &str, field: &str) -> Result<usize> {
    let text = fs::read_to_string(format!("/proc/self/{file}"))?;
    let kibibytes = text.lines().find_map(|line| line.strip_prefix(field)?.split_whitespace().next());
    Ok(kibibytes.with_context(|| format!("/proc/self/{file} has no {field}"))?.parse::<usize>()? << 10)
}
