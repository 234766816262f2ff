//! Holds a stream until the host lets go.
//!
//! A signal from another stream of the process would not do, since the two may share a hardware queue.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use comm_gpu::internal::kernels::{self, Kernel};
use comm_gpu::internal::{Allocation, Launch, Loaded, Memory};
use unicomm::gpu::Stream;
use unicomm::{Cmp, Result};

/// The stream goes on when this is dropped.
pub(crate) struct Hold {
    /// The flag, and then zeros that pass for the state of a team.
    memory: Allocation,
    _module: Loaded,
}

impl Hold {
    /// It may wait for the device.
    pub(crate) fn new(stream: &Stream) -> Result<Self> {
        let device = stream.device();
        let module = Loaded::new(device, kernels::PTX, kernels::SOURCE)?;
        let memory = Allocation::new(device, 1 << 16, Memory::Pinned)?;
        let (flag, zeros) = (memory.start(), memory.start() + 256);
        let team = kernels::Team { size: 1, own: zeros, status: zeros, ..Default::default() };
        let wait = kernels::Wait {
            team,
            flag,
            value: 1,
            cmp: kernels::comparison(Cmp::Eq).unwrap(),
            ..Default::default()
        };
        let (kernel, shape) =
            (module.function(Kernel::Wait.name())?, Launch { grid: [1; 3], block: [1; 3], shared_bytes: 0 });
        // SAFETY: that is the kernel's parameter, and neither memory nor a module is freed while a stream is busy.
        unsafe { device.enter()?.launch(kernel, shape, &[(&raw const wait).cast()], stream.raw()) }?;
        Ok(Self { memory, _module: module })
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        // SAFETY: that is an aligned word of the host, which the kernel only loads.
        unsafe { AtomicU64::from_ptr(self.memory.start() as *mut u64) }.store(1, SeqCst);
    }
}
