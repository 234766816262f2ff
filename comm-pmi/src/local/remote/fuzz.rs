//! Any text as a list of hosts, and any bytes between the launcher and an agent.

use comm_backend::MOST_LOCAL_RANKS;
use comm_fuzz::{Input, Part, Seed};

use super::Hosts;
use super::connection::{Connection, GREETING};
use super::request::Request;
use crate::fuzz::socket_with;

/// Every rank has one host, whose name a shell takes for nothing else.
pub(crate) fn host_list() -> Part {
    fn body(mut input: Input<'_>) -> bool {
        let wanted = Some(input.number() as usize).filter(|&ranks| ranks > 0);
        let Ok(hosts) = Hosts::new(&input.text(), wanted, None) else { return false };
        let mut ranks = Vec::from_iter(hosts.shares.iter().flat_map(|share| share.1.iter().copied()));
        ranks.sort_unstable();
        assert!(
            (1..=MOST_LOCAL_RANKS).contains(&ranks.len())
                && ranks.into_iter().eq(0..wanted.unwrap_or(hosts.ranks()))
        );
        for (name, ranks) in &hosts.shares {
            let is_special = |letter: char| {
                letter.is_whitespace() || letter.is_control() || "'\"`$\\;&|<>(){}*?!#~".contains(letter)
            };
            assert!(!name.is_empty() && !name.starts_with('-') && !name.contains(is_special), "{name:?}");
            assert!(!ranks.is_empty() && ranks.is_sorted());
        }
        true
    }
    let lists = [
        (0, "a:3, b\nc"),
        (5, "a,b:1,a"),
        (3, "me@[fd00::1]:2,fd00::2"),
        (0, "# x\r\nn[01-03,7] slots=2 max_slots=4 user=me\nm 2"),
    ];
    Part { body, seeds: lists.map(|(ranks, list)| Seed::default().numbers(&[ranks]).rest(list)).into() }
}

type Messages = Vec<(u8, u32, Vec<u8>)>;

/// The version and the messages that are read from `pieces`, with a look after each.
fn decode<'a>(pieces: impl Iterator<Item = &'a [u8]>) -> (Option<String>, Messages) {
    let (own, mut agent) = std::os::unix::net::UnixStream::pair().unwrap();
    let mut connection = Connection::new(own.into(), socket_with(&[]).0, &[]).unwrap();
    let (mut version, mut messages) = (None, Vec::new());
    for piece in pieces {
        std::io::Write::write_all(&mut agent, piece).unwrap();
        connection.pump();
        version = version.or_else(|| connection.greeting());
        while let Some(message) = version.as_ref().and_then(|_| connection.next()) {
            messages.push((message.kind as u8, message.number, message.body));
        }
        assert!(connection.banner().chars().count() <= 256);
    }
    (version, messages)
}

/// How the stream is cut up changes nothing.
pub(crate) fn agent_stream() -> Part {
    fn body(mut input: Input<'_>) -> bool {
        let (piece, bytes) = (1 + input.below(300), input.rest());
        let whole = decode([bytes].into_iter());
        assert_eq!(decode(bytes.chunks(piece.max(bytes.len() / 50))), whole);
        !whole.1.is_empty()
    }
    let stream = format!("Welcome\n{GREETING}0.1.0\n\0\x01\0\0\0\x02\0\0\0hi\x09\0\0\0\0\0\0\0\0");
    Part { body, seeds: vec![Seed::default().numbers(&[6]).rest(stream)] }
}

pub(crate) fn order() -> Part {
    fn body(input: Input<'_>) -> bool {
        let Some(bytes) = Request::decode(input.rest()).map(|request| request.encode()) else { return false };
        assert_eq!(Request::decode(&bytes).map(|request| request.encode()), Some(bytes));
        true
    }
    let request = Request {
        placement: crate::local::spawn::Placement { ranks: vec![0, 2], size: 4, job_id: 77 },
        binds: true,
        link_timeout: Some(std::time::Duration::from_secs(60)),
        terminals: vec![Some([24, 80]), None],
        directory: "/tmp".into(),
        program: "app".into(),
        arguments: vec!["--flag".into()],
        variables: vec![("NAME".into(), "value".into())],
    };
    Part { body, seeds: vec![request.encode()] }
}
