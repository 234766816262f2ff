//! What needs a process of its own: what UCX does to that process, and its death.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;
use std::{env, fs, io, mem, ptr, slice, thread};

use comm_core::internal::LONGEST_BODY;
use comm_net::internal::open_ucx_with;

use super::{kind, kind_with};
use crate::rig::{DEADLINE, Frame, Rank, drive};

const IS_CHILD: &str = "UNICOMM_TEST_UCX_CHILD";

/// Runs the test `name` again, as rank 1, and returns rank 0 of the same job.
fn beside(name: &str) -> Option<(Rank, Child)> {
    let link = kind()?.open(0, 2).unwrap();
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    let child = Command::new(env::current_exe().unwrap())
        .args(["--exact", &format!("ucx::process::{name}"), "--nocapture", "--format=terse"])
        .env(IS_CHILD, "1")
        .env_remove("UCX_LOG_LEVEL")
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let addresses = vec![link.address(), swap(&mut ours, &link.address())];
    Some((Rank::new(link, addresses), child))
}

/// The other side of `beside`.
fn as_child() -> Rank {
    let link = kind().unwrap().open(1, 2).unwrap();
    let mut parent = UnixStream::from(std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().unwrap());
    let addresses = vec![swap(&mut parent, &link.address()), link.address()];
    Rank::new(link, addresses)
}

fn swap(stream: &mut UnixStream, address: &[u8]) -> Vec<u8> {
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    stream.write_all(address).unwrap();
    stream.shutdown(std::net::Shutdown::Write).unwrap();
    let mut other = Vec::new();
    stream.read_to_end(&mut other).unwrap();
    other
}

#[test]
fn a_killed_peer_is_lost_whatever_is_under_way() {
    if env::var_os(IS_CHILD).is_some() {
        let mut rank = as_child();
        rank.send(0, Frame::numbered(0, 0));
        drive(slice::from_mut(&mut rank), |rank| !rank[0].from(0).is_empty());
        let len = rank.from(0)[0].head[0] as usize;
        rank.send(0, Frame::numbered(0, len));
        (0..20).for_each(|_| _ = rank.poll());
        println!("stalled");
        return thread::sleep(DEADLINE);
    }
    for (incoming, outgoing) in [(8, None), (8, Some(LONGEST_BODY)), (LONGEST_BODY, None)] {
        let Some((mut rank, mut child)) = beside("a_killed_peer_is_lost_whatever_is_under_way") else {
            return;
        };
        let ranks = slice::from_mut(&mut rank);
        drive(ranks, |rank| !rank[0].from(1).is_empty());
        ranks[0].send(1, Frame::numbered(incoming as u64, 0));
        drive(ranks, |rank| rank[0].has_sent_all());
        assert!(
            BufReader::new(child.stdout.take().unwrap())
                .lines()
                .any(|line| line.unwrap().ends_with("stalled"))
        );
        outgoing.into_iter().for_each(|len| _ = ranks[0].send(1, Frame::numbered(1, len)));
        crate::rig::drive_for(ranks, Duration::from_millis(20));
        assert_eq!(ranks[0].loss(1), None);
        child.kill().unwrap();
        child.wait().unwrap();
        drive(ranks, |rank| rank[0].loss(1).is_some());
        assert_eq!(ranks[0].from(1).len(), if incoming == 8 { 2 } else { 1 });
    }
}

#[test]
fn ucx_leaves_no_handler_output_or_inheritable_descriptor() {
    if env::var_os(IS_CHILD).is_some() {
        let before = (signal_state(), inheritable());
        let threads_before = threads_that_take_signals();
        println!("begin");
        let mut rank = as_child();
        drive(slice::from_mut(&mut rank), |rank| !rank[0].from(0).is_empty());
        rank.send(0, Frame::numbered(0, 8));
        drive(slice::from_mut(&mut rank), |rank| rank[0].has_sent_all());
        assert_eq!((signal_state(), inheritable()), before);
        assert_eq!(threads_that_take_signals(), threads_before);
        // UCX would complain of each of these.
        let no_device =
            kind_with(|wire_up| open_ucx_with(wire_up, &[("NET_DEVICES", "absent0"), ("TLS", "tcp")]));
        assert!(no_device.unwrap().open(0, 2).is_err());
        rank.send(0, Frame::numbered(1, LONGEST_BODY));
        drop(rank);
        return println!("end");
    }
    let Some((mut rank, child)) = beside("ucx_leaves_no_handler_output_or_inheritable_descriptor") else {
        return;
    };
    rank.send(1, Frame::numbered(0, 8));
    drive(slice::from_mut(&mut rank), |rank| rank[0].loss(1).is_some());
    let output = child.wait_with_output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && text.contains("begin\nend\n") && !text.contains("UCX"), "{text}");
}

/// Each standard signal's handler, and this thread's stack for them.
fn signal_state() -> Vec<usize> {
    // SAFETY: zeros are valid for both structs, and the calls only fill them.
    unsafe {
        let mut stack: libc::stack_t = mem::zeroed();
        libc::sigaltstack(ptr::null(), &mut stack);
        let handler = |signal| {
            let mut action: libc::sigaction = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            action.sa_sigaction
        };
        (1..32).map(handler).chain([stack.ss_sp.addr()]).collect()
    }
}

/// It leaves out the harness's main thread, which blocks them all while it starts this one.
fn threads_that_take_signals() -> usize {
    let takes = |status: &String| {
        let blocked = status.lines().find_map(|line| line.strip_prefix("SigBlk:")).unwrap();
        u64::from_str_radix(blocked.trim(), 16).unwrap() & 1 << (libc::SIGUSR1 - 1) == 0
    };
    let tasks = fs::read_dir("/proc/self/task").unwrap().map(Result::unwrap);
    let tasks = tasks.filter(|task| task.file_name() != *std::process::id().to_string());
    tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok()).filter(takes).count()
}

fn inheritable() -> Vec<i32> {
    // SAFETY: the call only reads a flag, or fails.
    (0..1024).filter(|&descriptor| unsafe { libc::fcntl(descriptor, libc::F_GETFD) } == 0).collect()
}
