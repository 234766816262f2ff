//! The bindings against the real headers and libraries that `cargo xtask gpu-check` names.

use std::mem::offset_of;

use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Error};
use comm_test::bindings::{assert_exported, has_type, named, prove, sizes};

use super::raw::*;

const PRELUDE: &str = "
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#ifndef hipDeviceMallocUncached
#define hipDeviceMallocUncached 0
#endif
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
    conditions.extend(sizes!(hipPointer_attribute, hipStreamCaptureMode, hipStreamCaptureStatus));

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
        format!(
            "HIP_VERSION < {FIRST_WITH_UNCACHED} || hipDeviceMallocUncached == {hipDeviceMallocUncached}"
        ),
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

#[test]
fn the_files_of_hip_7_have_every_symbol() {
    let Some(folder) = named("XTASK_HIP_7_LIBRARIES") else { return };
    let properties = Version::of(7).unwrap().get_properties.to_str().unwrap();
    let calls = SIGNATURES.iter().map(|signature| signature.0);
    assert_exported(&folder.join("libamdhip64.so.7"), calls.chain([properties]));
    let compiler =
        "CreateProgram CompileProgram DestroyProgram GetCode GetCodeSize GetProgramLog GetProgramLogSize";
    assert_exported(&folder.join("libhiprtc.so.7"), compiler.split(' ').map(|name| format!("hiprtc{name}")));
}

#[cfg(not(feature = "link-hip"))]
#[test]
fn each_way_to_lack_a_runtime_has_its_own_error() {
    let folder = tempfile::tempdir().unwrap();
    // Every call of this library but one finds no device.
    let failure = |version: i32, lacks: &str| {
        let names = SIGNATURES.iter().map(|signature| signature.0).chain(["hipGetDeviceProperties"]);
        let names = names.filter(|&name| name != lacks && name != "hipRuntimeGetVersion");
        let mut text: String = names.map(|name| format!("int {name}() {{ return 100; }}\n")).collect();
        text += &format!("int hipRuntimeGetVersion(int* version) {{ *version = {version}; return 0; }}\n");
        let [source, library] = ["c", "so"].map(|end| folder.path().join(format!("{version}{lacks}.{end}")));
        std::fs::write(&source, text).unwrap();
        let built =
            std::process::Command::new("cc").args(["-shared", "-o"]).args([&library, &source]).status();
        assert!(built.unwrap().success());
        let error = super::load(&Settings { libhip: Some(library), ..Settings::default() }).unwrap_err();
        (if let Error::Backend { kind, .. } = error { Some(kind) } else { None }, error.to_string())
    };
    let cases = [
        (50_700_000, "hipInit", None, "no usable HIP library"),
        (50_700_000, "hipEventQuery", None, "lacks the symbol hipEventQuery"),
        (70_000_000, "", None, "lacks the symbol hipGetDevicePropertiesR0600"),
        (80_100_000, "", Some(BackendErrorKind::Unsupported), "is HIP 8.1"),
        (50_700_000, "", Some(BackendErrorKind::NotFound), "no device"),
    ];
    for (version, lacks, expected, words) in cases {
        let (kind, message) = failure(version, lacks);
        assert!(kind == expected && message.contains(words), "{kind:?}: {message}");
    }
}
