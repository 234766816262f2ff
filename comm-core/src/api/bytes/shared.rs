//! The broadcast that leaves one sealed copy on a node, which all of its ranks map.

use std::io;
use std::os::fd::AsFd;

use bytemuck::Zeroable;
use comm_bytes::{Bytes, SharedMemory};

use super::{allocate, as_allocation};
use crate::api::team::Team;
use crate::base::statistics::Operation;
use crate::collective::{Call, Signature};
use crate::shm::handover::{Host, Invitation};
use crate::{Error, Result};

impl Team {
    /// [`broadcast_bytes`](Self::broadcast_bytes) that leaves one copy per node, not one per rank.
    ///
    /// The copy is sealed against writes, so every rank can read it as a slice, and
    /// [`modify`](Bytes::modify) gives a rank a private one. It outlives the team, and is freed when
    /// the last rank drops it. A window that is not loaded is read once, and stays unloaded.
    #[track_caller]
    pub fn broadcast_shared(&self, data: &Bytes, root: usize) -> Result<Bytes> {
        let _call = self.caller().call("broadcast_shared", Some(root));
        self.check_root(Call::BroadcastShared, root)?;
        self.caller().enter(Operation::Broadcast, 0)?;
        let signature = Signature::new(Call::BroadcastShared).root(root);
        // Before the copy, so that ranks which disagree need not wait for it to find out.
        self.collectives().meet(signature)?;

        // The root hands its memory to the ranks of its node, and the first rank does on each other node.
        let on_node = self.topology().neighbours();
        let host = if on_node.contains(&root) { root } else { on_node[0] };
        let carried = self.carry_to_hosts(signature, data, root, host)?;
        let offer = (self.rank() == host).then(|| Offer::new(carried.as_ref().unwrap_or(data)));
        drop(carried);
        let offer = self.collectives().agree(signature, offer.transpose())?;
        let mine = offer.as_ref().map_or(Invitation::zeroed(), |offer| offer.invitation);
        let invitation = self.collectives().tell_all(signature, mine)?[host];
        let (shared, served) = match offer {
            Some(offer) => self.hand_out(signature, offer),
            None => (self.collectives().agree(signature, accept(invitation)), Ok(())),
        };
        // If a host could not serve, the others saw only a closed socket, and it knows the cause.
        let shared = shared.or_else(|error| self.collectives().agree(signature, served).and(Err(error)))?;
        self.caller().count_bytes(Operation::Broadcast, shared.len());
        Ok(shared)
    }

    /// Gives the host of each other node the root's data, in memory of its own.
    fn carry_to_hosts(
        &self,
        signature: Signature,
        data: &Bytes,
        root: usize,
        host: usize,
    ) -> Result<Option<Bytes>> {
        if !self.spans_nodes() {
            return Ok(None);
        }
        let (mut len, is_root) = (data.len(), self.rank() == root);
        self.collectives().announce(signature, bytemuck::bytes_of_mut(&mut len), root)?;
        let takes = self.rank() == host && !is_root;
        let mut copy = self.collectives().agree(signature, allocate(if takes { len } else { 0 }))?;
        let outcome =
            self.broadcast_across(signature, (root, len), is_root.then_some(data), copy.modify()?)?;
        self.collectives().agree(signature, outcome).map(|()| takes.then_some(copy))
    }

    /// Serves the memory until every rank has said whether it could map it. Returns what came of that,
    /// and how the serving went.
    fn hand_out(&self, signature: Signature, offer: Offer) -> (Result<Bytes>, Result<()>) {
        let Offer { memory, host, .. } = offer;
        let settle = || self.collectives().agree(signature, memory.map().map_err(Error::from));
        let mut settled = None;
        let served = host.serve_during(memory.as_fd(), || settled = Some(settle()));
        // If serving never began, the others still wait to hear from this rank.
        (settled.unwrap_or_else(settle), served.map_err(handover_failed))
    }
}

/// A node's sealed copy, and the socket at which the others can ask for it.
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
    let descriptor = invitation.fetch().map_err(handover_failed)?;
    Ok(SharedMemory::try_from(descriptor)?.map()?)
}

fn handover_failed(cause: io::Error) -> Error {
    Error::system("pass shared memory from the root to the other ranks", cause)
}
