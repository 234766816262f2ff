//! The BLAS that is built in: `matrixmultiply`'s products, and plain loops for the rest.

use std::num::NonZero;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use comm_core::internal::without_signals;
use comm_core::{Complex, Result};
use comm_gpu::internal::Address;
use matrixmultiply::CGemmOption::Standard;
use num_complex::ComplexFloat;

use super::{Backend, HostBlas, Library, Product, Routine};
use crate::element::{Convert, Kind};
use crate::view::{Op, Operand};
use crate::{Number, zeroed};

/// The multiplications that take about ten times as long as starting a thread.
const WORK_PER_THREAD: usize = 1 << 23;

pub(super) struct Rust {
    library: Library,
    threads: AtomicUsize,
}

pub(super) static RUST: LazyLock<Rust> = LazyLock::new(|| Rust {
    library: Library {
        backend: Backend::Rust,
        version: Some(env!("CARGO_PKG_VERSION").to_owned()),
        path: None,
        integer_bits: 64,
    },
    threads: thread::available_parallelism().map_or(1, NonZero::get).into(),
});

impl HostBlas for Rust {
    fn library(&self) -> &Library {
        &self.library
    }

    fn threads(&self) -> Option<usize> {
        Some(self.threads.load(Relaxed))
    }

    fn set_threads(&self, threads: usize, _is_share: bool) {
        self.threads.store(threads, Relaxed);
    }

    unsafe fn run(&self, kind: Kind, routine: Routine) -> Result<()> {
        let run = [run::<f32>, run::<f64>, run::<Complex<f32>>, run::<Complex<f64>>][kind as usize];
        // SAFETY: the caller vouches for the addresses.
        unsafe { run(routine, self.threads.load(Relaxed)) }
    }
}

trait Float: Number + ComplexFloat<Real: Number + Into<f64>> {
    /// # Safety
    ///
    /// It is one valid product, and nothing in it is conjugated.
    unsafe fn multiply(product: Product);
}

macro_rules! floats {
    ($($type:ty: $gemm:ident($($option:ident),*);)*) => {$(
        impl Float for $type {
            unsafe fn multiply(Product { alpha, a, b, beta, c, depth }: Product) {
                let [(a_row, a_column), (b_row, b_column), (c_row, c_column)] = [a, b, c].map(steps);
                // SAFETY: the caller vouches for the matrices, and `Complex` is an array of its two parts.
                unsafe {
                    matrixmultiply::$gemm(
                        $($option,)* c.inner, depth, c.lines,
                        read(alpha), a.pointer(), a_row, a_column, b.pointer(), b_row, b_column,
                        read(beta), c.pointer(), c_row, c_column,
                    )
                }
            }
        }
    )*};
}

floats! {
    f32: sgemm();
    f64: dgemm();
    Complex<f32>: cgemm(Standard, Standard);
    Complex<f64>: zgemm(Standard, Standard);
}

/// The elements from one row to the next, and from one column to the next, after its operation.
fn steps(matrix: Operand) -> (isize, isize) {
    let leading = matrix.leading as isize;
    if matches!(matrix.op, Op::Plain | Op::Conjugate) { (1, leading) } else { (leading, 1) }
}

/// # Safety
///
/// There is a `T` at the address.
unsafe fn read<T>(at: Address) -> T {
    // SAFETY: the caller vouches for it.
    unsafe { (at as *const T).read() }
}

/// # Safety
///
/// As for [`HostBlas::run`].
unsafe fn run<T: Float>(routine: Routine, threads: usize) -> Result<()> {
    let zero = T::zeroed();
    // SAFETY: every index is within its operand, and the one output overlaps nothing that is read.
    unsafe {
        let places = |x: Operand| (0..x.lines).map(move |at| x.pointer::<T>().add(at * x.leading));
        let values = |x| places(x).map(|at| *at);
        let line =
            |a: Operand, at: usize| std::slice::from_raw_parts(a.pointer::<T>().add(at * a.leading), a.inner);
        let write_real =
            |at: Address, real| *(at as *mut <T as Number>::Real) = Convert::blas_from_real(real);
        match routine {
            Routine::Copy { x, y } => values(x).zip(places(y)).for_each(|(x, y)| *y = x),
            Routine::Scal { alpha, x } => places(x).for_each(|x| *x = read::<T>(alpha) * *x),
            Routine::Axpy { alpha, .. } if read::<T>(alpha) == zero => {}
            Routine::Axpy { alpha, x, y } => {
                let alpha = read::<T>(alpha);
                values(x).zip(places(y)).for_each(|(x, y)| *y = alpha * x + *y);
            }
            Routine::Dot { x, y, conjugates, result } => {
                *(result as *mut T) = dot(values(x), values(y), conjugates)
            }
            Routine::Nrm2 { x, result } => {
                write_real(result, norm(|| values(x).flat_map(|x| [x.re().into(), x.im().into()])))
            }
            Routine::Asum { x, result } => write_real(result, values(x).map(|x| x.l1_norm().into()).sum()),
            Routine::Iamax { x, result } => {
                let sizes = (1..).zip(values(x).map(|x| x.l1_norm()));
                let largest = sizes.reduce(|best, next| if next.1 > best.1 { next } else { best });
                *(result as *mut u64) = largest.map_or(0, |(index, _)| index);
            }
            Routine::Gemv(Product { alpha, a, b: x, beta, c: y, .. }) => {
                let (alpha, beta) = (read::<T>(alpha), read::<T>(beta));
                places(y).for_each(|y| *y = if beta == zero { zero } else { beta * *y });
                match a.op {
                    _ if alpha == zero => {}
                    Op::Plain => values(x).enumerate().for_each(|(at, x)| {
                        let factor = alpha * x;
                        line(a, at).iter().zip(places(y)).for_each(|(&a, y)| *y = factor * a + *y)
                    }),
                    op => places(y).enumerate().for_each(|(at, y)| {
                        *y = alpha * dot(line(a, at).iter().copied(), values(x), op == Op::Adjoint) + *y
                    }),
                }
            }
            Routine::Gemm(mut product) => {
                // As in BLAS, the factors are then not read.
                if read::<T>(product.alpha) == zero {
                    product.depth = 0;
                }
                let _copies = conjugate(T::BLAS_KIND, &mut product, &[Op::Adjoint, Op::Conjugate])?;
                product.each().for_each(|product| share_out::<T>(product, threads));
            }
        }
    }
    Ok(())
}

/// Adds in blocks, so that the error of a long sum grows slowly.
fn dot<T: Float>(x: impl Iterator<Item = T>, y: impl Iterator<Item = T>, conjugates: bool) -> T {
    let mut terms = x.zip(y).map(|(x, y)| if conjugates { x.conj() * y } else { x * y });
    let blocks = std::iter::from_fn(|| terms.by_ref().take(1024).reduce(|sum, term| sum + term));
    blocks.fold(T::zeroed(), |sum, block| sum + block)
}

/// The root of the sum of squares, with no overflow or underflow on the way.
fn norm<I: Iterator<Item = f64>>(parts: impl Fn() -> I) -> f64 {
    let scaled = |scale: f64| parts().map(|part| (part / scale) * (part / scale)).sum::<f64>().sqrt() * scale;
    let plain = scaled(1.0);
    if (1e-140..f64::INFINITY).contains(&plain) {
        return plain;
    }
    let largest = parts().fold(0.0, |largest: f64, part| largest.max(part.abs()));
    if largest == 0.0 || largest.is_infinite() { plain } else { scaled(largest) }
}

/// Cuts the longer side of the output between threads.
///
/// # Safety
///
/// As for [`Float::multiply`].
unsafe fn share_out<T: Float>(whole: Product, threads: usize) {
    let Product { a, b, c, depth, .. } = whole;
    let len = c.inner.max(c.lines);
    let threads = threads.min((c.inner * c.lines).saturating_mul(depth) / WORK_PER_THREAD);
    if threads <= 1 {
        // SAFETY: the caller vouches for it.
        return unsafe { T::multiply(whole) };
    }
    let share = len.div_ceil(threads).next_multiple_of(16);
    let work = move |first: usize| {
        let skip = |of: Operand, step: isize| Operand {
            start: of.start + (first * step as usize * of.size) as u64,
            ..of
        };
        let len = share.min(len - first);
        let part = match c.inner > c.lines {
            true => Product { a: skip(a, steps(a).0), c: Operand { inner: len, ..skip(c, 1) }, ..whole },
            false => {
                Product { b: skip(b, steps(b).1), c: Operand { lines: len, ..skip(c, steps(c).1) }, ..whole }
            }
        };
        // SAFETY: the parts lie within the whole, and no two have an element of the output in common.
        unsafe { T::multiply(part) }
    };
    thread::scope(|scope| {
        let start = |&first: &usize| thread::Builder::new().spawn_scoped(scope, move || work(first));
        // This thread does the first part, and any for which the system has no thread.
        let left: Vec<_> = without_signals(|| {
            (0..len).step_by(share).filter(|first| *first == 0 || start(first).is_err()).collect()
        });
        left.into_iter().for_each(work);
    });
}

/// Replaces each factor that has one of `ops` by a conjugated copy, which lives as long as the result.
///
/// # Safety
///
/// The factors are valid on the host.
pub(super) unsafe fn conjugate(kind: Kind, product: &mut Product, ops: &[Op]) -> Result<Vec<Vec<u64>>> {
    let mut copies = Vec::new();
    for factor in [&mut product.a, &mut product.b].into_iter().filter(|factor| ops.contains(&factor.op)) {
        let mut words = zeroed::<u64>(factor.dense_bytes() / 8)?;
        let line_words = factor.inner * factor.size / 8;
        for (at, line) in words.chunks_mut(line_words).enumerate() {
            let start = factor.nth(at / factor.lines).pointer::<u8>();
            let bytes = bytemuck::cast_slice_mut::<_, u8>(line);
            // SAFETY: that is one line of the factor.
            bytes.copy_from_slice(unsafe {
                std::slice::from_raw_parts(
                    start.add(at % factor.lines * factor.leading * factor.size),
                    bytes.len(),
                )
            });
        }
        fn in_place<T: Float>(words: &mut [u64]) {
            bytemuck::cast_slice_mut::<_, T>(words).iter_mut().for_each(|element| *element = element.conj());
        }
        (if kind == Kind::Complex32 { in_place::<Complex<f32>> } else { in_place::<Complex<f64>> })(
            &mut words,
        );
        let (op, dense) = (factor.op, factor.dense_at(words.as_ptr() as Address));
        *factor = Operand {
            op: if op == Op::Adjoint { Op::Transpose } else { Op::Plain },
            step: if factor.step == 0 { 0 } else { dense.step },
            ..dense
        };
        copies.push(words);
    }
    Ok(copies)
}
