//! cuBLAS and hipBLAS.

#[cfg(test)]
mod checks;
mod load;
mod raw;

use std::ffi::c_int;

use comm_core::{BackendErrorKind, Complex, Error, Result};
use comm_gpu::internal::{Address, Allocation, Memory};
use comm_gpu::{Device, Stream};

pub(crate) use self::load::find;
use self::raw::{Calls, Constant, Halves, Status};
pub(crate) use self::raw::{Dialect, Handle};
use super::{Library, Product, Routine};
use crate::element::Kind;
use crate::routines::Cell16;
use crate::view::{Op, Operand};

/// A vendor's library. Its methods need the handle's device to be current.
///
/// # Safety
///
/// The unsafe methods take a handle that `create` gave, and that no other thread is using.
pub(crate) struct GpuBlas {
    pub(crate) library: Library,
    pub(crate) dialect: &'static Dialect,
    calls: Calls,
    halves: Halves,
}

/// One of a handle's modes, whose values count as this crate's enum does.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Mode {
    Pointer,
    Atomics,
    Math,
}

/// Calls a function, with each argument converted to its type.
macro_rules! call {
    ($blas:expr, $function:expr, $($argument:expr),*) => {{
        let function = &$function;
        $blas.check(&function.symbol, (function.found.clone()?)($($argument as _),*))
    }};
}

impl GpuBlas {
    fn check(&self, symbol: &str, Status(code): Status) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let known = self.dialect.statuses.iter().find(|((known, _), _)| *known == code);
        let (name, kind) =
            known.map_or(("a status", BackendErrorKind::Other), |&((_, name), kind)| (name, kind));
        let hint = match kind {
            BackendErrorKind::Unreachable => {
                "; it finds no GPU, no driver that is new enough, or no free memory"
            }
            _ => "",
        };
        let detail = format!("{symbol} of {} failed with {name} ({code}){hint}", self.library);
        Err(Error::backend(self.library.backend.name(), kind, code, detail))
    }

    pub(crate) fn create(&self) -> Result<Handle> {
        let mut handle = 0;
        // SAFETY: it writes one handle.
        unsafe { call!(self, self.calls.create[0], &raw mut handle) }.map(|()| handle)
    }

    pub(crate) unsafe fn destroy(&self, handle: Handle) -> Result<()> {
        // SAFETY: the caller vouches for the handle, and does not use it again.
        unsafe { call!(self, self.calls.destroy[0], handle) }
    }

    /// The stream must last until the handle has another, or is destroyed.
    pub(crate) unsafe fn set_stream(&self, handle: Handle, stream: &Stream) -> Result<()> {
        // SAFETY: the caller vouches for both.
        unsafe { call!(self, self.calls.set_stream[0], handle, stream.raw().0) }
    }

    fn values(&self, mode: Mode) -> &[Constant] {
        match mode {
            Mode::Pointer => &self.dialect.pointer_modes,
            Mode::Atomics => &self.dialect.atomics_modes,
            Mode::Math => &self.dialect.math_modes,
        }
    }

    /// hipBLAS before 2.1 has no math modes, and always computes in the default one.
    fn lacks(&self, mode: Mode) -> bool {
        matches!(mode, Mode::Math) && self.calls.set_math_mode[0].found.is_err()
    }

    pub(crate) unsafe fn set_mode(&self, handle: Handle, mode: Mode, value: usize) -> Result<()> {
        let Calls { set_pointer_mode, set_atomics_mode, set_math_mode, .. } = &self.calls;
        let [set] = [set_pointer_mode, set_atomics_mode, set_math_mode][mode as usize];
        if value == 0 && self.lacks(mode) {
            return Ok(());
        }
        // SAFETY: the caller vouches for the handle.
        unsafe { call!(self, set, handle, self.values(mode)[value].0) }
    }

    pub(crate) unsafe fn mode(&self, handle: Handle, mode: Mode) -> Result<usize> {
        let Calls { get_pointer_mode, get_atomics_mode, get_math_mode, .. } = &self.calls;
        let ([get], mut found) = ([get_pointer_mode, get_atomics_mode, get_math_mode][mode as usize], 0);
        if !self.lacks(mode) {
            // SAFETY: the caller vouches for the handle, and it writes one integer.
            unsafe { call!(self, get, handle, &raw mut found) }?;
        }
        self.values(mode).iter().position(|&(value, _)| value == found).ok_or_else(|| {
            let detail = format!("{} gives the mode {found}, which unicomm does not know", get.symbol);
            Error::backend(self.library.backend.name(), BackendErrorKind::Unsupported, found, detail)
        })
    }

    fn op(&self, op: Op) -> c_int {
        self.dialect.operations[op as usize].0
    }

    /// Every address is valid for elements of that kind until the handle's stream has come to the call.
    #[rustfmt::skip]
    pub(crate) unsafe fn run(&self, handle: Handle, device: &Device, kind: Kind, routine: Routine) -> Result<()> {
        let (calls, at) = (&self.calls, kind as usize);
        // SAFETY: the caller vouches for the addresses, and the sizes have been checked.
        unsafe {
            match routine {
                Routine::Copy { x, y } => {
                    call!(self, calls.copy[at], handle, x.lines, x.start, x.leading, y.start, y.leading)
                }
                Routine::Scal { alpha, x } => call!(self, calls.scal[at], handle, x.lines, alpha, x.start, x.leading),
                Routine::Axpy { alpha, x, y } => {
                    call!(self, calls.axpy[at], handle, x.lines, alpha, x.start, x.leading, y.start, y.leading)
                }
                Routine::Dot { x, y, conjugates, result } => {
                    let dot = if conjugates { &calls.dotc } else { &calls.dot };
                    call!(self, dot[at], handle, x.lines, x.start, x.leading, y.start, y.leading, result)
                }
                Routine::Nrm2 { x, result } => call!(self, calls.nrm2[at], handle, x.lines, x.start, x.leading, result),
                Routine::Asum { x, result } => call!(self, calls.asum[at], handle, x.lines, x.start, x.leading, result),
                Routine::Iamax { x, result } => {
                    call!(self, calls.iamax[at], handle, x.lines, x.start, x.leading, result)
                }
                Routine::Gemv(Product { alpha, a, b: x, beta, c: y, .. }) => call!(
                    self, calls.gemv[at], handle, self.op(a.op), a.inner, a.lines,
                    alpha, a.start, a.leading, x.start, x.leading, beta, y.start, y.leading
                ),
                Routine::Gemm(Product { alpha, mut a, mut b, beta, c, depth }) => {
                    let _copy_of_a = self.conjugate(handle, device, kind, &mut a)?;
                    let _copy_of_b = self.conjugate(handle, device, kind, &mut b)?;
                    let (op_a, op_b, m, n) = (self.op(a.op), self.op(b.op), c.inner, c.lines);
                    if kind.is_half() {
                        let Halves { types, sums, algorithm } = self.halves;
                        let half = types[at - Kind::F16 as usize].0;
                        call!(
                            self, calls.gemm_halves[0], handle, op_a, op_b, m, n, depth,
                            alpha, a.start, half, a.leading, a.step, b.start, half, b.leading, b.step,
                            beta, c.start, half, c.leading, c.step, c.count, sums.0, algorithm.0
                        )
                    } else if c.count == 1 {
                        call!(
                            self, calls.gemm[at], handle, op_a, op_b, m, n, depth,
                            alpha, a.start, a.leading, b.start, b.leading, beta, c.start, c.leading
                        )
                    } else {
                        call!(
                            self, calls.gemm_batched[at], handle, op_a, op_b, m, n, depth,
                            alpha, a.start, a.leading, a.step, b.start, b.leading, b.step,
                            beta, c.start, c.leading, c.step, c.count
                        )
                    }
                }
            }
        }
    }

    /// Replaces a conjugate by the transpose of a copy of the adjoint. The copy outlasts the queued work.
    #[rustfmt::skip]
    unsafe fn conjugate(
        &self, handle: Handle, device: &Device, kind: Kind, of: &mut Operand,
    ) -> Result<Option<Allocation>> {
        if of.op != Op::Conjugate {
            return Ok(None);
        }
        let memory = Allocation::new(device, of.dense_bytes(), Memory::Device)?;
        let copy = Operand { inner: of.lines, lines: of.inner, op: Op::Transpose, ..*of }.dense_at(memory.start());
        let one = match kind {
            Kind::Complex32 => Cell16::of(Complex::<f32>::ONE),
            _ => Cell16::of(Complex::<f64>::ONE),
        };
        let zero = Cell16::default();
        let (one, zero): (Address, Address) = (one.address(), zero.address());
        // SAFETY: the copy has room, a term whose factor is zero is not read, and the two scalars go in host mode.
        unsafe {
            let mode = self.mode(handle, Mode::Pointer)?;
            self.set_mode(handle, Mode::Pointer, 0)?;
            let copied = (0..of.distinct()).try_for_each(|at| call!(
                self, self.calls.geam[kind as usize], handle, self.op(Op::Adjoint), self.op(Op::Plain),
                copy.inner, copy.lines, one, of.nth(at).start, of.leading,
                zero, copy.nth(at).start, copy.leading, copy.nth(at).start, copy.leading
            ));
            self.set_mode(handle, Mode::Pointer, mode).and(copied)?;
        }
        *of = Operand { step: if of.step == 0 { 0 } else { copy.step }, ..copy };
        Ok(Some(memory))
    }
}
