//! Lays medians and ratios out as Markdown tables.

use std::fmt;

use comm_cli::table::Table;
use comm_cli::timing::{Case, Operation, Placement};

use crate::matching::{MATCHING, WAITING};
use crate::samples::{FEWEST, Measurement, Samples};

/// The results of a comparison.
#[derive(Debug)]
pub(crate) struct Tables<'a> {
    pub(crate) samples: &'a Samples,
    /// unicomm, and then the peers.
    pub(crate) programs: &'a [&'static str],
    pub(crate) cases: &'a [Case],
}

impl Tables<'_> {
    /// The fastest peer, and its time divided by unicomm's.
    pub(crate) fn ratio(&self, measurement: Measurement) -> Option<(&'static str, f64)> {
        let timed = |&program: &&'static str| Some((program, self.samples.median(program, measurement)?));
        let (ours, peers) = self.programs.split_first()?;
        let (best, time) = peers.iter().filter_map(timed).min_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((best, time / timed(ours)?.1))
    }

    /// A table of the rows that any program has a time for, in `unit` microseconds.
    fn times(&self, rows: impl IntoIterator<Item = (String, Measurement)>, unit: f64) -> Table {
        let heads = ["case"].iter().chain(self.programs).chain(&["best peer", "ratio"]);
        let mut table = Table(vec![heads.map(|&head| head.into()).collect()]);
        for (label, measurement) in rows {
            let medians = self.programs.iter().map(|program| self.samples.median(program, measurement));
            if medians.clone().all(|median| median.is_none()) {
                continue;
            }
            let mut row = vec![label];
            row.extend(medians.map(|median| median.map_or("-".into(), |time| three_digits(time / unit))));
            row.extend(match self.ratio(measurement) {
                Some((best, ratio)) => [best.into(), format!("{ratio:.2}")],
                None => ["-".into(), "-".into()],
            });
            table.0.push(row);
        }
        table
    }

    /// The times of the cases under one placement.
    pub(crate) fn placed(&self, placement: Placement) -> Table {
        let mut cases = self.cases.to_vec();
        cases.sort();
        self.times(cases.iter().map(|&case| (case.to_string(), Measurement::Pair(placement, case))), 1.0)
    }

    /// The geometric mean and the lowest of the ratios, for each placement and group of cases.
    pub(crate) fn summary(&self) -> Table {
        let heads = ["group", "placement", "cases", "geometric mean", "lowest", "lowest case"];
        let mut table = Table(vec![heads.map(String::from).into()]);
        type Includes = fn(Operation) -> bool;
        let groups: [(&str, Includes); 4] = [
            ("two-sided", |operation| !operation.is_one_sided()),
            ("one-sided", Operation::is_one_sided),
            ("put_signal", |operation| operation == Operation::PutSignal),
            ("allreduce_sym", |operation| operation == Operation::AllReduceSymmetric),
        ];
        for (group, includes) in groups {
            let cases: Vec<_> = self.cases.iter().filter(|case| includes(case.operation)).collect();
            for placement in Placement::ALL {
                let rated = |&&case: &&Case| Some((case, self.ratio(Measurement::Pair(placement, case))?.1));
                let ratios: Vec<_> = cases.iter().filter_map(rated).collect();
                let Some((worst, lowest)) = ratios.iter().min_by(|a, b| a.1.total_cmp(&b.1)) else {
                    continue;
                };
                let mean = geometric_mean(ratios.iter().map(|(_, ratio)| *ratio).collect());
                table.0.push(vec![
                    group.into(),
                    if self.samples.has_one_placement { "any" } else { placement.name() }.into(),
                    format!("{} of {}", ratios.len(), cases.len()),
                    format!("{mean:.2}"),
                    format!("{lowest:.2}"),
                    worst.to_string(),
                ]);
            }
        }
        table
    }
}

impl fmt::Display for Tables<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "Times are medians, and a dash means fewer than {FEWEST} samples. The ratio is the best"
        )?;
        writeln!(f, "peer's time divided by unicomm's, so above 1 unicomm is ahead.")?;
        let matching = MATCHING.map(|(name, label)| (label.into(), Measurement::Matching(name)));
        let queues = format!("Matching with {WAITING} waiting (microseconds a message)");
        let near = if self.samples.has_one_placement {
            "Two ranks (microseconds)"
        } else {
            "Two ranks on near cores (microseconds)"
        };
        let sections = [
            (near, self.placed(Placement::Near)),
            ("Two ranks on far cores (microseconds)", self.placed(Placement::Far)),
            (&queues, self.times(matching, 1.0)),
            ("Start to exit (milliseconds)", self.times([("2 ranks".into(), Measurement::Start)], 1e3)),
            ("Ratios on two ranks", self.summary()),
        ];
        for (title, table) in sections.iter().filter(|(_, table)| table.0.len() > 1) {
            write!(f, "\n### {title}\n\n{table}")?;
        }
        Ok(())
    }
}

pub(crate) fn geometric_mean(ratios: Vec<f64>) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

pub(crate) fn three_digits(time: f64) -> String {
    let decimals = [99.95, 9.995, 0.9995].iter().filter(|&&limit| time < limit).count();
    format!("{time:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_against_the_best_median_of_the_same_placement() {
        let mut samples = Samples::default();
        let mut report = |program, case: &str, times: &[f64]| {
            let lines: Vec<_> = times.iter().map(|time| format!("{case} {time}")).collect();
            samples.read(program, &format!("ranks 2\nUCX WARN some four words\n{}", lines.join("\n")));
        };
        report("unicomm", "pingpong 8 near", &[900.0, 0.5, 1.5, 0.1]);
        report("a", "pingpong 8 near", &[8.0; 3]);
        report("b", "pingpong 8 near", &[9.0; 3]);
        report("unicomm", "allreduce 1024 near", &[40.0; 3]);
        report("a", "allreduce 1024 near", &[1.0; 2]);
        report("b", "allreduce 1024 near", &[20.0; 3]);
        report("a", "allreduce 1024 far", &[2.0; 3]);
        report("unicomm", "put_signal 8 far", &[0.25; 3]);
        report("b", "put_signal 8 far", &[0.75; 3]);

        let cases = Case::compared(&Case::SIZES);
        let text = Tables { samples: &samples, programs: &["unicomm", "a", "b"], cases: &cases }.to_string();
        let squeezed = text.split_whitespace().collect::<Vec<_>>().join(" ");
        for row in [
            "| pingpong 8 B | 1.00 | 8.00 | 9.00 | a | 8.00 |",
            "| allreduce 1 KiB | 40.0 | - | 20.0 | b | 0.50 |",
            "| allreduce 1 KiB | - | 2.00 | - | - | - |",
            "| two-sided | near | 2 of 27 | 2.00 | 0.50 | allreduce 1 KiB |",
            "| one-sided | far | 1 of 10 | 3.00 | 3.00 | put_signal 8 B |",
            "| put_signal | far | 1 of 5 | 3.00 | 3.00 | put_signal 8 B |",
        ] {
            assert!(squeezed.contains(row), "no {row} in\n{text}");
        }
        assert!(!squeezed.contains("two-sided | far") && !squeezed.contains("Start"), "{text}");
    }
}
