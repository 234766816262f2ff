//! Finds the CUDA driver, starts it and lists its devices.

use std::ffi::{CStr, c_int};

use comm_backend::{Library, Wanted};
use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Error, Result};
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{CUdevice, CUresult, CUuuid};

use super::Cuda;
use super::raw::{Calls, call};
use crate::driver::DeviceInfo;

static WANTED: Wanted = Wanted {
    name: "CUDA",
    setting: "UNICOMM_LIBCUDA",
    sonames: &["libcuda.so.1"],
    bare_name: "libcuda.so",
    required: &[c"cuInit"],
    elsewhere: Vec::new,
};

pub(crate) fn load(settings: &Settings) -> Result<Cuda> {
    let library = WANTED.search(settings.libcuda.as_deref()).require("NVIDIA GPUs need their driver")?;
    let calls = Calls::bind(&library)?;
    start(&calls, &library)?;
    let (mut version, mut count, mut numbers) = (0, 0, Vec::new());
    // SAFETY: each call writes one integer.
    unsafe {
        call!(calls, cuDriverGetVersion(&mut version))?;
        call!(calls, cuDeviceGetCount(&mut count))?;
        for number in 0..count {
            let mut device = 0;
            call!(calls, cuDeviceGet(&mut device, number))?;
            numbers.push(device);
        }
    }
    if numbers.is_empty() {
        return Err(no_device(&library));
    }
    let devices = numbers.iter().map(|&device| describe(&calls, device)).collect::<Result<_>>()?;
    let max_pitch = numbers.iter().try_fold(usize::MAX, |least, &device| {
        calls.attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH, device).map(|pitch| least.min(pitch as usize))
    })?;
    Ok(Cuda { calls, library, version, numbers, devices, max_pitch, nvrtc: settings.libnvrtc.clone() })
}

fn start(calls: &Calls, library: &Library) -> Result<()> {
    // SAFETY: zero is the only value of its flags.
    let status = unsafe { (calls.cuInit)(0) };
    if status.is(CUresult::CUDA_ERROR_STUB_LIBRARY) {
        let detail = format!(
            "{} is the toolkit's stub for the linker, not a driver; take its directory out of \
             LD_LIBRARY_PATH, or set UNICOMM_LIBCUDA to the driver's libcuda.so.1",
            library.path().display()
        );
        return Err(Error::backend("CUDA", BackendErrorKind::Unsupported, status.0, detail));
    }
    if status.is(CUresult::CUDA_ERROR_NO_DEVICE) {
        return Err(no_device(library));
    }
    calls.check("cuInit", status)
}

fn no_device(library: &Library) -> Error {
    let hint = match std::env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(value) => format!("CUDA_VISIBLE_DEVICES is {value:?}"),
        None => "see what nvidia-smi says".to_owned(),
    };
    let detail = format!("the CUDA driver {} finds no device; {hint}", library.path().display());
    Error::backend("CUDA", BackendErrorKind::NotFound, CUresult::CUDA_ERROR_NO_DEVICE as c_int, detail)
}

fn describe(calls: &Calls, device: CUdevice) -> Result<DeviceInfo> {
    let attribute = |which| calls.attribute(which, device);
    let (mut name, mut uuid, mut memory) = ([0u8; 256], CUuuid { bytes: [0; 16] }, 0);
    // SAFETY: each call writes what it is given, and the name keeps its last zero.
    unsafe {
        call!(calls, cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
        call!(calls, cuDeviceGetUuid_v2(&mut uuid, device))?;
        call!(calls, cuDeviceTotalMem_v2(&mut memory, device))?;
    }
    let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?;
    let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
    Ok(DeviceInfo {
        name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
        uuid: bytemuck::cast(uuid.bytes),
        architecture: format!("sm_{major}{minor}"),
        memory,
        multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
    })
}
