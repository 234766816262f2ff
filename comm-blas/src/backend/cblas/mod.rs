//! A CBLAS on the host, with integers of either width.
//!
//! On x86-64 and aarch64 Linux every integer argument has a register or a stack slot of 8 bytes, of which
//! a 32-bit callee reads the low half. So one signature, with `i64`, serves both widths.

mod load;

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use comm_core::Result;
use comm_core::internal::without_signals;
use comm_gpu::internal::Address;

pub(super) use self::load::find;
use super::{HostBlas, Library, Product, Routine, rust};
use crate::element::Kind;
use crate::view::{Op, Operand};

const COLUMN_MAJOR: c_int = 102;

fn op(matrix: &Operand) -> c_int {
    match matrix.op {
        Op::Plain => 111,
        Op::Transpose => 112,
        Op::Adjoint => 113,
        Op::Conjugate => unreachable!("a conjugate has been replaced by a copy"),
    }
}

/// The routines of one type. `S` is a scalar, which is a pointer if it is complex, and `R` a norm.
#[rustfmt::skip]
struct Table<S, R> {
    copy: unsafe extern "C" fn(i64, Address, i64, Address, i64),
    scal: unsafe extern "C" fn(i64, S, Address, i64),
    axpy: unsafe extern "C" fn(i64, S, Address, i64, Address, i64),
    dot: Dot<R>,
    nrm2: unsafe extern "C" fn(i64, Address, i64) -> R,
    asum: unsafe extern "C" fn(i64, Address, i64) -> R,
    iamax: unsafe extern "C" fn(i64, Address, i64) -> u64,
    gemv: unsafe extern "C" fn(c_int, c_int, i64, i64, S, Address, i64, Address, i64, S, Address, i64),
    gemm: unsafe extern "C" fn(c_int, c_int, c_int, i64, i64, i64, S, Address, i64, Address, i64, S, Address, i64),
}

type Tables = (Table<f32, f32>, Table<f64, f64>, Table<Address, f32>, Table<Address, f64>);

enum Dot<R> {
    Real(unsafe extern "C" fn(i64, Address, i64, Address, i64) -> R),
    /// The plain one, and the one that conjugates.
    Complex([unsafe extern "C" fn(i64, Address, i64, Address, i64, Address); 2]),
}

/// How a library is told its number of threads.
struct Threads {
    get: unsafe extern "C" fn() -> c_int,
    set: unsafe extern "C" fn(i64),
    /// Whether the user has told it, through one of its own variables.
    is_users: bool,
}

pub(super) struct Cblas {
    library: Library,
    tables: Tables,
    threads: Option<Threads>,
    /// The number of threads that was asked for, or 0.
    wanted: AtomicUsize,
    /// Calls share it. A change of the number of threads, which may resize the library's pool, holds it alone.
    turn: RwLock<()>,
    /// OpenBLAS built for one thread gives wrong results if two call it at once.
    is_serial: bool,
}

impl Cblas {
    /// Some builds keep the number for each thread and others for the process, so each thread sets it once.
    fn apply_threads(&self) {
        thread_local!(static APPLIED: Cell<(usize, usize)> = const { Cell::new((0, 0)) });
        let wanted = self.wanted.load(Relaxed);
        let state = (std::ptr::from_ref(self).addr(), wanted);
        // SAFETY: it takes one integer, and nothing of this crate's runs in the library meanwhile.
        unsafe {
            if let Some(threads) =
                self.threads.as_ref().filter(|_| wanted > 0 && APPLIED.replace(state) != state)
            {
                let _alone = self.turn.write().unwrap_or_else(PoisonError::into_inner);
                without_signals(|| (threads.set)(wanted as i64));
            }
        }
    }
}

impl HostBlas for Cblas {
    fn library(&self) -> &Library {
        &self.library
    }

    fn threads(&self) -> Option<usize> {
        self.apply_threads();
        // SAFETY: it gives one integer, which in BLIS is -1 until it has been set.
        self.threads.as_ref().map(|threads| unsafe { (threads.get)() }.max(1) as usize)
    }

    fn set_threads(&self, count: usize, is_share: bool) {
        if !(is_share && self.threads.as_ref().is_some_and(|threads| threads.is_users)) {
            self.wanted.store(count, Relaxed);
        }
    }

    unsafe fn run(&self, kind: Kind, mut routine: Routine) -> Result<()> {
        // On complex numbers, Debian's OpenBLAS 0.3.21 reads one stride past the end of a strided dot's
        // vectors and of a plain gemv's `x`, and faults if nothing is mapped there.
        let is_complex = matches!(kind, Kind::Complex32 | Kind::Complex64);
        let overreads =
            is_complex && matches!(routine, Routine::Dot { x, y, .. } if x.leading != 1 || y.leading != 1);
        // With AVX-512, its `scasum` gives wrong sums for most lengths.
        let miscounts = kind == Kind::Complex32 && matches!(routine, Routine::Asum { .. });
        if overreads || miscounts {
            // SAFETY: the caller vouches for the addresses.
            return unsafe { rust::RUST.run(kind, routine) };
        }
        self.apply_threads();
        let _alone = self.is_serial.then(|| self.turn.write().unwrap_or_else(PoisonError::into_inner));
        let _shared = (!self.is_serial).then(|| self.turn.read().unwrap_or_else(PoisonError::into_inner));
        let mask = u64::MAX >> (64 - self.library.integer_bits);
        // SAFETY: the caller vouches for the addresses.
        unsafe {
            let _copies = match &mut routine {
                Routine::Gemm(product) => rust::conjugate(kind, product, &[Op::Conjugate])?,
                _ => Vec::new(),
            };
            // Some versions clear a complex `y` by multiplying it, which would keep a NaN.
            if let Routine::Gemv(Product { beta, c: y, .. }) = routine
                && is_complex
                && is_zero(kind, beta)
            {
                (0..y.lines)
                    .for_each(|at| y.pointer::<u8>().add(at * y.leading * y.size).write_bytes(0, y.size));
            }
            let _padded = match &mut routine {
                Routine::Gemv(Product { a, b: x, .. }) if is_complex && a.op == Op::Plain => pad(x)?,
                _ => Vec::new(),
            };
            match kind {
                Kind::F32 => self.tables.0.run(routine, |at| *(at as *const f32), mask),
                Kind::F64 => self.tables.1.run(routine, |at| *(at as *const f64), mask),
                Kind::Complex32 => self.tables.2.run(routine, |at| at, mask),
                Kind::Complex64 => self.tables.3.run(routine, |at| at, mask),
                Kind::F16 | Kind::Bf16 => unreachable!("halves are refused on the host"),
            }
        }
        Ok(())
    }
}

/// # Safety
///
/// There is a complex number of that kind at the address.
unsafe fn is_zero(kind: Kind, at: Address) -> bool {
    // SAFETY: the caller vouches for it.
    unsafe {
        if kind == Kind::Complex32 {
            *(at as *const [f32; 2]) == [0.0; 2]
        } else {
            *(at as *const [f64; 2]) == [0.0; 2]
        }
    }
}

/// Points a complex vector at a copy with no gaps and a spare element, and returns that.
///
/// # Safety
///
/// The vector is valid.
unsafe fn pad(x: &mut Operand) -> Result<Vec<u64>> {
    let mut copy = crate::zeroed::<u64>((x.lines + 1) * x.size / size_of::<u64>())?;
    let start = copy.as_mut_ptr().cast::<u8>();
    for at in 0..x.lines {
        // SAFETY: the element is in the vector, and the copy has room for it.
        unsafe {
            start
                .add(at * x.size)
                .copy_from_nonoverlapping(x.pointer::<u8>().add(at * x.leading * x.size), x.size)
        };
    }
    (x.start, x.leading) = (start.expose_provenance() as Address, 1);
    Ok(copy)
}

impl<S, R> Table<S, R> {
    /// `mask` has the bits of the library's integers.
    ///
    /// # Safety
    ///
    /// As for [`HostBlas::run`].
    #[rustfmt::skip]
    unsafe fn run(&self, routine: Routine, scalar: impl Fn(Address) -> S, mask: u64) {
        let (n, ld) = (|of: &Operand| of.lines as i64, |of: &Operand| of.leading as i64);
        // SAFETY: the caller vouches for the addresses, and the sizes have been checked.
        unsafe {
            match &routine {
                Routine::Copy { x, y } => (self.copy)(n(x), x.start, ld(x), y.start, ld(y)),
                Routine::Scal { alpha, x } => (self.scal)(n(x), scalar(*alpha), x.start, ld(x)),
                Routine::Axpy { alpha, x, y } => (self.axpy)(n(x), scalar(*alpha), x.start, ld(x), y.start, ld(y)),
                Routine::Dot { x, y, conjugates, result } => match self.dot {
                    Dot::Real(dot) => *(*result as *mut R) = dot(n(x), x.start, ld(x), y.start, ld(y)),
                    Dot::Complex(dots) => {
                        dots[usize::from(*conjugates)](n(x), x.start, ld(x), y.start, ld(y), *result)
                    }
                },
                Routine::Nrm2 { x, result } => *(*result as *mut R) = (self.nrm2)(n(x), x.start, ld(x)),
                Routine::Asum { x, result } => *(*result as *mut R) = (self.asum)(n(x), x.start, ld(x)),
                Routine::Iamax { x, result } => {
                    *(*result as *mut u64) = ((self.iamax)(n(x), x.start, ld(x)) & mask).wrapping_add(1)
                }
                Routine::Gemv(Product { alpha, a, b: x, beta, c: y, .. }) => (self.gemv)(
                    COLUMN_MAJOR, op(a), a.inner as i64, n(a),
                    scalar(*alpha), a.start, ld(a), x.start, ld(x), scalar(*beta), y.start, ld(y),
                ),
                Routine::Gemm(batch) => batch.each().for_each(|Product { alpha, a, b, beta, c, depth }| (self.gemm)(
                    COLUMN_MAJOR, op(&a), op(&b), c.inner as i64, n(&c), depth as i64,
                    scalar(alpha), a.start, ld(&a), b.start, ld(&b), scalar(beta), c.start, ld(&c),
                )),
            }
        }
    }
}
