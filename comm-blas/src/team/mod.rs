//! Routines across a team. If one rank's part fails, all ranks get an error, so none is left waiting.

mod grid;
mod pipeline;
mod plan;
mod summa;

use comm_core::internal::OuterCall;
use comm_core::internal::agreement::{self, Call, Signature};
use comm_core::{Error, Op, Result, Team};

pub use self::grid::Grid;
use crate::element::Convert;
use crate::{Context, Number, Vector};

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
        combine(Signature::of::<T>(Call::TeamDot, 0), team, self.dot(x, y), Op::Sum)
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
        combine(Signature::of::<T>(Call::TeamDotc, 0), team, self.dotc(x, y), Op::Sum)
    }

    /// Likewise for [`nrm2`](Self::nrm2). Squaring the ranks' norms neither overflows nor underflows.
    #[track_caller]
    pub fn team_nrm2<'a, T: Number>(&self, team: &Team, x: impl Into<Vector<'a, T>>) -> Result<T::Real> {
        let _call = OuterCall::here();
        let mine = self.nrm2(x);
        let largest =
            combine(Signature::of::<T>(Call::TeamNrm2, 0), team, mine.clone(), Op::Max)?.blas_real_part();
        let scale = if largest > 0.0 && largest.is_finite() { largest } else { 1.0 };
        let mut squares = [(mine?.blas_real_part() / scale).powi(2)];
        team.all_reduce(&mut squares, Op::Sum)?;
        Ok(Convert::blas_from_real(scale * squares[0].sqrt()))
    }
}

/// Reduces the ranks' values. A second element is positive if any has failed, so that success takes one collective.
fn combine<T: Number>(signature: Signature, team: &Team, mine: Result<T>, op: Op) -> Result<T> {
    let mut pair = mine.as_ref().map_or([T::zeroed(), T::blas_from_real(1.0)], |&value| [value, T::zeroed()]);
    agreement::all_reduce(team, signature, &mut pair, op)?;
    if pair[1].blas_real_part() > 0.0 { agree(signature, team, mine) } else { Ok(pair[0]) }
}

/// Fails on every rank if it has on any.
fn agree<R>(signature: Signature, team: &Team, mine: Result<R>) -> Result<R> {
    agreement::agree(team, signature, mine, |rank, theirs| {
        Error::invalid(signature.name(), format!("it failed on rank {rank}: {theirs}"))
    })
}
