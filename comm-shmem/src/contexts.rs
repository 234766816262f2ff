//! Contexts, and ordering.
//!
//! A context only says how PEs are numbered and whose writes a quiet completes. The writes themselves go
//! through the calling thread's state, so a context is safe to share and costs nothing to make.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;
use std::slice;
use std::sync::Arc;

use comm_core::internal::untyped;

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

/// A `shmem_ctx_session_config_t`.
#[repr(C)]
pub(crate) struct SessionConfig {
    total_ops: usize,
}

const SESSION_TOTAL_OPS: i64 = 1;

#[derive(Clone)]
struct Entry {
    team: TeamHandle,
    members: Arc<[usize]>,
}

pub(crate) struct Contexts {
    live: BTreeMap<ContextHandle, Entry>,
}

impl ContextHandle {
    /// Set in the handle of a context that one thread alone uses.
    const PRIVATE_BIT: usize = 1 << 62;
}

impl Contexts {
    pub(crate) fn new(world: Arc<[usize]>) -> Self {
        Self { live: [(DEFAULT, Entry { team: WORLD, members: world })].into() }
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
            let mark = if options & PRIVATE == 0 { 0 } else { ContextHandle::PRIVATE_BIT };
            let context = ContextHandle(library::new_handle() | mark);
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
        Some(thread) if context.0 & ContextHandle::PRIVATE_BIT != 0 => {
            call.check(thread.context().quiet());
            thread.complete_non_blocking(call);
        }
        Some(thread) => thread.quiet(call),
        None => {}
    }
}

/// Completes what any context of this PE has issued to some PEs of this one's team.
pub(crate) unsafe fn quiet_pes(call: Call, context: ContextHandle, pes: *const c_int, count: usize) {
    let Some(thread) = state_of(call, context).filter(|_| count > 0) else { return };
    call.require("target_pes", pes.cast());
    // SAFETY: the caller's promise.
    let targets =
        unsafe { slice::from_raw_parts(pes, count) }.iter().map(|&pe| thread.target(call, context, pe));
    let _call = call.enter();
    call.check(untyped::quiet_ranks(thread.context(), targets.clone()));
    if !thread.library.non_blocking.is_empty() {
        let targets = BTreeSet::from_iter(targets);
        call.check(thread.library.non_blocking.complete(thread.context(), &|pe| targets.contains(&pe)));
    }
}

/// A session is a hint that short calls may be gathered, which they are in any case.
pub(crate) fn check_session(call: Call, context: ContextHandle, config: *const SessionConfig, mask: i64) {
    if state_of(call, context).is_some() && mask & SESSION_TOTAL_OPS != 0 {
        call.require("config", config.cast());
    }
}
