//! How many frames a burst of short calls takes, and that it arrives whatever its rank does next.

use std::sync::mpsc::sync_channel;
use std::sync::{Barrier, Mutex};

use unicomm::{Cmp, Result, Team};

use crate::link::Fabric;
use crate::{DEADLINE, simulate};

const CALLS: usize = 4000;

/// Runs `body` on two nodes. It is given a way to run a step on both and learn the frames that its own rank sent in it.
fn on_two_nodes(
    body: impl Fn(&Team, &dyn Fn(&mut dyn FnMut() -> Result<()>) -> Result<usize>) -> Result<()> + Sync,
) {
    let fabric = Fabric::new(2, 0);
    simulate(&[0, 1], &fabric, |team| {
        body(team, &|step| {
            let before = fabric.frames_of(team.rank());
            team.barrier()?;
            step()?;
            team.barrier().map(|()| fabric.frames_of(team.rank()) - before)
        })
    });
}

#[test]
fn the_calls_of_a_burst_and_their_answers_share_frames() {
    on_two_nodes(|team, frames_of| {
        let (other, data, words) =
            (1 - team.rank(), team.alloc::<usize>(CALLS)?, team.alloc_atomic::<u64>(1)?);
        let (numbers, mut got, mut received) = (Vec::from_iter(1..=CALLS), vec![0; CALLS], vec![0; CALLS]);
        let puts = frames_of(&mut || (0..CALLS).try_for_each(|at| team.put(data.at(other, at), &[at + 1])))?;
        let adds = frames_of(&mut || (0..CALLS).try_for_each(|_| team.atomic_add(words.at(other, 0), 2)))?;
        let gets = frames_of(&mut || {
            let mut parts = got.chunks_mut(1).enumerate();
            team.scope(|scope| parts.try_for_each(|(at, into)| scope.get(data.at(other, at), into).map(drop)))
        })?;
        let sends = frames_of(&mut || {
            numbers.chunks(1).try_for_each(|number| team.send(number, other, 0))?;
            received.chunks_mut(1).try_for_each(|into| team.recv(into, other, 0).map(drop))
        })?;
        assert!(got == numbers && received == numbers);
        assert_eq!(team.load(words.at(team.rank(), 0))?, 2 * CALLS as u64);
        assert!(puts.max(adds).max(gets).max(sends) < CALLS / 3, "{puts} {adds} {gets} {sends}");
        Ok(())
    });
}

#[test]
fn a_put_and_its_quiet_take_one_frame() {
    const PUTS: usize = 60;
    on_two_nodes(|team, frames_of| {
        let data = team.alloc::<usize>(1)?;
        let mut put = |number| team.put(data.at(1, 0), &[number]).and_then(|()| team.quiet());
        let frames = frames_of(&mut || (0..PUTS * (1 - team.rank())).try_for_each(&mut put))?;
        assert!((PUTS..PUTS * 3 / 2).contains(&frames), "{frames}");
        Ok(())
    });
}

#[test]
fn a_burst_arrives_in_order_while_its_rank_is_away() {
    let (arrived, has_arrived) = sync_channel(0);
    let (has_arrived, both) = (Mutex::new(has_arrived), Barrier::new(2));
    on_two_nodes(|team, _| {
        let flag = team.alloc_atomic::<u64>(1)?;
        // Short and long ones take different ways.
        let message = |number: u64| vec![number; [1, 0, 2048, 1, 2049, 1, 1][number as usize % 7]];
        // The equal ones make the rank expect more than the next one has.
        for count in [2, 3, 20, 4, 4, 4, 4, 1, 2, 300] {
            both.wait();
            if team.rank() == 0 {
                (0..count).try_for_each(|number| team.send(&message(number), 1, 0))?;
                (1..=count).try_for_each(|number| team.store(flag.at(1, 0), number))?;
                has_arrived.lock().unwrap().recv_timeout(DEADLINE).unwrap();
            } else {
                for number in 0..count {
                    assert!(team.recv_vec::<u64>(0, 0)?.0 == message(number));
                }
                team.wait_until(flag.at(1, 0), Cmp::Eq, count)?;
                arrived.send(()).unwrap();
            }
        }
        Ok(())
    });
}
