//! Delivers what a dropped link has sent, without making the drop wait.
//!
//! A socket that is closed while the peer still writes is reset, which throws away all that it has not
//! delivered. So one with bytes under way stays open in a thread, for which the process waits as it exits.

use std::os::fd::AsFd;
use std::sync::{Mutex, Once, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use comm_core::internal::{PATIENCE_AT_EXIT, at_exit, spawn};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, Shutdown};

use crate::pulse::{discard_unread, unacknowledged};

const NAP: Duration = Duration::from_millis(2);

static THREADS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

/// Keeps each socket until it owes nothing.
pub(crate) fn linger<S: AsFd + Send + 'static>(sockets: impl Iterator<Item = S>) {
    let sockets = Vec::from_iter(sockets.filter(|socket| owed(socket) > 0));
    if sockets.is_empty() {
        return;
    }
    static AT_EXIT: Once = Once::new();
    let threads = || THREADS.lock().unwrap_or_else(PoisonError::into_inner);
    AT_EXIT.call_once(|| at_exit(move |_| threads().drain(..).for_each(|thread| _ = thread.join())));
    threads().retain(|thread| !thread.is_finished());
    threads().extend(spawn("unicomm linger", move || deliver(sockets)));
}

/// The bytes that the peer can still get and has not. A connection that is over owes nothing.
pub(crate) fn owed(socket: impl AsFd) -> usize {
    match rustix::event::poll(&mut [PollFd::new(&socket, PollFlags::empty())], Some(&Timespec::default())) {
        Ok(1) => 0,
        _ => unacknowledged(socket),
    }
}

/// Touches only the sockets, so nothing that was lent to the link.
fn deliver(mut sockets: Vec<impl AsFd>) {
    sockets.iter().for_each(|socket| _ = net::shutdown(socket, Shutdown::Write));
    let (mut least, mut since) = (usize::MAX, Instant::now());
    while !sockets.is_empty() && since.elapsed() < PATIENCE_AT_EXIT {
        std::thread::sleep(NAP);
        sockets.iter().for_each(discard_unread);
        // The end of the stream counts as one byte.
        sockets.retain(|socket| owed(socket) > 1);
        let left = sockets.iter().map(owed).sum();
        if left < least {
            (least, since) = (left, Instant::now());
        }
    }
}
