//! Reductions whose arithmetic is Python's: a function of the program, or numpy's for `longdouble`.

use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use unicomm::{Op, Result, Team};

use crate::call::{Call, Verb};
use crate::error::Refusal;
use crate::interpreter::call_back;

const SIZES: [usize; 7] = [1, 2, 4, 8, 16, 24, 32];

pub(crate) struct Function {
    /// From the bytes of two elements to those of one.
    combine: Py<PyAny>,
    /// What rank 0 gets of an exclusive scan.
    first: Vec<u8>,
    /// What it stands for, if anything.
    op: Option<Op>,
}

impl Function {
    #[cold]
    pub(crate) fn new(
        call: &Call<'_>,
        (op, built_in): (&Bound<'_, PyAny>, Option<Op>),
        like: &Bound<'_, PyAny>,
    ) -> Result<Self, Refusal> {
        let py = op.py();
        let made = py.import("unicomm._operators")?.call_method1("on_bytes", (op, like));
        let (combine, first) =
            made.and_then(|made| made.extract()).map_err(|error| error.value(py).to_string())?;
        if !SIZES.contains(&call.dtype.size) {
            return Err(format!(
                "a function combines elements of {SIZES:?} bytes, not {}; pad them",
                call.dtype.size
            )
            .into());
        } else if call.verb == Verb::ReduceScatterVarying {
            return Err("it takes only built-in operators and types; use reduce_scatter or all_reduce".into());
        }
        Ok(Self { combine, first, op: built_in })
    }

    /// # Safety
    /// As for [`Call::run`].
    #[cold]
    pub(crate) unsafe fn run(&self, call: &Call<'_>, team: &Team) -> Result<()> {
        // The core cannot compare functions, so this has the ranks compare their operators.
        self.op.map_or(Ok(()), |op| team.all_reduce::<f64>(&mut [], op))?;
        macro_rules! by_size {
            ($($size:literal)*) => {
                match call.dtype.size {
                    // SAFETY: the caller's promise.
                    $($size => unsafe { self.fold::<$size>(call, team, call.input.read(), call.output.write()) },)*
                    _ => unreachable!("the size is one of SIZES"),
                }
            };
        }
        by_size!(1 2 4 8 16 24 32)
    }

    fn fold<const N: usize>(
        &self,
        call: &Call<'_>,
        team: &Team,
        input: &[[u8; N]],
        output: &mut [[u8; N]],
    ) -> Result<()>
    where
        [u8; N]: bytemuck::Pod,
    {
        let raised = Cell::new(None);
        // Unwinding is how a function tells the core to fail the team.
        let combine = |left: [u8; N], right: [u8; N]| {
            call_back(|py| {
                self.combine.bind(py).call1((PyBytes::new(py, &left), PyBytes::new(py, &right)))?.extract()
            })
            .unwrap_or_else(|error| {
                raised.set(Some(error));
                resume_unwind(Box::new(()))
            })
        };
        // The core's calls with a function work in place. Only the root of a `reduce` has an output.
        let is_apart = call.has_input && call.verb.is_elementwise();
        let mut copy = if is_apart { input.to_vec() } else { Vec::new() };
        let (result, output) = if is_apart { (output, &mut copy[..]) } else { (&mut [][..], output) };
        let first = self.first.as_slice().try_into().unwrap_or([0; N]);
        let outcome = catch_unwind(AssertUnwindSafe(|| match call.verb {
            Verb::Reduce => team.reduce_with(output, combine, call.peer),
            Verb::Scan => team.scan_with(output, combine),
            Verb::ExclusiveScan => team.exclusive_scan_with(output, first, combine),
            Verb::ReduceScatter => team.reduce_scatter_with(input, output, combine),
            _ => team.all_reduce_with(output, combine),
        }));
        outcome.unwrap_or_else(|panic| Err(raised.take().unwrap_or_else(|| resume_unwind(panic))))?;
        result.copy_from_slice(&copy[..result.len()]);
        Ok(())
    }
}
