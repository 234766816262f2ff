//! The timeline of a job's calls that `UNICOMM_TRACE` asks for.
//!
//! A call only adds two [`Event`]s to its rank's buffer. A thread turns those into lines of [`json`] and appends
//! them to the job's one file, or on another node sends them to rank 0, which does. So the file is of use at any
//! moment, however the job ends.

mod json;
mod output;

use std::collections::BTreeMap;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

pub(crate) use self::json::{CLOSING, OPENING, Track};
pub(crate) use self::output::{Output, Way};
use crate::base::exit::{at_exit, run_unless_stuck};
use crate::base::seqlock::Text;
use crate::base::site::Site;
use crate::base::sync::now;
use crate::base::system::{lock, this_thread};
use crate::{Error, Result};

/// The most events that wait to be written. Calls that begin while it is reached are dropped.
const MOST_BUFFERED: usize = 1 << 18;

/// A rank that is killed loses the calls of at most about this long.
const WRITE_EVERY: Duration = Duration::from_millis(20);

pub(crate) enum What {
    Begin {
        name: &'static str,
        team: Arc<str>,
        peer: Option<usize>,
        site: Site,
    },
    End {
        bytes: usize,
        from: Option<usize>,
    },
    /// Any event with one argument: its phase and name, the argument's key, and its text.
    Note([&'static str; 3], String),
    /// So many calls have been dropped.
    Dropped(u64),
}

struct Event {
    time: u64,
    /// Counted from 0 within the rank.
    thread: usize,
    what: What,
}

#[derive(Default)]
pub(crate) struct Buffer {
    events: Vec<Event>,
    threads: BTreeMap<usize, usize>,
    kept: u64,
    pub(crate) dropped: u64,
    /// How many of those the timeline tells of.
    admitted: u64,
}

impl Buffer {
    pub(crate) fn push(&mut self, what: What) {
        let (next, time) = (self.threads.len(), now());
        let thread = *self.threads.entry(this_thread()).or_insert(next);
        if thread == next {
            let name = std::thread::current().name().unwrap_or("thread").into();
            self.events.push(Event { time, thread, what: What::Note(["M", "thread_name", "name"], name) });
        }
        self.events.push(Event { time, thread, what });
    }

    fn take(&mut self) -> Vec<Event> {
        if std::mem::replace(&mut self.admitted, self.dropped) != self.dropped {
            self.events.push(Event { time: now(), thread: 0, what: What::Dropped(self.dropped) });
        }
        std::mem::take(&mut self.events)
    }
}

/// One rank's part of the timeline.
pub(crate) struct Trace {
    pub(crate) buffer: Mutex<Buffer>,
    most_calls: u64,
    /// Set once the ranks have agreed on the file and the time. Nothing is recorded before.
    pub(crate) output: OnceLock<Output>,
}

impl Trace {
    pub(crate) fn new(most_calls: u64) -> Arc<Self> {
        Arc::new(Self { buffer: Mutex::default(), most_calls, output: OnceLock::new() })
    }

    /// Records the beginning of a call, and says whether there was room for it.
    pub(crate) fn begin(&self, what: What) -> bool {
        if self.output.get().is_none() {
            return false;
        }
        let mut buffer = lock(&self.buffer);
        let reason = if buffer.kept >= self.most_calls {
            "UNICOMM_TRACE_LIMIT is reached"
        } else if buffer.events.len() >= MOST_BUFFERED {
            "calls come faster than they can be written"
        } else {
            buffer.kept += 1;
            buffer.push(what);
            return true;
        };
        if buffer.dropped == 0 {
            buffer.push(What::Note(["i", "calls are dropped", "why"], reason.into()));
        }
        buffer.dropped += 1;
        false
    }

    /// Marks an error, and writes all so far, since the process may not last much longer.
    #[cold]
    pub(crate) fn note_error(&self, error: &Error) {
        if self.output.get().is_some_and(Output::is_ours) {
            let mut buffer = lock(&self.buffer);
            if buffer.events.len() < MOST_BUFFERED {
                let text = Text::<2048>::new(format_args!("{error:?}"));
                buffer.push(What::Note(["i", "error", "error"], text.to_string()));
            }
            drop(buffer);
            self.flush();
        }
    }

    /// The last flush. The link may not be used after it.
    pub(crate) fn end(&self) {
        self.flush();
        self.output.get().into_iter().for_each(|output| *lock(&output.has_ended) = true);
    }

    /// Writes or sends what has been recorded. It waits for no other rank.
    pub(crate) fn flush(&self) {
        if let Some(output) = self.output.get() {
            output.write(|| lock(&self.buffer).take());
        }
    }
}

/// The thread that writes a rank's events. Dropping this writes the rest and ends it.
pub(crate) struct TraceWriter {
    trace: Arc<Trace>,
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl TraceWriter {
    pub(crate) fn start(trace: &Arc<Trace>) -> Result<Self> {
        let ((alive, dropped), theirs) = (channel(), trace.clone());
        let thread = crate::base::background::spawn("unicomm trace", move || {
            while dropped.recv_timeout(WRITE_EVERY) == Err(RecvTimeoutError::Timeout) {
                if !theirs.output.get().is_some_and(Output::is_backed_up) {
                    theirs.flush();
                }
            }
        })?;
        let weak = Arc::downgrade(trace);
        at_exit(move |_| _ = weak.upgrade().map(|trace| run_unless_stuck(move |_| trace.end())));
        Ok(Self { trace: trace.clone(), running: Some((alive, thread)) })
    }
}

impl Drop for TraceWriter {
    fn drop(&mut self) {
        match self.running.take() {
            Some((alive, thread)) if self.trace.output.get().is_some_and(Output::is_ours) => {
                drop(alive);
                let _ = thread.join();
                self.trace.flush();
            }
            running => std::mem::forget(running),
        }
    }
}
