//! Teams that the program is done with, and that stay open in the background until their dropped requests have ended.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::job::Job;
use super::{CLOSED, Group};
use crate::base::background;
use crate::base::exit::{at_exit, fail_now, run_unless_stuck};
use crate::base::exit_state::ExitState;
use crate::base::system::lock;
use crate::{Error, Result};

const STUCK: &str = "it called exit inside a call of unicomm, so its dropped requests cannot be finished; have signal \
                     handlers set a flag instead";

/// A team's dropped requests.
pub(crate) trait Orphans: Send + Sync {
    fn has_any(&self) -> bool;

    /// Waits until each has ended, or needs a rank that is gone. It sets the flag whenever it has been able to drive them.
    fn await_all(&self, has_looked: &AtomicBool) -> Result<()>;
}

/// The threads of a rank's closing teams. It outlasts the job.
#[derive(Default)]
pub(crate) struct ClosingTeams {
    /// Each stays listed until it has ended, since several threads may wait for it. Its flag guards no memory.
    threads: Mutex<Vec<(JoinHandle<()>, Arc<AtomicBool>)>>,
    /// The first reason why a rank that was still there did not get its data.
    undelivered: Mutex<Option<Error>>,
    has_exit_handler: OnceLock<()>,
}

impl ClosingTeams {
    /// Waits until all have ended.
    pub(crate) fn join(&self) -> Result<()> {
        self.join_and_tell(&|| ());
        lock(&self.undelivered).take().map_or(Ok(()), Err)
    }

    /// Calls `none_is_stuck` each time that all have looked at their requests.
    fn join_and_tell(&self, none_is_stuck: &dyn Fn()) {
        loop {
            let mut threads = lock(&self.threads);
            threads.extract_if(.., |it| it.0.is_finished()).for_each(|it| _ = it.0.join());
            // The destructor of a buffer runs on such a thread, and may come here.
            if threads.iter().all(|it| it.0.thread().id() == thread::current().id()) {
                return;
            } else if threads.iter().all(|it| it.1.load(Relaxed)) {
                threads.iter().for_each(|it| it.1.store(false, Relaxed));
                none_is_stuck();
            }
            drop(threads);
            thread::sleep(Duration::from_millis(1));
        }
    }
}

impl Group {
    /// Comes with the team's first owned request. The exit handler is younger than those of the job's link and launcher,
    /// and so runs before them.
    pub(crate) fn watch_orphans(&self, orphans: Weak<dyn Orphans>) {
        let _ = self.orphans.set(orphans);
        self.job.closing.has_exit_handler.get_or_init(|| {
            let (job, closing, rank) = (Arc::downgrade(&self.job), self.job.closing.clone(), self.job.rank);
            at_exit(move |status| {
                let (theirs, is_over) = (closing.clone(), job.strong_count() == 0);
                let close = move |none_is_stuck: &dyn Fn()| {
                    job.upgrade()
                        .inspect(|job| if status == 0 { job.close_teams() } else { job.end_closing_teams() });
                    theirs.join_and_tell(none_is_stuck);
                };
                let is_idle = is_over && closing.threads.try_lock().is_ok_and(|it| it.is_empty());
                let outcome = if is_idle || run_unless_stuck(close) {
                    closing.join()
                } else {
                    Err(Error::unusable(STUCK))
                };
                if let (Err(error), 0) = (outcome, status) {
                    // Status 0 would say that all was delivered.
                    fail_now(&format!("rank {rank} fails: {error}"));
                }
            });
        });
    }

    pub(super) fn is_closing(&self) -> bool {
        self.has_closing_thread.load(Relaxed) && self.gate() & CLOSED == 0
    }

    /// If the team works and has dropped requests, starts a thread that waits for them, ends the team and runs `afterwards`.
    /// Says whether it did.
    pub(crate) fn end_after_orphans(self: &Arc<Self>, afterwards: impl FnOnce() + Send + 'static) -> bool {
        let orphans = self.orphans.get().and_then(Weak::upgrade);
        let Some(orphans) = orphans.filter(|it| self.check().is_ok() && it.has_any()) else { return false };
        let (group, closing, has_looked) = (self.clone(), &self.job.closing, Arc::<AtomicBool>::default());
        // Whoever finds the team closing must find its thread listed.
        let (mut threads, flag) = (lock(&closing.threads), has_looked.clone());
        self.has_closing_thread.store(true, Relaxed);
        let thread = background::spawn("unicomm closing", move || {
            if let Err(error @ (Error::Timeout { .. } | Error::Deadlock { .. })) = orphans.await_all(&flag) {
                lock(&group.job.closing.undelivered).get_or_insert(error.clone());
                group.fail(error);
            }
            group.end(ExitState::Left);
            afterwards();
        });
        threads.retain(|it| !it.0.is_finished());
        let listed = thread.map(|thread| threads.push((thread, has_looked)));
        listed.map_err(|error| _ = lock(&closing.undelivered).get_or_insert(error)).is_ok()
    }
}

impl Job {
    /// For a rank that ends in good order, with teams that it may not have dropped. If any has to stay open, the others end
    /// now, since a receiver may be waiting in one of them.
    pub(crate) fn close_teams(&self) {
        let mut others = self.groups();
        let count = others.len();
        others.retain(|group| !group.is_closing() && !group.end_after_orphans(|| ()));
        if others.len() < count {
            others.iter().for_each(|group| group.end(ExitState::Left));
        }
    }

    /// For a rank that fails. Their threads must not poll a link whose library is being torn down.
    fn end_closing_teams(&self) {
        self.groups().iter().filter(|it| it.is_closing()).for_each(|it| it.end(ExitState::Died));
    }
}
