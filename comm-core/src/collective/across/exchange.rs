//! The header exchange, with which the leaders of the nodes begin every collective: one frame for each hop.
//!
//! The pattern depends on no argument, so nodes that disagree still meet. Short data goes inline behind the header, and is
//! folded, joined or routed on the way. A frame has a *part* for the call itself, and one for each of its
//! [followers](super::followers).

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
use crate::collective::task::{Folding, Goal, Pattern, Task};

/// What all nodes so far have said.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Header {
    /// Their signature, or that of a mismatch.
    pub(super) signature: Signature,
    pub(super) checksum: u64,
    pub(super) flags: u64,
    /// The bytes that follow it in its part.
    len: u64,
}

impl Header {
    pub(super) fn new(signature: Signature) -> Self {
        Self { signature, ..Self::zeroed() }
    }
}

pub(super) const HEADER: usize = size_of::<Header>();

/// Each part begins at a multiple of this, so that its elements are aligned.
pub(super) const ALIGNMENT: usize = 16;

/// The header and the data of each part of `stream`. It stops at one that is cut short.
#[inline]
pub(super) fn parts(mut stream: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let header: Header = bytemuck::pod_read_unaligned(stream.split_off(..HEADER)?);
        let data = stream.split_off(..usize::try_from(header.len).ok()?)?;
        stream = stream.get(data.len().wrapping_neg() % ALIGNMENT..).unwrap_or_default();
        Some((header, data))
    })
}

/// Adds a part to `stream`, with the data that `append` adds.
pub(super) fn append_part(stream: &mut Vec<u8>, header: Header, append: impl FnOnce(&mut Vec<u8>)) {
    let start = stream.len().next_multiple_of(ALIGNMENT);
    stream.resize(start + HEADER, 0);
    append(stream);
    let header = Header { len: (stream.len() - start - HEADER) as u64, ..header };
    stream[start..][..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
}

/// A buffer that has grown beyond this is freed by the next collective.
pub(super) const MOST_KEPT: usize = 8 << 20;

/// What becomes of the data behind the header.
#[derive(Clone, Copy, Default)]
pub(super) enum Payload {
    /// Every node gets all.
    #[default]
    Joined,
    /// It is records, each of which goes to its destination's node.
    Routed,
    /// It is the partial results for so many bytes. If only one node needs them, they go only towards that.
    Folded(Operator, usize, Option<usize>),
    /// Likewise, and a node gets the fold of those before it.
    Scanned(Operator, usize),
}

impl Payload {
    /// That of a task, unless its data is too long to go inline.
    #[inline]
    pub(super) fn of(nodes: &Nodes, task: &Task) -> Option<Self> {
        Some(match *task {
            Task::Move(moving)
                if moving.counts.is_none() && moving.block > nodes.longest_block(moving.pattern) =>
            {
                return None;
            }
            Task::Move(moving)
                if !matches!(moving.pattern, Pattern::Broadcast { .. } | Pattern::AllGather) =>
            {
                Self::Routed
            }
            Task::Barrier | Task::Move(_) => Self::Joined,
            Task::Fold(Folding { op, goal, len, .. }) => match goal {
                _ if op.widened(len) > nodes.longest_vector() => return None,
                Goal::Root(root) => Self::Folded(op, len, Some(nodes.node_of[root] as usize)),
                Goal::All | Goal::Scatter => Self::Folded(op, len, None),
                Goal::Scan | Goal::ExclusiveScan => Self::Scanned(op, len),
            },
        })
    }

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

/// One call's share of the exchange.
#[derive(Default)]
pub(super) struct Part {
    pub(super) payload: Payload,
    /// These two begin with room for a header.
    pub(super) mine: Vec<u8>,
    outgoing: Vec<u8>,
    /// In a scan: the fold of the nodes before this one so far, if there are any.
    prefix: Vec<u8>,
}

#[derive(Default)]
pub(super) struct Exchange {
    pub(super) first: Part,
    /// The first `following` are in use.
    followers: Vec<Part>,
    pub(super) following: usize,
    /// A peer's frame, and this node's parts as one if there are several.
    theirs: Vec<u8>,
    joined: Vec<u8>,
    hop: usize,
    /// Whether the hop's frame has been sent, and the length of the one that is being received.
    has_sent: bool,
    receiving: Option<usize>,
}

impl Exchange {
    /// Begins with one part, which is empty.
    pub(super) fn reset(&mut self, payload: Payload) {
        if self.first.mine.capacity().max(self.theirs.capacity()) > MOST_KEPT {
            *self = Self::default();
        }
        self.first.reset(payload);
        (self.following, self.hop) = (0, 0);
    }

    /// Adds a follower's part, and returns its buffer.
    pub(super) fn add(&mut self, signature: Signature, payload: Payload) -> &mut Vec<u8> {
        self.following += 1;
        self.followers.resize_with(self.followers.len().max(self.following), Part::default);
        let part = &mut self.followers[self.following - 1];
        part.reset(payload);
        part.set_header(Header::new(signature));
        &mut part.mine
    }

    /// This node's data at the end. If there are followers, it is [`parts`].
    pub(super) fn result(&mut self) -> &[u8] {
        if self.following == 0 {
            return self.first.result();
        }
        self.join(|part| (part.header(), part.result()))
    }

    fn join(&mut self, of: impl Fn(&mut Part) -> (Header, &[u8])) -> &[u8] {
        self.joined.clear();
        for (header, data) in
            [&mut self.first].into_iter().chain(&mut self.followers[..self.following]).map(of)
        {
            append_part(&mut self.joined, header, |joined| joined.extend_from_slice(data));
        }
        &self.joined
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
    ) -> Result<bool> {
        while let Some((hop, is_down)) = self.current(nodes) {
            let (group, peer) = (turn.group, turn.group.topology.ranks_on(hop.peer())[0]);
            let sends = matches!(
                (hop, is_down),
                (Hop::Swap { .. }, _) | (Hop::Yield(_), false) | (Hop::Absorb(_), true)
            );
            let receives = !sends || matches!(hop, Hop::Swap { .. });
            let frame = (sends && !std::mem::replace(&mut self.has_sent, true))
                .then(|| ptr::from_ref(self.frame(nodes, hop)));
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
                self.merge(nodes, hop, len).ok_or_else(|| out_of_step(peer))?;
            }
            (self.hop, self.has_sent, turn.steps) = (self.hop + 1, false, turn.steps + 1);
        }
        Ok(true)
    }

    /// What this node sends in a hop.
    #[inline]
    fn frame(&mut self, nodes: &Nodes, hop: Hop) -> &[u8] {
        if self.following > 0 {
            return self.join(|part| (part.header(), &part.frame(nodes, hop)[HEADER..]));
        }
        let header = self.first.header();
        let frame = self.first.frame(nodes, hop);
        let header = Header { len: (frame.len() - HEADER) as u64, ..header };
        frame[..HEADER].copy_from_slice(bytemuck::bytes_of(&header));
        frame
    }

    /// Takes in a peer's frame of `len` bytes, and keeps the followers that it has too. Returns `None` if a length cannot
    /// be right.
    #[inline]
    fn merge(&mut self, nodes: &Nodes, hop: Hop, len: usize) -> Option<()> {
        let mut theirs = parts(&self.theirs[..len]);
        self.first.merge(nodes, hop, theirs.next()?)?;
        for (part, theirs) in self.followers[..std::mem::take(&mut self.following)].iter_mut().zip(theirs) {
            if theirs.0.signature != part.header().signature {
                break;
            }
            part.merge(nodes, hop, theirs)?;
            self.following += 1;
        }
        Some(())
    }
}

impl Part {
    fn reset(&mut self, payload: Payload) {
        self.payload = payload;
        self.mine.resize(HEADER, 0);
        self.prefix.clear();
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

    fn result(&self) -> &[u8] {
        if let Payload::Scanned(..) = self.payload { &self.prefix } else { &self.mine[HEADER..] }
    }

    /// Its data for a hop, behind room for a header.
    fn frame(&mut self, nodes: &Nodes, hop: Hop) -> &mut [u8] {
        match (&self.payload, hop) {
            _ if self.header().signature == Signature::MISMATCHED => return &mut self.mine,
            _ if !self.payload.is_wanted(nodes, hop, hop.peer()) => return &mut self.mine[..HEADER],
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
            _ => return &mut self.mine,
        }
        &mut self.outgoing
    }

    fn merge(&mut self, nodes: &Nodes, hop: Hop, (theirs, data): (Header, &[u8])) -> Option<()> {
        let (mut header, payload) = (self.header(), self.payload);
        let is_result = matches!(hop, Hop::Yield(_));
        header.checksum = theirs.checksum.wrapping_add(if is_result { 0 } else { header.checksum });
        header.flags |= theirs.flags;
        if theirs.signature != header.signature {
            header.signature = Signature::MISMATCHED;
        }
        match payload {
            _ if header.signature == Signature::MISMATCHED || !payload.is_wanted(nodes, hop, nodes.own) => {}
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
