//! The thread that drives a rank's requests while the threads that started them compute.
//!
//! It starts when a call first returns with a request pending. It looks at each team on a timer, and takes over one that
//! has pending requests and that its owner has not driven since the last look. With no requests it sleeps until there are.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::base::background;
use crate::base::report::warn;
use crate::base::system::lock;

/// The time between looks is this part of the time since the last one moved anything, within the limits that follow.
const PART_OF_IDLE_TIME: u32 = 4;
const SHORTEST_PAUSE: Duration = Duration::from_micros(20);
/// Where each rank has a core, and where they share. Each look takes the core from the program for some microseconds.
const LONGEST_PAUSE: [Duration; 2] = [Duration::from_millis(2), Duration::from_millis(20)];
const SLEEP_AFTER: Duration = Duration::from_millis(200);

/// A team as the helper sees it.
pub(crate) trait Background: Send + Sync {
    fn has_requests(&self) -> bool;

    /// Drives them for as long as they move, if their owner is away. Says whether any did.
    fn drive(&self) -> bool;
}

#[derive(Default)]
struct Shared {
    teams: Mutex<Vec<Arc<dyn Background>>>,
    is_asleep: AtomicBool,
    must_stop: AtomicBool,
}

/// One for all of a rank's teams. The thread ends when this is dropped.
pub(crate) struct Helper {
    shared: Arc<Shared>,
    thread: OnceLock<Option<JoinHandle<()>>>,
    is_crowded: bool,
    process: u32,
}

impl Helper {
    pub(crate) fn new(is_crowded: bool) -> Self {
        Self { shared: Arc::default(), thread: OnceLock::new(), is_crowded, process: std::process::id() }
    }

    pub(crate) fn add(&self, team: Arc<dyn Background>) {
        lock(&self.shared.teams).push(team);
    }

    pub(crate) fn remove(&self, team: &dyn Background) {
        if self.process == std::process::id() {
            lock(&self.shared.teams).retain(|other| !std::ptr::addr_eq(&**other, team));
        }
    }

    /// Comes after a team has got requests.
    #[inline]
    pub(crate) fn wake(&self) {
        if let Some(thread) = self.thread.get_or_init(|| self.start())
            && self.shared.is_asleep.load(Relaxed)
        {
            self.shared.is_asleep.store(false, Relaxed);
            thread.thread().unpark();
        }
    }

    #[cold]
    fn start(&self) -> Option<JoinHandle<()>> {
        let (shared, longest) = (self.shared.clone(), LONGEST_PAUSE[usize::from(self.is_crowded)]);
        // Loom runs its ranks on one real thread.
        let thread =
            (!cfg!(loom)).then(|| background::spawn("unicomm helper", move || shared.serve(longest)))?;
        thread
            .inspect_err(|error| warn(format_args!("{error}; pending calls advance only inside other calls")))
            .ok()
    }
}

impl Shared {
    fn serve(&self, longest_pause: Duration) {
        super::biased::prepare();
        let (mut needed_at, mut moved_at) = (Instant::now(), None::<Instant>);
        while !self.must_stop.load(Relaxed) {
            let teams = Vec::from_iter(lock(&self.teams).iter().filter(|team| team.has_requests()).cloned());
            if !teams.is_empty() {
                needed_at = Instant::now();
                self.is_asleep.store(false, Relaxed);
            }
            if teams.into_iter().fold(false, |moved, team| team.drive() | moved) {
                moved_at = Some(Instant::now());
            }
            // A team may get requests just as the flag is set, and miss it. So the sleep begins only after one more look.
            if needed_at.elapsed() > SLEEP_AFTER && self.is_asleep.swap(true, Relaxed) {
                thread::park();
                needed_at = Instant::now();
            }
            let pause = moved_at.map_or(longest_pause, |then| then.elapsed() / PART_OF_IDLE_TIME);
            thread::park_timeout(pause.clamp(SHORTEST_PAUSE, longest_pause));
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        match self.thread.take().flatten() {
            Some(thread) if self.process == std::process::id() => {
                self.shared.must_stop.store(true, Relaxed);
                thread.thread().unpark();
                // A waker or the destructor of a buffer may drop the last team on the thread itself.
                if thread.thread().id() != thread::current().id() {
                    let _ = thread.join();
                }
            }
            thread => std::mem::forget(thread),
        }
    }
}
