//! The matrix product across a grid, by van de Geijn and Watts's SUMMA.

use bytemuck::Zeroable;
use comm_core::internal::OuterCall;
use comm_core::internal::agreement::{Call, Signature};
use comm_core::{Error, Result};

use super::grid::broken;
use super::pipeline::{Buffers, Pipeline};
use super::plan::{self, CALL, CallRecord};
use super::{Grid, agree};
use crate::element::Convert;
use crate::{Context, Element, Matrix, MatrixMut, PointerMode};

impl Context {
    /// `c = alpha * a * b + beta * c`, for matrices of which each rank of `grid` passes one block. Collective.
    ///
    /// [`Grid::block_of`] cuts evenly, but any cut serves in which the ranks of a row of the grid have the same
    /// rows, those of a column the same columns, and `c` has the rows of `a` and the columns of `b`. Panels of `a`
    /// travel along the rows and panels of `b` along the columns, while the panels before them are multiplied.
    ///
    /// It needs [`PointerMode::Host`], and returns when `c` is complete. On GPUs the contexts must be on the
    /// devices that a `Gpu` of their ranks has.
    ///
    /// # Errors
    ///
    /// Blocks that do not fit together are an error on every rank, as is any rank's bad argument, and the grid
    /// stays usable. Ranks that differ in their type, or in whether they use a GPU, get [`Error::Mismatch`].
    /// After that, a lost rank or a timeout, the grid is not usable.
    #[track_caller]
    pub fn summa<'a, T: Element>(
        &self,
        grid: &Grid,
        alpha: T::Factor,
        a: impl Into<Matrix<'a, T>>,
        b: impl Into<Matrix<'a, T>>,
        beta: T::Factor,
        c: impl Into<MatrixMut<'a, T>>,
    ) -> Result<()> {
        let _call = OuterCall::here();
        let (a, b, mut c) = (a.into(), b.into(), c.into());
        let mut axes = grid.axes.borrow_mut();
        let checked = axes.as_ref().ok_or_else(broken).and_then(|_| self.check_blocks([&a, &b, &c.0]));
        let signature =
            Signature::of::<T>(if self.device().is_some() { Call::SummaOnGpu } else { Call::Summa }, 0);
        let mine =
            CallRecord::new(if checked.is_ok() { signature } else { signature.refused() }, [&a, &b, &c.0]);
        let mut all = vec![CallRecord::zeroed(); grid.team.size()];
        grid.team.all_gather(&[mine], &mut all)?;
        if all.iter().any(|record| record.signature.is_refused()) {
            return agree(Signature::new(Call::Summa), &grid.team, checked);
        } else if all.iter().any(|record| record.signature != signature) {
            // The ranks meet under their signatures, which fails the team and says who called what.
            return agree(signature, &grid.team, Ok(()));
        }
        let (rows, columns) = grid.shape();
        if rows * columns == 1 {
            return self.gemm(alpha, a, b, beta, c).and_then(|()| self.synchronize());
        }
        plan::check(&all, columns)?;
        if plan::is_empty(&all) {
            return Ok(());
        }
        let steps = plan::steps(&all, columns, grid.position());
        if steps.is_empty() {
            let scaled = self.gemm(alpha, a, b, beta, c).and_then(|()| self.synchronize());
            return agree(signature, &grid.team, scaled);
        }

        let pipeline =
            Pipeline { context: self, blocks: [a, b], steps: &steps, travels: [columns > 1, rows > 1] };
        let mut buffers = agree(signature, &grid.team, Buffers::new(&pipeline))?;
        // A rank whose own product fails still takes part in every broadcast.
        let (mut multiplied, mut beta) = (Ok(()), beta);
        let multiply = |a: Matrix<'_, T>, b: Matrix<'_, T>| {
            if multiplied.is_ok() {
                multiplied = self.gemm(alpha, a, b, beta, &mut c);
            }
            beta = Convert::blas_from_real(1.0);
        };
        let sent = pipeline.run(axes.as_mut().ok_or_else(broken)?, &mut buffers, multiply);
        if sent.is_err() {
            // Ranks along the other axis are waiting for this one, until its teams are gone.
            *axes = None;
        }
        // A rank that one axis has lost may just have given up. The whole team learns who is really gone or to blame.
        let own = if matches!(sent, Err(Error::PeerLost { .. })) { Ok(()) } else { sent.clone() };
        agree(signature, &grid.team, own.and(multiplied)).and(sent)
    }

    fn check_blocks<T: Element>(&self, [a, b, c]: [&Matrix<'_, T>; 3]) -> Result<()> {
        let call = self.begin(CALL)?;
        call.expect_mode("alpha", PointerMode::Host)?;
        let (a, b, c) = (call.matrix("a", a)?, call.matrix("b", b)?, call.matrix("c", c)?);
        call.check_apart("c", &c, &[("a", Some(&a)), ("b", Some(&b))])
    }
}
