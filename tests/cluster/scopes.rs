//! Non-blocking calls in a scope: waiting, testing, and many in flight at once.

use unicomm::{Op, Result, Team};

use crate::support::data::{Random, assert_same, lengths, long, pattern};
use crate::support::{dawdle, neighbours};

cases! {
    everyone_exchanges_with_everyone,
    receives_match_in_the_order_they_were_posted,
    a_late_tag_is_found_behind_many_others,
    testing_alone_makes_progress,
    wait_any_gives_whichever_finishes,
    an_error_that_nobody_waited_for_fails_the_scope,
    scopes_nest,
    several_collectives_run_at_once,
    starting_a_collective_waits_for_nobody,
    any_wait_drives_the_operations_of_other_teams,
    puts_and_gets_complete_with_their_scope,
}

pub(crate) fn everyone_exchanges_with_everyone(team: &Team) -> Result<()> {
    let (me, lengths) = (team.rank(), lengths(team));
    for round in 0..3 {
        let message = |from, to| pattern(&[round, from, to], Random::new(&[round, from, to]).pick(&lengths));
        let outgoing: Vec<_> = (0..team.size()).map(|to| message(me, to)).collect();
        let expected: Vec<_> = (0..team.size()).map(|from| message(from, me)).collect();
        let mut incoming: Vec<_> = expected.iter().map(|data| vec![0_u8; data.len()]).collect();
        team.scope(|scope| {
            for (to, data) in outgoing.iter().enumerate() {
                scope.send(data, to, 0)?;
            }
            for (from, into) in incoming.iter_mut().enumerate() {
                scope.recv(into, from, 0)?;
            }
            Ok(())
        })?;
        for (from, (found, expected)) in incoming.iter().zip(&expected).enumerate() {
            assert_same(found, expected, format_args!("the message from rank {from}"));
        }
    }
    Ok(())
}

fn receives_match_in_the_order_they_were_posted(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let [mut first, mut second, mut third, mut last] = [[0_u8]; 4];
    team.scope(|scope| {
        scope.recv(&mut first, None, None)?;
        scope.recv(&mut second, left, 5)?;
        scope.recv(&mut third, None, 5)?;
        for data in [&[1_u8], &[2], &[3], &[4]] {
            scope.send(data, right, 5)?;
        }
        team.recv(&mut last, left, 5)
    })?;
    assert_eq!([first, second, third, last], [[1], [2], [3], [4]]);
    Ok(())
}

fn a_late_tag_is_found_behind_many_others(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let long = long(team);
    let len = |tag| if tag % 100 == 1 { long } else { tag * 7 % 1500 };
    let outgoing: Vec<_> = (0..300).map(|tag| pattern(&[tag], len(tag))).collect();
    team.scope(|scope| {
        for (tag, data) in outgoing.iter().enumerate() {
            scope.send(data, right, tag as u32)?;
        }
        for (tag, data) in outgoing.iter().enumerate().rev() {
            assert_same(&team.recv_vec::<u8>(left, tag as u32)?.0, data, format_args!("tag {tag}"));
        }
        Ok(())
    })
}

fn testing_alone_makes_progress(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let len = long(team);
    let (data, mut into) = (pattern(&[team.rank()], len), vec![0_u8; len + 10]);
    team.scope(|scope| {
        let receive = scope.recv(&mut into, left, 4)?;
        assert!(!receive.test()?);
        team.barrier()?;
        let send = scope.send(&data, right, 4)?;
        while !(receive.test()? && send.test()?) {
            std::thread::yield_now();
        }
        let received = receive.wait()?;
        assert_eq!((received.source, received.tag), (left, 4));
        assert_same(received.data, &pattern(&[left], len), "a tested receive");
        send.wait()
    })
}

fn wait_any_gives_whichever_finishes(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let mut buffers = [[0_u32]; 4];
    team.scope(|scope| {
        let mut requests = Vec::new();
        for (tag, into) in buffers.iter_mut().enumerate() {
            requests.push(scope.recv(into, left, tag as u32)?);
        }
        // Only one can finish at a time, and each removal shifts the requests behind it.
        for (tag, position) in [(2, 2), (0, 0), (3, 1), (1, 0)] {
            team.send(&[tag + 10], right, tag)?;
            let (index, received) = scope.wait_any(&mut requests)?.unwrap();
            assert_eq!((index, received.tag, received.data[0]), (position, tag, tag + 10));
            team.barrier()?;
        }
        assert!(scope.wait_any(&mut requests)?.is_none());
        Ok(())
    })
}

fn an_error_that_nobody_waited_for_fails_the_scope(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let mut into = [0_u8; 2];
    let result = team.scope(|scope| {
        scope.recv(&mut into, left, 0)?;
        team.send(&[0_u8; 3], right, 0)
    });
    assert_fails!(result, Truncated { message_bytes: 3, buffer_bytes: 2, .. });
    // One that was waited for is the caller's to handle.
    team.scope(|scope| {
        let receive = scope.recv(&mut into, left, 0)?;
        team.send(&[0_u8; 3], right, 0)?;
        assert_fails!(receive.wait(), Truncated { .. });
        Ok(())
    })
}

fn scopes_nest(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let (mut outer_data, mut inner_data) = ([0_u8], [0_u8]);
    team.scope(|outer| {
        outer.recv(&mut outer_data, left, 1)?;
        // This must end without the outer receive, whose message is sent only afterwards.
        team.scope(|inner| {
            inner.recv(&mut inner_data, left, 2)?;
            inner.send(&[2_u8], right, 2)?;
            Ok(())
        })?;
        assert_eq!(inner_data, [2]);
        team.send(&[1_u8], right, 1)
    })?;
    assert_eq!(outer_data, [1]);
    Ok(())
}

pub(crate) fn several_collectives_run_at_once(team: &Team) -> Result<()> {
    let (me, size, len) = (team.rank(), team.size(), long(team));
    let mut sums: Vec<_> = (0..20).map(|number| vec![(me + number) as u64; 1 + number * number]).collect();
    let (mut shared, mine, mut ranks) = (pattern(&[me], len), [me], vec![0; size]);
    team.scope(|scope| {
        let broadcast = scope.broadcast(&mut shared, size - 1)?;
        for sum in &mut sums {
            scope.all_reduce(sum, Op::Sum)?;
        }
        let barrier = scope.barrier()?;
        let gather = scope.all_gather(&mine, &mut ranks)?;
        // A blocking call takes its turn among them.
        let mut count = [1_u64];
        team.all_reduce(&mut count, Op::Sum)?;
        assert_eq!(count, [size as u64]);
        // Ranks need not wait in the order in which they started, nor in the same order.
        if me % 2 == 0 {
            assert!(gather.wait()?.iter().copied().eq(0..size));
        }
        barrier.wait()?;
        assert_same(broadcast.wait()?, &pattern(&[size - 1], len), "broadcast");
        Ok(())
    })?;
    assert!(ranks.into_iter().eq(0..size));
    for (number, sum) in sums.iter().enumerate() {
        assert_eq!(*sum, vec![(size * (size - 1) / 2 + size * number) as u64; 1 + number * number]);
    }
    Ok(())
}

fn starting_a_collective_waits_for_nobody(team: &Team) -> Result<()> {
    let (me, size) = (team.rank(), team.size());
    let mut total = vec![1_u64; long(team) / 8];
    team.scope(|scope| {
        // Each rank starts only once the one before it has.
        if me > 0 {
            team.recv::<u8>(&mut [], me - 1, 0)?;
        }
        let barrier = scope.barrier()?;
        scope.all_reduce(&mut total, Op::Sum)?;
        if me + 1 < size {
            assert!(!barrier.test()?);
            team.send::<u8>(&[], me + 1, 0)?;
        }
        Ok(())
    })?;
    assert!(total == vec![size as u64; total.len()]);
    Ok(())
}

fn any_wait_drives_the_operations_of_other_teams(team: &Team) -> Result<()> {
    let other = team.duplicate()?;
    let (me, len) = (team.rank(), long(team));
    let mut data = pattern(&[me], len);
    // Rank 0 waits in the other team's barrier, which the rest enter only when its broadcast is through.
    team.scope(|scope| {
        let broadcast = scope.broadcast(&mut data, 0)?;
        if me != 0 {
            broadcast.wait()?;
        }
        other.barrier()
    })?;
    assert_same(&data, &pattern(&[0], len), "broadcast");
    Ok(())
}

fn puts_and_gets_complete_with_their_scope(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let (me, len) = (team.rank(), long(team));
    let array = team.alloc::<u8>(len)?;
    let data = pattern(&[me], len);
    if me == 0 {
        dawdle();
    }
    team.scope(|scope| scope.put(array.at(right, 0), &data).map(drop))?;
    team.barrier()?;
    let (mut mine, mut theirs) = (vec![0; len], vec![0; len]);
    team.scope(|scope| {
        scope.get(array.at(right, 0), &mut theirs)?;
        assert_same(scope.get(array.at(me, 0), &mut mine)?.wait()?, &pattern(&[left], len), "a waited get");
        Ok(())
    })?;
    assert_same(&theirs, &data, "a get that its scope completed");
    Ok(())
}
