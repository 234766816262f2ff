//! The physics: heat diffuses from a spiral of burners, and leaves at the plate's edges.

use std::f64::consts::TAU;
use std::mem;
use std::ops::Range;

/// The temperature at the start, and beyond the edges.
const AMBIENT: f64 = 20.0;

/// How much of its difference from each neighbour a cell makes up in a step. Stable up to 0.25.
const DIFFUSIVITY: f64 = 0.2;

/// Some consecutive rows of the plate. With more ranks than rows, the last strips have none.
pub(crate) struct Strip {
    pub(crate) rows: Range<usize>,
    /// Those rows, between copies of the row above them and the row below.
    pub(crate) cells: Vec<f64>,
    /// The same, one step on.
    next: Vec<f64>,
    heating: Vec<f64>,
    size: usize,
}

impl Strip {
    /// `count` rows from `first`, of a cold plate of `size` by `size` cells.
    pub(crate) fn new(first: usize, count: usize, size: usize) -> Self {
        let (rows, cold) = (first..first + count, vec![AMBIENT; (count + 2) * size]);
        Self { heating: heating(rows.clone(), size), rows, cells: cold.clone(), next: cold, size }
    }

    /// Computes all but the top and bottom rows.
    pub(crate) fn compute_interior(&mut self) {
        (2..self.rows.len()).for_each(|y| self.compute_row(y));
    }

    /// Computes the top and bottom rows, which need the halos, and moves on to the next step.
    pub(crate) fn finish_step(&mut self) {
        if !self.rows.is_empty() {
            self.compute_row(1);
            self.compute_row(self.rows.len());
        }
        mem::swap(&mut self.cells, &mut self.next);
    }

    fn compute_row(&mut self, y: usize) {
        let size = self.size;
        let [above, row, below] = [y - 1, y, y + 1].map(|y| &self.cells[y * size..][..size]);
        let (next, heating) = (&mut self.next[y * size..][..size], &self.heating[(y - 1) * size..][..size]);
        // The first and last columns stay at the ambient temperature.
        for x in 1..size - 1 {
            let neighbours = above[x] + below[x] + row[x - 1] + row[x + 1];
            next[x] = row[x] + DIFFUSIVITY * (neighbours - 4.0 * row[x]) + heating[x];
        }
    }

    /// The most that any cell changed in the last step.
    pub(crate) fn largest_change(&self) -> f64 {
        let pairs = self.temperatures().iter().zip(&self.next[self.size..]);
        pairs.map(|(now, before)| (now - before).abs()).fold(0.0, f64::max)
    }

    /// Every cell, row by row.
    pub(crate) fn temperatures(&self) -> &[f64] {
        &self.cells[self.size..][..self.rows.len() * self.size]
    }
}

/// The degrees that each cell of these rows gains in a step.
fn heating(rows: Range<usize>, size: usize) -> Vec<f64> {
    let burners: Vec<_> = (0..3).flat_map(|arm| spiral_arm(arm, size as f64)).collect();
    let gain = &|x, y| if burners.iter().any(|burner| burner.covers(x, y)) { 1.0 } else { 0.0 };
    rows.flat_map(|y| (0..size).map(move |x| gain(x, y))).collect()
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
