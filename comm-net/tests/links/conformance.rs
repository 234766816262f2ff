//! What every [`Link`](comm_core::internal::Link) promises.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use comm_core::Error;
use comm_core::internal::{Addresses, LONGEST_BODY, Loss};
use rustix::event::{PollFd, PollFlags};

use crate::rig::{DEADLINE, Frame, Kind, REFUSED, Rank, UNWRITTEN, drive, drive_for, pass};

/// Defines the module `conformance`, with every test of this file. `$kind` is an `Option<Kind>`, and says
/// why if it is `None`.
macro_rules! conformance {
    ($kind:expr) => {
        conformance!(
            $kind;
            frames_of_every_length_arrive_whole_and_in_order,
            both_ends_may_begin_at_any_moment,
            all_ranks_talk_to_all,
            a_frame_that_has_left_needs_no_more_calls,
            a_peer_that_is_dropped_is_lost_after_its_frames,
            a_peer_that_has_gone_is_lost_at_the_first_frame,
            a_refused_frame_cuts_its_sender_off,
            a_recalled_frame_arrives_as_it_was,
            a_long_backlog_is_recalled_and_arrives,
            an_address_is_fetched_when_it_is_needed,
            a_diverted_body_is_written_no_further,
            a_busy_peer_starves_no_other,
            a_sleeper_is_woken,
            closing_loses_nothing
        );
    };
    ($kind:expr; $($name:ident),*) => {
        mod conformance {
            $(#[test]
            fn $name() {
                if let Some(kind) = $kind {
                    crate::conformance::$name(&kind);
                }
            })*
        }
    };
}

fn numbered(lens: &[usize], first: u64) -> impl Iterator<Item = Frame> {
    (first..).zip(lens).map(|(number, &len)| Frame::numbered(number, len))
}

fn send_all(rank: &mut Rank, to: usize, frames: impl Iterator<Item = Frame>) {
    frames.for_each(|frame| _ = rank.send(to, frame));
}

pub(crate) fn frames_of_every_length_arrive_whole_and_in_order(kind: &Kind) {
    let edges = (9..=20).flat_map(|power| [-57, -56, -1, 0, 1].map(|step| ((1i64 << power) + step) as usize));
    let lens: Vec<_> = (0..300).chain([LONGEST_BODY]).chain(edges).chain([0; 1000]).collect();
    let mut ranks = kind.ranks::<2>();
    // The first round waits for the connection, and the second finds it open.
    for round in 0..2 {
        (0..2)
            .for_each(|me| send_all(&mut ranks[me], 1 - me, numbered(&lens, (round * 2 + me as u64) << 16)));
        drive(&mut ranks, |ranks| (0..2).all(|me| ranks[me].from(1 - me).len() >= lens.len()));
        drive(&mut ranks, |ranks| ranks.iter().all(Rank::has_sent_all));
        for peer in 0..2 {
            let landed = ranks[1 - peer].record.landed.remove(&peer).unwrap();
            assert!(landed.into_iter().eq(numbered(&lens, (round * 2 + peer as u64) << 16)));
        }
    }
}

pub(crate) fn both_ends_may_begin_at_any_moment(kind: &Kind) {
    let lens = [8, 100_000, 0];
    for (first, head_start) in (0..2).flat_map(|first| (0..7).map(move |polls| (first, polls))) {
        let mut ranks = kind.ranks::<2>();
        send_all(&mut ranks[first], 1 - first, numbered(&lens, 0));
        (0..head_start).for_each(|step| _ = ranks[(first + step) % 2].poll());
        send_all(&mut ranks[1 - first], first, numbered(&lens, 0));
        drive(&mut ranks, |ranks| (0..2).all(|me| ranks[me].from(1 - me).len() == 3));
        (0..2).for_each(|me| assert_eq!(ranks[me].from(1 - me), numbered(&lens, 0).collect::<Vec<_>>()));
        (0..2).for_each(|me| pass(&mut ranks, me, 1 - me));
    }
}

pub(crate) fn all_ranks_talk_to_all(kind: &Kind) {
    const SIZE: usize = 6;
    let lens = [1, 70_000, 0, 5000];
    let frames = |from: usize, to: usize| numbered(&lens, (from * SIZE + to) as u64 * 10);
    let others = |me: usize| (0..SIZE).filter(move |&peer| peer != me);
    thread::scope(|scope| {
        let run = |(me, mut rank): (usize, Rank)| {
            scope.spawn(move || {
                others(me).for_each(|to| send_all(&mut rank, to, frames(me, to)));
                drive(std::slice::from_mut(&mut rank), |rank| {
                    others(me).all(|peer| rank[0].from(peer).len() == lens.len()) && rank[0].has_sent_all()
                });
                others(me).for_each(|from| assert_eq!(rank.from(from), frames(from, me).collect::<Vec<_>>()));
                rank.link.close().unwrap();
            })
        };
        kind.ranks::<SIZE>().into_iter().enumerate().for_each(|rank| _ = run(rank));
    });
}

pub(crate) fn a_frame_that_has_left_needs_no_more_calls(kind: &Kind) {
    for len in [0, 8, 3 << 20] {
        let mut ranks = kind.ranks::<2>();
        let token = ranks[0].send(1, Frame::numbered(1, len));
        drive(&mut ranks, |ranks| ranks[0].has_sent_all());
        ranks[0].lent[token as usize].fill(UNWRITTEN);
        drive(&mut ranks[1..], |rest| !rest[0].from(0).is_empty());
        assert_eq!(ranks[1].from(0), [Frame::numbered(1, len)]);
    }
}

pub(crate) fn a_peer_that_is_dropped_is_lost_after_its_frames(kind: &Kind) {
    for (leaver, is_written_to) in [(0, false), (1, false), (0, true), (1, true)] {
        let mut ranks = kind.ranks::<2>();
        pass(&mut ranks, leaver, 1 - leaver);
        // Writing to a link that was dropped may cost what the network has not carried yet.
        let lens = vec![8; if is_written_to { 3 } else { 50 }];
        send_all(&mut ranks[leaver], 1 - leaver, numbered(&lens[1..], 1));
        drive(&mut ranks, |ranks| ranks[leaver].has_sent_all());
        let mut rest = Vec::from(ranks);
        drop(rest.remove(leaver));
        if is_written_to {
            send_all(&mut rest[0], leaver, numbered(&[8, 8, 1 << 20], 0));
        }
        drive(&mut rest, |rest| rest[0].loss(leaver).is_some());
        // When a write fails, UCX closes the socket with what it has not read. So the core waits for a receipt.
        let may_be_cut = is_written_to && rest[0].link.name() == "ucx";
        let arrived = if may_be_cut { rest[0].from(leaver).len() } else { lens.len() };
        assert_eq!(rest[0].from(leaver), numbered(&lens[..arrived], 0).collect::<Vec<_>>());
        drive_for(&mut rest, Duration::from_millis(5));
    }
}

pub(crate) fn a_peer_that_has_gone_is_lost_at_the_first_frame(kind: &Kind) {
    let mut ranks = Vec::from(kind.ranks::<3>());
    ranks.pop();
    ranks[0].send(2, Frame::numbered(0, 1 << 20));
    drive(&mut ranks, |ranks| ranks[0].loss(2).is_some());
    pass(&mut ranks, 1, 0);
}

pub(crate) fn a_refused_frame_cuts_its_sender_off(kind: &Kind) {
    let mut ranks = kind.ranks::<3>();
    send_all(&mut ranks[1], 0, [1, REFUSED, 3].into_iter().map(|number| Frame::numbered(number, 100)));
    drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    assert!(matches!(ranks[0].loss(1), Some(Loss::Broken(_))), "{:?}", ranks[0].loss(1));
    pass(&mut ranks, 2, 0);
    assert_eq!(ranks[0].from(1), [Frame::numbered(1, 100)]);
}

pub(crate) fn a_recalled_frame_arrives_as_it_was(kind: &Kind) {
    let lens = [LONGEST_BODY, 8, 0, 100_000];
    for is_connected in [false, true] {
        let mut ranks = kind.ranks::<2>();
        if is_connected {
            pass(&mut ranks, 1, 0);
        }
        send_all(&mut ranks[0], 1, numbered(&lens, 0));
        for token in ranks[0].record.unfinished.clone() {
            if ranks[0].link.recall(1, token) {
                ranks[0].lent[token as usize].fill(UNWRITTEN);
            }
        }
        drive(&mut ranks, |ranks| ranks[1].from(0).len() == lens.len() && ranks[0].has_sent_all());
        assert_eq!(ranks[1].from(0), numbered(&lens, 0).collect::<Vec<_>>());
    }
}

/// Recalls that looked through the backlog would take this past its deadline.
pub(crate) fn a_long_backlog_is_recalled_and_arrives(kind: &Kind) {
    let (mut ranks, lens, start) = (kind.ranks::<2>(), vec![8; 100_000], Instant::now());
    send_all(&mut ranks[0], 1, numbered(&lens, 0));
    assert_eq!(ranks[0].record.unfinished.len(), lens.len(), "there is no connection yet");
    for token in 0..lens.len() {
        assert!(ranks[0].link.recall(1, token as u64) && start.elapsed() < DEADLINE);
        ranks[0].lent[token].fill(UNWRITTEN);
    }
    drive(&mut ranks, |ranks| ranks[1].from(0).len() == lens.len() && ranks[0].has_sent_all());
    assert!(ranks[1].from(0).iter().zip(numbered(&lens, 0)).all(|(found, sent)| *found == sent));
}

pub(crate) fn an_address_is_fetched_when_it_is_needed(kind: &Kind) {
    let links = [0, 1].map(|rank| kind.open(rank, 256_000).unwrap());
    let (known, fetched) =
        (links.each_ref().map(|link| link.address()), Arc::new(Mutex::new(BTreeSet::new())));
    let noted = fetched.clone();
    let fetch = Arc::new(move |rank: usize| {
        noted.lock().unwrap().insert(rank);
        known.get(rank).cloned().ok_or_else(|| Error::startup("it has gone"))
    });
    let mut ranks =
        links.map(|link| Rank::new(link, Addresses { samples: Vec::new(), fetch: fetch.clone() }));
    assert!(fetched.lock().unwrap().is_empty());
    ranks[0].send(200_000, Frame::numbered(0, 8));
    drive(&mut ranks, |ranks| ranks[0].loss(200_000).is_some());
    assert!(matches!(ranks[0].loss(200_000), Some(Loss::Unreachable(why)) if why.contains("it has gone")));
    ranks[0].record.unfinished.clear();
    pass(&mut ranks, 0, 1);
    assert!(fetched.lock().unwrap().iter().eq(&[0, 1, 200_000]));
}

pub(crate) fn a_diverted_body_is_written_no_further(kind: &Kind) {
    let mut ranks = kind.ranks::<2>();
    send_all(&mut ranks[0], 1, numbered(&[LONGEST_BODY, 8], 0));
    drive(&mut ranks, |ranks| !ranks[1].record.arriving.is_empty() || !ranks[1].from(0).is_empty());
    let mut expected: Vec<_> = numbered(&[LONGEST_BODY, 8], 0).collect();
    if ranks[1].from(0).is_empty() && ranks[1].link.divert(0) {
        ranks[1].record.arriving.get_mut(&0).unwrap().body.fill(UNWRITTEN);
        expected[0].body.fill(UNWRITTEN);
    }
    drive(&mut ranks, |ranks| ranks[1].from(0).len() == 2);
    assert_eq!(ranks[1].from(0), expected);
}

pub(crate) fn a_busy_peer_starves_no_other(kind: &Kind) {
    let mut ranks = kind.ranks::<3>();
    (0..5).for_each(|_| pass(&mut ranks, 1, 0));
    ranks[2].send(0, Frame::numbered(0, 8));
    let start = Instant::now();
    while ranks[0].from(2).is_empty() {
        assert!(start.elapsed() < DEADLINE);
        // There is a new frame from rank 1 at every poll.
        ranks[1].send(0, Frame::numbered(0, 8));
        ranks.iter_mut().for_each(|rank| _ = rank.poll());
    }
}

pub(crate) fn a_sleeper_is_woken(kind: &Kind) {
    let lens = [8, 8, 8, LONGEST_BODY, 0];
    let run = |me: usize, mut rank: Rank| {
        let start = Instant::now();
        for (round, frame) in numbered(&lens, 0).enumerate() {
            rank.send(1 - me, frame);
            while rank.from(1 - me).len() <= round || !rank.has_sent_all() {
                if !rank.poll() {
                    let limit = rank.link.rest().min(DEADLINE).try_into().unwrap();
                    let descriptor = rank.link.descriptor();
                    let mut watched: Vec<_> =
                        descriptor.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
                    let _ = rustix::event::poll(&mut watched, Some(&limit));
                }
                assert!(start.elapsed() < DEADLINE, "rank {me} slept through round {round}");
            }
        }
        assert_eq!(rank.from(1 - me), numbered(&lens, 0).collect::<Vec<_>>());
        rank.link.close().unwrap();
    };
    // With no deadline of the link's own, nothing but a peer ends a sleep.
    let [first, second] = kind.clone().with("UNICOMM_LINK_TIMEOUT", "off").ranks();
    thread::scope(|scope| {
        scope.spawn(|| run(0, first));
        run(1, second);
    });
}

pub(crate) fn closing_loses_nothing(kind: &Kind) {
    let lens = [LONGEST_BODY, 3 << 20, 8];
    let mut ranks = kind.ranks::<2>();
    send_all(&mut ranks[0], 1, numbered(&lens, 0));
    drive(&mut ranks, |ranks| ranks[0].has_sent_all());
    // What the closing rank has not read must not cost what it has written.
    ranks[1].send(0, Frame::numbered(0, 8));
    let [first, mut second] = ranks;
    thread::scope(|scope| {
        scope.spawn(|| first.link.close().unwrap());
        thread::sleep(Duration::from_millis(50));
        drive(std::slice::from_mut(&mut second), |rest| rest[0].from(0).len() == lens.len());
        assert_eq!(second.from(0), numbered(&lens, 0).collect::<Vec<_>>());
        second.link.close().unwrap();
    });
}
