//! Runs one case over threads, processes and nodes, at several rank counts and tunings.

use std::io::Write;
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::time::Duration;
use std::{env, io, process, thread};

use unicomm::{Choice, Config, Result, Team};

/// What every rank of a job runs. It works at any size, and leaves the team usable with no message unread.
pub(crate) type Case = fn(&Team) -> Result<()>;

/// Makes the tests `threads`, `processes` and `nodes` of each case, and lists the cases in `CASES`.
macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub(crate) const CASES: &[(&str, $crate::support::run::Case)] = &[$((stringify!($case), $case)),*];

        $(mod $case {
            use $crate::support::run::{Way, run_case};

            #[test]
            fn threads() {
                run_case(Way::Threads, stringify!($case), super::$case);
            }

            #[test]
            fn processes() {
                run_case(Way::Processes, stringify!($case), super::$case);
            }

            #[test]
            fn nodes() {
                run_case(Way::Nodes(&[]), stringify!($case), super::$case);
            }
        })*
    };
}

/// What a rank is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Way {
    Threads,
    Processes,
    /// A thread on the node that this gives for its rank. Nodes talk over TCP.
    Nodes(&'static [usize]),
}

/// Even and uneven nodes, in order and not, in numbers that are powers of two and not.
const LAYOUTS: [&[usize]; 8] = [
    &[0, 1],
    &[0, 1, 0, 0, 2],
    &[0, 0, 1, 1],
    &[0, 0, 0, 1],
    &[0, 1, 0, 1],
    &[0, 1, 2],
    &[0, 0, 0, 1, 1, 1, 1, 1],
    &[0, 1, 2, 3, 4, 4, 3, 2],
];

/// Settings that lead through different paths. Small rings wrap often and bring the switches down.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Tuning {
    Default,
    SmallRings { single_copy: Choice, non_temporal: Choice },
}

impl Tuning {
    pub(crate) const PLAIN: Self = Self::SmallRings { single_copy: Choice::Off, non_temporal: Choice::Off };
    pub(crate) const FORCED: Self = Self::SmallRings { single_copy: Choice::On, non_temporal: Choice::On };
    const ALL: [Self; 5] = [
        Self::Default,
        Self::PLAIN,
        Self::FORCED,
        Self::SmallRings { single_copy: Choice::On, non_temporal: Choice::Off },
        Self::SmallRings { single_copy: Choice::Off, non_temporal: Choice::On },
    ];

    pub(crate) fn config(self) -> Config {
        // A wait that would hang fails instead, with the ranks that it misses.
        let config = Config::new().timeout(Duration::from_secs(60));
        // Each test has a `Deadline` that suits it.
        let config = config.test_timeout(None);
        match self {
            Self::Default => config,
            Self::SmallRings { single_copy, non_temporal } => {
                config.ring_size(64 << 10).single_copy(single_copy).non_temporal(non_temporal)
            }
        }
    }
}

/// Under a sanitizer, the subset is smaller still.
const IS_SLOW: bool = cfg!(unicomm_sanitize);

/// Whether to run every combination instead of a covering subset.
pub(crate) fn full() -> bool {
    env::var_os("CLUSTER_TEST_FULL").is_some_and(|value| !value.is_empty() && value != "0")
}

pub(crate) fn run_case(way: Way, name: &str, case: Case) {
    if let Way::Nodes(_) = way {
        for (index, layout) in LAYOUTS.into_iter().enumerate().take(if full() { LAYOUTS.len() } else { 3 }) {
            if IS_SLOW && !full() && index != 1 {
                continue;
            }
            let (way, tuning) = (Way::Nodes(layout), Tuning::ALL[index % 3]);
            let _deadline = Deadline::new(format!("{name} on {way:?} with {tuning:?}"));
            run(way, layout.len(), tuning.config(), &case);
        }
        return;
    }
    let jobs = match way {
        _ if full() => {
            [1, 2, 3, 5, 8].into_iter().flat_map(|ranks| Tuning::ALL.map(|tuning| (ranks, tuning))).collect()
        }
        Way::Threads if IS_SLOW => vec![(2, Tuning::FORCED), (3, Tuning::PLAIN)],
        Way::Threads => {
            vec![(1, Tuning::PLAIN), (2, Tuning::Default), (3, Tuning::FORCED), (8, Tuning::PLAIN)]
        }
        _ => vec![(2, Tuning::FORCED), (3, Tuning::PLAIN), (5, Tuning::FORCED)],
    };
    for (ranks, tuning) in jobs {
        let _deadline = Deadline::new(format!("{name} on {ranks} {way:?} with {tuning:?}"));
        run(way, ranks, tuning.config(), &case);
    }
}

/// Runs `body` as one job, which must succeed.
pub(crate) fn run(way: Way, ranks: usize, config: Config, body: &(dyn Fn(&Team) -> Result<()> + Sync)) {
    let body = |team: Team| body(&team).and_then(|()| team.finalize());
    match way {
        Way::Threads => drop(config.threads(ranks, body).unwrap()),
        Way::Nodes(layout) => drop(config.threads_on_nodes(&layout[..ranks], body).unwrap()),
        Way::Processes => config.processes(ranks, body).unwrap(),
    }
}

/// Ends the test program unless it is dropped in time, and says what was running if a panic drops it.
pub(crate) struct Deadline {
    what: String,
    _alive: Sender<()>,
}

impl Deadline {
    pub(crate) fn new(what: impl Into<String>) -> Self {
        Self::after(Duration::from_secs(180), what)
    }

    pub(crate) fn after(limit: Duration, what: impl Into<String>) -> Self {
        let what = what.into();
        let complaint = format!("{what} is still running after {limit:?}\n");
        let (alive, dropped) = channel();
        thread::spawn(move || {
            if dropped.recv_timeout(limit) == Err(RecvTimeoutError::Timeout) {
                // The test harness would swallow `eprintln!`.
                let _ = io::stderr().write_all(complaint.as_bytes());
                process::abort();
            }
        });
        Self { what, _alive: alive }
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("while running {} and CLUSTER_TEST_SEED={}", self.what, super::data::seed());
        }
    }
}
