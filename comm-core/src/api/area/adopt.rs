//! Making an area of memory that each process already has in a file, such as its global variables.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use bytemuck::Zeroable;
use rustix::mm::{MapFlags, ProtFlags};

use super::Area;
use crate::api::team::Team;
use crate::collective::{Call, Signature};
use crate::shm::handover::Invitation;
use crate::{Error, Result};

impl Area {
    /// Makes an area whose part on this rank is the `len` bytes at `offset` in `file`, which are whole pages
    /// of a memory file. Nothing is copied, so other mappings of the file stay in use meanwhile. Collective.
    pub fn adopt(team: &Team, file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self> {
        let (collectives, signature) = (team.collectives(), Signature::of::<u8>(Call::Alloc, len));
        let segment = team.allocator().reserve(signature, len)?;
        let failed = |cause: io::Error| Error::system("share the program's variables within the node", cause);
        let map = |local_rank: usize, file: BorrowedFd<'_>| {
            let (access, place) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED | MapFlags::FIXED);
            // SAFETY: this replaces one part of the new segment, which nobody has used or registered yet.
            unsafe { rustix::mm::mmap(segment.part(local_rank).cast(), len, access, place, file, offset) }?;
            io::Result::Ok(())
        };
        let offer = Invitation::random()
            .and_then(|invitation| Ok((invitation, invitation.host()?.ok_or(io::ErrorKind::AddrInUse)?)));
        let invitations =
            collectives.tell_all(signature, offer.as_ref().map_or(Invitation::zeroed(), |it| it.0))?;
        let (_, host) = collectives.agree(signature, offer.map_err(failed))?;

        let (me, neighbours) = (team.group().local_rank, team.topology().neighbours());
        let map_all = || {
            // Each starts with its next neighbour, so that they do not all ask the same one at once.
            let mut others = (me + 1..neighbours.len()).chain(0..me);
            map(me, file)?;
            others.try_for_each(|local_rank| {
                map(local_rank, invitations[neighbours[local_rank]].fetch()?.as_fd())
            })
        };
        let served = host.serve_during(file, || collectives.agree(signature, map_all().map_err(failed)));
        served.map_err(|cause| team.group().fail(failed(cause)))??;
        Ok(Self::of(segment))
    }
}
