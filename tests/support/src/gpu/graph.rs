//! Captures and replays graphs by the vendor's own calls, as a program would.

use std::ffi::CString;

use comm_core::{BackendErrorKind, Error, Result};
use comm_gpu::{Device, Stream, Vendor};

use super::driver_symbol;

/// `CU_STREAM_CAPTURE_MODE_GLOBAL` and its twin in HIP: the strictest, and PyTorch's default.
const GLOBAL: u32 = 0;

/// Makes a call whose name, after the vendor's prefix, and whose parameters are the same in CUDA and HIP.
macro_rules! call {
    ($device:expr, $name:ident($($argument:expr => $type:ty),*)) => {{
        let (name, _current) = (symbol($device, stringify!($name)), $device.enter()?);
        match driver_symbol::<unsafe extern "C" fn($($type),*) -> i32>($device, &name)?($($argument),*) {
            0 => Ok(()),
            status => {
                let detail = format!("{name:?} failed with status {status}");
                Err(Error::backend("GPU", BackendErrorKind::Other, status, detail))
            }
        }
    }};
}

fn symbol(device: &Device, name: &str) -> CString {
    let name = match (device.vendor(), name) {
        (Vendor::Cuda, "StreamBeginCapture") => format!("cu{name}_v2"),
        (Vendor::Cuda, _) => format!("cu{name}"),
        _ => format!("hip{name}"),
    };
    CString::new(name).unwrap()
}

/// An executable graph.
#[derive(Debug)]
pub struct Graph {
    device: Device,
    executable: usize,
}

/// Captures what `body` queues on `stream`. The capture ends even if `body` fails. If it was spoilt, the error has
/// the driver's status as its code.
pub fn capture(stream: &Stream, body: impl FnOnce() -> Result<()>) -> Result<Graph> {
    let (device, raw, mut graph, mut executable) = (stream.device(), stream.as_raw() as usize, 0, 0);
    // SAFETY: those are their types, the stream is alive, and the graph is destroyed once.
    unsafe {
        call!(device, StreamBeginCapture(raw => usize, GLOBAL => u32))?;
        let outcome = body().and(call!(device, StreamEndCapture(raw => usize, &mut graph => *mut usize)));
        let outcome = outcome.and_then(|()| {
            call!(device, GraphInstantiateWithFlags(&mut executable => *mut usize, graph => usize, 0 => u64))
        });
        if graph != 0 {
            call!(device, GraphDestroy(graph => usize))?;
        }
        outcome.map(|()| Graph { device: device.clone(), executable })
    }
}

impl Graph {
    /// Queues the graph on any stream of its device.
    pub fn replay(&self, stream: &Stream) -> Result<()> {
        // SAFETY: that is its type, and both handles are alive.
        unsafe {
            call!(&self.device, GraphLaunch(self.executable => usize, stream.as_raw() as usize => usize))
        }
    }

    fn destroy(&self) -> Result<()> {
        // SAFETY: that is its type, and only `drop` calls this. Replays that are queued still run.
        unsafe { call!(&self.device, GraphExecDestroy(self.executable => usize)) }
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        _ = self.destroy();
    }
}
