//! The rod at one step, kept twice: each piece by its own rank and by another.

use unicomm::{Op, Result, Team};

use crate::rod::{self, Piece};

const TAG: u32 = 1;

/// Below any temperature.
const UNKNOWN: f64 = -1.0;

#[derive(Default)]
pub(crate) struct Checkpoint {
    step: usize,
    /// Where each piece starts, and its cells.
    pieces: Vec<(usize, Vec<f64>)>,
}

impl Checkpoint {
    pub(crate) fn save(team: &Team, step: usize, own: &Piece) -> Result<Self> {
        // Launchers give a node consecutive ranks, so the rank half a team away is on another node.
        let (me, ranks) = (team.rank(), team.size());
        let (to, from) = ((me + ranks / 2) % ranks, (me + ranks - ranks / 2) % ranks);
        let mut extent = [0; 2];
        team.send_recv(&[own.start, own.cells.len()], to, &mut extent, from, TAG)?;
        let mut copy = vec![0.0; extent[1]];
        team.send_recv(&own.cells, to, &mut copy, from, TAG)?;
        Ok(Self { step, pieces: vec![(own.start, own.cells.clone()), (extent[0], copy)] })
    }

    /// The step and the whole rod, from the pieces that `team` has left. If both holders of a piece are lost, that is
    /// step 0. A solver whose data does not fit one rank would send each piece only to its new owners.
    pub(crate) fn restore(&self, team: &Team, cells: usize) -> Result<(usize, Vec<f64>)> {
        let mut rod = vec![UNKNOWN; cells];
        for (start, piece) in &self.pieces {
            rod[*start..][..piece.len()].copy_from_slice(piece);
        }
        team.all_reduce(&mut rod, Op::Max)?;
        Ok(if rod.contains(&UNKNOWN) { (0, rod::initial(cells)) } else { (self.step, rod) })
    }
}
