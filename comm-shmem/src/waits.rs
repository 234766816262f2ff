//! Waits and tests on this PE's own symmetric variables.

use std::cmp::Ordering;
use std::ffi::c_int;
use std::sync::atomic::Ordering::Acquire;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};

use bytemuck::{Pod, cast};
use comm_core::internal::untyped;

use crate::failure::Call;
use crate::thread_state::ThreadState;

pub(crate) const CMP_NE: c_int = 2;

/// A comparison, as a bit for each of less, equal and greater.
#[derive(Clone, Copy)]
struct Comparison(u8);

impl Comparison {
    #[inline(always)]
    fn new(call: Call, code: c_int) -> Self {
        /// From `SHMEM_CMP_EQ`, which is 1: equal, not equal, greater, at least, less, at most.
        const BITS: [u8; 6] = [0b010, 0b101, 0b100, 0b110, 0b001, 0b011];
        #[cold]
        fn unknown(call: Call, code: c_int) -> ! {
            call.fail(format_args!("cmp is {code}, and none of the SHMEM_CMP constants"))
        }
        Self(BITS.get((code as usize).wrapping_sub(1)).copied().unwrap_or_else(|| unknown(call, code)))
    }

    #[inline(always)]
    fn allows(self, order: Ordering) -> bool {
        self.0 >> (order as i8 + 1) & 1 == 1
    }
}

/// # Safety
/// The word is symmetric and aligned.
#[inline(always)]
unsafe fn load<T: Pod>(word: *const T) -> T {
    // SAFETY: the caller's promise. Each pairs with the release of an atomic or a signal, or with a fence.
    unsafe {
        match size_of::<T>() {
            2 => cast((*word.cast::<AtomicU16>()).load(Acquire)),
            4 => cast((*word.cast::<AtomicU32>()).load(Acquire)),
            _ => cast((*word.cast::<AtomicU64>()).load(Acquire)),
        }
    }
}

/// Checks the arguments, and returns a look at the word that gives its value if the comparison holds.
#[inline(always)]
fn watch<T: Pod + Ord>(
    thread: &ThreadState,
    word: *const T,
    cmp: c_int,
    value: T,
    call: Call,
) -> impl Fn() -> Option<T> {
    thread.words(call, "the variable", word, 1);
    let comparison = Comparison::new(call, cmp);
    // SAFETY: just checked.
    move || Some(unsafe { load(word) }).filter(|seen| comparison.allows(seen.cmp(&value)))
}

/// Returns the value that it saw.
#[inline(never)]
pub(crate) extern "C" fn wait<T: Pod + Ord>(word: *const T, cmp: c_int, value: T, call: Call) -> T {
    let thread = ThreadState::get(call);
    let look = watch(thread, word, cmp, value, call);
    look().unwrap_or_else(|| {
        let _call = call.enter();
        call.check(untyped::wait(thread.context(), "wait_until", look))
    })
}

#[inline(never)]
pub(crate) extern "C" fn test<T: Pod + Ord>(word: *const T, cmp: c_int, value: T, call: Call) -> c_int {
    let thread = ThreadState::get(call);
    let look = watch(thread, word, cmp, value, call);
    (look().is_some() || persist(thread, call, Mode::Test, &mut || look().map(|_| 1)).is_some()).into()
}

pub(crate) fn fetch_signal(word: *const u64, call: Call) -> u64 {
    ThreadState::get(call).words(call, "sig_addr", word, 1);
    // SAFETY: just checked.
    unsafe { load(word) }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Wait,
    Test,
}

/// What the variables are compared with.
#[derive(Clone, Copy)]
pub(crate) enum Values<T> {
    One(T),
    Each(*const T),
}

/// Which variables must meet the condition, and what the call returns.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    /// Whether all have.
    All,
    /// The index of one, or `SIZE_MAX`.
    Any,
    /// How many have, with their indices written here.
    Listed(*mut usize),
}

fn persist(
    thread: &ThreadState,
    call: Call,
    mode: Mode,
    look: &mut dyn FnMut() -> Option<usize>,
) -> Option<usize> {
    let _call = call.enter();
    call.check(match mode {
        Mode::Wait => untyped::wait(thread.context(), "wait_until", look).map(Some),
        Mode::Test => untyped::test(thread.context(), "test", look),
    })
}

/// Watches the `count` variables whose `status` is 0, or all if that is null.
#[inline(never)]
#[allow(clippy::too_many_arguments)]
pub(crate) unsafe fn many<T: Pod + Ord>(
    words: *const T,
    count: usize,
    status: *const c_int,
    cmp: c_int,
    values: Values<T>,
    mode: Mode,
    goal: Goal,
    call: Call,
) -> usize {
    let (thread, comparison) = (ThreadState::get(call), Comparison::new(call, cmp));
    // SAFETY: the caller's promise.
    let is_watched = |index: usize| status.is_null() || unsafe { status.add(index).read() } == 0;
    let watched = |from, to| (from..to).filter(|&index| is_watched(index));
    if watched(0, count).next().is_none() {
        return match goal {
            Goal::All => 1,
            Goal::Any => usize::MAX,
            Goal::Listed(_) => 0,
        };
    }
    thread.words(call, "ivars", words, count);
    if let Values::Each(values) = values {
        call.require("cmp_values", values.cast());
    }
    // SAFETY: the words have been checked, and the caller promises as many values.
    let is_met = |&index: &usize| unsafe {
        let value = match values {
            Values::One(value) => value,
            Values::Each(values) => values.add(index).read(),
        };
        comparison.allows(load(words.add(index)).cmp(&value))
    };
    match goal {
        Goal::All => {
            // Each must be seen to meet the condition once; it need not stay so.
            let mut pending = watched(0, count).peekable();
            let mut look = || {
                while pending.next_if(is_met).is_some() {}
                pending.peek().is_none().then_some(1)
            };
            persist(thread, call, mode, &mut look).unwrap_or(0)
        }
        Goal::Any => {
            let first = thread.next_random() % count;
            let mut look = || watched(first, count).chain(watched(0, first)).find(is_met);
            persist(thread, call, mode, &mut look).unwrap_or(usize::MAX)
        }
        Goal::Listed(indices) => {
            call.require("indices", indices.cast());
            // SAFETY: the caller promises room for `count`.
            let list = |(place, index)| unsafe { indices.add(place).write(index) };
            let mut look = || {
                Some(watched(0, count).filter(is_met).enumerate().map(list).count()).filter(|&met| met > 0)
            };
            persist(thread, call, mode, &mut look).unwrap_or(0)
        }
    }
}
