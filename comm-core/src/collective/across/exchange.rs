//! The header exchange, with which the leaders of the nodes begin every collective: one frame for each hop.
//!
//! The pattern depends on no argument, so nodes that disagree still meet. Short data goes inline behind the header, and is
//! folded, joined or routed on the way.

use std::ptr;

use bytemuck::{Pod, Zeroable};

use super::Turn;
use super::nodes::{Hop, Nodes};
use super::records::records;
use super::traffic::{self, Traffic, out_of_step};
use crate::Result;
use crate::base::reduce::Operator;
use crate::collective::Signature;
use crate::collective::sequence::grow;

/// What all nodes so far have said.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Their signature, or that of a mismatch.
    pub(super) signature: Signature,
    pub(super) checksum: u64,
    pub(super) flags: u64,
}

pub(super) const HEADER: usize = size_of::<Header>();

/// A buffer that has grown beyond this is freed by the next collective.
pub(super) const MOST_KEPT: usize = 8 << 20;

/// What becomes of the data behind the header.
#[derive(Clone, Copy)]
pub(super) enum Payload {
    /// Every node gets all.
    Joined,
    /// It is records, each of which goes to its destination's node.
    Routed,
    /// It is the partial results for so many bytes. If only one node needs them, they go only towards that.
    Folded(Operator, usize, Option<usize>),
    /// Likewise, and a node gets the fold of those before it.
    Scanned(Operator, usize),
}

impl Payload {
    /// Whether a node has any use for the data that its peer has in a hop.
    fn is_wanted(&self, nodes: &Nodes, hop: Hop, receiver: usize) -> bool {
        let corner = |node| nodes.cube.corner_of(node);
        match (*self, hop) {
            (Self::Folded(.., Some(home)), Hop::Swap { level, .. }) => {
                (corner(receiver) ^ corner(home)).trailing_zeros() > level
            }
            (Self::Folded(.., Some(home)), _) => {
                receiver == home || receiver == nodes.cube.nodes_at(corner(receiver)).start
            }
            (Self::Scanned(..), Hop::Swap { level, .. }) => {
                level + 1 < nodes.cube.levels() || corner(receiver) >> level == 1
            }
            _ => true,
        }
    }
}

/// Each buffer begins with room for a header.
#[derive(Default)]
pub(super) struct Exchange {
    pub(super) mine: Vec<u8>,
    theirs: Vec<u8>,
    outgoing: Vec<u8>,
    /// In a scan: the fold of the nodes before this one so far, if there are any.
    prefix: Vec<u8>,
    hop: usize,
    /// Whether the hop's frame has been sent, and the length of the one that is being received.
    has_sent: bool,
    receiving: Option<usize>,
}

impl Exchange {
    /// Empties this node's payload.
    pub(super) fn reset(&mut self) {
        if self.mine.capacity().max(self.theirs.capacity()) > MOST_KEPT {
            *self = Self::default();
        }
        self.mine.resize(HEADER, 0);
        self.prefix.clear();
        self.hop = 0;
    }

    pub(super) fn header(&self) -> Header {
        bytemuck::pod_read_unaligned(&self.mine[..HEADER])
    }

    pub(super) fn set_header(&mut self, header: Header) {
        self.mine[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        if header.signature == Signature::MISMATCHED {
            self.mine.truncate(HEADER);
        }
    }

    /// This node's payload at the end.
    pub(super) fn result(&self, payload: &Payload) -> &[u8] {
        if let Payload::Scanned(..) = payload { &self.prefix } else { &self.mine[HEADER..] }
    }

    /// The hop under way, and whether it is the one back down, which a pair of nodes has at the end.
    fn current(&self, nodes: &Nodes) -> Option<(Hop, bool)> {
        let last = || {
            Some((nodes.hops[0], true))
                .filter(|(hop, _)| self.hop == nodes.hops.len() && !matches!(hop, Hop::Swap { .. }))
        };
        nodes.hops.get(self.hop).map(|&hop| (hop, false)).or_else(last)
    }

    /// The node that this one waits for.
    pub(super) fn awaited(&self, nodes: &Nodes) -> Option<usize> {
        self.current(nodes).map(|(hop, _)| hop.peer())
    }

    /// Goes on as far as it can, and says whether the exchange is over.
    #[inline]
    pub(super) fn advance(
        &mut self,
        turn: &mut Turn<'_>,
        nodes: &Nodes,
        traffic: &mut Traffic,
        payload: &Payload,
    ) -> Result<bool> {
        while let Some((hop, is_down)) = self.current(nodes) {
            let (group, peer) = (turn.group, turn.group.topology.ranks_on(hop.peer())[0]);
            let sends = matches!(
                (hop, is_down),
                (Hop::Swap { .. }, _) | (Hop::Yield(_), false) | (Hop::Absorb(_), true)
            );
            let receives = !sends || matches!(hop, Hop::Swap { .. });
            let frame = (sends && !std::mem::replace(&mut self.has_sent, true))
                .then(|| self.frame(nodes, hop, payload));
            // SAFETY: no buffer is touched before the traffic is over, and they last as long as the team.
            let is_over = turn.endpoint.with(|endpoint| unsafe {
                frame.map_or(Ok(()), |frame| traffic.send(group, endpoint, peer, frame))?;
                if receives && self.receiving.is_none() {
                    let Some(label) = endpoint.probe(group, traffic::from(peer)) else { return Ok(false) };
                    let room = traffic::bytes(grow(&mut self.theirs, label.bytes)?, 0..label.bytes);
                    traffic.recv(group, endpoint, peer, room);
                    self.receiving = Some(label.bytes);
                }
                traffic.finish_all(endpoint)
            })?;
            if !is_over {
                return Ok(false);
            }
            if let Some(len) = self.receiving.take() {
                let is_wanted = payload.is_wanted(nodes, hop, nodes.own);
                self.merge(hop, len, is_wanted.then_some(payload)).ok_or_else(|| out_of_step(peer))?;
            }
            (self.hop, self.has_sent, turn.steps) = (self.hop + 1, false, turn.steps + 1);
        }
        Ok(true)
    }

    /// What this node sends in a hop.
    fn frame(&mut self, nodes: &Nodes, hop: Hop, payload: &Payload) -> *const [u8] {
        match (payload, hop) {
            _ if self.header().signature == Signature::MISMATCHED => return ptr::from_ref(&self.mine[..]),
            _ if !payload.is_wanted(nodes, hop, hop.peer()) => return ptr::from_ref(&self.mine[..HEADER]),
            (Payload::Routed, _) => {
                let leaves = |node: usize| match hop {
                    Hop::Absorb(peer) => node == peer,
                    Hop::Yield(_) => node != nodes.own,
                    Hop::Swap { level, is_left, .. } => {
                        (nodes.cube.corner_of(node) >> level & 1 == 1) == is_left
                    }
                };
                let (mut at, mut kept) = (HEADER, HEADER);
                self.outgoing.resize(HEADER, 0);
                while let Some((_, to, record)) = { records(&self.mine[at..]).next() } {
                    let len = record.len();
                    if nodes.node_of.get(to).is_some_and(|&node| leaves(node as usize)) {
                        self.outgoing.extend_from_slice(record);
                    } else {
                        self.mine.copy_within(at..at + len, kept);
                        kept += len;
                    }
                    at += len;
                }
                self.mine.truncate(kept);
            }
            // `merge` has kept this node's own total there.
            (&Payload::Scanned(op, len), Hop::Absorb(_)) if !self.prefix.is_empty() => {
                let own = self.outgoing[HEADER..].as_mut_ptr();
                // SAFETY: both hold the partial results for `len` bytes.
                unsafe { op.combine_partials(own, self.prefix.as_ptr(), own, len) };
            }
            (Payload::Scanned(..), Hop::Absorb(_)) => {}
            _ => return ptr::from_ref(&self.mine[..]),
        }
        self.outgoing[..HEADER].copy_from_slice(&self.mine[..HEADER]);
        ptr::from_ref(&self.outgoing[..])
    }

    /// Takes in a peer's frame of `len` bytes. Returns `None` if its length cannot be right.
    fn merge(&mut self, hop: Hop, len: usize, payload: Option<&Payload>) -> Option<()> {
        let (header, data) = self.theirs[..len].split_at_checked(HEADER)?;
        let (theirs, mut header): (Header, _) = (bytemuck::pod_read_unaligned(header), self.header());
        let is_result = matches!(hop, Hop::Yield(_));
        header.checksum = theirs.checksum.wrapping_add(if is_result { 0 } else { header.checksum });
        header.flags |= theirs.flags;
        if theirs.signature != header.signature {
            header.signature = Signature::MISMATCHED;
        }
        let Some(payload) = payload.filter(|_| header.signature != Signature::MISMATCHED) else {
            self.set_header(header);
            return Some(());
        };
        match *payload {
            Payload::Folded(op, len, _) | Payload::Scanned(op, len) if data.len() != op.widened(len) => {
                return None;
            }
            Payload::Scanned(..) if is_result => self.prefix.extend_from_slice(data),
            Payload::Joined | Payload::Folded(..) if is_result => {
                _ = self.mine.splice(HEADER.., data.iter().copied())
            }
            Payload::Joined | Payload::Routed => self.mine.extend_from_slice(data),
            Payload::Folded(op, len, _) | Payload::Scanned(op, len) => {
                let is_scan = matches!(payload, Payload::Scanned(..));
                let is_right = matches!(hop, Hop::Swap { is_left: false, .. });
                // SAFETY: all hold the partial results for `len` bytes.
                unsafe {
                    match (is_scan, hop, self.prefix.as_mut_ptr()) {
                        (true, Hop::Absorb(_), _) => self.outgoing.clone_from(&self.mine),
                        (true, ..) if is_right && self.prefix.is_empty() => {
                            self.prefix.extend_from_slice(data)
                        }
                        (true, _, prefix) if is_right => {
                            op.combine_partials(prefix, data.as_ptr(), prefix, len)
                        }
                        _ => {}
                    }
                    let mine = self.mine[HEADER..].as_mut_ptr();
                    let [left, right] = if is_right { [data.as_ptr(), mine] } else { [mine, data.as_ptr()] };
                    op.combine_partials(mine, left, right, len);
                }
            }
        }
        self.set_header(header);
        Some(())
    }
}
