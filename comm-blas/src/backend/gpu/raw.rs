//! The calls and constants of cuBLAS and hipBLAS, which differ only in names and numbers.

use std::ffi::{CString, c_int, c_longlong, c_void};

use comm_backend::Library;
use comm_core::BackendErrorKind::{self, *};
use comm_core::Result;
use comm_gpu::Vendor;

use crate::backend::Backend;

/// A `cublasStatus_t` or `hipblasStatus_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Status(pub(super) c_int);

// The header check gives each of these names its C type, for each vendor and element.
pub(crate) type Handle = usize;
type Stream = usize;
type Operation = c_int;
type PointerMode = c_int;
type AtomicsMode = c_int;
type MathMode = c_int;
type DataType = c_int;
type ComputeType = c_int;
type Algorithm = c_int;
type Stride = i64;
type In = *const c_void;
type Out = *mut c_void;
type RealOut = *mut c_void;

/// A value of a C enum, and its name there.
pub(super) type Constant = (c_int, &'static str);

/// What one vendor calls things.
pub(crate) struct Dialect {
    pub(crate) backend: Backend,
    /// What the tracker calls its handles.
    pub(crate) handle: &'static str,
    pub(super) prefix: &'static str,
    /// What follows the names that the first cuBLAS had with other signatures.
    pub(super) suffix: &'static str,
    /// Plain, transpose and adjoint.
    pub(super) operations: [Constant; 3],
    /// These three are in the order of this crate's enums.
    pub(super) pointer_modes: [Constant; 2],
    pub(super) atomics_modes: [Constant; 2],
    pub(super) math_modes: [Constant; 3],
    pub(super) halves: Halves,
    pub(super) statuses: &'static [(Constant, BackendErrorKind)],
}

/// What a product of halves is told.
#[derive(Clone, Copy)]
pub(super) struct Halves {
    /// `f16` and `bf16`.
    pub(super) types: [Constant; 2],
    pub(super) sums: Constant,
    pub(super) algorithm: Constant,
}

pub(super) static CUBLAS: Dialect = Dialect {
    backend: Backend::Cublas,
    handle: "cuBLAS handle",
    prefix: "cublas",
    suffix: "_v2",
    operations: [(0, "CUBLAS_OP_N"), (1, "CUBLAS_OP_T"), (2, "CUBLAS_OP_C")],
    pointer_modes: [(0, "CUBLAS_POINTER_MODE_HOST"), (1, "CUBLAS_POINTER_MODE_DEVICE")],
    atomics_modes: [(0, "CUBLAS_ATOMICS_NOT_ALLOWED"), (1, "CUBLAS_ATOMICS_ALLOWED")],
    math_modes: [(0, "CUBLAS_DEFAULT_MATH"), (2, "CUBLAS_PEDANTIC_MATH"), (3, "CUBLAS_TF32_TENSOR_OP_MATH")],
    halves: Halves {
        types: [(2, "CUDA_R_16F"), (14, "CUDA_R_16BF")],
        sums: (68, "CUBLAS_COMPUTE_32F"),
        algorithm: (-1, "CUBLAS_GEMM_DEFAULT"),
    },
    statuses: &[
        ((1, "CUBLAS_STATUS_NOT_INITIALIZED"), Unreachable),
        ((3, "CUBLAS_STATUS_ALLOC_FAILED"), OutOfResources),
        ((7, "CUBLAS_STATUS_INVALID_VALUE"), InvalidArgument),
        ((8, "CUBLAS_STATUS_ARCH_MISMATCH"), Unsupported),
        ((11, "CUBLAS_STATUS_MAPPING_ERROR"), Other),
        ((13, "CUBLAS_STATUS_EXECUTION_FAILED"), Other),
        ((14, "CUBLAS_STATUS_INTERNAL_ERROR"), Other),
        ((15, "CUBLAS_STATUS_NOT_SUPPORTED"), Unsupported),
        ((16, "CUBLAS_STATUS_LICENSE_ERROR"), PermissionDenied),
    ],
};

pub(super) static HIPBLAS: Dialect = Dialect {
    backend: Backend::Hipblas,
    handle: "hipBLAS handle",
    prefix: "hipblas",
    suffix: "",
    operations: [(111, "HIPBLAS_OP_N"), (112, "HIPBLAS_OP_T"), (113, "HIPBLAS_OP_C")],
    pointer_modes: [(0, "HIPBLAS_POINTER_MODE_HOST"), (1, "HIPBLAS_POINTER_MODE_DEVICE")],
    atomics_modes: [(0, "HIPBLAS_ATOMICS_NOT_ALLOWED"), (1, "HIPBLAS_ATOMICS_ALLOWED")],
    math_modes: [(0, "HIPBLAS_DEFAULT_MATH"), (2, "HIPBLAS_PEDANTIC_MATH"), (1, "HIPBLAS_XF32_XDL_MATH")],
    halves: Halves {
        types: [(2, "HIP_R_16F"), (14, "HIP_R_16BF")],
        sums: (2, "HIPBLAS_COMPUTE_32F"),
        algorithm: (160, "HIPBLAS_GEMM_DEFAULT"),
    },
    statuses: &[
        ((1, "HIPBLAS_STATUS_NOT_INITIALIZED"), Unreachable),
        ((2, "HIPBLAS_STATUS_ALLOC_FAILED"), OutOfResources),
        ((3, "HIPBLAS_STATUS_INVALID_VALUE"), InvalidArgument),
        ((4, "HIPBLAS_STATUS_MAPPING_ERROR"), Other),
        ((5, "HIPBLAS_STATUS_EXECUTION_FAILED"), Other),
        ((6, "HIPBLAS_STATUS_INTERNAL_ERROR"), Other),
        ((7, "HIPBLAS_STATUS_NOT_SUPPORTED"), Unsupported),
        ((8, "HIPBLAS_STATUS_ARCH_MISMATCH"), Unsupported),
        ((9, "HIPBLAS_STATUS_HANDLE_IS_NULLPTR"), InvalidArgument),
        ((10, "HIPBLAS_STATUS_INVALID_ENUM"), InvalidArgument),
        ((11, "HIPBLAS_STATUS_UNKNOWN"), Other),
    ],
};

/// Before version 2, hipBLAS has only its own numbers for types.
pub(super) const EARLY_HIPBLAS_HALVES: Halves = Halves {
    types: [(150, "HIPBLAS_R_16F"), (168, "HIPBLAS_R_16B")],
    sums: (151, "HIPBLAS_R_32F"),
    algorithm: HIPBLAS.halves.algorithm,
};

/// cuBLAS's `MAJOR_VERSION`, `MINOR_VERSION` and `PATCH_LEVEL`, and the call that takes them.
pub(super) const VERSION_PARTS: [c_int; 3] = [0, 1, 2];
pub(super) type GetProperty = unsafe extern "C" fn(c_int, *mut c_int) -> Status;

impl Dialect {
    pub(crate) fn of(vendor: Vendor) -> &'static Self {
        if vendor == Vendor::Hip { &HIPBLAS } else { &CUBLAS }
    }

    /// The symbol of a name in the table, where `*` stands for the suffix.
    pub(super) fn symbol(&self, name: &str) -> String {
        format!("{}{}", self.prefix, name.replace('*', self.suffix))
    }
}

/// A function that the library may lack.
pub(super) struct Function<F> {
    pub(super) symbol: String,
    pub(super) found: Result<F>,
}

impl<F: Copy> Function<F> {
    /// # Safety
    ///
    /// `F` is the type of the symbol.
    pub(super) unsafe fn bind(library: &Library, symbol: String) -> Self {
        let name = CString::new(&*symbol).expect("the names here hold no zero");
        // SAFETY: the caller vouches for the type.
        Self { found: unsafe { library.symbol(&name) }, symbol }
    }
}

macro_rules! calls {
    ($($field:ident [$($name:literal),*] $parameters:tt;)*) => {
        /// Where there are four, they go by [`Kind`](crate::element::Kind).
        pub(super) struct Calls {
            $(pub(super) $field: [Function<calls!(@type $parameters)>; [$($name),*].len()],)*
        }

        #[cfg(test)]
        pub(super) const SIGNATURES: &[(&[&str], &[&str])] = &[$((&[$($name),*], calls!(@text $parameters))),*];

        impl Calls {
            pub(super) fn bind(library: &Library, dialect: &Dialect) -> Self {
                // SAFETY: `cargo xtask gpu-check` compares these types with the vendors' headers.
                unsafe { Self { $($field: [$(Function::bind(library, dialect.symbol($name))),*],)* } }
            }

            #[cfg(test)]
            pub(super) fn missing(&self) -> Vec<&str> {
                let mut missing = Vec::new();
                $(missing.extend(self.$field.iter().filter(|it| it.found.is_err()).map(|it| &*it.symbol));)*
                missing
            }
        }
    };
    (@type ($($type:ty),*)) => { unsafe extern "C" fn($($type),*) -> Status };
    (@text ($($type:ty),*)) => { &[$(stringify!($type)),*] };
}

calls! {
    create ["Create*"] (*mut Handle);
    destroy ["Destroy*"] (Handle);
    set_stream ["SetStream*"] (Handle, Stream);
    set_pointer_mode ["SetPointerMode*"] (Handle, PointerMode);
    get_pointer_mode ["GetPointerMode*"] (Handle, *mut PointerMode);
    set_atomics_mode ["SetAtomicsMode"] (Handle, AtomicsMode);
    get_atomics_mode ["GetAtomicsMode"] (Handle, *mut AtomicsMode);
    set_math_mode ["SetMathMode"] (Handle, MathMode);
    get_math_mode ["GetMathMode"] (Handle, *mut MathMode);
    copy ["Scopy*", "Dcopy*", "Ccopy*", "Zcopy*"] (Handle, c_int, In, c_int, Out, c_int);
    scal ["Sscal*", "Dscal*", "Cscal*", "Zscal*"] (Handle, c_int, In, Out, c_int);
    axpy ["Saxpy*", "Daxpy*", "Caxpy*", "Zaxpy*"] (Handle, c_int, In, In, c_int, Out, c_int);
    dot ["Sdot*", "Ddot*", "Cdotu*", "Zdotu*"] (Handle, c_int, In, c_int, In, c_int, Out);
    dotc ["Sdot*", "Ddot*", "Cdotc*", "Zdotc*"] (Handle, c_int, In, c_int, In, c_int, Out);
    nrm2 ["Snrm2*", "Dnrm2*", "Scnrm2*", "Dznrm2*"] (Handle, c_int, In, c_int, RealOut);
    asum ["Sasum*", "Dasum*", "Scasum*", "Dzasum*"] (Handle, c_int, In, c_int, RealOut);
    iamax ["Isamax*", "Idamax*", "Icamax*", "Izamax*"] (Handle, c_int, In, c_int, *mut c_int);
    gemv ["Sgemv*", "Dgemv*", "Cgemv*", "Zgemv*"]
        (Handle, Operation, c_int, c_int, In, In, c_int, In, c_int, In, Out, c_int);
    geam ["Sgeam", "Dgeam", "Cgeam", "Zgeam"]
        (Handle, Operation, Operation, c_int, c_int, In, In, c_int, In, In, c_int, Out, c_int);
    gemm ["Sgemm*", "Dgemm*", "Cgemm*", "Zgemm*"]
        (Handle, Operation, Operation, c_int, c_int, c_int, In, In, c_int, In, c_int, In, Out, c_int);
    gemm_batched ["SgemmStridedBatched", "DgemmStridedBatched", "CgemmStridedBatched", "ZgemmStridedBatched"]
        (Handle, Operation, Operation, c_int, c_int, c_int, In,
         In, c_int, c_longlong, In, c_int, c_longlong, In, Out, c_int, c_longlong, c_int);
    gemm_halves ["GemmStridedBatchedEx"]
        (Handle, Operation, Operation, c_int, c_int, c_int, *const c_void,
         *const c_void, DataType, c_int, Stride, *const c_void, DataType, c_int, Stride, *const c_void,
         *mut c_void, DataType, c_int, Stride, c_int, ComputeType, Algorithm);
}
