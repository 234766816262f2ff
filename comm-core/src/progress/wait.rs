//! The one way to wait, all the while driving this thread's pending operations and watching for lost peers.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::Caller;
use super::backoff::Backoff;
use super::driver::{self, Driver};
use super::verdict::{STANDSTILL, Verdict};
use crate::Result;
use crate::base::sync::now;
use crate::base::system::this_thread;
use crate::group::Group;

const CHECK_EVERY: Duration = Duration::from_millis(10);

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
}

impl Awaited {
    /// `None` if any rank would do.
    pub(crate) fn ranks(&self) -> Option<&[usize]> {
        match self {
            Self::Ranks(ranks) | Self::Collective(ranks, _) => Some(ranks),
            Self::AnySender | Self::AnyWriter => None,
        }
    }
}

/// Follows a wait that has lasted.
pub(crate) trait Watchdog {
    /// Called again and again, with when the wait last advanced and how long ago that was. An error ends the wait.
    fn watch(&mut self, waiter: Waiter<'_>, clock: (u64, Duration), awaited: &Awaited) -> Result<()>;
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
    group: &'a Group,
    /// When the awaited thing last advanced, and when anything did.
    began: u64,
    idle_since: u64,
    checked_at: u64,
    /// How far long transfers with the awaited ranks of other nodes had come then.
    strides: u64,
    watchdog: Option<Box<dyn Watchdog + 'a>>,
    stuck: bool,
}

impl WaitClocks<'_> {
    fn set_stuck(&mut self, stuck: bool) {
        if stuck || self.stuck {
            self.group.job.node.set_stuck(self.group.job.rank, stuck.then_some(self.idle_since));
        }
        self.stuck = stuck;
    }
}

impl Drop for WaitClocks<'_> {
    fn drop(&mut self) {
        self.set_stuck(false);
    }
}

impl Waiter<'_> {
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
        let outcome = self.run(&mut look, &awaited);
        flag.inspect(|flag| flag.store(false, Relaxed));
        self.caller.stop_timing(timed);
        outcome.map(|()| found.expect("the wait ends only when `look` is done"))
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
        let (mut backoff, mut clocks) = (Backoff::new(self), None::<WaitClocks<'_>>);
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
                            group,
                            began: time,
                            idle_since: time,
                            checked_at: time,
                            strides: 0,
                            watchdog: None,
                            stuck: false,
                        });
                        woken = self.rest(&mut backoff, clocks, time, moved, look, awaited)?;
                    }
                }
            }
            if woken.is_none() {
                group.check()?;
                self.caller.group.check()?;
            }
        }
    }

    /// Gives up the core for a while. Returns the turn that it took, if one found anything.
    fn rest(
        self,
        backoff: &mut Backoff<'_>,
        clocks: &mut WaitClocks<'_>,
        time: u64,
        moved: bool,
        look: &mut dyn FnMut() -> Step<()>,
        awaited: &dyn Fn() -> Awaited,
    ) -> Result<Option<(Step<()>, bool)>> {
        crate::base::interpreter::pause()?;
        let group = clocks.group;
        let since = |then: u64| Duration::from_nanos(time.saturating_sub(then));
        let mut eventful_turn = || Some(self.turn(look)).filter(|turn| !matches!(turn, (Step::Idle, false)));
        if moved {
            clocks.idle_since = time;
            clocks.set_stuck(false);
        }
        if since(clocks.checked_at) >= CHECK_EVERY {
            clocks.checked_at = time;
            clocks.set_stuck(!moved && group.job.has_one_thread());
            let missing = awaited();
            // The neighbours in a collective time out together, and each should say whom that is due to.
            let is_timing_out = matches!(missing, Awaited::Collective(..))
                && group.span.is_some()
                && group.job.settings.timeout.is_some_and(|limit| since(clocks.began) >= limit);
            if let Some(verdict) = self.hopeless(&missing).filter(|verdict| !(is_timing_out && verdict.may_be_a_timeout())) && self.catch_up()
                // A rank may have done its part and left since the list was made.
                && self.hopeless(&awaited()) == Some(verdict)
            {
                return match eventful_turn() {
                    Some(turn @ (Step::Done(()) | Step::Moved, _)) => Ok(Some(turn)),
                    _ => Err(self.give_up(verdict)),
                };
            }
            if let (Some(span), Some(ranks)) = (&group.span, missing.ranks()) {
                let locked = span.network.lock();
                let strides = ranks.iter().map(|&rank| locked.progress_with(group.members[rank])).sum();
                if std::mem::replace(&mut clocks.strides, strides) != strides {
                    clocks.began = time;
                }
            }
            clocks.watchdog.get_or_insert_with(|| (self.caller.new_watchdog)(group)).watch(
                self,
                (clocks.began, since(clocks.began)),
                &missing,
            )?;
        }
        Ok(backoff.give_way(since(clocks.idle_since), moved, awaited, eventful_turn))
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
        group.check()?;
        if let Some(verdict) = self.hopeless(&awaited()) {
            // One look after a rank has left in good order is no error; looking again and again is a wait.
            let is_due = match verdict {
                Verdict::Lost(departure) => {
                    let (time, mut missed_since) = (now(), self.caller.missed_since.borrow_mut());
                    let since = *missed_since.entry(group.members[departure.rank]).or_insert(time);
                    departure.exit_state.is_failure() || Duration::from_nanos(time - since) >= STANDSTILL
                }
                Verdict::Refused(_) | Verdict::Mismatched(_) => true,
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
