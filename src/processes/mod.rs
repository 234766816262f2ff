//! Runs part of a test as a job of processes, each of which is the test binary started again.

mod journal;

use std::cell::RefCell;
use std::io::{self, Write};
use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, process, thread};

use comm_core::internal::{Origin, Settings};
use comm_pmi::internal::{Ending, Launch, Outcome, connect_locally, is_rank};

use self::journal::{Entry, Journal, Verdict};
use crate::config::{begin_once, join_with};
use crate::{Error, Result, Team};

/// Where a rank finds the journal of its job.
const JOURNAL_VARIABLE: &str = "UNICOMM_TEST_JOURNAL";

thread_local! {
    /// What each earlier call of this test gave. The harness gives every test a thread of its own.
    static HISTORY: RefCell<Vec<Verdict>> = const { RefCell::new(Vec::new()) };
}

#[track_caller]
pub(crate) fn run(
    ranks: usize,
    node_of: impl FnOnce(usize) -> u64,
    settings: Result<Settings>,
    body: impl FnOnce(Team) -> Result<()>,
) -> Result<()> {
    let call = format!("{} with {ranks} ranks", Location::caller());
    let verdict = match env::var_os(JOURNAL_VARIABLE).filter(|_| is_rank()) {
        Some(path) => replay_or_take_part(Journal::open(&path)?, &call, node_of, settings, body)?,
        None => settings.and_then(|settings| launch(ranks, call, settings)).unwrap_or_else(Verdict::Failed),
    };
    HISTORY.with_borrow_mut(|history| history.push(verdict.clone()));
    match verdict {
        Verdict::Passed => Ok(()),
        Verdict::Failed(error) => Err(error),
        Verdict::Panicked(message) => panic!("{message}"),
    }
}

fn launch(ranks: usize, call: String, mut settings: Settings) -> Result<Verdict> {
    // Tests run side by side, and the output of their ranks is of little use without the rank.
    settings.bind &= settings.origins.bind != Origin::Default;
    settings.prefix_output |= settings.origins.prefix_output == Origin::Default;
    let mut launch = Launch::of_this_program(ranks, &settings);
    let test = thread::current().name().map(str::to_owned).ok_or_else(|| {
        Error::invalid("processes", "it cannot tell which test this is; call it on the test's own thread")
    })?;
    if test != "main" {
        launch.arguments.truncate(1);
        let only_this = [&test, "--exact", "--include-ignored", "--nocapture", "--quiet", "--test-threads=1"];
        launch.arguments.extend(only_this.map(Into::into));
    }
    let mut journal = Journal::create()?;
    for earlier in HISTORY.with_borrow(Vec::clone) {
        journal.append(&Entry::Earlier(earlier))?;
    }
    journal.append(&Entry::Call(call))?;
    launch.variables.push((JOURNAL_VARIABLE.into(), journal.path().into()));

    let outcome = launch.run_captured(print_as_test_output, settings.test_timeout)?;
    Ok(judge(ranks, &test, &outcome, journal.entries()?))
}

/// Threads inherit the harness's capture of `print!`, so this shows only when the test fails.
fn print_as_test_output(bytes: &[u8]) {
    let is_harness_noise = |line: &str| {
        let text = line.split_once("] ").map_or(line, |(_, text)| text);
        text == "running 1 test\n"
            || (text == "\n" && line.starts_with('[') && line.len() <= "[16383] \n".len())
    };
    let text = String::from_utf8_lossy(bytes);
    print!("{}", String::from_iter(text.split_inclusive('\n').filter(|line| !is_harness_noise(line))));
}

fn judge(ranks: usize, test: &str, outcome: &Outcome, entries: Vec<Entry>) -> Verdict {
    let (mut arrived, mut failures) = (0, Vec::new());
    for entry in entries {
        match entry {
            Entry::Arrived => arrived += 1,
            Entry::Ended(rank, verdict) => failures.push((rank, verdict)),
            Entry::Earlier(_) | Entry::Call(_) => {}
        }
    }
    let first = match outcome.ending {
        Ending::Failed(rank, _) | Ending::Aborted(rank, ..) => Some(rank),
        _ => None,
    };
    // A panic is a failed assertion, which an error that the test expects must not hide.
    failures.sort_by_key(|(rank, verdict)| (!matches!(verdict, Verdict::Panicked(_)), Some(*rank) != first));
    let never_came = || {
        Verdict::Failed(Error::startup(format!(
            "only {arrived} of {ranks} ranks came to this call of processes when they ran the test {test:?}; \
             call it on the test's own thread, on a path that the test takes every time"
        )))
    };
    match (failures.into_iter().next(), &outcome.ending, first) {
        (Some((_, panic @ Verdict::Panicked(_))), ..) => panic,
        (_, Ending::TimedOut(limit), _) => {
            let detail = format!("{outcome}; if the test is only slow, raise UNICOMM_TEST_TIMEOUT");
            Verdict::Failed(Error::timeout(*limit, outcome.killed.clone(), detail))
        }
        _ if arrived < ranks && (arrived == 0 || first.is_none()) => never_came(),
        (Some((rank, error)), _, first) if first == Some(rank) || outcome.status() == 0 => error,
        (_, _, Some(rank)) if outcome.status() != 0 => {
            Verdict::Failed(Error::peer_lost(rank, outcome.to_string()))
        }
        _ => Verdict::Passed,
    }
}

/// In a rank: returns what an earlier call gave, or runs the call that the job is for and exits.
fn replay_or_take_part(
    mut journal: Journal,
    call: &str,
    node_of: impl FnOnce(usize) -> u64,
    settings: Result<Settings>,
    body: impl FnOnce(Team) -> Result<()>,
) -> Result<Verdict> {
    static IS_IN_BODY: AtomicBool = AtomicBool::new(false);
    if IS_IN_BODY.load(Ordering::Relaxed) {
        return Err(Error::invalid("processes", "its body cannot call it again; use split, or threads"));
    }
    let wanted = match journal.entries()?.into_iter().nth(HISTORY.with_borrow(Vec::len)) {
        Some(Entry::Earlier(verdict)) => return Ok(verdict),
        Some(Entry::Call(wanted)) => wanted,
        _ => return Err(Error::startup(format!("{JOURNAL_VARIABLE} names no job of processes; unset it"))),
    };
    IS_IN_BODY.store(true, Ordering::Relaxed);
    journal.append(&Entry::Arrived)?;
    let rank = env::var("UNICOMM_JOB_RANK").ok().and_then(|rank| rank.parse().ok()).unwrap_or(0);

    let result = panic::catch_unwind(AssertUnwindSafe(|| {
        if call != wanted {
            return Err(Error::startup(format!(
                "rank {rank} came to the call at {call}, not that at {wanted}; the test must take the same \
                 path each time that it runs"
            )));
        }
        let settings = settings?;
        begin_once()?;
        body(join_with(Box::new(connect_locally(&settings)?), node_of(rank), settings, crate::link::open)?)
    }));
    let _ = io::stdout().flush();
    let (verdict, status) = match result {
        Ok(Ok(())) => process::exit(0),
        Ok(Err(error)) => {
            let _ = writeln!(io::stderr(), "Error: {error:?}");
            (Verdict::Failed(error), 1)
        }
        Err(payload) => {
            let message = payload.downcast_ref::<String>().map(String::as_str);
            let message = message.or(payload.downcast_ref::<&str>().copied()).unwrap_or("(no message)");
            (Verdict::Panicked(format!("rank {rank} panicked: {message}")), 101)
        }
    };
    // Without the entry, the status still fails the test.
    let _ = journal.append(&Entry::Ended(rank, verdict));
    process::exit(status)
}
