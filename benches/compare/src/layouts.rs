//! The comparison of nearly every call, on any number of nodes and ranks.

use std::collections::BTreeMap;
use std::fmt;
use std::io::{self, Write};
use std::path::Path;
use std::process::Command;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use comm_cli::table::Table;
use comm_cli::timing::{Case, Operation, Placement};

use crate::nodes::contender::{self, OPEN_MPI_UCX};
use crate::options::Options;
use crate::peers::{self, Installation, Peer};
use crate::program::Program;
use crate::samples::{Measurement, Samples};
use crate::table::Tables;
use crate::{machine, process, ranks, write_heading};

/// The last two spin without yielding, so they take milliseconds for a call where ranks outnumber cores.
const PEERS: [Peer; 4] = [Peer::Ompi4, Peer::Ompi5, Peer::Ucx, Peer::Mpich5];

/// So many nodes, with so many ranks on each.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Layout {
    pub(crate) nodes: usize,
    pub(crate) each: usize,
}

impl Layout {
    pub(crate) fn ranks(self) -> usize {
        self.nodes * self.each
    }

    fn cases(self, options: &Options) -> Vec<Case> {
        let usual = vec![8, 4 << 10, if self.ranks() > 8 { 128 << 10 } else { 1 << 20 }];
        Case::on_layouts(&if options.sizes.is_empty() { usual } else { options.sizes() })
    }
}

impl FromStr for Layout {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().split_once('x').map(|(nodes, each)| (nodes.parse(), each.parse())) {
            Some((Ok(nodes @ 1..=200), Ok(each @ 1..=256))) if nodes * each > 1 => Ok(Self { nodes, each }),
            _ => Err(
                "give 1 to 200 nodes and 1 to 256 ranks on each, and at least two ranks in all, such as 2x4",
            ),
        }
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}", self.nodes, self.each)
    }
}

/// The programs, of which unicomm's is the first.
struct Field<'a> {
    programs: Vec<(Option<Peer>, Program)>,
    installed: BTreeMap<Peer, Installation>,
    options: &'a Options,
    directory: &'a Path,
}

/// What was measured on one layout.
struct Outcome {
    layout: Layout,
    programs: Vec<&'static str>,
    cases: Vec<Case>,
    samples: Samples,
}

pub(crate) fn compare(options: &Options, machine: &str) -> Result<()> {
    let directory = tempfile::tempdir().context("could not make a directory for the peers' programs")?;
    let (installed, mut programs) = (peers::find(&options.prefixes), vec![(None, Program::unicomm()?)]);
    let usual = Vec::from_iter(PEERS.into_iter().filter(|peer| installed.contains_key(peer)));
    for &peer in options.peers.as_ref().unwrap_or(&usual) {
        ensure!(peer != Peer::Oshmem, "the layouts have no version for OpenSHMEM");
        let missing = || format!("{} is missing; run `cargo xtask setup`, or pass --prefix", peer.name());
        programs.push((
            Some(peer),
            Program::build(peer, installed.get(&peer).with_context(missing)?, directory.path())?,
        ));
    }
    let (field, mut busy_rounds) = (Field { programs, installed, options, directory: directory.path() }, 0);
    let outcomes = options.layouts.iter().map(|&layout| field.measure(layout, &mut busy_rounds));
    let outcomes = outcomes.collect::<Result<Vec<_>>>()?;

    let mut out = io::stdout().lock();
    write_heading(&mut out, options, machine, busy_rounds)?;
    field.programs.iter().try_for_each(|(_, it)| writeln!(out, "- `{}`: {}", it.name, it.description))?;
    for (outcome, placement) in outcomes.iter().flat_map(|outcome| Placement::ALL.map(|it| (outcome, it))) {
        let cores = if outcome.samples.has_one_placement {
            String::new()
        } else {
            format!(" on {} cores", placement.name())
        };
        let table = outcome.tables().placed(placement);
        if table.0.len() > 1 {
            write!(out, "\n### {}{cores} (microseconds)\n\n{table}", outcome.layout)?;
        }
    }
    write!(
        out,
        "\n### Ratios for each call, from its shortest size to its longest\n\n{}",
        by_call(&outcomes)
    )?;
    Ok(write!(out, "\n### Ratios on each layout\n\n{}", summary(&outcomes))?)
}

impl Field<'_> {
    fn measure(&self, layout: Layout, busy_rounds: &mut u32) -> Result<Outcome> {
        let (cases, mut samples, is_pair) =
            (layout.cases(self.options), Samples::default(), layout.ranks() == 2);
        let takes_part =
            |it: &&(Option<Peer>, _)| is_pair || matches!(it.0, None | Some(Peer::Ompi4 | Peer::Ompi5));
        let programs = Vec::from_iter(self.programs.iter().filter(takes_part));
        samples.has_one_placement = !is_pair || self.options.one_placement;
        // A pair's rounds are divided between two placements.
        let rounds = if is_pair { self.options.rounds } else { self.options.rounds.div_ceil(2) };
        for round in 1..=rounds {
            eprintln!("compare: {layout}, round {round} of {rounds}");
            *busy_rounds += u32::from(machine::is_busy()?);
            for &(peer, program) in &programs {
                let output = self.run(*peer, program, layout, &cases);
                samples.read(
                    program.name,
                    &output.with_context(|| format!("{} failed on {layout}", program.name))?,
                );
            }
        }
        Ok(Outcome { layout, programs: programs.iter().map(|it| it.1.name).collect(), cases, samples })
    }

    fn run(&self, peer: Option<Peer>, program: &Program, layout: Layout, cases: &[Case]) -> Result<String> {
        let page =
            tempfile::NamedTempFile::new_in(self.directory).context("could not make a file to meet in")?;
        let mut command = self.launch(peer, program, layout)?;
        command.envs(self.options.one_placement.then_some(("COMPARE_ONE_PLACEMENT", "1")));
        match peer {
            Some(_) => command.arg("calls").arg(page.path()),
            None => command.args([ranks::FLAG, "calls"]).arg(self.directory),
        };
        // The one-sided peers are Open MPI 4 and MPICH.
        let runs =
            |case: &&Case| !case.operation.is_one_sided() || !matches!(peer, Some(Peer::Ompi5 | Peer::Ucx));
        command.args(cases.iter().filter(runs).map(|&case| ranks::argument(case)));
        let output = process::run(&mut command, Duration::from_secs(self.options.deadline.into()))?.stdout;
        let ranks = format!("ranks {}", layout.ranks());
        ensure!(
            output.lines().any(|line| line == ranks),
            "{command:?} did not make one job of all its ranks"
        );
        Ok(output)
    }

    fn launch(&self, peer: Option<Peer>, program: &Program, layout: Layout) -> Result<Command> {
        if layout.nodes == 1 {
            let mut command = program.launch(layout.each, self.options);
            command.envs((peer == Some(Peer::Ompi4)).then_some(("OMPI_MCA_osc", "sm")));
            return Ok(command);
        }
        // MPICH's launcher gives each rank a session, which is the harder case for ranks that share a core.
        let starter = peer.unwrap_or(Peer::Mpich5);
        let installation =
            self.installed.get(&starter).context("MPICH 5 starts its ranks; run `cargo xtask setup`")?;
        let launcher = contender::launcher(starter, installation, layout);
        let mut command = contender::on_nodes(layout.nodes, &launcher, self.options)?;
        // Open MPI must keep shared memory inside each node.
        match peer {
            None => command.arg("UNICOMM_LINK=tcp"),
            Some(Peer::Ompi4) => command.args(["OMPI_MCA_pml=ob1", "OMPI_MCA_osc=pt2pt"]),
            Some(Peer::Ompi5) => command.arg("OMPI_MCA_pml=ob1"),
            Some(Peer::Ucx) => command.args(OPEN_MPI_UCX),
            Some(Peer::Mpich5) => command.arg("MPIR_CVAR_CH4_NETMOD=ofi"),
            Some(_) => &mut command,
        };
        command
            .args((layout.ranks() > 2).then_some("OMPI_MCA_mpi_yield_when_idle=1"))
            .arg(&program.executable);
        Ok(command)
    }
}

impl Outcome {
    fn tables(&self) -> Tables<'_> {
        Tables { samples: &self.samples, programs: &self.programs, cases: &self.cases }
    }

    /// The ratios of an operation's cases, under the placement that has most of all ratios.
    fn ratios(&self, operation: Operation) -> String {
        let ratio = |placement, case| Some(self.tables().ratio(Measurement::Pair(placement, case))?.1);
        let count =
            |&placement: &Placement| self.cases.iter().filter_map(|&case| ratio(placement, case)).count();
        let placement = Placement::ALL.into_iter().max_by_key(count).unwrap_or(Placement::Near);
        let cell = |&case| ratio(placement, case).map_or("-".into(), |ratio| format!("{ratio:.1}"));
        Vec::from_iter(self.cases.iter().filter(|case| case.operation == operation).map(cell)).join(" / ")
    }
}

fn by_call(outcomes: &[Outcome]) -> Table {
    let row = |first: &str, cell: &dyn Fn(&Outcome) -> String| {
        Vec::from_iter([first.to_owned()].into_iter().chain(outcomes.iter().map(cell)))
    };
    let rows = Operation::ALL.map(|operation| row(operation.name(), &|outcome| outcome.ratios(operation)));
    let rows = rows.into_iter().filter(|row| !row[1].is_empty());
    Table([row("call", &|outcome| outcome.layout.to_string())].into_iter().chain(rows).collect())
}

fn summary(outcomes: &[Outcome]) -> Table {
    let mut table = Table(Vec::new());
    for outcome in outcomes {
        for (index, mut row) in
            outcome.tables().summary().0.into_iter().enumerate().skip(table.0.len().min(1))
        {
            row.insert(0, if index == 0 { "layout".into() } else { outcome.layout.to_string() });
            table.0.push(row);
        }
    }
    table
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_layout_has_its_own_column_and_rows() {
        let outcome = |layout: &str, ours: f64| {
            let mut samples = Samples::default();
            samples.read(
                "unicomm",
                &format!("scan 8 near {ours}\nscan 64 near 1\nput_burst 8 far 1\n").repeat(3),
            );
            samples.read("peer", &"scan 8 near 8\nscan 64 near 1\nput_burst 8 far 3\n".repeat(3));
            let (programs, cases) = (vec!["unicomm", "peer"], Case::on_layouts(&[8, 64, 4096]));
            Outcome { layout: layout.parse().unwrap(), programs, cases, samples }
        };
        let outcomes = [outcome("1x2", 2.0), outcome("2x4", 32.0)];
        let text = format!("{}{}", by_call(&outcomes), summary(&outcomes));
        let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for row in [
            "| scan | 4.0 / 1.0 / - | 0.2 / 1.0 / - |",
            "| 1x2 | two-sided | near | 2 of 44 | 2.00 | 1.00 | scan 64 B |",
            "| 2x4 | two-sided | near | 2 of 44 | 0.50 | 0.25 | scan 8 B |",
            "| 2x4 | one-sided | far | 1 of 10 | 3.00 | 3.00 | put_burst 8 B |",
        ] {
            assert!(squeezed.contains(row), "no {row} in\n{text}");
        }
        for bad in ["", "2", "1x1", "0x4", "2x", "201x1", "2x2x2", "99999999999999999999x2"] {
            assert!(bad.parse::<Layout>().is_err(), "{bad}");
        }
    }
}
