//! C's `long double`, which Rust can neither compute with nor pass by value.

use std::arch::asm;
use std::ffi::c_int;

use bytemuck::{Pod, Zeroable};
use unicomm::{Op, Result, Team};

use crate::collectives::{Operand, Scan};
use crate::contexts::{ContextHandle, DEFAULT};
use crate::failure::Call;
use crate::rma::{self, BLOCK};

/// The 80 bits of the x87 and some padding, or on aarch64 IEEE's 128.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub(crate) struct LongDouble([u64; 2]);

#[cfg(target_arch = "x86_64")]
macro_rules! compute {
    ($left:expr, $right:expr, $instruction:literal, $_function:literal) => {{
        let mut result = LongDouble::zeroed();
        // SAFETY: each pointer is to 16 bytes, and the x87's stack is left empty.
        unsafe {
            asm!("fld tbyte ptr [{}]", "fld tbyte ptr [{}]", $instruction, "fstp tbyte ptr [{}]",
                in(reg) &raw const $left, in(reg) &raw const $right, in(reg) &raw mut result,
                out("st(0)") _, out("st(1)") _, out("st(2)") _, out("st(3)") _,
                out("st(4)") _, out("st(5)") _, out("st(6)") _, out("st(7)") _, options(nostack));
        }
        result
    }};
}

#[cfg(target_arch = "aarch64")]
macro_rules! compute {
    ($left:expr, $right:expr, $_instruction:literal, $function:literal) => {{
        let mut result = LongDouble::zeroed();
        // SAFETY: each pointer is to 16 bytes, and the compiler's helper follows the C ABI, which keeps x20.
        unsafe {
            asm!("ldr q0, [x0]", "ldr q1, [x1]", concat!("bl ", $function), "str q0, [x20]",
                in("x0") &raw const $left, in("x1") &raw const $right, in("x20") &raw mut result,
                clobber_abi("C"));
        }
        result
    }};
}

impl LongDouble {
    /// The bits of the significand, and of the whole number.
    const WIDTHS: (u32, u32) = if cfg!(target_arch = "x86_64") { (64, 80) } else { (112, 128) };

    /// A number that orders values as they are, with -0 below 0, or `None` for a NaN.
    fn order(self) -> Option<i128> {
        let (significand, whole) = Self::WIDTHS;
        let bits = bytemuck::cast::<_, u128>(self.0);
        let magnitude = bits & ((1 << (whole - 1)) - 1);
        // The x87 stores the leading 1.
        let infinity = 0x7fff << significand | u128::from(significand == 64) << 63;
        (magnitude <= infinity)
            .then(|| if bits >> (whole - 1) & 1 == 1 { !magnitude } else { magnitude } as i128)
    }

    fn combine(op: Op, left: Self, right: Self) -> Self {
        match (op, left.order(), right.order()) {
            (Op::Sum, ..) => compute!(left, right, "faddp st(1), st", "__addtf3"),
            (Op::Prod, ..) => compute!(left, right, "fmulp st(1), st", "__multf3"),
            // As for the other floats, a NaN wins.
            (_, None, _) => left,
            (_, Some(first), Some(second)) if (first < second) == (op == Op::Min) => left,
            _ => right,
        }
    }
}

impl Operand for LongDouble {
    fn reduce(team: &Team, data: &mut [Self], op: Op) -> Result<()> {
        // The core cannot compare functions, so this has the PEs compare their operators.
        team.all_reduce::<u8>(&mut [], op)?;
        team.all_reduce_with(data, |left, right| Self::combine(op, left, right))
    }

    fn scan(team: &Team, data: &mut [Self], scan: Scan) -> Result<()> {
        let add = |left, right| Self::combine(Op::Sum, left, right);
        match scan {
            Scan::Inclusive => team.scan_with(data, add),
            Scan::Exclusive => team.exclusive_scan_with(data, Self::zeroed(), add),
        }
    }
}

// What the functions that pass a value call, with the value's address as a last argument.

pub(crate) unsafe extern "C" fn shmem_longdouble_p(dest: *mut u8, pe: c_int, value: *const u8) {
    // SAFETY: the caller's promise.
    unsafe { rma::put::<BLOCK>(dest, value, 16, pe, Call(&"shmem_longdouble_p"), DEFAULT) }
}

pub(crate) unsafe extern "C" fn shmem_ctx_longdouble_p(
    ctx: ContextHandle,
    dest: *mut u8,
    pe: c_int,
    value: *const u8,
) {
    // SAFETY: the caller's promise.
    unsafe { rma::put::<BLOCK>(dest, value, 16, pe, Call(&"shmem_ctx_longdouble_p"), ctx) }
}

pub(crate) unsafe extern "C" fn shmem_longdouble_g(source: *const u8, pe: c_int, value: *mut u8) {
    // SAFETY: the caller's promise.
    unsafe { rma::get::<BLOCK>(value, source, 16, pe, Call(&"shmem_longdouble_g"), DEFAULT) }
}

pub(crate) unsafe extern "C" fn shmem_ctx_longdouble_g(
    ctx: ContextHandle,
    source: *const u8,
    pe: c_int,
    value: *mut u8,
) {
    // SAFETY: the caller's promise.
    unsafe { rma::get::<BLOCK>(value, source, 16, pe, Call(&"shmem_ctx_longdouble_g"), ctx) }
}

/// Defines an exported function that takes or returns a `long double`. Its Rust signature means nothing.
macro_rules! by_value {
    (shmem_longdouble_p as $export:ident) => {
        crate::long_double::by_value!(takes shmem_longdouble_p, $export, "rdx", "x2");
    };
    (shmem_ctx_longdouble_p as $export:ident) => {
        crate::long_double::by_value!(takes shmem_ctx_longdouble_p, $export, "rcx", "x3");
    };
    (shmem_longdouble_g as $export:ident) => {
        crate::long_double::by_value!(returns shmem_longdouble_g, $export, "rdx", "x2");
    };
    (shmem_ctx_longdouble_g as $export:ident) => {
        crate::long_double::by_value!(returns shmem_ctx_longdouble_g, $export, "rcx", "x3");
    };
    // x86-64 passes the value on the stack and returns it on the x87's; aarch64 uses q0 for both.
    (takes $body:ident, $export:ident, $x86:literal, $arm:literal) => {
        crate::long_double::by_value!($body, $export, concat!("lea ", $x86, ", [rsp + 8]\n jmp {}"), $arm);
    };
    (returns $body:ident, $export:ident, $x86:literal, $arm:literal) => {
        crate::long_double::by_value!(
            $body,
            $export,
            concat!("sub rsp, 24\n mov ", $x86, ", rsp\n call {}\n fld tbyte ptr [rsp]\n add rsp, 24\n ret"),
            $arm
        );
    };
    ($body:ident, $export:ident, $x86:expr, $arm:literal) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $export() {
            #[cfg(target_arch = "x86_64")]
            std::arch::naked_asm!($x86, sym crate::long_double::$body);
            #[cfg(target_arch = "aarch64")]
            std::arch::naked_asm!(
                "stp x29, x30, [sp, #-32]!",
                "str q0, [sp, #16]",
                concat!("add ", $arm, ", sp, #16"),
                "bl {}",
                "ldr q0, [sp, #16]",
                "ldp x29, x30, [sp], #32",
                "ret",
                sym crate::long_double::$body
            );
        }
    };
}
pub(crate) use by_value;
