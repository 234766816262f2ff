//! Strangers, bad frames, bad settings, and peers that are absent or slow.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use comm_backend::tcp::{Answer, Claim, Credentials, Greeting, Verdict};
use comm_core::Error;
use comm_core::internal::{LONGEST_BODY, Loss};

use super::{address_of, on_loopback, why_unreachable};
use crate::rig::{Frame, Rank, drive, drive_for, pass, start};

fn call(rank: &Rank) -> TcpStream {
    let stream = TcpStream::connect(address_of(rank)).unwrap();
    stream.set_nonblocking(true).and(stream.set_nodelay(true)).unwrap();
    stream
}

fn receive<const N: usize>(ranks: &mut [Rank], mut stream: &TcpStream) -> [u8; N] {
    let mut bytes = [0; N];
    drive(ranks, |_| stream.peek(&mut bytes).is_ok_and(|len| len == N));
    stream.read_exact(&mut bytes).map(|()| bytes).unwrap()
}

fn is_hung_up(mut stream: &TcpStream) -> bool {
    !stream.read_to_end(&mut Vec::new()).is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
}

/// Shakes hands with the first of `ranks`, knowing the secret.
fn call_as(ranks: &mut [Rank], rank: usize, size: usize) -> (TcpStream, Option<Verdict>) {
    // An endpoint address begins with the 20 bytes that name its link.
    let credentials = Credentials::new(&ranks[0].link.address()[..20], &on_loopback().secret);
    let mut stream = call(&ranks[0]);
    let greeting: Greeting = receive(ranks, &stream);
    let signed = credentials.sign(&greeting, Claim { rank, size, is_host: false }).unwrap();
    stream.write_all(&signed).unwrap();
    let answer: Answer = receive(ranks, &stream);
    (stream, credentials.read_answer(&greeting, &signed, &answer))
}

fn header(mark: &[u8; 4], len: usize) -> Vec<u8> {
    [&[0; 48][..], &(len as u32).to_le_bytes(), mark].concat()
}

#[test]
fn strangers_are_dropped_and_disturb_nothing() {
    let mut ranks = on_loopback().with("UNICOMM_LINK_TIMEOUT", "2s").ranks::<2>();
    let frame = [header(b"uni1", 8), vec![1; 8]].concat();
    let strangers = [&b""[..], b"GET / HTTP/1.0\r\n\r\n", &[0; 57], &[0xff; 5000], &frame].map(|garbage| {
        let mut stream = call(&ranks[0]);
        stream.write_all(garbage).map(|()| stream).unwrap()
    });
    drop(call(&ranks[0]));
    pass(&mut ranks, 1, 0);
    drive(&mut ranks, |_| strangers.iter().all(is_hung_up));
    pass(&mut ranks, 0, 1);
    assert_eq!(
        (ranks[0].record.landed.len(), ranks[0].from(1).len(), ranks[0].record.losses.len()),
        (1, 1, 0)
    );
}

#[test]
fn a_crowd_of_silent_strangers_is_bounded_and_keeps_no_peer_out() {
    let mut ranks = on_loopback().ranks::<2>();
    let (mut crowd, since) = (Vec::new(), Instant::now());
    for _ in 0..4 {
        crowd.extend((0..64).map(|_| call(&ranks[0])));
        drive_for(&mut ranks, Duration::from_millis(10));
    }
    pass(&mut ranks, 1, 0);
    // A child that another test is starting holds a copy of each socket for a moment.
    drive(&mut [], |_| crowd.iter().filter(|stream| !is_hung_up(stream)).count() <= 128);
    assert!(since.elapsed() < Duration::from_secs(9), "the peer got in only when the crowd's time was up");
}

#[test]
fn a_peer_that_was_dropped_for_being_slow_calls_again() {
    let mut ranks = on_loopback().with("UNICOMM_LINK_TIMEOUT", "2s").ranks::<2>();
    ranks[1].send(0, Frame::numbered(0, 8));
    drive_for(&mut ranks[1..], Duration::from_millis(50));
    drive_for(&mut ranks[..1], Duration::from_millis(2300));
    drive(&mut ranks, |ranks| !ranks[0].from(1).is_empty());
}

#[test]
fn another_secret_gets_no_frame_through() {
    let mut other = on_loopback();
    other.secret[31] ^= 1;
    let mut ranks = start([on_loopback().open(0, 2).unwrap(), other.open(1, 2).unwrap()]);
    (0..2).for_each(|me| _ = ranks[me].send(1 - me, Frame::numbered(0, 8)));
    drive(&mut ranks, |ranks| (0..2).all(|me| ranks[me].loss(1 - me).is_some()));
    for (me, rank) in ranks.iter().enumerate() {
        assert!(why_unreachable(rank, 1 - me).contains("another secret") && rank.record.landed.is_empty());
    }
}

#[test]
fn a_claim_must_be_of_a_free_rank_of_this_job() {
    let mut ranks = on_loopback().ranks::<2>();
    pass(&mut ranks, 1, 0);
    let other_size = Verdict::OtherSize(2);
    for (rank, size, verdict) in
        [(1, 2, Verdict::Claimed), (0, 2, Verdict::Claimed), (2, 2, other_size), (1, 3, other_size)]
    {
        let (stream, found) = call_as(&mut ranks, rank, size);
        assert_eq!(found, Some(verdict));
        drive(&mut ranks, |_| is_hung_up(&stream));
    }
    pass(&mut ranks, 1, 0);
}

#[test]
fn a_call_that_is_passed_on_is_not_signed() {
    let [first, second] = [0, 1].map(|rank| on_loopback().open(rank, 2).unwrap());
    let (between, mut addresses) =
        (TcpListener::bind("127.0.0.1:0").unwrap(), vec![first.address(), second.address()]);
    let port_at = addresses[0].len() - 3;
    addresses[0][port_at..][..2].copy_from_slice(&between.local_addr().unwrap().port().to_le_bytes());
    let mut ranks = [first, second].map(|link| Rank::new(link, addresses.clone()));
    ranks[1].send(0, Frame::numbered(0, 8));
    let onward = call(&ranks[0]);
    let greeting: Greeting = receive(&mut ranks, &onward);
    between.set_nonblocking(true).unwrap();
    let mut caller = None;
    drive(&mut ranks, |_| between.accept().map(|(stream, _)| caller = Some(stream)).is_ok());
    let mut caller = caller.unwrap();
    caller.write_all(&greeting).unwrap();
    drive(&mut ranks, |ranks| ranks[1].loss(0).is_some());
    assert!(why_unreachable(&ranks[1], 0).contains("forwards"));
    assert_eq!(caller.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_bad_frame_is_refused_before_it_is_placed() {
    for (header, message) in [
        (header(b"uni1", LONGEST_BODY + 1), "16777217 bytes"),
        (header(b"uni1", u32::MAX as usize), "4294967295 bytes"),
        (header(b"junk", 8), "not a frame"),
    ] {
        let mut ranks = on_loopback().ranks::<3>();
        call_as(&mut ranks, 1, 3).0.write_all(&header).unwrap();
        drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
        assert!(matches!(ranks[0].loss(1), Some(Loss::Broken(why)) if why.contains(message)), "{message}");
        assert!(ranks[0].record.arriving.is_empty() && ranks[0].record.landed.is_empty());
        assert_eq!(call_as(&mut ranks, 1, 3).1, Some(Verdict::Over));
        pass(&mut ranks, 2, 0);
    }
}

#[test]
fn frames_may_be_cut_anywhere() {
    let frames = || [3, 0, 70].map(|len| Frame::numbered(0, len));
    let bytes = frames().map(|frame| [header(b"uni1", frame.body.len()), frame.body].concat()).concat();
    for step in [1, 5, 55, 57, 60] {
        let mut ranks = on_loopback().ranks::<2>();
        let mut stream = call_as(&mut ranks, 1, 2).0;
        for piece in bytes.chunks(step) {
            stream.write_all(piece).unwrap();
            ranks[0].poll();
        }
        drop(stream);
        drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
        assert_eq!((ranks[0].from(1), ranks[0].loss(1)), (&frames()[..], Some(&Loss::Closed)));
    }
}

/// To its peers, a rank that is not polled is one that is stopped: only its kernel answers.
#[test]
fn a_stopped_peer_is_no_error_even_with_its_window_full() {
    let mut ranks = on_loopback().with("UNICOMM_LINK_TIMEOUT", "2s").ranks::<4>();
    (1..3).for_each(|peer| pass(&mut ranks, 0, peer));
    // Rank 1 is idle, rank 2 has its window full, and rank 3 has yet to answer a call.
    (2..4).for_each(|peer| _ = ranks[0].send(peer, Frame::numbered(1, LONGEST_BODY)));
    // By then the probes of a full window are further apart than the timeout.
    drive_for(&mut ranks[..1], Duration::from_millis(6000));
    assert_eq!((ranks[0].record.unfinished.len(), ranks[0].record.losses.len()), (2, 0));
    drive(&mut ranks, |ranks| ranks[2].from(0).len() == 2 && ranks[3].from(0).len() == 1);
    pass(&mut ranks, 1, 0);
}

/// Rank 1, for which mute listeners have taken over these ports of rank 0. They are given by their offsets in its
/// endpoint address.
fn behind_mute_listeners(offsets: &[usize]) -> ([Rank; 2], Vec<TcpListener>) {
    let links = [0, 1].map(|rank| on_loopback().with("UNICOMM_LINK_TIMEOUT", "2s").open(rank, 2).unwrap());
    let mut addresses = Vec::from_iter(links.iter().map(|link| link.address()));
    let listeners = Vec::from_iter(offsets.iter().map(|&at| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        addresses[0][at..][..2].copy_from_slice(&listener.local_addr().unwrap().port().to_le_bytes());
        listener
    }));
    let mut ranks = links.map(|link| Rank::new(link, addresses.clone()));
    ranks[1].send(0, Frame::numbered(0, 8));
    (ranks, listeners)
}

#[test]
fn a_mute_listener_is_not_taken_for_a_stopped_peer() {
    let (closed, second, first) = (39, 57, 59);
    let (mut proxied, _proxy) = behind_mute_listeners(&[closed, second, first]);
    let (mut diverted, _diversion) = behind_mute_listeners(&[first]);
    let ([ended, mut bereft], _successor) = behind_mute_listeners(&[first]);
    drop(ended);
    drive(&mut diverted, |diverted| {
        let has_lost = |caller: &mut Rank| !caller.poll() && caller.loss(0).is_some();
        has_lost(&mut proxied[1]) & has_lost(&mut bereft) && !diverted[0].from(1).is_empty()
    });
    for caller in [&proxied[1], &bereft] {
        assert!(why_unreachable(caller, 0).contains("stayed mute for 2s"));
    }
}

#[test]
fn closing_waits_for_a_stopped_peer_only_while_it_is_owed_something() {
    for len in [8, LONGEST_BODY] {
        let mut ranks = on_loopback().with("UNICOMM_TIMEOUT", "500ms").ranks::<2>();
        pass(&mut ranks, 0, 1);
        let token = ranks[0].send(1, Frame::numbered(1, len));
        assert!(ranks[0].link.recall(1, token));
        let [first, _stopped] = ranks;
        match first.link.close() {
            Err(Error::Timeout { missing, .. }) => assert_eq!((len, missing), (LONGEST_BODY, vec![1])),
            closed => assert_eq!((len, closed.unwrap()), (8, ())),
        }
    }
}

#[test]
fn an_interface_that_is_not_there_and_a_foreign_address_are_errors() {
    let error = on_loopback().with("UNICOMM_INTERFACE", "absent0").open(0, 2).err().unwrap().to_string();
    assert!(
        error.starts_with("UNICOMM_INTERFACE: \"absent0\"") && error.contains("lo 127.0.0.1/8"),
        "{error}"
    );
    let mut link = on_loopback().open(0, 2).unwrap();
    let error = link.start(vec![link.address(), b"something else".to_vec()].into()).unwrap_err();
    assert!(error.to_string().contains("rank 1"), "{error}");
}
