//! Turns the arguments and the shape of the job into the cases to time, or says why they cannot be.

use std::fs;
use std::time::Duration;

use comm_cli::timing::{Case, OnGpu, Operation};
use comm_mpi::internal::Direct;
use unicomm::Team;

use super::arguments::{Arguments, Device, GROUPS};
use crate::units;

/// They include those at which the published figures are taken.
const DEFAULT_SIZES: [usize; 7] = [8, 128, 1 << 10, 8 << 10, 64 << 10, 1 << 20, 16 << 20];

/// A default size is left out where a rank would receive more than this in one round.
const LARGEST_DEFAULT_ROUND: usize = 64 << 20;

const LARGEST_BURST: usize = 64 << 10;

const DEFAULT_TIME_PER_CASE: Duration = Duration::from_millis(400);

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) cases: Vec<Case>,
    /// The lower rank first. Absent if no case has one.
    pub(super) pair: Option<[usize; 2]>,
    pub(super) device: Device,
    pub(super) time: Duration,
    /// The longest input or output of any case.
    pub(super) buffer_bytes: usize,
}

impl Plan {
    pub(super) fn new(arguments: &Arguments, world: &Team) -> Result<Self, String> {
        let ranks = world.size();
        let chosen_sizes = arguments.chosen_sizes();
        // A burst has a buffer for each message, so only one that is asked for by name takes long ones.
        let is_wanted = |case: &Case| {
            case.operation != Operation::Burst
                || case.bytes <= LARGEST_BURST
                || arguments.names(Operation::Burst)
        };
        let cases_of =
            |operation| cases_of(operation, chosen_sizes.as_deref(), ranks).into_iter().filter(is_wanted);
        let cases: Vec<_> = operations(arguments, ranks)?.into_iter().flat_map(cases_of).collect();

        let mut pair = arguments.pair.unwrap_or_else(|| default_pair(world));
        pair.sort_unstable();
        if let Some(rank) = pair.iter().find(|&&rank| rank >= ranks).filter(|_| arguments.pair.is_some()) {
            return Err(format!("--pair names rank {rank}, but the last rank of this job is {}", ranks - 1));
        }
        if arguments.against.is_some() {
            check_comparison(arguments.device, &cases, ranks)?;
        }
        let buffer_bytes = cases.iter().map(|case| case.buffer_bytes(ranks)).max().unwrap_or_default();
        // An input and an output for each library, and a symmetric array or a library's own copy.
        check_memory(buffer_bytes.saturating_mul(if arguments.against.is_some() { 5 } else { 3 }), world)?;
        Ok(Self {
            pair: cases.iter().any(|case| case.operation.is_pairwise()).then_some(pair),
            device: arguments.device,
            time: arguments.time.unwrap_or(DEFAULT_TIME_PER_CASE * cases.len() as u32),
            buffer_bytes,
            cases,
        })
    }
}

/// An operation that cannot run is left out of a group, and is an error if it was named or nothing is left.
fn operations(arguments: &Arguments, ranks: usize) -> Result<Vec<Operation>, String> {
    let chosen = arguments.chosen_operations();
    let all = GROUPS.iter().flat_map(|(_, group)| group.iter().copied());
    let (mut possible, mut refusal) = (Vec::new(), None);
    for operation in all.filter(|operation| chosen.as_ref().is_none_or(|chosen| chosen.contains(operation))) {
        let obstacle = if arguments.device == Device::Gpu && !OnGpu::has(operation) {
            "has no form in GPU memory; leave it out, or leave out --device gpu"
        } else if ranks == 1 && !GROUPS[2].1.contains(&operation) {
            "needs two ranks, and this job has one; start it as `unicomm run -n 2 unicomm bench`, or under \
             mpiexec or srun"
        } else {
            possible.push(operation);
            continue;
        };
        let message = format!("{} {obstacle}", operation.name());
        if arguments.names(operation) {
            return Err(message);
        }
        refusal.get_or_insert(message);
    }
    refusal.filter(|_| possible.is_empty()).map_or(Ok(possible), Err)
}

fn cases_of(operation: Operation, chosen: Option<&[usize]>, ranks: usize) -> Vec<Case> {
    let received = |size| operation.of(size).buffer_bytes(ranks).max(size * operation.per_round());
    let mut sizes = match (operation.fixed_bytes(), chosen) {
        (Some(bytes), _) => vec![bytes],
        (_, Some(sizes)) => {
            sizes.iter().map(|size| size.next_multiple_of(operation.element_bytes())).collect()
        }
        (_, None) => {
            DEFAULT_SIZES.into_iter().filter(|&size| received(size) <= LARGEST_DEFAULT_ROUND).collect()
        }
    };
    sizes.sort_unstable();
    sizes.dedup();
    sizes.into_iter().map(|size| operation.of(size)).collect()
}

fn default_pair(world: &Team) -> [usize; 2] {
    let topology = world.topology();
    let firsts = (0..topology.node_count()).map(|node| topology.ranks_on(node)[0]);
    [0, firsts.filter(|&rank| rank != 0).min().unwrap_or(1)]
}

fn check_comparison(device: Device, cases: &[Case], ranks: usize) -> Result<(), String> {
    if device == Device::Gpu {
        return Err(
            "--against mpi times host memory only; leave it out, or leave out --device gpu".to_owned()
        );
    }
    // The forms with counts also give MPI the start of each block.
    let counted = |case: &Case| match case.operation {
        Operation::AllGatherVarying | Operation::AllToAllVarying => case.buffer_bytes(ranks),
        _ => case.bytes,
    };
    match cases.iter().filter(|case| !case.operation.is_one_sided()).max_by_key(|case| counted(case)) {
        None => {
            Err("--against mpi has nothing to time: MPI's side has only messages, and collectives other \
                     than allreduce_sym"
                .to_owned())
        }
        Some(case) if counted(case) > Direct::MOST_BYTES => {
            Err(format!("{case} is too long for MPI's counts; with --against mpi, choose smaller --sizes"))
        }
        Some(_) => Ok(()),
    }
}

/// The kernel grants more than it has, and kills a process when that is used.
fn check_memory(each: usize, world: &Team) -> Result<(), String> {
    let listing = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let line = listing.lines().find_map(|line| line.strip_prefix("MemAvailable:"));
    let Some(available) = line.and_then(|rest| comm_backend::read_size(rest.trim())) else {
        return Ok(());
    };
    let needed = each.saturating_mul(world.topology().ranks_on(world.topology().node()).len());
    if needed <= available {
        return Ok(());
    }
    let [needed, available] = [needed, available].map(|bytes| units::scaled(bytes as f64, "B"));
    Err(format!(
        "these sizes need about {needed} on a node that has {available} free; choose smaller --sizes"
    ))
}
