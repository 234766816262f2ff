//! Nodes with awkward networks, made of namespaces that have no route out.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use comm_core::internal::{LONGEST_BODY, Loss};

use super::{is_alone, why_unreachable};
use crate::rig::{Frame, Kind, Rank, drive, drive_for, enter, pass, start};

const PATH: &str = "PATH=/usr/sbin:/usr/bin:/sbin:/bin";

/// Whether this process is the one that runs the calling test, with the right to make namespaces.
fn has_networks() -> bool {
    let mut wrapper = vec![PATH, "unshare", "--net"];
    if !rustix::process::getuid().is_root() {
        wrapper.push("--map-root-user");
    }
    let probe =
        Command::new("env").args(&wrapper).args(["ip", "link", "add", "type", "veth"]).output().unwrap();
    if !probe.status.success() {
        let reason = String::from_utf8_lossy(&probe.stderr);
        assert!(env::var_os("UNICOMM_TEST_NO_SKIP").is_none(), "no network namespaces: {reason}");
        let test = thread::current();
        let _ = writeln!(
            io::stderr(),
            "skipped {}: no network namespaces: {}",
            test.name().unwrap(),
            reason.trim()
        );
    }
    probe.status.success() && is_alone(&wrapper)
}

struct Node(File);

impl Node {
    fn new() -> Self {
        // SAFETY: this changes only the thread's network.
        assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
        // Addresses are usable at once. There is no such file without IPv6.
        let _ = fs::write("/proc/sys/net/ipv6/conf/default/accept_dad", "0");
        let node = Self(File::open("/proc/thread-self/ns/net").unwrap());
        node.ip("link set lo up");
        node
    }

    /// Runs commands of `ip`, with semicolons between them.
    fn ip(&self, commands: &str) {
        enter(&self.0);
        for command in commands.split(';') {
            assert!(
                Command::new("ip").args(command.split_whitespace()).status().unwrap().success(),
                "{command}"
            );
        }
    }

    /// Joins two nodes with an interface `name` on each, which has its address, if that is not empty.
    fn cable(&self, name: &str, mine: &str, other: &Self, theirs: &str) {
        let far = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.ip(&format!("link add {name} type veth peer name {name} netns {far}"));
        for (node, address) in [(self, mine), (other, theirs)] {
            if !address.is_empty() {
                node.ip(&format!("address add {address} dev {name}"));
            }
            node.ip(&format!("link set {name} up"));
        }
        // The kernel takes up to a second to see the carrier, and until then drops what is sent.
        for node in [self, other] {
            enter(&node.0);
            let shown = || Command::new("ip").args(["link", "show", name]).output().unwrap().stdout;
            drive(&mut [], |_| String::from_utf8_lossy(&shown()).contains("state UP"));
        }
    }

    fn bridge(&self, name: &str, address: &str) {
        self.ip(&format!(
            "link add {name} type bridge; address add {address} dev {name}; link set {name} up"
        ));
    }

    /// What this node sends to `address` vanishes from now on.
    fn swallow(&self, name: &str, address: &str) {
        self.ip(&format!("neighbour replace {address} dev {name} lladdr 02:00:00:00:00:01"));
    }

    /// The far ends of its open IPv4 connections that it made itself.
    fn called(&self) -> Vec<String> {
        enter(&self.0);
        let table = fs::read_to_string("/proc/thread-self/net/tcp").unwrap();
        let rows =
            table.lines().map(|line| Vec::from_iter(line.split_whitespace())).filter(|row| row[3] == "01");
        let ip =
            |hex: &str| std::net::Ipv4Addr::from(u32::from_str_radix(&hex[..8], 16).unwrap().to_ne_bytes());
        rows.map(|row| ip(row[2]).to_string()).collect()
    }
}

fn automatic() -> Kind {
    Kind::new(comm_net::internal::open_tcp)
}

fn ranks_on<const N: usize>(nodes: [&Node; N], kind: &Kind) -> [Rank; N] {
    let mut ranks = start(std::array::from_fn(|rank| {
        enter(&nodes[rank].0);
        kind.open(rank, N).unwrap()
    }));
    ranks.iter_mut().zip(nodes).for_each(|(rank, node)| rank.network = node.0.try_clone().ok());
    ranks
}

#[test]
fn bridges_and_an_address_that_both_have_are_passed_over() {
    if !has_networks() {
        return;
    }
    let (a, b) = (Node::new(), Node::new());
    for node in [&a, &b] {
        node.bridge("docker0", "172.17.0.1/16");
        node.bridge("private", "192.168.0.1/24");
    }
    // This one does lead to the peer, but is the worse way.
    a.cable("virbr0", "192.168.122.1/24", &b, "192.168.122.2/24");
    a.cable("eth0", "10.0.0.1/24", &b, "10.0.0.2/24");
    let mut ranks = ranks_on([&a, &b, &a], &automatic());
    pass(&mut ranks, 0, 1);
    assert_eq!(a.called(), ["10.0.0.2"]);
    pass(&mut ranks, 1, 2);
    pass(&mut ranks, 2, 0);
}

#[test]
fn an_address_that_leads_to_another_rank_is_passed_over() {
    if !has_networks() {
        return;
    }
    let (a, b, c) = (Node::new(), Node::new(), Node::new());
    b.bridge("private", "192.168.0.2/24");
    a.cable("eth0", "192.168.0.1/24", &c, "192.168.0.2/24");
    a.cable("eth1", "10.0.0.1/24", &b, "10.0.0.2/24");
    for node in [&b, &c] {
        enter(&node.0);
        fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40000 40000").unwrap();
    }
    let mut ranks = Vec::from(ranks_on([&a, &b, &c], &automatic()));
    pass(&mut ranks, 0, 1);
    assert!(ranks[2].record.landed.is_empty());
    pass(&mut ranks, 0, 2);

    b.ip("link delete eth1");
    drop(ranks);
    enter(&b.0);
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40001 40001").unwrap();
    enter(&c.0);
    fs::write("/proc/sys/net/ipv4/ip_local_port_range", "40001 40001").unwrap();
    let mut ranks = ranks_on([&a, &b, &c], &automatic());
    ranks[0].send(1, Frame::numbered(0, 8));
    drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    assert!(why_unreachable(&ranks[0], 1).contains("192.168.0.2:40001: another job or rank listens there"));
}

#[test]
fn ipv6_serves_alone_and_so_does_a_link_local_address() {
    if !has_networks() {
        return;
    }
    for (mine, theirs, interface) in [
        ("fd00::1/64", "fd00::2/64", "auto"),
        ("fd00::1/64", "fd00::2/64", "fd00::/8"),
        ("", "", "auto"),
        ("", "", "eth0"),
    ] {
        let (a, b) = (Node::new(), Node::new());
        a.cable("eth0", mine, &b, theirs);
        let is_ready = |node: &Node| {
            enter(&node.0);
            let table = fs::read_to_string("/proc/thread-self/net/if_inet6").unwrap();
            // Their flags say "permanent", and no longer "tentative".
            table.contains("fe80") && table.lines().all(|line| line.split_whitespace().nth(4) == Some("80"))
        };
        drive(&mut [], |_| is_ready(&a) && is_ready(&b));
        let mut ranks = ranks_on([&a, &b], &automatic().with("UNICOMM_INTERFACE", interface));
        pass(&mut ranks, 1, 0);
        pass(&mut ranks, 0, 1);
    }
}

#[test]
fn the_setting_chooses_among_networks_that_work() {
    if !has_networks() {
        return;
    }
    let (a, b) = (Node::new(), Node::new());
    a.cable("eth0", "10.0.0.1/24", &b, "10.0.0.2/24");
    a.cable("docker0", "10.1.0.1/24", &b, "10.1.0.2/24");
    for setting in ["docker0", "10.1.0.0/16", "absent,dock*,eth0"] {
        let mut ranks = ranks_on([&a, &b], &automatic().with("UNICOMM_INTERFACE", setting));
        pass(&mut ranks, 0, 1);
        assert_eq!(a.called(), ["10.1.0.2"]);
    }
}

#[test]
fn a_black_hole_is_passed_over_or_listed() {
    if !has_networks() {
        return;
    }
    let (a, b) = (Node::new(), Node::new());
    a.cable("eth0", "10.0.0.1/24", &b, "10.0.0.2/24");
    a.cable("eth1", "10.1.0.1/24", &b, "10.1.0.2/24");
    b.bridge("private", "192.168.0.2/24");
    a.swallow("eth0", "10.0.0.2");
    // With no timeout, only trying both at once gets through before the deadline.
    let mut ranks = ranks_on([&a, &b], &automatic().with("UNICOMM_LINK_TIMEOUT", "off"));
    pass(&mut ranks, 0, 1);
    assert_eq!(a.called(), ["10.1.0.2"]);

    a.swallow("eth1", "10.1.0.2");
    let mut ranks = ranks_on([&a, &b], &automatic().with("UNICOMM_LINK_TIMEOUT", "2s"));
    ranks[0].send(1, Frame::numbered(0, 8));
    drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    let why = why_unreachable(&ranks[0], 1);
    for (address, reason) in [
        ("10.0.0.2:", "no answer within 2s"),
        ("10.1.0.2:", "no answer within 2s"),
        ("192.168.0.2:", "unreachable"),
        ("127.0.0.1:", "this node has the same address"),
    ] {
        assert!(why.split(';').any(|item| item.contains(address) && item.contains(reason)), "{why}");
    }
}

#[test]
fn silence_is_noticed_when_idle_when_sending_and_with_the_window_full() {
    if !has_networks() {
        return;
    }
    let (a, b) = (Node::new(), Node::new());
    a.cable("eth0", "10.0.0.1/24", &b, "10.0.0.2/24");
    let mut ranks = ranks_on([&a, &b, &b, &b], &automatic().with("UNICOMM_LINK_TIMEOUT", "2s"));
    (1..4).for_each(|peer| pass(&mut ranks, 0, peer));
    ranks[0].send(3, Frame::numbered(0, LONGEST_BODY));
    drive_for(&mut ranks[..3], Duration::from_millis(300));
    a.swallow("eth0", "10.0.0.2");
    b.swallow("eth0", "10.0.0.1");
    let since = Instant::now();
    ranks[0].send(2, Frame::numbered(0, 8));
    drive(&mut ranks[..3], |ranks| ranks[0].record.losses.len() == 3 && ranks[1].loss(0).is_some());
    for loss in ranks[0].record.losses.values() {
        assert!(
            matches!(loss, Loss::Broken(why) if why.contains("10.0.0.2") && why.contains("silent")),
            "{loss:?}"
        );
    }
    assert!(since.elapsed() < Duration::from_secs(9));
}

#[test]
fn a_peer_whose_data_is_moving_is_never_silent() {
    if !has_networks() {
        return;
    }
    let (a, b) = (Node::new(), Node::new());
    a.cable("eth0", "10.0.0.1/24", &b, "10.0.0.2/24");
    let mut ranks = ranks_on([&a, &b], &automatic().with("UNICOMM_LINK_TIMEOUT", "2s"));
    pass(&mut ranks, 0, 1);
    enter(&a.0);
    let shape = "qdisc add dev eth0 root tbf rate 1mbit burst 16k latency 50ms";
    assert!(Command::new("tc").args(shape.split(' ')).status().unwrap().success());
    // One frame takes longer than the timeout.
    let (since, before) = (Instant::now(), ranks[1].from(0).len());
    ranks[0].send(1, Frame::numbered(0, 320 << 10));
    drive(&mut ranks, |ranks| ranks[1].from(0).len() > before || ranks[1].loss(0).is_some());
    assert_eq!((ranks[0].loss(1), ranks[1].loss(0)), (None, None));
    assert!(since.elapsed() > Duration::from_secs(2), "the network was not slow");
}

/// Rank 0 gives rank 1 up while that is stopped. The reset that it finds when the network is back must not pass for a death.
#[test]
fn a_reset_after_silence_is_no_evidence_of_an_end() {
    if !has_networks() {
        return;
    }
    let (a, b) = (Node::new(), Node::new());
    a.cable("eth0", "10.0.0.1/24", &b, "10.0.0.2/24");
    let mut ranks = ranks_on([&a, &b], &automatic().with("UNICOMM_LINK_TIMEOUT", "2s"));
    pass(&mut ranks, 0, 1);
    a.swallow("eth0", "10.0.0.2");
    b.swallow("eth0", "10.0.0.1");
    drive(&mut ranks[..1], |ranks| ranks[0].loss(1).is_some());
    a.ip("neighbour delete 10.0.0.2 dev eth0");
    b.ip("neighbour delete 10.0.0.1 dev eth0");
    ranks[1].send(0, Frame::numbered(0, 8));
    drive(&mut ranks, |ranks| ranks[1].loss(0).is_some());
    assert_eq!(ranks[1].loss(0), Some(&Loss::Reset));
}
