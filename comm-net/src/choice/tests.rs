//! The choice, on machines that are made of fake sysfs trees.

use std::fs;

use comm_backend::ReadSettings;
use comm_core::internal::{Origin, Settings};
use tempfile::TempDir;

use super::*;

const UP: &str = "4: ACTIVE\n";

fn sysfs(files: &[(&str, &str)]) -> TempDir {
    let root = tempfile::tempdir().unwrap();
    for (path, text) in files {
        let path = root.path().join("class").join(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    root
}

fn names(names: &[&str]) -> Vec<String> {
    names.iter().map(|&name| name.to_owned()).collect()
}

fn settings(library: &str) -> Settings {
    let mut settings = Settings::default();
    settings.set("UNICOMM_LIBUCP", library, Origin::Code).unwrap();
    settings.set("UNICOMM_INTERFACE", "lo", Origin::Code).unwrap();
    settings
}

fn finding(files: &[(&str, &str)], library: &str) -> Finding {
    let wire_up = WireUp { rank: 0, size: 2, secret: &[3; 32], settings: &settings(library) };
    probe(sysfs(files).path(), &wire_up, &[("NET_DEVICES", "lo")]).0
}

#[test]
fn only_hardware_with_an_active_port_is_a_fast_card() {
    let root = sysfs(&[
        ("infiniband/mlx5_0/ports/1/state", "1: DOWN\n"),
        ("infiniband/mlx5_0/ports/2/state", UP),
        ("infiniband/mlx5_1/ports/1/state", "2: INIT\n"),
        ("infiniband/mlx5_2/node_type", "1: CA\n"),
        ("infiniband/rdmap0s6/ports/1/state", UP),
        ("infiniband/rxe0/ports/1/state", UP),
        ("infiniband/siw0/ports/1/state", UP),
        ("infiniband/soft/ports/1/state", UP),
        ("infiniband/soft/parent", "eth0\n"),
        ("cxi/cxi0/dev", "234:0\n"),
    ]);
    assert_eq!(
        Cards::under(root.path()),
        Cards { rdma: names(&["mlx5_0", "rdmap0s6"]), other: names(&["cxi0"]) }
    );
}

#[test]
fn ucx_is_looked_for_only_where_it_could_use_a_card() {
    let absent = "/nowhere/libucp.so.0";
    assert_eq!(finding(&[], absent), Finding::NoCard);
    assert_eq!(finding(&[("infiniband/mlx5_0/ports/1/state", "1: DOWN\n")], absent), Finding::NoCard);
    let slingshot = finding(&[("cxi/cxi0/dev", "")], absent);
    assert_eq!(slingshot, Finding::Unusable("cxi0: UCX has no transport for Slingshot".to_owned()));

    let card = [("infiniband/fake_0/ports/1/state", UP)];
    let cause = if cfg!(feature = "ucx") { absent } else { "feature `ucx`" };
    let found = finding(&card, absent);
    assert!(
        matches!(&found, Finding::Unusable(text) if text.starts_with("fake_0: ") && text.contains(cause))
    );
    // An installed UCX starts, and does not have that card.
    let cause =
        if crate::ucx::require_ucx(&settings("")).is_ok() { "offers only tcp/lo;" } else { "fake_0: " };
    let found = finding(&card, "");
    assert!(matches!(&found, Finding::Unusable(text) if text.contains(cause)), "{found:?}");
}

#[test]
fn a_card_is_fast_only_if_ucx_has_a_transport_on_it() {
    let cards = names(&["mlx5_0", "mlx5_1", "rdmap0s6"]);
    let resources =
        names(&["tcp/ib0", "rc_mlx5/mlx5_0:1", "dc_mlx5/mlx5_0:1", "srd/rdmap0s6:1", "rc_verbs/mlx5_10:1"]);
    assert_eq!(driven(&cards, &resources).unwrap(), "mlx5_0, rdmap0s6");
    assert!(driven(&cards, &names(&["tcp/ib0", "tcp/mlx5_0", "ud_verbs/rxe0:1"])).is_err());
}

#[test]
fn ucx_is_taken_only_if_all_have_it_and_an_unused_card_is_named() {
    let fast = || Finding::Fast("mlx5_0".to_owned());
    let unusable = || Finding::Unusable("hfi1_0: no library".to_owned());
    let wire_up = WireUp { rank: 0, size: 2, secret: &[3; 32], settings: &settings("") };
    for (mine, theirs, expected, warning) in [
        (fast(), fast(), LinkChoice::Ucx, None),
        (Finding::NoCard, Finding::NoCard, LinkChoice::Tcp, None),
        (fast(), Finding::NoCard, LinkChoice::Tcp, Some("rank 0 has mlx5_0, but rank 1 has no")),
        (Finding::NoCard, fast(), LinkChoice::Tcp, Some("rank 1 has mlx5_0, but rank 0 has no")),
        (fast(), unusable(), LinkChoice::Tcp, Some("rank 1 cannot use hfi1_0: no library")),
        (unusable(), Finding::NoCard, LinkChoice::Tcp, Some("rank 0 cannot use hfi1_0: no library")),
    ] {
        // Any link can stand for the one that the probe opened. Its address tells it from a new one.
        let probed = (mine == fast()).then(|| open_tcp(&wire_up).unwrap());
        let address = probed.as_ref().map(|link| link.address());
        let (link, decision) = follow(&wire_up, Decision::of(&[mine, theirs]), probed).unwrap();
        assert_eq!((decision.link, Some(link.address()) == address), (expected, expected == LinkChoice::Ucx));
        assert_eq!(decision.warning.is_some(), warning.is_some());
        assert!(decision.warning.unwrap_or_default().contains(warning.unwrap_or_default()));
    }
}
