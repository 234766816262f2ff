//! Routines across a team. If one rank's part fails, all ranks get an error, so none is left waiting.

mod grid;
mod pipeline;
mod plan;
mod summa;

use comm_core::{Error, Op, Result, Team};

pub use self::grid::Grid;
use crate::element::Convert;
use crate::{Context, Number, Vector};

impl Context {
    /// The [`dot`](Self::dot) of vectors of which each rank has a part, of any length. Collective.
    ///
    /// All ranks get the same bits. If a rank's own part fails, it gets that error, and the others get
    /// [`Error::InvalidArgument`] with its number. The team stays usable.
    pub fn team_dot<'a, T: Number>(
        &self,
        team: &Team,
        x: impl Into<Vector<'a, T>>,
        y: impl Into<Vector<'a, T>>,
    ) -> Result<T> {
        combine("team_dot", team, self.dot(x, y), Op::Sum)
    }

    /// Likewise for [`dotc`](Self::dotc).
    pub fn team_dotc<'a, T: Number>(
        &self,
        team: &Team,
        x: impl Into<Vector<'a, T>>,
        y: impl Into<Vector<'a, T>>,
    ) -> Result<T> {
        combine("team_dotc", team, self.dotc(x, y), Op::Sum)
    }

    /// Likewise for [`nrm2`](Self::nrm2). Squaring the ranks' norms neither overflows nor underflows.
    pub fn team_nrm2<'a, T: Number>(&self, team: &Team, x: impl Into<Vector<'a, T>>) -> Result<T::Real> {
        let mine = self.nrm2(x);
        let largest = combine("team_nrm2", team, mine.clone(), Op::Max)?.blas_real_part();
        let scale = if largest > 0.0 && largest.is_finite() { largest } else { 1.0 };
        let mut squares = [(mine?.blas_real_part() / scale).powi(2)];
        team.all_reduce(&mut squares, Op::Sum)?;
        Ok(Convert::blas_from_real(scale * squares[0].sqrt()))
    }
}

/// Reduces the ranks' values. Whether any has failed rides along, so that success takes one collective.
fn combine<T: Number>(name: &'static str, team: &Team, mine: Result<T>, op: Op) -> Result<T> {
    let mut pair = mine.as_ref().map_or([T::zeroed(), T::blas_from_real(1.0)], |&value| [value, T::zeroed()]);
    team.all_reduce(&mut pair, op)?;
    if pair[1] != T::zeroed() {
        agree(name, team, mine)?;
    }
    Ok(pair[0])
}

/// Fails on every rank if it has on any.
fn agree<R>(name: &'static str, team: &Team, mine: Result<R>) -> Result<R> {
    let mut first = [if mine.is_ok() { usize::MAX } else { team.rank() }];
    team.all_reduce(&mut first, Op::Min)?;
    let mine = mine?;
    if first[0] == usize::MAX { Ok(mine) } else { Err(failed_on(name, first[0])) }
}

fn failed_on(name: &'static str, rank: usize) -> Error {
    Error::invalid(name, format!("it failed on rank {rank}, whose own error says why"))
}
