//! The state of the library in this process, and who may touch it when.

use std::cell::UnsafeCell;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};
use std::sync::{Mutex, PoisonError};

use comm_core::internal::untyped::{NonBlocking, TeamRef};

use crate::contexts::Contexts;
use crate::failure::Call;
use crate::memory::Directory;
use crate::teams::{TeamState, Teams};
use crate::thread_state;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Uninitialized,
    Running,
    Finalized,
    /// The program is exiting, and has not finalized.
    Left,
    /// This process is the child of a PE's `fork`.
    Forked,
    /// A thread is ending the job.
    Ending,
}

const STAGES: [Stage; 6] =
    [Stage::Uninitialized, Stage::Running, Stage::Finalized, Stage::Left, Stage::Forked, Stage::Ending];

static STAGE: AtomicU8 = AtomicU8::new(0);
static LIBRARY: AtomicPtr<Library> = AtomicPtr::new(ptr::null_mut());

/// There is one for each time that the library starts. It is never freed, though finalizing empties it.
pub(crate) struct Library {
    pub(crate) pe: usize,
    pub(crate) thread_level: i32,
    /// The most bytes that a PE's blocks may have together. It is the same on all PEs.
    pub(crate) heap_limit: usize,
    pub(crate) world_ref: Mutex<Option<TeamRef>>,
    pub(crate) non_blocking: NonBlocking,
    pub(crate) world: TeamState,
    /// A second world on which active sets are formed, if another thread can be in a collective of the first.
    pub(crate) set_parent: Option<TeamState>,
    pub(crate) teams: Guarded<Teams>,
    pub(crate) contexts: Guarded<Contexts>,
    pub(crate) directory: Guarded<Directory>,
    /// Grows when memory is freed or a context destroyed, which makes what threads remember stale.
    pub(crate) removals: AtomicUsize,
}

impl Library {
    /// The world for any thread, unless it has been finalized.
    pub(crate) fn world_ref(&self) -> Option<TeamRef> {
        comm_core::internal::lock(&self.world_ref).clone()
    }
}

/// A number for a team or a context that the process has not used, and that no predefined one has.
pub(crate) fn new_handle() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(3);
    NEXT.fetch_add(1, Relaxed)
}

/// A value with a lock, which is taken only if threads may call the library at once.
pub(crate) struct Guarded<T> {
    lock: Option<Mutex<()>>,
    value: UnsafeCell<T>,
}

// SAFETY: either the lock keeps threads apart, or the program does, as its thread level promises.
unsafe impl<T: Send> Sync for Guarded<T> {}

impl<T> Guarded<T> {
    pub(crate) fn new(value: T, is_shared: bool) -> Self {
        Self { lock: is_shared.then(Mutex::default), value: value.into() }
    }

    /// Runs `body`, which must not change this same value.
    #[inline(always)]
    pub(crate) fn read<R>(&self, body: impl FnOnce(&T) -> R) -> R {
        let _guard = self.lock.as_ref().map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: no other thread is here, and this one has no reference from `change`.
        body(unsafe { &*self.value.get() })
    }

    /// Runs `body`, which must not use this same value otherwise.
    pub(crate) fn change<R>(&self, body: impl FnOnce(&mut T) -> R) -> R {
        let _guard = self.lock.as_ref().map(|lock| lock.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: no other thread is here, and this one has no other reference.
        body(unsafe { &mut *self.value.get() })
    }
}

#[inline]
pub(crate) fn stage() -> Stage {
    STAGES[usize::from(STAGE.load(Acquire))]
}

pub(crate) fn begin(library: Library) -> &'static Library {
    let library = Box::leak(Box::new(library));
    // Both pair with the loads in `stage` and `get`: who sees either sees the library whole.
    LIBRARY.store(library, Release);
    STAGE.store(Stage::Running as u8, Release);
    library
}

/// Refuses calls from now on, and returns the stage before.
pub(crate) fn close(stage: Stage) -> Stage {
    thread_state::close_common();
    STAGES[usize::from(STAGE.swap(stage as u8, AcqRel))]
}

/// The library that was set up last, if any.
#[inline]
pub(crate) fn get() -> Option<&'static Library> {
    // SAFETY: it is null or has been leaked.
    unsafe { LIBRARY.load(Acquire).as_ref() }
}

#[inline]
pub(crate) fn running(call: Call) -> &'static Library {
    get().filter(|_| STAGE.load(Acquire) == Stage::Running as u8).unwrap_or_else(|| refuse(call))
}

#[cold]
pub(crate) fn refuse(call: Call) -> ! {
    call.fail(match stage() {
        Stage::Uninitialized => "it was called before shmem_init",
        Stage::Left => "this PE has left the job at exit; register exit handlers after shmem_init",
        Stage::Forked => "it was called in the child of a fork, which is not a PE",
        Stage::Ending => "it was called while the job was being ended",
        _ => "it was called after shmem_finalize",
    })
}
