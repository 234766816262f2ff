//! A thread's state in the library: a context of the core, and what it has lately looked up.
//!
//! Unless threads may call at once there is one common state, which all share and which takes no lock.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use comm_core::internal::untyped::{self, Area};
use unicomm::Context;

use crate::contexts::{ContextHandle, DEFAULT};
use crate::failure::Call;
use crate::globals;
use crate::library::{self, Library};
use crate::memory::Block;

/// Programs work on a few arrays and contexts at a time.
const REMEMBERED: usize = 8;

static COMMON: AtomicPtr<ThreadState> = AtomicPtr::new(ptr::null_mut());

thread_local!(static OWN: RefCell<Option<Box<ThreadState>>> = const { RefCell::new(None) });

pub(crate) struct ThreadState {
    context: NonNull<Context>,
    /// The same, unless that is the world's own.
    own_context: Option<Box<Context>>,
    pub(crate) library: &'static Library,
    blocks: [Cell<Block>; REMEMBERED],
    /// The entry of `blocks` that is replaced next.
    oldest: Cell<usize>,
    /// By their handle: contexts, and the PE in the world of each member of their team.
    members: [Cell<(ContextHandle, *const [usize])>; REMEMBERED],
    removals: Cell<usize>,
    random_state: Cell<u64>,
}

/// A place in symmetric memory, which has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub(crate) area: &'a Area,
    pub(crate) offset: usize,
}

pub(crate) fn open_common(library: &'static Library) {
    // The world's own context, so that the core knows that a PE which waits does nothing else.
    let context = library.world.with(|world| NonNull::from(untyped::context_of(world)));
    // Pairs with the acquire in `ThreadState::get`.
    COMMON.store(Box::leak(Box::new(ThreadState::new(library, context, None))), Release);
}

pub(crate) fn close_common() {
    COMMON.store(ptr::null_mut(), Relaxed);
}

/// Lets go of the calling thread's context, which would keep the finalized job's memory mapped.
pub(crate) fn close_own() {
    let _ = OWN.try_with(RefCell::take);
}

impl ThreadState {
    fn new(library: &'static Library, context: NonNull<Context>, own_context: Option<Box<Context>>) -> Self {
        let (blocks, members) = ([const { Cell::new(Block::NONE) }; _], [const { Cell::new(NO_MEMBERS) }; _]);
        Self {
            context,
            own_context,
            library,
            blocks,
            oldest: Cell::new(0),
            members,
            removals: Cell::new(0),
            random_state: Cell::new(0),
        }
    }

    /// The calling thread's, for the length of one call.
    #[inline(always)]
    pub(crate) fn get<'a>(call: Call) -> &'a Self {
        // SAFETY: it is null or has been leaked, and the program lets one thread at a time use it.
        unsafe { COMMON.load(Acquire).as_ref() }.unwrap_or_else(|| Self::of_thread(call))
    }

    #[inline(never)]
    fn of_thread<'a>(call: Call) -> &'a Self {
        let library = library::running(call);
        let make = || {
            let world = library.world_ref().unwrap_or_else(|| library::refuse(call));
            let mut thread = Box::new(Self::new(library, NonNull::dangling(), None));
            thread.context =
                NonNull::from(&**thread.own_context.insert(Box::new(call.check(world.context()))));
            thread
        };
        let thread = OWN.try_with(|own| {
            let current =
                own.borrow().as_deref().filter(|own| ptr::eq(own.library, library)).map(ptr::from_ref);
            current.unwrap_or_else(|| {
                let made = make();
                ptr::from_ref(&**own.borrow_mut().insert(made))
            })
        });
        // Exit handlers run after the thread's own state is gone.
        // SAFETY: it lives until the thread ends or the library starts again, or for ever.
        let thread = unsafe { &*thread.unwrap_or_else(|_| Box::into_raw(make())) };
        // The program orders a removal before any use of the same address or handle again.
        let removals = library.removals.load(Relaxed);
        if thread.removals.replace(removals) != removals {
            thread.forget();
        }
        thread
    }

    /// Has every thread forget what it has looked up.
    pub(crate) fn note_removal(&self) {
        self.library.removals.fetch_add(1, Relaxed);
        self.forget();
    }

    fn forget(&self) {
        self.blocks.iter().for_each(|block| block.set(Block::NONE));
        self.members.iter().for_each(|members| members.set(NO_MEMBERS));
        self.oldest.set(0);
    }

    #[inline(always)]
    pub(crate) fn context(&self) -> &Context {
        // SAFETY: it is this state's own, or that of the world, which outlasts all calls.
        unsafe { self.context.as_ref() }
    }

    /// Completes the calls of all of this PE's threads.
    #[inline]
    pub(crate) fn quiet(&self, call: Call) {
        call.check(if self.is_common() {
            self.context().quiet()
        } else {
            untyped::quiet_all(self.context())
        });
        self.complete_non_blocking(call);
    }

    /// It follows the flush of a quiet, whose round trip brings the answers too.
    #[inline]
    pub(crate) fn complete_non_blocking(&self, call: Call) {
        call.check(self.library.non_blocking.complete(self.context(), &|_| true));
    }

    /// Whether every write of this PE has gone through this state.
    #[inline]
    pub(crate) fn is_common(&self) -> bool {
        self.own_context.is_none()
    }

    /// A number with no pattern that a program's calls could fall in step with. Searches for any variable
    /// start there, so that a series of them finds each that meets its condition.
    pub(crate) fn next_random(&self) -> usize {
        self.random_state.set(self.random_state.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        ((self.random_state.get() ^ self.random_state.get() >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32)
            as usize
    }

    /// The number in the world of a PE of the context's team.
    #[inline(always)]
    pub(crate) fn target(&self, call: Call, context: ContextHandle, pe: c_int) -> usize {
        if context == DEFAULT && (pe as usize) < self.library.world.members.len() {
            return pe as usize;
        }
        self.target_in_team(call, context, pe)
    }

    #[inline(never)]
    fn target_in_team(&self, call: Call, context: ContextHandle, pe: c_int) -> usize {
        let members = self.members(call, context);
        members.get(pe as usize).copied().unwrap_or_else(|| no_such_pe(call, pe, members.len()))
    }

    pub(crate) fn members(&self, call: Call, context: ContextHandle) -> &[usize] {
        let entry = &self.members[context.0 % REMEMBERED];
        if entry.get().0 != context || context == NO_MEMBERS.0 {
            entry.set((context, crate::contexts::members(call, self.library, context)));
        }
        // SAFETY: they live as long as the context, which is forgotten when it is destroyed.
        unsafe { &*entry.get().1 }
    }

    /// Where `len` bytes from `address` are, if all lie in one block of symmetric memory.
    #[inline(always)]
    pub(crate) fn find(&self, address: *const u8, len: usize) -> Option<Place<'_>> {
        let remembered = self.blocks.iter().map(Cell::get).find(|block| block.holds(address.addr()));
        let block = remembered.or_else(|| self.look_up(address.addr()))?;
        let offset = address.addr() - block.start;
        // SAFETY: a block that holds an address has an area, and is forgotten when that is freed.
        (len <= block.len - offset).then(|| Place { area: unsafe { &*block.area }, offset })
    }

    #[inline(never)]
    fn look_up(&self, address: usize) -> Option<Block> {
        let block = self.library.directory.read(|directory| directory.find(address))?;
        self.blocks[self.oldest.replace((self.oldest.get() + 1) % REMEMBERED)].set(block);
        Some(block)
    }

    /// Like [`find`](Self::find), for the argument called `name`, which must be symmetric.
    #[inline(always)]
    pub(crate) fn place(&self, call: Call, name: &'static str, address: *const u8, len: usize) -> Place<'_> {
        self.find(address, len).unwrap_or_else(|| self.not_symmetric(call, name, address, len))
    }

    /// The same for `count` words, which must be aligned.
    #[inline(always)]
    pub(crate) fn words<T>(
        &self,
        call: Call,
        name: &'static str,
        address: *const T,
        count: usize,
    ) -> Place<'_> {
        if !address.is_aligned() {
            misaligned(call, name, address.cast(), align_of::<T>());
        }
        self.place(call, name, address.cast(), count.saturating_mul(size_of::<T>()))
    }

    #[cold]
    pub(crate) fn not_symmetric(&self, call: Call, name: &str, address: *const u8, len: usize) -> ! {
        match self.look_up(address.addr()) {
            Some(block) => call.fail(format_args!(
                "{len} bytes from {name}, {address:p}, run past the end of its symmetric block, which has {} more",
                block.start + block.len - address.addr()
            )),
            None => call.fail(format_args!(
                "{name}, {address:p}, is not symmetric; use memory from shmem_malloc that has not been freed, {}",
                globals::obstacle().map_or(
                    "or a global or static variable of the executable".into(),
                    |obstacle| format!("since {obstacle}")
                )
            )),
        }
    }
}

const NO_MEMBERS: (ContextHandle, *const [usize]) = (ContextHandle(0), &[]);

#[cold]
fn no_such_pe(call: Call, pe: c_int, size: usize) -> ! {
    call.fail(format_args!("PE {pe} is out of range: the PEs are 0 to {}", size - 1))
}

#[cold]
fn misaligned(call: Call, name: &str, address: *const u8, align: usize) -> ! {
    call.fail(format_args!("{name}, {address:p}, is not aligned to {align} bytes"))
}
