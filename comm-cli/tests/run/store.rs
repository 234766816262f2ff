//! Ranks that join the job. Each test here is also the program of its own ranks.

use std::process::{Command, exit};
use std::thread::sleep;
use std::time::Duration;

use comm_backend::ReadSettings;
use comm_core::Error;
use comm_core::internal::{Bootstrap, Settings};
use comm_pmi::internal::{connect_locally, is_rank};
use rustix::process::{Signal, kill_process};

use crate::hosts::{STAND_IN, across};
use crate::job::{Job, finish, run, skip, this_test};

/// In a rank, runs `body` and exits. Otherwise returns the command for such a job.
fn job(ranks: usize, body: impl FnOnce(&mut dyn Bootstrap)) -> Command {
    if is_rank() {
        body(&mut connect_locally(&Settings::from_env().unwrap()).unwrap());
        exit(0);
    }
    let mut command = run(&["-n", &ranks.to_string()]);
    command.args(this_test());
    command
}

/// The same job on this machine, and with its ranks on two hosts.
fn here_and_there(here: Command) -> [Command; 2] {
    let mut there = across(STAND_IN, "a,b");
    there.args(here.get_args().skip(1));
    [here, there]
}

#[test]
fn values_come_back_whole() {
    let values = |rank: usize| {
        let large = (0..1 << 20).map(|at: usize| (at % 251 + rank) as u8).collect();
        [("", Vec::new()), ("a=b c\n", format!("\0 ={rank}\n").into_bytes()), ("large", large)]
    };
    let command = job(3, |store| {
        for (key, value) in values(store.rank()) {
            store.put(key, &value).unwrap();
            assert!(matches!(store.put(key, b"again"), Err(Error::InvalidArgument { .. })));
            store.fence(true).unwrap();
        }
        for rank in 0..3 {
            assert!(values(rank).into_iter().all(|(key, value)| store.get(rank, key).unwrap() == value));
            assert!(matches!(store.get(rank, "absent"), Err(Error::KeyNotFound { .. })));
        }
        assert!(matches!(store.get(3, "large"), Err(Error::InvalidArgument { .. })));
        println!("checked");
    });
    for ended in here_and_there(command).iter_mut().map(finish) {
        assert_eq!((ended.status, ended.stdout.matches("checked").count()), (Some(0), 3), "{ended:?}");
    }
}

#[test]
fn a_fence_names_the_rank_that_exited_before_it() {
    let command = job(3, |store| {
        if store.rank() != 1 {
            for _ in 0..2 {
                assert!(matches!(store.fence(false), Err(Error::PeerLost { rank: 1, .. })));
            }
            println!("named");
        }
    });
    for ended in here_and_there(command).iter_mut().map(finish) {
        assert_eq!((ended.status, ended.stdout.matches("named").count()), (Some(0), 2), "{ended:?}");
    }
}

#[test]
fn a_slow_rank_is_reported_once_and_named_at_the_timeout() {
    let mut command = job(4, |store| {
        if store.rank() == 2 {
            sleep(Duration::from_secs(600));
        }
        let error = store.fence(false).unwrap_err();
        assert!(matches!(&error, Error::Timeout { missing, .. } if missing.contains(&2)), "{error}");
        exit(9);
    });
    let settings = [("UNICOMM_WARN_AFTER", "100ms"), ("UNICOMM_TIMEOUT", "1s"), ("UNICOMM_GRACE", "200ms")];
    let ended = finish(command.envs(settings));
    assert_eq!((ended.status, ended.stderr.matches("still waiting").count()), (Some(9), 1), "{ended:?}");
}

#[test]
fn a_survivor_that_exits_first_is_not_taken_for_the_cause() {
    let command = job(3, |store| {
        // Each rank fails because of the next, and exits before it.
        let rank = store.rank();
        if rank < 2 {
            store.blame(rank + 1);
        }
        store.fence(false).unwrap();
        sleep(Duration::from_millis(100) * rank as u32);
        exit(10 + rank as i32);
    });
    for ended in here_and_there(command).iter_mut().map(finish) {
        assert_eq!((ended.status, &*ended.stderr), (Some(12), "unicomm: rank 2 exited with status 12\n"));
    }
}

#[test]
fn abort_ends_the_job_at_once_with_its_status() {
    let command = job(3, |store| {
        if store.rank() == 1 {
            store.abort(std::env::var("UNICOMM_TEST_STATUS").unwrap().parse().unwrap(), "no input");
        }
        sleep(Duration::from_secs(600));
    });
    let mut commands = here_and_there(command);
    for (place, given, status) in [(0, 42, 42), (0, 0, 0), (0, 256, 1), (0, -1, 255), (1, 42, 42)] {
        let command = &mut commands[place];
        let ended = finish(command.env("UNICOMM_TEST_STATUS", given.to_string()).env("UNICOMM_GRACE", "1h"));
        let message = format!("unicomm: rank 1 aborted the job with status {given}: no input\n");
        assert_eq!((ended.status, &*ended.stderr), (Some(status), if given == 0 { "" } else { &message }));
    }
}

#[test]
fn a_ranks_children_are_not_ranks_and_inherit_no_socket() {
    if std::env::var_os("IS_CHILD").is_some() {
        assert!(!is_rank() && std::env::var_os("UNICOMM_RANKS").is_none());
        let links = std::fs::read_dir("/proc/self/fd")
            .unwrap()
            .filter_map(|entry| entry.ok()?.path().read_link().ok());
        return println!(
            "sockets={}",
            links.filter(|link| link.to_string_lossy().starts_with("socket:")).count()
        );
    }
    let run_child = || {
        let [program, arguments @ ..] = this_test();
        assert!(Command::new(program).args(arguments).env("IS_CHILD", "1").status().unwrap().success());
    };
    // Once before anything of unicomm has been called.
    if std::env::var_os("UNICOMM_JOB_RANK").is_some() {
        run_child();
    }
    let mut command = job(2, |store| {
        run_child();
        store.fence(false).unwrap();
    });
    let ended = finish(command.env("UNICOMM_RANKS", "2"));
    assert_eq!((ended.status, ended.stdout.matches("sockets=0").count()), (Some(0), 4), "{ended:?}");
}

#[test]
fn a_wrapper_passes_the_rank_on_once_or_causes_an_error() {
    job(0, |store| store.fence(false).unwrap());
    let wrapped = |script| finish(run(&["-n", "2", "bash", "-c", script, "wrapper"]).args(this_test()));
    assert_eq!(wrapped("\"$@\"; exit").status, Some(0));
    for (script, message) in [
        ("\"$@\" && \"$@\"", "has already joined"),
        ("\"$@\" 32>&-", "a wrapper must pass it on"),
        ("env -i \"$@\"", "a wrapper has removed the variables"),
    ] {
        let ended = wrapped(script);
        assert_eq!((ended.status, ended.stderr.matches(message).count()), (Some(101), 2), "{ended:?}");
    }
}

#[test]
fn ranks_may_each_be_process_1_of_a_pid_namespace() {
    let in_namespace = ["unshare", "--map-root-user", "--pid", "--fork"];
    let unshare = || {
        let mut command = Command::new(in_namespace[0]);
        command.args(&in_namespace[1..]);
        command
    };
    if std::env::var_os("IS_CHILD").is_some() {
        return assert_eq!((std::process::id(), is_rank()), (1, false));
    }
    job(0, |store| {
        assert_eq!(std::process::id(), 1);
        // It has the same id as the rank, and yet is another process.
        assert!(unshare().args(this_test()).env("IS_CHILD", "1").status().unwrap().success());
        store.put("rank", &[store.rank() as u8]).unwrap();
        store.fence(true).unwrap();
        assert!((0..2).all(|rank| store.get(rank, "rank").unwrap() == [rank as u8]));
        println!("joined");
        store.fence(false).unwrap();
        match (&*std::env::var("UNICOMM_TEST_ENDING").unwrap(), store.rank()) {
            ("success", _) => {}
            ("failure", 1) => exit(3),
            ("failure", _) => assert!(matches!(store.fence(false), Err(Error::PeerLost { rank: 1, .. }))),
            ("abort", 1) => store.abort(4, "no input"),
            _ => sleep(Duration::from_secs(600)),
        }
    });
    if !unshare().args(in_namespace).arg("true").output().is_ok_and(|output| output.status.success()) {
        return skip("the test of PID namespaces", "unshare cannot make them");
    }
    for (ending, status) in [("success", 0), ("failure", 3), ("abort", 4), ("signal", 143)] {
        let mut command = run(&["-n", "2"]);
        command.args(in_namespace).args(this_test()).env("UNICOMM_TEST_ENDING", ending);
        // Process 1 ignores a signal for which it has no handler, so it must be killed.
        let mut job =
            Job::start(command.env("UNICOMM_GRACE", if ending == "signal" { "100ms" } else { "1h" }));
        job.expect("joined", 2);
        if ending == "signal" {
            kill_process(job.pid(), Signal::TERM).unwrap();
        }
        let ended = job.finish();
        assert!(ended.status == Some(status) && !ended.stderr.contains("panicked"), "{ending}: {ended:?}");
    }
}

/// Long transfers must go through the rings there, since no rank can name another's process.
#[test]
fn ranks_in_pid_namespaces_of_their_own_share_memory() {
    let in_namespace = ["unshare", "--pid", "--fork"];
    if !Command::new("unshare")
        .args(&in_namespace[1..])
        .arg("true")
        .output()
        .is_ok_and(|it| it.status.success())
    {
        return skip("the test of a team in PID namespaces", "unshare cannot make them");
    }
    let mut command = run(&["-n", "3"]);
    // The benchmark fails on a wrong result.
    command.args(in_namespace).arg(crate::job::UNICOMM).args(["bench", "pingpong", "allgather"]);
    command.args(["--sizes=8,1m", "--time=0.1s", "--json=-"]).env("UNICOMM_SINGLE_COPY", "on");
    let ended = crate::job::Job::start(&mut command).finish();
    assert_eq!(ended.status, Some(0), "{}", ended.stderr);
    assert!(ended.stdout.contains("allgather"), "{}", ended.stdout);
}
