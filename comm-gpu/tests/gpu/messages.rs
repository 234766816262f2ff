//! Sends, receives and groups of them, and the collective that is made of those.

use unicomm::gpu::{Gpu, Slice, Stream};
use unicomm::{Op, Result};

use crate::support::*;

in_every_way!(messages_arrive_whole_and_in_order, a_group_never_waits_for_itself);

/// Each rank sends `from` to its right and receives `into` from its left, which would deadlock outside a group.
pub(crate) fn ring(gpu: &Gpu, stream: &Stream, from: Slice<'_, u8>, into: Slice<'_, u8>) -> Result<()> {
    let (me, size, len) = (gpu.rank(), gpu.size(), from.len());
    let (left, right) = ((me + size - 1) % size, (me + 1) % size);
    stream.upload(from, &pattern(len + me, len))?;
    gpu.group(stream, |group| group.send(from, right).and_then(|()| group.recv(into, left)))?;
    assert_same(&read(stream, into)?, &pattern(len + left, len), ("ring", len));
    Ok(())
}

/// Blocks of up to twice `len` elements, some of them empty.
pub(crate) fn all_to_all_varying(gpu: &Gpu, stream: &Stream, len: usize) -> Result<()> {
    let (me, ranks) = (gpu.rank(), || 0..gpu.size());
    let block = |from: usize, to: usize| pattern(from * 100 + to, (from * 2 + to + 1) % 3 * len);
    let outgoing = Vec::from_iter(ranks().map(|to| block(me, to)));
    let incoming = Vec::from_iter(ranks().map(|from| block(from, me)));
    let [send_counts, recv_counts] =
        [&outgoing, &incoming].map(|blocks| Vec::from_iter(blocks.iter().map(Vec::len)));
    let from = gpu.device().alloc::<u8>(send_counts.iter().sum())?;
    let into = gpu.device().alloc::<u8>(recv_counts.iter().sum())?;
    stream.upload(&from, &outgoing.concat())?;
    gpu.all_to_all_varying(&from, &send_counts, &into, &recv_counts, stream)?;
    assert_same(&read(stream, &into)?, &incoming.concat(), ("all_to_all_varying", len));
    Ok(())
}

fn messages_arrive_whole_and_in_order(way: Way) -> Result<()> {
    // It takes every lane, and each of those several slots.
    const LONGEST: usize = (9 << 20) + 7;
    on_ranks(way, 3, |_, gpu, stream| {
        let (me, other) = (gpu.rank(), gpu.device().stream()?);
        let (shared, local) = (gpu.alloc::<u8>(LONGEST + 1)?, gpu.device().alloc::<u8>(LONGEST)?);
        for len in [0, 1, 1001, 300_000, LONGEST] {
            let (shared, local) = (shared.slice(1..=len), local.slice(..len));
            let (from, into) = if me == 1 { (shared, local) } else { (local, shared) };
            ring(gpu, stream, from, into)?;
        }
        [0, 5, 200_001].into_iter().try_for_each(|len| all_to_all_varying(gpu, stream, len))?;

        // A chain, as in a pipeline. Only the order of the team's calls keeps the streams apart.
        let (word, sum) = (gpu.device().alloc::<u64>(1)?, gpu.device().alloc::<u64>(1)?);
        for round in 1..=4 {
            match me {
                0 => stream.upload(&word, &[round])?,
                _ => gpu.recv(&word, me - 1, stream)?,
            }
            if me < 2 {
                gpu.send(&word, me + 1, if me == 0 { stream } else { &other })?;
            }
            gpu.all_reduce_into(&word, &sum, Op::Sum, stream)?;
            assert_eq!(read(stream, &sum)?, [3 * round]);
        }
        Ok(())
    })
}

fn a_group_never_waits_for_itself(way: Way) -> Result<()> {
    // More than a kernel's arguments hold.
    const EACH: usize = 16;
    on_ranks(way, 3, |_, gpu, stream| {
        let (me, len) = (gpu.rank(), |index: usize| if index == 3 { 400_000 } else { index * 3 });
        let arrays =
            || Result::<Vec<_>>::from_iter((0..3 * EACH).map(|at| gpu.device().alloc::<u8>(len(at % EACH))));
        let (from, into) = (arrays()?, arrays()?);
        for (at, array) in from.iter().enumerate() {
            stream.upload(array, &pattern(me * 1000 + at, array.len()))?;
        }
        // All sends come first, so no rank is receiving when it sends. Those to itself are among them.
        gpu.group(stream, |group| {
            from.iter().enumerate().try_for_each(|(at, array)| group.send(array, at / EACH))?;
            into.iter().enumerate().try_for_each(|(at, array)| group.recv(array, at / EACH))
        })?;
        for (at, array) in into.iter().enumerate() {
            let seed = at / EACH * 1000 + me * EACH + at % EACH;
            assert_same(&read(stream, array)?, &pattern(seed, array.len()), at);
        }
        gpu.group(stream, |_| Ok(()))?;

        // Each pair of ranks needs the third to have come to its next call.
        let [first, second] = [&from[3], &into[3]];
        match me {
            0 => gpu.group(stream, |group| group.send(first, 1).and_then(|()| group.recv(second, 2))),
            1 => gpu.recv(first, 2, stream).and_then(|()| gpu.recv(second, 0, stream)),
            _ => gpu.send(first, 0, stream).and_then(|()| gpu.send(second, 1, stream)),
        }
    })
}
