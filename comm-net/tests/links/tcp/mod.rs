//! The TCP link.

mod guards;
mod heartbeat;
mod networks;
mod process;

use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::{env, thread};

use comm_core::internal::Loss;

use crate::rig::{Kind, Rank};

fn on_loopback() -> Kind {
    Kind::new(comm_net::internal::open_tcp).with("UNICOMM_INTERFACE", "127.0.0.1")
}

conformance!(Some(super::on_loopback()));

/// Where a link that is [`on_loopback`] listens. Its endpoint address ends with the port and one more byte.
fn address_of(rank: &Rank) -> SocketAddr {
    let [.., low, high, _] = rank.link.address()[..] else { panic!("the address is too short") };
    SocketAddr::from(([127, 0, 0, 1], u16::from_le_bytes([low, high])))
}

#[track_caller]
fn why_unreachable(rank: &Rank, peer: usize) -> &str {
    match rank.loss(peer) {
        Some(Loss::Unreachable(why) | Loss::Refused(why)) => why,
        other => panic!("{other:?}"),
    }
}

/// Runs the calling test again in a process of its own, behind `wrapper`. Says whether this is that process.
fn is_alone(wrapper: &[&str]) -> bool {
    const MARKER: &str = "UNICOMM_TEST_ALONE";
    if env::var_os(MARKER).is_some() {
        return true;
    }
    let mut command = Command::new("env");
    command
        .args(wrapper)
        .arg(env::current_exe().unwrap())
        .args(["--exact", thread::current().name().unwrap()]);
    let output = command.env(MARKER, "1").stdin(Stdio::null()).output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.contains(" 1 passed"), "{}: {text}", output.status);
    false
}
