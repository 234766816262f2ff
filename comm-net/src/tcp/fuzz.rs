//! Any bytes on a connection, cut up in any way, and any bytes as a peer's endpoint address.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::ptr::NonNull;

use comm_backend::tcp::{Events, Source};
use comm_core::internal::{Head, LONGEST_BODY, Loss, Sink};
use comm_fuzz::{Input, Part, Seed};

use super::address::EndpointAddress;
use super::frame::{self, HEADER};
use super::interfaces::{Interface, Standing};
use super::receiving::{End, Inbox, Stage};
use super::socket::Socket;

/// The sink refuses longer bodies.
const LONGEST_TAKEN: usize = 40 << 10;

type Frames = Vec<(Head, Vec<u8>)>;

#[derive(Default)]
struct Collector {
    arriving: Option<(Head, Vec<u8>)>,
    landed: Frames,
}

impl Sink for Collector {
    fn place(&mut self, _: usize, head: &Head, len: usize) -> Option<NonNull<u8>> {
        assert!(self.arriving.is_none() && len <= LONGEST_BODY);
        self.arriving = (len <= LONGEST_TAKEN).then(|| (*head, vec![0; len]));
        NonNull::new(self.arriving.as_mut()?.1.as_mut_ptr())
    }

    fn landed(&mut self, _: usize) {
        self.landed.push(self.arriving.take().expect("a frame lands after it is placed"));
    }

    fn done(&mut self, _: u64) {}

    fn lost(&mut self, _: usize, _: Loss) {}
}

/// The whole frames of a stream that is all there, and whether a bad one ends them.
fn expected(mut bytes: &[u8]) -> (Frames, bool) {
    let mut frames = Vec::new();
    while let Some((header, rest)) = bytes.split_first_chunk::<HEADER>() {
        let len = u32::from_le_bytes(header[48..52].try_into().unwrap()) as usize;
        if &header[52..] != b"uni1" || len > LONGEST_TAKEN {
            return (frames, true);
        }
        let Some((body, rest)) = rest.split_at_checked(len) else { break };
        let head = std::array::from_fn(|word| u64::from_le_bytes(header.as_chunks().0[word]));
        frames.push((head, body.to_vec()));
        bytes = rest;
    }
    (frames, false)
}

pub(crate) fn stream() -> Part {
    fn body(mut input: Input<'_>) -> bool {
        let pieces = [(); 3].map(|()| 1 + input.below(32 << 10));
        // Zeros at the end let a short input have a long body. A body may be given up after any piece.
        let (zeros, diverted_after) = (input.below(LONGEST_TAKEN), input.below(256));
        let bytes = [input.rest(), &vec![0; zeros]].concat();
        let (mut peer, own) = UnixStream::pair().unwrap();
        own.set_nonblocking(true).unwrap();
        let socket = Socket::new(Events::new().unwrap().watch(own.into(), Source::Peer(0)).unwrap());
        let (mut inbox, mut stage, mut sink) = (Inbox::new(), Stage::new(), Collector::default());
        let (mut rest, mut is_cut_off, mut diverted) = (&bytes[..], false, None);
        for turn in 1.. {
            let len = if turn < 64 { pieces[turn % 3] } else { 32 << 10 };
            peer.write_all(rest.split_off(..len.min(rest.len())).unwrap()).unwrap();
            match inbox.read(&socket, 0, &mut stage, &mut sink) {
                Ok(_) => {}
                Err(End::BadFrame(_)) => is_cut_off = true,
                Err(End::Closed | End::Failed(_)) => panic!("the connection is open"),
            }
            if let Some((_, body)) = sink.arriving.as_mut().filter(|_| turn == diverted_after) {
                inbox.divert();
                (*body, diverted) = (Vec::new(), Some(sink.landed.len()));
            }
            if is_cut_off || rest.is_empty() {
                break;
            }
        }
        let (mut frames, is_bad) = expected(&bytes);
        diverted.and_then(|index| frames.get_mut(index)).into_iter().for_each(|frame| frame.1.clear());
        assert!(sink.landed == frames && is_cut_off == is_bad);
        !is_bad && !frames.is_empty()
    }
    let header = |len| frame::encode(&[1, 2, 3, 4, 5, 6], len);
    let short = [&header(0)[..], &header(5), b"hello", &header(1), b"!"].concat();
    let seeds = vec![
        Seed::default().numbers(&[6, 60, 2, 0, 0]).rest(&short),
        Seed::default().numbers(&[0, 57, 0, 0, 2]).rest(&short),
        Seed::default().numbers(&[20_000, 70, 30_000, 39_000, 0]).rest(header(39_000)),
    ];
    Part { body, seeds }
}

pub(crate) fn endpoint() -> Part {
    fn body(input: Input<'_>) -> bool {
        let Some(endpoint) = EndpointAddress::decode(input.rest()) else { return false };
        assert_eq!(
            format!("{:?}", EndpointAddress::decode(&endpoint.encode())),
            format!("{:?}", Some(&endpoint))
        );
        let own = [Interface { name: "eth".into(), ip: [10, 0, 0, 1].into(), bits: 8, scope: 0 }];
        for (stack, scopes) in [(None, &[][..]), (Some(1), &[2]), (Some(2), &[2])] {
            let ways = endpoint.ways(stack, &own, scopes);
            assert_eq!(ways.to_try.len() + ways.hopeless.len(), endpoint.addresses.len());
        }
        true
    }
    let addresses = [
        ("10.0.0.1:7", Standing::Ordinary),
        ("[fe80::2]:7", Standing::LinkLocal),
        ("127.0.0.1:7", Standing::Loopback),
    ];
    let addresses = addresses.map(|(text, standing)| (text.parse().unwrap(), standing, 8)).into();
    Part {
        body,
        seeds: vec![
            EndpointAddress {
                name: [3; 16],
                stack: Some(1),
                probe_interval: 9,
                is_named: false,
                closed_port: 9,
                addresses,
            }
            .encode(),
        ],
    }
}
