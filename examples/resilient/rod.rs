//! The rod, and a rank's piece of it.

use unicomm::{Result, Team};

/// Consecutive cells of the rod.
#[derive(Clone, Default)]
pub(crate) struct Piece {
    /// The number of the first cell.
    pub(crate) start: usize,
    pub(crate) cells: Vec<f64>,
    /// The cells to the left and to the right. Beyond the rod's ends they stay at 0.
    beside: [f64; 2],
    /// The ranks that hold those.
    neighbours: [Option<usize>; 2],
}

/// The temperatures at step 0.
pub(crate) fn initial(cells: usize) -> Vec<f64> {
    (0..cells).map(|cell| (cell * 37 % 101) as f64).collect()
}

pub(crate) fn solve_serially(cells: usize, steps: usize) -> Vec<f64> {
    let mut piece = Piece::of(&initial(cells), 0, 1);
    (0..steps).for_each(|_| piece.relax());
    piece.cells
}

impl Piece {
    /// With more ranks than cells, the last ranks get none.
    pub(crate) fn of(rod: &[f64], rank: usize, ranks: usize) -> Self {
        let holders = ranks.min(rod.len());
        if rank >= holders {
            return Self::default();
        }
        let [start, end] = [rank, rank + 1].map(|rank| rank * rod.len() / holders);
        let neighbours = [rank.checked_sub(1), Some(rank + 1).filter(|&right| right < holders)];
        Self { start, cells: rod[start..end].into(), beside: [0.0; 2], neighbours }
    }

    pub(crate) fn exchange_ends(&mut self, team: &Team) -> Result<()> {
        // A send this short does not wait for its receive.
        for (neighbour, end) in self.neighbours.into_iter().zip([self.cells.first(), self.cells.last()]) {
            if let (Some(neighbour), Some(&end)) = (neighbour, end) {
                team.send(&[end], neighbour, 0)?;
            }
        }
        for (neighbour, beside) in self.neighbours.into_iter().zip(self.beside.chunks_mut(1)) {
            if let Some(neighbour) = neighbour {
                team.recv(beside, neighbour, 0)?;
            }
        }
        Ok(())
    }

    /// One step: each cell moves towards the mean of its neighbours.
    pub(crate) fn relax(&mut self) {
        let [mut left, last] = self.beside;
        for index in 0..self.cells.len() {
            let (old, right) = (self.cells[index], self.cells.get(index + 1).copied().unwrap_or(last));
            self.cells[index] = 0.5 * old + 0.25 * (left + right);
            left = old;
        }
    }
}
