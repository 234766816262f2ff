//! Requests that own their buffers: on any thread, as futures, dropped, and beyond the end of their team.

use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use unicomm::{Config, Op, Pending, Result, Team, Waitable, wait_any, wait_some};

use crate::support::data::{Random, assert_same, long, pattern};
use crate::support::job::{Job, report};
use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::{assert_mentions, dawdle, neighbours, panic_quietly};

cases! {
    messages_of_any_length_give_their_buffers_back,
    every_collective_has_an_owned_and_a_scoped_form,
    gets_and_atomics_fetch_from_any_rank,
    slices_are_added_atomically,
    other_threads_wait_while_the_owner_makes_calls,
    a_future_is_polled_only_when_it_is_woken,
    dropped_requests_run_to_their_end_and_are_freed,
    a_cancelled_receive_loses_no_message,
    a_wait_for_some_takes_any_kind_and_a_deadline,
    counts_that_disagree_fail_a_started_collective,
    started_collectives_see_the_results_of_those_before,
}

const PATIENCE: Duration = Duration::from_secs(60);

struct Alarm(mpsc::Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

/// An executor that polls only after a wake. Returns the number of polls too.
fn block_on<O>(mut pending: Pending<O>) -> (Result<O>, usize) {
    let (ring, rung) = mpsc::channel();
    let waker = Waker::from(Arc::new(Alarm(ring)));
    for polls in 1.. {
        if let Poll::Ready(output) = Pin::new(&mut pending).poll(&mut Context::from_waker(&waker)) {
            return (output, polls);
        }
        rung.recv_timeout(PATIENCE).expect("the task is never woken");
    }
    unreachable!()
}

/// A buffer that is alive for as long as its token has a second owner.
struct Counted(Vec<u8>, #[expect(dead_code, reason = "held for its drop")] Arc<()>);

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl AsMut<[u8]> for Counted {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Makes no call of unicomm.
fn await_freed(token: &Arc<()>) {
    let began = Instant::now();
    while Arc::strong_count(token) > 1 {
        assert!(began.elapsed() < PATIENCE, "the buffers are never freed");
        thread::sleep(Duration::from_micros(200));
    }
}

fn messages_of_any_length_give_their_buffers_back(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    for len in [0, 8, 3000, 40 << 10, long(team)] {
        let (data, expected) = (pattern(&[team.rank()], len), pattern(&[left], len));
        let (address, early) = (data.as_ptr(), team.start_recv::<u8>(None, 1)?);
        let into = team.start_recv_into(vec![9_u8; len + 1], left, 2)?;
        let shared = Arc::<[u8]>::from(&data[..]);
        let copies = [team.start_send(shared.clone(), right, 2)?, team.start_send(shared, right, 3)?];
        let sent = team.start_send(data, right, 1)?;
        team.probe::<u8>(left, 3)?;
        assert_same(&team.start_recv::<u8>(left, 3)?.wait()?.0, &expected, "a late receive");
        let ((early, status), (into, filled)) = (early.wait()?, into.wait()?);
        assert_eq!((status.source, status.tag, status.len, filled.len), (left, 1, len, len));
        assert_same(&early, &expected, "an early receive");
        assert_same(&into, &[&expected[..], &[9]].concat(), "a receive into a buffer");
        let sent = sent.wait()?;
        assert_eq!(sent.as_ptr(), address);
        copies.into_iter().try_for_each(|copy| copy.wait().map(drop))?;
    }
    let (short, odd) = (team.start_recv_into([0_u8; 2], left, 0)?, team.start_recv::<u16>(left, 0)?);
    (0..2).try_for_each(|_| team.send(&[1_u8; 3], right, 0))?;
    assert_fails!(short.wait(), Truncated { .. });
    assert_fails!(odd.wait(), InvalidArgument { .. });
    assert_fails!(team.start_send([0_u8], team.size(), 0), InvalidArgument { .. });
    Ok(())
}

fn every_collective_has_an_owned_and_a_scoped_form(team: &Team) -> Result<()> {
    let (me, size, root) = (team.rank(), team.size(), team.size() - 1);
    let (ranks, sum) = (Vec::from_iter(0..size), size * (size - 1) / 2);
    let (blank, is_root, join) = (|len| vec![usize::MAX; len], me == root, |a: usize, b: usize| a + b);
    // Rank r has r elements in the forms with counts.
    let ragged = Vec::from_iter((0..size).flat_map(|rank| vec![rank; rank]));
    let barrier = team.start_barrier()?;
    let in_place = [
        (team.start_broadcast(vec![me], root)?, root),
        (team.start_all_reduce(vec![me], Op::Sum)?, sum),
        (team.start_reduce(vec![me], Op::Sum, root)?, if is_root { sum } else { me }),
        (team.start_scan(vec![1], Op::Sum)?, me + 1),
        (team.start_exclusive_scan(vec![1], Op::Sum)?, me),
        (team.start_all_reduce_with(vec![me], join)?, sum),
        (team.start_reduce_with(vec![me], join, root)?, if is_root { sum } else { me }),
        (team.start_scan_with(vec![1], join)?, me + 1),
        (team.start_exclusive_scan_with(vec![1], 77, join)?, if me == 0 { 77 } else { me }),
    ];
    let at_root = |all: &[usize]| if is_root { all.to_vec() } else { blank(all.len()) };
    let apart = [
        (team.start_gather(vec![me], blank(size), root)?, at_root(&ranks)),
        (team.start_scatter(ranks.clone(), blank(1), root)?, vec![me]),
        (team.start_all_gather(vec![me], blank(size))?, ranks.clone()),
        (team.start_all_to_all(vec![me; size], blank(size))?, ranks.clone()),
        (team.start_reduce_scatter(ranks.clone(), blank(1), Op::Sum)?, vec![me * size]),
        (team.start_reduce_scatter_with(ranks.clone(), blank(1), join)?, vec![me * size]),
        (team.start_gather_varying(vec![me; me], blank(sum), &ranks, root)?, at_root(&ragged)),
        (team.start_scatter_varying(ragged.clone(), &ranks, blank(me), root)?, vec![me; me]),
        (team.start_all_gather_varying(vec![me; me], blank(sum), &ranks)?, ragged.clone()),
        (
            team.start_all_to_all_varying(vec![me; me * size], &vec![me; size], blank(sum), &ranks)?,
            ragged.clone(),
        ),
    ];
    let (mine, outgoing) = (vec![me; me], vec![me; me * size]);
    let (mut gathered, mut dealt, mut all, mut swapped) = (blank(sum), blank(me), blank(sum), blank(sum));
    team.scope(|scope| {
        scope.gather_varying(&mine, &mut gathered, &ranks, root)?;
        scope.scatter_varying(&ragged, &ranks, &mut dealt, root)?;
        scope.all_gather_varying(&mine, &mut all, &ranks)?;
        scope.all_to_all_varying(&outgoing, &vec![me; size], &mut swapped, &ranks).map(drop)
    })?;
    assert_eq!([gathered, dealt, all, swapped], [at_root(&ragged), mine, ragged.clone(), ragged]);
    for (index, (request, expected)) in apart.into_iter().enumerate().rev() {
        assert_eq!(request.wait()?.1, expected, "call {index} with two buffers");
    }
    for (index, (request, expected)) in in_place.into_iter().enumerate() {
        assert!(request.test()?);
        assert_eq!(request.wait()?, [expected], "call {index} in place");
    }
    barrier.wait()
}

fn gets_and_atomics_fetch_from_any_rank(team: &Team) -> Result<()> {
    let (me, right, len) = (team.rank(), neighbours(team).1, 300 << 10);
    let (mut array, words, real) =
        (team.alloc::<u8>(len)?, team.alloc_atomic::<i32>(1)?, team.alloc_atomic::<f64>(1)?);
    team.with_local(&mut array, |mine| mine.copy_from_slice(&pattern(&[me], len)))?;
    let (got, empty) =
        (team.start_get(array.at(right, 0), vec![0; len])?, team.start_get(array.at(right, len), [])?);
    // The get is over before any rank can change its part.
    team.with_local(&mut array, |mine| mine.fill(0))?;
    assert_fails!(team.start_get(array.at(right, len), [0]), InvalidArgument { .. });
    drop(array);
    assert_same(&got.wait()?, &pattern(&[right], len), "a get");
    empty.wait()?;
    let at = words.at(right, 0);
    let olds = [
        team.start_swap(at, 12)?,
        team.start_fetch_add(at, -2)?,
        team.start_fetch_and(at, 6)?,
        team.start_fetch_or(at, 5)?,
        team.start_fetch_xor(at, 3)?,
        team.start_fetch_min(at, -1)?,
        team.start_fetch_max(at, 8)?,
        team.start_compare_exchange(at, 8, 9)?,
        team.start_load(at)?,
    ];
    assert_eq!(olds.map(|old| block_on(old).0.unwrap()), [0, 12, 10, 2, 7, 4, -1, 8, 9]);
    drop(team.start_fetch_add(real.at(right, 0), 0.5)?);
    team.barrier()?;
    assert_eq!(team.load(real.at(me, 0))?, 0.5);
    Ok(())
}

fn slices_are_added_atomically(team: &Team) -> Result<()> {
    let (size, len, times) = (team.size(), 3000, 4);
    let (reals, words) = (team.alloc_atomic::<f32>(len + 2)?, team.alloc_atomic::<u64>(3)?);
    let values = Vec::from_iter((0..len).map(|index| index as f32));
    for _ in 0..times {
        team.atomic_add_slice(reals.at(0, 1), &values)?;
        team.atomic_add_slice(words.at(0, 0), &[u64::MAX, 0, 1 << 40])?;
    }
    team.atomic_add_slice(words.at(0, 3), &[])?;
    assert_fails!(team.atomic_add_slice(words.at(0, 1), &[1; 3]), InvalidArgument { .. });
    team.barrier()?;
    if team.rank() == 0 {
        let (count, expected) = ((times * size) as u64, [&[0.0], &values[..], &[0.0]].concat());
        for (index, value) in expected.into_iter().enumerate() {
            assert_eq!(team.load(reals.at(0, index))?, value * count as f32, "at {index}");
        }
        assert_eq!(
            [0, 1, 2].map(|at| team.load(words.at(0, at)).unwrap()),
            [count.wrapping_neg(), 0, count << 40]
        );
    }
    Ok(())
}

/// Three threads wait, test and await, while the owner starts requests between blocking calls.
fn other_threads_wait_while_the_owner_makes_calls(team: &Team) -> Result<()> {
    let (me, size, (left, right)) = (team.rank(), team.size(), neighbours(team));
    let random = &mut Random::new(&[size]);
    thread::scope(|threads| {
        let waiters = [0, 1, 2].map(|way| {
            let (give, take) = mpsc::channel::<(Pending<_>, Pending<Vec<usize>>, Vec<u8>)>();
            threads.spawn(move || {
                for (message, sum, expected) in take {
                    while way == 1 && !(message.test().unwrap() && sum.test().unwrap()) {
                        thread::yield_now();
                    }
                    let ((data, _), sum): ((Vec<u8>, unicomm::Status), _) = match way {
                        2 => (block_on(message).0.unwrap(), block_on(sum).0.unwrap()),
                        _ => (message.wait().unwrap(), sum.wait().unwrap()),
                    };
                    assert_same(&data, &expected, "a message");
                    assert_eq!(sum, vec![size; expected.len() / 8]);
                }
            });
            give
        });
        for step in 0..24 {
            let len = random.pick(&[8, 8, 2000, 40 << 10]);
            let (message, sum) =
                (team.start_recv(left, 0)?, team.start_all_reduce(vec![1; len / 8], Op::Sum)?);
            waiters[step % 3].send((message, sum, pattern(&[left, step], len))).unwrap();
            drop(team.start_send(pattern(&[me, step], len), right, 0)?);
            let mut echo = [0];
            match random.below(3) {
                0 => team.barrier()?,
                1 => team.send_recv(&[step], right, &mut echo, left, 1).map(|_| assert_eq!(echo, [step]))?,
                _ => {}
            }
        }
        Ok(())
    })
}

fn a_future_is_polled_only_when_it_is_woken(team: &Team) -> Result<()> {
    let ((left, right), len) = (neighbours(team), long(team));
    let (message, barrier) = (team.start_recv::<u8>(left, 0)?, team.start_barrier()?);
    let task = thread::spawn(|| (block_on(barrier), block_on(message)));
    dawdle();
    // From here on the team's own thread makes no call that could drive anything.
    let (sent, polls) = block_on(team.start_send(pattern(&[len], len), right, 0)?);
    let ((barrier, barrier_polls), (message, message_polls)) = task.join().unwrap();
    assert_same(&message?.0, &sent?, "a message");
    assert!(polls <= 2 && barrier_polls <= 2 && message_polls <= 2);
    barrier
}

fn dropped_requests_run_to_their_end_and_are_freed(team: &Team) -> Result<()> {
    let ((left, right), len, token) = (neighbours(team), long(team), Arc::new(()));
    let counted = |data| Counted(data, token.clone());
    drop(team.start_recv_into(counted(vec![0; len]), left, 0)?);
    assert_eq!(Arc::strong_count(&token), 1, "a receive that has not matched is withdrawn at once");
    team.barrier()?;
    if team.rank() == 0 {
        drop(team.start_send(counted(pattern(&[0], len)), right, 0)?);
        drop(team.start_all_reduce(counted(vec![1; len]), Op::Sum)?);
        await_freed(&token);
    } else {
        let mut sums = vec![1_u8; len];
        team.all_reduce(&mut sums, Op::Sum)?;
        assert_same(&sums, &vec![team.size() as u8; len], "a sum");
    }
    if left == 0 {
        assert_same(&team.recv_vec(0, 0)?.0, &pattern(&[0], len), "a send that was dropped");
    }
    // This receive is dropped once it has matched, and this barrier is forgotten.
    let sent = team.start_send(vec![0_u8; len], right, 1)?;
    team.probe::<u8>(left, 1)?;
    drop(team.start_recv_into(counted(vec![0; len]), left, 1)?);
    forget(team.start_barrier()?);
    await_freed(&token);
    sent.wait().map(drop)
}

fn a_cancelled_receive_loses_no_message(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    assert_eq!(team.start_recv_into([7_u8], left, 0)?.cancel()?, ([7], None));
    assert_eq!(team.start_recv::<u8>(None, 0)?.cancel()?, (vec![], None));
    let mut buffer = [0_usize];
    team.scope(|scope| scope.recv(&mut buffer, left, 0)?.cancel().map(|found| assert!(found.is_none())))?;
    team.barrier()?;
    for step in 0..20 {
        let (receive, len) = (team.start_recv::<usize>(left, 0)?, [1, 5000][step % 2]);
        let sent = team.start_send(vec![step; len], right, 0)?;
        (0..step / 2).try_for_each(|_| receive.test().map(drop))?;
        let data = match receive.cancel()? {
            (data, Some(_)) => data,
            _ => team.recv_vec(left, 0)?.0,
        };
        assert_eq!(data, sent.wait()?);
    }
    team.send(&[5_usize], right, 0)?;
    team.probe::<usize>(left, 0)?;
    team.scope(|scope| {
        scope.recv(&mut buffer, left, 0)?.cancel().map(|found| assert_eq!(found.unwrap().data, [5]))
    })
}

fn a_wait_for_some_takes_any_kind_and_a_deadline(team: &Team) -> Result<()> {
    let ((left, right), other, moment) = (neighbours(team), team.duplicate()?, Duration::from_millis(5));
    let (first, second, mut buffer) =
        (team.start_recv::<u8>(left, 0)?, other.start_recv::<u64>(left, 0)?, [0_u8]);
    assert_eq!(wait_any(&[] as &[Pending<()>], None)?, None);
    team.scope(|scope| {
        let scoped = scope.recv(&mut buffer, left, 1)?;
        let (all, began) = ([&first as &dyn Waitable, &second, &scoped], Instant::now());
        assert_eq!(wait_any(&all, moment)?, None);
        assert!(began.elapsed() >= moment && wait_some(&all, Duration::ZERO)?.is_empty());
        let barrier = team.start_barrier()?;
        assert_eq!(wait_some(&[&first as &dyn Waitable, &barrier], None)?, [1]);
        other.send(&[1_u64], right, 0)?;
        assert_eq!(wait_some(&all, Duration::MAX)?, [1]);
        team.barrier()?;
        team.send(&[2_u8], right, 1)?;
        assert_eq!(wait_any(&[all[0], all[2]], None)?, Some(1));
        assert_eq!(wait_some(&all, None)?, [1, 2]);
        Ok(())
    })?;
    assert_eq!((first.cancel()?.1, second.wait()?.0, buffer), (None, vec![1], [2]));
    other.finalize()
}

fn counts_that_disagree_fail_a_started_collective(team: &Team) -> Result<()> {
    if team.size() > 1 {
        let (team, mut counts) = (team.duplicate()?, vec![1; team.size()]);
        counts[1] += usize::from(team.rank() == 0);
        let request = team.start_all_gather_varying([0_u8], vec![0; counts.iter().sum()], &counts);
        let message = assert_fails!(block_on(request?).0, Mismatch { .. });
        assert_mentions(&message, &["rank 1 sends 1 elements to rank 0, which expects 2"]);
    }
    Ok(())
}

fn on_one_node_and_two(config: Config, body: impl Fn(Team) -> Result<()> + Sync) {
    let _deadline = Deadline::new("owned requests");
    config.threads(2, &body).unwrap();
    config.threads_on_nodes(&[0, 1], &body).unwrap();
}

#[test]
fn every_way_of_waiting_finds_a_lost_rank() {
    let ways: [fn(Pending<_>) -> Result<()>; 4] = [
        |request| request.wait().map(drop),
        |request| block_on(request).0.map(drop),
        |request| (0..).try_for_each(|_| request.test().map(|_| thread::yield_now())),
        |request| (0..).try_for_each(|_| wait_any(&[&request], Duration::from_millis(1)).map(drop)),
    ];
    thread::scope(|threads| {
        for way in ways {
            threads.spawn(move || {
                on_one_node_and_two(Tuning::Default.config(), |team| {
                    if team.rank() == 0 {
                        let request = team.start_recv::<u8>(1, 0)?;
                        assert_fails!(
                            thread::spawn(move || way(request)).join().unwrap(),
                            PeerLost { rank: 1, .. }
                        );
                    }
                    Ok(())
                })
            });
        }
    });
}

#[test]
fn requests_outlive_their_team() {
    let gone = Barrier::new(2);
    on_one_node_and_two(Tuning::Default.config(), |team| {
        let token = Arc::new(());
        if team.rank() == 0 {
            let counted = || Counted(vec![0; 2 << 20], token.clone());
            let (done, receive) = (team.start_recv::<u8>(0, 1)?, team.start_recv::<u8>(1, 0)?);
            team.send(&[3_u8], 0, 1)?;
            let (send, sum) = (team.start_send(counted(), 1, 0)?, team.start_all_reduce(counted(), Op::Sum)?);
            let tasks = (thread::spawn(|| block_on(receive).0), thread::spawn(|| send.wait()));
            dawdle();
            drop(team);
            assert_fails!(tasks.0.join().unwrap(), Unusable { .. });
            assert_fails!(tasks.1.join().unwrap(), Unusable { .. });
            assert_fails!(sum.test(), Unusable { .. });
            assert_eq!(done.wait()?.0, [3]);
            drop(sum);
            assert_eq!(Arc::strong_count(&token), 1);
            gone.wait();
        } else {
            gone.wait();
            assert_fails!(team.recv_vec::<u8>(0, 0), PeerLost { rank: 0, .. });
        }
        Ok(())
    });
}

#[test]
fn a_future_times_out_as_a_wait_does() {
    let over = Barrier::new(2);
    on_one_node_and_two(Config::new().timeout(Duration::from_millis(300)), |team| {
        if team.rank() == 0 {
            let (line, request) = (here!(), team.start_recv::<u8>(1, 0)?);
            assert_mentions(&assert_fails!(block_on(request).0, Timeout { .. }), &["recv", &line, "rank 1"]);
        }
        over.wait();
        Ok(())
    });
}

#[test]
fn futures_that_time_out_together_each_name_their_own_rank() {
    let (_deadline, over) = (Deadline::new("futures"), Barrier::new(3));
    let outcome = Config::new().timeout(Duration::from_millis(200)).threads(3, |team| {
        if team.rank() == 0 {
            let start = |index: usize| team.start_recv::<u8>(1 + index % 2, 0);
            let mut requests = (0..100).map(start).collect::<Result<Vec<_>>>()?;
            let poll = |it: &mut Pending<_>| Pin::new(it).poll(&mut Context::from_waker(Waker::noop()));
            let early = Vec::from_iter(requests.iter_mut().map(poll));
            for (index, (early, request)) in early.into_iter().zip(requests).enumerate() {
                assert!(early.is_pending());
                let Err(unicomm::Error::Timeout { missing, .. }) = block_on(request).0 else {
                    panic!("it ended")
                };
                assert_eq!(missing, [1 + index % 2]);
            }
        }
        over.wait();
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn a_future_times_out_while_others_come_and_go() {
    let over = Barrier::new(2);
    on_one_node_and_two(Config::new().timeout(Duration::from_millis(200)), |team| {
        if team.rank() == 0 {
            let poll = |it: &mut Pending<_>| Pin::new(it).poll(&mut Context::from_waker(Waker::noop()));
            let (line, mut stuck, began) = (here!(), team.start_recv::<u8>(1, 0)?, Instant::now());
            let outcome = loop {
                let mut other = team.start_recv::<u8>(0, 1)?;
                assert!(poll(&mut other).is_pending() && began.elapsed() < PATIENCE);
                if let Poll::Ready(outcome) = poll(&mut stuck) {
                    break outcome;
                }
                thread::sleep(Duration::from_millis(1));
            };
            assert_mentions(&assert_fails!(outcome, Timeout { .. }), &["recv", &line, "rank 1"]);
        }
        over.wait();
        Ok(())
    });
}

#[test]
fn a_stuck_future_is_reported_once_while_others_come_and_go() {
    struct Counter(AtomicUsize);
    impl log::Log for Counter {
        fn enabled(&self, _: &log::Metadata<'_>) -> bool {
            true
        }
        fn log(&self, record: &log::Record<'_>) {
            report(record.args());
            self.0.fetch_add(1, SeqCst);
        }
        fn flush(&self) {}
    }
    static WARNINGS: Counter = Counter(AtomicUsize::new(0));
    let job = Job::of(|world, _| {
        if world.rank() == 1 {
            // It is in no wait, and so reports nothing itself.
            while world.try_probe::<u8>(0, 0)?.is_none() {
                thread::sleep(Duration::from_millis(1));
            }
            return Ok(());
        }
        log::set_logger(&WARNINGS).map(|()| log::set_max_level(log::LevelFilter::Warn)).unwrap();
        let poll = |it: &mut Pending<_>| Pin::new(it).poll(&mut Context::from_waker(Waker::noop()));
        let (mut stuck, mut turns_after, began) = (world.start_recv::<u8>(1, 0)?, 0, Instant::now());
        while turns_after < 300 && began.elapsed() < PATIENCE / 2 {
            let mut other = world.start_recv::<u8>(0, 1)?;
            assert!(poll(&mut other).is_pending() && poll(&mut stuck).is_pending());
            turns_after += WARNINGS.0.load(SeqCst);
            thread::sleep(Duration::from_millis(1));
        }
        world.send::<u8>(&[], 1, 0)
    });
    let outcome = job.run(2, "", &[("UNICOMM_WARN_AFTER", "100ms")]);
    let [report] = outcome.reports()[..] else { panic!("{outcome:#?}") };
    assert_mentions(report, &["recv at tests/cluster/owned.rs", "on rank 0", "for rank 1"]);
}

const LONG: usize = 2 << 20;

/// Rank 0 drops sends and a collective, and then `leaves`. Rank 2 takes nothing, and rank 1 comes late.
fn leave_with_dropped_requests(world: Team, leaves: impl FnOnce(Team, Team) -> Result<()>) -> Result<()> {
    let (team, pair) = (world.duplicate()?, world.split(world.rank() / 2, 0)?);
    match world.rank() {
        0 => {
            [2, 1].into_iter().try_for_each(|to| team.start_send(pattern(&[to], LONG), to, 0).map(drop))?;
            drop(pair.start_all_reduce(vec![1_u8; LONG], Op::Sum)?);
            drop(pair);
            return leaves(world, team);
        }
        1 => {
            thread::sleep(Duration::from_millis(30));
            let mut sums = vec![2_u8; LONG];
            pair.all_reduce(&mut sums, Op::Sum)?;
            assert_same(&sums, &vec![3; LONG], "a sum");
            assert_same(&team.recv_vec(0, 0)?.0, &pattern(&[1], LONG), "a send that was dropped");
            assert_fails!(team.recv_vec::<u8>(0, 0), PeerLost { rank: 0, .. });
        }
        _ => drop(team),
    }
    // It fails unless rank 0 finalizes too.
    let _ = world.finalize();
    Ok(())
}

#[test]
fn dropped_requests_outlast_their_team_and_their_thread() {
    let _deadline = Deadline::new("dropped requests of a thread");
    let ways: [fn(Team, Team) -> Result<()>; 3] = [
        |_, _| Ok(()),
        |_, team| {
            forget(team);
            Ok(())
        },
        |world, team| {
            drop(team);
            world.finalize()
        },
    ];
    for (layout, way) in [[0, 0, 0], [0, 1, 1]].iter().flat_map(|layout| ways.map(|way| (layout, way))) {
        Tuning::Default.config().threads_on_nodes(layout, |it| leave_with_dropped_requests(it, way)).unwrap();
    }
}

#[test]
fn an_exit_waits_for_dropped_requests_only_with_status_0() {
    let job = Job::of(|world, words| {
        if let ["drop" | "exit"] = words {
            let leaves = |_, _| if words == ["exit"] { std::process::exit(0) } else { Ok(()) };
            return leave_with_dropped_requests(world, leaves);
        } else if world.rank() == 1 {
            while world.lost().is_empty() {
                dawdle();
            }
            return Ok(());
        }
        drop(world.start_send(vec![0_u8; LONG], 1, 0)?);
        drop(world);
        std::process::exit(words[0].parse().unwrap())
    });
    for way in ["drop", "exit"] {
        let outcome = job.run(3, way, &[]);
        assert_eq!(outcome.status, Some(0), "{outcome:?}");
    }
    assert_eq!(job.run(2, "3", &[]).status, Some(3));
    let outcome = job.run(2, "0", &[("UNICOMM_TIMEOUT", "500ms")]);
    assert_eq!(outcome.status, Some(1), "{outcome:?}");
    assert_mentions(&outcome.stderr, &["rank 0 fails: send at", "UNICOMM_TIMEOUT"]);
}

/// The exiting thread has a part of the team borrowed, so nothing can drive the dropped requests.
#[test]
#[cfg_attr(unicomm_sanitize, ignore = "ThreadSanitizer refuses allocations in a signal handler")]
fn an_exit_from_inside_a_call_gives_up_dropped_requests_and_says_so() {
    extern "C" fn exit(_: libc::c_int) {
        std::process::exit(0)
    }
    let job = Job::of(|world, words| {
        let idle = world.duplicate()?;
        if world.rank() == 1 {
            if words == ["function"] {
                idle.recv::<u8>(&mut [], 0, 1)?;
                drop(world.start_all_reduce_with([1_u8], |left, _| left)?);
            }
            while world.lost().is_empty() {
                thread::sleep(Duration::from_millis(10));
            }
            return Ok(());
        }
        // This team could wait for ever, which must not hide that the other is stuck.
        drop(idle.start_send(vec![0_u8; LONG], 1, 0)?);
        drop(world.start_send(vec![0_u8; LONG], 1, 0)?);
        if words == ["function"] {
            let sum = world.start_all_reduce_with([1_u8], |_, _| std::process::exit(0))?;
            // Only now can the function run, on a thread that has all of the team.
            idle.send::<u8>(&[], 1, 1)?;
            return sum.wait().map(drop);
        }
        // SAFETY: the first read of the page raises a signal, whose handler does not return.
        unsafe {
            libc::signal(libc::SIGSEGV, exit as *const () as libc::sighandler_t);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            let page = libc::mmap(std::ptr::null_mut(), 64, libc::PROT_NONE, flags, -1, 0);
            world.send(std::slice::from_raw_parts(page.cast::<u8>(), 64), 1, 1)
        }
    });
    thread::scope(|threads| {
        for way in ["signal", "function"] {
            let job = &job;
            threads.spawn(move || {
                let outcome = job.run(2, way, &[("UNICOMM_TIMEOUT", "off")]);
                assert_eq!(outcome.status, Some(1), "{outcome:?}");
                assert_mentions(&outcome.stderr, &["rank 0 fails", "dropped requests"]);
            });
        }
    });
}

#[test]
fn dropped_requests_that_nobody_takes_hold_no_rank_for_ever() {
    on_one_node_and_two(Tuning::Default.config(), |team| {
        drop(team.start_send(vec![0_u8; LONG], 1 - team.rank(), 0)?);
        if team.rank() == 0 { team.start_barrier().map(drop) } else { Ok(()) }
    });
    on_one_node_and_two(Tuning::Default.config(), |team| {
        let part = team.duplicate()?;
        if team.rank() == 0 {
            drop(part.start_send(vec![0_u8; LONG], 1, 0)?);
            drop(part);
        }
        team.finalize()
    });
}

#[test]
fn a_receiver_that_waits_for_another_message_than_a_dropped_one_is_in_a_deadlock() {
    let job = Job::of(|world, _| match world.rank() {
        0 => world.start_send(vec![0_u8; LONG], 1, 0).map(drop),
        _ => {
            assert_fails!(world.recv_vec::<u8>(0, 1), Deadlock { .. });
            report("proved");
            Ok(())
        }
    });
    let outcome = job.run(2, "", &[("UNICOMM_WARN_AFTER", "100ms"), ("UNICOMM_KEEP_GOING", "on")]);
    assert_eq!(outcome.reports(), ["proved"], "{outcome:?}");
}

#[test]
fn a_buffer_may_drop_the_last_team() {
    struct Holding(Vec<u8>, mpsc::Receiver<Team>, mpsc::Sender<()>);
    impl AsRef<[u8]> for Holding {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Holding {
        fn drop(&mut self) {
            drop(self.1.recv());
            self.2.send(()).unwrap();
        }
    }
    let given = Barrier::new(2);
    on_one_node_and_two(Tuning::Default.config(), |team| {
        if team.rank() == 1 {
            given.wait();
            return team.recv_vec::<u8>(0, 0).map(drop);
        }
        let ((give, take), (tell, told)) = (mpsc::channel(), mpsc::channel());
        drop(team.start_send(Holding(vec![0; LONG], take, tell), 1, 0)?);
        give.send(team).unwrap();
        given.wait();
        told.recv_timeout(PATIENCE).expect("dropping the team has panicked");
        Ok(())
    });
}

#[test]
fn a_function_that_panics_in_the_background_fails_the_team() {
    on_one_node_and_two(Tuning::Default.config(), |team| {
        static CALLS: AtomicUsize = AtomicUsize::new(0);
        let request = team.start_all_reduce_with([1_u8], |_, _| {
            CALLS.fetch_add(1, SeqCst);
            panic_quietly()
        });
        assert_fails!(block_on(request?).0, Unusable { .. } | PeerLost { .. });
        assert!(CALLS.load(SeqCst) > 0);
        Ok(())
    });
}

#[test]
fn a_forked_child_can_only_drop_a_request() {
    let _deadline = Deadline::new("a fork with requests");
    run(Way::Processes, 2, Tuning::Default.config(), &|team| {
        let other = 1 - team.rank();
        let (mut awaited, waited) = (team.start_recv::<u8>(other, 0)?, team.start_recv::<u8>(other, 0)?);
        assert!(Pin::new(&mut awaited).poll(&mut Context::from_waker(Waker::noop())).is_pending());
        // SAFETY: the child only uses the requests, and then ends without running anything of the parent's.
        let child = unsafe { libc::fork() };
        if child == 0 {
            let is_refused = waited.test().is_err() && waited.wait().is_err() && block_on(awaited).0.is_err();
            // SAFETY: it takes no pointer.
            unsafe { libc::_exit(i32::from(!is_refused)) };
        }
        let mut status = -1;
        // SAFETY: the status is a valid place.
        assert_eq!((unsafe { libc::waitpid(child, &mut status, 0) }, status), (child, 0));
        team.barrier()?;
        [[1_u8], [2]].iter().try_for_each(|data| team.send(data, other, 0))?;
        assert_eq!([block_on(awaited).0?.0, waited.wait()?.0], [[1], [2]]);
        Ok(())
    });
}

#[test]
fn the_programs_own_io_errors_pass_through() {
    let outcome = unicomm::threads(1, |_| Ok(std::fs::read("/no/such/file")?));
    let Err(unicomm::Error::Other { cause, .. }) = outcome else { panic!("{outcome:?}") };
    assert_eq!(cause.downcast_ref::<std::io::Error>().unwrap().kind(), std::io::ErrorKind::NotFound);
}

#[test]
fn thousands_of_futures_are_each_woken_once() {
    struct Numbered(u32, mpsc::Sender<u32>);
    impl Wake for Numbered {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0).unwrap();
        }
    }
    on_one_node_and_two(Tuning::Default.config(), |team| {
        let (tags, (ring, rung)) = (0..2000, mpsc::channel());
        if team.rank() == 1 {
            team.barrier()?;
            tags.rev().try_for_each(|tag| team.send(&[tag], 0, tag))?;
            return team.finalize();
        }
        let poll = |request: &mut Pending<_>, tag| {
            let waker = Waker::from(Arc::new(Numbered(tag, ring.clone())));
            Pin::new(request).poll(&mut Context::from_waker(&waker))
        };
        let mut requests =
            tags.clone().map(|tag| team.start_recv::<u32>(1, tag)).collect::<Result<Vec<_>>>()?;
        assert!(requests.iter_mut().zip(0..).all(|(request, tag)| poll(request, tag).is_pending()));
        team.barrier()?;
        for _ in tags {
            let tag = rung.recv_timeout(PATIENCE).unwrap();
            assert!(
                matches!(poll(&mut requests[tag as usize], tag), Poll::Ready(Ok((data, _))) if data == [tag])
            );
        }
        team.finalize().map(|()| assert!(rung.try_recv().is_err()))
    });
}

/// Never drops the value, but keeps it where LeakSanitizer finds it.
fn forget<T>(value: T) {
    static FORGOTTEN: std::sync::Mutex<Vec<usize>> = std::sync::Mutex::new(Vec::new());
    FORGOTTEN.lock().unwrap().push(Box::into_raw(Box::new(value)).expose_provenance());
}

/// Short ones are posted together, unless they share memory, as a binding's may.
fn started_collectives_see_the_results_of_those_before(team: &Team) -> Result<()> {
    struct Lent(*mut [u64]);
    // SAFETY: only the team's collectives use the memory, one after another.
    unsafe impl Send for Lent {}
    impl AsRef<[u64]> for Lent {
        fn as_ref(&self) -> &[u64] {
            // SAFETY: as in `as_mut`.
            unsafe { &*self.0 }
        }
    }
    impl AsMut<[u64]> for Lent {
        fn as_mut(&mut self) -> &mut [u64] {
            // SAFETY: the words outlive the request, which keeps only their address.
            unsafe { &mut *self.0 }
        }
    }
    let (size, last) = (team.size() as u64, team.size() - 1);
    for len in [1, 5, 100, 20_000] {
        let mut words = vec![1_u64; 7 * len];
        let start = words.as_mut_ptr();
        let part =
            |index: usize| Lent(std::ptr::slice_from_raw_parts_mut(start.wrapping_add(index * len), len));
        // The last rank starts its calls only once the others have started all theirs.
        if team.rank() == last {
            (0..last).try_for_each(|from| team.recv::<u8>(&mut [], from, 0).map(drop))?;
        }
        let started = [0, 1, 0, 2, 3, 4, 5, 6, 6].map(|index| team.start_all_reduce(part(index), Op::Sum));
        if team.rank() != last {
            team.send::<u8>(&[], last, 0)?;
        }
        started.into_iter().try_for_each(|request| request?.wait().map(drop))?;
        let expected = [2, 1, 1, 1, 1, 1, 2].map(|times| vec![size.pow(times); len]);
        assert!(words == expected.concat(), "{len} words");
    }

    // Blocks that are almost even are padded, which must wait for the input too.
    let counts = Vec::from_iter((0..team.size()).map(|rank| if rank == last { 1 } else { 2 }));
    let (mut words, mut mine) = (vec![1_u64; 2 * team.size() - 1], vec![0; counts[team.rank()]]);
    let all = std::ptr::from_mut(&mut words[..]);
    if team.rank() == last {
        (0..last).try_for_each(|from| team.recv::<u8>(&mut [], from, 0).map(drop))?;
    }
    let sums = team.start_all_reduce(Lent(all), Op::Sum)?;
    let blocks = team.start_reduce_scatter_varying(Lent(all), &counts, Lent(&raw mut mine[..]), Op::Sum)?;
    if team.rank() != last {
        team.send::<u8>(&[], last, 0)?;
    }
    sums.wait().and_then(|_| blocks.wait())?;
    assert_eq!(mine, vec![size * size; counts[team.rank()]]);
    Ok(())
}

/// At these lengths one round and two are about as fast, so one rank times both and tells the others which is next.
#[test]
fn started_reductions_agree_while_their_tuner_tries_both_ways() {
    let _deadline = Deadline::new("started reductions");
    run(Way::Threads, 3, Tuning::Default.config(), &|team| {
        for (round, len) in (0..90).zip([600, 1000, 2500].into_iter().cycle()) {
            // The last rank starts its calls only once the others have started all theirs.
            if team.rank() == 2 {
                (0..2).try_for_each(|from| team.recv::<u8>(&mut [], from, 0).map(drop))?;
            }
            let started = [0, 1].map(|call| team.start_all_reduce(vec![round * 2 + call; len], Op::Sum));
            if team.rank() != 2 {
                team.send::<u8>(&[], 2, 0)?;
            }
            for (call, request) in (0_u64..).zip(started) {
                assert!(request?.wait()? == vec![(round * 2 + call) * 3; len], "round {round}");
            }
        }
        Ok(())
    });
}
