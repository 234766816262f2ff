//! Multiplies two matrices that are spread over all ranks, checks the product and prints its speed.
//!
//!     UNICOMM_RANKS=4 cargo run --release --features blas --example summa -- [M [N [K]]]

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use unicomm::Op;
use unicomm::blas::{Context, Grid, Matrix, MatrixMut, Order::RowMajor};

/// Computes C = A * B, where A is M x K and B is K x N.
#[derive(Parser)]
struct Sizes {
    #[arg(default_value_t = 2048)]
    m: usize,
    /// By default, M.
    n: Option<usize>,
    /// By default, N.
    k: Option<usize>,
}

fn main() -> Result<()> {
    let Sizes { m, n, k } = Sizes::parse();
    let (n, k) = (n.unwrap_or(m), k.or(n).unwrap_or(m));
    let world = unicomm::init()?;
    let (context, grid) = (Context::new(&world)?, Grid::new(&world)?);

    let (a, b) = (Block::new(grid.block_of(m, k), a_at)?, Block::new(grid.block_of(k, n), b_at)?);
    let mut c = Block::new(grid.block_of(m, n), |_, _| f64::NAN)?;
    world.barrier()?;
    let start = Instant::now();
    context.summa(&grid, 1.0, a.view()?, b.view()?, 0.0, c.view_mut()?)?;
    let seconds = start.elapsed().as_secs_f64();

    let mut wrong = [c.count_wrong(k)];
    world.all_reduce(&mut wrong, Op::Sum)?;
    let (is_first, (rows, columns)) = (world.rank() == 0, grid.shape());
    grid.finalize()?;
    world.finalize()?;

    if is_first {
        let threads =
            context.threads().map_or(String::new(), |threads| format!(", threads per rank: {threads}"));
        println!(
            "{m} x {k} times {k} x {n} on a grid of {rows} x {columns} ({}{threads})",
            context.library()
        );
        println!("{seconds:.3} s, {:.1} GFLOP/s", 2e-9 * m as f64 * n as f64 * k as f64 / seconds);
        ensure!(wrong == [0], "{} elements differ from a serial run", wrong[0]);
        println!("Every element matches a serial run");
    }
    Ok(())
}

// The elements are small whole numbers, so every order of summing gives the same result. The rows of A and the
// columns of B repeat, so a few serial sums check the whole product.
const ROW_PERIOD: usize = 13;
const COLUMN_PERIOD: usize = 17;

fn a_at(row: usize, term: usize) -> f64 {
    ((row % ROW_PERIOD * 7 + term * (row % ROW_PERIOD + 1)) % 19) as f64 - 9.0
}

fn b_at(term: usize, column: usize) -> f64 {
    ((column % COLUMN_PERIOD * 5 + term * (column % COLUMN_PERIOD + 2)) % 23) as f64 - 11.0
}

/// This rank's part of a matrix, by rows.
struct Block {
    rows: Range<usize>,
    columns: Range<usize>,
    values: Vec<f64>,
}

impl Block {
    fn new((rows, columns): (Range<usize>, Range<usize>), at: fn(usize, usize) -> f64) -> Result<Self> {
        let mut block = Self { rows, columns, values: Vec::new() };
        let fits =
            block.values.try_reserve_exact(block.rows.len().saturating_mul(block.columns.len())).is_ok();
        ensure!(fits, "there is no room for a block of {} x {}", block.rows.len(), block.columns.len());
        let places = block.places();
        block.values.extend(places.map(|(row, column)| at(row, column)));
        Ok(block)
    }

    fn places(&self) -> impl Iterator<Item = (usize, usize)> + use<> {
        let columns = self.columns.clone();
        self.rows.clone().flat_map(move |row| columns.clone().map(move |column| (row, column)))
    }

    fn view(&self) -> unicomm::Result<Matrix<'_, f64>> {
        Matrix::new(&self.values, self.rows.len(), self.columns.len(), RowMajor)
    }

    fn view_mut(&mut self) -> unicomm::Result<MatrixMut<'_, f64>> {
        MatrixMut::new(&mut self.values, self.rows.len(), self.columns.len(), RowMajor)
    }

    fn count_wrong(&self, terms: usize) -> usize {
        let sum = |row, column| (0..terms).map(|term| a_at(row, term) * b_at(term, column)).sum();
        let sums: [[f64; COLUMN_PERIOD]; ROW_PERIOD] =
            std::array::from_fn(|row| std::array::from_fn(|column| sum(row, column)));
        let expected = self.places().map(|(row, column)| sums[row % ROW_PERIOD][column % COLUMN_PERIOD]);
        expected.zip(&self.values).filter(|(expected, found)| expected != *found).count()
    }
}
