//! Mailboxes: what arrives, how much is under way, and failures.

use std::collections::VecDeque;
use std::sync::Barrier;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::{Duration, Instant};

use comm_test::random::Random;
use unicomm::patterns::Mailbox;
use unicomm::{Error, Result, Team};

use crate::{LAYOUTS, assert_fails, cases, config, run};

/// A key and the hops that it may still make, in an item so large that a few fill a batch.
type Item<const LEN: usize> = [usize; LEN];

fn item<const LEN: usize>(key: usize, hops: usize) -> Item<LEN> {
    std::array::from_fn(|index| if index == 1 { hops } else { key })
}

/// What `rank` sends in a phase: nothing, a little or much, to all ranks or to one.
fn first_items(case: usize, rank: usize, ranks: usize) -> Vec<([usize; 2], usize)> {
    let mut random = Random::new(&[case, rank, ranks]);
    let (count, spread) = (random.pick(&[0, 0, 1, 5, 300]), random.pick(&[1, ranks, ranks]));
    (0..count).map(|_| ([random.key(), case % 4], random.below(spread))).collect()
}

/// What the handler of an item sends.
fn next_items([key, hops]: [usize; 2], ranks: usize) -> Vec<([usize; 2], usize)> {
    let mut random = Random::new(&[key]);
    let count = if hops == 0 { 0 } else { random.below(3) };
    (0..count).map(|_| ([random.key(), hops - 1], random.below(ranks))).collect()
}

fn serial_answer(case: usize, me: usize, ranks: usize) -> Vec<([usize; 2], usize)> {
    let sent_by = |from| move |(item, to)| (item, from, to);
    let mut queue = VecDeque::from_iter(
        (0..ranks).flat_map(|from| first_items(case, from, ranks).into_iter().map(sent_by(from))),
    );
    let mut mine = Vec::new();
    while let Some((item, from, to)) = queue.pop_front() {
        mine.extend((to == me).then_some((item, from)));
        queue.extend(next_items(item, ranks).into_iter().map(sent_by(to)));
    }
    mine
}

fn compare_phases<const LEN: usize>(team: &Team) -> Result<()>
where
    Item<LEN>: bytemuck::Pod,
{
    let (me, ranks) = (team.rank(), team.size());
    let mut mailbox = Mailbox::<Item<LEN>>::new(team)?;
    for case in 0..cases(8) {
        let mut got = Vec::new();
        let mut phase = mailbox.phase(|whole, from, outbox| {
            assert_eq!(whole[LEN - 1], if LEN == 2 { whole[1] } else { whole[0] });
            got.push(([whole[0], whole[1]], from));
            next_items([whole[0], whole[1]], ranks)
                .into_iter()
                .try_for_each(|([key, hops], to)| outbox.send(item(key, hops), to))
        });
        first_items(case, me, ranks)
            .into_iter()
            .try_for_each(|([key, hops], to)| phase.send(item(key, hops), to))?;
        phase.finish()?;

        let mut expected = serial_answer(case, me, ranks);
        for all in [&mut got, &mut expected] {
            // The items of `Phase::send` keep their order.
            all.sort_by_key(|&([key, hops], from)| (from, (hops != case % 4).then_some(key)));
        }
        assert!(got == expected, "case {case} on rank {me}: {} items, not {}", got.len(), expected.len());
    }
    Ok(())
}

#[test]
fn each_phase_handles_what_a_serial_run_does() {
    for layout in LAYOUTS {
        run(layout, |team| compare_phases::<2>(team).and_then(|()| compare_phases::<128>(team)));
    }
}

#[test]
fn an_item_may_be_longer_than_a_batch() {
    run(&[0, 0, 1], |team| {
        let (mut mailbox, mut sum) = (Mailbox::<Item<4096>>::new(team)?, 0);
        let mut phase = mailbox.phase(|item, _, _| {
            sum += item[4095];
            Ok(())
        });
        (0..90).try_for_each(|key| phase.send(item(key / 3, 0), key % 3))?;
        phase.finish().map(|()| assert_eq!(sum, 3 * 29 * 30 / 2))
    });
}

#[test]
fn a_phase_lasts_while_one_item_wanders() {
    for layout in [&[0, 0, 0][..], &[0, 1, 2, 0]] {
        let handled = AtomicUsize::new(0);
        run(layout, |team| {
            let mut mailbox = Mailbox::<usize>::new(team)?;
            for round in 1..=cases(10) {
                let mut phase = mailbox.phase(|hops, _, outbox| {
                    handled.fetch_add(1, SeqCst);
                    if hops == 1 {
                        Ok(())
                    } else {
                        outbox.send(hops - 1, Random::new(&[round, hops]).below(team.size()))
                    }
                });
                if team.rank() == round % team.size() {
                    phase.send(20, 0)?;
                }
                phase.finish()?;
                assert!(handled.load(SeqCst) >= 20 * round);
            }
            Ok(())
        });
    }
}

/// A rank may be a phase ahead, have acknowledgements under way, or be gone while the others end their last phase.
#[test]
fn short_phases_do_not_mix_and_a_rank_may_leave_after_its_last() {
    for layout in [&[0, 0][..], &[0, 0, 0], &[0, 1, 0, 2, 0]] {
        run(layout, |team| {
            let (me, ranks) = (team.rank(), team.size());
            for case in 0..cases(3) {
                let mut mailbox = Mailbox::<Page>::new(team)?;
                for number in 0..6 {
                    let count = |from, to| Random::new(&[case, number, from, to]).pick(&[0, 0, 0, 1, 12, 13]);
                    let mut got = vec![0; ranks];
                    let mut phase = mailbox.phase(|[key, ..], from, _| {
                        assert_eq!(key, number);
                        got[from] += 1;
                        Ok(())
                    });
                    for to in 0..ranks {
                        (0..count(me, to)).try_for_each(|_| phase.send(item(number, 0), to))?;
                    }
                    phase.finish()?;
                    assert_eq!(got, Vec::from_iter((0..ranks).map(|from| count(from, me))));
                }
            }
            Ok(())
        });
    }
}

/// Three of these fill a batch on a node, so a window holds 24.
type Page = Item<512>;

#[test]
fn a_late_rank_holds_back_all_that_feeds_it() {
    let (sent, is_late) = (AtomicUsize::new(0), AtomicBool::new(true));
    run(&[0; 4], |team| {
        let (me, mut mailbox, mut count) = (team.rank(), Mailbox::<Page>::new(team)?, 0);
        if me == 3 {
            let mut before = 0;
            while before == 0 || before != sent.load(SeqCst) {
                before = sent.load(SeqCst);
                thread::sleep(Duration::from_millis(50));
            }
            is_late.store(false, SeqCst);
        }
        let mut phase = mailbox.phase(|page, _, outbox| {
            count += 1;
            if me < 3 { outbox.send(page, me + 1) } else { Ok(()) }
        });
        for index in 0..if me == 0 { 500 } else { 0 } {
            phase.send(item(index, 0), 1)?;
            assert!(sent.fetch_add(1, SeqCst) < 100 || !is_late.load(SeqCst));
        }
        phase.finish().map(|()| assert_eq!(count, if me == 0 { 0 } else { 500 }))
    });
}

#[test]
fn handlers_that_multiply_items_keep_few_under_way() {
    let (under_way, most, handled) = (AtomicUsize::new(1), AtomicUsize::new(0), AtomicUsize::new(0));
    run(&[0, 0], |team| {
        let mut mailbox = Mailbox::<Page>::new(team)?;
        let mut phase = mailbox.phase(|[_, hops, ..], _, outbox| {
            let children = if hops == 0 { 0 } else { 4 };
            handled.fetch_add(1, SeqCst);
            most.fetch_max(under_way.fetch_add(children, SeqCst), SeqCst);
            under_way.fetch_sub(1, SeqCst);
            (0..children).try_for_each(|child| outbox.send(item(0, hops - 1), child % 2))
        });
        if team.rank() == 0 {
            phase.send(item(0, 6), 0)?;
        }
        phase.finish()
    });
    let (most, handled) = (most.into_inner(), handled.into_inner());
    // The last generation alone has 4,096.
    assert!(handled == 5461 && most < 1000, "{most} of {handled} were under way at once");
}

#[test]
fn a_failing_rank_ends_the_phase_on_all_and_leaves_the_team_usable() {
    for layout in [&[0, 0, 0][..], &[0, 1, 1]] {
        // With many items the others wait for the rank to handle them, and with one for the end of the phase.
        for (fault, items) in
            ["handler", "phase", "mailbox"].into_iter().flat_map(|fault| [(fault, 1), (fault, 2000)])
        {
            run(layout, |team| {
                let (is_victim, mut mailbox) = (team.rank() == 1, Mailbox::<Page>::new(team)?);
                if is_victim && fault == "mailbox" {
                    drop(mailbox);
                    return team.barrier();
                }
                let mut phase = mailbox.phase(|_, _, _| Err(Error::other("no room")));
                if is_victim && fault == "phase" {
                    drop(phase);
                } else {
                    let outcome = (0..items).try_for_each(|_| phase.send([0; 512], 1)).and(phase.finish());
                    match outcome {
                        _ if is_victim => assert_fails(outcome, "Other", "no room"),
                        Err(Error::PeerLost { rank: 1, .. }) => {}
                        _ => panic!("{fault} with {items} items gave {outcome:?}"),
                    }
                }
                assert_fails(mailbox.phase(|_, _, _| Ok(())).send([0; 512], 0), "Unusable", "has ended");
                team.barrier()
            });
        }
    }
}

/// Ranks 0 and 1 are congested at each other too, and neither can handle more until rank 2 has.
#[test]
fn a_rank_that_gives_up_is_noticed_behind_other_congested_ranks() {
    for layout in [&[0, 0, 0][..], &[0, 1, 2]] {
        for drops in [false, true] {
            let both = Barrier::new(2);
            run(layout, |team| {
                let mut mailbox = Mailbox::<Page>::new(team)?;
                let mut phase = mailbox.phase(|page, from, outbox| match team.rank() {
                    2 => Err(Error::other("no room")),
                    me if me == from => {
                        both.wait();
                        (0..400).try_for_each(|_| outbox.send(page, 1 - me))
                    }
                    _ => (0..64).try_for_each(|_| outbox.send(page, 2)),
                });
                if team.rank() < 2 {
                    let outcome = phase.send([0; 512], team.rank()).and(phase.finish());
                    assert!(matches!(outcome, Err(Error::PeerLost { rank: 2, .. })), "{outcome:?}");
                } else {
                    thread::sleep(Duration::from_millis(50));
                    if !drops {
                        assert_fails(phase.finish(), "Other", "no room");
                    } else {
                        drop(phase);
                    }
                }
                team.barrier()
            });
        }
    }
}

#[test]
fn a_killed_rank_ends_the_phase_on_the_others() {
    let job = config().keep_going(true).processes(3, |team| {
        let (mut mailbox, start) = (Mailbox::<Page>::new(&team)?, Instant::now());
        let mut phase = mailbox.phase(|page, _, outbox| match (team.rank(), page[0]) {
            (2, 100) => {
                rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL)
                    .map_err(Error::other)
            }
            (_, hops) => outbox.send(item(hops + 1, 0), (team.rank() + 1) % 3),
        });
        let outcome = phase.send([0; 512], team.rank()).and_then(|()| phase.finish());
        assert!(
            matches!(outcome, Err(Error::PeerLost { rank: 2, .. })),
            "{outcome:?} after {:?}",
            start.elapsed()
        );
        Ok(())
    });
    job.unwrap();
}

#[test]
fn bad_arguments_are_refused() {
    run(&[0, 0], |team| {
        assert_fails(Mailbox::<()>::new(team), "InvalidArgument", "at least one byte");
        let sizes = if team.rank() == 0 {
            Mailbox::<u32>::new(team).map(drop)
        } else {
            Mailbox::<u64>::new(team).map(drop)
        };
        assert_fails(sizes, "Mismatch", "rank 1 makes a mailbox for items of 8 bytes");
        let types = if team.rank() == 0 {
            Mailbox::<f64>::new(team).map(drop)
        } else {
            Mailbox::<u64>::new(team).map(drop)
        };
        assert_fails(types, "Mismatch", "f64");

        let (mut mailbox, mut count) = (Mailbox::<u8>::new(team)?, 0);
        let mut phase = mailbox.phase(|item, _, outbox| {
            count += 1;
            assert_fails(outbox.send(item, usize::MAX), "InvalidArgument", "there is no rank");
            Ok(())
        });
        assert_fails(phase.send(0, 2), "InvalidArgument", "there is no rank 2 in a team of 2");
        phase.send(0, 1 - team.rank())?;
        phase.finish().map(|()| assert_eq!(count, 1))
    });
}
