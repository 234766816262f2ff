//! The comparison between two nodes, which `xtask/cluster/nodes` makes of namespaces.

pub(crate) mod contender;
mod report;

use std::fs;
use std::io::{self, Write};

use anyhow::{Context, Result, ensure};

use self::contender::{Contender, Task};
use self::report::Report;
use crate::machine;
use crate::options::{Options, Part};
use crate::samples::Samples;

pub(crate) fn compare(options: &Options, machine: &str) -> Result<()> {
    let directory = tempfile::tempdir().context("could not make a directory for the peers' programs")?;
    let (contenders, absent) = contender::enlist(options, directory.path())?;
    let tasks = [(Task::Cases, Part::TwoSided), (Task::Idle, Part::Idle)];
    let tasks: Vec<_> = tasks.into_iter().filter(|task| options.wants(task.1)).map(|task| task.0).collect();
    ensure!(!tasks.is_empty(), "on two nodes the parts are `two-sided` and `idle`");

    let (mut samples, mut failures) = (Samples::default(), Vec::new());
    let (mut was_busy, mut busy_rounds) = (machine::is_busy()?, 0);
    for round in 1..=options.rounds {
        eprintln!("compare: round {round} of {}", options.rounds);
        // An idle job takes several samples, which hardly vary.
        for &task in tasks.iter().filter(|&&task| task == Task::Cases || round == 1) {
            for contender in contenders.iter().filter(|contender| contender.does(task)) {
                if failures.contains(&contender.name) {
                    continue;
                }
                match contender.run(task, options, directory.path()) {
                    Ok(output) => samples.read(contender.name, &output),
                    Err(error) => {
                        eprintln!("compare: {} failed: {error:#}", contender.name);
                        failures.push(contender.name);
                    }
                }
            }
        }
        let is_busy = machine::is_busy()?;
        busy_rounds += u32::from(was_busy || is_busy);
        was_busy = is_busy;
    }

    let mut out = io::stdout().lock();
    crate::write_heading(&mut out, options, &format!("two nodes, one on each of {machine}"), busy_rounds)?;
    let usual = fs::read_to_string("/proc/sys/net/ipv4/tcp_congestion_control").unwrap_or_default();
    writeln!(
        out,
        "TCP's default congestion control is {}.\n",
        options.congestion.as_deref().unwrap_or(usual.trim())
    )?;
    for Contender { name, description, .. } in &contenders {
        writeln!(out, "- `{name}`: {description}{}", if failures.contains(name) { "; FAILED" } else { "" })?;
    }
    for name in absent {
        writeln!(out, "- `{name}`: not installed")?;
    }
    write!(out, "\n{}", Report { samples: &samples, contenders: &contenders, cases: &options.cases() })?;
    ensure!(failures.is_empty(), "{} failed, so the ratios are incomplete", failures.join(" and "));
    Ok(())
}
