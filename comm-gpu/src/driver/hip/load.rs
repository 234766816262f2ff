//! Finds the HIP runtime, starts it and lists its devices.

use std::ffi::{CStr, c_int};

use comm_backend::Wanted;
use comm_core::internal::Settings;
use comm_core::{BackendErrorKind, Error, Result};

use super::Hip;
use super::raw::*;
use crate::driver::{Address, DeviceInfo, Memory};

static WANTED: Wanted = Wanted {
    name: "HIP",
    setting: "UNICOMM_LIBHIP",
    sonames: &["libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"],
    bare_name: "libamdhip64.so",
    required: &[c"hipInit"],
    elsewhere: || WANTED.under(&["ROCM_PATH", "HIP_PATH"], "/opt/rocm", "lib"),
};

/// The variables that hide devices.
const VISIBILITY: [&str; 3] = ["ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"];

/// The architectures whose peers' writes bypass the host data path cache, as in AMD's own RCCL.
const COHERENT: [&str; 3] = ["gfx90a", "gfx94", "gfx95"];

pub(crate) fn load(settings: &Settings) -> Result<Hip> {
    if cfg!(feature = "link-hip") && settings.libhip.is_some() {
        return Err(Error::setting(
            "UNICOMM_LIBHIP",
            "this program is linked to its HIP, by the feature `link-hip`",
        ));
    }
    let library = WANTED.search(settings.libhip.as_deref()).require("AMD GPUs need ROCm's runtime")?;
    let (calls, mut number) = (Calls::bind(&library)?, 0);
    // SAFETY: it writes one integer, and needs no device.
    calls.check("hipRuntimeGetVersion", unsafe { (calls.hipRuntimeGetVersion)(&mut number) })?;
    let release = (number / 10_000_000, number / 100_000 % 100);
    let version = Version::of(release.0).ok_or_else(|| {
        let (path, (major, minor)) = (library.path().display(), release);
        let detail = format!("{path} is HIP {major}.{minor}; use HIP 5, 6 or 7, whose interfaces are known");
        Error::backend("HIP", BackendErrorKind::Unsupported, number, detail)
    })?;
    // SAFETY: that is its type, and `hipDeviceProp_t` has room for this version's.
    let get_properties = unsafe { library.symbol(version.get_properties) }?;

    let flag_memory = if number >= FIRST_WITH_UNCACHED { Memory::Uncached } else { Memory::FineGrained };
    let mut hip = Hip {
        calls,
        library,
        release,
        version,
        flag_memory,
        devices: Vec::new(),
        flush_registers: Vec::new(),
    };
    for device in 0..hip.count()? {
        let (info, flush_register) = hip.describe(get_properties, device)?;
        hip.devices.push(info);
        hip.flush_registers.push(flush_register);
    }
    Ok(hip)
}

impl Hip {
    fn count(&self) -> Result<c_int> {
        let mut count = 0;
        // SAFETY: zero is the only value of the flags, and the count is one integer.
        let status = match unsafe { (self.calls.hipInit)(0) } {
            // SAFETY: likewise.
            status if status == hipSuccess => unsafe { (self.calls.hipGetDeviceCount)(&mut count) },
            status => status,
        };
        // Without a device, HIP 5 says that the device is invalid.
        if count > 0 || ![hipSuccess, hipErrorNoDevice, hipErrorInvalidDevice].contains(&status) {
            return self.calls.check("hipInit", status).map(|()| count);
        }
        self.calls.forget_failure();
        let hidden =
            VISIBILITY.iter().find_map(|name| Some(format!("{name} is {:?}", std::env::var_os(name)?)));
        let hint =
            hidden.unwrap_or_else(|| "see what rocminfo says, and whether /dev/kfd can be opened".to_owned());
        let detail = format!("the HIP runtime {} finds no device; {hint}", self.library.path().display());
        Err(Error::backend("HIP", BackendErrorKind::NotFound, hipErrorNoDevice.0, detail))
    }

    fn describe(
        &self,
        get_properties: GetProperties,
        device: c_int,
    ) -> Result<(DeviceInfo, Option<Address>)> {
        let (mut name, mut uuid, mut memory, mut properties) = ([0u8; 256], [0; 16], 0, [0; _]);
        // SAFETY: each call writes what it is given, and the name keeps its last zero.
        unsafe {
            call!(self, hipDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            call!(self, hipDeviceGetUuid(&mut uuid, device))?;
            // All devices without a UUID give the same, so their place on the bus stands in for it.
            if uuid.starts_with(b"XX") || uuid == [0; 16] {
                uuid = [0; 16];
                call!(self, hipDeviceGetPCIBusId(uuid.as_mut_ptr().cast(), 16, device))?;
            }
            call!(self, hipDeviceTotalMem(&mut memory, device))?;
            self.calls.check("hipGetDeviceProperties", get_properties(&mut properties, device))?;
        }
        let bytes: &[u8] = bytemuck::cast_slice(&properties);
        let text =
            |bytes| CStr::from_bytes_until_nul(bytes).unwrap_or_default().to_string_lossy().into_owned();
        let architecture = text(&bytes[self.version.architecture..]);
        let multiprocessors: c_int =
            bytemuck::pod_read_unaligned(&bytes[self.version.multiprocessors..][..4]);
        let register = properties[self.version.flush_register / 8];
        let needs_flush = register != 0 && !COHERENT.iter().any(|family| architecture.starts_with(family));
        let multiprocessors = multiprocessors as usize;
        let info = DeviceInfo { name: text(&name), uuid, architecture, memory, multiprocessors };
        Ok((info, needs_flush.then_some(register)))
    }

    /// Whether two devices are known to be joined by xGMI.
    pub(super) fn share_a_fabric(&self, from: usize, to: usize) -> bool {
        let (mut link, mut hops) = (0, 0);
        // SAFETY: it writes two integers.
        let asked =
            unsafe { call!(self, hipExtGetLinkTypeAndHopCount(from as _, to as _, &mut link, &mut hops)) };
        asked.is_ok() && link == HSA_AMD_LINK_INFO_TYPE_XGMI
    }
}
