//! A team's pending messages and collectives, and who drives them: the thread that holds the team, the helper when that
//! one is away, and as a guest any thread that holds an owned request.
//!
//! Threads other than the owner take the endpoint first, and never wait for the engine.

use std::cell::Cell;
use std::ops::DerefMut;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::engine::{Engine, Tally};
use super::sequence::EndpointRef;
use crate::group::{CLOSED, Group};
use crate::p2p::Endpoint;
use crate::progress::{Awaited, Background, Biased, Borrowed, Driver, Helper, Taken};
use crate::shm::inbox::CELLS;

/// How long the helper goes on looking after a step, for the peer's answer to it.
const HELPER_SPINS_FOR: Duration = Duration::from_micros(30);

struct Shared {
    group: Arc<Group>,
    endpoint: Biased<Endpoint>,
    engine: Biased<Engine>,
    tally: Arc<Tally>,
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
        let (engine, guests, (scopes, is_driven)) =
            (Engine::new(group), &group.owned_requests, Default::default());
        let (tally, endpoint) = (engine.tally.clone(), Biased::new(Endpoint::new(group), guests.clone()));
        let (group, engine) = (group.clone(), Biased::new(engine, guests.clone()));
        let shared = Arc::new(Shared { group, endpoint, engine, tally, scopes, is_driven });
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

    /// Counts a scope that has got its first request, or with -1 one that has ended. The helper drives the team
    /// while there are any. The endpoint may not be borrowed, here or in [`admit_guest`](Self::admit_guest).
    #[inline]
    pub(crate) fn count_scope(&self, change: isize) {
        let scopes = self.shared.scopes.load(Relaxed).wrapping_add_signed(change);
        self.shared.endpoint.share(scopes > 0);
        self.shared.engine.share(scopes > 0);
        self.shared.scopes.store(scopes, Relaxed);
        if change > 0 {
            self.call_helper();
        }
    }

    /// Counts an owned request, which a [`Guest`] may drive until it [leaves](Guest::leave).
    #[inline]
    pub(crate) fn admit_guest(&self, is_collective: bool) {
        self.shared.group.owned_requests.fetch_add(1, Relaxed);
        self.shared.endpoint.admit_guests();
        if is_collective {
            self.shared.engine.admit_guests();
        }
        self.call_helper();
    }

    #[inline]
    fn call_helper(&self) {
        if !self.is_known_to_helper.replace(true) {
            self.helper.add(self.shared.clone());
        }
        self.helper.wake();
    }

    pub(crate) fn guest(&self) -> Guest {
        Guest(self.shared.clone())
    }

    #[inline]
    pub(crate) fn tally(&self) -> &Tally {
        &self.shared.tally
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
        catch_up(self, || Some(self.endpoint()))
    }

    fn is_busy_on_node_only(&self) -> bool {
        !self.endpoint().may_need_link(self.group())
    }

    fn is_inbox_empty(&self) -> bool {
        self.endpoint().is_inbox_empty(self.group())
    }

    fn unblock_inbox(&self) {
        self.endpoint().unblock_inbox(self.group());
    }
}

fn catch_up<E: DerefMut<Target = Endpoint>>(driver: &impl Driver, endpoint: impl Fn() -> Option<E>) -> bool {
    let group = driver.group();
    let Some((stranded, mark)) = endpoint().map(|it| (it.stranded(group), it.reader.mark(&group.segment)))
    else {
        return false;
    };
    let is_past = || endpoint().is_some_and(|endpoint| endpoint.reader.is_past(mark));
    // One turn reads all that has come from other nodes.
    driver.progress();
    let _ = (0..CELLS).all(|_| !is_past() && driver.progress());
    is_past() && endpoint().map(|mut endpoint| endpoint.end_stranded(stranded)).is_some()
}

/// Any thread's handle. It reaches the team only while an owned request is counted.
pub(crate) struct Guest(Arc<Shared>);

impl Guest {
    #[inline]
    pub(crate) fn endpoint(&self) -> Option<Taken<'_, Endpoint>> {
        self.0.endpoint.visit()
    }

    #[inline]
    pub(crate) fn tally(&self) -> &Tally {
        &self.0.tally
    }

    #[inline]
    pub(crate) fn leave(&self) {
        self.0.group.owned_requests.fetch_sub(1, Relaxed);
    }

    /// [`Driver::progress`] for a caller that has the endpoint.
    #[inline]
    pub(crate) fn drive(&self, endpoint: &mut Endpoint) -> bool {
        let group = self.group();
        // The buffers of a team that has failed are taken back only after a borrow, which the endpoint holds up.
        if group.gate() & CLOSED != 0 {
            return false;
        }
        self.0.is_driven.store(true, Relaxed);
        let messages = endpoint.progress(group, true);
        let moved = messages
            | self.engine().is_some_and(|mut engine| engine.progress(group, EndpointRef::Helper(endpoint)));
        moved.then(|| group.job.count_background_step()).is_some()
    }

    /// The owner has it throughout a blocking collective, but that begins only once the queue is empty.
    #[inline]
    fn engine(&self) -> Option<Taken<'_, Engine>> {
        self.0.engine.has_guests().then(|| self.0.engine.take())?
    }

    /// Whom the first collective of the queue waits for, unless the owner has the engine just now.
    pub(crate) fn awaited(&self, endpoint: &Endpoint) -> Option<Awaited> {
        Some(self.engine()?.awaited(self.group(), endpoint))
    }
}

impl Driver for Guest {
    #[inline]
    fn group(&self) -> &Group {
        &self.0.group
    }

    fn is_owner(&self) -> bool {
        false
    }

    fn progress(&self) -> bool {
        self.endpoint().is_some_and(|mut endpoint| self.drive(&mut endpoint))
    }

    fn catch_up(&self) -> bool {
        catch_up(self, || self.endpoint())
    }

    fn is_inbox_empty(&self) -> bool {
        self.endpoint().is_some_and(|endpoint| endpoint.is_inbox_empty(self.group()))
    }

    fn unblock_inbox(&self) {
        self.endpoint().into_iter().for_each(|mut endpoint| endpoint.unblock_inbox(self.group()));
    }
}

impl Background for Shared {
    fn has_requests(&self) -> bool {
        self.scopes.load(Relaxed) + self.group.owned_requests.load(Relaxed) > 0
            && self.group.gate() & CLOSED == 0
    }

    fn drive(&self) -> bool {
        if self.is_driven.swap(false, Relaxed) {
            return false;
        }
        let Some(mut endpoint) = self.endpoint.take() else { return false };
        let Some(mut engine) = self.engine.take() else { return false };
        let (group, mut moved_at) = (&*self.group, None::<Instant>);
        group.span.iter().for_each(|span| span.network.hand_over());
        // The owner takes back the buffers of a team that has failed only after a borrow, which this holds up.
        while group.gate() & CLOSED == 0 && !engine.is_wanted() && !endpoint.is_wanted() {
            if endpoint.progress(group, false) | engine.progress(group, EndpointRef::Helper(&mut endpoint)) {
                moved_at = Some(Instant::now());
                group.job.count_background_step();
            } else if !group.job.spins || moved_at.is_none_or(|then| then.elapsed() > HELPER_SPINS_FOR) {
                break;
            }
        }
        // The owner may be asleep in a wait for what has just been done.
        moved_at.inspect(|_| group.own().control.wake()).is_some()
    }
}
