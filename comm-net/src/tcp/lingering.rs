//! Delivers what a dropped link has sent, without making the drop wait.
//!
//! A connection with bytes under way stays open in a thread, for the reason that [`closing`](super::closing)
//! gives, and the process waits for that thread as it exits.

use std::sync::{Mutex, Once, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use comm_core::internal::{at_exit, spawn};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, Shutdown};

use super::connection::Connection;
use super::{Peer, Tcp};

/// How long peers may take nothing.
const PATIENCE: Duration = Duration::from_secs(5);
const NAP: Duration = Duration::from_millis(2);

static THREADS: Mutex<Vec<JoinHandle<()>>> = Mutex::new(Vec::new());

impl Drop for Tcp {
    fn drop(&mut self) {
        let open = self.peers.drain(..).filter_map(|peer| match peer {
            Peer::Open(connection) => Some(*connection).filter(|connection| owed(connection) > 0),
            _ => None,
        });
        let connections = Vec::from_iter(open);
        if connections.is_empty() {
            return;
        }
        static AT_EXIT: Once = Once::new();
        let threads = || THREADS.lock().unwrap_or_else(PoisonError::into_inner);
        AT_EXIT.call_once(|| at_exit(move |_| threads().drain(..).for_each(|thread| _ = thread.join())));
        threads().retain(|thread| !thread.is_finished());
        threads().extend(spawn("unicomm linger", move || linger(connections)));
    }
}

/// The bytes that the peer can still get and has not. A connection that is over owes nothing.
fn owed(connection: &Connection) -> usize {
    let mut ended = [PollFd::new(&connection.socket.watched, PollFlags::empty())];
    match rustix::event::poll(&mut ended, Some(&Timespec::default())) {
        Ok(1) => 0,
        _ => connection.socket.unacknowledged(),
    }
}

/// Touches only the sockets, so nothing that was lent to the link.
fn linger(mut connections: Vec<Connection>) {
    connections.iter().for_each(|connection| _ = net::shutdown(&connection.socket.watched, Shutdown::Write));
    let (mut least, mut since) = (usize::MAX, Instant::now());
    while !connections.is_empty() && since.elapsed() < PATIENCE {
        std::thread::sleep(NAP);
        connections.iter().for_each(|connection| connection.socket.discard_unread());
        // The end of the stream counts as one byte.
        connections.retain(|connection| owed(connection) > 1);
        let left = connections.iter().map(owed).sum();
        if left < least {
            (least, since) = (left, Instant::now());
        }
    }
}
