//! A network to a host that goes silent, and what must not be taken for one.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Signal, kill_process, kill_process_group};

use crate::hosts::{STAND_IN, script};
use crate::job::{Job, Process, UNICOMM, finish};

const IN_TIME: Duration = Duration::from_secs(30);

/// The shortest that is accepted.
const LIMIT: (&str, &str) = ("UNICOMM_LINK_TIMEOUT", "2s");

#[test]
fn both_ends_give_up_a_silent_network() {
    // The network is two `cat`s, which outlast the remote shell as a broken network does.
    let directory = tempfile::tempdir().unwrap();
    let network = r#"network() { setsid sh -c 'echo $$ >> "$0"; exec cat' "$host"; }
        host=$1; network | sh -c "$2" | network"#;
    fs::write(directory.path().join("rsh"), network).unwrap();
    let mut command = script("sh rsh", "a", "echo $$; exec sleep 600");
    let mut job = Job::start(command.current_dir(&directory).envs([LIMIT]));
    let rank = Process::of(job.expect("\n", 1).trim());
    let cats =
        Vec::from_iter(fs::read_to_string(directory.path().join("a")).unwrap().lines().map(Process::of));
    assert_eq!(cats.len(), 2);
    cats.iter().for_each(|cat| cat.signal(Signal::STOP));

    assert!(Process::of(&job.child.id().to_string()).ends_within(IN_TIME), "the launcher waits");
    assert!(rank.ends_within(IN_TIME), "the rank is left running");
    drop(cats);
    let ended = job.finish();
    let message = "unicomm: lost a, which ran rank 0: nothing came from it for 2s";
    assert!(ended.status == Some(1) && ended.stderr.contains(message), "{ended:?}");
}

#[test]
fn a_host_that_goes_silent_as_it_starts_is_given_up() {
    let shell = r#"sh -c '"$AGENT" agent < /dev/null; exec sleep 600'"#;
    let ended = finish(script(shell, "a", "true").env("AGENT", UNICOMM).envs([LIMIT]));
    assert!(ended.status == Some(1) && ended.stderr.contains("nothing came from it for 2s"), "{ended:?}");
}

#[test]
fn a_quiet_rank_or_a_stopped_launcher_is_no_silent_network() {
    let text = "trap 'echo bye; exit 0' USR1; echo ready; sleep 600 & wait";
    let mut jobs = [(); 2].map(|()| Job::start(script(STAND_IN, "a", text).envs([LIMIT])));
    jobs.iter_mut().for_each(|job| drop(job.expect("ready", 1)));
    kill_process_group(jobs[1].pid(), Signal::STOP).unwrap();
    sleep(Duration::from_secs(3));
    kill_process_group(jobs[1].pid(), Signal::CONT).unwrap();
    for job in jobs {
        kill_process(job.pid(), Signal::USR1).unwrap();
        let ended = job.finish();
        assert_eq!((ended.status, &*ended.stdout), (Some(0), "ready\nbye\n"), "{ended:?}");
    }
}

#[test]
fn a_host_that_is_lost_before_its_last_output_fails_the_job() {
    // A greeting, the message that the rank exited with 0, and then nothing of what it printed.
    let shell = r#"sh -c '"$AGENT" agent < /dev/null; printf "\7\0\0\0\0\4\0\0\0\0\0\0\0"'"#;
    let ended = finish(script(shell, "a", "true").env("AGENT", UNICOMM));
    assert!(ended.status == Some(1) && ended.stderr.contains("lost a before all the output"), "{ended:?}");
}
