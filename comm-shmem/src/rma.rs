//! Puts and gets. A call that need not block is served like the one that may.
//!
//! The bodies take the C arguments first and cannot unwind, so that an exported function only jumps here.

use std::ffi::c_int;
use std::{ptr, slice};

use bytemuck::Pod;
use comm_core::internal::untyped::{Spacing, get_spaced, put_spaced};
use unicomm::Signal;

use crate::contexts::ContextHandle;
use crate::failure::Call;
use crate::globals;
use crate::thread_state::{Place, ThreadState};

const SIGNAL_SET: c_int = 1;
const SIGNAL_ADD: c_int = 2;

#[inline(never)]
pub(crate) unsafe extern "C" fn put(
    dest: *mut u8,
    source: *const u8,
    len: usize,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    let thread = ThreadState::get(call);
    let pe = thread.target(call, context, pe);
    if len > 0 {
        let Place { area, offset } = thread.place(call, "dest", dest, len);
        call.require("source", source.cast());
        // SAFETY: the caller's promise.
        call.check(
            thread.context().put(area.bytes.at(pe, offset), unsafe { slice::from_raw_parts(source, len) }),
        );
        // Older programs wait for what a put writes.
        area.wake(pe);
    }
}

/// Programs wait for such a value, so a whole word is written at once.
#[inline(never)]
pub(crate) unsafe extern "C" fn put_value<T: Pod>(
    dest: *mut T,
    value: T,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    if !matches!(size_of::<T>(), 4 | 8) || !dest.is_aligned() {
        // SAFETY: the value has that many bytes.
        return unsafe { put(dest.cast(), (&raw const value).cast(), size_of::<T>(), pe, call, context) };
    }
    let thread = ThreadState::get(call);
    let pe = thread.target(call, context, pe);
    let Place { area, offset } = thread.place(call, "dest", dest.cast(), size_of::<T>());
    call.check(match size_of::<T>() {
        4 => thread.context().store(area.narrow.at(pe, offset / 4), bytemuck::cast(value)),
        _ => thread.context().store(area.wide.at(pe, offset / 8), bytemuck::cast(value)),
    });
}

#[inline(always)]
unsafe fn get_in_line(
    dest: *mut u8,
    source: *const u8,
    len: usize,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    let thread = ThreadState::get(call);
    let pe = thread.target(call, context, pe);
    if len > 0 {
        call.require("dest", dest.cast());
        match thread.find(source, len) {
            Some(Place { area, offset }) => {
                // SAFETY: the caller's promise.
                let into = unsafe { slice::from_raw_parts_mut(dest, len) };
                call.check(thread.context().get(area.bytes.at(pe, offset), into));
            }
            // SAFETY: the caller's promise, and a constant is the same on all PEs.
            None if globals::is_constant(source, len) => unsafe { ptr::copy(source, dest, len) },
            None => thread.not_symmetric(call, "source", source, len),
        }
    }
}

#[inline(never)]
pub(crate) unsafe extern "C" fn get(
    dest: *mut u8,
    source: *const u8,
    len: usize,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    // SAFETY: the caller's promise.
    unsafe { get_in_line(dest, source, len, pe, call, context) }
}

#[inline(never)]
pub(crate) unsafe extern "C" fn get_value<T: Pod>(
    source: *const T,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) -> T {
    let mut value = T::zeroed();
    // SAFETY: the value has that many bytes, and any bytes are a `T`.
    unsafe { get_in_line((&raw mut value).cast(), source.cast(), size_of::<T>(), pe, call, context) };
    value
}

#[inline(never)]
pub(crate) unsafe extern "C" fn put_signal(
    dest: *mut u8,
    source: *const u8,
    len: usize,
    flag: *mut u64,
    value: u64,
    op: c_int,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    let thread = ThreadState::get(call);
    let pe = thread.target(call, context, pe);
    let signal = match op {
        SIGNAL_SET => Signal::Set(value),
        SIGNAL_ADD => Signal::Add(value),
        _ => call.fail(format_args!("sig_op is {op}, and neither SHMEM_SIGNAL_SET nor SHMEM_SIGNAL_ADD")),
    };
    let flag = thread.words(call, "sig_addr", flag, 1);
    let (to, data) = if len == 0 {
        (flag, &[][..])
    } else {
        call.require("source", source.cast());
        // SAFETY: the caller's promise.
        (thread.place(call, "dest", dest, len), unsafe { slice::from_raw_parts(source, len) })
    };
    let (to, flag) = (to.area.bytes.at(pe, to.offset), flag.area.wide.at(pe, flag.offset / 8));
    call.check(thread.context().put_signal(to, data, flag, signal));
}

/// `count` elements of `element` bytes, with strides that count elements.
pub(crate) fn spacing(call: Call, element: usize, count: usize, [remote, local]: [isize; 2]) -> Spacing {
    let in_bytes = |stride: isize| match stride {
        _ if count <= 1 => element,
        1.. => (stride as usize).saturating_mul(element),
        _ => call.fail(format_args!("a stride is {stride}, but must be at least 1")),
    };
    Spacing { element, count, remote: in_bytes(remote), local: in_bytes(local) }
}

#[inline(never)]
pub(crate) unsafe extern "C" fn put_strided(
    dest: *mut u8,
    source: *const u8,
    dest_stride: isize,
    source_stride: isize,
    count: usize,
    pe: c_int,
    element: usize,
    call: Call,
    context: ContextHandle,
) {
    let (thread, spacing) =
        (ThreadState::get(call), spacing(call, element, count, [dest_stride, source_stride]));
    let pe = thread.target(call, context, pe);
    if count > 0 {
        let Place { area, offset } = thread.place(call, "dest", dest, spacing.span());
        call.require("source", source.cast());
        // SAFETY: the caller's promise.
        call.check(unsafe { put_spaced(thread.context(), area.bytes.at(pe, offset), source, spacing) });
        area.wake(pe);
    }
}

#[inline(never)]
pub(crate) unsafe extern "C" fn get_strided(
    dest: *mut u8,
    source: *const u8,
    dest_stride: isize,
    source_stride: isize,
    count: usize,
    pe: c_int,
    element: usize,
    call: Call,
    context: ContextHandle,
) {
    let (thread, spacing) =
        (ThreadState::get(call), spacing(call, element, count, [source_stride, dest_stride]));
    let pe = thread.target(call, context, pe);
    if count > 0 {
        call.require("dest", dest.cast());
        // SAFETY: the caller's promise, and a constant is the same on all PEs.
        unsafe {
            match thread.find(source, spacing.span()) {
                Some(Place { area, offset }) => {
                    call.check(get_spaced(thread.context(), area.bytes.at(pe, offset), dest, spacing))
                }
                None if globals::is_constant(source, spacing.span()) => {
                    copy_spaced((dest, spacing.local), (source, spacing.remote), element, count);
                }
                None => thread.not_symmetric(call, "source", source, spacing.span()),
            }
        }
    }
}

/// Copies elements within this PE. Each buffer comes with its stride in bytes.
pub(crate) unsafe fn copy_spaced(
    to: (*mut u8, usize),
    from: (*const u8, usize),
    element: usize,
    count: usize,
) {
    // SAFETY: the caller's promise.
    (0..count)
        .for_each(|step| unsafe { ptr::copy(from.0.add(step * from.1), to.0.add(step * to.1), element) });
}
