//! One quantity of one operation, against the size.

use super::axis::Axis;
use super::canvas::{Canvas, Point};
use super::shortened;
use crate::bench::record::{MPI, UNICOMM};
use crate::bench::rows::Row;
use crate::units::{scaled, size};

pub(super) const PANEL_WIDTH: f64 = 300.0;
pub(super) const PANEL_HEIGHT: f64 = 210.0;

/// The room for the title and the labels: left, top, right and bottom.
const INSETS: [f64; 4] = [60.0, 34.0, 20.0, 30.0];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Quantity {
    Latency,
    Bandwidth,
    Rate,
    Ratio,
}

impl Quantity {
    fn title_and_unit(self) -> (&'static str, &'static str) {
        match self {
            Self::Latency => ("latency", "s"),
            Self::Bandwidth => ("bandwidth", "B/s"),
            Self::Rate => ("rate", "/s"),
            Self::Ratio => ("speed-up over MPI", "×"),
        }
    }

    fn of(self, row: &Row<'_>, library: &str) -> Option<f64> {
        let result = if library == UNICOMM { row.ours } else { row.theirs? };
        match self {
            Self::Latency => Some(result.median_seconds),
            Self::Bandwidth => Some(result.bytes as f64 / result.median_seconds),
            Self::Rate => Some(1.0 / result.median_seconds),
            Self::Ratio => row.ratio().filter(|_| library == UNICOMM),
        }
    }
}

/// `rows` have different sizes above zero, and rise.
pub(super) fn draw(
    canvas: &mut Canvas,
    (x, y): Point,
    rows: &[&Row<'_>],
    quantity: Quantity,
    usual: Option<&str>,
) {
    let (left, top) = (x + INSETS[0], y + INSETS[1]);
    let (right, bottom) = (x + PANEL_WIDTH - INSETS[2], y + PANEL_HEIGHT - INSETS[3]);
    let (title, unit) = quantity.title_and_unit();
    canvas.text((x, y + 18.0), "panel", &format!("{}: {title}", shortened(&rows[0].ours.operation, 20)));

    let values =
        rows.iter().flat_map(|row| [UNICOMM, MPI].map(|library| quantity.of(row, library))).flatten();
    let vertical =
        if quantity == Quantity::Ratio { Axis::ratios(values) } else { Axis::decades(values, unit) };
    let horizontal = Axis::sizes(&rows.iter().map(|row| row.ours.bytes).collect::<Vec<_>>());
    let x_of = |bytes| left + (right - left) * horizontal.share(bytes);
    let y_of = |value| bottom - (bottom - top) * vertical.share(value);

    for (bytes, label) in &horizontal.ticks {
        canvas.line(&[(x_of(*bytes), top), (x_of(*bytes), bottom)], "grid");
        canvas.text((x_of(*bytes), bottom + 16.0), "middle", label);
    }
    for (value, label) in &vertical.ticks {
        let class = if quantity == Quantity::Ratio && *value == 1.0 { "level" } else { "grid" };
        canvas.line(&[(left, y_of(*value)), (right, y_of(*value))], class);
        canvas.text((left - 7.0, y_of(*value) + 4.0), "end", label);
    }
    for library in [MPI, UNICOMM] {
        let point = |row: &Row<'_>, value| (x_of(row.ours.bytes as f64), y_of(value));
        let known: Vec<_> = rows.iter().filter_map(|row| Some((*row, quantity.of(row, library)?))).collect();
        let points: Vec<_> = known.iter().map(|&(row, value)| point(row, value)).collect();
        if points.len() > 1 {
            canvas.line(&points, &format!("curve {library}"));
        }
        for (row, value) in known {
            let amount =
                if quantity == Quantity::Ratio { format!("{value:.2}{unit}") } else { scaled(value, unit) };
            let tip = format!("{}: {amount}", size(row.ours.bytes));
            canvas.marker(point(row, value), library, row.placement() != usual, &tip);
        }
    }
}
