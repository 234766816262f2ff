//! The reducing kernels against the host's own reductions, bit for bit.

use bytemuck::cast_slice;
use comm_core::internal::Settings;
use comm_core::{Op, Reduce, bf16, f16};
use comm_gpu::internal::kernels::*;

use crate::node::Node;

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
    let array =
        || Array { offset: 16 + (case.skew * size_of::<T>()) as u64, ..node.array::<T>(len + case.skew + 1) };
    let (input, output) = (array(), array());
    let (bytes, element) = ((len * size_of::<T>()) as u64, case.element as u32);

    node.on_all(|rank, team| {
        let (from, to) = (node.part(input, rank), node.part(output, rank));
        let copies: Vec<_> = inputs.iter().map(|values| node.holding(values)).collect();
        for (turn, (&named, expected)) in (0..).zip(case.ops.iter().zip(&expected)) {
            let op = operator(named).unwrap();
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

            // The flag in a packet wraps on the way.
            let epoch = (1 << 31) - 2 + turn;
            let call = OneShot { team, epoch, input: from, output: to, bytes, element, op };
            node.launch(Kernel::OneShot.name(), (2, 1 + rank as u32 % 2), &call);
            expect("one-shot", to, expected);

            let mut call =
                Fold { count: case.ranks as u64, output: to, bytes, element, op, ..Fold::default() };
            match call.inputs.get_mut(..case.ranks) {
                Some(inputs) => inputs.copy_from_slice(&copies),
                None => call.array = Array { bases: node.holding(&copies), ..Array::default() },
            }
            node.launch(Kernel::Fold.name(), (2, 1), &call);
            expect("fold", to, expected);

            let (output, to) = if turn % 2 == 0 { (input, from) } else { (output, to) };
            let call = TwoShot { team, epoch: turn + 1, input, output, bytes, element, op };
            node.launch(Kernel::TwoShot.name(), (2, 2), &call);
            expect("two-shot", to, expected);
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
            check(Case { element: Element::$element, ops: &OPS[..4], special: &converted, ranks: 3, share: 2001, skew: 0 });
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

/// The fold kernel's result for these operands, which are more than it takes by their addresses.
fn folded<T: Reduce>(node: &Node, element: Element, operands: &[Vec<T>]) -> Vec<T> {
    let bases: Vec<_> = operands.iter().map(|values| node.holding(values)).collect();
    let bytes = size_of_val(&operands[0][..]);
    let call = Fold {
        array: Array { bases: node.holding(&bases), ..Array::default() },
        count: operands.len() as u64,
        output: node.allocate(bytes),
        bytes: bytes as u64,
        element: element as u32,
        op: operator(Op::Sum).unwrap(),
        ..Fold::default()
    };
    node.launch(Kernel::Fold.name(), (1, 2), &call);
    node.read(call.output, operands[0].len())
}

/// On both sides of the most operands that are folded in vectors, and up to the most ranks on a node.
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

#[test]
fn an_old_packet_does_not_pass_once_the_flag_has_wrapped() {
    let Some(node) = Node::new(2) else { return };
    node.on_all(|rank, team| {
        let data = node.allocate(16);
        for (epoch, words) in [(1, 2), (2, 1), (1 + (1 << 32), 2)] {
            if rank == 1 {
                std::thread::sleep(std::time::Duration::from_millis(20));
            }
            node.write(data, &[epoch; 2]);
            let call = OneShot {
                team,
                epoch,
                input: data,
                output: data,
                bytes: 8 * words,
                element: Element::U64 as u32,
                op: 0,
            };
            node.launch(Kernel::OneShot.name(), (1, 1), &call);
            assert_eq!(node.read::<u64>(data, words as usize), vec![2 * epoch; words as usize]);
        }
    });
}
