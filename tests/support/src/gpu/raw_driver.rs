//! Calls that a program makes of the driver by itself.

use std::ffi::{CStr, c_void};

use comm_backend::Wanted;
use comm_core::Result;
use comm_gpu::{Device, Stream, Vendor};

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

/// Runs `body` while `stream` is being captured.
pub fn capturing(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Result<()> {
    /// `CU_STREAM_CAPTURE_MODE_GLOBAL` and its twin in HIP: the strictest, and PyTorch's default.
    const GLOBAL: u32 = 0;
    let (device, mut graph) = (stream.device(), 0);
    let [begin, end] = match device.vendor() {
        Vendor::Cuda => [c"cuStreamBeginCapture_v2", c"cuStreamEndCapture"],
        _ => [c"hipStreamBeginCapture", c"hipStreamEndCapture"],
    };
    let _current = device.enter()?;
    // SAFETY: those are their types, and the stream is alive.
    unsafe {
        let begin: unsafe extern "C" fn(*mut c_void, u32) -> i32 = driver_symbol(device, begin)?;
        let end: unsafe extern "C" fn(*mut c_void, *mut usize) -> i32 = driver_symbol(device, end)?;
        assert_eq!(begin(stream.as_raw(), GLOBAL), 0);
        body()?;
        assert_eq!(end(stream.as_raw(), &mut graph), 0, "the capture was spoilt");
    }
    Ok(())
}
