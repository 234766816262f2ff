//! A thread that serves a team for as long as it lives.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{JoinHandle, Thread};

use comm_core::Result;

/// Set when the thread should return.
pub(crate) type Stop = AtomicBool;

/// Dropping it stops the thread, and waits for that.
#[derive(Debug)]
pub(crate) struct Service<R> {
    stop: Arc<Stop>,
    thread: Option<JoinHandle<R>>,
}

impl<R: Send + 'static> Service<R> {
    pub(crate) fn start(name: &str, body: impl FnOnce(&Stop) -> R + Send + 'static) -> Result<Self> {
        let stop = Arc::new(Stop::new(false));
        let seen = stop.clone();
        let thread = comm_core::internal::spawn(name, move || body(&seen))?;
        Ok(Self { stop, thread: Some(thread) })
    }
}

impl<R> Service<R> {
    pub(crate) fn thread(&self) -> Thread {
        self.thread.as_ref().expect("it has not been stopped").thread().clone()
    }

    pub(crate) fn wake(&self) {
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// Stops the thread, and gives what it returned.
    pub(crate) fn finish(&mut self) -> Option<R> {
        self.stop.store(true, Relaxed);
        self.wake();
        self.thread.take()?.join().ok()
    }
}

impl<R> Drop for Service<R> {
    fn drop(&mut self) {
        self.finish();
    }
}
