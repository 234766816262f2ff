//! The arithmetic that reductions are compared with, written apart from the library's.

use bytemuck::pod_read_unaligned;
use comm_core::{Complex, Indexed, Op, Ordered, Reduce, bf16, f16};

use super::data::Random;

/// A type whose reductions can be worked out serially.
pub trait Serial: Reduce {
    /// Those that are a fold and nothing more.
    const OPERATORS: &[Op];
    const EVERY_OPERATOR: &[Op] = Self::OPERATORS;

    /// A value that keeps a long fold with `op` informative: not all zeros, ones, infinities or NaNs.
    fn draw(op: Op, random: &mut Random) -> Self;
    fn apply(op: Op, left: Self, right: Self) -> Self;
    fn neutral(op: Op) -> Self;

    /// The bytes of a partial result for this value alone.
    fn widen(self) -> Vec<u8> {
        bytemuck::bytes_of(&self).to_vec()
    }

    /// Folds the partial result `right` into `left`.
    fn accumulate(op: Op, left: &mut [u8], right: &[u8]) {
        let result = Self::apply(op, pod_read_unaligned(left), pod_read_unaligned(right));
        left.copy_from_slice(bytemuck::bytes_of(&result));
    }

    fn narrow(partial: &[u8]) -> Self {
        pod_read_unaligned(partial)
    }

    /// The average, from the partial result of a sum over two or more ranks.
    fn average(_sum: &[u8], _ranks: usize) -> Self {
        unreachable!("the type has no average")
    }
}

macro_rules! integers {
    ($($type:ty),*) => {$(
        impl Serial for $type {
            const OPERATORS: &[Op] = &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];

            fn draw(op: Op, random: &mut Random) -> Self {
                let mut bits = || (u128::from(random.next()) << 64 | u128::from(random.next())) as Self;
                match op {
                    Op::Prod => bits() | 1,
                    Op::And => bits() | bits() | bits(),
                    Op::Or => bits() & bits() & bits(),
                    _ => bits(),
                }
            }

            fn apply(op: Op, left: Self, right: Self) -> Self {
                match op {
                    Op::Sum => (left as u128).wrapping_add(right as u128) as Self,
                    Op::Prod => (left as u128).wrapping_mul(right as u128) as Self,
                    Op::Min => if left < right { left } else { right },
                    Op::Max => if left > right { left } else { right },
                    Op::And => left & right,
                    Op::Or => left | right,
                    _ => left ^ right,
                }
            }

            fn neutral(op: Op) -> Self {
                match op {
                    Op::Prod => 1,
                    Op::Min => Self::MAX,
                    Op::Max => Self::MIN,
                    Op::And => !0,
                    _ => 0,
                }
            }
        }
    )*};
}
integers!(u8, u16, u32, u64, u128, usize, i8, i16, i32, i64, i128, isize);

/// A number whose size varies enough that the order of a sum shows in its last bits.
pub fn real(op: Op, random: &mut Random) -> f64 {
    let fraction = 1.0 + (random.next() >> 12) as f64 / (1_u64 << 52) as f64;
    let scale = if op == Op::Prod { 0.68 } else { f64::from(1 << random.below(8)) / 16.0 };
    fraction * scale * random.pick(&[1.0, -1.0])
}

macro_rules! floats {
    ($($type:ty: $nan:literal, $round:expr $(, in $wide:ty)?);*) => {$(
        impl Serial for $type {
            const OPERATORS: &[Op] = &[Op::Sum, Op::Prod, Op::Min, Op::Max];
            const EVERY_OPERATOR: &[Op] = &[Op::Sum, Op::Prod, Op::Min, Op::Max, Op::Avg];

            fn average(sum: &[u8], ranks: usize) -> Self {
                let quotient = match sum.len() {
                    4 => f64::from(pod_read_unaligned::<f32>(sum) / ranks as f32),
                    _ => pod_read_unaligned::<f64>(sum) / ranks as f64,
                };
                $(if !quotient.is_nan() {
                    return Self::from_f32(quotient as $wide);
                })?
                if quotient.is_nan() { Self::from_bits($nan) } else { $round(quotient) }
            }

            $(fn widen(self) -> Vec<u8> {
                <$wide>::from(self).widen()
            }

            fn accumulate(op: Op, left: &mut [u8], right: &[u8]) {
                <$wide>::accumulate(op, left, right);
            }

            fn narrow(partial: &[u8]) -> Self {
                Self::from_f32(<$wide>::narrow(partial))
            })?

            fn draw(op: Op, random: &mut Random) -> Self {
                match random.below(200) {
                    0 => -Self::from_bits($nan + 5),
                    1 => $round(random.pick(&[f64::INFINITY, f64::NEG_INFINITY])),
                    2 | 3 => $round(random.pick(&[0.0, -0.0])),
                    _ => $round(real(op, random)),
                }
            }

            fn apply(op: Op, left: Self, right: Self) -> Self {
                let result = match op {
                    Op::Sum => left + right,
                    Op::Prod => left * right,
                    _ if left.is_nan() || right.is_nan() => Self::NAN,
                    Op::Min => std::cmp::min_by(left, right, Self::total_cmp),
                    _ => std::cmp::max_by(left, right, Self::total_cmp),
                };
                if result.is_nan() { Self::from_bits($nan) } else { result }
            }

            fn neutral(op: Op) -> Self {
                $round(match op {
                    Op::Sum => 0.0,
                    Op::Prod => 1.0,
                    Op::Min => f64::INFINITY,
                    _ => f64::NEG_INFINITY,
                })
            }
        }
    )*};
}
floats! {
    f16: 0x7e00, f16::from_f64, in f32;
    bf16: 0x7fc0, bf16::from_f64, in f32;
    f32: 0x7fc0_0000, |value: f64| value as f32;
    f64: 0x7ff8_0000_0000_0000, |value: f64| value
}

macro_rules! complex {
    ($($part:ty),*) => {$(
        impl Serial for Complex<$part> {
            const OPERATORS: &[Op] = &[Op::Sum, Op::Prod];
            const EVERY_OPERATOR: &[Op] = &[Op::Sum, Op::Prod, Op::Avg];

            fn average(sum: &[u8], ranks: usize) -> Self {
                let (re, im) = sum.split_at(size_of::<$part>());
                Self::new(Serial::average(re, ranks), Serial::average(im, ranks))
            }

            fn draw(op: Op, random: &mut Random) -> Self {
                Self::new(Serial::draw(op, random), Serial::draw(op, random))
            }

            fn apply(op: Op, left: Self, right: Self) -> Self {
                let result = if op == Op::Sum { left + right } else { left * right };
                // The greater of a part and itself is that part, with a NaN made canonical.
                let settle = |part| Serial::apply(Op::Max, part, part);
                Self::new(settle(result.re), settle(result.im))
            }

            fn neutral(op: Op) -> Self {
                Self::new(Serial::neutral(op), 0.0)
            }
        }
    )*};
}
complex!(f32, f64);

impl<T: Serial + Ordered> Serial for Indexed<T> {
    const OPERATORS: &[Op] = &[Op::Min, Op::Max];

    fn draw(op: Op, random: &mut Random) -> Self {
        // Few values, so that ties are common. Read as floats, all ones are a NaN.
        let byte = random.pick(&[0x00, 0x3c, 0x3c, 0x41, 0xc1, 0xc1, 0xff]);
        let value = match random.below(4) {
            0 => T::draw(op, random),
            _ => pod_read_unaligned(&[byte; 16][..size_of::<T>()]),
        };
        Self::new(value, random.next() as usize)
    }

    fn apply(op: Op, left: Self, right: Self) -> Self {
        let value = T::apply(op, left.value(), right.value());
        let holds_it = |pair: &Self| {
            bytemuck::bytes_of(&T::apply(op, pair.value(), pair.value())) == bytemuck::bytes_of(&value)
        };
        Self::new(value, [left, right].into_iter().filter(holds_it).map(Self::index).min().unwrap())
    }

    fn neutral(op: Op) -> Self {
        Self::new(T::neutral(op), usize::MAX)
    }
}
