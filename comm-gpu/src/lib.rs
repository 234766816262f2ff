//! A symmetric heap in GPU memory, on CUDA and HIP drivers that are found at run time.
//!
//! Programs use it as `unicomm::gpu`.

mod device;
mod driver;
mod kernels;
mod tracker;

pub use device::Device;
pub use driver::{DeviceInfo, Vendor};
pub use tracker::{LiveHandle, live_handles};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::Current;
    pub use crate::driver::{
        Address, Driver, IpcHandle, Launch, Memory, Pitched, RawContext, RawEvent, RawFunction, RawModule,
        RawStream, Until,
    };
    pub use crate::tracker::Tracked;

    /// The kernels and what they take.
    pub mod kernels {
        pub use crate::kernels::*;
    }
}
