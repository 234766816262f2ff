//! A team's pending messages and collectives, which its own thread drives, and the helper when that one is away.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::engine::Engine;
use super::sequence::EndpointRef;
use crate::group::{CLOSED, Group};
use crate::p2p::Endpoint;
use crate::progress::{Background, Biased, Borrowed, Driver, Helper};
use crate::shm::inbox::CELLS;

/// How long the helper goes on looking after a step, for the peer's answer to it.
const HELPER_SPINS_FOR: Duration = Duration::from_micros(30);

struct Shared {
    group: Arc<Group>,
    endpoint: Biased<Endpoint>,
    engine: Biased<Engine>,
    /// How many scopes have requests. Only the owner writes it.
    scopes: AtomicUsize,
    /// Whether the owner has driven the team since the helper last looked. A wrong value only costs time.
    is_driven: AtomicBool,
}

/// The owner's handle. It cannot be cloned or shared, so one thread at a time is the owner.
pub(crate) struct TeamState {
    shared: Arc<Shared>,
    pub(crate) helper: Arc<Helper>,
    is_known_to_helper: Cell<bool>,
}

impl TeamState {
    pub(crate) fn new(group: &Arc<Group>, helper: Arc<Helper>) -> Self {
        let (endpoint, engine) = (Biased::new(Endpoint::new(group)), Biased::new(Engine::new(group)));
        let (scopes, is_driven) = Default::default();
        let shared = Arc::new(Shared { group: group.clone(), endpoint, engine, scopes, is_driven });
        Self { shared, helper, is_known_to_helper: Cell::new(false) }
    }

    /// Nothing waits, or calls the user's code, while it has this.
    #[inline(always)]
    pub(crate) fn endpoint(&self) -> Borrowed<'_, Endpoint> {
        // SAFETY: this is the owner.
        unsafe { self.shared.endpoint.try_borrow() }.expect("no wait holds the endpoint")
    }

    /// The engine, unless a blocking collective further up the stack has it.
    #[inline(always)]
    pub(crate) fn engine(&self) -> Option<Borrowed<'_, Engine>> {
        // SAFETY: this is the owner.
        unsafe { self.shared.engine.try_borrow() }
    }

    #[inline]
    pub(super) fn endpoint_ref(&self) -> EndpointRef<'_> {
        EndpointRef::Owner(&self.shared.endpoint)
    }

    /// Counts a scope that has got its first request, or with -1 one that has ended. The helper drives the team while there are any.
    #[inline]
    pub(crate) fn count_scope(&self, change: isize) {
        let scopes = self.shared.scopes.load(Relaxed).wrapping_add_signed(change);
        self.shared.endpoint.share(scopes > 0);
        self.shared.engine.share(scopes > 0);
        self.shared.scopes.store(scopes, Relaxed);
        if change > 0 {
            if !self.is_known_to_helper.replace(true) {
                self.helper.add(self.shared.clone());
            }
            self.helper.wake();
        }
    }
}

impl Drop for TeamState {
    fn drop(&mut self) {
        if self.is_known_to_helper.get() {
            self.helper.remove(&*self.shared);
        }
    }
}

impl Driver for TeamState {
    fn group(&self) -> &Group {
        &self.shared.group
    }

    fn progress(&self) -> bool {
        let group = self.group();
        if group.gate() & CLOSED != 0 {
            return false;
        }
        self.shared.is_driven.store(true, Relaxed);
        let messages = self.endpoint().progress(group, true);
        messages | self.engine().is_some_and(|mut engine| engine.progress(group, self.endpoint_ref()))
    }

    fn catch_up(&self) -> bool {
        let mark = self.endpoint().reader.mark(&self.group().segment);
        // One turn reads all that has come from other nodes.
        self.progress();
        let is_past = || self.endpoint().reader.is_past(mark);
        let _ = (0..CELLS).all(|_| !is_past() && self.progress());
        is_past()
    }

    fn inbox_blocked_for(&self) -> Duration {
        self.endpoint().reader.blocked_for(&self.group().segment)
    }
}

impl Background for Shared {
    fn has_requests(&self) -> bool {
        self.scopes.load(Relaxed) > 0
    }

    fn drive(&self) -> bool {
        if self.is_driven.swap(false, Relaxed) {
            return false;
        }
        let (Some(mut engine), Some(mut endpoint)) = (self.engine.take(), self.endpoint.take()) else {
            return false;
        };
        let (group, mut moved_at) = (&*self.group, None::<Instant>);
        group.span.iter().for_each(|span| span.network.hand_over());
        // The owner takes back the buffers of a team that has failed only after a borrow, which this holds up.
        while group.gate() & CLOSED == 0 && !engine.is_wanted() && !endpoint.is_wanted() {
            if endpoint.progress(group, false) | engine.progress(group, EndpointRef::Helper(&mut endpoint)) {
                moved_at = Some(Instant::now());
            } else if !group.job.spins || moved_at.is_none_or(|then| then.elapsed() > HELPER_SPINS_FOR) {
                break;
            }
        }
        // The owner may be asleep in a wait for what has just been done.
        moved_at.inspect(|_| group.own().control.wake()).is_some()
    }
}
