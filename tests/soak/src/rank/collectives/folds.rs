//! The model of the reductions, which fixes every bit of their results.

use bytemuck::{Pod, bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use comm_test::data::{Buffer, assert_same, tile};
use comm_test::order::{fold, prefix};
use comm_test::serial::Serial;
use unicomm::Result;

use super::Call;
use crate::rank::step::Step;

/// The elements after which a rank's data repeats. It is prime, so a piece in the wrong place shows.
const PERIOD: usize = 61;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    AllReduce,
    Reduce,
    ReduceScatter,
    Scan,
    ExclusiveScan,
}

const KINDS: [Kind; 6] =
    [Kind::AllReduce, Kind::AllReduce, Kind::Reduce, Kind::ReduceScatter, Kind::Scan, Kind::ExclusiveScan];

/// How a reduction's elements are made and combined.
struct Arithmetic<'a, T> {
    draw: &'a dyn Fn(&mut Step<'_>) -> T,
    widen: fn(T) -> Vec<u8>,
    accumulate: &'a dyn Fn(&mut [u8], &[u8]),
    narrow: fn(&[u8]) -> T,
    /// What an exclusive scan gives rank 0.
    first: T,
    is_function: bool,
}

/// This rank's input and output before the call, and its output afterwards.
fn model<T: Pod>(
    step: &mut Step<'_>,
    (kind, root): (Kind, usize),
    Arithmetic { draw, widen, accumulate, narrow, first, is_function }: Arithmetic<'_, T>,
) -> (Buffer, Buffer, Vec<u8>) {
    let (team, me, size) = (step.team, step.team.rank(), step.team.size());
    let count = step.length().div_ceil(size_of::<T>());
    let periods = Vec::from_iter((0..size).map(|_| [(); PERIOD].map(|()| draw(step))));
    let start = if kind == Kind::ReduceScatter { me * count } else { 0 };
    let result = Vec::from_iter((start..start + PERIOD).map(|index| {
        let value = |rank: usize| widen(periods[rank][index % PERIOD]);
        let combine = |mut left: Vec<u8>, right: Vec<u8>| {
            accumulate(&mut left, &right);
            left
        };
        let partial = match kind {
            Kind::Reduce if me != root => return periods[me][index % PERIOD],
            Kind::Scan => prefix(team, me + 1, value, combine),
            Kind::ExclusiveScan => prefix(team, me, value, combine),
            _ => Some(fold(team, is_function, value, combine)),
        };
        partial.map_or(first, |partial| narrow(&partial))
    }));
    let len = count * size_of::<T>();
    let mine = |len| tile(cast_slice(&periods[me]), len);
    let (input, output) = match kind {
        Kind::ReduceScatter => (mine(size * len), vec![0xdd; len]),
        _ => (Vec::new(), mine(len)),
    };
    let mut buffer = |data: &[u8]| Buffer::new(data, align_of::<T>(), &mut step.own);
    (buffer(&input), buffer(&output), tile(cast_slice(&result), len))
}

pub(super) fn draw<T: Serial>(step: &mut Step<'_>) -> Call {
    let (kind, op, root) = (step.shared.pick(&KINDS), step.shared.pick(T::OPERATORS), step.any_rank());
    let arithmetic = Arithmetic {
        draw: &|step| T::draw(op, &mut step.shared),
        widen: T::widen,
        accumulate: &|left, right| T::accumulate(op, left, right),
        narrow: T::narrow,
        first: T::neutral(op),
        is_function: false,
    };
    let (input, output, expected) = model(step, (kind, root), arithmetic);
    Call { kind: super::Kind::Fold(kind, op), root, input, output, expected }
}

pub(super) fn with_function(step: &mut Step<'_>) -> Result<()> {
    /// Composes two maps `x -> a * x + b`, which does not commute.
    fn compose([a, b]: [u32; 2], [c, d]: [u32; 2]) -> [u32; 2] {
        [a.wrapping_mul(c), b.wrapping_mul(c).wrapping_add(d)]
    }
    let (team, kind, root, first) = (step.team, step.shared.pick(&KINDS), step.any_rank(), [7, 7]);
    let draw = &|step: &mut Step<'_>| [step.shared.next() as u32 | 1, step.shared.next() as u32];
    let arithmetic = Arithmetic {
        draw,
        widen: |map| bytes_of(&map).to_vec(),
        accumulate: &|left, right| {
            let composed = compose(pod_read_unaligned(left), pod_read_unaligned(right));
            left.copy_from_slice(bytes_of(&composed));
        },
        narrow: pod_read_unaligned,
        first,
        is_function: true,
    };
    let (input, mut output, expected) = model(step, (kind, root), arithmetic);
    let data = cast_slice_mut(&mut output[..]);
    match kind {
        Kind::AllReduce => team.all_reduce_with(data, compose),
        Kind::Reduce => team.reduce_with(data, compose, root),
        Kind::ReduceScatter => team.reduce_scatter_with(cast_slice(&input[..]), data, compose),
        Kind::Scan => team.scan_with(data, compose),
        Kind::ExclusiveScan => team.exclusive_scan_with(data, first, compose),
    }?;
    assert_same(&output, &expected, format_args!("{kind:?} with a function and root {root}"));
    Ok(())
}
