//! The bindings against the real headers and libraries that `cargo xtask gpu-check` names.

use std::path::Path;

use comm_core::{BackendErrorKind, Error};
use comm_gpu::Vendor;
use comm_test::bindings::{assert_exported, has_type, named, prove};

use super::load::open;
use super::raw::*;

const CUBLAS_PRELUDE: &str = "
#include <cublas_v2.h>
typedef cublasStatus_t Status; typedef cublasHandle_t Handle; typedef cudaStream_t Stream;
typedef cublasOperation_t Operation; typedef cublasPointerMode_t PointerMode;
typedef cublasAtomicsMode_t AtomicsMode; typedef cublasMath_t MathMode;
typedef cudaDataType DataType; typedef cublasComputeType_t ComputeType; typedef cublasGemmAlgo_t Algorithm;
typedef cuComplex C32; typedef cuDoubleComplex C64; typedef long long Stride;
";

const HIPBLAS_PRELUDE: &str = "
#define __HIP_PLATFORM_AMD__
#include <hipblas/hipblas.h>
typedef hipblasStatus_t Status; typedef hipblasHandle_t Handle; typedef hipStream_t Stream;
typedef hipblasOperation_t Operation; typedef hipblasPointerMode_t PointerMode;
typedef hipblasAtomicsMode_t AtomicsMode; typedef hipblasGemmAlgo_t Algorithm; typedef hipblasStride Stride;
#if hipblasVersionMajor < 2
typedef hipblasDatatype_t DataType, ComputeType; typedef int MathMode;
#else
typedef hipDataType DataType; typedef hipblasComputeType_t ComputeType; typedef hipblasMath_t MathMode;
#endif
#if hipblasVersionMajor < 3
typedef hipblasComplex C32; typedef hipblasDoubleComplex C64;
#else
typedef hipComplex C32; typedef hipDoubleComplex C64;
#endif
";

/// That each symbol has its type, for each of the four kinds of element. `rename` may leave a symbol out.
fn signatures(dialect: &Dialect, rename: impl Fn(String) -> Option<String>) -> Vec<String> {
    let kinds = [("float", "float"), ("double", "double"), ("C32", "float"), ("C64", "double")];
    let each = SIGNATURES
        .iter()
        .flat_map(|(names, parameters)| names.iter().zip(kinds).map(move |of| (of, parameters)));
    each.filter_map(|((name, (element, real)), parameters)| {
        let in_c = parameters.iter().map(|&parameter| match parameter {
            "In" => format!("*const {element}"),
            "Out" => format!("*mut {element}"),
            "RealOut" => format!("*mut {real}"),
            "c_longlong" => "long long".to_owned(),
            other => other.to_owned(),
        });
        let in_c: Vec<_> = in_c.collect();
        let symbol = rename(dialect.symbol(name))?;
        // A macro would give the name of another symbol.
        let condition = has_type(&symbol, "Status", &in_c.iter().map(String::as_str).collect::<Vec<_>>());
        Some(format!("{condition} && __builtin_strcmp(SYMBOL({symbol}), {symbol:?}) == 0"))
    })
    .collect()
}

fn check(include: &Path, prelude: &str, dialect: &Dialect, more: &[Constant], mut conditions: Vec<String>) {
    let statuses = dialect.statuses.iter().map(|(status, _)| status);
    let modes = dialect.pointer_modes.iter().chain(&dialect.atomics_modes);
    let constants = dialect.operations.iter().chain(modes).chain(statuses).chain(more);
    conditions.extend(constants.map(|(value, name)| format!("{name} == {value}")));
    conditions.push(format!("{}_STATUS_SUCCESS == 0", dialect.prefix.to_uppercase()));
    let enums = [
        "Status",
        "Operation",
        "PointerMode",
        "AtomicsMode",
        "MathMode",
        "DataType",
        "ComputeType",
        "Algorithm",
    ];
    let sizes = enums.map(|name| (name, 4)).into_iter().chain([
        ("Handle", 8),
        ("Stream", 8),
        ("Stride", 8),
        ("C32", 8),
        ("C64", 16),
    ]);
    conditions.extend(sizes.map(|(name, size)| format!("sizeof({name}) == {size}")));
    prove(
        include,
        &format!("{prelude}#define TEXT(name) #name\n#define SYMBOL(name) TEXT(name)\n"),
        &conditions,
    );
}

fn constants(Halves { types, sums, algorithm }: Halves) -> Vec<Constant> {
    vec![types[0], types[1], sums, algorithm]
}

#[test]
fn the_bindings_match_the_cublas_headers() {
    let Some(include) = named("XTASK_CUBLAS_HEADERS") else { return };
    let mut conditions = signatures(&CUBLAS, Some);
    conditions.push(has_type("cublasGetProperty", "Status", &["libraryPropertyType", "*mut c_int"]));
    let version = VERSION_PARTS.into_iter().zip(["MAJOR_VERSION", "MINOR_VERSION", "PATCH_LEVEL"]).collect();
    let more = [constants(CUBLAS.halves), CUBLAS.math_modes.to_vec(), version].concat();
    check(&include, CUBLAS_PRELUDE, &CUBLAS, &more, conditions);
}

#[test]
fn the_bindings_match_the_hipblas_headers() {
    let Some(include) = named("XTASK_HIPBLAS_HEADERS") else { return };
    // The library is told apart by the same two symbols.
    let header = std::fs::read_to_string(include.join("hipblas/hipblas.h")).unwrap();
    let (has_second, has_math) = (header.contains("BatchedEx_v2("), header.contains("hipblasSetMathMode("));
    let conditions = signatures(&HIPBLAS, |symbol| match &*symbol {
        "hipblasGemmStridedBatchedEx" if has_second => Some(symbol + "_v2"),
        _ => (has_math || !symbol.contains("MathMode")).then_some(symbol),
    });
    let mut more = constants(if has_second || has_math { HIPBLAS.halves } else { EARLY_HIPBLAS_HALVES });
    more.extend(HIPBLAS.math_modes.iter().filter(|_| has_math));
    check(&include, HIPBLAS_PRELUDE, &HIPBLAS, &more, conditions);
}

#[test]
fn the_file_of_rocm_7_has_every_symbol() {
    let Some(folder) = named("XTASK_HIP_7_LIBRARIES") else { return };
    let names = SIGNATURES.iter().flat_map(|(names, _)| names.iter());
    assert_exported(&folder.join("libhipblas.so.3"), names.map(|name| HIPBLAS.symbol(name)));
}

#[test]
fn the_real_cublas_has_every_symbol_and_fails_cleanly_without_a_gpu() {
    let Some(path) = named("XTASK_LIBCUBLAS") else { return };
    let blas = open(Vendor::Cuda, &path).unwrap();
    assert_eq!(blas.calls.missing(), [""; 0]);
    let major = blas.library.version.as_ref().unwrap().split('.').next().unwrap();
    assert!(path.to_str().unwrap().ends_with(&format!(".so.{major}")), "{:?}", blas.library);
    match blas.create() {
        // SAFETY: this machine has a GPU after all, and nothing else knows the handle.
        Ok(handle) => unsafe { blas.destroy(handle) }.unwrap(),
        Err(Error::Backend {
            library: "cuBLAS",
            kind: BackendErrorKind::Unreachable,
            code: 1,
            detail,
            ..
        }) => {
            assert!(detail.contains("CUBLAS_STATUS_NOT_INITIALIZED") && detail.contains("no GPU"), "{detail}")
        }
        Err(error) => panic!("{error:?}"),
    }
}
