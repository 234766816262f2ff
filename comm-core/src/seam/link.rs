//! The seam between the core and whatever carries bytes to other nodes.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use super::runs::Runs;
use crate::base::settings::Settings;
use crate::base::tiny::or_tiny;
use crate::{Error, Result};

/// What begins every frame. Only the core knows what it means.
pub type Head = [u64; 6];

/// The longest body of a frame, and the longest native transfer. The core cuts longer ones up.
pub const LONGEST_BODY: usize = or_tiny(16 << 20, 64 << 10);

/// What a link is opened with.
#[derive(Clone, Copy)]
pub struct WireUp<'a> {
    /// This rank's number in the job. A link knows no other numbering.
    pub rank: usize,
    /// The number of ranks in the job.
    pub size: usize,
    /// Random bytes that all ranks of this job have, and nobody else.
    pub secret: &'a [u8; 32],
    /// This rank's settings.
    pub settings: &'a Settings,
}

impl std::fmt::Debug for WireUp<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("WireUp").field("rank", &self.rank).field("size", &self.size).finish_non_exhaustive()
    }
}

/// The endpoint addresses of a job's ranks, each fetched when it is asked for.
#[derive(Clone)]
pub struct Addresses {
    /// Ranks whose addresses to check at the start, among them one of each [`variant`](Link::variant).
    pub samples: Vec<usize>,
    /// It may wait for the launcher, and may fail for a rank that has ended.
    pub fetch: Arc<dyn Fn(usize) -> Result<Vec<u8>> + Send + Sync>,
}

impl From<Vec<Vec<u8>>> for Addresses {
    fn from(all: Vec<Vec<u8>>) -> Self {
        let missing = |rank| Error::startup(format!("there is no endpoint address of rank {rank}"));
        let samples = (0..all.len()).collect();
        Self { samples, fetch: Arc::new(move |rank| all.get(rank).cloned().ok_or_else(|| missing(rank))) }
    }
}

impl std::fmt::Debug for Addresses {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Addresses").field("samples", &self.samples).finish_non_exhaustive()
    }
}

/// What joins a rank to the other nodes. The links have been started.
#[allow(missing_debug_implementations, reason = "a link has none")]
pub struct Links {
    /// It carries all data.
    pub link: Box<dyn Link>,
    /// In a job that keeps going: a TCP link, whose idle connections tell a death from a split of the network.
    pub lifelines: Option<Box<dyn Link>>,
    /// The ranks of each node, in the order of their lowest.
    pub nodes: Vec<Runs>,
}

/// Carries frames between this rank and ranks on other nodes: whole, once, and in order per pair.
///
/// A frame is a [`Head`] and a body of at most [`LONGEST_BODY`] bytes. The core calls a link under a
/// lock, from any of the rank's threads, so no method may wait for a peer unless it says so. A link
/// connects to a peer when it first has a frame for it, and both ends may do that at once.
///
/// Dropping a link never waits for a peer, and ends all use of lent memory. A link that cannot
/// promise that aborts the job.
pub trait Link: Send {
    /// What to call this link in messages, as `UNICOMM_LINK` spells it.
    fn name(&self) -> &'static str;

    /// What a peer needs in order to reach this rank.
    fn address(&self) -> Vec<u8>;

    /// What sets this rank's link apart from those of the same name, in a way that [`start`](Self::start) must see.
    fn variant(&self) -> String {
        String::new()
    }

    /// Called once, before any method below. Peers may already be connecting. The link fetches a peer's address when it
    /// first deals with that peer, and reports it unreachable if it needs the address and gets none.
    fn start(&mut self, addresses: Addresses) -> Result<()>;

    /// Names one rank on another node, straight after [`start`](Self::start). A link that can tell a silent network
    /// only once it has reached somebody may connect to it.
    fn introduce(&mut self, _peer: usize) {}

    /// Sends a frame. The tokens for a peer never decrease. Returns `true` if it has left, so that it arrives even if this link is never
    /// called again. Otherwise a later [`poll`](Self::poll) reports `token` to [`Sink::done`] or the
    /// peer to [`Sink::lost`]. The core sends nothing to a peer that was reported lost.
    ///
    /// # Safety
    ///
    /// `body` stays readable until the frame has left, the peer is lost or [`recall`](Self::recall)
    /// succeeds. It may be symmetric memory, which others write: a link makes no reference to it.
    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool;

    /// Moves what can be moved now, and tells `sink`. Returns whether anything moved. It does a bounded
    /// amount of work, and starves no peer. An error means that the whole link has failed, and that it
    /// has let go of all lent memory.
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool>;

    /// Stops using the memory of the unfinished send or native transfer `token`, if that can be done at
    /// once. A frame is still delivered, from a copy, and `token` is still reported.
    fn recall(&mut self, to: usize, token: u64) -> bool;

    /// Stops writing the body that is arriving from `from`, if that can be done at once. The rest is
    /// thrown away, and [`Sink::landed`] still follows.
    fn divert(&mut self, from: usize) -> bool;

    /// A descriptor that is readable when [`poll`](Self::poll) has work, the same for the link's life.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;

    /// Prepares for a sleep on the [`descriptor`](Self::descriptor), outside the lock, and says how long
    /// it may last. Zero asks for another poll.
    fn rest(&mut self) -> Duration;

    /// The link's own put and get, if it has them.
    fn native(&mut self) -> Option<&mut dyn Native> {
        None
    }

    /// Whether all frames to `peer` will arrive even if this link is dropped now, and whatever the peer still
    /// sends. While they may not, the core keeps the link and asks the peer for a receipt.
    fn has_delivered(&mut self, _peer: usize) -> bool {
        true
    }

    /// Drops `peer` and all that waits for it, if that can be done at once. The core then counts it as lost.
    fn abandon(&mut self, _peer: usize) -> bool {
        false
    }

    /// Ends the link in good order, so that what was sent arrives. Every rank calls it at about the
    /// same time, with no memory lent, and what still comes in is thrown away. It waits for peers
    /// as [`Closing`](crate::seam::closing::Closing) says.
    fn close(self: Box<Self>) -> Result<()>;
}

/// Where a [`Link`] reports. Its methods never call the link.
pub trait Sink {
    /// A frame begins to arrive: says where its `len` bytes of body go. The memory is lent until
    /// [`landed`](Self::landed), [`lost`](Self::lost) or a successful [`Link::divert`]. It may be
    /// symmetric memory: a link makes no reference to it.
    ///
    /// `None` refuses the frame. The link then cuts the peer off and reports it lost.
    fn place(&mut self, from: usize, head: &Head, len: usize) -> Option<NonNull<u8>>;

    /// The frame that was last placed for `from` is complete. This comes for empty bodies too, and
    /// before the next `place` for that peer.
    fn landed(&mut self, from: usize);

    /// The send `token` has left, or the native transfer `token` is complete.
    fn done(&mut self, token: u64);

    /// Nothing more will come from `peer` or reach it, and all memory lent for it is given back. This
    /// comes once, after every frame that did arrive from it.
    fn lost(&mut self, peer: usize, loss: Loss);
}

/// How a link lost a peer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It closed its end, or its process ended. A link says so only on the word of the peer or of its kernel, since
    /// the survivors then go on without a majority.
    Closed,
    /// Its connection was reset. Most likely it has ended, but a firewall can do that too.
    Reset,
    /// It was never reached. The text lists what was tried, and how each attempt failed.
    Unreachable(String),
    /// Likewise, but a node said that nothing listens at its port. It has most likely ended.
    Refused(String),
    /// The connection failed, went silent or carried a bad frame. The text says which.
    Broken(String),
}

/// One-sided transfers that a [`Link`] does by itself. A frame arrives after the puts before it have landed.
/// Otherwise they are not ordered with frames or each other.
pub trait Native {
    /// Opens `memory` to peers as `window`, a number that this rank uses once. Returns their key to it.
    ///
    /// # Safety
    ///
    /// `memory` is not empty, and stays mapped until [`conceal`](Self::conceal) or the link's end.
    unsafe fn expose(&mut self, window: u64, memory: NonNull<[u8]>) -> Result<Vec<u8>>;

    /// Closes a window of this rank, if it is open, and forgets peers' keys to windows of that number.
    fn conceal(&mut self, window: u64);

    /// Takes in the key that `peer` made for its `window`.
    fn learn(&mut self, peer: usize, window: u64, key: &[u8]) -> Result<()>;

    /// Writes `data` at `offset` in a window whose key was learnt. Unless the peer is reported lost, the first token
    /// is reported once `data` is free again, and the second once this put and all before it are in the peer's memory.
    ///
    /// # Safety
    ///
    /// The range is inside the window and not empty. `data` stays readable as for [`Link::send`].
    unsafe fn put(&mut self, to: usize, window: u64, offset: usize, data: NonNull<[u8]>, tokens: [u64; 2]);

    /// Fills `into` from `offset` in a window whose key was learnt, and then reports `token`.
    ///
    /// # Safety
    ///
    /// The range is inside the window and not empty. `into` stays writable for as long as `put`'s data.
    unsafe fn get(&mut self, from: usize, window: u64, offset: usize, into: NonNull<[u8]>, token: u64);
}
