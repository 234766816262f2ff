//! The physics: heat diffuses from a spiral of burners, and leaves at the plate's edges.

use std::f64::consts::TAU;
use std::mem;
use std::ops::Range;

/// The temperature at the start, and beyond the edges.
const AMBIENT: f64 = 20.0;

/// How much of its difference from each neighbour a cell makes up in a step. Stable up to 0.25.
const DIFFUSIVITY: f64 = 0.2;

type Row = Vec<f64>;

/// The rows that a rank works on. With more ranks than rows, the last ranks get none.
pub(crate) fn rows_of(rank: usize, ranks: usize, size: usize) -> Range<usize> {
    let first_row = |rank| size.min(rank * size / ranks.min(size));
    first_row(rank)..first_row(rank + 1)
}

/// Some consecutive rows of the plate.
pub(crate) struct Strip {
    /// The halo: a copy of the row above the strip.
    pub(crate) above: Row,
    pub(crate) rows: Vec<Row>,
    /// Likewise, of the row below it.
    pub(crate) below: Row,
    pub(crate) next: NextStep,
}

impl Strip {
    /// These rows of a cold plate of `size` by `size` cells.
    pub(crate) fn new(rows: Range<usize>, size: usize) -> Self {
        let cold = vec![AMBIENT; size];
        let next = NextStep { rows: vec![cold.clone(); rows.len()], heating: heating(rows, size) };
        Self { above: cold.clone(), rows: next.rows.clone(), below: cold, next }
    }

    /// Computes the top and bottom rows, which need the halos, and moves on to the next step.
    pub(crate) fn finish_step(&mut self) {
        let last = self.rows.len() - 1;
        for y in [0, last] {
            let above = if y == 0 { &self.above } else { &self.rows[y - 1] };
            let below = if y == last { &self.below } else { &self.rows[y + 1] };
            self.next.compute_row(y, above, &self.rows[y], below);
        }
        mem::swap(&mut self.rows, &mut self.next.rows);
    }

    /// The most that any cell changed in the last step.
    pub(crate) fn largest_change(&self) -> f64 {
        let (now, before) = (self.rows.iter().flatten(), self.next.rows.iter().flatten());
        now.zip(before).map(|(now, before)| (now - before).abs()).fold(0.0, f64::max)
    }

    /// Every cell, row by row.
    pub(crate) fn temperatures(&self) -> Vec<f64> {
        self.rows.concat()
    }
}

/// A strip's rows as they will be one step on.
pub(crate) struct NextStep {
    rows: Vec<Row>,
    heating: Vec<Row>,
}

impl NextStep {
    /// Computes all but the top and bottom rows.
    pub(crate) fn compute_interior(&mut self, now: &[Row]) {
        for (y, [above, row, below]) in (1..).zip(now.array_windows()) {
            self.compute_row(y, above, row, below);
        }
    }

    fn compute_row(&mut self, y: usize, above: &[f64], row: &[f64], below: &[f64]) {
        let (next, heating) = (&mut self.rows[y][..], &self.heating[y][..]);
        // The first and last columns stay at the ambient temperature.
        for x in 1..row.len() - 1 {
            let neighbours = above[x] + below[x] + row[x - 1] + row[x + 1];
            next[x] = row[x] + DIFFUSIVITY * (neighbours - 4.0 * row[x]) + heating[x];
        }
    }
}

/// The degrees that each cell of these rows gains in a step.
fn heating(rows: Range<usize>, size: usize) -> Vec<Row> {
    let burners: Vec<_> = (0..3).flat_map(|arm| spiral_arm(arm, size as f64)).collect();
    let gain = |x, y| if burners.iter().any(|burner| burner.covers(x, y)) { 1.0 } else { 0.0 };
    rows.map(|y| (0..size).map(|x| gain(x, y)).collect()).collect()
}

/// A hot disc, measured in cells.
struct Burner {
    x: f64,
    y: f64,
    radius: f64,
}

impl Burner {
    fn covers(&self, x: usize, y: usize) -> bool {
        (x as f64 + 0.5 - self.x).powi(2) + (y as f64 + 0.5 - self.y).powi(2) < self.radius.powi(2)
    }
}

/// One of three arms of burners, which grow as they wind outwards. Each covers at least one cell.
fn spiral_arm(arm: u32, size: f64) -> impl Iterator<Item = Burner> {
    (0..8).map(move |index| {
        let along = f64::from(index) / 7.0;
        let (sin, cos) = (TAU * (f64::from(arm) / 3.0 + 0.45 * along)).sin_cos();
        let distance = size * (0.06 + 0.31 * along);
        let radius = 0.75 + size * (0.009 + 0.012 * along);
        Burner { x: size / 2.0 + distance * cos, y: size / 2.0 + distance * sin, radius }
    })
}
