//! The reducing kernels against the host's own reductions, bit for bit.

use bytemuck::cast_slice;
use comm_core::internal::Settings;
use comm_core::{Op, Reduce, bf16, f16};
use comm_gpu::internal::kernels::*;

use crate::node::{Node, barrier};

/// Random bits. For floats of every width, many of them are zeros, infinities, NaNs or numbers near one.
pub(crate) fn operands<T: Reduce>(rank: usize, len: usize, special: &[T]) -> Vec<T> {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(rank as u64 + 1);
    let next = |_| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        match special.get((state >> 20) as usize % (2 * special.len() + 1)) {
            Some(&value) => value,
            None => bytemuck::pod_read_unaligned(&state.to_le_bytes()[..size_of::<T>()]),
        }
    };
    (0..len).map(next).collect()
}

/// What the host's all-reduce gives for each operator. Its own tests compare that with a model of the order.
pub(crate) fn on_the_host<T: Reduce>(inputs: &[Vec<T>], ops: &[Op]) -> Vec<Vec<T>> {
    let results = comm_core::internal::threads(inputs.len(), Settings::default(), |team| {
        let reduce = |&op| {
            let mut data = inputs[team.rank()].clone();
            team.all_reduce(&mut data, op).map(|()| data)
        };
        ops.iter().map(reduce).collect()
    });
    results.unwrap().swap_remove(0)
}

struct Case<'a, T> {
    element: Element,
    ops: &'a [Op],
    special: &'a [T],
    ranks: usize,
    /// The elements for each rank.
    share: usize,
    /// The elements by which the buffers miss an alignment of 16.
    skew: usize,
}

/// Runs the kernels back to back, so that ranks get ahead of each other.
fn check<T: Reduce>(case: Case<'_, T>) {
    let Some(node) = Node::new(case.ranks) else { return };
    let len = case.share * case.ranks;
    let inputs: Vec<_> = (0..case.ranks).map(|rank| operands(rank, len, case.special)).collect();
    let expected = on_the_host(&inputs, case.ops);
    let array = || Array {
        offset: 16 + (case.skew * size_of::<T>()) as u64,
        ..node.array::<T>(len + case.skew + 16)
    };
    let (input, output) = (array(), array());
    let (bytes, element) = ((len * size_of::<T>()) as u64, case.element as u32);
    // A relay takes four pieces, the last of them short.
    let block = bytes.div_ceil(case.ranks as u64).next_multiple_of(16);
    let stride = (block * 2 / 7).next_multiple_of(16);
    let turns = node.turns(bytes.next_multiple_of(16).max((case.ranks as u64 + 1) * stride) as usize);
    let copies =
        Vec::from_iter(inputs.iter().map(|values| node.holding(&[&values[..], &[T::zeroed(); 16]].concat())));
    let sources = node.holding(&copies);

    node.on_all(|rank, _| {
        let (from, to) = (node.part(input, rank), node.part(output, rank));
        let bases = node.holding(&vec![from; case.ranks]);
        for (turn, (&named, expected)) in (0..).zip(case.ops.iter().zip(&expected)) {
            let (op, divisor) = if named == Op::Avg { (Op::Sum, case.ranks as u32) } else { (named, 1) };
            let how = Arithmetic { operand: element, result: element, op: operator(op).unwrap(), divisor };
            let expect = |kernel: &str, address, expected: &[T]| {
                let found = node.read::<T>(address, expected.len());
                let same = cast_slice::<T, u8>(&found) == cast_slice::<T, u8>(expected);
                assert!(same, "{kernel} {named} of {len} {:?} is wrong on rank {rank}", case.element);
                // What lies behind the result is untouched, and the next kernel finds nothing done.
                let after = node.read::<u8>(address + size_of_val(expected) as u64, size_of::<T>());
                assert!(after.iter().all(|&byte| byte == 0), "{kernel} wrote past the end");
                node.write(address, &vec![T::zeroed(); expected.len()]);
            };
            node.write(from, &inputs[rank]);

            let short = Collective {
                input: from,
                output: to,
                total: bytes,
                block: bytes,
                stride: bytes.next_multiple_of(16),
                folds: 1,
                how,
                ..barrier(turns[rank])
            };
            node.launch(Kernel::Collective.name(), (2, 1 + rank as u32 % 2), &short);
            expect("a short call", to, expected);

            let fold = Fold { sources, offset: 0, count: case.ranks as u64, output: to, bytes, how };
            node.launch(Kernel::Fold.name(), (2, 1), &fold);
            expect("fold", to, expected);

            let (output, barriers) =
                (if turn % 2 == 0 { from } else { to }, block.div_ceil(stride) as u32 + 1);
            let offer = Offer { bases: if case.skew == 0 && rank != 1 { bases } else { 0 }, offset: 0 };
            let long = Collective {
                output,
                offer,
                block,
                stride,
                last_step: barriers,
                barriers,
                splits: 1,
                relays: 1,
                ..short
            };
            node.launch(Kernel::Collective.name(), (3, 2), &long);
            expect("a relay", output, expected);
        }
        assert_eq!(node.fault(rank), None);
    });
}

const OPS: [Op; 7] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];

#[test]
fn integers_match_the_host() {
    macro_rules! each {
        ($($type:ty: $element:ident),*) => {$(
            let special = &[<$type>::MIN, <$type>::MAX, 0, 1];
            check(Case { element: Element::$element, ops: &OPS, special, ranks: 3, share: 203, skew: 0 });
        )*};
    }
    each!(u8: U8, i8: I8, u16: U16, i16: I16, u32: U32, i32: I32, u64: U64, i64: I64);
}

pub(crate) const SPECIAL: [f64; 13] =
    [0.0, -0.0, f64::INFINITY, -f64::INFINITY, -f64::NAN, 1.0, 0.1, -0.3, 1.7, 3e-3, 255.0, 2049.0, 6e-8];

#[test]
fn floats_match_the_host() {
    macro_rules! each {
        ($($element:ident: $convert:expr),*) => {$(
            let converted = SPECIAL.map($convert);
            check(Case { element: Element::$element, ops: &[&OPS[..4], &[Op::Avg]].concat(), special: &converted, ranks: 3, share: 2001, skew: 0 });
        )*};
    }
    each!(F16: f16::from_f64, Bf16: bf16::from_f64, F32: |value| value as f32, F64: |value| value);
}

#[test]
fn every_size_of_team_length_and_alignment() {
    for (ranks, share, skew) in
        [(1, 5, 0), (2, 1, 1), (2, 8192, 0), (4, 129, 3), (5, 260, 0), (8, 67, 2), (15, 9, 0)]
    {
        let special = &[0.1, 1e4, -3.3, 7e-3];
        let (halves, short) = (&special.map(f16::from_f32), &special.map(bf16::from_f32));
        let few = share.min(300);
        check(Case { element: Element::F16, ops: &OPS[..2], special: halves, ranks, share: few, skew });
        check(Case { element: Element::Bf16, ops: &OPS[..2], special: short, ranks, share: few, skew });
        check::<f32>(Case { element: Element::F32, ops: &OPS[..2], special, ranks, share, skew });
        check::<u8>(Case { element: Element::U8, ops: &OPS[..2], special: &[], ranks, share, skew });
    }
}

fn sum<T: Reduce, R: Reduce>(
    node: &Node,
    (operand, result): (Element, Element),
    operands: &[Vec<T>],
) -> Vec<R> {
    let padded = |values: &Vec<T>| node.holding(&[&values[..], &[T::zeroed(); 8]].concat());
    let (sources, len) = (node.holding(&Vec::from_iter(operands.iter().map(padded))), operands[0].len());
    let call = Fold {
        sources,
        offset: 0,
        count: operands.len() as u64,
        output: node.allocate(len * size_of::<R>()),
        bytes: (len * size_of::<T>()) as u64,
        how: Arithmetic {
            operand: operand as u32,
            result: result as u32,
            op: operator(Op::Sum).unwrap(),
            divisor: 1,
        },
    };
    node.launch(Kernel::Fold.name(), (1, 2), &call);
    node.read(call.output, len)
}

/// The sum of many operands: that of each clique in `f32`, and then of those.
fn folded<T: Reduce>(node: &Node, element: Element, operands: &[Vec<T>]) -> Vec<T> {
    let partials =
        operands.chunks(MOST_MEMBERS).map(|clique| sum::<T, f32>(node, (element, Element::F32), clique));
    sum(node, (Element::F32, element), &Vec::from_iter(partials))
}

/// Up to the most ranks on a node.
const MANY: [usize; 9] = [9, 23, 31, 32, 33, 64, 384, 4095, 4096];

#[test]
fn a_tenth_summed_over_many_ranks_in_halves_is_rounded_once() {
    let Some(node) = Node::new(1) else { return };
    for ranks in MANY {
        // These sums are exact in `f32`.
        let (half, short) = (f16::from_f32(0.1), bf16::from_f32(0.1));
        let sums = folded(&node, Element::F16, &vec![vec![half; 11]; ranks]);
        assert_eq!(sums, [f16::from_f32(half.to_f32() * ranks as f32); 11], "{ranks} ranks");
        let sums = folded(&node, Element::Bf16, &vec![vec![short; 11]; ranks]);
        assert_eq!(sums, [bf16::from_f32(short.to_f32() * ranks as f32); 11], "{ranks} ranks");
    }
}

#[test]
fn many_ranks_are_folded_pairwise() {
    fn pairwise(values: &[f32]) -> f32 {
        match values.split_at(values.len().next_power_of_two() / 2) {
            ([], only) => only[0],
            (left, right) => pairwise(left) + pairwise(right),
        }
    }
    let Some(node) = Node::new(1) else { return };
    for ranks in MANY {
        let terms = |rank| Vec::from_iter(operands::<i32>(rank, 43, &[]).iter().map(|&term| term as f32));
        let inputs: Vec<_> = (0..ranks).map(terms).collect();
        let sum = |at: usize| pairwise(&Vec::from_iter(inputs.iter().map(|terms| terms[at])));
        assert_eq!(folded(&node, Element::F32, &inputs), Vec::from_iter((0..43).map(sum)), "{ranks} ranks");
    }
}
