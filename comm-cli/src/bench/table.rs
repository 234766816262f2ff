//! The results as a table for a terminal.

use std::collections::BTreeMap;

use comm_cli::table::Table;

use super::record::Record;
use super::rows::{Row, heading, rows};
use crate::units::{counted, printable, scaled, size};

/// A title, and a row's cell if it has one. A column with no cell is left out.
type Column = (&'static str, fn(&Row<'_>) -> Option<String>);

const COLUMNS: [Column; 9] = [
    ("operation", |row| Some(row.ours.operation.clone())),
    ("size", |row| (row.ours.bytes > 0).then(|| size(row.ours.bytes))),
    ("cores", |row| row.placement().map(str::to_owned)),
    ("latency", |row| Some(scaled(row.ours.median_seconds, "s"))),
    ("spread", |Row { ours, .. }| {
        let width = ours.upper_quartile_seconds - ours.lower_quartile_seconds;
        Some(format!("{:.0}%", 100.0 * width / ours.median_seconds))
    }),
    ("bandwidth", |Row { ours, .. }| {
        (ours.bytes > 0).then(|| scaled(ours.bytes as f64 / ours.median_seconds, "B/s"))
    }),
    ("rate", |row| Some(scaled(1.0 / row.ours.median_seconds, "/s"))),
    ("MPI latency", |row| Some(scaled(row.theirs?.median_seconds, "s"))),
    ("ratio", |row| Some(format!("{:.2}", row.ratio()?))),
];

pub(super) fn render(record: &Record) -> String {
    let rows = rows(record);
    let columns = COLUMNS.iter().filter(|(_, cell)| rows.iter().any(|row| cell(row).is_some()));
    let heads = columns.clone().map(|&(title, _)| title.to_owned()).collect();
    let cells = |row| columns.clone().map(|(_, cell)| cell(row).unwrap_or_else(|| "-".to_owned())).collect();
    let table = Table([heads].into_iter().chain(rows.iter().map(cells)).collect());
    let sections = [heading(record), table.lines(), summary(&rows)];
    let section = |lines: &Vec<String>| lines.iter().map(|line| printable(line) + "\n").collect::<String>();
    sections.iter().filter(|lines| !lines.is_empty()).map(section).collect::<Vec<_>>().join("\n")
}

fn summary(rows: &[Row<'_>]) -> Vec<String> {
    let mut by_placement = BTreeMap::<_, Vec<_>>::new();
    for (row, ratio) in rows.iter().filter_map(|row| Some((row, row.ratio()?))) {
        by_placement.entry(row.placement()).or_default().push((row.ours, ratio));
    }
    let lines = by_placement.into_iter().rev().filter_map(|(placement, ratios)| {
        let mean = (ratios.iter().map(|(_, ratio)| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp();
        let &(worst, lowest) = ratios.iter().min_by(|left, right| left.1.total_cmp(&right.1))?;
        let cores = placement.map(|placement| format!(" on {placement} cores")).unwrap_or_default();
        let at = if worst.bytes > 0 { format!(" {}", size(worst.bytes)) } else { String::new() };
        Some(format!(
            "The geometric mean of {}{cores} is {mean:.2}, and the lowest is {lowest:.2} ({}{at}).",
            counted(ratios.len(), "ratio"),
            worst.operation
        ))
    });
    let mut lines: Vec<_> = lines.collect();
    if !lines.is_empty() {
        lines.insert(0, "A ratio is MPI's latency over unicomm's: above 1, unicomm is faster.".to_owned());
    }
    lines
}
