//! Any bytes from a PMI server, to a rank that starts, meets the others and reads a value.

use std::collections::HashSet;
use std::io::Read;

use base64::Engine;
use comm_core::Result;
use comm_core::internal::{Bootstrap, Settings};
use comm_fuzz::{Input, Part};

use super::{Connection, Patience, Session, URL_SAFE_NO_PAD, Wire, introduce};
use crate::client::Connected;
use crate::fuzz::socket_with;

const MARK: [u8; 12] = [7; 12];

fn converse(connection: Connection, settings: Settings) -> Result<Vec<u8>> {
    let greeting = introduce(connection, 0, Patience::for_reply(&settings, "the server"))?;
    let (wire, identity) = Wire::start(greeting, MARK)?;
    let slot = Connected::slot(wire);
    let mut session = Session {
        name: "pmi",
        identity,
        slot,
        settings,
        keys: HashSet::new(),
        all_arrived: false,
        kept: None,
    };
    session.put("key", &[1; 30])?;
    session.fence(true)?;
    let value = session.get(0, "key")?;
    Box::new(session).finalize().map(|()| value)
}

/// No reply makes the rank wait, or send anything but whole lines of its own.
pub(crate) fn replies() -> Part {
    fn body(input: Input<'_>) -> bool {
        let bytes = input.rest();
        let (socket, mut server) = socket_with(bytes);
        let outcome = converse(Connection::new(socket, "the server".into()), Settings::default());
        let mut requests = Vec::new();
        // It ends with a reset if the rank has left something unread.
        let _ = server.read_to_end(&mut requests);
        assert!(requests.split_inclusive(|&byte| byte == b'\n').all(|line| line.starts_with(b"cmd=")));
        outcome.is_ok_and(|value| value.len() < bytes.len())
    }
    let value = |bytes: &[u8]| format!("get_result rc=0 value={}", URL_SAFE_NO_PAD.encode(bytes));
    let lines = [
        "initack",
        "set size=2",
        "set rank=1",
        "set debug=0",
        "response_to_init pmi_version=1 rc=0",
        "maxes keylen_max=64 vallen_max=40",
        "my_kvsname kvsname=kvs_1",
        "put_result rc=0",
        "put_result",
        "put_result",
        "barrier_out",
        &value(&MARK),
        &value(b"\x04\0\0\0\0\0\0\0ab"),
        &value(b"cd"),
        "finalize_ack",
    ];
    Part { body, seeds: vec![lines.map(|line| format!("cmd={line}\n")).concat().into()] }
}
