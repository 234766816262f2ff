//! MPI's blocking calls with nothing before them, for timing the library itself.

use std::ffi::{c_int, c_void};
use std::path::Path;

use comm_core::{Error, Result};

use crate::raw::{Api, Handle, RawStatus};
use crate::{Communicator, link};

/// The calls of a communicator as a C program makes them: no lock, probe or comparison of arguments.
#[derive(Clone, Copy, Debug)]
pub struct Direct<'a> {
    api: &'static Api,
    handle: Handle,
    communicator: &'a Communicator,
}

impl<'a> Direct<'a> {
    /// The most bytes that one call takes for each rank.
    pub const MOST_BYTES: usize = c_int::MAX as usize;

    /// # Safety
    ///
    /// This thread may call MPI, and nothing finalizes it while the result lives. All ranks make the same
    /// collective calls with the same lengths, and no message is longer than the buffer that receives it.
    pub unsafe fn new(communicator: &'a Communicator) -> Self {
        Self { api: &communicator.user.runtime().api, handle: communicator.handle, communicator }
    }

    /// The communicator whose calls these are.
    pub fn communicator(&self) -> &'a Communicator {
        self.communicator
    }

    /// The library's file.
    pub fn path(&self) -> &Path {
        &self.api.path
    }

    /// Lets the library finish what peers still wait for after this rank's calls have returned.
    pub fn progress(&self) -> Result<()> {
        let (Api { functions, constants, .. }, mut status) = (self.api, RawStatus::default());
        // SAFETY: the contract of `new`; a probe takes no message.
        let code = unsafe {
            functions.iprobe(constants.any_source, constants.any_tag, self.handle, &mut 0, &mut status)
        };
        self.api.check("MPI_Iprobe", code)
    }

    /// Ends the calls of a communicator that spans nodes, so that MPICH 4 can be finalized. Collective.
    pub fn part(&self) -> Result<()> {
        if !link::hangs_in_finalize(self.api) {
            return Ok(());
        }
        link::pause_before_finalizing();
        let me = self.communicator.rank();
        (0..me).try_for_each(|peer| self.recv(&mut [0], peer).and_then(|()| self.send(&[0], peer)))?;
        (me + 1..self.communicator.size())
            .try_for_each(|peer| self.send(&[0], peer).and_then(|()| self.recv(&mut [0], peer)))
    }

    /// `MPI_Barrier`.
    pub fn barrier(&self) -> Result<()> {
        // SAFETY: the contract of `new`.
        self.api.check("MPI_Barrier", unsafe { self.api.functions.barrier(self.handle) })
    }

    /// `MPI_Send` with the tag 0.
    pub fn send(&self, data: &[u8], to: usize) -> Result<()> {
        let (count, byte) = (count(data.len())?, self.api.constants.byte);
        // SAFETY: the contract of `new`, and the count is the buffer's.
        let code = unsafe {
            self.api.functions.send(data.as_ptr().cast(), count, byte, to as c_int, 0, self.handle)
        };
        self.api.check("MPI_Send", code)
    }

    /// `MPI_Recv` with the tag 0.
    pub fn recv(&self, into: &mut [u8], from: usize) -> Result<()> {
        let Api { functions, constants, .. } = self.api;
        let (count, into, status) = (count(into.len())?, into.as_mut_ptr().cast(), constants.no_status);
        // SAFETY: the contract of `new`, and the count is the buffer's.
        let code = unsafe {
            functions.recv(into, count, constants.byte, from as c_int, 0, self.handle, status as *mut _)
        };
        self.api.check("MPI_Recv", code)
    }

    /// `MPI_Bcast`.
    pub fn broadcast(&self, data: &mut [u8], root: usize) -> Result<()> {
        let (count, data, byte) = (count(data.len())?, data.as_mut_ptr().cast(), self.api.constants.byte);
        // SAFETY: the contract of `new`, and the count is the buffer's.
        self.api.check("MPI_Bcast", unsafe {
            self.api.functions.bcast(data, count, byte, root as c_int, self.handle)
        })
    }

    /// `MPI_Allreduce` with `MPI_SUM`, in place.
    pub fn sum(&self, data: &mut [f32]) -> Result<()> {
        let Api { functions, constants, .. } = self.api;
        let (count, data) = (count(data.len())?, data.as_mut_ptr().cast());
        let in_place = constants.in_place as *const c_void;
        // SAFETY: the contract of `new`, and the count is the buffer's.
        let code =
            unsafe { functions.allreduce(in_place, data, count, constants.f32, constants.sum, self.handle) };
        self.api.check("MPI_Allreduce", code)
    }

    /// `MPI_Allgather`.
    pub fn all_gather(&self, mine: &[u8], all: &mut [u8]) -> Result<()> {
        let (each, byte) = (self.blocks(mine.len(), &[all.len()])?, self.api.constants.byte);
        let (mine, all) = (mine.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: the contract of `new`, and `all` has a block for each rank.
        let code = unsafe { self.api.functions.allgather(mine, each, byte, all, each, byte, self.handle) };
        self.api.check("MPI_Allgather", code)
    }

    /// `MPI_Alltoall` with blocks of `each` bytes.
    pub fn all_to_all(&self, outgoing: &[u8], incoming: &mut [u8], each: usize) -> Result<()> {
        let (each, byte) = (self.blocks(each, &[outgoing.len(), incoming.len()])?, self.api.constants.byte);
        let (from, into) = (outgoing.as_ptr().cast(), incoming.as_mut_ptr().cast());
        // SAFETY: the contract of `new`, and both buffers have a block for each rank.
        let code = unsafe { self.api.functions.alltoall(from, each, byte, into, each, byte, self.handle) };
        self.api.check("MPI_Alltoall", code)
    }

    /// The count of a block of `each` bytes, if every one of `wholes` is such a block for each rank.
    fn blocks(&self, each: usize, wholes: &[usize]) -> Result<c_int> {
        match wholes.iter().all(|&whole| each.checked_mul(self.communicator.size()) == Some(whole)) {
            true => count(each),
            false => {
                Err(Error::invalid("a direct MPI call", "a buffer does not have one block for each rank"))
            }
        }
    }
}

fn count(len: usize) -> Result<c_int> {
    c_int::try_from(len).map_err(|_| Error::invalid("a direct MPI call", "MPI's counts have 31 bits"))
}
