//! Carrying batches between ranks: flow control, and the detection of a phase's end.
//!
//! A batch is acknowledged once it has been handled. Each has a *level*: 0 if the program filled it, and otherwise one more
//! than the batch whose handler did. A rank handles a batch only while it has less than a window of unacknowledged batches of
//! higher levels at each rank, and the program sends only while it has less than a window of any. So a slow rank holds back
//! all that feeds it, over any number of hops. That cannot deadlock, since a batch of the highest level can always be handled.
//!
//! A rank that has nothing to send, handle or have acknowledged joins a *wave*, which is a non-blocking all-reduce. It goes on
//! handling meanwhile. If that makes it send again, its acknowledgement says so, and the batch's sender votes for another wave.
//! The first such batch comes from a rank that has yet to vote, so a wave with no such vote ends the phase.

use std::collections::BTreeMap;

use comm_core::{Op, Pending, Result, Status, Team, Waitable, wait_any};

/// The unacknowledged batches at one rank that hold their sender back.
const WINDOW: usize = 8;
/// The bytes of one batch for each rank together, and the limits for a single one. The longest on a node is the longest
/// message that needs no answer from its receiver, and that between nodes fits one segment of TCP's offloading.
const ALL_BATCHES: usize = 2 << 20;
const SHORTEST_BATCH: usize = 2 << 10;
const LONGEST_ON_NODE: usize = 16 << 10;
const LONGEST_BETWEEN_NODES: usize = 64_000;
/// The buffers that are kept for later batches. The allocator would give their pages back, and fault them in again.
const SPARE_BUFFERS: usize = 4 * WINDOW;

/// Each message ends with a word that holds a level and, in its lowest two bits, one of these kinds.
pub(super) const TRAILER: usize = size_of::<u64>();
const BATCH: u64 = 0;
const HANDLED: u64 = 1;
const HANDLED_AND_RESUMED: u64 = 2;

fn trailer(level: u64, kind: u64) -> [u8; TRAILER] {
    (level << 2 | kind).to_ne_bytes()
}

/// Phases take turns at the tags 0 and 1, since a rank can be one phase ahead. No message has this one.
const UNUSED_TAG: u32 = 2;

pub(super) struct Batch {
    pub(super) from: usize,
    pub(super) level: u64,
    pub(super) bytes: Vec<u8>,
}

/// A batch that has yet to be acknowledged.
struct Sent {
    level: u64,
    /// `None` if it is for this rank.
    request: Option<Pending<Vec<u8>>>,
}

pub(super) struct Exchange {
    /// The mailbox's own, so that dropping it fails the ranks that still need this one. It comes before the requests, since
    /// it would stay open for any that were dropped first.
    team: Team,
    incoming: Option<Pending<(Vec<u8>, Status)>>,
    wave: Option<Pending<[u8; 1]>>,
    wants_another_wave: bool,
    tag: u32,
    /// The batches that wait to be handled, by level and then from the newest to the oldest.
    arrived: BTreeMap<(u64, u64), Batch>,
    /// Counts down.
    arrivals: u64,
    /// For each rank, the batches that it has yet to acknowledge, by level and then by age. No list is empty.
    unacknowledged: BTreeMap<usize, Vec<Sent>>,
    /// For each rank that has a window of them, the lowest level among the highest `WINDOW`.
    congested: BTreeMap<usize, u64>,
    spare: Vec<Vec<u8>>,
    /// The acknowledgements that were not sent at once.
    replies: Vec<Pending<[u8; TRAILER]>>,
}

impl Exchange {
    pub(super) fn new(team: Team) -> Self {
        Self {
            incoming: None,
            wave: None,
            wants_another_wave: false,
            tag: 0,
            arrived: BTreeMap::new(),
            arrivals: u64::MAX,
            unacknowledged: BTreeMap::new(),
            congested: BTreeMap::new(),
            spare: Vec::new(),
            replies: Vec::new(),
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

    /// Sends a batch without waiting.
    pub(super) fn send(&mut self, mut bytes: Vec<u8>, to: usize, level: u64) -> Result<()> {
        let request = if to == self.team.rank() {
            self.arrive(Batch { from: to, level, bytes });
            None
        } else {
            bytes.extend_from_slice(&trailer(level, BATCH));
            Some(self.team.start_send(bytes, to, self.tag)?)
        };
        let sent = self.unacknowledged.entry(to).or_default();
        sent.insert(sent.partition_point(|other| other.level <= level), Sent { level, request });
        self.measure_congestion(to);
        Ok(())
    }

    /// Reports that `batch` has been handled. `has_sent` is whether the handlers have left anything to send.
    pub(super) fn acknowledge(&mut self, Batch { from, level, bytes }: Batch, has_sent: bool) -> Result<()> {
        let kind = if has_sent && self.wave.is_some() { HANDLED_AND_RESUMED } else { HANDLED };
        if from == self.team.rank() {
            self.recycle(bytes);
            return self.settle(from, level, kind);
        }
        self.replies.push(self.team.start_send(trailer(level, kind), from, self.tag)?);
        // A failure shows again in the next poll.
        self.replies.retain(|reply| !reply.test().unwrap_or(true));
        Ok(())
    }

    fn arrive(&mut self, batch: Batch) {
        self.arrivals -= 1;
        self.arrived.insert((batch.level, self.arrivals), batch);
    }

    /// Takes in an acknowledgement. A rank handles the batches of one level in the order sent.
    fn settle(&mut self, from: usize, level: u64, kind: u64) -> Result<()> {
        self.wants_another_wave |= kind == HANDLED_AND_RESUMED;
        let sent = self.unacknowledged.get_mut(&from).expect("only batches are acknowledged");
        let oldest = sent.remove(sent.partition_point(|other| other.level < level));
        self.measure_congestion(from);
        oldest.request.map_or(Ok(()), |request| request.wait().map(|buffer| self.recycle(buffer)))
    }

    fn measure_congestion(&mut self, rank: usize) {
        let sent = &self.unacknowledged[&rank];
        match sent.iter().nth_back(WINDOW - 1) {
            Some(lowest) => self.congested.insert(rank, lowest.level),
            None => self.congested.remove(&rank),
        };
        if sent.is_empty() {
            self.unacknowledged.remove(&rank);
        }
    }

    /// Takes in all messages that have come.
    pub(super) fn poll(&mut self) -> Result<()> {
        while self.team.size() > 1 {
            let incoming = self.incoming.take().map_or_else(|| self.team.start_recv(None, self.tag), Ok)?;
            if !incoming.test()? {
                self.incoming = Some(incoming);
                break;
            }
            let (mut bytes, status) = incoming.wait()?;
            let trailer = u64::from_ne_bytes(*bytes.last_chunk().expect("each message has a trailer"));
            bytes.truncate(bytes.len() - TRAILER);
            match (status.source, trailer >> 2, trailer & 3) {
                (from, level, BATCH) => self.arrive(Batch { from, level, bytes }),
                (from, level, kind) => self.settle(from, level, kind)?,
            }
        }
        Ok(())
    }

    /// The next batch to handle, if flow control allows one.
    pub(super) fn next_batch(&mut self) -> Option<Batch> {
        let highest = self.arrived.last_entry()?;
        self.congested.values().all(|&level| level <= highest.key().0).then(|| highest.remove())
    }

    /// Waits for a message or the end of the wave. It follows a [`poll`](Self::poll).
    pub(super) fn wait(&self) -> Result<()> {
        // A receive from any rank outlasts the loss of one. A receive from a rank that owes an answer does not.
        // Any congested rank may be the one that holds the others back. Of the rest one will do, since all must answer.
        let is_other = |rank: &&usize| **rank != self.team.rank();
        let debtors = self.congested.keys().filter(is_other).chain(self.unacknowledged.keys().find(is_other));
        let losses =
            debtors.map(|&rank| self.team.start_recv::<u8>(rank, UNUSED_TAG)).collect::<Result<Vec<_>>>()?;
        let mut requests = Vec::from_iter(self.incoming.iter().chain(&losses).map(|it| it as &dyn Waitable));
        requests.extend(self.wave.iter().map(|it| it as &dyn Waitable));
        wait_any(&requests, None).map(drop)
    }

    /// Takes the next step towards the end of the phase, for a rank that can handle nothing now and has sent all that it may.
    /// Returns whether the phase is over.
    pub(super) fn conclude(&mut self) -> Result<bool> {
        match self.wave.take() {
            None if self.unacknowledged.is_empty() && self.arrived.is_empty() => {
                let vote = [u8::from(std::mem::take(&mut self.wants_another_wave))];
                self.wave = Some(self.team.start_all_reduce(vote, Op::Max)?);
            }
            Some(wave) if wave.test()? => {
                if wave.wait()? == [0] {
                    (self.incoming, self.tag) = (None, 1 - self.tag);
                    return Ok(true);
                }
            }
            wave => {
                self.wave = wave;
                self.wait()?;
            }
        }
        Ok(false)
    }
}
