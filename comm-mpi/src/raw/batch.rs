//! Tests any number of requests with one call.

use std::ffi::c_int;

use comm_core::{Error, Result};

use super::constants::Constants;
use super::{Api, Code, Handle, RawStatus};

/// The arrays of `MPI_Testsome`, kept from call to call.
#[derive(Default)]
pub(crate) struct Batch {
    homes: Vec<(usize, *mut Handle)>,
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
    /// Makes null the requests that have completed, and says whether any has. Each comes with a key, which
    /// `on_failure` gets if it has ended with an error. The error that is returned is of no one request.
    ///
    /// # Safety
    ///
    /// This thread may call MPI. Each request is null, or pending and the caller's alone.
    pub(crate) unsafe fn test<'a>(
        &mut self,
        api: &Api,
        requests: impl Iterator<Item = (usize, &'a mut Handle)>,
        mut on_failure: impl FnMut(usize, Error),
    ) -> Result<bool> {
        let over = api.constants.no_request;
        self.homes.clear();
        let pending = requests.filter(|(_, request)| **request != over);
        self.homes.extend(pending.map(|(key, request)| (key, std::ptr::from_mut(request))));
        let (count, mut completed) = (self.homes.len(), 0);
        match self.homes[..] {
            [] => return Ok(false),
            [(key, only)] => {
                // SAFETY: the home is borrowed for this call, and the caller vouches for the rest.
                return match unsafe { (api.test(&mut *only), *only == over) } {
                    (Err(error), true) => {
                        on_failure(key, error);
                        Ok(true)
                    }
                    (outcome, _) => outcome,
                };
            }
            _ => {}
        }
        self.handles.resize(count, 0);
        self.indices.resize(count, 0);
        self.statuses.resize_with(count, RawStatus::default);
        // SAFETY: the homes are borrowed for this call, and each array has room for all of them in any ABI.
        unsafe {
            for (index, &(_, home)) in self.homes.iter().enumerate() {
                match api.functions.has_narrow_handles {
                    true => bytemuck::cast_slice_mut(&mut self.handles)[index] = (*home).0 as u32,
                    false => self.handles[index] = (*home).0,
                }
            }
            let (handles, indices) = (self.handles.as_mut_ptr().cast(), self.indices.as_mut_ptr());
            let statuses = self.statuses.as_mut_ptr();
            let code = api.functions.testsome(count as c_int, handles, &mut completed, indices, statuses);
            let (has_failed, mut outcome) = (code.0 != 0, api.check("MPI_Testsome", code));
            let Constants { error_index, status_ints, .. } = api.constants;
            for (place, &index) in self.indices[..completed.max(0) as usize].iter().enumerate() {
                let (key, home) = self.homes[index as usize];
                *home = over;
                // The statuses hold codes only after a failure, and lie as close together as the ABI has them.
                let own = if has_failed {
                    *statuses.cast::<c_int>().add(place * status_ints + error_index)
                } else {
                    0
                };
                if let Err(error) = api.check("MPI_Testsome", Code(own)) {
                    on_failure(key, error);
                    outcome = Ok(());
                }
            }
            outcome?;
        }
        Ok(completed > 0)
    }
}
