//! Describes any number of bytes to calls whose counts have 31 bits.

use std::ffi::c_int;

use comm_core::Result;

use crate::raw::Handle;
use crate::runtime::Access;

/// The unit of a long message.
const BLOCK_BYTES: usize = 1 << 30;

/// A count and a datatype. A long buffer is one element of a type made for it, which needs none of
/// MPI 4's large-count calls and matches plain bytes at the other end.
pub(crate) struct Extent<'a> {
    pub(crate) count: c_int,
    pub(crate) datatype: Handle,
    mpi: &'a Access,
}

impl<'a> Extent<'a> {
    pub(crate) fn of(mpi: &'a Access, bytes: usize) -> Result<Self> {
        let byte = mpi.constants.byte;
        if let Ok(count) = c_int::try_from(bytes) {
            return Ok(Self { count, datatype: byte, mpi });
        }
        // No address space holds 2^31 blocks.
        let lengths = [(bytes / BLOCK_BYTES) as c_int, (bytes % BLOCK_BYTES) as c_int];
        let offsets = [0, (bytes - bytes % BLOCK_BYTES) as isize];
        let (mut block, mut whole) = (Self { count: 1, datatype: byte, mpi }, Handle::default());
        // SAFETY: each array has the two elements that the call is told of.
        unsafe {
            let code = mpi.functions.type_contiguous(BLOCK_BYTES as c_int, byte, &mut block.datatype);
            mpi.check("MPI_Type_contiguous", code)?;
            let types = mpi.pair(block.datatype, byte);
            let code = mpi.functions.type_create_struct(
                2,
                lengths.as_ptr(),
                offsets.as_ptr(),
                types.as_ptr(),
                &mut whole,
            );
            mpi.check("MPI_Type_create_struct", code)?;
            let mut extent = Self { count: 1, datatype: whole, mpi };
            mpi.check("MPI_Type_commit", mpi.functions.type_commit(&mut extent.datatype))?;
            Ok(extent)
        }
    }
}

impl Drop for Extent<'_> {
    fn drop(&mut self) {
        if self.datatype != self.mpi.constants.byte {
            // SAFETY: this made the type. MPI keeps it for as long as a request or another type uses it.
            _ = unsafe { self.mpi.functions.type_free(&mut self.datatype) };
        }
    }
}
