//! A value that the PMIx library has handed over.

use std::ptr::NonNull;

use comm_core::{Error, Result};

use super::raw::{Api, PMIX_BYTE_OBJECT, PMIX_STRING, PMIX_UINT32, Value};

/// Checks the type tag on each read, and frees the value when dropped.
pub(super) struct Owned<'a> {
    api: &'a Api,
    value: NonNull<Value>,
}

impl<'a> Owned<'a> {
    /// # Safety
    ///
    /// `value` came from a successful `PMIx_Get` of `api`, and nothing else frees it.
    pub(super) unsafe fn new(api: &'a Api, value: NonNull<Value>) -> Self {
        Self { api, value }
    }

    pub(super) fn uint32(&self, what: &str) -> Result<u32> {
        // SAFETY: the tag says that this member is the live one.
        self.tagged(PMIX_UINT32, what).map(|value| unsafe { value.data.uint32 })
    }

    pub(super) fn bytes(&self, most: usize, what: &str) -> Result<Vec<u8>> {
        // SAFETY: the tag says that this member is the live one.
        let object = self.tagged(PMIX_BYTE_OBJECT, what).map(|value| unsafe { value.data.byte_object })?;
        if object.bytes.is_null() || object.size > most {
            return Err(unsuitable(what, &format!("a malformed or oversized {} bytes", object.size)));
        }
        // SAFETY: the library allocated `size` bytes there, which live until `self` is dropped.
        Ok(unsafe { std::slice::from_raw_parts(object.bytes, object.size) }.to_vec())
    }

    fn tagged(&self, tag: u16, what: &str) -> Result<&Value> {
        // SAFETY: it is valid and unshared until `self` is dropped.
        let value = unsafe { self.value.as_ref() };
        if value.tag != tag {
            return Err(unsuitable(what, &format!("a value of type {}, not of type {tag}", value.tag)));
        }
        Ok(value)
    }
}

impl Drop for Owned<'_> {
    fn drop(&mut self) {
        let value = self.value.as_ptr();
        // SAFETY: this is the header's PMIX_VALUE_RELEASE: the library allocates the value and what it
        // points to with `malloc`, and the tag says which member is live.
        unsafe {
            match (self.api.value_destruct, (*value).tag) {
                (Some(destruct), _) => destruct(value),
                // Before 4.2 the destructor is a macro.
                (None, PMIX_BYTE_OBJECT) => libc::free((*value).data.byte_object.bytes.cast()),
                (None, PMIX_STRING) => libc::free((*value).data.string.cast()),
                (None, _) => {}
            }
            libc::free(value.cast());
        }
    }
}

fn unsuitable(what: &str, found: &str) -> Error {
    Error::startup(format!(
        "PMIx_Get gave {what} as {found}; set UNICOMM_LIBPMIX to the library that the launcher uses"
    ))
}
