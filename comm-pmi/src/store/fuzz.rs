//! Any bytes to the store's server from its ranks, and to a rank from the server.

use std::io::Write;
use std::os::unix::net::UnixStream;

use comm_core::internal::{Bootstrap, Settings};
use comm_fuzz::{Input, Part, Seed};

use super::frame::{Broken, Failure, Message, Reader};
use super::values::push_field;
use super::{Client, Identity, Server, Values};
use crate::fuzz::socket_with;

const SIZE: usize = 2;

fn batch() -> Vec<u8> {
    let mut values = Values::new(1, SIZE);
    values.put("key", b"value").unwrap();
    values.take_batch()
}

/// The ranks take turns to send a piece. Whatever they send, all that the server says is well formed.
pub(crate) fn requests() -> Part {
    fn body(mut input: Input<'_>) -> bool {
        let (piece, mut server) = (1 + input.below(4096), Server::new(SIZE));
        let mut ranks = [0, 1].map(|rank| {
            let (own, served) = UnixStream::pair().unwrap();
            server.attach(rank, served.into(), rank == 0);
            (own, Reader::new(SIZE))
        });
        for (turn, bytes) in input.rest().chunks(piece).take(200).enumerate() {
            // It fails if the rank has been expelled.
            let _ = ranks[turn % SIZE].0.write_all(bytes);
            server.serve(turn % SIZE);
            server.take_abort().into_iter().for_each(|abort| server.pass_on(abort));
            for (socket, reader) in &mut ranks {
                while let Some(said) =
                    reader.next(&*socket).transpose().filter(|said| *said != Err(Broken::Closed))
                {
                    assert!(said.is_ok(), "{said:?}");
                }
            }
        }
        assert!((0..SIZE).filter_map(|rank| server.blamed_by(rank)).all(|blamed| blamed < SIZE));
        let is_accepted = (0..SIZE).all(|rank| server.is_connected(rank));
        (0..SIZE).for_each(|rank| server.lose(rank));
        assert!(server.is_deserted());
        is_accepted
    }
    let fence = Message::Fence(batch()).encode();
    let others =
        [Message::AskWhoIsMissing, Message::GiveUp, Message::Blame(1), Message::GoOnWithout(vec![1])]
            .map(|message| message.encode());
    let seeds = vec![
        Seed::default().numbers(&[fence.len() as u64 - 1]).rest(fence.repeat(4)),
        Seed::default().numbers(&[200]).rest([fence, others.concat()].concat()),
        Seed::default().numbers(&[200]).rest(Message::Abort { status: 3, reason: "why".into() }.encode()),
    ];
    Part { body, seeds }
}

/// A message reads back as it was read, and a fence ends in values or an error.
pub(crate) fn replies() -> Part {
    fn body(input: Input<'_>) -> bool {
        let bytes = input.rest();
        let Ok(Some(first)) = Reader::new(SIZE).next(socket_with(bytes).0) else { return false };
        assert_eq!(Reader::new(SIZE).next(socket_with(&first.encode()).0), Ok(Some(first.clone())));
        // A rank would print that one.
        if !matches!(first, Message::Missing(_)) {
            let ((socket, _server), name) = (socket_with(bytes), "fuzz");
            let identity = Identity {
                name,
                rank: 0,
                size: SIZE,
                job_id: name.into(),
                server: name.into(),
                server_rank: None,
            };
            let outcome = Client::new(socket, identity, &Settings::default()).fence(true);
            assert!(outcome.is_err() || matches!(first, Message::Release(_)));
        }
        true
    }
    let mut collected = Vec::new();
    (0..SIZE).for_each(|_| push_field(&mut collected, &batch()));
    let failures = [Failure::Lost(1), Failure::TimedOut(vec![0, 1]), Failure::Refused("why".into())];
    let messages = failures
        .map(Message::Failed)
        .into_iter()
        .chain([Message::Release(collected), Message::Missing(vec![1])]);
    Part { body, seeds: messages.map(|message| message.encode()).collect() }
}
