//! Routines across a team. If one rank's part fails, all ranks get an error, so none is left waiting.

mod grid;
mod pipeline;
mod plan;
mod summa;

use comm_core::internal::{OuterCall, Watch};
use comm_core::{Error, Op, Result, Team};

pub use self::grid::Grid;
use crate::element::Convert;
use crate::{Context, Number, Vector};

const DOT: &str = "team_dot";
const DOTC: &str = "team_dotc";

impl Context {
    /// The [`dot`](Self::dot) of vectors of which each rank has a part, of any length. Collective.
    ///
    /// All ranks get the same bits. If a rank's own part fails, it gets that error, and the others get
    /// [`Error::InvalidArgument`] with its number. The team stays usable. Ranks that disagree about the
    /// routine or the type get [`Error::Mismatch`], and the team fails.
    #[track_caller]
    pub fn team_dot<'a, T: Number>(
        &self,
        team: &Team,
        x: impl Into<Vector<'a, T>>,
        y: impl Into<Vector<'a, T>>,
    ) -> Result<T> {
        let _call = OuterCall::here();
        combine(DOT, team, self.dot(x, y), Op::Sum)
    }

    /// Likewise for [`dotc`](Self::dotc).
    #[track_caller]
    pub fn team_dotc<'a, T: Number>(
        &self,
        team: &Team,
        x: impl Into<Vector<'a, T>>,
        y: impl Into<Vector<'a, T>>,
    ) -> Result<T> {
        let _call = OuterCall::here();
        combine(DOTC, team, self.dotc(x, y), Op::Sum)
    }

    /// Likewise for [`nrm2`](Self::nrm2). Squaring the ranks' norms neither overflows nor underflows.
    #[track_caller]
    pub fn team_nrm2<'a, T: Number>(&self, team: &Team, x: impl Into<Vector<'a, T>>) -> Result<T::Real> {
        let _call = OuterCall::here();
        let mine = self.nrm2(x);
        let largest = combine("team_nrm2", team, mine.clone(), Op::Max)?.blas_real_part();
        let scale = if largest > 0.0 && largest.is_finite() { largest } else { 1.0 };
        let mut squares = [(mine?.blas_real_part() / scale).powi(2)];
        team.all_reduce(&mut squares, Op::Sum)?;
        Ok(Convert::blas_from_real(scale * squares[0].sqrt()))
    }
}

/// Reduces the ranks' values. A count of those that conjugate rides along, and is infinite if any has failed,
/// so that success takes one collective.
fn combine<T: Number>(name: &'static str, team: &Team, mine: Result<T>, op: Op) -> Result<T> {
    let conjugates = u8::from(name == DOTC);
    let (value, mark) =
        mine.as_ref().map_or((T::zeroed(), f64::INFINITY), |&value| (value, conjugates.into()));
    let mut pair = [value, T::blas_from_real(mark)];
    team.all_reduce(&mut pair, op)?;
    let count = pair[1].blas_real_part();
    if count.is_infinite() {
        agree(name, team, mine)?;
    } else if count != 0.0 && count != team.size() as f64 {
        let mut all = vec![0; team.size()];
        team.all_gather(&[conjugates], &mut all)?;
        let other = all.iter().position(|&theirs| theirs != all[0]).unwrap_or_default();
        let [first, second] = [0, other].map(|rank| [DOT, DOTC][usize::from(all[rank])]);
        return Err(disagree(team, format!("rank 0 called {first}, and rank {other} called {second}")));
    }
    Ok(pair[0])
}

/// Fails the team, once all of its ranks have found the same `difference`.
fn disagree(team: &Team, difference: String) -> Error {
    let error = Error::mismatch(format!("ranks disagree about a collective: {difference}"));
    // No rank may fail it before all know why, or a slow one would blame that rank.
    _ = team.barrier();
    Watch::new(team).fail(error.clone());
    error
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
