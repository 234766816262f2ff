//! The results as an SVG image: three panels for each operation that has several sizes, and bars for the rest.

mod axis;
mod canvas;
mod panel;

use std::collections::BTreeMap;

use self::canvas::Canvas;
use self::panel::{PANEL_HEIGHT, PANEL_WIDTH, Quantity};
use super::record::{MPI, Record, UNICOMM};
use super::rows::{Row, heading, library_name, rows};
use crate::units::{scaled, size};

const MARGIN: f64 = 20.0;
const WIDTH: f64 = 3.0 * PANEL_WIDTH + 2.0 * MARGIN;
const BAR_HEIGHT: f64 = 18.0;
const LONGEST_BAR: f64 = 480.0;

pub(super) fn render(record: &Record) -> String {
    let (all, heading) = (rows(record), heading(record));
    let usual = usual_placement(&all);
    // A line through both placements would jump by more than the libraries differ.
    let cases = all.chunk_by(|left, right| {
        (&left.ours.operation, left.ours.bytes) == (&right.ours.operation, right.ours.bytes)
    });
    let shown: Vec<_> =
        cases.map(|case| case.iter().find(|row| row.placement() == usual).unwrap_or(&case[0])).collect();

    let mut canvas = Canvas::default();
    let mut y = MARGIN + 14.0;
    for (number, line) in heading.iter().enumerate() {
        canvas.text(
            (MARGIN, y),
            if number == 0 { "title" } else { "note" },
            &shortened(line, if number == 0 { 85 } else { 135 }),
        );
        y += if number == 0 { 22.0 } else { 17.0 };
    }
    legend(&mut canvas, y + 8.0, record, &shown, usual);
    y += 26.0;

    // A logarithmic axis has no place for a size of zero.
    let operations =
        shown.chunk_by(|left, right| left.ours.operation == right.ours.operation && left.ours.bytes > 0);
    let (curves, singles): (Vec<_>, Vec<_>) = operations.partition(|rows| rows.len() > 1);
    for rows in curves {
        let is_compared = rows.iter().any(|row| row.theirs.is_some());
        let third = if is_compared { Quantity::Ratio } else { Quantity::Rate };
        for (column, quantity) in [Quantity::Latency, Quantity::Bandwidth, third].into_iter().enumerate() {
            panel::draw(&mut canvas, (MARGIN + column as f64 * PANEL_WIDTH, y), rows, quantity, usual);
        }
        y += PANEL_HEIGHT;
    }
    let results = singles.iter().flat_map(|rows| [rows[0].ours].into_iter().chain(rows[0].theirs));
    let longest = results.map(|result| result.median_seconds).fold(0.0, f64::max);
    for rows in singles {
        y = bars(&mut canvas, y + 10.0, rows[0], longest, usual);
    }
    canvas.finish(WIDTH, y + MARGIN, &heading.join(". "))
}

/// The placement under which the most cases were timed.
fn usual_placement<'a>(rows: &'a [Row<'_>]) -> Option<&'a str> {
    let mut counts = BTreeMap::<_, usize>::new();
    rows.iter().for_each(|row| *counts.entry(row.placement()).or_default() += 1);
    counts.into_iter().max_by_key(|&(_, count)| count)?.0
}

fn legend(canvas: &mut Canvas, y: f64, record: &Record, shown: &[&Row<'_>], usual: Option<&str>) {
    let mut x = MARGIN;
    let is_compared = shown.iter().any(|row| row.theirs.is_some());
    for library in [UNICOMM, MPI].into_iter().filter(|&library| library == UNICOMM || is_compared) {
        let name = shortened(&library_name(record, library).unwrap_or(library.to_owned()), 36);
        canvas.line(&[(x, y - 4.0), (x + 32.0, y - 4.0)], &format!("curve {library}"));
        canvas.marker((x + 16.0, y - 4.0), library, false, &name);
        canvas.text((x + 40.0, y), "label", &name);
        x += 70.0 + 7.5 * name.chars().count() as f64;
    }
    let cores = usual.map(|usual| format!("On {} cores", shortened(usual, 12)));
    let hollow = shown
        .iter()
        .any(|row| row.placement() != usual)
        .then(|| "hollow: the cores lay otherwise".to_owned());
    canvas.text(
        (WIDTH - MARGIN, y),
        "note end",
        &cores.into_iter().chain(hollow).collect::<Vec<_>>().join("; "),
    );
}

/// Draws the latencies of one case from `y` down, and gives where they end.
fn bars(canvas: &mut Canvas, mut y: f64, row: &Row<'_>, longest: f64, usual: Option<&str>) -> f64 {
    let at = if row.ours.bytes > 0 { format!(" {}", size(row.ours.bytes)) } else { String::new() };
    canvas.text((MARGIN, y + 13.0), "panel", &shortened(&format!("{}{at}", row.ours.operation), 26));
    for result in [row.ours].into_iter().chain(row.theirs) {
        let (x, width) = (MARGIN + 220.0, LONGEST_BAR * result.median_seconds / longest);
        let library = if result.library == UNICOMM { UNICOMM } else { MPI };
        canvas.bar((x, y + 2.0), (width, BAR_HEIGHT - 4.0), library, row.placement() != usual);
        let name = if library == UNICOMM { "unicomm" } else { "MPI" };
        canvas.text(
            (x + width + 8.0, y + 13.0),
            "label",
            &format!("{name}: {}", scaled(result.median_seconds, "s")),
        );
        y += BAR_HEIGHT;
    }
    y
}

fn shortened(text: &str, most: usize) -> String {
    text.char_indices().nth(most).map_or(text.to_owned(), |(end, _)| format!("{}…", &text[..end]))
}
