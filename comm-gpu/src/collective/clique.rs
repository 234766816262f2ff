//! This rank's clique, and the memory through which its members' kernels work together.

use comm_core::Result;
use comm_core::internal::agreement::Call;

use crate::driver::{Address, Memory};
use crate::heap::{Block, Heap, Location, Place, Site, Use};
use crate::kernels::{self, FINISHED_BYTES, LANES, Member, State, flag_bytes};
use crate::local::{Allocation, Span};
use crate::team::Health;
use crate::team::agreement::agree;

/// The bytes of each half of the bounce space, in a team that is one clique.
const HALF: usize = 8 << 20;

/// The bytes of all the slots through which messages leave a rank. They follow the halves.
const SLOTS: usize = 16 << 20;

#[derive(Debug)]
pub(crate) struct Clique {
    /// The members, in order.
    pub(crate) ranks: Vec<usize>,
    pub(super) arguments: kernels::Clique,
    flags: Block,
    /// It holds what others read, where the program's own buffer will not do.
    bounce: Option<Block>,
    _members: Allocation,
    _state: Allocation,
}

impl Clique {
    /// Collective. `largest` is the size of the team's largest clique, and `across` the bytes that a team of
    /// several needs in place of the two halves.
    pub(crate) fn new(
        heap: &mut Heap,
        site: &Site<'_>,
        health: &Health,
        (ranks, largest): (Vec<usize>, usize),
        across: Option<usize>,
    ) -> Result<Self> {
        let (device, me) = (site.control.device(), site.team.rank());
        let half = across.map_or(HALF, |bytes| bytes / 2);
        let flags = heap.take(site, flag_bytes(largest), Use::Flags)?;
        let bytes = 2 * half + if largest > 1 { SLOTS } else { 0 };
        let bounce = (site.team.size() > 1).then(|| heap.take(site, bytes, Use::Data)).transpose()?;
        let member = |&rank: &usize| Member {
            flags: flags.address(rank),
            bounce: bounce.as_ref().map_or(0, |bounce| bounce.address(rank)),
            flush: site.peers.paths[rank].flush,
            rank: rank as u64,
        };
        let local = || {
            let state = Allocation::new(device, size_of::<State>(), Memory::FineGrained)?;
            site.control.zero(Span { start: state.start(), bytes: state.bytes() })?;
            Ok((site.control.table(&Vec::from_iter(ranks.iter().map(member)))?, state))
        };
        let (members, state) = agree(site.team, Call::NewGpu, local())?;
        let arguments = kernels::Clique {
            members: members.start(),
            state: state.start(),
            evidence: health.evidence_address(),
            half_bytes: half as u64,
            slot_bytes: (SLOTS / (ranks.len() * LANES * 2) / 256 * 256) as u64,
            index: ranks.partition_point(|&rank| rank < me) as u32,
            size: ranks.len() as u32,
        };
        Ok(Self { ranks, arguments, flags, bounce, _members: members, _state: state })
    }

    /// The number of a rank among the members.
    pub(super) fn member(&self, rank: usize) -> Option<u32> {
        self.ranks.binary_search(&rank).ok().map(|member| member as u32)
    }

    /// A member's bounce space, as it is mapped here.
    pub(super) fn bounce(&self, rank: usize) -> Address {
        self.bounce.as_ref().map_or(0, |bounce| bounce.address(rank))
    }

    /// The flag that has the number of this rank's last call that has finished.
    pub(super) fn finished(&self) -> Place {
        let rank = self.ranks[self.arguments.index as usize];
        Place { rank, location: self.flags.location, address: self.flags.address(rank) }
    }

    /// The flags in which the first block of each member's kernel says how far it is.
    pub(super) fn arrivals(&self) -> Location {
        self.flags.location + FINISHED_BYTES as u64
    }
}
