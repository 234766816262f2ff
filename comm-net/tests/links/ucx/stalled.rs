//! A team whose peer stops in the middle of a transfer that UCX cannot take back.

use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;
use std::time::{Duration, Instant};

use comm_core::internal::{Enrolment, Head, LONGEST_BODY, Link, Native, Settings, Sink, threads_on_nodes};
use comm_core::{Error, Result};

use crate::rig::DEADLINE;

static IS_STALLED: AtomicBool = AtomicBool::new(false);

/// Does nothing while [`IS_STALLED`] is set, like the link of a stopped process.
struct Stalling(Box<dyn Link>);

impl Link for Stalling {
    fn name(&self) -> &'static str {
        self.0.name()
    }
    fn card(&self) -> Vec<u8> {
        self.0.card()
    }
    fn start(&mut self, cards: Vec<Vec<u8>>) -> Result<()> {
        self.0.start(cards)
    }
    unsafe fn send(&mut self, to: usize, head: &Head, body: NonNull<[u8]>, token: u64) -> bool {
        // SAFETY: it is the same contract.
        unsafe { self.0.send(to, head, body, token) }
    }
    fn poll(&mut self, sink: &mut dyn Sink) -> Result<bool> {
        if IS_STALLED.load(SeqCst) { Ok(false) } else { self.0.poll(sink) }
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

#[test]
#[ignore = "the core waits 10 s for the link to let go"]
fn a_put_that_times_out_is_an_error_and_no_abort() {
    let Some(kind) = super::kind() else { return };
    let open = |enrolment: &Enrolment<'_>| {
        let link = kind.open(enrolment.rank, enrolment.size)?;
        Ok(if enrolment.rank == 1 { Box::new(Stalling(link)) } else { link })
    };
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
        has_returned.store(true, SeqCst);
        Ok(put.err())
    });
    let outcomes = outcomes.unwrap();
    assert!(matches!(outcomes[0], Some(Error::Timeout { .. })), "{outcomes:?}");
}
