//! Ends the ranks of other nodes on `abort`, where no launcher does.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::{Frame, LockedLink, Network};

const PATIENCE: Duration = Duration::from_secs(2);

impl Network {
    /// Tells one rank after another on each other node, until none is left there.
    pub(crate) fn spread_abort(&self, status: u8) {
        let (began, own, mut told) = (Instant::now(), self.placement.node_of[self.rank], BTreeSet::new());
        while began.elapsed() < PATIENCE {
            let mut locked = self.lock();
            let nodes = (0..self.placement.node_count()).filter(|&node| node != own as usize);
            let first_left = |node| self.placement.ranks_on(node).find(|&rank| locked.is_left(rank));
            let left = Vec::from_iter(nodes.filter_map(first_left));
            if left.is_empty() {
                return;
            }
            for peer in left.into_iter().filter(|&peer| told.insert(peer)) {
                locked.tell(peer, Frame::Abort { status: status.into() });
            }
            if !locked.poll_or_rest() {
                drop(locked);
                std::thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

impl LockedLink {
    /// Ends the node's ranks, this one last, if another node has asked for that.
    pub(super) fn obey_abort(&self) {
        if let Some(status) = self.state.abort {
            self.state.node.kill_ranks();
            // SAFETY: it takes any status. `exit` would run handlers under the other threads.
            unsafe { libc::_exit(status.into()) }
        }
    }
}
