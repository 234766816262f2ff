//! NCCL's own collectives, or RCCL's on AMD, called as a program would.

use std::ffi::c_int;

use comm_gpu::internal::nccl::Nccl;
use comm_gpu::internal::nccl::raw::{
    ncclComm_t, ncclConfig_t, ncclFloat32, ncclMax, ncclUint8, ncclUniqueId,
};
use unicomm::Result;
use unicomm::gpu::{Device, Stream};

use crate::collectives::Call;
use crate::timing::Rank;

/// A blocking communicator, whose calls cost the host the least.
pub(crate) struct Reference {
    pub(crate) name: String,
    nccl: Nccl,
    device: Device,
    communicator: ncclComm_t,
    rank: c_int,
    size: c_int,
}

impl Reference {
    /// Collective.
    pub(crate) fn join(nccl: Nccl, &Rank { team, gpu, .. }: &Rank<'_>) -> Result<Self> {
        let (mut id, mut communicator) = (ncclUniqueId([0; 128]), ncclComm_t::default());
        let (size, rank, mut config) = (team.size() as c_int, team.rank() as c_int, ncclConfig_t::new(true));
        let _current = gpu.device().enter()?;
        // SAFETY: each call writes what it is given.
        unsafe {
            if rank == 0 {
                nccl.is_done("ncclGetUniqueId", (nccl.calls.ncclGetUniqueId)(&mut id))?;
            }
            team.broadcast(&mut id.0, 0)?;
            let status = (nccl.calls.ncclCommInitRankConfig)(&mut communicator, size, id, rank, &mut config);
            nccl.is_done("ncclCommInitRankConfig", status)?;
        }
        Ok(Self { name: nccl.to_string(), nccl, device: gpu.device().clone(), communicator, rank, size })
    }

    /// # Safety
    ///
    /// `data` is `len` elements on the communicator's device.
    pub(crate) unsafe fn queue(&self, call: Call, data: *mut f32, len: usize, stream: &Stream) -> Result<()> {
        let (&Self { communicator, rank, size, .. }, calls) = (self, &self.nccl.calls);
        let (stream, at, _current) =
            (stream.raw(), |index| data.wrapping_add(index).cast(), self.device.enter()?);
        let (block, half) = (len / size as usize, len / 2);
        let check = |name, status| self.nccl.is_done(name, status).map(drop);
        // SAFETY: the caller vouches for the data, and every range is within it.
        unsafe {
            match call {
                Call::AllReduce => check(
                    "ncclAllReduce",
                    (calls.ncclAllReduce)(at(0), at(0), len, ncclFloat32, ncclMax, communicator, stream),
                ),
                Call::Broadcast => check(
                    "ncclBroadcast",
                    (calls.ncclBroadcast)(at(0), at(0), len, ncclFloat32, 0, communicator, stream),
                ),
                Call::AllGather => check(
                    "ncclAllGather",
                    (calls.ncclAllGather)(
                        at(rank as usize * block),
                        at(0),
                        block,
                        ncclFloat32,
                        communicator,
                        stream,
                    ),
                ),
                Call::Shift => {
                    let (left, right) = ((rank + size - 1) % size, (rank + 1) % size);
                    check("ncclGroupStart", (calls.ncclGroupStart)())?;
                    check(
                        "ncclSend",
                        (calls.ncclSend)(at(0), 4 * half, ncclUint8, right, communicator, stream),
                    )?;
                    check(
                        "ncclRecv",
                        (calls.ncclRecv)(at(half), 4 * half, ncclUint8, left, communicator, stream),
                    )?;
                    check("ncclGroupEnd", (calls.ncclGroupEnd)())
                }
            }
        }
    }
}

impl Drop for Reference {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: it is destroyed once.
        unsafe { (self.nccl.calls.ncclCommDestroy)(self.communicator) };
    }
}
