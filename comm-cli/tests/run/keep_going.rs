//! `--keep-going`: which failures a job survives, and what the launcher says.

use comm_core::internal::{Bootstrap, Settings};
use rustix::process::{Signal, kill_process};

use crate::hosts::{STAND_IN, script};
use crate::job::{Ended, Job, finish, run, shell, sorted_lines, this_test};

/// With so short a grace, a launcher that did not keep going would kill the survivors.
const KEEP_GOING: [(&str, &str); 2] = [("UNICOMM_KEEP_GOING", "on"), ("UNICOMM_GRACE", "1ms")];
const SURVIVE: &str = "sleep 0.3; echo survived";

#[test]
fn survivors_are_left_alone_and_each_loss_is_said_once() {
    let script = format!("case $UNICOMM_JOB_RANK in 0) kill -KILL $$;; 2) kill -TERM $$;; esac; {SURVIVE}");
    let ended = finish(run(&["--keep-going", "-p", "-n", "4", "sh", "-c", &script]).envs([KEEP_GOING[1]]));
    assert_eq!((ended.status, sorted_lines(&ended.stdout)), (Some(0), vec!["[1] survived", "[3] survived"]));
    assert_eq!(
        sorted_lines(&ended.stderr),
        [
            "unicomm: rank 0 was killed by signal 9 (SIGKILL); any other ranks keep going",
            "unicomm: rank 2 was killed by signal 15 (SIGTERM); any other ranks keep going"
        ]
    );
}

#[test]
fn the_job_fails_if_a_survivor_does_or_none_is_left() {
    let script = format!("case $r in 0) kill -KILL $$;; 1) exit 3;; esac; {SURVIVE}");
    let ended = finish(shell(3, &script).envs(KEEP_GOING));
    assert_eq!((ended.status, &*ended.stdout), (Some(3), "survived\n"));
    assert!(ended.stderr.ends_with("keep going\nunicomm: rank 1 exited with status 3\n"), "{ended:?}");

    let ended = finish(shell(2, "kill -KILL $$").envs(KEEP_GOING));
    assert_eq!((ended.status, ended.stderr.lines().count()), (Some(137), 2), "{ended:?}");
}

#[test]
fn a_signal_to_the_launcher_still_fails_the_job() {
    let script = "[ $r = 0 ] && trap 'exit 0' TERM; echo ready; sleep 60 & wait";
    let mut job = Job::start(shell(2, script).envs([KEEP_GOING[0]]));
    job.expect("ready", 2);
    kill_process(job.pid(), Signal::TERM).unwrap();
    assert_eq!(job.finish().status, Some(143));
}

#[test]
fn a_failing_status_is_a_loss_once_a_rank_has_gone_on_without_it() {
    if comm_pmi::internal::is_rank() {
        let settings = Settings { keep_going: true, ..Settings::default() };
        let mut store = comm_pmi::internal::connect_locally(&settings).unwrap();
        store.fence(false).unwrap();
        if store.rank() < 2 {
            std::process::exit(7);
        }
        store.blame(1);
        std::thread::sleep(std::time::Duration::from_millis(200));
        return store.go_on_without(&[0]);
    }
    // The launcher has only the ranks' word that it is to keep going.
    let ended = finish(run(&["-n", "3"]).args(this_test()).envs([KEEP_GOING[1]]));
    assert_eq!(ended.status, Some(0), "{ended:?}");
    let notice = |rank| format!("unicomm: rank {rank} exited with status 7; any other ranks keep going");
    assert_eq!(sorted_lines(&ended.stderr), [0, 1].map(notice));
}

#[test]
fn the_host_of_rank_0_may_lose_its_agent_its_reaper_or_all_its_processes() {
    let agent = "$(cut -d ' ' -f 4 /proc/$PPID/stat)";
    let jobs = [agent, "$PPID", "0"].map(|victim| {
        let text = format!("[ $r = 0 ] && kill -KILL {victim}; [ $HOST = a ] && exec sleep 60; {SURVIVE}");
        Job::start(script(STAND_IN, "a,b,c", &text).envs(KEEP_GOING))
    });
    for Ended { status, stdout, stderr, .. } in jobs.map(Job::finish) {
        assert_eq!((status, &*stdout), (Some(0), "survived\nsurvived\n"), "{stderr}");
        assert_eq!(stderr.matches("unicomm: ").count(), 1, "{stderr}");
        assert!(stderr.contains("unicomm: lost a, which ran rank 0: "), "{stderr}");
    }
}
