//! The benchmark's bindings against the real headers and library that `cargo xtask gpu-check` names.

#[path = "../benches/gpu/nccl/raw.rs"]
#[expect(unused, reason = "it is the benchmark's, which uses the rest")]
mod raw;

use std::path::Path;

use comm_gpu::internal::{CudaSupport, NCCL};
use comm_test::bindings::{has_type, named, prove, sizes};

use self::raw::*;

fn compare(include: &Path, prelude: &str) {
    let constants = [("ncclSuccess", ncclSuccess), ("ncclFloat32", ncclFloat32), ("ncclMax", ncclMax)];
    let mut conditions: Vec<_> = constants.map(|(name, value)| format!("{name} == {value}")).into();
    conditions.extend(SIGNATURES.iter().map(|(name, parameters)| has_type(name, "ncclResult_t", parameters)));
    conditions.extend(sizes!(ncclResult_t, ncclDataType_t, ncclRedOp_t, ncclComm_t, ncclUniqueId, Stream));
    prove(include, prelude, &conditions);
}

#[test]
fn the_bindings_match_the_nccl_header() {
    let Some(include) = named("XTASK_NCCL_HEADERS") else { return };
    compare(&include, "#include <nccl.h>\ntypedef cudaStream_t Stream;");
}

#[test]
fn the_bindings_match_the_rccl_header() {
    let Some(include) = named("XTASK_RCCL_HEADERS") else { return };
    // The header of halves is C++ alone, and declares nothing that is bound.
    let prelude =
        "#define __HIP_PLATFORM_AMD__\n#define HIP_INCLUDE_HIP_HIP_FP16_H\n#include <rccl/rccl.h>\n";
    compare(&include, &format!("{prelude}typedef hipStream_t Stream;"));
}

#[test]
fn the_real_nccl_has_every_symbol() {
    let Some(path) = named("XTASK_LIBNCCL") else { return };
    let calls =
        Calls::bind(&NCCL.search(Some(&path), CudaSupport::ALL).require("a test needs it").unwrap()).unwrap();
    let mut version = 0;
    // SAFETY: it writes one integer, and needs no device.
    assert_eq!(unsafe { (calls.ncclGetVersion)(&mut version) }, ncclSuccess);
    assert_eq!(version / 10000, 2);
}
