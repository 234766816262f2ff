//! `examples/sample_sort/sort.rs`, with the `mpi` crate.

use mpi::Count;
use mpi::datatype::{Partition, PartitionMut};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::keys::{count_runs, sample};

pub(crate) fn sort(world: &SimpleCommunicator, mut keys: Vec<u64>) -> Vec<u64> {
    keys.sort_unstable();

    let own_samples = sample(&keys);
    let counts = lengths_on_every_rank(world, &own_samples);
    let (starts, total) = pack(&counts);
    let mut samples = vec![0; total];
    world
        .all_gather_varcount_into(&own_samples[..], &mut PartitionMut::new(&mut samples[..], counts, starts));
    let send_counts =
        Vec::from_iter(count_runs(&keys, samples, world.size() as usize).into_iter().map(count));

    let mut receive_counts = vec![0; world.size() as usize];
    world.all_to_all_into(&send_counts[..], &mut receive_counts[..]);
    let ((send_starts, _), (receive_starts, total)) = (pack(&send_counts), pack(&receive_counts));
    let mut mine = vec![0; total];
    world.all_to_all_varcount_into(
        &Partition::new(&keys[..], send_counts, send_starts),
        &mut PartitionMut::new(&mut mine[..], receive_counts, receive_starts),
    );

    mine.sort();
    mine
}

pub(crate) fn lengths_on_every_rank(world: &SimpleCommunicator, keys: &[u64]) -> Vec<Count> {
    let mut lengths = vec![0; world.size() as usize];
    world.all_gather_into(&count(keys.len()), &mut lengths[..]);
    lengths
}

/// Where each block starts if they lie one after another, and their total length.
pub(crate) fn pack(counts: &[Count]) -> (Vec<Count>, usize) {
    let mut total = 0;
    let mut place = |&len: &Count| {
        total += len as usize;
        count(total) - len
    };
    (counts.iter().map(&mut place).collect(), total)
}

fn count(len: usize) -> Count {
    len.try_into().expect("MPI counts in 32 bits")
}
