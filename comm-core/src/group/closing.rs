//! Teams that the program is done with, and that stay open in the background until their dropped requests have ended.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, JoinHandle};

use super::job::Job;
use super::{CLOSED, Group};
use crate::base::background;
use crate::base::exit::{at_exit, fail_now};
use crate::base::exit_state::ExitState;
use crate::base::system::lock;
use crate::{Error, Result};

/// A team's dropped requests.
pub(crate) trait Orphans: Send + Sync {
    fn has_any(&self) -> bool;

    /// Waits until each has ended, or needs a rank that is gone.
    fn await_all(&self) -> Result<()>;
}

/// The threads of a rank's closing teams. It outlasts the job.
#[derive(Default)]
pub(crate) struct ClosingTeams {
    threads: Mutex<Vec<JoinHandle<()>>>,
    /// The first reason why a rank that was still there did not get its data.
    undelivered: Mutex<Option<Error>>,
    has_exit_handler: OnceLock<()>,
}

impl ClosingTeams {
    /// Waits until all have ended.
    pub(crate) fn join(&self) -> Result<()> {
        let next = || lock(&self.threads).pop();
        // The destructor of a buffer runs on such a thread, and may come here.
        for thread in std::iter::from_fn(next).filter(|it| it.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
        lock(&self.undelivered).take().map_or(Ok(()), Err)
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
                match job.upgrade() {
                    Some(job) if status == 0 => job.close_teams(),
                    // Their threads must not poll a link whose library is being torn down.
                    Some(job) => job
                        .groups()
                        .iter()
                        .filter(|it| it.is_closing())
                        .for_each(|it| it.end(ExitState::Died)),
                    None => {}
                }
                if let (Err(error), 0) = (closing.join(), status) {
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
        let (group, closing) = (self.clone(), &self.job.closing);
        self.has_closing_thread.store(true, Relaxed);
        let thread = background::spawn("unicomm closing", move || {
            if let Err(error @ (Error::Timeout { .. } | Error::Deadlock { .. })) = orphans.await_all() {
                lock(&group.job.closing.undelivered).get_or_insert(error.clone());
                group.fail(error);
            }
            group.end(ExitState::Left);
            afterwards();
        });
        let mut threads = lock(&closing.threads);
        threads.retain(|thread| !thread.is_finished());
        let listed = thread.map(|thread| threads.push(thread));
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
}
