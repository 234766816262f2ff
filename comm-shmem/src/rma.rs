//! Puts and gets.
//!
//! The bodies take the C arguments first and cannot unwind, so that an exported function only jumps here.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::slice;

use bytemuck::Pod;
use comm_core::internal::untyped::{Spacing, get_spaced, put_spaced};
use unicomm::Signal;

use crate::contexts::ContextHandle;
use crate::failure::Call;
use crate::globals;
use crate::thread_state::{Place, ThreadState};

/// Whether a body waits until its private memory is free again, or leaves that to the next quiet.
pub(crate) const BLOCK: bool = true;
pub(crate) const START: bool = false;

const SIGNAL_SET: c_int = 1;
const SIGNAL_ADD: c_int = 2;

#[inline(never)]
pub(crate) unsafe extern "C" fn put<const BLOCKS: bool>(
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
        // SAFETY: the caller's promise, and an error ends the job.
        call.check(unsafe {
            let (to, data) = (area.bytes.at(pe, offset), slice::from_raw_parts(source, len));
            match BLOCKS {
                true => thread.context().put(to, data),
                false => thread.library.non_blocking.put(thread.context(), to, data),
            }
        });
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
        return unsafe {
            put::<BLOCK>(dest.cast(), (&raw const value).cast(), size_of::<T>(), pe, call, context)
        };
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
unsafe fn get_in_line<const BLOCKS: bool>(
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
            // SAFETY: the caller's promise, `dest` is not null, and an error ends the job.
            Some(Place { area, offset }) => call.check(unsafe {
                let mut into = NonNull::slice_from_raw_parts(NonNull::new_unchecked(dest), len);
                match BLOCKS {
                    true => thread.context().get(area.bytes.at(pe, offset), into.as_mut()),
                    false => {
                        thread.library.non_blocking.get(thread.context(), area.bytes.at(pe, offset), into)
                    }
                }
            }),
            // SAFETY: the caller's promise, and a constant is the same on all PEs.
            None if globals::is_constant(source, len) => unsafe { ptr::copy(source, dest, len) },
            None => thread.not_symmetric(call, "source", source, len),
        }
    }
}

#[inline(never)]
pub(crate) unsafe extern "C" fn get<const BLOCKS: bool>(
    dest: *mut u8,
    source: *const u8,
    len: usize,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    // SAFETY: the caller's promise.
    unsafe { get_in_line::<BLOCKS>(dest, source, len, pe, call, context) }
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
    unsafe {
        get_in_line::<BLOCK>((&raw mut value).cast(), source.cast(), size_of::<T>(), pe, call, context)
    };
    value
}

#[inline(never)]
pub(crate) unsafe extern "C" fn put_signal<const BLOCKS: bool>(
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
    call.check(match BLOCKS {
        true => thread.context().put_signal(to, data, flag, signal),
        // SAFETY: the caller's promise, and an error ends the job.
        false => unsafe {
            thread.library.non_blocking.put_signal(thread.context(), (to, data), flag, signal)
        },
    });
}

/// Blocks of `block` bytes, which start so many bytes apart in `dest` and in `source`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Layout {
    block: usize,
    count: usize,
    dest: usize,
    source: usize,
}

impl Layout {
    /// `count` blocks of `block` elements of `width` bytes. The strides are those of `dest` and `source`, in elements.
    #[inline(never)]
    pub(crate) fn new(call: Call, width: usize, strides: [isize; 2], block: usize, count: usize) -> Self {
        let count = if block == 0 { 0 } else { count };
        let [dest, source] = strides.map(|stride| match usize::try_from(stride) {
            _ if count <= 1 => block.saturating_mul(width),
            Ok(stride) if stride >= block => stride.saturating_mul(width),
            _ => call.fail(format_args!("a stride is {stride}, but must be at least {block}")),
        });
        Self { block: block.saturating_mul(width), count, dest, source }
    }

    /// For a call in which `dest` is the symmetric one.
    pub(crate) fn to_dest(self) -> Spacing {
        Spacing { element: self.block, count: self.count, remote: self.dest, local: self.source }
    }

    pub(crate) fn to_source(self) -> Spacing {
        Spacing { remote: self.source, local: self.dest, ..self.to_dest() }
    }
}

#[inline(never)]
pub(crate) unsafe extern "C" fn put_strided(
    dest: *mut u8,
    source: *const u8,
    layout: Layout,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    let (thread, spacing) = (ThreadState::get(call), layout.to_dest());
    let pe = thread.target(call, context, pe);
    if layout.count > 0 {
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
    layout: Layout,
    pe: c_int,
    call: Call,
    context: ContextHandle,
) {
    let (thread, spacing) = (ThreadState::get(call), layout.to_source());
    let pe = thread.target(call, context, pe);
    if layout.count > 0 {
        call.require("dest", dest.cast());
        // SAFETY: the caller's promise, and a constant is the same on all PEs.
        unsafe {
            match thread.find(source, spacing.span()) {
                Some(Place { area, offset }) => {
                    call.check(get_spaced(thread.context(), area.bytes.at(pe, offset), dest, spacing))
                }
                None if globals::is_constant(source, spacing.span()) => {
                    copy_spaced((dest, layout.dest), (source, layout.source), layout.block, layout.count);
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
