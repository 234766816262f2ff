//! Getting a rank's events into the job's file.

use std::sync::{Arc, Mutex, Weak};

use super::Event;
use super::json::Track;
use crate::base::system::lock;
use crate::base::trace_file::TraceFile;
use crate::net::{LONGEST_TRACE, Network};

pub(crate) enum Way {
    File(Arc<TraceFile>),
    /// The link must end with its job, whoever still holds the trace.
    ToFirstRank(Weak<Network>),
}

pub(crate) struct Output {
    pub(crate) way: Way,
    track: Track,
    /// Held while events are written, which keeps them in order. It says whether the last have been.
    pub(super) has_ended: Mutex<bool>,
    /// A forked child has a copy of the events, and must leave them to its parent.
    process: u32,
}

impl Output {
    pub(crate) fn new(way: Way, track: Track, clock_error: u64) -> Self {
        let output = Self { way, track, has_ended: Mutex::new(false), process: std::process::id() };
        output.put(output.track.heading(clock_error));
        output
    }

    pub(super) fn is_ours(&self) -> bool {
        self.process == std::process::id()
    }

    /// Whether what was sent before has yet to leave, so that more would only pile up.
    pub(super) fn is_backed_up(&self) -> bool {
        let has_ended = lock(&self.has_ended);
        *has_ended
            || matches!(&self.way, Way::ToFirstRank(network) if network.upgrade().is_some_and(|it| it.lock().is_sending_to(0)))
    }

    pub(super) fn write(&self, take: impl FnOnce() -> Vec<Event>) {
        let Some(has_ended) = self.is_ours().then(|| lock(&self.has_ended)) else { return };
        let mut lines = String::new();
        for event in take().iter().filter(|_| !*has_ended) {
            self.track.write(&mut lines, event).expect("a string takes any text");
            if lines.len() > LONGEST_TRACE / 4 {
                self.put(std::mem::take(&mut lines));
            }
        }
        self.put(lines);
    }

    fn put(&self, lines: String) {
        match &self.way {
            _ if lines.is_empty() => {}
            Way::File(file) => file.append(lines.as_bytes()),
            Way::ToFirstRank(network) => {
                network.upgrade().into_iter().for_each(|network| network.lock().send_trace(lines.as_bytes()));
            }
        }
    }
}
