//! Messages, sent and received in every way, against the rule that a receive takes a sender's first match.

use std::thread;
use std::time::Duration;

use comm_test::data::{Buffer, assert_same, pattern};
use unicomm::bytes::Bytes;
use unicomm::{Error, Result, Status};

use super::step::Step;

/// The most messages in one step.
pub(super) const GREATEST_FLOOD: usize = 1500;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Message {
    from: usize,
    to: usize,
    tag: u32,
    len: usize,
    key: usize,
}

impl Message {
    fn data(&self) -> Vec<u8> {
        pattern(&[self.key], self.len)
    }
}

pub(super) fn run(step: &mut Step<'_>) -> Result<()> {
    let style = step.shared.below(7);
    if style == 0 {
        return shift(step);
    }
    // A flood goes to one rank, to fill its inbox and use up its senders' allowance.
    let flooded = step.shared.one_in(30).then(|| step.any_rank());
    let count =
        if flooded.is_some() { step.shared.any_scale(50..GREATEST_FLOOD) } else { 1 + step.shared.below(12) };
    let messages = Vec::from_iter((0..count).map(|_| Message {
        from: step.any_rank(),
        to: flooded.unwrap_or_else(|| step.any_rank()),
        tag: tag(step),
        len: if flooded.is_some() { step.length() % (20 << 10) } else { step.length() },
        key: step.shared.key(),
    }));
    let me = step.team.rank();
    let mut inbox = Inbox {
        pending: messages.iter().copied().filter(|message| message.to == me).collect(),
        ends_with_barrier: step.shared.one_in(3),
    };
    match style {
        1 | 2 => in_turn(step, &messages, &mut inbox)?,
        3 | 4 => sends_first(step, &messages, &mut inbox)?,
        _ => receives_first(step, &messages, &inbox.pending)?,
    }
    if inbox.ends_with_barrier { step.team.barrier() } else { Ok(()) }
}

/// One of the step's three tags. No two steps share one, and all 32 bits are used.
fn tag(step: &mut Step<'_>) -> u32 {
    ((3 * step.number + step.shared.below(3)) as u32).wrapping_mul(0x9e37_79b1)
}

/// The messages that this rank has yet to receive, in the order in which each sender sends them.
struct Inbox {
    pending: Vec<Message>,
    /// Without one, a receive of any tag from any rank could take a message of a later step.
    ends_with_barrier: bool,
}

impl Inbox {
    /// Makes receives that could match `wanted`, until one has.
    fn receive_until(&mut self, step: &mut Step<'_>, wanted: &Message) -> Result<()> {
        while self.pending.contains(wanted) {
            let from = (!step.own.one_in(3)).then_some(wanted.from);
            let takes_any_tag = step.own.one_in(3) && (from.is_some() || self.ends_with_barrier);
            self.receive(step, from, (!takes_any_tag).then_some(wanted.tag))?;
        }
        Ok(())
    }

    fn receive(&mut self, step: &mut Step<'_>, from: Option<usize>, tag: Option<u32>) -> Result<()> {
        let team = step.team;
        let matches = |message: &Message| {
            from.is_none_or(|from| from == message.from) && tag.is_none_or(|tag| tag == message.tag)
        };
        let lengths = self.pending.iter().filter(|message| matches(message)).map(|message| message.len);
        let longest = lengths.max().unwrap_or(0);
        let mut take = |source: usize, found_tag: u32, len: usize| {
            let first = self.pending.iter().position(|message| message.from == source && matches(message));
            let first = first.unwrap_or_else(|| panic!("rank {source} sent nothing for {from:?}, {tag:?}"));
            let message = self.pending.remove(first);
            assert_eq!((found_tag, len), (message.tag, message.len), "the tag and length of {message:?}");
            message
        };
        let (data, status): (Vec<u8>, Status) = match step.own.below(10) {
            0 => team.recv_vec(from, tag)?,
            1 => {
                let (bytes, status) = team.recv_bytes(from, tag)?;
                (bytes.read()?.into(), status)
            }
            way @ 2..5 => {
                let seen = match way {
                    2 => poll(|| team.try_probe::<u8>(from, tag))?,
                    _ => team.probe::<u8>(from, tag)?,
                };
                let message = take(seen.source, seen.tag, seen.len);
                let room = if way == 4 { step.own.below(seen.len + 1) } else { seen.len };
                let mut buffer = step.blank(room);
                match team.recv(&mut buffer[..], seen.source, seen.tag) {
                    Err(Error::Truncated { message_bytes, .. }) if room < seen.len => {
                        assert_eq!(message_bytes, seen.len, "the length in Truncated");
                    }
                    received => {
                        assert_eq!(received?.len, seen.len, "the length after a probe");
                        assert_same(&buffer, &message.data(), format_args!("a probe of {message:?}"));
                    }
                }
                return Ok(());
            }
            _ => {
                let mut buffer = step.blank(longest);
                let status = team.recv(&mut buffer[..], from, tag)?;
                (buffer[..status.len].into(), status)
            }
        };
        let message = take(status.source, status.tag, status.len);
        assert_same(&data, &message.data(), format_args!("a receive of {message:?}"));
        Ok(())
    }
}

/// Calls `test` until it gives something.
pub(super) fn poll<T>(mut test: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    loop {
        match test()? {
            Some(found) => return Ok(found),
            None => thread::sleep(Duration::from_micros(20)),
        }
    }
}

/// Blocking calls in the order of the list, so that no send waits for a receive that cannot come.
fn in_turn(step: &mut Step<'_>, messages: &[Message], inbox: &mut Inbox) -> Result<()> {
    let team = step.team;
    for message in messages {
        if message.from == team.rank() && step.own.one_in(8) {
            team.send_bytes(&Bytes::from(message.data()), message.to, message.tag)?;
        } else if message.from == team.rank() {
            team.send(&step.buffer(&message.data())[..], message.to, message.tag)?;
        }
        inbox.receive_until(step, message)?;
    }
    Ok(())
}

fn outgoing<'a>(step: &mut Step<'_>, messages: &'a [Message]) -> Vec<(&'a Message, Buffer)> {
    let mine = messages.iter().filter(|message| message.from == step.team.rank());
    mine.map(|message| (message, Buffer::new(&message.data(), 1, &mut step.own))).collect()
}

/// Starts every send, and then receives in any order.
fn sends_first(step: &mut Step<'_>, messages: &[Message], inbox: &mut Inbox) -> Result<()> {
    let (team, outgoing, mut order) = (step.team, outgoing(step, messages), inbox.pending.clone());
    step.own.shuffle(&mut order);
    team.scope(|scope| {
        for (message, data) in &outgoing {
            scope.send(&data[..], message.to, message.tag)?;
        }
        step.dawdle();
        order.iter().try_for_each(|message| inbox.receive_until(step, message))
    })
}

/// Starts every receive, then every send, and waits in any order.
fn receives_first(step: &mut Step<'_>, messages: &[Message], incoming: &[Message]) -> Result<()> {
    let (team, outgoing) = (step.team, outgoing(step, messages));
    let mut buffers = Vec::from_iter(incoming.iter().map(|message| step.blank(message.len)));
    team.scope(|scope| {
        let mut requests = Vec::new();
        for (message, buffer) in incoming.iter().zip(&mut buffers) {
            requests.push(scope.recv(
                &mut buffer[..],
                message.from,
                step.own.one_in(2).then_some(message.tag),
            )?);
        }
        for (message, data) in &outgoing {
            scope.send(&data[..], message.to, message.tag)?;
        }
        step.dawdle();
        let mut expected = incoming.to_vec();
        // What is left when this ends early is for the scope to complete.
        while !requests.is_empty() && !step.own.one_in(8) {
            let index = step.own.below(requests.len());
            let (index, received) = match step.own.below(3) {
                0 => scope.wait_any(&mut requests)?.expect("there are requests"),
                way => {
                    poll(|| Ok((way == 1 || requests[index].test()?).then_some(())))?;
                    (index, requests.remove(index).wait()?)
                }
            };
            let message = expected.remove(index);
            assert_eq!((received.source, received.tag), (message.from, message.tag), "{message:?}");
            assert_same(received.data, &message.data(), format_args!("a wait for {message:?}"));
        }
        Ok(())
    })?;
    for (message, buffer) in incoming.iter().zip(&buffers) {
        assert_same(buffer, &message.data(), format_args!("a scope with {message:?}"));
    }
    Ok(())
}

/// Every rank sends to the one that is a fixed distance further round.
fn shift(step: &mut Step<'_>) -> Result<()> {
    let (me, size) = (step.team.rank(), step.team.size());
    let (distance, len, key) = (step.any_rank(), step.length(), step.shared.key());
    let (to, from) = ((me + distance) % size, (me + size - distance) % size);
    let (data, mut into) = (step.buffer(&pattern(&[key, me], len)), step.blank(len));
    let tag = tag(step);
    let status =
        step.team.send_recv(&data[..], to, &mut into[..], step.own.one_in(2).then_some(from), tag)?;
    assert_eq!((status.source, status.len), (from, len), "the source and length after send_recv");
    assert_same(&into, &pattern(&[key, from], len), "send_recv");
    Ok(())
}
