//! As much of NCCL, or of RCCL on AMD, as the comparison needs.

mod raw;

use std::ffi::c_int;

use comm_backend::Search;
use comm_gpu::internal::{Driver, NCCL};
use unicomm::gpu::{Device, Gpu, Stream, Vendor};
use unicomm::{BackendErrorKind, Error, Op, Result, Team};

use self::raw::{Calls, RCCL, ncclComm_t, ncclFloat32, ncclMax, ncclResult_t, ncclSuccess, ncclUniqueId};

pub(crate) struct Nccl {
    pub(crate) name: String,
    device: Device,
    communicator: ncclComm_t,
    calls: Calls,
}

fn check(call: &str, status: ncclResult_t) -> Result<()> {
    if status == ncclSuccess {
        return Ok(());
    }
    let detail = format!("NCCL's {call} gave status {status}; NCCL_DEBUG=WARN makes it say why");
    Err(Error::backend("NCCL", BackendErrorKind::Other, status, detail))
}

/// The name of the library that goes with `driver`, and the search for it.
pub(crate) fn search(driver: &dyn Driver) -> (&'static str, Search) {
    match driver.vendor() {
        Vendor::Cuda => (NCCL.wanted.name, NCCL.search(None, driver.into())),
        _ => (RCCL.name, RCCL.search(None)),
    }
}

impl Nccl {
    /// Collective. The inner error says why the library is not there.
    pub(crate) fn join(team: &Team, gpu: &Gpu) -> Result<Result<Self, String>> {
        let (name, search) = search(&*gpu.device().enter()?);
        let found = search.require("the comparison needs it");
        let mut is_everywhere = [u8::from(found.is_ok())];
        team.all_reduce(&mut is_everywhere, Op::And)?;
        let calls = match found {
            Ok(library) if is_everywhere == [1] => Calls::bind(&library)?,
            _ => return Ok(Err(format!("{name} was not found"))),
        };
        let (mut version, mut id, mut communicator) = (0, ncclUniqueId([0; 128]), std::ptr::null_mut());
        let (size, rank, _current) = (team.size() as c_int, team.rank() as c_int, gpu.device().enter()?);
        // SAFETY: each call writes what it is given.
        unsafe {
            check("ncclGetVersion", (calls.ncclGetVersion)(&mut version))?;
            if rank == 0 {
                check("ncclGetUniqueId", (calls.ncclGetUniqueId)(&mut id))?;
            }
            team.broadcast(&mut id.0, 0)?;
            check("ncclCommInitRank", (calls.ncclCommInitRank)(&mut communicator, size, id, rank))?;
        }
        let name = format!("{name} {}.{}", version / 10000, version / 100 % 100);
        Ok(Ok(Self { name, device: gpu.device().clone(), communicator, calls }))
    }

    /// # Safety
    ///
    /// `data` is `len` elements on the communicator's device.
    pub(crate) unsafe fn all_reduce_max(&self, data: *mut f32, len: usize, stream: &Stream) -> Result<()> {
        let (data, _current) = (data.cast(), self.device.enter()?);
        // SAFETY: the caller vouches for the data.
        check("ncclAllReduce", unsafe {
            (self.calls.ncclAllReduce)(
                data,
                data,
                len,
                ncclFloat32,
                ncclMax,
                self.communicator,
                stream.as_raw(),
            )
        })
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: it is destroyed once.
        unsafe { (self.calls.ncclCommDestroy)(self.communicator) };
    }
}
