//! Lays out the results between two nodes as Markdown tables.

use std::fmt;

use comm_cli::table::Table;
use comm_cli::timing::{Case, Placement};

use super::contender::{Contender, Role};
use crate::samples::{FEWEST, Measurement, Samples};
use crate::table::{geometric_mean, three_digits};

pub(super) struct Report<'a> {
    pub(super) samples: &'a Samples,
    pub(super) contenders: &'a [Contender],
    pub(super) cases: &'a [Case],
}

fn cell(value: Option<f64>, show: impl Fn(f64) -> String) -> String {
    value.map_or("-".into(), show)
}

impl Report<'_> {
    fn times(&self, name: &'static str, placement: Placement) -> Vec<Option<f64>> {
        self.cases.iter().map(|&case| self.samples.median(name, Measurement::Pair(placement, case))).collect()
    }

    /// In each case, the time of the fastest peer that `is_counted` divided by that of `name`.
    fn ratios(
        &self,
        name: &'static str,
        placement: Placement,
        is_counted: impl Fn(&str) -> bool,
    ) -> Vec<Option<f64>> {
        let peers = self.contenders.iter().filter(|peer| peer.role == Role::Peer && is_counted(peer.name));
        let theirs: Vec<_> = peers.map(|peer| self.times(peer.name, placement)).collect();
        let best = |index: usize| theirs.iter().filter_map(|times| times[index]).min_by(f64::total_cmp);
        let ours = self.times(name, placement).into_iter().enumerate();
        ours.map(|(index, time)| Some(best(index)? / time?)).collect()
    }

    /// A row for each contender and placement that `values` has any for. `mean` adds their geometric mean.
    fn table(
        &self,
        mean: bool,
        show: impl Fn(f64) -> String,
        values: impl Fn(&Contender, Placement) -> Vec<Option<f64>>,
    ) -> Table {
        let mut heads = vec!["program".to_owned(), "cores".to_owned()];
        heads.extend(self.cases.iter().map(Case::to_string).chain(mean.then(|| "geometric mean".into())));
        let mut table = Table(vec![heads]);
        for placement in Placement::ALL {
            for contender in self.contenders {
                let mut values = values(contender, placement);
                if values.iter().all(Option::is_none) {
                    continue;
                }
                let whole: Option<Vec<_>> = values.iter().copied().collect();
                values.extend(mean.then(|| whole.map(geometric_mean)));
                let labels = [contender.name, placement.name()].map(String::from);
                table.0.push(
                    labels.into_iter().chain(values.into_iter().map(|value| cell(value, &show))).collect(),
                );
            }
        }
        table
    }

    fn idle(&self) -> Table {
        let mut table = Table(vec![["program", "in a wait", "outside unicomm"].map(String::from).into()]);
        for &Contender { name, .. } in self.contenders {
            let shares =
                [true, false].map(|is_waiting| self.samples.median(name, Measurement::Idle { is_waiting }));
            if shares.iter().any(Option::is_some) {
                let cells = shares.map(|share| cell(share, |percent| format!("{percent:.2}")));
                table.0.push([name.to_owned()].into_iter().chain(cells).collect());
            }
        }
        table
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Times are medians, and a dash means fewer than {FEWEST} samples.")?;
        let times = self.table(false, three_digits, |one, placement| self.times(one.name, placement));
        let lead = self.table(
            true,
            |ratio| format!("{ratio:.2}"),
            |one, placement| match one.role {
                Role::Own => self.ratios(one.name, placement, |_| true),
                _ => Vec::new(),
            },
        );
        let cost = self.table(
            true,
            |ratio| format!("{:+.0}", (1.0 / ratio - 1.0) * 100.0),
            |one, placement| match one.role {
                Role::Over(library) => self.ratios(one.name, placement, |peer| peer == library),
                _ => Vec::new(),
            },
        );
        let sections = [
            ("Between two nodes (microseconds)", times),
            ("The best peer's time divided by unicomm's", lead),
            ("What the MPI link adds to its library (percent)", cost),
            ("An idle rank after 100 ms (percent of a core)", self.idle()),
        ];
        for (title, table) in sections.iter().filter(|(_, table)| table.0.len() > 1) {
            write!(f, "\n### {title}\n\n{table}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use comm_cli::timing::Operation::{AllReduce, PingPong};

    use super::*;

    #[test]
    fn own_links_meet_the_best_peer_and_the_mpi_link_its_library() {
        let mut samples = Samples::default();
        let entries = [
            ("tcp", Role::Own, [5.0, 20.0]),
            ("a", Role::Peer, [10.0, 50.0]),
            ("link/a", Role::Over("a"), [12.0, 60.0]),
            ("b", Role::Peer, [30.0, 10.0]),
        ];
        let contenders = entries.map(|(name, role, [pingpong, allreduce])| {
            samples
                .read(name, &format!("pingpong 8 near {pingpong}\nallreduce 8 near {allreduce}\n").repeat(3));
            let (launcher, variables) = Default::default();
            Contender { name, description: String::new(), role, launcher, variables, executable: "".into() }
        });
        samples.read("tcp", &"idle waiting 1.5\nidle outside 0.25\n".repeat(3));
        let cases = [PingPong.of(8), AllReduce.of(8)];
        let text = Report { samples: &samples, contenders: &contenders, cases: &cases }.to_string();
        let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for row in [
            "| tcp | near | 2.00 | 0.50 | 1.00 |",
            "| link/a | near | +20 | +20 | +20 |",
            "| tcp | 1.50 | 0.25 |",
        ] {
            assert!(squeezed.contains(row), "no {row} in\n{text}");
        }
    }
}
