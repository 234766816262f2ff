//! The latency algorithm, with which every collective begins: headers go up the tree inside each node,
//! are doubled recursively between the nodes, and come down again.
//!
//! The pattern depends on no argument, so ranks that disagree still meet. Short data rides behind the
//! header, and is folded or joined on the way.

use bytemuck::{Pod, Zeroable};

use super::stages::{Stage, Tree};
use super::traffic::{Traffic, bytes, out_of_step};
use crate::Result;
use crate::api::team::Team;
use crate::collective::Signature;
use crate::collective::folding::Combine;

/// A rider crosses every level of the tree whole, where the bandwidth algorithm moves about twice its
/// length in all, but in three times the steps. This many bytes in all levels together break even.
const RIDING_BUDGET: usize = 128 << 10;
const SHORTEST_LIMIT: usize = 4 << 10;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// The signature of all ranks so far, or that of a dispute.
    pub(super) signature: Signature,
    /// A bit for each of some windows, set if all ranks so far have let go of it.
    pub(super) released: u64,
}

const HEADER: usize = size_of::<Header>();

/// Where the message that a hop receives belongs.
#[derive(Clone, Copy, PartialEq)]
enum Side {
    Left,
    Right,
    /// It is the result.
    Instead,
}

#[derive(Clone, Copy)]
struct Hop {
    peer: usize,
    sends: bool,
    receives: Option<Side>,
}

pub(super) struct Assembly {
    hops: Box<[Hop]>,
    /// The longest rider, when all ranks' have been combined.
    pub(super) limit: usize,
    next: usize,
    is_under_way: bool,
    /// This rank's header and rider so far, which are `len` bytes, and room for a peer's.
    mine: Vec<u8>,
    len: usize,
    theirs: Vec<u8>,
}

impl Assembly {
    pub(super) fn new(tree: &Tree) -> Self {
        let (stages, _) = tree.climb(0, 0);
        let up = stages.iter().map(|stage| match *stage {
            Stage::Absorb(peer, _) => Hop { peer, sends: false, receives: Some(Side::Right) },
            Stage::Yield(peer, _) => Hop { peer, sends: true, receives: None },
            Stage::Halve { peer, is_left, .. } => {
                Hop { peer, sends: true, receives: Some(if is_left { Side::Right } else { Side::Left }) }
            }
        });
        let down = stages.iter().rev().filter_map(|stage| match *stage {
            Stage::Absorb(peer, _) => Some(Hop { peer, sends: true, receives: None }),
            Stage::Yield(peer, _) => Some(Hop { peer, sends: false, receives: Some(Side::Instead) }),
            Stage::Halve { .. } => None,
        });
        let limit = (RIDING_BUDGET / tree.depth().max(1)).max(SHORTEST_LIMIT);
        let room = || vec![0; HEADER + limit];
        Self {
            hops: up.chain(down).collect(),
            limit,
            next: 0,
            is_under_way: false,
            mine: room(),
            len: 0,
            theirs: room(),
        }
    }

    /// The ranks that this one talks to.
    pub(super) fn neighbours(&self) -> Vec<usize> {
        self.hops.iter().filter(|hop| hop.sends).map(|hop| hop.peer).collect()
    }

    /// Makes room for riders of `len` bytes together.
    ///
    /// # Safety
    /// The last round is over.
    pub(super) unsafe fn widen(&mut self, len: usize) {
        for room in [&mut self.mine, &mut self.theirs] {
            room.resize(room.len().max(HEADER + len), 0);
        }
    }

    /// Begins a round.
    ///
    /// # Safety
    /// `rider` is valid, and the last round is over.
    #[inline]
    pub(super) unsafe fn begin(&mut self, header: Header, rider: *const [u8]) {
        (self.next, self.len) = (0, HEADER + rider.len());
        self.mine[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        // SAFETY: the caller's promise. A symmetric array gets here only inside a phase.
        self.mine[HEADER..self.len].copy_from_slice(unsafe { &*rider });
    }

    /// Goes on as far as it can, counting the hops in `steps`, and says whether the round is over. Riders
    /// are folded with `op`, and without one are joined in the order of the tree.
    #[inline]
    pub(super) fn advance(
        &mut self,
        team: &Team,
        traffic: &mut Traffic,
        op: Option<&dyn Combine>,
        steps: &mut u64,
    ) -> Result<bool> {
        while let Some(&Hop { peer, sends, receives }) = self.hops.get(self.next) {
            if !self.is_under_way {
                self.is_under_way = true;
                // SAFETY: neither buffer is touched before the traffic is over, and they last as long as the team.
                unsafe {
                    if sends {
                        traffic.send(team, peer, bytes(self.mine.as_ptr(), 0, self.len))?;
                    }
                    if receives.is_some() {
                        traffic.recv(
                            team,
                            peer,
                            bytes(self.theirs.as_mut_ptr(), 0, self.theirs.len()),
                            false,
                        );
                    }
                }
            }
            if !traffic.is_over(team)? {
                return Ok(false);
            }
            if let Some(side) = receives {
                self.merge(side, traffic.received, op).ok_or_else(|| out_of_step(peer))?;
            }
            (self.next, self.is_under_way, *steps) = (self.next + 1, false, *steps + 1);
        }
        Ok(true)
    }

    /// Takes in a peer's message of `len` bytes. Returns `None` if its length cannot be right.
    #[inline]
    fn merge(&mut self, side: Side, mut len: usize, op: Option<&dyn Combine>) -> Option<()> {
        let theirs: Header = bytemuck::pod_read_unaligned(self.theirs[..len].get(..HEADER)?);
        let mut header = self.header();
        // From here on `mine` is the left operand.
        if side != Side::Right {
            std::mem::swap(&mut self.mine, &mut self.theirs);
            std::mem::swap(&mut self.len, &mut len);
        }
        if side == Side::Instead {
            return Some(());
        }
        header.released &= theirs.released;
        let right = &self.theirs[HEADER..len];
        if theirs.signature != header.signature || header.signature == Signature::DISPUTED {
            (header.signature, self.len) = (Signature::DISPUTED, HEADER);
        } else if let Some(op) = op {
            let left = self.mine[HEADER..].as_mut_ptr();
            // SAFETY: both riders are as long as this rank's own, which is whole elements.
            (len == self.len).then(|| unsafe { op.combine(left, left, right.as_ptr(), right.len()) })?;
        } else {
            self.mine.get_mut(self.len..self.len + right.len())?.copy_from_slice(right);
            self.len += right.len();
        }
        self.mine[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        Some(())
    }

    #[inline]
    pub(super) fn header(&self) -> Header {
        bytemuck::pod_read_unaligned(&self.mine[..HEADER])
    }

    /// All ranks' riders, once the round is over.
    #[inline]
    pub(super) fn rider(&self) -> &[u8] {
        &self.mine[HEADER..self.len]
    }
}
