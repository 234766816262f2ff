//! MPI's calls with nothing before them, for timing the library itself.

use std::ffi::{c_int, c_void};
use std::path::Path;

use comm_core::{Error, Result};

use crate::raw::{Api, Code, Handle, RawStatus};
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

    /// `MPI_Comm_dup`, a barrier in the copy, and `MPI_Comm_free`.
    pub fn duplicate(&self) -> Result<()> {
        let (api, mut copy) = (self.api, Handle::default());
        // SAFETY: the contract of `new`, and the copy is used only while it exists.
        unsafe {
            api.check("MPI_Comm_dup", api.functions.comm_dup(self.handle, &mut copy))?;
            api.check("MPI_Barrier", api.functions.barrier(copy))?;
            api.check("MPI_Comm_free", api.functions.comm_free(&mut copy))
        }
    }

    /// An `MPI_Iallreduce` with `MPI_SUM` of each part in place, and `MPI_Wait` for all.
    pub fn sum_each<'b>(&self, parts: impl Iterator<Item = &'b mut [f32]>) -> Result<()> {
        let (Api { functions, constants: it, .. }, mut requests) = (self.api, Requests::new(self.api));
        for part in parts {
            let (count, data, in_place) = (count(part.len())?, part.as_mut_ptr().cast(), it.in_place as _);
            // SAFETY: the contract of `new`; the count is the buffer's, which outlives `requests`.
            requests.start("MPI_Iallreduce", |request| unsafe {
                functions.iallreduce(in_place, data, count, it.f32, it.sum, self.handle, request)
            })?;
        }
        requests.wait()
    }

    /// An `MPI_Irecv` and an `MPI_Isend` of each buffer, with its rank and tag, and `MPI_Wait` for all.
    pub fn exchange<'b>(
        &self,
        incoming: impl Iterator<Item = (&'b mut [u8], usize, u32)>,
        outgoing: impl Iterator<Item = (&'b [u8], usize, u32)>,
    ) -> Result<()> {
        let (Api { functions, constants: it, .. }, mut requests) = (self.api, Requests::new(self.api));
        for (into, from, tag) in incoming {
            let (count, into) = (count(into.len())?, into.as_mut_ptr().cast());
            // SAFETY: the contract of `new`; the count is the buffer's, which outlives `requests`.
            requests.start("MPI_Irecv", |request| unsafe {
                functions.irecv(into, count, it.byte, from as c_int, tag as c_int, self.handle, request)
            })?;
        }
        for (data, to, tag) in outgoing {
            let (count, data) = (count(data.len())?, data.as_ptr().cast());
            // SAFETY: likewise.
            requests.start("MPI_Isend", |request| unsafe {
                functions.isend(data, count, it.byte, to as c_int, tag as c_int, self.handle, request)
            })?;
        }
        requests.wait()
    }

    /// `MPI_Reduce` with `MPI_SUM`, in place on the root.
    pub fn reduce(&self, data: &mut [f32], root: usize) -> Result<()> {
        let Api { functions, constants: it, .. } = self.api;
        let (count, data) = (count(data.len())?, data.as_mut_ptr().cast::<c_void>());
        let (mine, result) = match root == self.communicator.rank() {
            true => (it.in_place as *const c_void, data),
            false => (data.cast_const(), std::ptr::null_mut()),
        };
        // SAFETY: the contract of `new`, and the count is the buffer's.
        let code =
            unsafe { functions.reduce(mine, result, count, it.f32, it.sum, root as c_int, self.handle) };
        self.api.check("MPI_Reduce", code)
    }

    /// `MPI_Reduce_scatter_block` with `MPI_SUM`.
    pub fn reduce_scatter(&self, all: &[f32], mine: &mut [f32]) -> Result<()> {
        let (Api { functions, constants: it, .. }, each) = (self.api, self.blocks(mine.len(), &[all.len()])?);
        let (all, mine) = (all.as_ptr().cast(), mine.as_mut_ptr().cast());
        // SAFETY: the contract of `new`, and `all` has a block for each rank.
        let code = unsafe { functions.reduce_scatter_block(all, mine, each, it.f32, it.sum, self.handle) };
        self.api.check("MPI_Reduce_scatter_block", code)
    }

    /// `MPI_Scan` with `MPI_SUM`, in place.
    pub fn scan(&self, data: &mut [f32]) -> Result<()> {
        let Api { functions, constants: it, .. } = self.api;
        let (count, data) = (count(data.len())?, data.as_mut_ptr().cast());
        // SAFETY: the contract of `new`, and the count is the buffer's.
        let code = unsafe { functions.scan(it.in_place as _, data, count, it.f32, it.sum, self.handle) };
        self.api.check("MPI_Scan", code)
    }

    /// `MPI_Gather`. All ranks give an `all` of full length.
    pub fn gather(&self, mine: &[u8], all: &mut [u8], root: usize) -> Result<()> {
        let (each, byte) = (self.blocks(mine.len(), &[all.len()])?, self.api.constants.byte);
        let (mine, all, root) = (mine.as_ptr().cast(), all.as_mut_ptr().cast(), root as c_int);
        // SAFETY: the contract of `new`, and `all` has a block for each rank.
        let code = unsafe { self.api.functions.gather(mine, each, byte, all, each, byte, root, self.handle) };
        self.api.check("MPI_Gather", code)
    }

    /// `MPI_Scatter`, likewise.
    pub fn scatter(&self, all: &[u8], mine: &mut [u8], root: usize) -> Result<()> {
        let (each, byte) = (self.blocks(mine.len(), &[all.len()])?, self.api.constants.byte);
        let (all, mine, root) = (all.as_ptr().cast(), mine.as_mut_ptr().cast(), root as c_int);
        // SAFETY: the contract of `new`, and `all` has a block for each rank.
        let code =
            unsafe { self.api.functions.scatter(all, each, byte, mine, each, byte, root, self.handle) };
        self.api.check("MPI_Scatter", code)
    }

    /// `MPI_Allgatherv`.
    pub fn all_gather_varying(&self, mine: &[u8], all: &mut [u8], blocks: &Blocks) -> Result<()> {
        let ([counts, starts], byte) = (self.varying(blocks, &[all.len()])?, self.api.constants.byte);
        let (count, mine, all) = (count(mine.len())?, mine.as_ptr().cast(), all.as_mut_ptr().cast());
        // SAFETY: the contract of `new`, and the blocks lie in `all`.
        let code = unsafe {
            self.api.functions.allgatherv(mine, count, byte, all, counts, starts, byte, self.handle)
        };
        self.api.check("MPI_Allgatherv", code)
    }

    /// `MPI_Alltoallv`, with the same blocks in both buffers.
    pub fn all_to_all_varying(&self, outgoing: &[u8], incoming: &mut [u8], blocks: &Blocks) -> Result<()> {
        let [counts, starts] = self.varying(blocks, &[outgoing.len(), incoming.len()])?;
        let (from, into, byte) =
            (outgoing.as_ptr().cast(), incoming.as_mut_ptr().cast(), self.api.constants.byte);
        // SAFETY: the contract of `new`, and the blocks lie in both buffers.
        let code = unsafe {
            self.api.functions.alltoallv(from, counts, starts, byte, into, counts, starts, byte, self.handle)
        };
        self.api.check("MPI_Alltoallv", code)
    }

    /// The counts and starts of `blocks`, if there is one for each rank and they fill every one of `wholes`.
    fn varying(&self, blocks: &Blocks, wholes: &[usize]) -> Result<[*const c_int; 2]> {
        let fits =
            blocks.lengths.len() == self.communicator.size() && wholes.iter().all(|&it| it == blocks.total);
        count(blocks.total)?;
        let misfit = || Error::invalid("a direct MPI call", "the blocks do not fill a buffer");
        fits.then_some([blocks.counts.as_ptr(), blocks.starts.as_ptr()]).ok_or_else(misfit)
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

/// Blocks of different lengths, one after another.
#[derive(Debug)]
pub struct Blocks {
    lengths: Vec<usize>,
    total: usize,
    counts: Vec<c_int>,
    starts: Vec<c_int>,
}

impl Blocks {
    /// Blocks of so many bytes.
    pub fn new(lengths: Vec<usize>) -> Self {
        let counts = Vec::from_iter(lengths.iter().map(|&len| len as c_int));
        let start = |end: &mut c_int, &count| Some(std::mem::replace(end, end.wrapping_add(count)));
        let total = lengths.iter().fold(0, |total: usize, &len| total.saturating_add(len));
        Self { starts: counts.iter().scan(0, start).collect(), total, counts, lengths }
    }

    /// The bytes of each.
    pub fn lengths(&self) -> &[usize] {
        &self.lengths
    }

    /// The bytes of all.
    pub fn total(&self) -> usize {
        self.total
    }
}

/// Requests that are waited for on every way out, since MPI has their buffers.
struct Requests {
    api: &'static Api,
    pending: Vec<Handle>,
}

impl Requests {
    fn new(api: &'static Api) -> Self {
        Self { api, pending: Vec::with_capacity(128) }
    }

    fn start(&mut self, name: &'static str, start: impl FnOnce(*mut Handle) -> Code) -> Result<()> {
        let mut request = Handle::default();
        self.api.check(name, start(&mut request)).map(|()| self.pending.push(request))
    }

    fn wait(&mut self) -> Result<()> {
        let Api { functions, constants, .. } = self.api;
        // SAFETY: each is a request that has not been waited for.
        let wait = |mut request| unsafe { functions.wait(&mut request, constants.no_status as *mut _) };
        self.pending
            .drain(..)
            .map(wait)
            .map(|code| self.api.check("MPI_Wait", code))
            .reduce(Result::and)
            .unwrap_or(Ok(()))
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        let _ = self.wait();
    }
}

fn count(len: usize) -> Result<c_int> {
    c_int::try_from(len).map_err(|_| Error::invalid("a direct MPI call", "MPI's counts have 31 bits"))
}
