//! Contexts, and ordering.
//!
//! A context only says how PEs are numbered and whose writes a quiet completes. The writes themselves go
//! through the calling thread's state, so a context is safe to share and costs nothing to make.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::failure::Call;
use crate::library::{self, Library, Stage};
use crate::teams::{self, TeamHandle, WORLD};
use crate::thread_state::ThreadState;

/// A `shmem_ctx_t`. No number is used twice, so a stale one is noticed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(crate) struct ContextHandle(pub(crate) usize);

const INVALID: ContextHandle = ContextHandle(0);
pub(crate) const DEFAULT: ContextHandle = ContextHandle(1);

const PRIVATE: i64 = 2;
const ALL_OPTIONS: i64 = 7;

#[derive(Clone)]
struct Entry {
    team: TeamHandle,
    members: Arc<[usize]>,
}

pub(crate) struct Contexts {
    live: BTreeMap<ContextHandle, Entry>,
    made: usize,
}

impl ContextHandle {
    /// Set in the handle of a context that one thread alone uses.
    const PRIVATE_BIT: usize = 1 << 62;
}

impl Contexts {
    pub(crate) fn new(world: Arc<[usize]>) -> Self {
        Self { live: [(DEFAULT, Entry { team: WORLD, members: world })].into(), made: DEFAULT.0 }
    }

    pub(crate) fn remove_those_of(&mut self, team: TeamHandle) {
        self.live.retain(|_, entry| entry.team != team);
    }
}

fn entry(call: Call, library: &Library, context: ContextHandle) -> Entry {
    library.contexts.read(|contexts| contexts.live.get(&context).cloned()).unwrap_or_else(|| match context {
        INVALID => call.fail("the context is SHMEM_CTX_INVALID"),
        _ => call.fail("the context has been destroyed, or was never made"),
    })
}

/// The PE in the world of each member of the context's team, valid until the context is destroyed.
pub(crate) fn members(call: Call, library: &Library, context: ContextHandle) -> *const [usize] {
    Arc::as_ptr(&entry(call, library, context).members)
}

pub(crate) unsafe fn create(call: Call, team: TeamHandle, options: i64, into: *mut ContextHandle) -> i32 {
    let members =
        teams::with(call, team, |state| state.members.clone()).filter(|_| options & !ALL_OPTIONS == 0);
    let context = members.map_or(INVALID, |members| {
        library::running(call).contexts.change(|contexts| {
            contexts.made += 1;
            let mark = if options & PRIVATE == 0 { 0 } else { ContextHandle::PRIVATE_BIT };
            let context = ContextHandle(contexts.made | mark);
            contexts.live.insert(context, Entry { team, members });
            context
        })
    });
    // SAFETY: the caller's promise.
    unsafe { call.give(into, context) };
    (context == INVALID).into()
}

pub(crate) fn destroy(call: Call, context: ContextHandle) {
    if context == INVALID || !matches!(library::stage(), Stage::Uninitialized | Stage::Running) {
        return;
    } else if context == DEFAULT {
        call.fail("SHMEM_CTX_DEFAULT cannot be destroyed");
    }
    quiet(call, context);
    let thread = ThreadState::get(call);
    thread.library.contexts.change(|contexts| contexts.live.remove(&context));
    thread.note_removal();
}

pub(crate) unsafe fn get_team(call: Call, context: ContextHandle, into: *mut TeamHandle) -> i32 {
    let library = library::running(call);
    let team = if context == INVALID { teams::INVALID } else { entry(call, library, context).team };
    // SAFETY: the caller's promise.
    unsafe { call.give(into, team) };
    (context == INVALID).into()
}

/// The thread state that orders the context's writes, unless it is `SHMEM_CTX_INVALID`, which has none.
#[inline(always)]
fn state_of<'a>(call: Call, context: ContextHandle) -> Option<&'a ThreadState> {
    let thread = ThreadState::get(call);
    if context != DEFAULT && context != INVALID {
        thread.members(call, context);
    }
    (context != INVALID).then_some(thread)
}

#[inline]
pub(crate) fn fence(call: Call, context: ContextHandle) {
    // All threads share one link, which keeps its frames in order.
    if let Some(thread) = state_of(call, context) {
        call.check(thread.context().fence());
    }
}

#[inline]
pub(crate) fn quiet(call: Call, context: ContextHandle) {
    match state_of(call, context) {
        Some(thread) if context.0 & ContextHandle::PRIVATE_BIT != 0 => call.check(thread.context().quiet()),
        Some(thread) => thread.quiet(call),
        None => {}
    }
}
