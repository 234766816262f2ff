//! Holds the link to its contract, with no core above it. Each case runs on every rank.

use std::ptr::NonNull;
use std::sync::mpsc;
use std::thread;

use comm_core::internal::{Head, LONGEST_BODY, Link, Loss, Settings, Sink};
use comm_mpi::{Communicator, Error, Result};

/// Both sides of each length at which the link or a library changes its ways.
const LENGTHS: [usize; 14] =
    [0, 8, 4096, 61384, 61385, 98248, 98249, 0, 65536, 1, 1 << 20, 70_001, LONGEST_BODY, 3];

/// A frame with this in its head is refused.
const UNWANTED: u64 = u64::MAX;

/// What a link has reported, by peer.
struct Record {
    frames: Vec<Vec<(Head, Vec<u8>)>>,
    landed: Vec<usize>,
    losses: Vec<Option<Loss>>,
    done: Vec<u64>,
}

impl Sink for Record {
    fn place(&mut self, from: usize, head: &Head, len: usize) -> Option<NonNull<u8>> {
        assert_eq!((self.frames[from].len(), &self.losses[from]), (self.landed[from], &None));
        if head[0] == UNWANTED {
            return None;
        }
        self.frames[from].push((*head, vec![0; len]));
        NonNull::new(self.frames[from].last_mut()?.1.as_mut_ptr())
    }

    fn landed(&mut self, from: usize) {
        self.landed[from] += 1;
    }

    fn done(&mut self, token: u64) {
        assert!(!self.done.contains(&token), "{token} was reported twice");
        self.done.push(token);
    }

    fn lost(&mut self, peer: usize, loss: Loss) {
        assert_eq!(self.losses[peer].replace(loss), None);
    }
}

struct End {
    link: Box<dyn Link>,
    record: Record,
}

impl End {
    fn open(world: &Communicator) -> Result<Self> {
        let settings = Settings { link_timeout: None, ..Settings::default() };
        let link =
            comm_mpi::internal::open(world, &settings, || unreachable!("no timeout needs a heartbeat"));
        let (mut link, size) = (link?, world.size());
        assert!(matches!(
            link.start(vec![b"another layout".to_vec(); size].into()),
            Err(Error::Mismatch { .. })
        ));
        link.start(vec![link.address(); size].into())?;
        let (frames, landed, losses) = (vec![Vec::new(); size], vec![0; size], vec![None; size]);
        Ok(Self { link, record: Record { frames, landed, losses, done: Vec::new() } })
    }

    fn send(&mut self, to: usize, word: u64, body: &'static [u8], token: u64) {
        // SAFETY: the body lasts for ever.
        if unsafe { self.link.send(to, &[word; 6], NonNull::from(body), token) } {
            self.record.done(token);
        }
    }

    fn poll_until(&mut self, is_enough: impl Fn(&Record) -> bool) -> Result<()> {
        while !is_enough(&self.record) {
            if !self.link.poll(&mut self.record)? {
                thread::yield_now();
            }
        }
        Ok(())
    }
}

/// Bytes with a period that divides none of the lengths.
fn pattern() -> &'static [u8] {
    (0..251).collect::<Vec<u8>>().repeat(LONGEST_BODY / 251 + 2).leak()
}

pub(crate) fn keeps_its_contract(world: &Communicator) -> Result<()> {
    let pattern = pattern();
    frames_arrive_whole_and_in_order(world, pattern)?;
    a_backlog_arrives_in_order(world, pattern)?;
    a_refused_frame_cuts_its_sender_off(world, pattern)?;
    a_dropped_link_lets_its_peers_go(world, pattern)
}

fn frames_arrive_whole_and_in_order(world: &Communicator, pattern: &'static [u8]) -> Result<()> {
    let (mut end, me) = (End::open(world)?, world.rank());
    let others: Vec<_> = (0..world.size()).filter(|&rank| rank != me).collect();
    let body = |from: usize, index: usize| &pattern[(from * 13 + index) % 251..][..LENGTHS[index]];
    for index in 0..LENGTHS.len() {
        for &to in &others {
            end.send(to, index as u64, body(me, index), (to * 100 + index) as u64);
        }
    }
    let count = others.len() * LENGTHS.len();
    end.poll_until(|record| record.done.len() == count && record.landed.iter().sum::<usize>() == count)?;
    for from in others {
        for (index, (head, bytes)) in end.record.frames[from].iter().enumerate() {
            assert!(*head == [index as u64; 6] && bytes == body(from, index), "frame {index} from {from}");
        }
    }
    end.link.close()
}

/// Far more sends than the link tests at once, of which the long ones cannot finish before rank 1 polls.
fn a_backlog_arrives_in_order(world: &Communicator, pattern: &'static [u8]) -> Result<()> {
    const COUNT: usize = 300;
    let (mut end, body) =
        (End::open(world)?, |index: usize| &pattern[index % 251..][..[8, 300_000][index % 2]]);
    if world.rank() == 0 {
        (0..COUNT).for_each(|index| end.send(1, 0, body(index), index as u64));
        for token in 0..COUNT as u64 {
            let is_free = token % 2 == 0 || end.record.done.contains(&token);
            assert_eq!(end.link.recall(1, token), is_free, "frame {token}");
        }
    }
    world.barrier()?;
    match world.rank() {
        0 => end.poll_until(|record| record.done.len() == COUNT)?,
        1 => end.poll_until(|record| record.landed[0] == COUNT)?,
        _ => {}
    }
    assert!(end.record.frames[0].iter().enumerate().all(|(index, (_, bytes))| bytes == body(index)));
    end.link.close()
}

fn a_refused_frame_cuts_its_sender_off(world: &Communicator, pattern: &'static [u8]) -> Result<()> {
    let mut end = End::open(world)?;
    if world.rank() == 1 {
        for (token, word) in [0, UNWANTED, 0].into_iter().enumerate() {
            end.send(0, word, &pattern[..1 << 20], token as u64);
        }
        end.poll_until(|record| record.losses[0].is_some())?;
    } else if world.rank() == 0 {
        end.poll_until(|record| record.losses[1].is_some())?;
        assert!(matches!(end.record.losses[1], Some(Loss::Broken(_))) && end.record.landed[1] == 1);
    }
    end.link.close()
}

fn a_dropped_link_lets_its_peers_go(world: &Communicator, pattern: &'static [u8]) -> Result<()> {
    let mut end = End::open(world)?;
    if world.rank() == 0 {
        drop(end);
        return world.barrier();
    }
    world.barrier()?;
    end.send(0, 0, &pattern[..LONGEST_BODY], 0);
    end.poll_until(|record| record.losses[0].is_some())?;
    assert_eq!(end.record.losses[0], Some(Loss::Closed));
    end.link.close()
}

/// Starts a thread that trades frames with its neighbours until its link fails, as a progress thread would.
pub(crate) fn keep_busy(world: &Communicator) -> Result<thread::JoinHandle<Error>> {
    let (mut end, right) = (End::open(world)?, (world.rank() + 1) % world.size());
    let (started, has_started) = mpsc::channel();
    let body = &pattern()[..100_000];
    let trade = move || {
        for token in 0.. {
            if end.record.losses[right].is_none() {
                end.send(right, 0, body, token);
            }
            if let Err(error) = end.poll_until(|record| !record.done.is_empty()) {
                return error;
            }
            end.record.done.clear();
            _ = started.send(());
        }
        unreachable!("the tokens ran out")
    };
    let thread = thread::spawn(trade);
    has_started.recv().unwrap();
    world.barrier().map(|()| thread)
}
