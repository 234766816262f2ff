//! Collectives against the host's, which its own tests compare with a serial fold.

use bytemuck::{cast_slice, pod_collect_to_vec};
use unicomm::gpu::{Gpu, Number, Slice, Stream};
use unicomm::{Op, Operation, Result, Team, bf16, f16};

use crate::support::*;

in_every_way!(
    every_type_and_operator_gives_the_hosts_bits,
    halves_are_rounded_once,
    data_moves_from_any_memory,
    teams_and_streams_mix
);

const OPS: [Op; 7] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];

/// Reduces any bits, NaNs among them, in every way.
pub(crate) fn reduce<T: Number>(
    team: &Team,
    gpu: &Gpu,
    stream: &Stream,
    all: Slice<'_, T>,
    op: Op,
) -> Result<()> {
    let (len, share, me, root) = (all.len(), all.len() / gpu.size(), gpu.rank(), gpu.size() / 2);
    let what = |call| (call, std::any::type_name::<T>(), op, len);
    let mut data: Vec<T> = pod_collect_to_vec(&pattern(len + me, len * size_of::<T>()));
    let [mine, rooted] = [share, if me == root { len } else { 0 }].map(|len| gpu.device().alloc::<T>(len));
    let (mine, rooted) = (mine?, rooted?);
    stream.upload(all, &data)?;
    gpu.reduce_scatter(all.slice(..share * gpu.size()), &mine, op, stream)?;
    gpu.reduce_into(all, rooted.slice(..), op, root, stream)?;
    gpu.all_reduce(all, op, stream)?;
    team.all_reduce(&mut data, op)?;
    assert_same(cast_slice(&read(stream, all)?), cast_slice(&data), what("all_reduce"));
    assert_same(
        cast_slice(&read(stream, &mine)?),
        cast_slice(&data[me * share..][..share]),
        what("reduce_scatter"),
    );
    assert_same(cast_slice(&read(stream, &rooted)?), cast_slice(&data[..rooted.len()]), what("reduce_into"));
    Ok(())
}

/// The other forms of a reduction, against a serial sum. Each view has `share` elements for each rank.
pub(crate) fn sum_in_place_and_apart(
    gpu: &Gpu,
    stream: &Stream,
    views: [Slice<'_, u32>; 2],
    share: usize,
) -> Result<()> {
    let (me, size, root) = (gpu.rank(), gpu.size(), gpu.size() - 1);
    let [first, second] = views.map(|view| view.slice(..share * size));
    let term = |rank: usize, at: usize| (at * 31 + rank * rank) as u32;
    let mine = Vec::from_iter((0..share * size).map(|at| term(me, at)));
    let sums = Vec::from_iter((0..share * size).map(|at| (0..size).map(|rank| term(rank, at)).sum::<u32>()));
    let expect = |view, expected: &[u32], call| {
        read(stream, view)
            .map(|found: Vec<u32>| assert_same(cast_slice(&found), cast_slice(expected), (call, share)))
    };
    stream.upload(first, &mine)?;
    gpu.all_reduce_into(first, second, Op::Sum, stream)?;
    gpu.reduce(first, Op::Sum, root, stream)?;
    expect(second, &sums, "all_reduce_into")?;
    expect(first, if me == root { &sums } else { &mine }, "reduce")?;
    stream.upload(first, &mine)?;
    let own = first.slice(me * share..).slice(..share);
    gpu.reduce_scatter(first, own, Op::Sum, stream)?;
    expect(own, &sums[me * share..][..share], "reduce_scatter in place")
}

fn every_type_and_operator_gives_the_hosts_bits(way: Way) -> Result<()> {
    fn with<T: Number>(team: &Team, gpu: &Gpu, stream: &Stream, ops: usize) -> Result<()> {
        let array = gpu.alloc::<T>(300_000 / size_of::<T>())?;
        // The stand-in is slow between cliques, where the other operators differ only in the kernel's loop.
        let is_one_clique = (0..3).all(|rank| gpu.is_mapped(rank));
        let few = if is_real() || is_one_clique {
            ops
        } else if T::supports(Op::Avg) {
            3
        } else {
            0
        };
        OPS[..few].iter().try_for_each(|&op| reduce(team, gpu, stream, array.slice(1..302), op))?;
        if T::supports(Op::Avg) {
            reduce(team, gpu, stream, array.slice(1..302), Op::Avg)?;
        }
        // The kernels' own tests cover each operator at length on the CPU.
        OPS[..if is_real() { ops } else { 1 }]
            .iter()
            .try_for_each(|&op| reduce(team, gpu, stream, array.slice(..), op))
    }
    on_ranks(way, 3, |team, gpu, stream| {
        [
            with::<u8>,
            with::<i8>,
            with::<u16>,
            with::<i16>,
            with::<u32>,
            with::<i32>,
            with::<u64>,
            with::<isize>,
        ]
        .iter()
        .try_for_each(|check| check(team, gpu, stream, 7))?;
        [with::<f16>, with::<bf16>, with::<f32>, with::<f64>]
            .iter()
            .try_for_each(|check| check(team, gpu, stream, 4))
    })
}

fn halves_are_rounded_once(way: Way) -> Result<()> {
    on_ranks(way, 3, |_, gpu, stream| sum_halves(gpu, stream))
}

/// Sums 0.1, and terms that a rounding after each step would lose, in a short and in a long call.
pub(crate) fn sum_halves(gpu: &Gpu, stream: &Stream) -> Result<()> {
    let term = |rank, at: usize| f16::from_f32([0.1, if rank == 0 { 2048.0 } else { 0.6 }][at % 2]);
    let sum = |at| f16::from_f32((0..gpu.size()).map(|rank| term(rank, at).to_f32()).sum());
    for share in [6, 70_000 / gpu.size() * 2] {
        let len = share * gpu.size();
        let (all, mine) = (gpu.alloc::<f16>(len)?, gpu.device().alloc::<f16>(share)?);
        stream.upload(&all, &[0, 1].map(|at| term(gpu.rank(), at)).repeat(len / 2))?;
        gpu.reduce_scatter(&all, &mine, Op::Sum, stream)?;
        gpu.all_reduce(&all, Op::Sum, stream)?;
        let sums = [0, 1].map(sum).repeat(len / 2);
        assert_same(cast_slice(&read(stream, &all)?), cast_slice(&sums), ("all_reduce", len));
        assert_same(cast_slice(&read(stream, &mine)?), cast_slice(&sums[..share]), ("reduce_scatter", len));
    }
    Ok(())
}

/// Every collective that moves data, with blocks of `len` bytes.
pub(crate) fn moves(
    gpu: &Gpu,
    stream: &Stream,
    first: Slice<'_, u8>,
    second: Slice<'_, u8>,
    len: usize,
) -> Result<()> {
    let (me, size) = (gpu.rank(), gpu.size());
    let (first, second) = (first.slice(..size * len), second.slice(..size * len));
    let data: Vec<_> = (0..size).map(|rank| pattern(len + rank, size * len)).collect();
    let column =
        |block: usize| data.iter().map(|data| &data[block * len..][..len]).collect::<Vec<_>>().concat();
    stream.upload(first, &data[me])?;
    gpu.all_to_all(first, second, stream)?;
    assert_same(&read(stream, second)?, &column(me), ("all_to_all", len));
    gpu.all_gather(first.slice(..len), second, stream)?;
    assert_same(&read(stream, second)?, &column(0), ("all_gather", len));
    // Only the root's long view is looked at.
    let at_root = |root| ..if me == root { size * len } else { 0 };
    gpu.gather(first.slice((size - 1) * len..), second.slice(at_root(size / 2)), size / 2, stream)?;
    assert_same(&read(stream, second)?, &column(if me == size / 2 { size - 1 } else { 0 }), ("gather", len));
    gpu.scatter(first.slice(at_root(0)), second.slice(..len), 0, stream)?;
    assert_same(&read(stream, second.slice(..len))?, &data[0][me * len..][..len], ("scatter", len));
    gpu.broadcast(first, size - 1, stream)?;
    assert_same(&read(stream, first)?, &data[size - 1], ("broadcast", len));
    let own = first.slice(me * len..).slice(..len);
    stream.upload(own, &data[me][..len])?;
    gpu.all_gather(own, first, stream)?;
    assert_same(&read(stream, first)?, &column(0), ("all_gather in place", len));
    Ok(())
}

fn data_moves_from_any_memory(way: Way) -> Result<()> {
    // Three such blocks are more than the bounce space, and more than the pinned slots, hold at once.
    const LONGEST: usize = (3 << 20) + 5;
    on_ranks(way, 3, |team, gpu, stream| {
        let (shared, local) = (gpu.alloc::<u8>(3 * LONGEST + 2)?, gpu.device().alloc::<u8>(3 * LONGEST)?);
        // Ranks need not have their data at one place in the heap, nor all in it.
        let (shifted, local) = (shared.slice(gpu.rank()..), local.slice(..));
        for len in [0, 1, 1001, 100_000] {
            moves(gpu, stream, shifted, local, len)?;
        }
        let (first, second) = if gpu.rank() == 1 { (shifted, local) } else { (local, shifted) };
        moves(gpu, stream, first, second, LONGEST)?;
        for len in [0, 1, 65_537] {
            reduce(team, gpu, stream, shifted.slice(..len), Op::Sum)?;
        }
        reduce(team, gpu, stream, shifted.slice(..300_001), Op::Xor)?;
        let words = (gpu.alloc::<u32>(90_003)?, gpu.device().alloc::<u32>(90_003)?);
        for share in [0, 3, 30_000, 30_001] {
            sum_in_place_and_apart(gpu, stream, [words.0.slice(..), words.1.slice(..)], share)?;
        }
        let long = gpu.device().alloc::<u64>((1 << 20) + 1001)?;
        reduce(team, gpu, stream, long.slice(..), Op::Sum)
    })
}

fn teams_and_streams_mix(way: Way) -> Result<()> {
    on_ranks(way, 3, |team, gpu, stream| {
        let part = team.split(usize::from(team.rank() == 1), 3 - team.rank())?;
        let inner = Gpu::new(&part)?;
        assert_eq!((inner.device(), inner.rank(), inner.size()), (gpu.device(), part.rank(), part.size()));
        let (data, other) = (gpu.alloc::<u8>(900_000)?, gpu.device().stream()?);
        moves(&inner, stream, data.slice(..), inner.alloc::<u8>(600_000)?.slice(..), 300_000)?;
        reduce(&part, &inner, stream, data.slice(..), Op::Max)?;
        inner.finalize()?;

        // Only the order of the team's collectives keeps these apart.
        stream.upload(data.slice(..1), &[1])?;
        for round in 0..5 {
            gpu.all_reduce(data.slice(..1), Op::Sum, [stream, &other][round % 2])?;
        }
        assert_eq!(read(stream, data.slice(..1))?, [243]);
        Ok(())
    })
}

#[test]
fn ten_ranks_fold_in_the_hosts_order() -> Result<()> {
    on_ranks(Way::Sharing, 10, |team, gpu, stream| {
        let data = gpu.alloc::<f32>(70_010)?;
        // In the last, the ranks have their data at different places.
        for data in [data.slice(..50), data.slice(..), data.slice(gpu.rank()..).slice(..70_000)] {
            reduce(team, gpu, stream, data, Op::Sum)?;
        }
        sum_halves(gpu, stream)
    })
}

#[test]
fn a_team_of_one_has_every_call() -> Result<()> {
    on_ranks(Way::Spinning, 1, |team, gpu, stream| exercise(team, gpu, stream, 1001))
}

/// Every collective and some messages, with blocks of about `len` elements.
pub(crate) fn exercise(team: &Team, gpu: &Gpu, stream: &Stream, len: usize) -> Result<()> {
    let all = len * gpu.size();
    let (shared, local) = (gpu.alloc::<u8>(all)?, gpu.device().alloc::<u8>(all)?);
    moves(gpu, stream, shared.slice(..), local.slice(..), len)?;
    let words = (gpu.device().alloc::<u32>(all)?, gpu.alloc::<u32>(all)?);
    sum_in_place_and_apart(gpu, stream, [words.0.slice(..), words.1.slice(..)], len)?;
    reduce(team, gpu, stream, gpu.device().alloc::<f32>(all + 1)?.slice(..), Op::Sum)?;
    reduce(team, gpu, stream, gpu.device().alloc::<bf16>(all + 1)?.slice(..), Op::Avg)?;
    crate::messages::all_to_all_varying(gpu, stream, len)?;
    crate::messages::ring(gpu, stream, shared.slice(..len), local.slice(..len))?;
    gpu.barrier(stream)
}

#[test]
fn statistics_count_the_programs_calls_alone() -> Result<()> {
    let Some(config) = config(Way::Staged, 2) else { return Ok(()) };
    config.statistics(true).processes(2, |team| {
        let gpu = Gpu::new(&team)?;
        let (stream, data) = (gpu.device().stream()?, gpu.alloc::<f32>(100)?);
        gpu.all_reduce(&data, Op::Sum, &stream)?;
        gpu.put(data.at(1 - gpu.rank(), 0), data.slice(10..20), &stream)?;
        gpu.barrier(&stream)?;
        gpu.finalize()?;
        let statistics = team.statistics();
        let counted = |operation| (statistics.calls(operation), statistics.bytes(operation));
        use Operation::*;
        let expected = [(1, 400), (1, 400), (1, 40), (1, 0), (0, 0), (0, 0)];
        assert_eq!([Alloc, AllReduce, Put, Barrier, AllGather, Send].map(counted), expected);
        Ok(())
    })
}

#[test]
fn ranks_on_other_nodes_are_reached_over_the_link() -> Result<()> {
    let Some(config) = config(Way::Sharing, 1) else { return Ok(()) };
    config.processes(1, |_| {
        config.threads_on_nodes(&[0, 1, 0], |team| {
            const LEN: usize = (1 << 20) + 77;
            let (gpu, me, right) = (Gpu::new(&team)?, team.rank(), (team.rank() + 1) % 3);
            assert_eq!([0, 1, 2].map(|rank| gpu.is_mapped(rank)), [me != 1, me == 1, me != 1]);
            let (stream, flags) = (gpu.device().stream()?, gpu.alloc_flags(1)?);
            let (shared, local, floats) =
                (gpu.alloc::<u8>(3 * LEN)?, gpu.device().alloc::<u8>(3 * LEN)?, gpu.alloc::<f32>(999)?);
            let piece = local.slice(..LEN);
            stream.upload(piece, &pattern(me, LEN))?;
            gpu.put_signal(shared.at(right, 0), piece, flags.at(right, 0), unicomm::Signal::Add(1), &stream)?;
            // The ranks are threads, whose streams may share a hardware queue. So all signals are queued first.
            team.barrier()?;
            gpu.wait_until(flags.at(me, 0), unicomm::Cmp::Ge, 1, &stream)?;
            gpu.barrier(&stream)?;
            gpu.get(shared.at(right, 0), local.slice(LEN..2 * LEN), &stream)?;
            assert_same(&read(&stream, local.slice(LEN..2 * LEN))?, &pattern(me, LEN), "there and back");
            gpu.barrier(&stream)?;
            moves(&gpu, &stream, shared.slice(..), local.slice(..), 400_001)?;
            reduce(&team, &gpu, &stream, floats.slice(..), Op::Sum)?;
            exercise(&team, &gpu, &stream, 1001)?;
            sum_halves(&gpu, &stream)?;
            gpu.finalize()?;
            team.finalize()
        })?;
        assert_nothing_is_left();
        Ok(())
    })
}
