//! The `bytes` group: loading a file beside `std::fs::read`, and splitting at two very different sizes.

use std::fs;
use std::hint::black_box;

use anyhow::Result;
use criterion::{Criterion, SamplingMode, Throughput};
use tempfile::NamedTempFile;
use unicomm::bytes::{Bytes, Pool};

const LOADS: [(&str, usize); 5] =
    [("4KiB", 4 << 10), ("256KiB", 256 << 10), ("2MiB", 2 << 20), ("16MiB", 16 << 20), ("256MiB", 256 << 20)];
const SPLITS: [(&str, usize); 2] = [("1KiB", 1 << 10), ("1GiB", 1 << 30)];

pub(crate) fn group(criterion: &mut Criterion) -> Result<()> {
    let mut group = criterion.benchmark_group("bytes");
    group.sampling_mode(SamplingMode::Flat);
    let file = NamedTempFile::new()?;

    // Each side opens the file, reads it from the page cache into new memory, and frees both.
    for (size, len) in LOADS {
        group.throughput(Throughput::Bytes(len as u64));
        // Written on first use, so that a filter which leaves these cases out does not pay for them.
        let fill = || {
            if file.as_file().metadata().unwrap().len() != len as u64 {
                fs::write(&file, vec![1; len]).unwrap();
                file.as_file().sync_all().unwrap();
            }
        };
        group.bench_function(format!("load/{size}/from_file"), |bencher| {
            fill();
            bencher.iter(|| black_box(Bytes::from_file(&file, 0, len as u64).unwrap().read().unwrap()).len());
        });
        group.bench_function(format!("load/{size}/fs_read"), |bencher| {
            fill();
            bencher.iter(|| black_box(fs::read(&file).unwrap()).len());
        });
    }

    // A clone, a split in the middle, and the drop of both halves.
    group.throughput(Throughput::Elements(1));
    for (size, len) in SPLITS {
        file.as_file().set_len(len as u64)?;
        for (kind, bytes) in [("window", Bytes::open(&file)?), ("heap", Bytes::zeroed(len)?)] {
            group.bench_function(format!("split/{kind}/{size}"), |bencher| {
                bencher.iter(|| black_box(&bytes).clone().split_at(black_box(len / 2)).unwrap());
            });
        }
    }

    let pool = Pool::new(1 << 20);
    group.bench_function("staging/1MiB/pool", |bencher| bencher.iter(|| pool.take(1 << 20).unwrap()));
    group.bench_function("staging/1MiB/zeroed", |bencher| bencher.iter(|| Bytes::zeroed(1 << 20).unwrap()));
    group.finish();
    Ok(())
}
