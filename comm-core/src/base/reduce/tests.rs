//! Checks each kernel against `combine`, and `combine` against answers found another way.

use std::any::type_name;
use std::collections::HashSet;
use std::io::Write;

use bytemuck::{Pod, bytes_of, pod_read_unaligned};
use half::{bf16, f16};
use num_complex::Complex;

use super::{Element, Indexed, Op, Reduce, Simd};

/// Calls `$check::<T>($arguments)` for every type that has built-in reductions.
macro_rules! for_every_type {
    ($check:ident $arguments:tt) => {
        for_every_type!($check $arguments: u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);
        for_every_type!($check $arguments: f16, bf16, f32, f64);
        $check::<Complex<f32>> $arguments;
        $check::<Complex<f64>> $arguments;
    };
    ($check:ident $arguments:tt: $($type:ty),*) => {
        $($check::<$type> $arguments; $check::<Indexed<$type>> $arguments;)*
    };
}

/// A xorshift generator.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    /// Bytes rich in the values that matter: read as floats of any width they hold zeros of both signs,
    /// subnormals, infinities and NaNs with payloads, and read as integers, the extremes.
    fn awkward_bytes(&mut self, len: usize) -> Vec<u8> {
        const TOPS: [u16; 10] = [0, 0x8000, 0x7c00, 0xfc00, 0x7f80, 0xff80, 0x7ff0, 0xfff0, 0x7fff, 0xffff];
        let mut bytes = Vec::new();
        while bytes.len() < len {
            let (choice, noise) = (self.next() >> 8, self.next());
            let top = u64::from(TOPS[(choice >> 8) as usize % TOPS.len()]);
            let word = match choice % 6 {
                0 => top << 48,
                1 => top << 48 | top << 16,
                2 => top * 0x0001_0001_0001_0001,
                3 => top << 48 | noise >> 16,
                _ => noise,
            };
            bytes.extend(word.to_le_bytes());
        }
        bytes.truncate(len);
        bytes
    }
}

fn operators<T: Reduce>() -> impl Iterator<Item = Op> {
    Op::ALL.into_iter().filter(|&op| T::supports(op))
}

fn kernels_match_combine<T: Reduce>(simd: Simd) {
    const GUARD: [u8; 64] = [0xa5; 64];
    let size = size_of::<T>();
    let lanes = 64 / size;
    let mut random = Random(0x9e37_79b9_7f4a_7c15);
    for op in operators::<T>() {
        for count in [0, 1, 3, lanes - 1, lanes, lanes + 1, 2 * lanes, 5 * lanes - 1, 1021] {
            let (left, right) = (random.awkward_bytes(count * size), random.awkward_bytes(count * size));
            let mut expected = Vec::new();
            for (left, right) in left.chunks(size).zip(right.chunks(size)) {
                let (left, right): (T, T) = (pod_read_unaligned(left), pod_read_unaligned(right));
                let result = T::combine(op, left, right);
                assert_eq!(bytes_of(&result), bytes_of(&T::combine(op, right, left)), "{op} commutes");
                expected.extend_from_slice(bytes_of(&result));
            }
            // The result goes into the left buffer, the right one, and a third.
            for target in 0..3 {
                let offsets = [(); 3].map(|()| random.next() as usize % 64);
                let frame = |which: usize, data: &[u8]| [&GUARD[..offsets[which]], data, &GUARD].concat();
                let mut buffers = [frame(0, &left), frame(1, &right), frame(2, &vec![0; count * size])];
                let mut after = buffers.clone();
                after[target] = frame(target, &expected);
                let starts = [0, 1, 2].map(|which| buffers[which][offsets[which]..].as_mut_ptr());
                // SAFETY: the caller checked `simd`, and the three separate buffers hold `count` elements.
                unsafe { T::kernel(op, simd)(starts[target], starts[0], starts[1], count) };
                assert!(buffers == after, "{simd} {op} of {count} {} into buffer {target}", type_name::<T>());
            }
        }
    }
}

#[test]
fn the_kernels_of_every_instruction_set_match_combine() {
    for simd in Simd::ALL {
        if simd.is_available() {
            for_every_type!(kernels_match_combine(simd));
        } else if (simd == Simd::Neon) == cfg!(target_arch = "aarch64") {
            // The test harness would swallow `eprintln!`.
            writeln!(std::io::stderr(), "skipped the {simd} kernels: this processor lacks {simd}").unwrap();
        }
    }
}

#[test]
fn the_best_instruction_set_is_the_widest_available() {
    assert!(Simd::best().is_available());
    assert!(Simd::ALL.iter().skip_while(|&&simd| simd != Simd::best()).skip(1).all(|s| !s.is_available()));
}

#[test]
fn operators_are_listed_by_their_number() {
    assert_eq!(Op::ALL.map(|op| op as usize), [0, 1, 2, 3, 4, 5, 6, 7]);
}

#[test]
fn each_type_has_its_own_operators() {
    assert_eq!(operators::<i128>().count(), 7);
    assert!(operators::<bf16>().eq([Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg]));
    assert!(operators::<Complex<f32>>().eq([Op::Sum, Op::Prod, Op::Avg]));
    assert!(operators::<Indexed<u8>>().eq([Op::Min, Op::Max]));
}

/// What IEEE 754 asks for, with `minimum` and `maximum` as its 2019 edition defines them.
fn in_double_precision(op: Op, left: f64, right: f64) -> f64 {
    match op {
        Op::Sum => left + right,
        Op::Avg => (left + right) / 2.0,
        Op::Prod => left * right,
        _ if left.is_nan() || right.is_nan() => f64::NAN,
        Op::Min => std::cmp::min_by(left, right, f64::total_cmp),
        _ => std::cmp::max_by(left, right, f64::total_cmp),
    }
}

fn floats_match_double_precision<T: Reduce + Into<f64>>(nan: T, round: impl Fn(f64) -> T) {
    let bytes = Random(7).awkward_bytes(300 * size_of::<T>());
    let mut values = vec![round(0.0), round(-0.0)];
    values.extend(bytes.chunks(size_of::<T>()).map(pod_read_unaligned::<T>));
    for op in operators::<T>() {
        for &left in &values {
            for &right in &values {
                let exact = in_double_precision(op, left.into(), right.into());
                let expected = if exact.is_nan() { nan } else { round(exact) };
                let found = T::combine(op, left, right);
                let operands: [f64; 2] = [left.into(), right.into()];
                assert_eq!(bytes_of(&found), bytes_of(&expected), "{op} of {operands:?}");
            }
        }
    }
}

/// The bits of the 16-bit float nearest to `exact`, ties to even, found by search among all of them.
fn nearest(exact: f64, infinity: u16, value_of: fn(u16) -> f64) -> u16 {
    // For rounding, infinity counts as one step past the largest number.
    let value = |bits| match bits == infinity {
        true => 2.0 * value_of(bits - 1) - value_of(bits - 2),
        false => value_of(bits),
    };
    let (mut below, mut above) = (0, infinity);
    while above - below > 1 {
        let middle = below.midpoint(above);
        *(if value(middle) <= exact.abs() { &mut below } else { &mut above }) = middle;
    }
    let halfway = value(below).midpoint(value(above));
    let down = exact.abs() < halfway || (exact.abs() == halfway && below % 2 == 0);
    (if down { below } else { above }) | (u16::from(exact.is_sign_negative()) << 15)
}

#[test]
fn floats_round_to_nearest_order_their_zeros_and_give_one_nan() {
    floats_match_double_precision(f64::from_bits(0x7ff8 << 48), |exact| exact);
    floats_match_double_precision(f32::from_bits(0x7fc0 << 16), |exact| exact as f32);
    floats_match_double_precision(f16::from_bits(0x7e00), |exact| {
        f16::from_bits(nearest(exact, 0x7c00, |bits| f16::from_bits(bits).into()))
    });
    floats_match_double_precision(bf16::from_bits(0x7fc0), |exact| {
        bf16::from_bits(nearest(exact, 0x7f80, |bits| bf16::from_bits(bits).into()))
    });
}

#[test]
fn an_identity_changes_nothing() {
    fn check<T: Reduce>() {
        // Read as any of the types, these are ordinary numbers, one positive and one with its top bit set.
        for byte in [0x3c, 0xc1] {
            let value: T = pod_read_unaligned(&vec![byte; size_of::<T>()]);
            // An average has none.
            for op in operators::<T>().filter(|&op| op != Op::Avg) {
                let found = T::combine(op, T::identity(op), value);
                assert_eq!(bytes_of(&found), bytes_of(&value), "{op} of {}", type_name::<T>());
            }
        }
    }
    for_every_type!(check());
}

#[test]
fn elements_are_distinct_and_named() {
    fn check<T: Pod>(seen: &mut HashSet<u32>) {
        assert!(seen.insert(Element::of::<T>().0), "{} shares its code", type_name::<T>());
    }
    let seen = &mut HashSet::new();
    for_every_type!(check(seen));
    check::<[u8; 0]>(seen);
    check::<[u8; 4]>(seen);
    assert_eq!(size_of::<Indexed<u8>>(), 9);
    assert_eq!(Element::of::<f32>().to_string(), "f32");
    assert_eq!(Element::of::<Complex<f64>>().to_string(), "Complex<f64>");
    assert_eq!(Element::of::<Indexed<bf16>>().to_string(), "Indexed<bf16>");
    assert_eq!(Element::of::<[u64; 3]>().to_string(), "a 24-byte type");
}
