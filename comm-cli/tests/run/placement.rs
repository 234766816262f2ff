//! The cores and descriptors that ranks get.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::job::{UNICOMM, command, finish, run, sorted_lines};

#[test]
fn ranks_are_bound_to_allowed_cores_only_when_they_fit() {
    let allowed = sched_getaffinity(None).unwrap();
    let mut cpus = (0..CpuSet::MAX_CPU).rev().filter(|&cpu| allowed.is_set(cpu));
    let (Some(high), Some(low)) = (cpus.next(), cpus.next()) else {
        return eprintln!("skipped: binding needs two CPUs");
    };
    let mut two = CpuSet::new();
    [low, high].into_iter().for_each(|cpu| two.set(cpu));
    // The launcher inherits this thread's mask.
    sched_setaffinity(None, &two).unwrap();
    let masks = |options: &[&str]| {
        let ended =
            finish(run(options).args(["sed", "-n", "s/^Cpus_allowed_list:\t//p", "/proc/self/status"]));
        Vec::from_iter(sorted_lines(&ended.stdout).into_iter().map(String::from))
    };
    let both = format!("{low}{}{high}", if low + 1 == high { "-" } else { "," });
    assert_eq!(masks(&["-n2"]), sorted_lines(&format!("{low}\n{high}")));
    assert_eq!(masks(&["-n3"]), [&*both; 3]);
    assert_eq!(masks(&["-n2", "--no-bind"]), [&*both; 2]);
}

#[test]
fn many_ranks_fit_a_low_limit_on_descriptors() {
    let under = |limit: &str, ranks: &str| {
        let script = format!("ulimit {limit} && exec \"$0\" run -n {ranks} sh -c 'ulimit -Sn'");
        finish(command("sh").args(["-c", &script, UNICOMM]))
    };
    assert_eq!(under("-n 1024", "256").stdout, "1024\n".repeat(256));
    assert_eq!(under("-Sn 64", "40").stdout, "64\n".repeat(40), "the launcher raises only its own limit");
    let refused = under("-n 64", "40");
    assert!(refused.status == Some(1) && refused.stderr.contains("ulimit -Hn"), "{refused:?}");
}
