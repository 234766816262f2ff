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
use std::time::{Duration, Instant};

use super::pending::Kept;
use super::waiting::{GLANCE_EVERY, Handle, Holder};
use super::{Key, List};
use crate::api::team::Team;
use crate::base::background;
use crate::base::label::{Lane, TransferId};
use crate::base::site::Line;
use crate::base::sync::now;
use crate::base::system::lock;
use crate::collective::{Guest, TeamState, Ticket};
use crate::diagnose::report::new_watchdog;
use crate::group::{CLOSED, Group, Orphans};
use crate::p2p::{Endpoint, Filter};
use crate::progress::{Awaited, Background, Caller, Driver, Lull, Rest, Step, Waiter, Watchdog};
use crate::{Error, Result};

/// The team's end of its owned requests. It is empty until the first.
#[derive(Default)]
pub(in crate::api) struct OwnedRequests {
    owned: OnceCell<Arc<Owned>>,
    /// It is never closed.
    pub(super) list: List,
    pub(in crate::api) is_finalized: Cell<bool>,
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

/// The call that a request is, and where it was started.
type Call = (&'static str, Option<Line>);

/// A request that a task awaits.
struct Task {
    waker: Waker,
    call: Call,
    /// When it was last seen to advance, and how far it had come.
    since: u64,
    advance: u64,
}

/// Chooses tasks, given whom each needs.
type Selector<'a> = &'a dyn Fn(&Task, &Awaited) -> bool;

/// The awaited request that has stood still for longest, since when, and the watchdog that follows it.
type Oldest<'a> = Option<((Key, u64), Box<dyn Watchdog + 'a>)>;

/// For the waits of the waker thread. They begin anew whenever a task comes or goes, so their length means nothing.
struct NoWatchdog;

impl Watchdog for NoWatchdog {
    fn watch(&mut self, _: Waiter<'_>, _: Lull, _: &Awaited) -> Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Table {
    wakers: BTreeMap<Key, Task>,
    /// Why the wait for a woken request has failed.
    errors: BTreeMap<Key, Error>,
    /// Grows whenever a waker comes or goes.
    changes: u64,
    orphans: BTreeMap<Key, (Kept, Call)>,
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
            team.group().watch_orphans(Arc::<Owned>::downgrade(&owned));
            owned
        })
    }

    /// For a team that is being dropped, except in a forked child. Says whether it stays open for its orphans. Another
    /// thread then ends it, and counts it out of the job.
    pub(in crate::api) fn end_later(&self, state: &TeamState) -> bool {
        let may_stay = !self.is_finalized.get() && !thread::panicking();
        let Some(owned) = self.owned.get().filter(|owned| may_stay && owned.has_requests()) else {
            return false;
        };
        state.helper.remove(&**owned);
        owned.attend();
        let theirs = owned.clone();
        owned.group.end_after_orphans(move || {
            theirs.end();
            theirs.group.leave_job_if_last();
        })
    }

    /// Comes once the team is closed, except in a forked child.
    pub(in crate::api) fn end(&self, state: &TeamState) {
        let Some(owned) = self.owned.get() else { return };
        state.helper.remove(&**owned);
        owned.end();
    }
}

impl Owned {
    /// The team is closed, and its owner is done with it.
    fn end(&self) {
        // Whoever takes the endpoint after this finds the team closed.
        drop(self.guest.endpoint());
        let mut table = lock(&self.table);
        let (orphans, thread) = (std::mem::take(&mut table.orphans), table.thread.take());
        table.has_ended = true;
        drop(table);
        // A waker may run a task that drops the team.
        if let Some(thread) = thread.filter(|it| it.thread().id() != thread::current().id()) {
            thread.thread().unpark();
            let _ = thread.join();
        }
        self.fail_wakers(&self.group.failure(), None);
        orphans.into_values().for_each(|buffers| guarded(|| drop(buffers)));
    }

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
    pub(super) fn adopt(&self, key: Key, buffers: Kept, call: Call) {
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
            table.orphans.insert(key, (buffers, call));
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
        let call = (request.operation, request.line);
        table.wakers.insert(request.key, Task { waker, call, since: now(), advance: 0 });
        table.changes += 1;
        drop((table, endpoint));
        thread.unpark();
        self.group.own().control.wake();
        Ok(true)
    }

    /// For a request that is polled again. Drives the team once, and says whether it is still awaited, now with `waker`.
    pub(super) fn renew(&self, request: Handle<'_>, waker: &Waker) -> bool {
        if self.group.gate() & CLOSED != 0 {
            return false;
        } else if self.guest.progress() {
            // That may have finished the requests of other tasks.
            self.group.own().control.wake();
        }
        let mut waker = waker.clone();
        let swap = |task: &mut Task| std::mem::swap(&mut task.waker, &mut waker);
        !request.is_done() && lock(&self.table).wakers.get_mut(&request.key).map(swap).is_some()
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
        wakers.into_iter().for_each(|task| guarded(|| task.waker.wake()));
        orphans.into_iter().for_each(|buffers| guarded(|| drop(buffers)));
        changes
    }

    /// Ends the waits of the tasks that `error` concerns, or of `only` some unless the team has failed.
    fn fail_wakers(&self, error: &Error, only: Option<Selector<'_>>) {
        // A loss that has not failed the team concerns only the receives from any source.
        let is_any_source = |_: &Task, awaited: &Awaited| awaited.ranks().is_none();
        let is_concerned = only
            .or(matches!(error, Error::PeerLost { .. }).then_some(&is_any_source))
            .filter(|_| self.group.gate() & CLOSED == 0);
        let (endpoint, mut table) = (is_concerned.and_then(|_| self.guest.endpoint()), lock(&self.table));
        let failed = BTreeMap::from_iter(table.wakers.extract_if(.., |&key, task| {
            is_concerned.zip(endpoint.as_ref()).is_none_or(|(test, it)| test(task, &self.state_of(it, key).0))
        }));
        table.errors.extend(failed.keys().map(|&key| (key, error.clone())));
        table.changes += failed.len() as u64;
        drop((table, endpoint));
        failed.into_values().for_each(|task| guarded(|| task.waker.wake()));
    }

    /// The thread's body. While there are wakers it waits as any call does, so it finds lost ranks.
    fn serve(&self) {
        background::count_as_programs();
        let caller = Caller::new(self.group.clone(), |_| Box::new(NoWatchdog));
        let (holder, mut glanced_at, mut oldest) = (Holder::Guest(self), Instant::now(), None);
        loop {
            let table = lock(&self.table);
            let (first, changes, has_ended) =
                (table.wakers.values().next().map(|it| it.call), table.changes, table.has_ended);
            drop(table);
            let Some((operation, line)) = first else {
                if has_ended {
                    return;
                }
                oldest = None;
                thread::park();
                continue;
            };
            caller.line.set(line);
            let waiter = Waiter { driver: Some(&self.guest), ..caller.waiter(operation) };
            let has_changed = || (self.attend() != changes).then_some(());
            let awaited = || holder.awaited(self.keys(|table| table.wakers.keys().copied().collect()), true);
            let look = || {
                // Tasks that come and go must not hide a lost rank, or hold off a report or a timeout.
                if glanced_at.elapsed() >= GLANCE_EVERY {
                    glanced_at = Instant::now();
                    self.watch_oldest(&mut oldest);
                    if let Err(error) = waiter.glance(has_changed, awaited) {
                        return Step::Done(Err(error));
                    }
                }
                has_changed().map(Ok).into()
            };
            if let Err(error) = waiter.drive_until(look, awaited).flatten() {
                self.fail_wakers(&error, None);
            }
        }
    }

    /// The keys are read only once the endpoint is held. So their transfers stay, since a request forgets its waker first.
    fn keys<'a>(&'a self, pick: impl Fn(&Table) -> Vec<Key> + 'a) -> impl Iterator<Item = Key> + 'a {
        std::iter::once(()).flat_map(move |()| pick(&lock(&self.table)))
    }

    /// Whom a listed request needs, and a number that changes whenever it advances.
    fn state_of(&self, endpoint: &Endpoint, key: Key) -> (Awaited, u64) {
        let (awaited, steps) = match key {
            Key::Transfer(id) => (Some(endpoint.awaited(id)), endpoint.bytes_moved(id) as u64),
            _ => (self.guest.awaited(endpoint), self.guest.tally().steps()),
        };
        let awaited = awaited.unwrap_or(Awaited::Ranks(Vec::new()));
        let in_link = self.group.span.as_ref().zip(awaited.ranks()).map_or(0, |(span, ranks)| {
            let locked = span.network.lock();
            ranks.iter().map(|&rank| locked.progress_with(self.group.members[rank])).sum()
        });
        (awaited, steps + in_link)
    }

    /// Has the request that has stood still for longest reported or timed out, whatever the others have done.
    fn watch_oldest<'a>(&'a self, oldest: &mut Oldest<'a>) {
        let Some(endpoint) = self.guest.endpoint() else { return };
        let (mut table, time, mut found) = (lock(&self.table), now(), None::<(u64, Key, Call, Awaited)>);
        for (&key, task) in &mut table.wakers {
            let (awaited, advance) = self.state_of(&endpoint, key);
            if advance != task.advance || matches!(key, Key::Transfer(id) if endpoint.is_done(id)) {
                (task.since, task.advance) = (time, advance);
            } else if found.as_ref().is_none_or(|it| task.since < it.0) {
                found = Some((task.since, key, task.call, awaited));
            }
        }
        drop((table, endpoint));
        let waited_since = |then| Duration::from_nanos(time.saturating_sub(then));
        let Some((began, key, call, awaited)) = found.filter(|it| waited_since(it.0) >= GLANCE_EVERY) else {
            return *oldest = None;
        };
        oldest.take_if(|it| it.0 != (key, began));
        let (_, watchdog) = oldest.get_or_insert_with(|| ((key, began), new_watchdog(&self.group)));
        let lull = Lull { began, waited: waited_since(began), rest: Rest::Active };
        let watch = |waiter: Waiter<'_>| watchdog.watch(waiter, lull, &awaited);
        if let Err(error) = Holder::Guest(self).with_waiter(call, watch) {
            let limit = self.group.job.settings.timeout.unwrap_or_default().min(lull.waited);
            let is_alike = |task: &Task, other: &Awaited| {
                waited_since(task.since) >= limit && task.call == call && other.ranks() == awaited.ranks()
            };
            *oldest = None;
            self.fail_wakers(&error, Some(&is_alike));
        }
    }

    /// A number that changes as an orphan advances. `None` once it has ended, or if it is a transfer with a rank that is gone.
    fn advance_of_orphan(&self, key: Key) -> Option<u64> {
        let endpoint = self.guest.endpoint()?;
        lock(&self.table).orphans.contains_key(&key).then_some(())?;
        let (awaited, advance) = self.state_of(&endpoint, key);
        let is_gone = |&rank: &usize| self.group.departure_of(rank).is_some();
        (matches!(key, Key::Collective(_)) || !awaited.ranks()?.iter().any(is_gone)).then_some(advance)
    }

    /// Throws away the messages that no receive wants, or ranks whose orphans are for each other would wait for ever.
    fn discard_arrivals(&self, receive: &mut Option<TransferId>) {
        let Some(mut endpoint) = self.guest.endpoint().filter(|_| self.group.check().is_ok()) else { return };
        while receive.is_none_or(|id| endpoint.is_done(id)) {
            let _ = receive.map(|id| endpoint.finish(id));
            let filter = Filter { from: None, tag: None, lane: Lane::User };
            // SAFETY: nothing is written to an empty buffer.
            *receive = Some(unsafe { endpoint.start_recv(&self.group, &mut [], 1, filter, None) });
        }
    }
}

/// They are awaited one at a time, and collectives last, so that the loss of one rank keeps no message from another.
impl Orphans for Owned {
    fn has_any(&self) -> bool {
        self.has_orphans.load(Relaxed)
    }

    fn await_all(&self, has_looked: &AtomicBool) -> Result<()> {
        let (holder, mut discarding) = (Holder::Guest(self), None);
        loop {
            let mut left = Vec::from_iter(lock(&self.table).orphans.iter().map(|(&key, it)| (key, it.1)));
            left.retain(|&(key, _)| self.advance_of_orphan(key).is_some());
            if left.is_empty() {
                return Ok(());
            }
            for (key, call) in left {
                let mut seen = 0;
                let look = || {
                    self.discard_arrivals(&mut discarding);
                    self.attend();
                    // A collective cannot advance while the team's own thread has the engine.
                    let has_engine =
                        || self.guest.endpoint().is_some_and(|it| self.guest.awaited(&it).is_some());
                    has_looked.fetch_or(matches!(key, Key::Transfer(_)) || has_engine(), Relaxed);
                    match self.advance_of_orphan(key) {
                        None => Step::Done(()),
                        Some(advance) if std::mem::replace(&mut seen, advance) != advance => Step::Moved,
                        Some(_) => Step::Idle,
                    }
                };
                let listed =
                    move |table: &Table| Vec::from_iter(table.orphans.contains_key(&key).then_some(key));
                let awaited = || holder.awaited(self.keys(listed), true);
                holder.with_waiter(call, |waiter| waiter.drive_until(look, awaited))?;
            }
        }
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
