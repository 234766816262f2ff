//! The bindings to NCCL against the real headers and library that `cargo xtask gpu-check` names.

use std::mem::offset_of;
use std::path::Path;

use comm_gpu::internal::nccl::Nccl;
use comm_gpu::internal::nccl::raw::*;
use comm_gpu::internal::{CudaSupport, NCCL, RawStream};
use comm_test::bindings::{has_type, named, prove, sizes};

fn compare(include: &Path, prelude: &str) {
    macro_rules! fields {
        ($($field:ident),*) => { [$((stringify!($field), offset_of!(ncclConfig_t, $field))),*] };
    }
    let fields = fields!(size, magic, version, blocking, cgaClusterSize, minCTAs, maxCTAs, netName);
    let mut conditions = Vec::from_iter(CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")));
    conditions.extend(SIGNATURES.iter().map(|(name, result, parameters)| has_type(name, result, parameters)));
    conditions.extend(sizes!(ncclResult_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, ncclUniqueId, RawStream));
    conditions.extend(fields.map(|(name, offset)| format!("offsetof(ncclConfig_t, {name}) == {offset}")));
    let config = ncclConfig_t::new(false);
    conditions.push(format!("offsetof(ncclConfig_t, splitShare) == {}", config.size));
    conditions.push(format!("NCCL_VERSION(2, 17, 0) == {}", config.version));
    conditions.push(format!("MAGIC(NCCL_CONFIG_INITIALIZER) == {}", config.magic));
    // The initializer is `{ size, magic, ... }`, whose second item a macro can pick.
    let pick = "#include <limits.h>\n#define PICK(size, magic, ...) magic\n#define MAGIC(list) PICK(list)\n";
    prove(include, &format!("{pick}{prelude}"), &conditions);
}

#[test]
fn the_bindings_match_the_nccl_header() {
    let Some(include) = named("XTASK_NCCL_HEADERS") else { return };
    compare(&include, "#include <nccl.h>\ntypedef cudaStream_t RawStream;");
}

#[test]
fn the_bindings_match_the_rccl_header() {
    let Some(include) = named("XTASK_RCCL_HEADERS") else { return };
    // The header of halves is C++ alone, and declares nothing that is bound.
    let prelude =
        "#define __HIP_PLATFORM_AMD__\n#define HIP_INCLUDE_HIP_HIP_FP16_H\n#include <rccl/rccl.h>\n";
    compare(&include, &format!("{prelude}typedef hipStream_t RawStream;"));
}

/// These are the calls that need no device and open no socket.
#[test]
fn the_real_nccl_has_every_symbol_and_its_statuses_become_errors() {
    let Some(path) = named("XTASK_LIBNCCL") else { return };
    let nccl = Nccl::bind("NCCL", NCCL.search(Some(&path), CudaSupport::ALL)).unwrap();
    assert!(nccl.to_string().starts_with("NCCL 2."), "{nccl}");
    // SAFETY: they take no argument.
    let [start, end, stray_end] =
        unsafe { [(nccl.calls.ncclGroupStart)(), (nccl.calls.ncclGroupEnd)(), (nccl.calls.ncclGroupEnd)()] };
    assert_eq!([start, end], [ncclSuccess; 2]);
    let error = nccl.is_done("ncclGroupEnd", stray_end).unwrap_err().to_string();
    assert!(error.contains("invalid usage"), "{error}");
}
