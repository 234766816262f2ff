//! Teams whose peer is stopped.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use comm_core::internal::{
    Addresses, Head, LONGEST_BODY, Link, Native, Settings, Sink, WireUp, threads_on_nodes,
};
use comm_core::{Error, Result};

use crate::rig::{DEADLINE, Kind};

/// Does nothing while its flag is set, like the link of a stopped process.
struct Stalling(Box<dyn Link>, &'static AtomicBool);

impl Link for Stalling {
    fn name(&self) -> &'static str {
        self.0.name()
    }
    fn address(&self) -> Vec<u8> {
        self.0.address()
    }
    fn start(&mut self, addresses: Addresses) -> Result<()> {
        self.0.start(addresses)
    }
    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        // SAFETY: it is the same contract.
        unsafe { self.0.send(to, head, body, token) }
    }
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        if self.1.load(SeqCst) { Ok(false) } else { self.0.poll(sink) }
    }
    fn recall(&mut self, to: usize, token: u64) -> bool {
        self.0.recall(to, token)
    }
    fn divert(&mut self, from: usize) -> bool {
        self.0.divert(from)
    }
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
    fn rest(&mut self) -> Duration {
        Duration::from_millis(1)
    }
    fn native(&mut self) -> Option<&mut dyn Native> {
        self.0.native()
    }
    fn has_delivered(&mut self, peer: usize) -> bool {
        self.0.has_delivered(peer)
    }
    fn close(self: Box<Self>) -> Result<()> {
        self.0.close()
    }
}

fn wait_for(flag: &AtomicBool) {
    let start = Instant::now();
    while !flag.load(SeqCst) {
        assert!(start.elapsed() < DEADLINE);
        thread::sleep(Duration::from_millis(10));
    }
}

/// Opens links, of which that of rank 1 stalls.
fn stalling(kind: Kind, is_stalled: &'static AtomicBool) -> impl Fn(&WireUp<'_>) -> Result<Box<dyn Link>> {
    move |wire_up| {
        let link = kind.open(wire_up.rank, wire_up.size)?;
        Ok(if wire_up.rank == 1 { Box::new(Stalling(link, is_stalled)) } else { link })
    }
}

#[test]
fn a_rank_that_writes_to_a_peer_that_has_left_still_gets_its_messages() {
    static IS_STALLED: AtomicBool = AtomicBool::new(false);
    let Some(kind) = super::kind() else { return };
    let settings = Settings { timeout: Some(DEADLINE), ..Settings::default() };
    let has_left = AtomicBool::new(false);
    let outcome = threads_on_nodes(&[0, 1], settings, stalling(kind, &IS_STALLED), |team| {
        let aside = team.duplicate()?;
        if team.rank() == 0 {
            team.recv(&mut [0_u8], 1, 0)?;
            wait_for(&IS_STALLED);
            let sent = (0..20_u8).try_for_each(|index| team.send(&[index; 1000], 1, 0));
            drop((team, aside));
            has_left.store(true, SeqCst);
            return sent;
        }
        team.send(&[0_u8], 0, 0)?;
        IS_STALLED.store(true, SeqCst);
        wait_for(&has_left);
        // The first write to a closed socket resets it, and a later one fails. That one waits for the link.
        thread::scope(|scope| {
            scope.spawn(move || (0..5).try_for_each(|_| aside.send(&[0_u8], 0, 0)));
            thread::sleep(Duration::from_millis(200));
            IS_STALLED.store(false, SeqCst);
        });
        (0..20).try_for_each(|index| {
            let mut got = [u8::MAX; 1000];
            team.recv(&mut got, 0, 0).map(|_| assert_eq!(got, [index; 1000]))
        })
    });
    outcome.unwrap();
}

#[test]
#[ignore = "the core waits 10 s for the link to let go"]
fn a_put_that_times_out_is_an_error_and_no_abort() {
    static IS_STALLED: AtomicBool = AtomicBool::new(false);
    let Some(kind) = super::kind() else { return };
    let open = stalling(kind, &IS_STALLED);
    let settings = Settings { timeout: Some(Duration::from_secs(5)), ..Settings::default() };
    let (has_met, has_returned) = (AtomicBool::new(false), AtomicBool::new(false));
    let outcomes = threads_on_nodes(&[0, 1], settings, open, |team| {
        let array = team.alloc::<u8>(4 * LONGEST_BODY)?;
        team.barrier()?;
        if team.rank() == 1 {
            has_met.store(true, SeqCst);
            wait_for(&has_returned);
            return Ok(None);
        }
        wait_for(&has_met);
        IS_STALLED.store(true, SeqCst);
        let put = team.put(array.at(1, 0), &vec![1; 4 * LONGEST_BODY]);
        // A link that stayed stalled could never confirm its last frames, which would fail this process's exit.
        IS_STALLED.store(false, SeqCst);
        has_returned.store(true, SeqCst);
        Ok(put.err())
    });
    let outcomes = outcomes.unwrap();
    assert!(matches!(outcomes[0], Some(Error::Timeout { .. })), "{outcomes:?}");
}
