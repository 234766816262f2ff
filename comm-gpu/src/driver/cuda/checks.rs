//! The bindings against the real header and stub library that `cargo xtask gpu-check` names.

use std::mem::offset_of;

use comm_core::internal::Settings;
use comm_test::bindings::{has_type, named, prove, sizes};
use cudarc::driver::sys::CUdevice_P2PAttribute::*;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUevent_flags::*;
use cudarc::driver::sys::CUipcMem_flags::*;
use cudarc::driver::sys::CUmemorytype::*;
use cudarc::driver::sys::CUpointer_attribute::*;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::sys::CUstream_flags::*;
use cudarc::driver::sys::CUstreamCaptureMode::*;
use cudarc::driver::sys::CUstreamCaptureStatus::*;
use cudarc::driver::sys::CUstreamWaitValue_flags::*;
use cudarc::driver::sys::*;

use super::raw::SIGNATURES;

macro_rules! constants {
    ($($name:ident)*) => { [$((stringify!($name), $name as u32)),*] };
}

const CONSTANTS: &[(&str, u32)] = &constants![
    CUDA_ERROR_INVALID_HANDLE CUDA_ERROR_INVALID_PTX CUDA_ERROR_INVALID_VALUE
    CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES CUDA_ERROR_NOT_FOUND CUDA_ERROR_NOT_PERMITTED CUDA_ERROR_NOT_READY
    CUDA_ERROR_NOT_SUPPORTED CUDA_ERROR_NO_BINARY_FOR_GPU CUDA_ERROR_NO_DEVICE CUDA_ERROR_OUT_OF_MEMORY
    CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED CUDA_ERROR_PEER_ACCESS_UNSUPPORTED CUDA_ERROR_STUB_LIBRARY
    CUDA_ERROR_TOO_MANY_PEERS CUDA_ERROR_UNSUPPORTED_PTX_VERSION CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT
    CU_DEVICE_P2P_ATTRIBUTE_ACCESS_SUPPORTED CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    CU_EVENT_DISABLE_TIMING CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS CU_MEMHOSTALLOC_DEVICEMAP
    CU_MEMHOSTALLOC_PORTABLE CU_MEMORYTYPE_DEVICE CU_MEMORYTYPE_UNIFIED CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE CU_POINTER_ATTRIBUTE_RANGE_SIZE CU_POINTER_ATTRIBUTE_RANGE_START_ADDR
    CU_STREAM_NON_BLOCKING CU_STREAM_WAIT_VALUE_GEQ CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
    CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS CU_DEVICE_ATTRIBUTE_MAX_PITCH
    CU_STREAM_CAPTURE_MODE_RELAXED CU_STREAM_CAPTURE_STATUS_NONE CU_STREAM_CAPTURE_STATUS_ACTIVE
    CU_POINTER_ATTRIBUTE_BUFFER_ID
];

#[test]
fn every_constant_in_use_is_listed() {
    let source = [include_str!("mod.rs"), include_str!("load.rs"), include_str!("raw.rs")].concat();
    let words = source.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    for word in words.filter(|word| word.starts_with("CU_") || word.starts_with("CUDA_ERROR_")) {
        assert!(CONSTANTS.iter().any(|&(name, _)| name == word), "add {word} to the list in this file");
    }
}

#[test]
fn the_bindings_match_the_header() {
    let Some(include) = named("XTASK_CUDA_HEADERS") else { return };
    let mut conditions: Vec<_> = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    conditions.extend(SIGNATURES.iter().map(|(name, parameters)| has_type(name, "CUresult", parameters)));
    conditions.extend(sizes!(CUresult, CUdevice, CUdeviceptr, CUuuid, CUipcMemHandle, CUDA_MEMCPY3D));
    conditions.extend(sizes!(CUstreamCaptureMode, CUstreamCaptureStatus));
    macro_rules! offsets {
        ($($field:ident)*) => {
            [$(format!("offsetof(CUDA_MEMCPY3D, {}) == {}", stringify!($field), offset_of!(CUDA_MEMCPY3D, $field))),*]
        };
    }
    conditions
        .extend(offsets![srcXInBytes srcY srcMemoryType srcHost srcDevice srcArray srcPitch WidthInBytes]);
    conditions.extend(offsets![dstXInBytes dstY dstMemoryType dstHost dstDevice dstArray dstPitch Height]);
    conditions.extend(offsets![srcZ srcLOD reserved0 srcHeight dstZ dstLOD reserved1 dstHeight Depth]);
    // CUDA 13 declares the versions of calls that it has replaced, and still exports, only on request.
    prove(&include, "#define __CUDA_API_VERSION_INTERNAL\n#include <cuda.h>", &conditions);
}

/// The stub exports what the driver does, and is found out only after every symbol has been bound.
#[test]
fn the_toolkits_stub_has_every_symbol_and_is_refused() {
    let Some(stub) = named("XTASK_LIBCUDA") else { return };
    let settings = Settings { libcuda: Some(stub), ..Settings::default() };
    let error = super::load(&settings).unwrap_err().to_string();
    assert!(error.contains("stub for the linker"), "{error}");
}
