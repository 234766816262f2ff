//! What the link does to its process: descriptors and signals.

use std::fs::{self, File};
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};

use super::{address_of, is_alone, on_loopback, why_unreachable};
use crate::rig::{Frame, drive, drive_for, pass};

fn count_descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

#[test]
fn a_pair_has_one_connection_and_no_descriptor_leaks() {
    if !is_alone(&[]) {
        return;
    }
    let inherited = || std::process::Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
    let before = (count_descriptors(), inherited());
    let mut ranks = on_loopback().with("UNICOMM_INTERFACE", "lo").ranks::<2>();
    let unconnected = count_descriptors();
    (0..2).for_each(|me| _ = ranks[me].send(1 - me, Frame::numbered(0, 8)));
    drive(&mut ranks, |ranks| (0..2).all(|me| !ranks[me].from(1 - me).is_empty()));
    drive_for(&mut ranks, Duration::from_millis(20));
    assert_eq!((count_descriptors(), &inherited()), (unconnected + 2, &before.1));
    drop(ranks);
    assert_eq!(count_descriptors(), before.0);
}

#[test]
fn writing_to_a_peer_that_has_gone_raises_no_signal() {
    if !is_alone(&[]) {
        return;
    }
    // SAFETY: this installs no handler.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
    for len in [8, 100_000] {
        let mut ranks = Vec::from(on_loopback().ranks::<2>());
        pass(&mut ranks, 0, 1);
        ranks.pop();
        (0..10).for_each(|_| _ = ranks[0].send(1, Frame::numbered(0, len)));
        drive(&mut ranks, |ranks| ranks[0].loss(1).is_some());
    }
}

#[test]
fn running_out_of_descriptors_is_a_clear_error_that_no_stranger_causes() {
    if !is_alone(&[]) {
        return;
    }
    let mut ranks = on_loopback().ranks::<4>();
    pass(&mut ranks, 0, 1);
    let _strangers = [(); 3].map(|()| TcpStream::connect(address_of(&ranks[0])).unwrap());
    ranks[3].send(2, Frame::numbered(0, 8));
    drive_for(&mut ranks[3..], Duration::from_millis(50));
    setrlimit(Resource::Nofile, Rlimit { current: Some(64), maximum: Some(64) }).unwrap();
    let _all = Vec::from_iter(std::iter::from_fn(|| File::open("/dev/null").ok()));

    drive_for(&mut ranks[..2], Duration::from_millis(500));
    pass(&mut ranks[..2], 1, 0);
    ranks[1].send(2, Frame::numbered(0, 8));
    drive(&mut ranks[..2], |ranks| ranks[1].loss(2).is_some());
    assert!(why_unreachable(&ranks[1], 2).contains("ulimit -n"));

    let ([_, _, called, caller], mut outcome) = (ranks.each_mut(), Ok(false));
    drive(std::slice::from_mut(caller), |_| {
        outcome = called.link.poll(&mut called.record);
        outcome.is_err()
    });
    let error = outcome.unwrap_err().to_string();
    assert!(error.contains("from rank 3") && error.contains("ulimit -n"), "{error}");
}
