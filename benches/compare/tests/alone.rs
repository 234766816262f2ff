//! Runs the comparison from end to end, with no peer installed.

use std::process::{Command, Output};

fn compare(arguments: &str) -> Output {
    let mut command = Command::new(env!("CARGO_BIN_EXE_compare"));
    command.env("PATH", "").args(arguments.split(' ')).output().expect("the comparison starts")
}

fn has_two_cores() -> bool {
    let enough = comm_cli::timing::allowed_cores().unwrap().len() >= 2;
    if !enough {
        eprintln!("skipped: the comparison needs two cores");
    }
    enough
}

#[test]
fn unicomm_is_timed_and_the_peers_are_said_to_be_missing() {
    if !has_two_cores() {
        return;
    }
    let output = compare("--rounds 1 --parts matching,start --deadline 60");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(text.matches("not installed").count(), 6, "{text}");
    for row in ["| messages wait, received in reverse |", "| 2 ranks |"] {
        let cells = text.lines().find_map(|line| line.strip_prefix(row)).unwrap_or_else(|| panic!("{text}"));
        let time: f64 = cells.split('|').next().unwrap().trim().parse().unwrap();
        assert!(time > 0.0, "{text}");
    }
}

#[test]
fn a_peer_that_was_asked_for_must_be_there() {
    if !has_two_cores() {
        return;
    }
    let output = compare("--peers mpich5");
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success() && errors.contains("found no MPICH 5"), "{errors}");
}

#[test]
fn a_pattern_is_chosen_by_a_word_and_timed() {
    if !has_two_cores() {
        return;
    }
    let output = compare("--rounds 1 --one-placement --patterns halo-str:9");
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert!(text.contains("| halo-strided:9 |") && text.matches("halo-").count() == 1, "{text}");
}
