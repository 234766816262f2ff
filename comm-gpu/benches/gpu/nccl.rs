//! NCCL's own all-reduce, or RCCL's on AMD, called as a program would.

use std::ffi::c_int;

use comm_backend::ReadSettings;
use comm_core::internal::Settings;
use comm_gpu::internal::nccl::Nccl;
use comm_gpu::internal::nccl::raw::{ncclComm_t, ncclConfig_t, ncclFloat32, ncclMax, ncclUniqueId};
use unicomm::gpu::{Device, Gpu, Stream};
use unicomm::{Op, Result, Team};

/// A blocking communicator, whose calls cost the host the least.
pub(crate) struct Reference {
    pub(crate) name: String,
    nccl: Nccl,
    device: Device,
    communicator: ncclComm_t,
}

impl Reference {
    /// Collective. The inner error says why the library is not there.
    pub(crate) fn join(team: &Team, gpu: &Gpu) -> Result<Result<Self, String>> {
        let driver = gpu.device().enter()?;
        let found = Nccl::find(&*driver, &Settings::from_env()?);
        let mut is_everywhere = [u8::from(found.is_ok())];
        team.all_reduce(&mut is_everywhere, Op::And)?;
        let Some(nccl) = found.ok().filter(|_| is_everywhere == [1]) else {
            return Ok(Err(format!("no usable {} was found", Nccl::name_for(driver.vendor()))));
        };
        let (mut id, mut communicator) = (ncclUniqueId([0; 128]), ncclComm_t::default());
        let (size, rank, mut config) = (team.size() as c_int, team.rank() as c_int, ncclConfig_t::new(true));
        // SAFETY: each call writes what it is given.
        unsafe {
            if rank == 0 {
                nccl.is_done("ncclGetUniqueId", (nccl.calls.ncclGetUniqueId)(&mut id))?;
            }
            team.broadcast(&mut id.0, 0)?;
            let status = (nccl.calls.ncclCommInitRankConfig)(&mut communicator, size, id, rank, &mut config);
            nccl.is_done("ncclCommInitRankConfig", status)?;
        }
        Ok(Ok(Self { name: nccl.to_string(), nccl, device: gpu.device().clone(), communicator }))
    }

    /// # Safety
    ///
    /// `data` is `len` elements on the communicator's device.
    pub(crate) unsafe fn all_reduce_max(&self, data: *mut f32, len: usize, stream: &Stream) -> Result<()> {
        let (data, all_reduce, _current) = (data.cast(), self.nccl.calls.ncclAllReduce, self.device.enter()?);
        // SAFETY: the caller vouches for the data.
        let status =
            unsafe { all_reduce(data, data, len, ncclFloat32, ncclMax, self.communicator, stream.raw()) };
        self.nccl.is_done("ncclAllReduce", status).map(drop)
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: it is destroyed once.
        unsafe { (self.nccl.calls.ncclCommDestroy)(self.communicator) };
    }
}
