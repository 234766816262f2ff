//! How a job ends, and what it leaves.

use std::process::Stdio;
use std::time::Duration;

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::job::{Job, Process, finish, run, shell};

/// Each rank prints its own id, a child's, and that of a grandchild in another session.
pub(crate) const FAMILY: &str = "echo $$; sleep 60 & echo $!; (setsid sh -c 'echo $$; exec sleep 60' &);";

#[test]
fn the_first_failure_gives_the_status_and_the_others_get_five_seconds() {
    let script = "case $r in 0) exec sleep 60;; 1) exit 3;; 2) sleep 2; echo report; exit 4;; esac";
    let ended = finish(&mut shell(3, script));
    assert_eq!((ended.status, &*ended.stdout), (Some(3), "report\n"));
    assert_eq!(
        ended.stderr,
        "unicomm: rank 1 exited with status 3; the launcher ended rank 0, still running\n"
    );
    assert!(ended.took >= Duration::from_secs(5));
}

#[test]
fn a_signal_gives_128_plus_its_number() {
    let ended = finish(&mut shell(2, "[ $r = 0 ] || { printf half >&2; kill -KILL $$; }"));
    assert_eq!(ended.status, Some(137));
    assert_eq!(ended.stderr, "half\nunicomm: rank 1 was killed by signal 9 (SIGKILL)\n");
}

#[test]
fn bad_input_is_one_clear_error() {
    for (arguments, status, message) in [
        (&["-n", "4", "no-such-program"][..], 127, "could not run no-such-program"),
        (&["-n", "4", "Cargo.toml"], 127, "write ./Cargo.toml"),
        (&["-n", "4", "./Cargo.toml"], 126, "executable"),
        (&["-n", "0", "true"], 2, "from 1 to"),
        (&["-n", "-1", "true"], 2, "from 1 to"),
        (&["true"], 2, "-n N"),
    ] {
        let ended = finish(&mut run(arguments));
        assert_eq!((ended.status, ended.stderr.matches(message).count()), (Some(status), 1), "{ended:?}");
    }
    let ended = finish(run(&["-n", "2", "true"]).env("UNICOMM_BIND", "maybe"));
    assert_eq!(ended.stderr, "unicomm: UNICOMM_BIND: found \"maybe\", but it accepts on or off\n");
}

#[test]
fn the_ranks_children_are_gone_when_the_launcher_exits() {
    let mut job = Job::start(shell(1, &format!("{FAMILY} read x; true")).stdin(Stdio::piped()));
    let family: Vec<_> = job.expect("\n", 3).lines().map(Process::of).collect();
    drop(job.child.stdin.take());
    assert_eq!(job.finish().status, Some(0));
    assert!(family.iter().all(|process| process.ends_within(Duration::ZERO)));
}

#[test]
fn nothing_survives_sigkill_of_the_launcher_its_group_or_its_reaper() {
    for victim in ["launcher", "group", "reaper"] {
        let mut job = Job::start(&mut shell(2, &format!("echo $PPID; trap '' TERM HUP; {FAMILY} wait")));
        let seen = job.expect("\n", 8);
        let family: Vec<_> = seen.lines().map(Process::of).collect();
        match victim {
            "launcher" => kill_process(job.pid(), Signal::KILL).unwrap(),
            "group" => kill_process_group(job.pid(), Signal::KILL).unwrap(),
            _ => drop(Process::of(seen.lines().next().unwrap())),
        }
        assert!(family.iter().all(|process| process.ends_within(Duration::from_secs(20))), "{victim}");
        assert_ne!(job.finish().status, Some(0));
    }
}
