//! Ranks that are nothing but a link, and a sink that checks the link's side of the contract.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::fd::AsFd;
use std::ptr::NonNull;
use std::time::{Duration, Instant};

use comm_backend::ReadSettings;
use comm_core::Result;
use comm_core::internal::{Addresses, Head, Link, Loss, Origin, Settings, Sink, WireUp};

pub(crate) const DEADLINE: Duration = Duration::from_secs(30);

/// What a body's place holds before the link writes it.
pub(crate) const UNWRITTEN: u8 = 0xff;

/// A sink refuses the frames whose head begins with this.
pub(crate) const REFUSED: u64 = u64::MAX;

pub(crate) type Opener = fn(&WireUp<'_>) -> Result<Box<dyn Link>>;

/// A link, and the settings to open it with.
#[derive(Clone)]
pub(crate) struct Kind {
    open: Opener,
    settings: Settings,
    pub(crate) secret: [u8; 32],
}

impl Kind {
    pub(crate) fn new(open: Opener) -> Self {
        Self { open, settings: Settings::default(), secret: [7; 32] }
    }

    pub(crate) fn with(mut self, name: &str, value: &str) -> Self {
        self.settings.set(name, value, Origin::Code).unwrap();
        self
    }

    pub(crate) fn open(&self, rank: usize, size: usize) -> Result<Box<dyn Link>> {
        (self.open)(&WireUp { rank, size, secret: &self.secret, settings: &self.settings })
    }

    pub(crate) fn ranks<const N: usize>(&self) -> [Rank; N] {
        start(std::array::from_fn(|rank| self.open(rank, N).unwrap()))
    }
}

/// Gives each link the endpoint addresses of all.
pub(crate) fn start<const N: usize>(links: [Box<dyn Link>; N]) -> [Rank; N] {
    let addresses: Vec<_> = links.iter().map(|link| link.address()).collect();
    links.map(|link| Rank::new(link, addresses.clone()))
}

#[derive(PartialEq)]
pub(crate) struct Frame {
    pub(crate) head: Head,
    pub(crate) body: Vec<u8>,
}

impl Frame {
    /// A frame whose every word and byte depends on `number`. No byte is [`UNWRITTEN`].
    pub(crate) fn numbered(number: u64, len: usize) -> Self {
        let cycle: Vec<_> = (0..251).map(|at| ((number % 251 + at) % 251) as u8).collect();
        let mut body = cycle.repeat(len.div_ceil(251));
        body.truncate(len);
        Self { head: std::array::from_fn(|word| number.rotate_left(11 * word as u32)), body }
    }
}

impl std::fmt::Debug for Frame {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "frame {} of {} bytes", self.head[0], self.body.len())
    }
}

/// What a link has reported.
#[derive(Default)]
pub(crate) struct Record {
    /// By sender. Each body has one more byte, which must stay unwritten.
    pub(crate) arriving: BTreeMap<usize, Frame>,
    pub(crate) landed: BTreeMap<usize, Vec<Frame>>,
    pub(crate) unfinished: BTreeSet<u64>,
    pub(crate) losses: BTreeMap<usize, Loss>,
}

impl Sink for Record {
    fn place(&mut self, from: usize, head: &Head, len: usize) -> Option<NonNull<u8>> {
        assert!(!self.losses.contains_key(&from), "a frame came from a lost peer");
        assert!(!self.arriving.contains_key(&from), "a frame began before the last had landed");
        if head[0] == REFUSED {
            return None;
        }
        let frame =
            self.arriving.entry(from).or_insert(Frame { head: *head, body: vec![UNWRITTEN; len + 1] });
        NonNull::new(frame.body.as_mut_ptr())
    }

    fn landed(&mut self, from: usize) {
        assert!(!self.losses.contains_key(&from), "a frame landed from a lost peer");
        let mut frame = self.arriving.remove(&from).expect("a frame landed that was not placed");
        assert_eq!(frame.body.pop(), Some(UNWRITTEN), "the link wrote past a body");
        self.landed.entry(from).or_default().push(frame);
    }

    fn done(&mut self, token: u64) {
        assert!(self.unfinished.remove(&token), "the token {token} was not outstanding");
    }

    fn lost(&mut self, peer: usize, loss: Loss) {
        assert_eq!(self.losses.insert(peer, loss), None, "a peer was lost twice");
    }
}

pub(crate) struct Rank {
    /// First, so that it is dropped before the memory that it was lent.
    pub(crate) link: Box<dyn Link>,
    pub(crate) record: Record,
    /// The bodies that were sent, by token.
    pub(crate) lent: Vec<Vec<u8>>,
    /// The network namespace that it is polled in, if it has its own.
    pub(crate) network: Option<File>,
}

impl Rank {
    pub(crate) fn new(mut link: Box<dyn Link>, addresses: impl Into<Addresses>) -> Self {
        link.start(addresses.into()).unwrap();
        Self { link, record: Record::default(), lent: Vec::new(), network: None }
    }

    /// Returns the frame's token.
    pub(crate) fn send(&mut self, to: usize, frame: Frame) -> u64 {
        let token = self.lent.len() as u64;
        self.lent.push(frame.body);
        // SAFETY: the body is kept for as long as the link.
        if !unsafe { self.link.send(to, &frame.head, NonNull::from(&self.lent[token as usize][..]), token) } {
            self.record.unfinished.insert(token);
        }
        token
    }

    pub(crate) fn poll(&mut self) -> bool {
        self.network.iter().for_each(enter);
        self.link.poll(&mut self.record).unwrap()
    }

    pub(crate) fn from(&self, peer: usize) -> &[Frame] {
        self.record.landed.get(&peer).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn has_sent_all(&self) -> bool {
        self.record.unfinished.is_empty()
    }

    pub(crate) fn loss(&self, peer: usize) -> Option<&Loss> {
        self.record.losses.get(&peer)
    }
}

/// Moves this thread into a network namespace.
pub(crate) fn enter(network: &File) {
    rustix::thread::move_into_link_name_space(network.as_fd(), None).unwrap();
}

/// Polls all of `ranks` in turn until `is_over`.
#[track_caller]
pub(crate) fn drive(ranks: &mut [Rank], mut is_over: impl FnMut(&[Rank]) -> bool) {
    let start = Instant::now();
    while !is_over(ranks) {
        let losses: Vec<_> = ranks.iter().map(|rank| &rank.record.losses).collect();
        assert!(start.elapsed() < DEADLINE, "the deadline has passed; the losses are {losses:?}");
        if ranks.iter_mut().map(|rank| u32::from(rank.poll())).sum::<u32>() == 0 {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

pub(crate) fn drive_for(ranks: &mut [Rank], time: Duration) {
    let start = Instant::now();
    drive(ranks, |_| start.elapsed() >= time);
}

/// Sends one small frame, and sees it arrive.
#[track_caller]
pub(crate) fn pass(ranks: &mut [Rank], from: usize, to: usize) {
    let before = ranks[to].from(from).len();
    ranks[from].send(to, Frame::numbered(before as u64, 8));
    drive(ranks, |ranks| {
        assert_eq!(ranks[from].loss(to), None);
        ranks[to].from(from).len() > before && ranks[from].has_sent_all()
    });
    assert_eq!(ranks[to].from(from)[before..], [Frame::numbered(before as u64, 8)]);
}
