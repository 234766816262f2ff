//! Runs a list of named checks, and prints how each went.

use std::time::Instant;

use anyhow::{Result, ensure};

pub(crate) type Step<'a> = (&'static str, &'a dyn Fn() -> Result<()>);

/// Runs those that are `chosen`, or all if none is. The `extra` ones exist only in a `full` run.
pub(crate) fn run(always: &[Step<'_>], extra: &[Step<'_>], full: bool, chosen: &[String]) -> Result<()> {
    let steps: Vec<_> = always.iter().chain(extra.iter().filter(|_| full)).copied().collect();
    let names: Vec<_> = steps.iter().map(|step| step.0).collect();
    for check in chosen {
        let more = if full { "" } else { ", and more with --full" };
        ensure!(
            names.contains(&check.as_str()),
            "there is no check {check:?}; there are {}{more}",
            names.join(", ")
        );
    }
    let is_chosen = |step: &Step<'_>| chosen.is_empty() || chosen.iter().any(|check| check == step.0);

    // One run shows every failure, not only the first.
    let mut summary = String::new();
    let mut all_passed = true;
    for (name, step) in steps.into_iter().filter(is_chosen) {
        let start = Instant::now();
        let outcome = step();
        all_passed &= outcome.is_ok();
        let result = outcome.map_or_else(|error| format!("FAILED: {error:#}"), |()| "passed".to_owned());
        summary += &format!("{name:<20}{:>5} s  {result}\n", start.elapsed().as_secs());
    }
    print!("\n{summary}");
    ensure!(all_passed, "a check failed");
    Ok(())
}
