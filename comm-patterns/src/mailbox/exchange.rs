//! Carrying batches between ranks: flow control, and the detection of a phase's end.
//!
//! Each batch has a *level*: 0 if the program filled it, and otherwise one more than the batch whose handler did. A rank
//! handles a batch only while it has less than a window of unacknowledged batches of higher levels at each rank, and the
//! program sends only while it has less than a window of any. So a slow rank holds back all that feeds it, over any number of
//! hops. Batches are acknowledged once they have been handled, half a window at a time. That cannot deadlock: a batch of the
//! highest level can be handled as soon as the acknowledgements under way have come.
//!
//! The end is found by Mattern's counting with time stamps. In each [wave](super::waves) a rank *votes* the batches that it
//! has sent less those that it has handled. It leaves out those that their senders sent after their own votes, and counts
//! items that it has yet to send as one batch. So a wave adds up all that was sent before a vote and not handled before one.
//! Only such a batch could make a rank send again, so a sum of zero ends the phase.
//!
//! A rank casts its first vote with its last batches, and each later one when it has nothing to do. A short phase whose
//! handlers send nothing takes two waves, and no acknowledgement.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

use bytemuck::{Pod, Zeroable};
use comm_core::{Pending, Result, Status, Team, wait_any};

use super::waves::{Event, Waves};

/// The unacknowledged batches at one rank that hold their sender back.
const WINDOW: usize = 8;
const ACKNOWLEDGED_TOGETHER: usize = WINDOW / 2;
/// The bytes of one batch for each rank together, and the limits for a single one. The longest on a node is the longest
/// message that needs no answer from its receiver, and that between nodes fits one segment of TCP's offloading.
const ALL_BATCHES: usize = 2 << 20;
const SHORTEST_BATCH: usize = 2 << 10;
const LONGEST_ON_NODE: usize = 16 << 10;
const LONGEST_BETWEEN_NODES: usize = 64_000;
/// The buffers that are kept for later batches. The allocator would give their pages back, and fault them in again.
const SPARE_BUFFERS: usize = 4 * WINDOW;
/// How often a wait polls before it begins to watch for ranks that have left.
const QUICK_POLLS: usize = 64;

/// Phases take turns at the tags 0 and 1, since a rank can be one phase ahead. No message has this one.
const UNUSED_TAG: u32 = 2;

/// The end of each message.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
struct Trailer {
    /// The level of a batch, or the number of an acknowledgement's phase.
    number: u64,
    /// The sum so far, if there is a vote.
    sum: i64,
    /// How many votes a batch's sender had cast. It may wrap, since a batch that is mistaken for early only costs a wave.
    votes: u32,
    /// `BATCH`, `VOTE` or both, or else `HANDLED`.
    contents: u32,
}

pub(super) const TRAILER: usize = size_of::<Trailer>();
const BATCH: u32 = 1;
const VOTE: u32 = 2;
/// The message has the levels of some batches that have been handled.
const HANDLED: u32 = 4;

pub(super) struct Batch {
    pub(super) from: usize,
    pub(super) level: u64,
    pub(super) bytes: Vec<u8>,
    votes: u32,
}

/// A batch that has yet to be acknowledged.
struct Sent {
    level: u64,
    /// `None` if it is for this rank.
    request: Option<Pending<Vec<u8>>>,
}

#[derive(Default)]
struct Peer {
    /// The batches that it has yet to acknowledge, by level and then by age.
    unacknowledged: Vec<Sent>,
    /// The levels of its batches that have been handled, and not acknowledged.
    handled: Vec<u64>,
    is_listed: bool,
}

pub(super) struct Exchange {
    /// The mailbox's own, so that dropping it fails the ranks that still need this one. It comes before the requests, since
    /// it would stay open for any that were dropped first.
    team: Team,
    incoming: Option<Pending<(Vec<u8>, Status)>>,
    phase: u64,
    /// The batches that wait to be handled, from the highest level to the lowest, and then by age.
    arrived: VecDeque<Batch>,
    peers: Vec<Peer>,
    /// The ranks that this phase has had batches for or from.
    listed: Vec<usize>,
    /// For each rank that has a window of unacknowledged batches, the lowest level among the highest `WINDOW`.
    congested: BTreeMap<usize, u64>,
    spare: Vec<Vec<u8>>,
    waves: Waves,
    votes: u32,
    /// What the next vote will be, and the handled batches that only the one after will count.
    balance: i64,
    early: i64,
    /// A batch that is kept back for a moment, in case a vote can go with it.
    held: Option<(Vec<u8>, Trailer, usize)>,
    is_over: bool,
}

impl Exchange {
    pub(super) fn new(team: Team) -> Self {
        Self {
            incoming: None,
            phase: 0,
            arrived: VecDeque::new(),
            peers: (0..team.size()).map(|_| Peer::default()).collect(),
            listed: Vec::new(),
            congested: BTreeMap::new(),
            spare: Vec::new(),
            waves: Waves::new(&team),
            votes: 0,
            balance: 0,
            early: 0,
            held: None,
            is_over: false,
            team,
        }
    }

    /// How long a batch for `to` should be, with its trailer.
    pub(super) fn batch_len(&self, to: usize) -> usize {
        let topology = self.team.topology();
        let is_on_node = topology.ranks_on(topology.node()).binary_search(&to).is_ok();
        let longest = if is_on_node { LONGEST_ON_NODE } else { LONGEST_BETWEEN_NODES };
        (ALL_BATCHES / self.team.size()).clamp(SHORTEST_BATCH, longest)
    }

    pub(super) fn is_congested(&self) -> bool {
        !self.congested.is_empty()
    }

    pub(super) fn has_room_at(&self, to: usize) -> bool {
        !self.congested.contains_key(&to)
    }

    pub(super) fn has_arrivals(&self) -> bool {
        !self.arrived.is_empty()
    }

    /// An empty buffer with room for `len` bytes.
    pub(super) fn buffer(&mut self, len: usize) -> Vec<u8> {
        let mut buffer = self.spare.pop().unwrap_or_default();
        buffer.clear();
        buffer.reserve_exact(len);
        buffer
    }

    fn recycle(&mut self, buffer: Vec<u8>) {
        if self.spare.len() < SPARE_BUFFERS && buffer.capacity() <= 2 * LONGEST_BETWEEN_NODES {
            self.spare.push(buffer);
        }
    }

    fn reclaim(&mut self, sent: Sent) -> Result<()> {
        sent.request.map_or(Ok(()), |request| request.wait().map(|buffer| self.recycle(buffer)))
    }

    fn tag(&self) -> u32 {
        (self.phase % 2) as u32
    }

    fn peer(&mut self, rank: usize) -> &mut Peer {
        if !mem::replace(&mut self.peers[rank].is_listed, true) {
            self.listed.push(rank);
        }
        &mut self.peers[rank]
    }

    /// Sends a batch without waiting. One that `is_last` may stay until the [`vote`](Self::vote) or
    /// [`conclude`](Self::conclude) that must follow.
    pub(super) fn send(&mut self, bytes: Vec<u8>, to: usize, level: u64, is_last: bool) -> Result<()> {
        let trailer = Trailer { number: level, sum: 0, votes: self.votes, contents: BATCH };
        self.balance += 1;
        if is_last && self.waves.would_begin_with(to) {
            self.held = Some((bytes, trailer, to));
            return Ok(());
        }
        self.post(bytes, trailer, to)
    }

    fn post(&mut self, mut bytes: Vec<u8>, trailer: Trailer, to: usize) -> Result<()> {
        let level = trailer.number;
        let request = if to == self.team.rank() {
            self.arrive(Batch { from: to, level, bytes, votes: trailer.votes });
            None
        } else {
            bytes.extend_from_slice(bytemuck::bytes_of(&trailer));
            Some(self.team.start_send(bytes, to, self.tag())?)
        };
        let sent = &mut self.peer(to).unacknowledged;
        sent.insert(sent.partition_point(|other| other.level <= level), Sent { level, request });
        self.measure_congestion(to);
        Ok(())
    }

    /// Reports that `batch` has been handled.
    pub(super) fn acknowledge(&mut self, Batch { from, level, bytes, votes }: Batch) -> Result<()> {
        if votes == self.votes.wrapping_add(1) {
            self.early += 1;
        } else {
            self.balance -= 1;
        }
        if from == self.team.rank() {
            self.recycle(bytes);
            return self.settle(from, level);
        }
        let trailer = Trailer { number: self.phase, contents: HANDLED, ..Trailer::default() };
        let handled = &mut self.peer(from).handled;
        handled.push(level);
        if handled.len() == ACKNOWLEDGED_TOGETHER {
            let message = [bytemuck::cast_slice(handled), bytemuck::bytes_of(&trailer)].concat();
            handled.clear();
            // A send that is dropped runs to its end.
            drop(self.team.start_send(message, from, self.tag())?);
        }
        Ok(())
    }

    fn arrive(&mut self, batch: Batch) {
        self.arrived.insert(self.arrived.partition_point(|other| other.level >= batch.level), batch);
    }

    /// Takes in an acknowledgement. A rank handles the batches of one level in the order sent.
    fn settle(&mut self, from: usize, level: u64) -> Result<()> {
        let sent = &mut self.peers[from].unacknowledged;
        let oldest = sent.remove(sent.partition_point(|other| other.level < level));
        self.measure_congestion(from);
        self.reclaim(oldest)
    }

    fn measure_congestion(&mut self, rank: usize) {
        match self.peers[rank].unacknowledged.iter().nth_back(WINDOW - 1) {
            Some(lowest) => self.congested.insert(rank, lowest.level),
            None => self.congested.remove(&rank),
        };
    }

    /// Takes in the messages that have come, up to one that ends a wave. Returns whether there were any.
    pub(super) fn poll(&mut self) -> Result<bool> {
        let (had_wave, mut has_any) = (self.waves.is_running(), false);
        while self.team.size() > 1 && self.waves.is_running() == had_wave {
            let incoming = self.incoming.take().map_or_else(|| self.team.start_recv(None, self.tag()), Ok)?;
            if !incoming.test()? {
                self.incoming = Some(incoming);
                break;
            }
            has_any = true;
            let (mut bytes, Status { source: from, .. }) = incoming.wait()?;
            let len = bytes.len() - TRAILER;
            let Trailer { number, sum, votes, contents } = bytemuck::pod_read_unaligned(&bytes[len..]);
            bytes.truncate(len);
            if contents & BATCH != 0 {
                self.arrive(Batch { from, level: number, bytes, votes });
            } else if contents == HANDLED && number == self.phase {
                // Those of an earlier phase came after its end.
                let mut levels = bytes.chunks_exact(size_of::<u64>()).map(bytemuck::pod_read_unaligned);
                levels.try_for_each(|level| self.settle(from, level))?;
            }
            if contents & VOTE != 0 {
                self.waves.arrive(from, sum);
                self.advance_wave()?;
            }
        }
        Ok(has_any)
    }

    fn may_handle(&self) -> bool {
        self.arrived.front().is_some_and(|next| self.congested.values().all(|&level| level <= next.level))
    }

    /// The next batch to handle, if flow control allows one.
    pub(super) fn next_batch(&mut self) -> Option<Batch> {
        self.may_handle().then(|| self.arrived.pop_front())?
    }

    /// Waits for a message, and [polls](Self::poll).
    pub(super) fn wait(&mut self) -> Result<()> {
        for _ in 0..QUICK_POLLS {
            if self.poll()? {
                return Ok(());
            }
        }
        // A receive from any rank outlasts the loss of one. A receive from a rank that owes an answer does not.
        // Any congested rank may be the one that holds the others back.
        let debtors = self.congested.keys().copied().chain(self.waves.awaited());
        let losses = debtors
            .filter(|&rank| rank != self.team.rank())
            .map(|rank| self.team.start_recv::<u8>(rank, UNUSED_TAG))
            .collect::<Result<Vec<_>>>()?;
        wait_any(&Vec::from_iter(losses.iter().chain(&self.incoming)), None)?;
        self.poll().map(drop)
    }

    /// Begins a wave, while none is running.
    pub(super) fn vote(&mut self, has_items_to_send: bool) -> Result<()> {
        self.waves.begin(self.balance + i64::from(has_items_to_send));
        self.balance -= mem::take(&mut self.early);
        self.votes = self.votes.wrapping_add(1);
        self.advance_wave()
    }

    fn advance_wave(&mut self) -> Result<()> {
        while let Some(event) = self.waves.advance() {
            match (event, self.held.take()) {
                (Event::Send { sum, .. }, Some((bytes, trailer, to))) => {
                    self.post(bytes, Trailer { sum, contents: BATCH | VOTE, ..trailer }, to)?;
                }
                (Event::Send { to, sum }, None) => {
                    let trailer = Trailer { sum, contents: VOTE, ..Trailer::default() };
                    drop(self.team.start_send([trailer], to, self.tag())?);
                }
                (Event::Done(sum), _) => self.is_over = sum == 0,
            }
        }
        Ok(())
    }

    /// Takes the next step towards the end of the phase, for a rank that has voted, and has sent all that it may.
    /// Returns whether the phase is over.
    pub(super) fn conclude(&mut self, has_items_to_send: bool) -> Result<bool> {
        let is_idle = !has_items_to_send && !self.has_arrivals();
        if is_idle && !self.is_over && !self.waves.is_running() {
            self.vote(false)?;
        } else if let Some((bytes, trailer, to)) = self.held.take() {
            self.post(bytes, trailer, to)?;
        }
        if self.is_over {
            return self.end_phase().map(|()| true);
        }
        if self.may_handle() {
            self.poll()?;
        } else if self.waves.is_running() || !is_idle {
            self.wait()?;
        }
        Ok(false)
    }

    /// All batches have been handled, so nobody needs their acknowledgements.
    fn end_phase(&mut self) -> Result<()> {
        while let Some(rank) = self.listed.pop() {
            while let Some(sent) = self.peers[rank].unacknowledged.pop() {
                self.reclaim(sent)?;
            }
            self.peers[rank].handled.clear();
            self.peers[rank].is_listed = false;
        }
        self.congested.clear();
        (self.incoming, self.phase, self.is_over) = (None, self.phase + 1, false);
        Ok(())
    }
}
