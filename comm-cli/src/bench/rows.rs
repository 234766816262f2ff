//! What the table and the plot share: the words about a run, and its results lined up by case.

use std::collections::BTreeMap;

use super::record::{MPI, Measurement, Record, UNICOMM, quantile};
use crate::units::{counted, scaled};

/// Fewer batches than this under one placement are shown only if the case has nothing better.
pub(super) const FEWEST_BATCHES: usize = 3;

/// One case under one placement.
pub(super) struct Row<'a> {
    pub(super) ours: &'a Measurement,
    pub(super) theirs: Option<&'a Measurement>,
}

impl Row<'_> {
    /// How many times as fast unicomm is.
    pub(super) fn ratio(&self) -> Option<f64> {
        Some(self.theirs?.median_seconds / self.ours.median_seconds)
    }

    pub(super) fn placement(&self) -> Option<&str> {
        self.ours.placement.as_deref()
    }
}

/// By operation in the order of the record, then by size and placement.
pub(super) fn rows(record: &Record) -> Vec<Row<'_>> {
    let (mut operations, mut cases) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for (index, result) in record.results.iter().enumerate() {
        let first = *operations.entry(&result.operation).or_insert(index);
        cases.entry((first, result.bytes)).or_default().push(result);
    }
    cases.values().flat_map(|results| rows_of_case(results)).collect()
}

fn rows_of_case<'a>(results: &[&'a Measurement]) -> Vec<Row<'a>> {
    let of = |library| results.iter().copied().filter(move |result| result.library == library);
    let row = |ours: &'a Measurement| Row {
        ours,
        theirs: of(MPI).find(|theirs| theirs.placement == ours.placement),
    };
    let batches = |row: &Row<'_>| match row.theirs {
        Some(theirs) => theirs.batches.min(row.ours.batches),
        None if of(MPI).next().is_some() => 0,
        None => row.ours.batches,
    };
    let mut rows: Vec<_> = of(UNICOMM).map(row).collect();
    let enough = rows.iter().map(batches).max().unwrap_or_default().min(FEWEST_BATCHES);
    rows.retain(|row| batches(row) >= enough);
    rows.sort_by_key(|row| (row.placement() != Some("near"), &row.ours.placement));
    rows
}

/// A library as people know it: `unicomm 0.1.0`, `Open MPI v5.0.11`.
pub(super) fn library_name(record: &Record, name: &str) -> Option<String> {
    let version = record.libraries.iter().find(|library| library.name == name)?.version.as_deref();
    Some(match (name, version) {
        (MPI, Some(version)) => version.replace("Version: ", ""),
        (_, Some(version)) => format!("{name} {version}"),
        (_, None) => name.to_owned(),
    })
}

/// A title, the job, the machine, and then any warnings.
pub(super) fn heading(record: &Record) -> Vec<String> {
    let names: Vec<_> = [UNICOMM, MPI].iter().filter_map(|name| library_name(record, name)).collect();
    let memory = if record.device == "gpu" { "GPU" } else { &record.device };

    let ranks = record.nodes.iter().map(|node| node.ranks.len()).sum();
    let mut job = format!("{} on {}", counted(ranks, "rank"), counted(record.nodes.len(), "node"));
    job.extend(record.link.iter().map(|link| format!(" over {}", link.name)));
    if let Some([first, second]) = record.pair.filter(|_| ranks > 2) {
        let is_together =
            record.nodes.iter().any(|node| node.ranks.contains(&first) && node.ranks.contains(&second));
        job += &format!(
            "; the pair is ranks {first} and {second}, on {}",
            if is_together { "one node" } else { "two nodes" }
        );
    }

    let mut crossings = BTreeMap::<_, Vec<_>>::new();
    for (result, seconds) in
        record.results.iter().filter_map(|result| Some((result, result.crossing_seconds?)))
    {
        crossings.entry(&result.placement).or_default().push(seconds);
    }
    for (number, (placement, seconds)) in crossings.iter().rev().enumerate() {
        job += if number == 0 { "; a flag crosses between their cores in " } else { " or " };
        job += &scaled(quantile(seconds, 0.5), "s");
        job.extend(placement.iter().map(|placement| format!(" ({placement})")));
    }

    let gpus = record.nodes.iter().flat_map(|node| &node.gpus).map(|gpu| &gpu.name);
    let cpus = record.nodes.iter().filter_map(|node| node.cpu.as_ref());
    let mut parts = Vec::new();
    for part in gpus.chain(cpus).chain(record.nodes.iter().map(|node| &node.system)) {
        if !parts.contains(&part.as_str()) {
            parts.push(part.as_str());
        }
    }

    let mut lines = vec![format!("{}, in {memory} memory", names.join(" against ")), job, parts.join(", ")];
    if record.nodes.iter().any(|node| node.ranks.len() > node.allowed_cpus) {
        lines.push(
            "Warning: the ranks outnumber their CPUs, so these times are largely the scheduler's".to_owned(),
        );
    }
    if !record.optimized {
        lines.push(
            "Warning: this unicomm is a debug build; time one that was built with --release".to_owned(),
        );
    }
    lines
}
