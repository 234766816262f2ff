//! The timeline of a job's calls that `UNICOMM_TRACE` asks for.
//!
//! A call only adds two [`Event`]s to its rank's buffer. A thread turns those into lines of [`json`] and appends
//! them to the job's one file, or on another node sends them to rank 0, which does. So the file is of use at any
//! moment, however the job ends.

mod calls;
mod json;
mod output;
mod setup;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) use self::calls::OpenCalls;
use self::output::Output;
pub(crate) use self::output::TraceFile;
pub(crate) use self::setup::TraceWriter;
use crate::Error;
use crate::base::seqlock::Text;
use crate::base::site::Site;
use crate::base::sync::now;
use crate::base::system::{lock, this_thread};

/// The most events that wait to be written. Calls that begin while it is reached are dropped.
const MOST_BUFFERED: usize = 1 << 18;

enum What {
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
    ThreadName(String),
    Error(String),
    /// The first call is dropped, and why.
    Dropping(&'static str),
    /// So many have been.
    Dropped(u64),
}

struct Event {
    time: u64,
    /// Counted from 0 within the rank.
    thread: usize,
    what: What,
}

#[derive(Default)]
struct Buffer {
    events: Vec<Event>,
    threads: BTreeMap<usize, usize>,
    kept: u64,
    dropped: u64,
    /// How many of those the timeline tells of.
    admitted: u64,
}

impl Buffer {
    fn push(&mut self, what: What) {
        let (next, time) = (self.threads.len(), now());
        let thread = *self.threads.entry(this_thread()).or_insert(next);
        if thread == next {
            let name = std::thread::current().name().unwrap_or("thread").into();
            self.events.push(Event { time, thread, what: What::ThreadName(name) });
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
    buffer: Mutex<Buffer>,
    most_calls: u64,
    /// Set once the ranks have agreed on the file and the time. Nothing is recorded before.
    output: OnceLock<Output>,
}

impl Trace {
    pub(crate) fn new(most_calls: u64) -> Arc<Self> {
        Arc::new(Self { buffer: Mutex::default(), most_calls, output: OnceLock::new() })
    }

    /// Records the beginning of a call, and says whether there was room for it.
    fn begin(&self, what: What) -> bool {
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
            buffer.push(What::Dropping(reason));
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
                buffer.push(What::Error(Text::<2048>::new(format_args!("{error:?}")).to_string()));
            }
            drop(buffer);
            self.flush();
        }
    }

    /// The last flush. The link may not be used after it.
    fn end(&self) {
        self.flush();
        self.output.get().into_iter().for_each(Output::end);
    }

    /// Writes or sends what has been recorded. It waits for no other rank.
    pub(crate) fn flush(&self) {
        if let Some(output) = self.output.get() {
            output.write(|| lock(&self.buffer).take());
        }
    }
}
