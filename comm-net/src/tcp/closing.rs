//! Ends a link without losing what was sent.
//!
//! A socket that is closed while the peer still writes is reset, which throws away all that it has not
//! delivered. So each stays open, and is read, until the peer's kernel has acknowledged everything.

use std::collections::BTreeSet;
use std::ptr::NonNull;
use std::time::Instant;

use comm_core::internal::{Head, LONGEST_BODY, Link, Loss, Sink};
use comm_core::{Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::net::{self, Shutdown};

use super::{Peer, Tcp};
use crate::keepalive::unacknowledged;

/// An acknowledgement wakes nobody.
const NAP: Timespec = Timespec { tv_sec: 0, tv_nsec: 2_000_000 };

/// Throws frames away, and remembers a connection that failed.
struct Drain {
    /// Never read, so all peers write over each other. Pages that no frame reaches cost nothing.
    waste: Vec<u8>,
    broken: Vec<(usize, String)>,
}

impl Sink for Drain {
    fn place(&mut self, _: usize, _: &Head, _: usize) -> Option<NonNull<u8>> {
        NonNull::new(self.waste.as_mut_ptr())
    }

    fn landed(&mut self, _: usize) {}

    fn done(&mut self, _: u64) {}

    fn lost(&mut self, peer: usize, loss: Loss) {
        // A peer that has closed, or no longer listens, has no use for what is left.
        if let Loss::Broken(how) = loss {
            self.broken.push((peer, how));
        }
    }
}

pub(super) fn close(link: &mut Tcp) -> Result<()> {
    let mut drain = Drain { waste: Vec::with_capacity(LONGEST_BODY), broken: Vec::new() };
    let (mut ended, mut least, mut since) = (BTreeSet::new(), usize::MAX, Instant::now());
    link.peers.select(Peer::is_active).into_iter().for_each(|peer| _ = link.divert(peer));
    loop {
        let (mut owed, mut missing) = (0, Vec::new());
        for rank in link.peers.select(Peer::is_active) {
            let left = match &link.peers[rank] {
                Peer::Connecting(connector) => connector.1.bytes_left(),
                Peer::Open(connection) if connection.outbox.is_empty() => {
                    if ended.insert(rank) {
                        let _ = net::shutdown(&connection.socket.watched, Shutdown::Write);
                    }
                    unacknowledged(connection).saturating_sub(1)
                }
                Peer::Open(connection) => connection.outbox.bytes_left() + unacknowledged(connection),
                Peer::Idle | Peer::Lost => 0,
            };
            owed += left;
            missing.extend((left > 0).then_some(rank));
        }
        if let Some((peer, how)) = drain.broken.pop() {
            return Err(Error::peer_lost(peer, format!("rank {peer} was lost as the job ended: {how}")));
        } else if missing.is_empty() {
            return Ok(());
        } else if owed < least {
            (least, since) = (owed, Instant::now());
        }
        link.closing.check(since.elapsed(), &missing)?;
        if !link.poll_all(&mut drain)? {
            let _ = rustix::event::poll(&mut [PollFd::new(&link.events, PollFlags::IN)], Some(&NAP));
        }
    }
}
