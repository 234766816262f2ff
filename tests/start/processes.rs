//! `processes`, inside ordinary tests.

use std::time::Duration;
use std::{panic, process, thread};

use unicomm::{Config, Error, Result, processes};

use crate::again::{is_again, start_with};

#[test]
fn each_call_is_a_job_of_distinct_processes() -> Result<()> {
    for ranks in [1, 2, 5] {
        processes(ranks, |team| {
            let mut ids = vec![0; ranks];
            team.all_gather(&[process::id()], &mut ids)?;
            ids.sort_unstable();
            ids.dedup();
            assert_eq!((team.size(), ids.len()), (ranks, ranks));
            assert!(unicomm::init().is_err() && processes(2, |_| Ok(())).is_err());
            team.finalize()
        })?;
    }
    Ok(())
}

#[test]
#[should_panic(expected = "rank 1 panicked: out of coffee")]
fn a_panic_in_a_rank_is_a_panic_in_the_test() {
    let _ = processes(3, |team| {
        assert!(team.rank() != 1, "out of coffee");
        team.barrier().unwrap();
        Ok(())
    });
}

#[test]
fn failures_come_back_as_they_were_and_later_calls_still_run() {
    let truncated = processes(3, |team| {
        match team.rank() {
            0 => team.send(&[0u8; 9], 2, 5)?,
            2 => _ = team.recv(&mut [0u8; 4], 0, 5)?,
            _ => {}
        }
        team.barrier()
    });
    assert!(
        matches!(truncated, Err(Error::Truncated { from: 0, tag: 5, message_bytes: 9, .. })),
        "{truncated:?}"
    );

    let exited = processes(2, |team| if team.rank() == 1 { process::exit(3) } else { team.barrier() });
    assert!(
        matches!(&exited, Err(Error::PeerLost { rank: 1, detail, .. }) if detail.contains("status 3")),
        "{exited:?}"
    );

    let aborted = processes(2, |team| if team.rank() == 1 { team.abort(9) } else { team.barrier() });
    assert!(
        matches!(&aborted, Err(Error::PeerLost { rank: 1, detail, .. }) if detail.contains("status 9")),
        "{aborted:?}"
    );

    assert!(panic::catch_unwind(|| processes(1, |_| panic!("expected"))).is_err());
    assert!(matches!(processes(0, |_| Ok(())), Err(Error::InvalidArgument { .. })));
    processes(2, |team| team.finalize()).unwrap();
}

#[test]
fn a_job_that_hangs_is_ended_at_its_deadline() {
    let hung = Config::new().test_timeout(Duration::from_millis(300)).processes(2, |_team| {
        loop {
            thread::park();
        }
    });
    assert!(matches!(&hung, Err(Error::Timeout { missing, .. }) if missing == &[0, 1]), "{hung:?}");
}

#[test]
fn settings_in_code_apply_in_the_ranks() {
    let config = Config::new().timeout(Duration::from_millis(500));
    let result = config.processes(2, |team| team.recv(&mut [0u8], 1 - team.rank(), 0).map(drop));
    assert!(matches!(&result, Err(Error::Timeout { waited, .. }) if waited.as_secs() < 60), "{result:?}");
}

#[test]
fn ranks_that_run_no_test_are_a_failure() {
    let on = |thread: thread::Builder| thread.spawn(|| processes(2, |_| Ok(()))).unwrap().join().unwrap();
    let error = on(thread::Builder::new().name("no such test".into())).unwrap_err();
    assert!(error.to_string().contains("only 0 of 2 ranks came"), "{error}");
    assert!(matches!(on(thread::Builder::new()), Err(Error::InvalidArgument { .. })));
}

#[test]
fn a_test_that_takes_another_path_in_its_ranks_is_a_failure() {
    let result = match std::env::var_os("UNICOMM_TEST_JOURNAL") {
        None => processes(2, |_| Ok(())),
        Some(_) => processes(2, |team| team.finalize()),
    };
    assert!(result.unwrap_err().to_string().contains("the same path"));
}

#[test]
fn the_ranks_output_shows_only_when_the_test_fails() {
    if is_again() {
        return processes(2, |team| {
            println!("on stdout");
            eprintln!("on stderr");
            team.barrier()?;
            assert!(std::env::var_os("FAIL").is_none());
            Ok(())
        })
        .unwrap();
    }
    for threads in ["--test-threads=1", "--test-threads=4"] {
        start_with(&[threads], &[]).finish().check(0, &[("on std", 0)]);
        let failed = start_with(&[threads], &[("FAIL", "1")]).finish();
        failed.check(101, &[("[0] on stdout", 1), ("[1] on stderr", 1), ("running 1 test", 1)]);
    }
}

#[test]
#[ignore = "run by an_ignored_test_works"]
fn ignored() {
    processes(2, |team| team.finalize()).unwrap();
}

#[test]
fn an_ignored_test_works() {
    let as_that_test = thread::Builder::new().name("processes::ignored".into());
    let ended = as_that_test.spawn(|| start_with(&["--ignored"], &[]).finish()).unwrap().join().unwrap();
    ended.check(0, &[("1 passed", 1)]);
}
