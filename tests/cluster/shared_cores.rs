//! Ranks that share a core and lead their own sessions, as under MPICH's launcher, sleep where others yield.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, thread};

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};

use crate::support::run::{Case, Deadline, Tuning, Way, run};
use crate::{collectives, messages, reductions, scopes};

const IS_CHILD: &str = "CLUSTER_TEST_OWN_SESSION";

const CASES: [Case; 5] = [
    collectives::back_to_back_collectives_do_not_overrun_a_slow_rank,
    collectives::gather_and_scatter_keep_rank_order,
    reductions::short_sums_have_the_documented_bits,
    scopes::several_collectives_run_at_once,
    messages::messages_from_one_sender_keep_their_order,
];

#[test]
fn ranks_that_nap_get_the_same_results() {
    if env::var_os(IS_CHILD).is_some() {
        let (_deadline, mut core) = (Deadline::new("ranks on one core"), CpuSet::new());
        core.set(sched_getcpu());
        sched_setaffinity(None, &core).unwrap();
        let body = |team: &_| CASES.iter().try_for_each(|case| case(team));
        return run(Way::Nodes(&[0, 0, 0, 1, 1]), 5, Tuning::PLAIN.config(), &body);
    }
    let mut command = Command::new(env::current_exe().unwrap());
    command.args(["--exact", thread::current().name().unwrap()]).env(IS_CHILD, "1");
    // SAFETY: it is one system call.
    unsafe { command.pre_exec(|| Ok(rustix::process::setsid().map(drop)?)) };
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{text}{}",
        String::from_utf8_lossy(&output.stderr)
    );
}
