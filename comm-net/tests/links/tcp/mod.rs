//! The TCP link.

use crate::rig::Kind;

fn on_loopback() -> Kind {
    Kind::new(comm_net::open_tcp).with("UNICOMM_INTERFACE", "127.0.0.1")
}

conformance!(Some(super::on_loopback()));
