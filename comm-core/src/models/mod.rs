//! The real protocols under loom, through the calls that programs make. `cargo xtask loom` runs them.

mod flags;
mod harness;
mod leaving;
mod rings;

use std::collections::BTreeMap;
use std::env;
use std::process::Command;

use self::harness::Model;
use crate::base::sync::modelled::{take_used, weaken};

/// The files with protocols. One that stopped using [`sync`](crate::base::sync) would escape loom unnoticed.
const COVERED: [&str; 9] = [
    "shm/rounds.rs",
    "shm/inbox.rs",
    "shm/exits.rs",
    "base/atom.rs",
    "api/one_sided.rs",
    "rma/segment.rs",
    "rma/short.rs",
    "shm/team_segment.rs",
    "group/state.rs",
];

fn models() -> Vec<Model> {
    [rings::models(), flags::models(), leaving::models()].concat()
}

#[test]
fn all_hold_and_every_ordering_is_needed() {
    let (models, mut users) = (models(), BTreeMap::<_, Vec<_>>::new());
    for model in &models {
        let executions = model.check();
        println!("{executions:>6} executions: {}", model.name);
        assert!(executions > 1, "nothing was explored");
        take_used()
            .into_iter()
            .for_each(|ordering| users.entry(ordering).or_default().push((executions, &model.name)));
    }
    for file in COVERED {
        assert!(users.keys().any(|ordering| ordering.contains(file)), "no model reaches {file}");
    }
    let mut unneeded = Vec::new();
    for (ordering, models) in &mut users {
        models.sort();
        match models.iter().find_map(|(_, name)| Some((name, failure_without(ordering, name)?))) {
            Some((name, failure)) => println!("without {ordering}, \"{name}\" fails: {failure}"),
            None => unneeded.push(ordering.clone()),
        }
    }
    assert!(unneeded.is_empty(), "no model fails without these; add one, or relax them: {unneeded:#?}");
    println!("{} models hold, and each of {} orderings is needed", models.len(), users.len());
}

/// In a process of its own, since a model that fails may abort.
fn failure_without(ordering: &str, model: &str) -> Option<String> {
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", "models::one_without_an_ordering", "--ignored", "--nocapture"]);
    let output =
        child.envs([("MODEL", model), ("WITHOUT", ordering), ("RUST_BACKTRACE", "0")]).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    let first = complaint.lines().skip_while(|line| !line.contains(" panicked at ")).nth(1);
    (!output.status.success()).then(|| first.expect("a model fails by a panic").chars().take(70).collect())
}

#[test]
#[ignore = "the test above runs it"]
fn one_without_an_ordering() {
    let [name, ordering] = ["MODEL", "WITHOUT"].map(|name| env::var(name).unwrap());
    weaken(ordering);
    models().iter().find(|model| model.name == name).unwrap().check();
}
