//! Frames that a peer with the job's secret should never send, handed straight to the sink.

use std::time::{Duration, Instant};

use super::arrival::Arrivals;
use super::gather::LONGEST_BATCH;
use super::*;
use crate::base::copy::Copier;
use crate::base::exit_state::{Exit, ExitState};
use crate::base::status::{Account, Deadlock, LastError, Purpose};
use crate::base::system::lock;
use crate::seam::closing::Closing;
use crate::seam::link::{LONGEST_BODY, Sink};

const WINDOW: u64 = 9;
const LEN: u64 = 4096;
/// An addition to an unsigned word of 64 bits, and an exclusive or with a float.
const ADD: u64 = 8 << 8 | 3;
const FLOAT_XOR: u64 = 40 << 8 | 7;

#[derive(Default)]
struct Blank([AtomicU64; 3]);

#[rustfmt::skip]
impl Roster for Blank {
    fn epoch(&self) -> u64 { 0 }
    fn advance_epoch(&self) {}
    fn sweep(&self) {}
    fn depart(&self, _: usize, _: ExitState) {}
    fn finish(&self, _: usize) {}
    fn exits(&self) -> Vec<Exit> { Vec::new() }
    fn exit_log(&self) -> &[AtomicU64] { &self.0 }
    fn last_error_of(&self, _: usize) -> Option<LastError> { None }
    fn first_errors(&self) -> Vec<LastError> { Vec::new() }
    fn note_first_error(&self, _: LastError) {}
    fn accounts(&self, _: Purpose) -> Vec<Account> { Vec::new() }
    fn tell_deadlock(&self, _: Deadlock) {}
    fn kill_ranks(&self) {}
}

/// Rank 0 of three, with a window, and a request that waits for 16 bytes from rank 1.
fn locked(buffer: &mut [u8; 16]) -> (LockedLink, Token) {
    let mut words = vec![0_u64; LEN as usize / 8];
    let placement = Placement::new(3, (0..3).map(|rank| vec![[rank, 1, 1]]).collect()).unwrap();
    let state = NetworkState::new(Arc::new(Blank::default()), 0, placement.into());
    let mut locked = LockedLink { link: None, state };
    // SAFETY: there are no shared words.
    unsafe { locked.open_channel(0, [0, 1, 2].into(), SharedWords::default()) };
    let memory = NonNull::from(bytemuck::cast_slice_mut(&mut words));
    locked.open_window(0, WINDOW, Arc::new(words), memory, Copier::cached());
    let request = locked.state.await_bytes(1, buffer.as_mut_slice().into(), Owner::Caller, 0);
    (locked, request)
}

fn is_accepted(from: usize, frame: impl FnOnce(Token) -> Frame, len: usize) -> bool {
    let mut buffer = [0; 16];
    let (mut locked, request) = locked(&mut buffer);
    let placed =
        Arrivals { state: &mut locked.state, claim: None }.place(from, &frame(request).encode(), len);
    assert!(placed.is_some() || locked.state.outbox.is_empty() && locked.state.drain.capacity() == 0);
    placed.is_some()
}

#[test]
fn a_frame_is_refused_just_beyond_each_limit() {
    let window = WINDOW;
    let put = |offset| Frame::Put { window, offset };
    let get = |offset, len| Frame::Get { request: 1, window, offset, len };
    let (update, flag_window) = (ADD, WINDOW);
    let signal =
        |flag_offset| Frame::PutSignal { update, window, offset: 0, flag_window, flag_offset, value: 1 };
    let atomic = |offset, update| Frame::Atomic { request: 1, window, offset, update, value: 1, expected: 0 };
    let spread = |element, stride| Frame::PutStrided { window, offset: 0, element, stride };
    let pick = |stride, count| Frame::GetStrided { request: 1, window, offset: 0, element: 8, stride, count };
    let whole = |from, tag| Frame::Whole { team: 0, from, tag, matched: 0 };
    let depart = |cause, exit_state| Frame::Depart { team: 0, cause, exit_state };
    let late = Frame::Put { window: 77, offset: 0 };
    let limits = [
        ((put(LEN - 8), 8), (put(LEN - 7), 8)),
        ((put(0), 8), (put(u64::MAX), 8)),
        ((get(1, LEN - 1), 0), (get(1, LEN), 0)),
        ((get(0, 8), 0), (get(8, u64::MAX), 0)),
        ((get(0, 8), 0), (get(0, 8), 1)),
        ((signal(LEN - 8), 8), (signal(LEN), 8)),
        ((signal(8), 8), (signal(4), 8)),
        ((atomic(LEN - 8, ADD), 0), (atomic(LEN, ADD), 0)),
        ((atomic(0, ADD), 0), (atomic(0, FLOAT_XOR), 0)),
        ((spread(8, LEN - 8), 16), (spread(8, LEN - 7), 16)),
        ((spread(8, 8), 16), (spread(0, 8), 16)),
        ((spread(8, 8), 16), (spread(8, 8), 15)),
        ((pick(8, LEN / 8), 0), (pick(8, LEN / 8 + 1), 0)),
        ((pick(0, 2), 0), (pick(0, 1 << 40), 0)),
        ((whole(1, 0), LONGEST_WHOLE), (whole(1, 0), LONGEST_WHOLE + 1)),
        ((whole(1, 0), 0), (whole(2, 0), 0)),
        ((whole(1, 1 << 32), 0), (whole(1, 2 << 32), 0)),
        ((depart(2, 1), 0), (depart(3, 1), 0)),
        ((depart(1, 1), 0), (depart(1, 0), 0)),
        ((Frame::Batch {}, LONGEST_BATCH), (Frame::Batch {}, LONGEST_BATCH + 1)),
        ((late, LONGEST_BODY), (late, LONGEST_BODY + 1)),
    ];
    for ((good, good_len), (bad, bad_len)) in limits {
        assert!(is_accepted(1, |_| good, good_len), "{good:?} with {good_len} bytes");
        assert!(!is_accepted(1, |_| bad, bad_len), "{bad:?} with {bad_len} bytes");
    }
}

#[test]
fn data_must_fit_its_request_and_come_from_its_peer() {
    let data = |request| Frame::Data { request };
    assert!(is_accepted(1, data, 16));
    assert!(!is_accepted(1, data, 17) && !is_accepted(2, data, 16) && !is_accepted(3, data, 16));
}

#[test]
fn a_batch_is_checked_like_its_frames() {
    let record = |frame: Frame, len: u64| {
        let words = frame.encode().into_iter().chain([len]);
        Vec::from_iter([0x7f].into_iter().chain(words.flat_map(u64::to_le_bytes)))
    };
    let put = |offset, len| [record(Frame::Put { window: WINDOW, offset }, len), vec![7; 3]].concat();
    let batches = [
        (put(LEN - 3, 3), true),
        (Vec::new(), true),
        ([put(0, 3), vec![0, 1, 2, 3]].concat(), true),
        ([put(0, 3), vec![0x80], vec![0; 11]].concat(), false),
        (vec![1, 2, 3], false),
        (put(LEN - 2, 3), false),
        (put(0, 4), false),
        (put(0, 3)[..59].to_vec(), false),
        (put(0, u64::MAX), false),
        ([record(Frame::Batch {}, 60), put(0, 3)].concat(), false),
    ];
    for (last, is_good) in batches {
        let mut buffer = [0; 16];
        let (mut locked, request) = locked(&mut buffer);
        let batch = [record(Frame::Data { request }, 16), vec![9; 16], last].concat();
        let mut sink = Arrivals { state: &mut locked.state, claim: None };
        let room = sink.place(1, &Frame::Batch {}.encode(), batch.len()).unwrap();
        // SAFETY: the sink has lent that many bytes.
        unsafe { room.as_ptr().copy_from(batch.as_ptr(), batch.len()) };
        sink.landed(1);
        assert_eq!(sink.place(1, &Frame::Flush { writes: 0 }.encode(), 0).is_some(), is_good);
        assert!(locked.loss_of(1).is_none() == is_good && locked.collect(request) && buffer == [9; 16]);
    }
}

#[test]
fn a_peer_that_closes_is_dead_only_if_it_owed_a_notice() {
    let mut buffer = [0; 16];
    let (mut locked, request) = locked(&mut buffer);
    locked.start_detector();
    let mut sink = Arrivals { state: &mut locked.state, claim: None };
    sink.place(1, &Frame::Data { request }.encode(), 16).unwrap();
    sink.lost(1, Loss::Closed);
    sink.lost(2, Loss::Closed);
    assert!(locked.exit_state_of(1) == Some(ExitState::Died));
    assert!(locked.exit_state_of(2) != Some(ExitState::Died) && locked.has_ended(2) != Some(true));
}

/// A step that looked through the backlog would take this far past its deadline.
#[test]
fn a_long_backlog_is_taken_in_and_given_up() {
    let (mut buffer, data, began) = ([0; 16], [0_u8], Instant::now());
    let (mut locked, _) = locked(&mut buffer);
    locked.link = Some(Box::new(scripted::Scripted(Arc::default())));
    let steps = || (0..100_000).inspect(|_| assert!(began.elapsed() < Duration::from_secs(60)));
    let whole = Frame::Whole { team: 0, from: 1, tag: 0, matched: 0 };
    // SAFETY: `data` outlives the link.
    let send = |id| unsafe { locked.send(1, NonNull::from(&data), Owner::Transfer(0, id), |_, _| whole) };
    let sends = Vec::from_iter(steps().filter_map(send));
    for frame in [Frame::Credit { team: 0, from: 1, matched: 1 }, whole] {
        let mut sink = Arrivals { state: &mut locked.state, claim: None };
        steps().for_each(|_| sink.place(1, &frame.encode(), 0).map(|_| sink.landed(1)).unwrap());
    }
    for step in steps() {
        locked.withdraw(sends[step as usize]);
        assert!(locked.is_sending_to(1) && !locked.is_sending_to(2) && !locked.is_using_natively(&[1]));
    }
    assert!(locked.state.channels[&0].requests == 0 && locked.state.peers.select(|_| true) == [1]);
}

/// Runs the calling test again, alone in a process, where `body` must end by an exit with status 0 that becomes 1.
fn assert_exit_fails(reason: &str, body: impl FnOnce(&dyn Fn(bool) -> Arc<Shared>)) {
    const IS_AGAIN: &str = "UNICOMM_TEST_EXITING";
    if std::env::var_os(IS_AGAIN).is_some() {
        let timeout = Some(Duration::from_millis(20));
        let settings = crate::base::settings::Settings { timeout, ..Default::default() };
        return body(&|has_mute_peer| {
            // SAFETY: this only sets the process's deadline.
            unsafe { libc::alarm(60) };
            let (mut locked, _) = locked(Box::leak(Box::default()));
            let link = scripted::Scripted(Arc::default());
            lock(&link.0).needs_receipts = has_mute_peer;
            locked.link = Some(Box::new(link));
            locked.tell(1, Frame::Flush { writes: 0 });
            let shared = Arc::new(Shared::new(locked).unwrap());
            exiting::deliver_at_exit(&shared, Closing::at_exit(&settings));
            shared
        });
    }
    let mut again = std::process::Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", std::thread::current().name().unwrap(), "--nocapture"]).env(IS_AGAIN, "1");
    let ended = again.output().unwrap();
    let errors = String::from_utf8_lossy(&ended.stderr);
    assert!(ended.status.code() == Some(1) && errors.contains(reason), "{}: {errors}", ended.status);
}

#[test]
fn an_exit_from_inside_the_link_does_not_claim_success() {
    assert_exit_fails("its last data may be lost", |open| {
        let shared = open(true);
        let _inside = lock(&shared.locked);
        std::process::exit(0)
    });
}

#[test]
fn a_forked_child_waits_for_the_peers_of_its_own_links() {
    assert_exit_fails("for rank 1 to take the last data", |open| {
        let (_parents, mut status) = (open(false), 0);
        // SAFETY: the only other thread is the test harness's, which is waiting for this one.
        unsafe {
            let child = libc::fork();
            if child == 0 {
                let _own = open(true);
                std::process::exit(0)
            }
            libc::waitpid(child, &mut status, 0);
        }
        std::process::exit(libc::WEXITSTATUS(status))
    });
}
