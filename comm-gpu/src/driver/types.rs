//! The plain values that cross the driver seam.

use std::fmt;

/// Who made a GPU's driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's HIP.
    Hip,
}

impl fmt::Display for Vendor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Cuda => "CUDA",
            Self::Hip => "HIP",
        })
    }
}

/// What a driver says about one GPU.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its product name.
    pub name: String,
    /// What identifies it in every process, whichever devices each can see.
    pub uuid: [u8; 16],
    /// What a compiler calls it, such as `sm_90` or `gfx942:sramecc+:xnack-`.
    pub architecture: String,
    /// The bytes of its memory.
    pub memory: usize,
    /// Its multiprocessors, or compute units.
    pub multiprocessors: usize,
}

/// An address in the one space that the host and all devices share.
pub type Address = u64;

macro_rules! handles {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub usize);
    )*};
}

handles! {
    /// A `CUcontext`, or the number of a HIP device.
    RawContext,
    /// A `CUstream` or `hipStream_t`. Zero is the default stream.
    RawStream,
    /// A `CUevent` or `hipEvent_t`.
    RawEvent,
    /// A `CUmodule` or `hipModule_t`.
    RawModule,
    /// A `CUfunction` or `hipFunction_t`.
    RawFunction,
}

/// A `CUipcMemHandle` or `hipIpcMemHandle_t`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct IpcHandle(pub [u8; 64]);

/// A kind of allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// Ordinary device memory, which can be exported.
    Device,
    /// Likewise, but coherent with peers while kernels run. On CUDA all device memory is.
    FineGrained,
    /// Likewise, and past the caches, as flags need on AMD.
    Uncached,
    /// Page-locked, coherent host memory that every device reaches at the host's own address.
    Pinned,
}

/// An allocation of device memory, whoever made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Its start.
    pub base: Address,
    /// Its length.
    pub bytes: usize,
    /// The vendor's buffer id. A later allocation at the same address has another.
    pub id: u64,
    /// The number of the device that holds it.
    pub device: usize,
}

/// One side of a copy of rows.
#[derive(Clone, Copy, Debug)]
pub struct Pitched {
    /// The start of the first row.
    pub start: Address,
    /// The bytes from the start of one row to that of the next.
    pub pitch: usize,
}

/// What kernels on one device can do in the memory of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Nothing.
    None,
    /// Loads and stores, as over PCIe.
    Plain,
    /// Atomics too.
    Atomics,
}

/// The shape of a kernel's launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// The blocks in each dimension.
    pub grid: [u32; 3],
    /// The threads of a block in each dimension.
    pub block: [u32; 3],
    /// The bytes of dynamic shared memory for each block.
    pub shared_bytes: u32,
}
