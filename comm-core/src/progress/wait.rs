//! The one way to wait, all the while driving this thread's pending operations and watching for lost peers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Caller;
use super::backoff::Backoff;
use super::driver::{self, Driver};
use super::verdict::Verdict;
use crate::Result;
use crate::base::sync::now;
use crate::base::system::this_thread;
use crate::group::Group;
use crate::seam::roster::Roster;

const CHECK_EVERY: Duration = Duration::from_millis(10);

/// How long tests and probes may look in vain to a rank that has left in good order.
const GRACE: Duration = Duration::from_millis(500);

/// The one call that names several ranks and needs only some of them.
pub(crate) const WAIT_ANY: &str = "wait_any";

/// What a look at the awaited thing found.
pub(crate) enum Step<R> {
    Done(R),
    /// It is not finished, but it has advanced, so the wait is not a long one.
    Moved,
    Idle,
}

impl<R> From<Option<R>> for Step<R> {
    #[inline]
    fn from(found: Option<R>) -> Self {
        found.map_or(Self::Idle, Self::Done)
    }
}

/// Who can end a wait.
pub(crate) enum Awaited {
    /// It needs each of these.
    Ranks(Vec<usize>),
    /// Likewise, in the team's collective or round of this number. In a team on several nodes they may be waiting in turn.
    Collective(Vec<usize>, u64),
    /// A message from any other rank would do.
    AnySender,
    /// Any rank, or another thread of this one, could write the flag.
    AnyWriter,
    /// This rank is to write it, from any of its threads.
    Writer(usize),
    /// An agreement needs these, or to learn that they are gone.
    Voters(Vec<usize>),
}

impl Awaited {
    /// `None` if any rank would do.
    pub(crate) fn ranks(&self) -> Option<&[usize]> {
        match self {
            Self::Ranks(ranks) | Self::Collective(ranks, _) | Self::Voters(ranks) => Some(ranks),
            Self::Writer(rank) => Some(std::slice::from_ref(rank)),
            Self::AnySender | Self::AnyWriter => None,
        }
    }
}

/// A wait that is not advancing.
#[derive(Clone, Copy)]
pub(crate) struct Lull {
    /// When it last did, and how long ago that was.
    pub(crate) began: u64,
    pub(crate) waited: Duration,
    pub(crate) rest: Rest,
}

/// Whether a wait could go on without any rank's doing anything new.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rest {
    /// It may: it polls, or something else than a rank moves it.
    Active,
    /// Data is still on its way, or nobody has asked.
    Unknown,
    /// It cannot. Nothing has moved since the first time, and a look that began at the second has found nothing to do.
    Stuck(u64, u64),
}

/// Follows a wait that has lasted.
pub(crate) trait Watchdog {
    /// Called again and again. An error ends the wait.
    fn watch(&mut self, waiter: Waiter<'_>, lull: Lull, awaited: &Awaited) -> Result<()>;
}

pub(crate) type NewWatchdog = for<'a> fn(&'a Group) -> Box<dyn Watchdog + 'a>;

/// One call's waiting.
#[derive(Clone, Copy)]
pub(crate) struct Waiter<'a> {
    pub(crate) operation: &'static str,
    pub(crate) caller: &'a Caller,
    /// The ranks that are waited for: the context's team, or the team that allocated a flag.
    pub(crate) group: &'a Group,
    /// The team whose inbox this thread may empty, which a context on its own has not.
    pub(crate) driver: Option<&'a dyn Driver>,
}

/// The clocks of a wait that has outlasted its spinning.
struct WaitClocks<'a> {
    /// When the awaited thing last advanced, and when anything did.
    began: u64,
    idle_since: u64,
    checked_at: u64,
    /// How far long transfers with the awaited ranks of other nodes had come then.
    strides: u64,
    watchdog: Option<Box<dyn Watchdog + 'a>>,
    /// The caller's count of waits when this one began, and the rank's count of steps in the background.
    number: u32,
    background_steps: u64,
}

impl<'a> Waiter<'a> {
    /// Waits until `look` is done.
    #[inline(always)]
    pub(crate) fn until<R>(
        self,
        mut look: impl FnMut() -> Step<R>,
        awaited: impl Fn() -> Awaited,
    ) -> Result<R> {
        let mut found = || match look() {
            Step::Done(found) => Some(found),
            _ => None,
        };
        self.group.job.end_burst();
        // Spinning in line would keep the link waiting.
        let quick = if self.group.span.is_some() { found() } else { self.caller.spin(found) };
        match quick {
            Some(found) => Ok(found),
            None => self.drive_until(look, awaited),
        }
    }

    /// Waits for something that only driving this thread's operations can bring about.
    #[inline(never)]
    pub(crate) fn drive_until<R>(
        self,
        mut look: impl FnMut() -> Step<R>,
        awaited: impl Fn() -> Awaited,
    ) -> Result<R> {
        self.group.job.end_burst();
        let (mut found, timed) = (None, self.caller.start_timing());
        let mut look = || match look() {
            Step::Done(done) => {
                found = Some(done);
                Step::Done(())
            }
            Step::Moved => Step::Moved,
            Step::Idle => Step::Idle,
        };
        // A receiver then leaves this rank's non-blocking sends for it to copy.
        let flag = self
            .driver
            .filter(|driver| driver::has_open_scopes() || !driver.is_owner())
            .map(|driver| &driver.group().own().is_waiting.0);
        flag.inspect(|flag| flag.store(true, Relaxed));
        self.group.span.iter().for_each(|span| span.network.set_waiting(true));
        let outcome = self.run(&mut look, &awaited);
        self.group.span.iter().for_each(|span| span.network.set_waiting(false));
        flag.inspect(|flag| flag.store(false, Relaxed));
        self.caller.stop_timing(timed);
        outcome.map(|()| found.expect("the wait ends only when `look` is done"))
    }

    /// The same in a team that may have failed, for the `voters` of an agreement.
    pub(crate) fn despite_failure<R>(
        self,
        look: impl FnMut() -> Step<R>,
        voters: impl Fn() -> Vec<usize>,
    ) -> Result<R> {
        self.caller.is_recovering.set(true);
        scopeguard::defer!(self.caller.is_recovering.set(false));
        self.drive_until(look, || Awaited::Voters(voters()))
    }

    /// Ranks that are threads all come to `init` or say why not, so only a busy machine could make that time out.
    pub(crate) fn timeout(self) -> Option<Duration> {
        let job = &self.group.job;
        job.settings.timeout.filter(|_| self.operation != "init" || job.has_bootstrap())
    }

    /// Drives this thread's operations once, and returns the state of the awaited thing and whether
    /// anything else moved.
    fn turn(self, look: &mut dyn FnMut() -> Step<()>) -> (Step<()>, bool) {
        let mut moved = self.driver.is_some_and(Driver::progress) | driver::progress_open_scopes(self.driver);
        if let Some(span) = &self.group.span
            && self.driver.is_none_or(|driver| driver.group().span.is_none())
        {
            moved |= span.network.attend().is_some_and(|mut locked| locked.poll(None));
        }
        (look(), moved)
    }

    fn run(self, look: &mut dyn FnMut() -> Step<()>, awaited: &dyn Fn() -> Awaited) -> Result<()> {
        let group = self.group;
        let (mut backoff, mut clocks) = (Backoff::new(self), None::<WaitClocks<'a>>);
        let number = self.caller.waits.get().wrapping_add(1);
        self.caller.waits.set(number);
        let mut woken = None;
        self.note_thread();
        loop {
            match woken.take().unwrap_or_else(|| self.turn(look)) {
                (Step::Done(()), _) => return Ok(()),
                (Step::Moved, _) => (backoff, clocks) = (Backoff::new(self), None),
                // Unrelated traffic must not hide a lost peer or hold off a timeout.
                (Step::Idle, moved) => {
                    if !backoff.spin(moved) {
                        let time = now();
                        let clocks = clocks.get_or_insert_with(|| WaitClocks {
                            began: time,
                            idle_since: time,
                            checked_at: time,
                            strides: 0,
                            watchdog: None,
                            number,
                            background_steps: 0,
                        });
                        woken = self.rest(&mut backoff, clocks, time, moved, look, awaited)?;
                    }
                }
            }
            if woken.is_none() && !self.caller.is_recovering.get() {
                group.check_in_wait()?;
                self.caller.group.check()?;
            }
        }
    }

    /// Gives up the core for a while. Returns the turn that it took, if one found anything.
    fn rest(
        self,
        backoff: &mut Backoff<'_>,
        clocks: &mut WaitClocks<'a>,
        time: u64,
        moved: bool,
        look: &mut dyn FnMut() -> Step<()>,
        awaited: &dyn Fn() -> Awaited,
    ) -> Result<Option<(Step<()>, bool)>> {
        crate::base::interpreter::pause()?;
        let (group, job) = (self.group, &*self.group.job);
        let since = |then: u64| Duration::from_nanos(time.saturating_sub(then));
        let mut eventful_turn = || Some(self.turn(look)).filter(|turn| !matches!(turn, (Step::Idle, false)));
        if moved {
            clocks.idle_since = time;
        }
        let (is_due, epoch) = (since(clocks.checked_at) >= CHECK_EVERY, job.node.epoch());
        if is_due | (self.caller.epoch.replace(epoch) != epoch) {
            let missing = awaited();
            self.driver.inspect(|driver| driver.unblock_inbox());
            if let Some(deadlock) = job.node.deadlock_of(job.rank, clocks.began) {
                return Err(self.end_deadlock(&missing, deadlock.chain));
            }
            // Whatever has arrived by now is taken in before the verdict, and looked at after it.
            let is_settled = is_due
                && job.node.is_surveyed(time)
                && job.network.as_ref().is_none_or(|network| network.lock().is_settled());
            // The neighbours in a collective time out together, and each should say whom that is due to.
            let is_timing_out = matches!(missing, Awaited::Collective(..))
                && group.span.is_some()
                && self.timeout().is_some_and(|limit| since(clocks.began) >= limit);
            if let Some(verdict) = self.hopeless(&missing).filter(|verdict| !(is_timing_out && verdict.may_be_a_timeout())) && self.catch_up()
                // A rank may have done its part and left since the list was made.
                && self.hopeless(&awaited()) == Some(verdict)
            {
                return match eventful_turn() {
                    Some(turn @ (Step::Done(()) | Step::Moved, _)) => Ok(Some(turn)),
                    _ => Err(self.give_up(verdict)),
                };
            }
            if is_due {
                if let Some(turn) = is_settled.then(&mut eventful_turn).flatten() {
                    return Ok(Some(turn));
                }
                self.keep_watch(clocks, time, is_settled, &missing)?;
            }
        }
        Ok(backoff.give_way(since(clocks.idle_since), moved, awaited, eventful_turn))
    }

    /// Tells the watchdog of a wait that is not hopeless. If `is_settled`, a turn since `time` has found nothing to do.
    fn keep_watch(
        self,
        clocks: &mut WaitClocks<'a>,
        time: u64,
        is_settled: bool,
        missing: &Awaited,
    ) -> Result<()> {
        let group = self.group;
        clocks.checked_at = time;
        let only = if let Some(&[rank]) = missing.ranks() { rank as u32 + 1 } else { 0 };
        group.own().control.awaits.store(only, Relaxed);
        if let (Some(span), Some(ranks)) = (&group.span, missing.ranks()) {
            let locked = span.network.lock();
            let strides = ranks.iter().map(|&rank| locked.progress_with(group.members[rank])).sum();
            if std::mem::replace(&mut clocks.strides, strides) != strides {
                clocks.began = time;
            }
        }
        let steps = group.job.background_steps.load(Relaxed);
        if std::mem::replace(&mut clocks.background_steps, steps) != steps {
            clocks.idle_since = time;
        }
        // A wait inside this one's look has asked another rank.
        let polls = self.caller.waits.get() != clocks.number;
        let rest = match polls || self.caller.has_other_ends.get() || missing.ranks() == Some(&[]) {
            true => Rest::Active,
            // Only the helper thread looks at another team's requests.
            false if is_settled && group.job.has_owned_requests(self.driver.map(Driver::group)) => {
                Rest::Active
            }
            false if is_settled && self.driver.is_none_or(Driver::is_inbox_empty) => {
                Rest::Stuck(clocks.idle_since, time)
            }
            false => Rest::Unknown,
        };
        let lull = Lull { began: clocks.began, waited: Duration::from_nanos(time - clocks.began), rest };
        clocks.watchdog.get_or_insert_with(|| (self.caller.new_watchdog)(group)).watch(self, lull, missing)
    }

    /// One look for a caller that does not wait, but may well be calling in a loop.
    pub(crate) fn glance<R>(
        self,
        mut look: impl FnMut() -> Option<R>,
        awaited: impl Fn() -> Awaited,
    ) -> Result<Option<R>> {
        let mut turn = || {
            self.turn(&mut || Step::Idle);
            look()
        };
        self.note_thread();
        if let Some(found) = turn() {
            return Ok(Some(found));
        }
        let group = self.group;
        group.check_in_wait()?;
        if let Some(driver) = self.driver.filter(|_| group.job.node.epoch() != 0) {
            driver.unblock_inbox();
        }
        if let Some(verdict) = self.hopeless(&awaited()) {
            // One look after a rank has left in good order is no error; looking again and again is a wait.
            let is_due = match verdict {
                Verdict::Lost(departure) => {
                    let (time, mut missed_since) = (now(), self.caller.missed_since.borrow_mut());
                    let since = *missed_since.entry(group.members[departure.rank]).or_insert(time);
                    departure.exit_state.is_failure() || Duration::from_nanos(time - since) >= GRACE
                }
                Verdict::LostSender(_) | Verdict::Refused(_) | Verdict::Mismatched(_) => true,
                Verdict::Alone => false,
            };
            if is_due && self.catch_up() {
                return turn().map(Some).ok_or_else(|| self.give_up(verdict));
            }
        }
        Backoff::after_glance(group);
        Ok(None)
    }

    #[inline]
    fn note_thread(self) {
        if let Some(driver) = self.driver.filter(|driver| driver.is_owner()) {
            driver.group().thread.store(this_thread(), Relaxed);
        }
    }
}
