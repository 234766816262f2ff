//! The criterion suite: groups of cases, each case timed on a job of two processes.

mod bytes;
mod job;
mod ranks;

use std::env;
use std::time::Duration;

use anyhow::Result;
use comm_cli::timing::Operation::*;
use comm_cli::timing::{Case, Operation};
use criterion::{Criterion, SamplingMode, Throughput};

use job::Job;

fn main() -> Result<()> {
    if env::args_os().nth(1).is_some_and(|argument| argument == ranks::FLAG) {
        return ranks::run();
    }
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(200))
        .measurement_time(Duration::from_secs(1))
        .sample_size(20)
        .configure_from_args();
    messages(&mut criterion)?;
    collectives(&mut criterion)?;
    one_sided(&mut criterion)?;
    statistics(&mut criterion)?;
    bytes::group(&mut criterion)?;
    criterion.final_summary();
    Ok(())
}

fn messages(criterion: &mut Criterion) -> Result<()> {
    let cases = [vec![Stream.of(8)], at_every_size(&[PingPong])].concat();
    group(criterion, "messages", &cases, &mut [("", Job::start(&[])?)])
}

fn collectives(criterion: &mut Criterion) -> Result<()> {
    let cases = [vec![Barrier.of(0)], at_every_size(&[AllReduce, Broadcast, AllGather, AllToAll])].concat();
    group(criterion, "collectives", &cases, &mut [("", Job::start(&[])?)])
}

fn one_sided(criterion: &mut Criterion) -> Result<()> {
    let cases = [vec![FetchAdd.of(8)], at_every_size(&[Put, Get, PutSignal, AllReduceSymmetric])].concat();
    group(criterion, "one-sided", &cases, &mut [("", Job::start(&[])?)])
}

/// The cheapest calls, where counting them shows most, with statistics off and then on.
fn statistics(criterion: &mut Criterion) -> Result<()> {
    let cases = [Put, Stream, PingPong, AllReduce].map(|operation| operation.of(8));
    let job = |value| Job::start(&[("UNICOMM_STATISTICS", value)]);
    group(criterion, "statistics", &cases, &mut [("/off", job("off")?), ("/on", job("on")?)])
}

fn at_every_size(operations: &[Operation]) -> Vec<Case> {
    operations.iter().flat_map(|operation| Case::SIZES.map(|bytes| operation.of(bytes))).collect()
}

/// Times each case on each job, whose label goes into the benchmark's name.
///
/// So does the placement, so that criterion compares a result only with earlier ones of its kind.
fn group(criterion: &mut Criterion, name: &str, cases: &[Case], jobs: &mut [(&str, Job)]) -> Result<()> {
    let mut group = criterion.benchmark_group(name);
    group.sampling_mode(SamplingMode::Flat);
    for &case in cases {
        group.throughput(match case.bytes {
            ..=8 => Throughput::Elements(1),
            bytes => Throughput::Bytes(bytes as u64),
        });
        for (label, job) in jobs.iter_mut() {
            let placement = job.placement()?;
            let name = format!("{}/{}{label}/{}", case.operation.name(), case.bytes, placement.name());
            let mut is_mixed = false;
            group.bench_function(&name, |bencher| {
                bencher.iter_custom(|operations| {
                    // Criterion gives a benchmark no way to fail but a panic.
                    let sample = job.time(case, operations, placement).unwrap_or_else(|e| panic!("{e:#}"));
                    is_mixed |= sample.is_mixed;
                    sample.elapsed
                });
            });
            if is_mixed {
                println!("Warning: the cores moved during {name}, so its result mixes placements.\n");
            }
        }
    }
    group.finish();
    Ok(())
}
