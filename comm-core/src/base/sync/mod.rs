//! What ranks synchronize with in shared memory: the standard library's own, except in the build
//! for loom, where `comm_test::modelled` lets the same protocols run under its scheduler.

#[cfg(not(loom))]
mod real;

use std::cell::UnsafeCell;

#[cfg(not(loom))]
pub(crate) use self::real::*;
#[cfg(loom)]
pub(crate) use comm_test::modelled::{self, *};

/// A value in shared memory whose accesses a flag puts in order.
#[repr(transparent)]
pub(crate) struct Plain<T>(UnsafeCell<T>);

impl<T: Copy> Plain<T> {
    /// # Safety
    /// Every write happens before this or after it.
    #[inline(always)]
    pub(crate) unsafe fn read(&self) -> T {
        note_read(self.as_ptr().cast(), size_of::<T>());
        // SAFETY: the caller's promise.
        unsafe { self.as_ptr().read() }
    }

    /// # Safety
    /// Every other access happens before this or after it.
    #[inline(always)]
    pub(crate) unsafe fn write(&self, value: T) {
        note_write(self.as_ptr().cast(), size_of::<T>());
        // SAFETY: the caller's promise.
        unsafe { self.as_ptr().write(value) }
    }

    /// For the routines of [`copy`](crate::base::copy).
    #[inline(always)]
    pub(crate) fn as_ptr(&self) -> *mut T {
        self.0.get()
    }
}
