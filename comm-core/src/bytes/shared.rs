//! The broadcast that leaves one sealed copy on a node, which all of its ranks map.

use std::io;
use std::os::fd::AsFd;

use bytemuck::Zeroable;
use comm_bytes::{Bytes, SharedMemory};

use super::as_allocation;
use crate::collective::{Call, Signature};
use crate::node::handover::{Host, Invitation};
use crate::statistics::Operation;
use crate::team::Team;
use crate::{Error, Result};

impl Team {
    /// [`broadcast_bytes`](Self::broadcast_bytes) that leaves one copy per node, not one per rank.
    ///
    /// The copy is sealed against writes, so every rank can read it as a slice, and
    /// [`modify`](Bytes::modify) gives a rank a private one. It outlives the team, and is freed when
    /// the last rank drops it. A window that is not loaded is read once, and stays unloaded.
    pub fn broadcast_shared(&self, data: &Bytes, root: usize) -> Result<Bytes> {
        self.check_root(Call::BroadcastShared, root)?;
        self.context.enter(Operation::Broadcast, 0)?;
        let signature = Signature::new(Call::BroadcastShared).root(root);
        // Before the copy, so that ranks which disagree need not wait for it to find out.
        self.meet(signature)?;

        // Every team lies on one node, so the root can hand its memory to all.
        let offer = self.settle(signature, (self.rank() == root).then(|| Offer::new(data)).transpose())?;
        let mut invitation = offer.as_ref().map_or(Invitation::zeroed(), |offer| offer.invitation);
        self.announce(signature, bytemuck::bytes_of_mut(&mut invitation), root)?;
        let (shared, served) = match offer {
            Some(offer) => self.hand_out(signature, offer),
            None => (self.settle(signature, accept(invitation)), Ok(())),
        };
        // If the root could not serve, the others saw only a closed socket, and it knows the cause.
        let shared = shared.or_else(|error| self.settle(signature, served).and(Err(error)))?;
        self.context.count_bytes(Operation::Broadcast, shared.len());
        Ok(shared)
    }

    /// Serves the memory until every rank has said whether it could map it. Returns what came of that,
    /// and how the serving went.
    fn hand_out(&self, signature: Signature, offer: Offer) -> (Result<Bytes>, Result<()>) {
        let Offer { memory, host, .. } = offer;
        let settle = || self.settle(signature, memory.map().map_err(Error::from));
        let mut settled = None;
        let served = host.serve_during(memory.as_fd(), || settled = Some(settle()));
        // If serving never began, the others still wait to hear from this rank.
        (settled.unwrap_or_else(settle), served.map_err(handover_failed))
    }
}

/// The root's sealed copy, and the socket at which the others can ask for it.
struct Offer {
    memory: SharedMemory,
    invitation: Invitation,
    host: Host,
}

impl Offer {
    fn new(data: &Bytes) -> Result<Self> {
        let memory = SharedMemory::copy_of(data).map_err(as_allocation)?;
        let invitation = Invitation::random().map_err(handover_failed)?;
        let host = invitation.host().and_then(|host| host.ok_or(io::ErrorKind::AddrInUse.into()));
        Ok(Self { memory, invitation, host: host.map_err(handover_failed)? })
    }
}

fn accept(invitation: Invitation) -> Result<Bytes> {
    let descriptor = invitation.fetch_now().map_err(handover_failed)?;
    Ok(SharedMemory::try_from(descriptor)?.map()?)
}

fn handover_failed(cause: io::Error) -> Error {
    Error::system("pass shared memory from the root to the other ranks", cause)
}
