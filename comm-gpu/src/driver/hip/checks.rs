//! The bindings against the real headers and libraries that `cargo xtask gpu-check` names.

use std::mem::offset_of;

use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Error};

use super::raw::*;
use crate::checks::{has_type, named, prove, sizes};

const PRELUDE: &str = "
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define SIZE(type, field) sizeof(((type*)0)->field)
#define TEXT(name) #name
#define SYMBOL(name) TEXT(name)
";

#[test]
fn the_bindings_match_the_headers() {
    let Some(include) = named("XTASK_HIP_HEADERS") else { return };
    let mut conditions: Vec<_> =
        CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}u")).collect();
    let properties = ("hipGetDeviceProperties", "hipError_t", &["*mut hipDeviceProp_t", "c_int"][..]);
    let signatures = SIGNATURES.iter().chain([&properties]);
    conditions.extend(signatures.map(|(name, result, parameters)| has_type(name, result, parameters)));
    conditions.extend(sizes!(hipError_t, hipStream_t, hipEvent_t, hipModule_t, hipFunction_t, hipMemcpyKind));
    conditions.extend(sizes!(hipIpcMemHandle_t, hipUUID, hipPointerAttribute_t));

    let header = std::fs::read_to_string(include.join("hip/hip_version.h")).unwrap();
    let major = header
        .lines()
        .find_map(|line| line.strip_prefix("#define HIP_VERSION_MAJOR ")?.parse().ok())
        .unwrap();
    let version = Version::of(major).unwrap();
    let type_field = if major == 5 { "memoryType" } else { "type" };
    conditions.extend([
        format!("HIP_VERSION / 10000000 == {major} && HIP_VERSION / 100000 % 100 == HIP_VERSION_MINOR"),
        format!("hipIpcMemLazyEnablePeerAccess == {}", version.open_flags),
        format!("hipMemoryTypeDevice == {}", version.device_memory),
        format!("__builtin_strcmp(SYMBOL(hipGetDeviceProperties), {:?}) == 0", version.get_properties),
        format!("sizeof(hipDeviceProp_t) <= {}", size_of::<hipDeviceProp_t>()),
    ]);
    let fields = [
        ("hipDeviceProp_t", "multiProcessorCount", version.multiprocessors, 4),
        ("hipDeviceProp_t", "gcnArchName", version.architecture, 256),
        ("hipDeviceProp_t", "hdpMemFlushCntl", version.flush_register, 8),
        ("hipPointerAttribute_t", type_field, offset_of!(hipPointerAttribute_t, memory_type), 4),
        ("hipPointerAttribute_t", "device", offset_of!(hipPointerAttribute_t, device), 4),
    ];
    conditions.extend(fields.map(|(of, field, at, size)| {
        format!("offsetof({of}, {field}) == {at} && SIZE({of}, {field}) == {size}")
    }));
    prove(&include, PRELUDE, &conditions);
}

#[test]
fn the_fabrics_number_matches_its_header() {
    let Some(include) = named("XTASK_HSA_HEADERS") else { return };
    let condition = format!("HSA_AMD_LINK_INFO_TYPE_XGMI == {HSA_AMD_LINK_INFO_TYPE_XGMI}");
    prove(&include, "#include <hsa/hsa_ext_amd.h>", &[condition]);
}

#[test]
fn the_real_runtime_has_every_symbol() {
    let Some(library) = named("XTASK_LIBHIP") else { return };
    let settings =
        Settings { libhip: (!cfg!(feature = "link-hip")).then_some(library), ..Settings::default() };
    match super::load(&settings) {
        Ok(hip) => assert!(hip.devices.iter().all(|device| device.architecture.starts_with("gfx"))),
        Err(Error::Backend { kind: BackendErrorKind::NotFound, detail, .. }) => {
            assert!(detail.contains("no device"))
        }
        Err(error) => panic!("{error}"),
    }
}
