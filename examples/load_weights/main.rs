//! Loads a model so that each rank reads only its own rows of every tensor, then checks the result.
//!
//! ```text
//! UNICOMM_RANKS=4 cargo run --release --example load_weights -- model.safetensors
//! ```
//!
//! With no argument it makes a small model of its own.

mod checkpoint;
mod sample;

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use unicomm::bytes::Bytes;
use unicomm::{Op, Team};

use checkpoint::Checkpoint;

/// Loads each rank's shard of every tensor of a model, and checks the shards against a serial read.
#[derive(Parser)]
#[command(name = "load_weights")]
struct Arguments {
    /// A safetensors file that every rank can open [default: a small one, made for this run]
    file: Option<PathBuf>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let world = unicomm::init()?;
    match arguments.file {
        Some(path) => run(&world, &path)?,
        None => {
            // Rank 0 writes a file, which is deleted at the end of this block, and tells the others where.
            let sample = (world.rank() == 0).then(sample::write).transpose()?;
            let name = sample.as_ref().map_or(&[][..], |path| path.as_os_str().as_bytes());
            let name = world.broadcast_bytes(&Bytes::copy_from_slice(name)?, 0)?;
            run(&world, Path::new(OsStr::from_bytes(name.read()?)))?;
        }
    }
    Ok(world.finalize()?)
}

fn run(world: &Team, path: &Path) -> Result<()> {
    let started = Instant::now();
    let checkpoint = Checkpoint::open(path)?;
    let shards = load(world, &checkpoint)?;

    let mut seconds = [started.elapsed().as_secs_f64()];
    world.all_reduce(&mut seconds, Op::Max)?;
    let mut loaded = vec![0; world.size()];
    world.all_gather(&[shards.iter().map(Bytes::len).sum::<usize>()], &mut loaded)?;

    if world.rank() == 0 {
        println!("{}: {} tensors, loaded in {:.3} s", path.display(), shards.len(), seconds[0]);
        for (rank, bytes) in loaded.iter().enumerate() {
            println!("  rank {rank} read {bytes} of {} bytes", checkpoint.data_len);
        }
        check(world, path, &checkpoint, &shards)?;
        println!("every shard matches a serial read");
    } else {
        for shard in &shards {
            world.send_bytes(shard, 0, 0)?;
        }
    }
    Ok(())
}

/// This rank's rows of every tensor, in memory.
fn load(world: &Team, checkpoint: &Checkpoint) -> Result<Vec<Bytes>> {
    let mut shards = Vec::new();
    for tensor in &checkpoint.tensors {
        // Cutting a window reads nothing, so the other ranks' rows never pass through this one.
        let shard = tensor.data.shard(world.rank(), world.size(), tensor.row_len)?;
        // The one read, into memory that is aligned for `shard.view::<f32>()` or any other type.
        shard.read()?;
        shards.push(shard);
    }
    Ok(shards)
}

/// Reads the file from front to back with the standard library. Taken tensor by tensor and rank by
/// rank, the shards must spell out the same bytes, with none left over.
fn check(world: &Team, path: &Path, checkpoint: &Checkpoint, mine: &[Bytes]) -> Result<()> {
    let mut serial = File::open(path).with_context(|| format!("could not open {path:?} again"))?;
    serial.seek(SeekFrom::Start(checkpoint.data_offset as u64))?;
    for (tensor, mine) in checkpoint.tensors.iter().zip(mine) {
        for rank in 0..world.size() {
            let shard = if rank == 0 { mine.clone() } else { world.recv_bytes(rank, 0)?.0 };
            let mut expected = vec![0; shard.len()];
            serial.read_exact(&mut expected).with_context(|| format!("could not read {path:?} again"))?;
            ensure!(shard == expected, "rank {rank}'s shard of {:?} differs from {path:?}", tensor.name);
        }
    }
    ensure!(serial.read(&mut [0])? == 0, "the shards leave out a part of {path:?}");
    Ok(())
}
