//! Tests any number of requests with one call.

use std::ffi::c_int;

use comm_core::Result;

use super::{Api, Handle, RawStatus};

/// The arrays of `MPI_Testsome`, kept from call to call.
#[derive(Default)]
pub(crate) struct Batch {
    homes: Vec<*mut Handle>,
    handles: Vec<usize>,
    indices: Vec<c_int>,
    statuses: Vec<RawStatus>,
}

// SAFETY: the pointers are only used within the call that stores them.
unsafe impl Send for Batch {}

impl Api {
    /// Whether the request is over, in which case it is null afterwards.
    ///
    /// # Safety
    ///
    /// As for [`Batch::test`].
    pub(crate) unsafe fn test(&self, request: &mut Handle) -> Result<bool> {
        // SAFETY: the caller vouches for the request.
        self.check("MPI_Test", unsafe { self.functions.test(request, &mut 0, &mut RawStatus::default()) })?;
        Ok(*request == self.constants.no_request)
    }
}

impl Batch {
    /// Makes null the requests that have completed, and says whether any has.
    ///
    /// # Safety
    ///
    /// This thread may call MPI. Each request is null, or pending and the caller's alone.
    pub(crate) unsafe fn test<'a>(
        &mut self,
        api: &Api,
        requests: impl Iterator<Item = &'a mut Handle>,
    ) -> Result<bool> {
        let over = api.constants.no_request;
        self.homes.clear();
        self.homes.extend(requests.filter(|request| **request != over).map(std::ptr::from_mut));
        let (count, mut completed) = (self.homes.len(), 0);
        match self.homes[..] {
            [] => return Ok(false),
            // SAFETY: the home is borrowed for this call, and the caller vouches for the rest.
            [only] => return unsafe { api.test(&mut *only) },
            _ => {}
        }
        self.handles.resize(count, 0);
        self.indices.resize(count, 0);
        self.statuses.resize_with(count, RawStatus::default);
        // SAFETY: the homes are borrowed for this call, and each array has room for all of them in any ABI.
        unsafe {
            for (index, &home) in self.homes.iter().enumerate() {
                match api.functions.has_narrow_handles {
                    true => bytemuck::cast_slice_mut(&mut self.handles)[index] = (*home).0 as u32,
                    false => self.handles[index] = (*home).0,
                }
            }
            let (handles, indices) = (self.handles.as_mut_ptr().cast(), self.indices.as_mut_ptr());
            let statuses = self.statuses.as_mut_ptr();
            let code = api.functions.testsome(count as c_int, handles, &mut completed, indices, statuses);
            api.check("MPI_Testsome", code)?;
            for &index in &self.indices[..completed as usize] {
                *self.homes[index as usize] = over;
            }
        }
        Ok(completed > 0)
    }
}
