//! A symmetric heap in GPU memory, on CUDA and HIP drivers that are found at run time.
//!
//! Programs use it as `unicomm::gpu`.

mod collective;
#[cfg(any(feature = "cuda", feature = "hip"))]
mod compile;
mod device;
mod driver;
mod heap;
mod kernels;
mod local;
mod nccl;
mod nvidia;
mod pause;
mod staging;
mod team;
mod tracker;

pub use collective::{Group, Number};
pub use device::{Device, devices};
pub use driver::{DeviceInfo, Vendor};
pub use heap::{Flags, KernelArray, Registration, Remote, RemoteFlag, Symmetric};
pub use kernels::HEADER;
pub use local::{Array, Slice, Stream};
pub use team::{Gpu, KernelTeam, Module};
pub use tracker::{LiveHandle, live_handles};

/// What the other crates of the workspace build on. Not covered by any promise of stability.
#[doc(hidden)]
pub mod internal {
    pub use crate::device::Current;
    pub use crate::driver::{
        Access, Address, Driver, Extent, IpcHandle, Launch, Memory, Pitched, RawContext, RawEvent,
        RawFunction, RawModule, RawStream, VENDORS, choose, driver,
    };
    pub use crate::local::{Allocation, Event, Loaded, Span, retire};
    pub use crate::nvidia::{CUBLAS, CudaLibrary, CudaSupport, NCCL, NVRTC};
    pub use crate::tracker::Tracked;

    /// The kernels and what they take.
    pub mod kernels {
        pub use crate::kernels::*;
    }

    /// NCCL and RCCL.
    pub mod nccl {
        pub use crate::nccl::*;
    }

    /// Every symbol that is bound in the CUDA driver.
    #[cfg(feature = "cuda")]
    pub const CUDA_SYMBOLS: &[&std::ffi::CStr] = crate::driver::cuda::SYMBOLS;
}
