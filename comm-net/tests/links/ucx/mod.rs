//! The UCX link, over TCP on the loopback interface.
//!
//! `CLUSTER_TEST_UCX` names the prefix of an installation to use, and makes a missing library a failure.

mod native;
mod process;
mod stalled;

use std::io::{self, Write};
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use comm_backend::ReadSettings;
use comm_core::Error;
use comm_core::internal::{LONGEST_BODY, Loss, Origin, Settings};
use comm_net::internal::{open_ucx_with, require_ucx, survey_ucx};

use crate::rig::{Frame, Kind, Opener, drive, pass};

const LOOPBACK: (&str, &str) = ("NET_DEVICES", "lo");

fn kind_with(open: Opener) -> Option<Kind> {
    let prefix = env::var("CLUSTER_TEST_UCX").ok();
    let own = prefix.as_ref().map(|prefix| format!("{prefix}/lib/libucp.so.0"));
    let library = own.filter(|path| Path::new(path).is_file()).unwrap_or_default();
    let mut settings = Settings::default();
    settings.set("UNICOMM_LIBUCP", &library, Origin::Code).unwrap();
    match (survey_ucx(&settings).path, prefix) {
        (Some(path), Some(prefix)) => assert!(path.starts_with(Path::new(&prefix).canonicalize().unwrap())),
        (None, Some(_)) => require_ucx(&settings).unwrap(),
        (Some(_), None) => {}
        (None, None) => {
            assert!(env::var_os("UNICOMM_TEST_NO_SKIP").is_none(), "UCX is not installed");
            // This goes past the harness, which hides what a passing test prints.
            _ = writeln!(io::stderr(), "skipped: UCX is not installed");
            return None;
        }
    }
    Some(Kind::new(open).with("UNICOMM_LIBUCP", &library))
}

fn kind() -> Option<Kind> {
    kind_with(|wire_up| open_ucx_with(wire_up, &[LOOPBACK]))
}

conformance!(super::kind());

#[test]
fn frames_keep_their_order_when_protocols_alternate() {
    let Some(kind) = kind_with(|wire_up| open_ucx_with(wire_up, &[LOOPBACK, ("RNDV_THRESH", "600")])) else {
        return;
    };
    let frames =
        || (0..400).map(|number| Frame::numbered(number, [700, 0, 70_000, 8, 2000][number as usize % 5]));
    let mut ranks = kind.ranks::<2>();
    pass(&mut ranks, 1, 0);
    frames().for_each(|frame| _ = ranks[0].send(1, frame));
    drive(&mut ranks, |ranks| ranks[1].from(0).len() == 400 && ranks[0].has_sent_all());
    assert_eq!(ranks[1].from(0), frames().collect::<Vec<_>>());
}

#[test]
fn a_body_that_is_too_long_is_refused_before_it_is_placed() {
    let Some(kind) = kind() else { return };
    let mut ranks = kind.ranks::<3>();
    ranks[1].send(0, Frame::numbered(0, LONGEST_BODY + 1));
    drive(&mut ranks, |ranks| ranks[0].loss(1).is_some() && ranks[1].loss(0).is_some());
    assert!(matches!(ranks[0].loss(1), Some(Loss::Broken(text)) if text.contains("16777217 bytes")));
    assert!(ranks[0].record.arriving.is_empty() && ranks[0].from(1).is_empty());
    pass(&mut ranks, 2, 0);
}

#[test]
fn a_peer_that_was_never_reached_is_reported_with_the_devices() {
    let Some(kind) = kind() else { return };
    let mut ranks = Vec::from(kind.ranks::<2>());
    ranks.pop();
    let token = ranks[0].send(1, Frame::numbered(0, 1 << 20));
    assert!(ranks[0].link.recall(1, token));
    drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    assert!(matches!(ranks[0].loss(1), Some(Loss::Unreachable(text)) if text.contains("tcp/lo (127.0.0.1)")));
}

#[test]
fn an_address_that_is_not_the_peers_is_refused() {
    let Some(kind) = kind() else { return };
    let mut other_job = kind.clone();
    other_job.secret[0] ^= 1;
    let (mut link, address) = (kind.open(0, 2).unwrap(), kind.open(1, 2).unwrap().address());
    for bad in [
        Vec::new(),
        address[..address.len() - 1].to_vec(),
        link.address(),
        other_job.open(1, 2).unwrap().address(),
    ] {
        let error = link.start(vec![link.address(), bad].into()).unwrap_err();
        assert!(error.to_string().contains("address of rank 1"), "{error}");
    }
    link.start(vec![link.address(), address].into()).unwrap();
}

#[test]
fn an_idle_link_lets_its_rank_sleep() {
    let Some(kind) = kind() else { return };
    let mut ranks = kind.ranks::<2>();
    pass(&mut ranks, 0, 1);
    crate::rig::drive_for(&mut ranks, Duration::from_millis(50));
    for rank in &mut ranks {
        assert!((0..100).any(|_| !rank.poll() && rank.link.rest() >= Duration::from_secs(1)));
    }
}

#[test]
fn closing_waits_for_a_stopped_peer_until_the_timeout() {
    let Some(kind) = kind() else { return };
    let mut ranks = kind.with("UNICOMM_TIMEOUT", "500ms").ranks::<2>();
    pass(&mut ranks, 0, 1);
    let [first, _silent] = ranks;
    let error = thread::spawn(|| first.link.close()).join().unwrap().unwrap_err();
    assert!(matches!(&error, Error::Timeout { missing, .. } if missing == &[1]), "{error}");
}

#[test]
fn an_absent_library_or_device_is_an_error_that_names_it() {
    let Some(kind) =
        kind_with(|wire_up| open_ucx_with(wire_up, &[("NET_DEVICES", "absent0"), ("TLS", "tcp")]))
    else {
        return;
    };
    let error = kind.open(0, 2).err().unwrap();
    assert!(matches!(error, Error::Backend { .. }) && error.to_string().contains("absent0"), "{error}");
    let error = kind.with("UNICOMM_LIBUCP", "/nowhere/libucp.so").open(0, 2).err().unwrap();
    assert!(matches!(error, Error::Library { .. }) && error.to_string().contains("/nowhere/"), "{error}");
}

#[test]
fn a_peer_may_go_at_any_moment_of_connecting() {
    let Some(kind) = kind() else { return };
    for (senders, polls) in
        [&[0][..], &[1], &[0, 1]].into_iter().flat_map(|senders| (0..12).map(move |polls| (senders, polls)))
    {
        let mut ranks = Vec::from(kind.ranks::<2>());
        senders.iter().for_each(|&from| _ = ranks[from].send(1 - from, Frame::numbered(0, 8)));
        for step in 0..polls {
            // UCX's own thread accepts connections.
            thread::sleep(Duration::from_micros(300));
            ranks[step % 2].poll();
        }
        ranks.pop();
        if ranks[0].loss(1).is_none() {
            ranks[0].send(1, Frame::numbered(1, 8));
        }
        drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    }
}
