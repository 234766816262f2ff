//! What a team does for owned requests that no thread is waiting for: it wakes the tasks that await some, and keeps the
//! buffers of *orphans*, which were dropped before their end.
//!
//! Wakers and destructors are the user's code, so they never run under a lock. The table is locked after the endpoint.

use std::cell::{Cell, OnceCell};
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::Waker;
use std::thread::{self, JoinHandle};
use std::time::Instant;

use super::Key;
use super::pending::Kept;
use super::waiting::{GLANCE_EVERY, Handle, Holder};
use crate::api::team::Team;
use crate::base::background;
use crate::base::site::Line;
use crate::base::system::lock;
use crate::collective::{Guest, TeamState, Ticket};
use crate::diagnose::report::new_watchdog;
use crate::group::{CLOSED, Group};
use crate::p2p::Endpoint;
use crate::progress::{Background, Caller, ListId, Step, Waiter};
use crate::{Error, Result};

/// The team's end of its owned requests. It is empty until the first.
#[derive(Default)]
pub(in crate::api) struct OwnedRequests {
    owned: OnceCell<Arc<Owned>>,
    list: Cell<Option<ListId>>,
}

/// What a team and its owned requests share.
pub(super) struct Owned {
    pub(super) guest: Guest,
    group: Arc<Group>,
    /// For the threads that wait, each of which borrows one.
    callers: Mutex<Vec<Caller>>,
    table: Mutex<Table>,
    /// Only a hint.
    has_orphans: AtomicBool,
}

#[derive(Default)]
struct Table {
    /// With the call that each request is.
    wakers: BTreeMap<Key, (Waker, (&'static str, Option<Line>))>,
    /// Why the wait for a woken request has failed.
    errors: BTreeMap<Key, Error>,
    /// Grows whenever a waker comes or goes.
    changes: u64,
    orphans: BTreeMap<Key, Kept>,
    /// The thread that waits for the requests with wakers.
    thread: Option<JoinHandle<()>>,
    /// The team has been dropped, and nothing touches the buffers of its requests any more.
    has_ended: bool,
}

/// Runs the user's code on a thread that must outlive a panic in it.
fn guarded(code: impl FnOnce()) {
    let _ = catch_unwind(AssertUnwindSafe(code));
}

impl OwnedRequests {
    #[inline]
    pub(super) fn of(&self, team: &Team) -> &Arc<Owned> {
        self.owned.get_or_init(|| {
            let (guest, group, (callers, table, has_orphans)) =
                (team.state.guest(), team.caller().group.clone(), Default::default());
            let owned = Arc::new(Owned { guest, group, callers, table, has_orphans });
            team.state.helper.add(owned.clone());
            owned
        })
    }

    /// The list of their transfers. It is never closed.
    #[inline]
    pub(super) fn list(&self, endpoint: &mut Endpoint) -> ListId {
        let list = self.list.get().unwrap_or_else(|| endpoint.open_list());
        self.list.set(Some(list));
        list
    }

    /// Comes once the team is closed, except in a forked child.
    pub(in crate::api) fn end(&self, state: &TeamState) {
        let Some(owned) = self.owned.get() else { return };
        state.helper.remove(&**owned);
        // Whoever takes the endpoint after this borrow finds the team closed.
        drop(state.endpoint());
        let mut table = lock(&owned.table);
        let (orphans, thread) = (std::mem::take(&mut table.orphans), table.thread.take());
        table.has_ended = true;
        drop(table);
        // A waker may run a task that drops the team.
        if let Some(thread) = thread.filter(|it| it.thread().id() != thread::current().id()) {
            thread.thread().unpark();
            let _ = thread.join();
        }
        owned.fail_wakers(&owned.group.failure());
        orphans.into_values().for_each(|buffers| guarded(|| drop(buffers)));
    }
}

impl Owned {
    /// A forked child may have inherited any lock from a thread that it does not have.
    #[inline]
    fn is_forked(&self) -> bool {
        self.group.gate() & CLOSED != 0 && !self.group.segment.region.is_held_here()
    }

    pub(super) fn with_caller<R>(&self, body: impl FnOnce(&Caller) -> Result<R>) -> Result<R> {
        if self.is_forked() {
            return Err(self.group.failure());
        }
        let spare = lock(&self.callers).pop();
        let caller = spare.unwrap_or_else(|| Caller::new(self.group.clone(), new_watchdog));
        let result = body(&caller);
        lock(&self.callers).push(caller);
        result
    }

    /// Takes over a request that is dropped before it has been finished, and its count as a guest.
    #[cold]
    pub(super) fn adopt(&self, key: Key, buffers: Kept) {
        let Some(mut endpoint) = (!self.is_forked()).then(|| self.guest.endpoint()).flatten() else { return };
        let mut table = lock(&self.table);
        let is_over = match key {
            Key::Transfer(id) if endpoint.watch(id) => {
                endpoint.cancel(&self.group, id);
                true
            }
            Key::Transfer(id) => endpoint.withdraw_receive(&self.group, id),
            Key::Collective(ticket) => self.guest.tally().is_finished(ticket),
            Key::Nothing => true,
        };
        if is_over || table.has_ended {
            drop((table, endpoint));
            self.guest.leave();
        } else {
            table.orphans.insert(key, buffers);
            self.has_orphans.store(true, Relaxed);
        }
    }

    /// Bounds the memory of a program that drops its requests as fast as it starts them.
    #[inline]
    pub(super) fn collect_orphans(&self) {
        if self.has_orphans.load(Relaxed) && !self.is_forked() {
            self.attend();
        }
    }

    /// Has `waker` woken when the request is done or the team fails. Returns false if that has happened already.
    pub(super) fn register(self: &Arc<Self>, request: Handle<'_>, waker: &Waker) -> Result<bool> {
        let (waker, mut endpoint) = (waker.clone(), self.guest.endpoint());
        let mut table = lock(&self.table);
        let is_done = match (request.key, &mut endpoint) {
            (Key::Transfer(id), Some(endpoint)) => endpoint.watch(id),
            (Key::Collective(ticket), _) => self.guest.tally().is_finished(ticket),
            _ => true,
        };
        if is_done || self.group.gate() & CLOSED != 0 {
            return Ok(false);
        }
        let owned = self.clone();
        let thread = match &mut table.thread {
            Some(thread) => thread,
            none => none.insert(background::spawn("unicomm waker", move || owned.serve())?),
        };
        let thread = thread.thread().clone();
        table.wakers.insert(request.key, (waker, (request.operation, request.line)));
        table.changes += 1;
        drop((table, endpoint));
        thread.unpark();
        self.group.own().control.wake();
        Ok(true)
    }

    /// Returns the error that ended the wait for the request, if one has.
    pub(super) fn forget_waker(&self, key: Key) -> Option<Error> {
        let mut table = (!self.is_forked()).then(|| lock(&self.table))?;
        let (waker, error) = (table.wakers.remove(&key), table.errors.remove(&key));
        table.changes += u64::from(waker.is_some());
        drop(table);
        error
    }

    /// Wakes the tasks of requests that are done, and frees the orphans that are. Returns the table's count of changes.
    fn attend(&self) -> u64 {
        let Some(mut endpoint) = self.guest.endpoint() else { return lock(&self.table).changes };
        let (mut table, mut wakers, mut orphans) = (lock(&self.table), Vec::new(), Vec::new());
        let mut done = Vec::from_iter(endpoint.finished.drain(..).map(Key::Transfer));
        let collectives = Key::Collective(Ticket::default())..;
        let is_finished =
            |key: &&Key| matches!(**key, Key::Collective(ticket) if self.guest.tally().is_finished(ticket));
        done.extend(table.wakers.range(collectives.clone()).map(|(key, _)| key).take_while(is_finished));
        done.extend(table.orphans.range(collectives).map(|(key, _)| key).take_while(is_finished));
        for key in done {
            let is_listed = table.wakers.contains_key(&key) || table.orphans.contains_key(&key);
            // The number may be that of a later transfer by now.
            if !is_listed || matches!(key, Key::Transfer(id) if !endpoint.is_done(id)) {
                continue;
            }
            wakers.extend(table.wakers.remove(&key));
            if let Some(buffers) = table.orphans.remove(&key) {
                if let Key::Transfer(id) = key {
                    let _ = endpoint.finish(id);
                }
                self.guest.leave();
                orphans.push(buffers);
            }
        }
        table.changes += wakers.len() as u64;
        self.has_orphans.store(!table.orphans.is_empty(), Relaxed);
        let changes = table.changes;
        drop((table, endpoint));
        wakers.into_iter().for_each(|(waker, _)| guarded(|| waker.wake()));
        orphans.into_iter().for_each(|buffers| guarded(|| drop(buffers)));
        changes
    }

    /// A loss that has not failed the team concerns only the receives from any source.
    fn fail_wakers(&self, error: &Error) {
        let is_for_all = self.group.gate() & CLOSED != 0 || !matches!(error, Error::PeerLost { .. });
        let (endpoint, mut table) =
            ((!is_for_all).then(|| self.guest.endpoint()).flatten(), lock(&self.table));
        let is_concerned = |&key: &Key, _: &mut _| match (key, &endpoint) {
            (Key::Transfer(id), Some(endpoint)) => endpoint.awaited(id).ranks().is_none(),
            _ => is_for_all,
        };
        let wakers = BTreeMap::from_iter(table.wakers.extract_if(.., is_concerned));
        table.errors.extend(wakers.keys().map(|&key| (key, error.clone())));
        drop((table, endpoint));
        wakers.into_values().for_each(|(waker, _)| guarded(|| waker.wake()));
    }

    /// The thread's body. While there are wakers it waits as any call does, so it finds lost ranks, reports and times out.
    fn serve(&self) {
        background::count_as_programs();
        let mut glanced_at = Instant::now();
        loop {
            let table = lock(&self.table);
            let (first, changes, has_ended) =
                (table.wakers.values().next().map(|it| it.1), table.changes, table.has_ended);
            drop(table);
            match first {
                Some(call) => {
                    let wait = |waiter: Waiter<'_>| self.wait_for_change(waiter, changes, &mut glanced_at);
                    if let Err(error) = Holder::Guest(self).with_waiter(call, wait) {
                        self.fail_wakers(&error);
                    }
                }
                None if has_ended => return,
                None => thread::park(),
            }
        }
    }

    fn wait_for_change(&self, waiter: Waiter<'_>, changes: u64, glanced_at: &mut Instant) -> Result<()> {
        // The keys are read only once the endpoint is held. So their transfers stay, since a request forgets its waker first.
        let keys =
            || std::iter::once(()).flat_map(|()| Vec::from_iter(lock(&self.table).wakers.keys().copied()));
        let (holder, mut seen) = (Holder::Guest(self), 0);
        let (has_changed, awaited) =
            (|| (self.attend() != changes).then_some(()), || holder.awaited(keys(), true));
        let look = || {
            // The wait begins anew with each change, and requests that come and go must not hide a lost rank.
            if glanced_at.elapsed() >= GLANCE_EVERY {
                *glanced_at = Instant::now();
                if let Err(error) = waiter.glance(has_changed, awaited) {
                    return Step::Done(Err(error));
                } else if std::mem::replace(&mut seen, holder.advance(keys())) != seen {
                    return Step::Moved;
                }
            }
            has_changed().map(Ok).into()
        };
        waiter.drive_until(look, awaited)?
    }
}

/// The helper drives orphans with the rest of their team, and frees them here.
impl Background for Owned {
    fn has_requests(&self) -> bool {
        self.has_orphans.load(Relaxed) && self.group.gate() & CLOSED == 0
    }

    fn drive(&self) -> bool {
        self.attend();
        false
    }
}
