//! Compares `unicomm::patterns` with what programs write with MPI instead, which is in `peers/patterns.h`.

mod checkpoint;
mod halo;
mod mailbox;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_cli::table::Table;
use comm_cli::timing::{Batch, Harness, Placement};
use unicomm::Team;

use crate::nodes::contender::{self, Role};
use crate::options::Options;
use crate::peers::{self, Peer};
use crate::program::Program;
use crate::samples::FEWEST;
use crate::whole::median;
use crate::{machine, process, ranks, write_heading};

/// The cases of one name.
struct Family {
    name: &'static str,
    sizes: &'static [usize],
    /// Makes the data of a size, times the rounds, and checks the result. Both ranks see the directory.
    time: fn(&Team, &mut Harness, usize, &Path) -> Result<Vec<Batch>>,
}

const FAMILIES: &[Family] = &[
    Family { name: "halo-planes", sizes: halo::SIDES, time: halo::planes },
    Family { name: "halo-strided", sizes: halo::SIDES, time: halo::strided },
    Family { name: "halo-one-face", sizes: halo::SIDES, time: halo::one_face },
    Family { name: "mailbox", sizes: mailbox::ITEMS, time: mailbox::time },
    Family { name: "checkpoint-planes", sizes: checkpoint::SIDES, time: checkpoint::planes },
    Family { name: "checkpoint-strided", sizes: checkpoint::SIDES, time: checkpoint::strided },
    // Only MPI overwrites in place.
    Family { name: "checkpoint-in-place", sizes: checkpoint::SIDES, time: checkpoint::planes },
];

/// A program that takes part.
struct Entrant<'a> {
    name: &'static str,
    description: String,
    is_peer: bool,
    /// What starts its two ranks, without the program's arguments.
    command: Box<dyn Fn() -> Result<Command> + 'a>,
}

/// Microseconds, by placement, case and program.
type Times<'a> = BTreeMap<(Placement, &'a str, &'static str), Vec<f64>>;

/// Times the cases whose names contain any of `words`, or all if there are none. `WORD:SIZE` gives them another size.
pub(crate) fn compare(words: &[String], options: &Options, machine: &str) -> Result<()> {
    let all = FAMILIES.iter().flat_map(|it| it.sizes.iter().map(|size| format!("{}:{size}", it.name)));
    let (sized, parts): (Vec<_>, Vec<_>) = words.iter().partition(|word| word.contains(':'));
    let is_wanted = |case: &String| words.is_empty() || parts.iter().any(|&part| case.contains(part));
    let mut cases = Vec::from_iter(all.clone().filter(is_wanted));
    for word in sized {
        cases.extend(cases_of_size(word)?);
    }
    ensure!(!cases.is_empty(), "no case has any of those words: {}", Vec::from_iter(all).join(" "));
    let directory = tempfile::tempdir().context("could not make a directory for the peers' programs")?;
    let entrants = enlist(options, directory.path())?;

    let (mut times, mut busy_rounds) = (Times::new(), 0);
    for round in 1..=options.rounds {
        eprintln!("compare: round {round} of {}", options.rounds);
        busy_rounds += u32::from(machine::is_busy()?);
        for entrant in &entrants {
            let output = run(entrant, &cases, options, directory.path())
                .with_context(|| format!("{} failed; --peers leaves it out", entrant.name))?;
            for (placement, case, time) in output.lines().filter_map(|line| parse(line, &cases)) {
                times.entry((placement, case, entrant.name)).or_default().push(time);
            }
        }
    }

    let mut out = io::stdout().lock();
    let nodes = if options.nodes == 2 { "two nodes, one on each of " } else { "" };
    write_heading(&mut out, options, &format!("{nodes}{machine}"), busy_rounds)?;
    entrants.iter().try_for_each(|it| writeln!(out, "- `{}`: {}", it.name, it.description))?;
    for placement in Placement::ALL {
        let table = tabulate(&times, placement, &cases, &entrants);
        if table.0.len() > 1 {
            write!(out, "\n### Patterns on {} cores (microseconds a round)\n\n{table}", placement.name())?;
        }
    }
    Ok(())
}

fn cases_of_size(word: &str) -> Result<Vec<String>> {
    let (part, size) = word.split_once(':').unwrap_or_default();
    let families = Vec::from_iter(FAMILIES.iter().filter(|family| family.name.contains(part)));
    // The peers' programs count in a C `int`.
    let largest = families.iter().filter_map(|family| Some(2 * family.sizes.last()?)).min();
    let largest = largest.with_context(|| format!("no case has {part:?} in its name"))?;
    let size = size.parse().ok().filter(|size| (1..=largest).contains(size));
    let size = size.with_context(|| format!("the size in {word:?} must be from 1 to {largest}"))?;
    Ok(families.iter().map(|family| format!("{}:{size}", family.name)).collect())
}

/// unicomm comes first.
fn enlist<'a>(options: &'a Options, directory: &Path) -> Result<Vec<Entrant<'a>>> {
    if options.nodes == 2 {
        let entrant = |it: contender::Contender| Entrant {
            name: it.name,
            description: it.description.clone(),
            is_peer: it.role == Role::Peer,
            command: Box::new(move || it.command(options)),
        };
        return Ok(contender::enlist(options, directory)?.0.into_iter().map(entrant).collect());
    }
    let (mut programs, installed) = (vec![Program::unicomm()?], peers::find(&options.prefixes));
    let usual = Vec::from_iter(installed.keys().copied().filter(|&peer| peer != Peer::Oshmem));
    for &peer in options.peers.as_ref().unwrap_or(&usual) {
        ensure!(peer != Peer::Oshmem, "the patterns have no version for OpenSHMEM");
        let missing = || format!("{} is missing; run `cargo xtask setup`, or pass --prefix", peer.name());
        programs.push(Program::build(peer, installed.get(&peer).with_context(missing)?, directory)?);
    }
    let entrant = |(index, it): (usize, Program)| Entrant {
        name: it.name,
        description: it.description.clone(),
        is_peer: index > 0,
        command: Box::new(move || Ok(it.launch(2, options))),
    };
    Ok(programs.into_iter().enumerate().map(entrant).collect())
}

fn run(entrant: &Entrant<'_>, cases: &[String], options: &Options, directory: &Path) -> Result<String> {
    let page = tempfile::NamedTempFile::new_in(directory).context("could not make a file to meet in")?;
    let mut command = (entrant.command)()?;
    command.args((!entrant.is_peer).then_some(ranks::FLAG)).arg("patterns");
    command.arg(if entrant.is_peer { page.path() } else { directory }).args(cases);
    command.envs(options.one_placement.then_some(("COMPARE_ONE_PLACEMENT", "1")));
    let output = process::run(&mut command, Duration::from_secs(options.deadline.into()))?.stdout;
    ensure!(output.lines().any(|line| line == "ranks 2"), "{command:?} did not make one job of 2 ranks");
    Ok(output)
}

fn parse<'a>(line: &str, cases: &'a [String]) -> Option<(Placement, &'a str, f64)> {
    let [name, size, placement, time] = Vec::from_iter(line.split_whitespace())[..] else { return None };
    let case = cases.iter().find(|case| case.split_once(':') == Some((name, size)))?;
    Some((Placement::named(placement)?, case, time.parse().ok()?))
}

fn tabulate(times: &Times<'_>, placement: Placement, cases: &[String], entrants: &[Entrant<'_>]) -> Table {
    let heads = ["case"].into_iter().chain(entrants.iter().map(|it| it.name)).chain(["best peer", "ratio"]);
    let mut table = Table(vec![heads.map(String::from).collect()]);
    for case in cases {
        let time = |entrant: &Entrant<'_>| {
            let times = times.get(&(placement, case, entrant.name)).filter(|times| times.len() >= FEWEST)?;
            Some(median(times.iter().copied()))
        };
        let Some(own) = entrants.first().and_then(time) else { continue };
        let peers = entrants.iter().filter(|it| it.is_peer).filter_map(|it| Some((it.name, time(it)?)));
        let best = peers.min_by(|a, b| a.1.total_cmp(&b.1));
        let mut row = vec![case.clone()];
        row.extend(entrants.iter().map(|it| time(it).map_or("-".into(), crate::table::three_digits)));
        row.extend(best.map_or(["-".into(), "-".into()], |it| [it.0.into(), format!("{:.2}", it.1 / own)]));
        table.0.push(row);
    }
    table
}

/// What a rank of unicomm does. Returns the lines that `peers/patterns.h` prints.
pub(crate) fn time_cases(world: &Team, directory: &Path, cases: &[String]) -> Result<Vec<String>> {
    let is_across = world.topology().node_count() > 1;
    let mut harness = if is_across { Harness::across(world, directory)? } else { Harness::start(world)? };
    if std::env::var_os("COMPARE_ONE_PLACEMENT").is_some() {
        harness.pool_placements();
    }
    let mut lines = Vec::new();
    for case in cases {
        let (name, size) = case.split_once(':').unwrap_or_default();
        let family =
            FAMILIES.iter().find(|it| it.name == name).with_context(|| format!("no case `{case}`"))?;
        for batch in (family.time)(world, &mut harness, size.parse()?, directory)? {
            let microseconds = batch.elapsed.as_secs_f64() * 1e6 / batch.rounds as f64;
            lines.push(format!("{name} {size} {} {microseconds:.4}", batch.placement.name()));
        }
    }
    Ok(lines)
}
