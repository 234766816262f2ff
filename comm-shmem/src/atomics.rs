//! Atomic operations and locks. No operation here depends on more than a word's width.

use std::ffi::c_int;
use std::ptr::NonNull;

use bytemuck::{Pod, cast};
use comm_core::internal::untyped::Action;

use crate::contexts::ContextHandle;
use crate::failure::Call;
use crate::thread_state::{Place, ThreadState};

/// Defines a body that calls a method of the core's context on the word, with operands of its type.
macro_rules! operations {
    ($($name:ident($($operand:ident),*) $(-> $result:ident)? = $method:ident;)*) => {$(
        #[inline(never)]
        pub(crate) extern "C" fn $name<T: Pod>(
            word: *const T,
            $($operand: T,)*
            pe: c_int,
            call: Call,
            context: ContextHandle,
        ) $(-> $result)? {
            let thread = ThreadState::get(call);
            let pe = thread.target(call, context, pe);
            let Place { area, offset } = thread.words(call, "the target", word, 1);
            match size_of::<T>() {
                4 => cast(call.check(thread.context().$method(area.narrow.at(pe, offset / 4), $(cast($operand)),*))),
                _ => cast(call.check(thread.context().$method(area.wide.at(pe, offset / 8), $(cast($operand)),*))),
            }
        }
    )*};
}

operations! {
    fetch() -> T = load;
    set(value) = store;
    swap(value) -> T = swap;
    compare_swap(expected, value) -> T = compare_exchange;
    add(value) = atomic_add;
    and(value) = atomic_and;
    or(value) = atomic_or;
    xor(value) = atomic_xor;
    fetch_add(value) -> T = fetch_add;
    fetch_and(value) -> T = fetch_and;
    fetch_or(value) -> T = fetch_or;
    fetch_xor(value) -> T = fetch_xor;
}

/// Defines a body that starts an action on the word. It gives the core the value, and the one expected.
macro_rules! non_blocking_operations {
    ($($name:ident($($operand:ident),*) = $action:ident $operands:tt;)*) => {$(
        #[inline(never)]
        pub(crate) unsafe extern "C" fn $name<T: Pod>(
            fetch: *mut T,
            word: *const T,
            $($operand: T,)*
            pe: c_int,
            call: Call,
            context: ContextHandle,
        ) {
            let thread = ThreadState::get(call);
            let pe = thread.target(call, context, pe);
            let Place { area, offset } = thread.words(call, "the target", word, 1);
            call.require("fetch", fetch.cast());
            let (calls, context, operands) = (&thread.library.non_blocking, thread.context(), $operands);
            // SAFETY: the caller's promise, the pointer is not null, and an error ends the job.
            call.check(unsafe {
                let into = NonNull::new_unchecked(fetch);
                match size_of::<T>() {
                    4 => calls.fetch(context, area.narrow.at(pe, offset / 4), (Action::$action, operands.map(cast)), into.cast()),
                    _ => calls.fetch(context, area.wide.at(pe, offset / 8), (Action::$action, operands.map(cast)), into.cast()),
                }
            });
        }
    )*};
}

non_blocking_operations! {
    start_fetch() = Load [T::zeroed(); 2];
    start_swap(value) = Swap [value; 2];
    start_compare_swap(expected, value) = CompareExchange [value, expected];
    start_fetch_add(value) = Add [value; 2];
    start_fetch_and(value) = And [value; 2];
    start_fetch_or(value) = Or [value; 2];
    start_fetch_xor(value) = Xor [value; 2];
}

pub(crate) fn lock(word: *mut i64, call: Call) {
    let (thread, _call) = (ThreadState::get(call), call.enter());
    let Place { area, offset } = thread.words(call, "lock", word, 1);
    call.check(area.lock(thread.context(), offset / 8));
}

/// Returns 0 if it has taken the lock.
pub(crate) fn try_lock(word: *mut i64, call: Call) -> c_int {
    let (thread, _call) = (ThreadState::get(call), call.enter());
    let Place { area, offset } = thread.words(call, "lock", word, 1);
    (!call.check(area.try_lock(thread.context(), offset / 8))).into()
}

pub(crate) fn unlock(word: *mut i64, call: Call) {
    let (thread, _call) = (ThreadState::get(call), call.enter());
    let Place { area, offset } = thread.words(call, "lock", word, 1);
    thread.quiet(call);
    call.check(area.unlock(thread.context(), offset / 8));
}
