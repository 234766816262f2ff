//! Calls that a program makes of the driver by itself.

use std::ffi::CStr;

use comm_backend::Wanted;
use comm_core::Result;
use comm_gpu::Device;

/// A function of the driver that serves `device`.
///
/// # Safety
///
/// `F` is its type.
pub unsafe fn driver_symbol<F: Copy>(device: &Device, name: &CStr) -> Result<F> {
    static DRIVER: Wanted = Wanted {
        name: "driver",
        setting: "",
        sonames: &[],
        bare_name: "",
        required: &[],
        elsewhere: Vec::new,
    };
    let library = DRIVER.search(Some(device.enter()?.path())).require("a test calls it")?;
    // SAFETY: the caller vouches for the type.
    unsafe { library.symbol(name) }
}
