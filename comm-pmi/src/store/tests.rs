//! Both ends of the store meet a peer that breaks the protocol.

use std::io::Write;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use comm_core::Error;
use comm_core::internal::{Bootstrap, Settings};

use super::frame::{Message, Reader};
use super::*;

/// Rank 0 of 2, and the far end of its connection.
fn client(timeout: Duration) -> (Client, UnixStream) {
    let (near, far) = UnixStream::pair().unwrap();
    let (job_id, server) = ("job".into(), "the server".into());
    let identity = Identity { name: "test", rank: 0, size: 2, job_id, server, server_rank: None };
    (Client::new(near.into(), identity, &Settings { timeout: Some(timeout), ..Settings::default() }), far)
}

fn bad_frames() -> Vec<(Vec<u8>, &'static str)> {
    vec![
        (b"HTTP/1.1 400 Bad Request\r\n".to_vec(), "unknown kind"),
        (vec![7, 255, 255, 255, 255], "4294967295 bytes, above the limit"),
        (vec![9, 3, 0, 0, 0, 1, 0, 0], "malformed"),
        (Message::Blame(2).encode(), "malformed"),
    ]
}

#[test]
fn a_bad_reply_is_an_error_that_says_what_came() {
    let mut replies = bad_frames();
    replies.push((Message::Release(u64::MAX.to_le_bytes().to_vec()).encode(), "malformed values"));
    replies.push((Message::Release(vec![0; 17]).encode(), "malformed values"));
    replies.push((Message::GiveUp.encode(), "out of turn"));
    for (reply, expected) in replies {
        let (mut client, mut server) = client(Duration::from_secs(30));
        server.write_all(&reply).unwrap();
        let error = client.fence(true).unwrap_err();
        assert!(matches!(error, Error::Startup { .. }) && error.to_string().contains(expected), "{error}");
    }
}

#[test]
fn a_server_that_has_gone_or_is_silent_is_an_error() {
    let (mut orphan, _) = client(Duration::from_secs(30));
    assert!(orphan.fence(true).unwrap_err().to_string().contains("lost the server"));
    let (mut ignored, _server) = client(Duration::from_millis(10));
    ignored.put("more than a socket holds", &vec![0; 4 << 20]).unwrap();
    assert!(matches!(ignored.fence(true), Err(Error::Timeout { .. })));
}

#[test]
fn a_bad_request_fails_the_job_and_names_its_sender() {
    let mut requests = bad_frames();
    requests.push((Message::Fence(Vec::new()).encode().repeat(2), "out of turn"));
    for (request, expected) in requests {
        let (mut server, (mut client, connection)) = (Server::new(2), client(Duration::from_secs(30)));
        let (mut sender, other) = UnixStream::pair().unwrap();
        server.attach(0, connection.into(), false);
        server.attach(1, other.into(), false);
        sender.write_all(&request).unwrap();
        server.serve(1);
        let message = client.fence(true).unwrap_err().to_string();
        assert!(message.starts_with("rank 1 sent") && message.contains(expected), "{message}");
    }
}

#[test]
fn messages_survive_any_division_of_the_stream() {
    let lengths = [0, 1, 65535, 65536, 65537, 131072];
    let messages = lengths.map(|len| Message::Fence((0..len).map(|at| (at % 251) as u8).collect()));
    let stream = messages.each_ref().map(Message::encode).concat();
    for piece in [7, 4099, 65541] {
        let ((mut near, far), mut reader, mut read) =
            (UnixStream::pair().unwrap(), Reader::new(1), Vec::new());
        for bytes in stream.chunks(piece) {
            near.write_all(bytes).unwrap();
            read.extend(std::iter::from_fn(|| reader.next(&far).unwrap()));
        }
        assert!(read == messages);
    }
}

#[test]
fn lists_of_ranks_stay_short() {
    assert_eq!(describe_ranks(&[3]), "rank 3");
    assert_eq!(describe_ranks(&[0, 1, 4, 5, 6, 9]), "ranks 0, 1, 4-6, 9");
    assert!(describe_ranks(&Vec::from_iter((0..2000).step_by(2))).ends_with("62 and 968 more"));
}
