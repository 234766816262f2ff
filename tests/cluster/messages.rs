//! Blocking tagged messages: matching, order, lengths and truncation.

use unicomm::{Choice, Result, Team};

use crate::support::data::{Buffer, Random, assert_same, lengths, long, pattern};
use crate::support::run::{Deadline, Tuning, Way, run};
use crate::support::{assert_mentions, dawdle, neighbours};

cases! {
    every_length_arrives_intact,
    blocking_sends_arrive_whether_early_or_late,
    messages_from_one_sender_keep_their_order,
    any_source_hears_everyone_in_their_order,
    tags_select_and_every_u32_is_a_tag,
    a_rank_can_send_to_itself,
    a_short_message_leaves_the_rest_of_the_buffer,
    probing_describes_a_message_and_leaves_it,
    a_truncated_message_is_used_up_and_the_next_is_intact,
    a_message_of_partial_elements_is_refused_and_used_up,
    messages_and_collectives_do_not_mix,
}

pub(crate) fn every_length_arrives_intact(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let random = &mut Random::new(&[team.rank()]);
    for len in lengths(team) {
        let data = Buffer::new(&pattern(&[team.rank(), len], len), 1, random);
        let mut into = Buffer::blank(len, 1, random);
        let status = team.send_recv(&data, right, &mut into, left, 7)?;
        assert_eq!((status.source, status.tag, status.len), (left, 7, len));
        assert_same(&into, &pattern(&[left, len], len), "send_recv");
    }
    Ok(())
}

/// The rank that this one is paired with, if any, and whether this one is the pair's sender.
pub(crate) fn partner(team: &Team) -> Option<(usize, bool)> {
    let other = team.rank() ^ 1;
    (other < team.size()).then_some((other, team.rank() < other))
}

fn blocking_sends_arrive_whether_early_or_late(team: &Team) -> Result<()> {
    let Some((other, sends)) = partner(team) else { return Ok(()) };
    for sender_is_late in [false, true] {
        for len in [0, 24, 3000, long(team)] {
            if sends == sender_is_late {
                dawdle();
            }
            if sends {
                let mut data = pattern(&[len], len);
                team.send(&data, other, 0)?;
                // The buffer is the sender's again.
                data.fill(0);
                std::hint::black_box(data);
            } else {
                assert_same(&team.recv_vec::<u8>(other, 0)?.0, &pattern(&[len], len), "recv_vec");
            }
        }
    }
    Ok(())
}

pub(crate) fn messages_from_one_sender_keep_their_order(team: &Team) -> Result<()> {
    let Some((other, sends)) = partner(team) else { return Ok(()) };
    let (random, lengths) = (&mut Random::new(&[]), lengths(team));
    let mut into = vec![0_u8; long(team)];
    for number in 0..400 {
        // Short messages take a quicker path than the long ones that they follow.
        let len = if number % 8 == 0 { random.pick(&lengths) } else { random.below(200) };
        let (tag, data) = (random.below(3) as u32, pattern(&[number], len));
        if sends {
            team.send(&data, other, tag)?;
        } else {
            let status = team.recv(&mut into, other, None)?;
            assert_eq!(status.tag, tag);
            assert_same(&into[..status.len], &data, format_args!("message {number}"));
        }
    }
    Ok(())
}

pub(crate) fn any_source_hears_everyone_in_their_order(team: &Team) -> Result<()> {
    const EACH: usize = 30;
    let long = long(team);
    let message = |from, number| pattern(&[from, number], if number % 10 == 4 { long } else { number * 9 });
    if team.rank() != 0 {
        return (0..EACH).try_for_each(|number| team.send(&message(team.rank(), number), 0, number as u32));
    }
    let mut heard = vec![0; team.size()];
    for _ in 0..EACH * (team.size() - 1) {
        let (data, status) = team.recv_vec::<u8>(None, None)?;
        assert_eq!(status.tag as usize, heard[status.source]);
        assert_same(&data, &message(status.source, heard[status.source]), "recv_vec from anyone");
        heard[status.source] += 1;
    }
    assert!(heard[1..].iter().all(|&count| count == EACH));
    Ok(())
}

fn tags_select_and_every_u32_is_a_tag(team: &Team) -> Result<()> {
    const TAGS: [u32; 6] = [0, 1, 1 << 16, i32::MAX as u32, 1 << 31, u32::MAX];
    let (left, right) = neighbours(team);
    team.scope(|scope| {
        for tag in &TAGS {
            scope.send(std::slice::from_ref(tag), right, *tag)?;
        }
        for tag in TAGS.into_iter().rev() {
            let mut into = [0_u32];
            assert_eq!(team.recv(&mut into, left, tag)?.tag, tag);
            assert_eq!(into, [tag]);
        }
        Ok(())
    })
}

fn a_rank_can_send_to_itself(team: &Team) -> Result<()> {
    for len in [0, 5, 3000, long(team)] {
        team.send(&pattern(&[len], len), team.rank(), 1)?;
        assert_same(&team.recv_vec::<u8>(team.rank(), 1)?.0, &pattern(&[len], len), "a send to oneself");
    }
    Ok(())
}

fn a_short_message_leaves_the_rest_of_the_buffer(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let mut into = [-1.0; 5];
    assert_eq!(team.send_recv(&[1.5, 2.5], right, &mut into, left, 0)?.len, 2);
    assert_eq!(into, [1.5, 2.5, -1.0, -1.0, -1.0]);
    Ok(())
}

fn probing_describes_a_message_and_leaves_it(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    for len in [0, 3, long(team) / 4] {
        assert!(team.try_probe::<u32>(None, None)?.is_none());
        team.barrier()?;
        let data = vec![team.rank() as u32; len];
        team.scope(|scope| {
            scope.send(&data, right, 9)?;
            let status = team.probe::<u32>(None, None)?;
            assert_eq!((status.source, status.tag, status.len), (left, 9, len));
            assert_eq!(team.try_probe::<u8>(left, 9)?.map(|status| status.len), Some(4 * len));
            assert!(team.try_probe::<u8>(left, 8)?.is_none());
            let (found, status) = team.recv_vec::<u32>(status.source, status.tag)?;
            assert_eq!(status.len, len);
            assert!(found == vec![left as u32; len]);
            Ok(())
        })?;
    }
    Ok(())
}

pub(crate) fn a_truncated_message_is_used_up_and_the_next_is_intact(team: &Team) -> Result<()> {
    let Some((other, sends)) = partner(team) else { return Ok(()) };
    let random = &mut Random::new(&[]);
    for len in lengths(team).into_iter().filter(|&len| len > 0) {
        for room in [0, len - 1] {
            if sends {
                team.send(&pattern(&[0], len), other, 3)?;
                team.send(&pattern(&[1], len), other, 3)?;
                continue;
            }
            let message = assert_fails!(
                team.recv(&mut Buffer::blank(room, 1, random), other, None),
                &Truncated { from, tag: 3, message_bytes, buffer_bytes, .. }
                    if (from, message_bytes, buffer_bytes) == (other, len, room)
            );
            assert_mentions(&message, &[&len.to_string(), "recv_vec"]);
            assert_same(&team.recv_vec::<u8>(other, 3)?.0, &pattern(&[1], len), "the next message");
        }
    }
    Ok(())
}

fn a_message_of_partial_elements_is_refused_and_used_up(team: &Team) -> Result<()> {
    let Some((other, sends)) = partner(team) else { return Ok(()) };
    for len in [7, long(team) | 1] {
        if sends {
            team.send(&pattern(&[], len), other, 0)?;
            team.send(&pattern(&[], len), other, 0)?;
            team.send(&[42_u32], other, 0)?;
        } else {
            assert_fails!(team.recv(&mut vec![0_u32; len], other, 0), InvalidArgument { .. });
            assert_fails!(team.recv_vec::<u32>(other, 0), InvalidArgument { .. });
            assert_eq!(team.recv_vec::<u32>(other, 0)?.0, [42]);
        }
    }
    Ok(())
}

fn messages_and_collectives_do_not_mix(team: &Team) -> Result<()> {
    let (left, right) = neighbours(team);
    let len = long(team);
    let mut into = [0_u8; 3];
    team.scope(|scope| {
        let anything = scope.recv(&mut into, None, None)?;
        let mut data = pattern(&[team.rank()], len);
        team.broadcast(&mut data, 0)?;
        assert_same(&data, &pattern(&[0], len), "broadcast");
        assert!(!anything.test()?);
        team.barrier()?;
        team.send(&[1_u8, 2, 3], right, 0)?;
        let received = anything.wait()?;
        assert_eq!((received.source, &*received.data), (left, &[1, 2, 3][..]));
        Ok(())
    })
}

/// Their first bytes follow the offer at once, and only a receive that was waiting takes those.
#[test]
fn offered_messages_arrive_whether_their_receives_wait_or_come_later() {
    const LENGTHS: [usize; 6] = [16_385, 70_001, 20_000, 32_768, 262_143, 17_003];
    let body = |team: &Team| {
        let (peer, data) = (1 - team.rank(), LENGTHS.map(|len| pattern(&[team.rank(), len], len)));
        for waiting in [0b111111, 0, 0b010101, 0b101010, 0b001110] {
            let mut rooms = LENGTHS.map(|len| vec![0_u8; len]);
            team.scope(|scope| {
                let (early, late): (Vec<_>, Vec<_>) =
                    rooms.iter_mut().zip(0..).partition(|(_, tag)| waiting >> tag & 1 == 1);
                early.into_iter().try_for_each(|(room, tag)| scope.recv(room, peer, tag).map(drop))?;
                team.barrier()?;
                data.iter().zip(0..).try_for_each(|(data, tag)| scope.send(data, peer, tag).map(drop))?;
                team.send_recv::<u8>(&[], peer, &mut [], peer, 99)?;
                late.into_iter().try_for_each(|(room, tag)| scope.recv(room, peer, tag).map(drop))
            })?;
            for (room, len) in rooms.iter().zip(LENGTHS) {
                assert_same(room, &pattern(&[peer, len], len), "an offered message");
            }
        }
        Ok(())
    };
    for tuning in [Tuning::Default, Tuning::PLAIN] {
        let _deadline = Deadline::new(format!("offered messages with {tuning:?}"));
        run(Way::Threads, 2, tuning.config().spin(Choice::On), &body);
    }
}
