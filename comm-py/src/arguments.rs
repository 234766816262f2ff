//! Makes a [`Call`] of Python's arguments, and runs or starts it.

use comm_core::internal::untyped::with_shape;
use pyo3::prelude::*;
use pyo3::types::PyString;

use crate::array::{Access, Array, Shape, Span};
use crate::call::{Call, OVERLAP, Verb, operator};
use crate::element::{Dtype, Element};
use crate::error::{Failure, Outcome, Refusal};
use crate::function::Function;
use crate::methods::Status;
use crate::request::Request;
use crate::team::Team;

/// An argument that was given, with its name.
pub(crate) type Argument<'a, 'py> = Option<(&'static str, &'a Bound<'py, PyAny>)>;

/// They are converted here and not by PyO3, since the other ranks must learn of a bad one.
#[derive(Default)]
pub(crate) struct Arguments<'a, 'py> {
    pub(crate) input: Argument<'a, 'py>,
    pub(crate) output: Argument<'a, 'py>,
    pub(crate) op: Argument<'a, 'py>,
    pub(crate) peer: Argument<'a, 'py>,
    pub(crate) source: Argument<'a, 'py>,
    pub(crate) tag: Argument<'a, 'py>,
    pub(crate) counts: Argument<'a, 'py>,
    pub(crate) recv_counts: Argument<'a, 'py>,
}

#[inline]
pub(crate) fn natural<T: TryFrom<i64>>(value: &Bound<'_, PyAny>, name: &str) -> Result<T, Refusal> {
    #[cold]
    fn refuse(value: &Bound<'_, PyAny>, name: &str, bits: usize) -> Refusal {
        format!("`{name}` must be a whole number from 0 to 2**{} - 1, not {value:?}", bits.min(63)).into()
    }
    let number = value.extract::<i64>().ok().and_then(|number| number.try_into().ok());
    number.ok_or_else(|| refuse(value, name, 8 * size_of::<T>()))
}

#[inline]
pub(crate) fn optional<T: TryFrom<i64>>(argument: Argument<'_, '_>) -> Result<Option<T>, Refusal> {
    argument.map(|(name, value)| natural(value, name)).transpose()
}

pub(crate) fn naturals((name, counts): (&str, &Bound<'_, PyAny>)) -> Result<Vec<usize>, Refusal> {
    let wrong = |_| Refusal::from(format!("`{name}` must be a sequence of whole numbers"));
    let len = counts.len().map_err(wrong)?;
    counts.try_iter().map_err(wrong)?.take(len).map(|count| natural(&count.map_err(wrong)?, name)).collect()
}

/// What a call's arguments have become.
#[derive(Default)]
struct Held {
    /// The input and the output.
    arrays: [Option<Array>; 2],
    counts: [Vec<usize>; 2],
    function: Option<Box<Function>>,
}

impl<'py> Arguments<'_, 'py> {
    #[inline(always)]
    fn convert(&self, team: &Team, verb: Verb, held: &mut Held) -> Result<Call<'static>, Refusal> {
        let (peer, source, tag) =
            (optional(self.peer)?.unwrap_or(0), optional(self.source)?, optional(self.tag)?);
        let is_root = peer == team.rank;
        let (uses_input, uses_output, uses_counts) = match verb {
            Verb::Scatter | Verb::ScatterVarying => (is_root, true, is_root),
            Verb::Gather | Verb::GatherVarying => (true, is_root, is_root),
            Verb::Reduce => (true, is_root || self.input.is_none(), true),
            _ => (true, true, true),
        };
        // Whatever can run the program's code comes before the arrays, which that could resize.
        for (counts, argument) in held.counts.iter_mut().zip([self.counts, self.recv_counts]) {
            if let Some(argument) = argument.filter(|_| uses_counts) {
                *counts = naturals(argument)?;
            }
        }
        let [input, output] = &mut held.arrays;
        if let Some((name, object)) = self.input.filter(|_| uses_input) {
            *input = Some(Array::of(object, name, Access::Read)?);
        }
        if let Some((name, object)) = self.output.filter(|_| uses_output) {
            let access = if verb == Verb::Broadcast && is_root { Access::Read } else { Access::Write };
            if let Some(input) = input.as_ref().filter(|_| Array::may_run_code(object)) {
                input.pin(object.py());
            }
            *output = Some(Array::of(object, name, access)?);
        }
        if let (Some(input), Some(output)) = (&mut *input, &*output) {
            if input.dtype != output.dtype {
                return Err(format!(
                    "the input holds {} and the output {}; give both one type",
                    input.dtype, output.dtype
                )
                .into());
            } else if verb.is_elementwise() && input.span.len != output.span.len {
                return Err("the input and the output differ in length; give both one shape".into());
            } else if input.span.overlaps(output.span) {
                if team.job.is_torchs { input.copy() } else { Err(OVERLAP.into()) }?;
            }
        }
        let dtype = input.as_ref().or(output.as_ref()).map_or(Dtype::of(Element::U8), |array| array.dtype);
        let shapes =
            [&*input, &*output].map(|array| array.as_ref().map_or(Shape::default(), |array| array.shape));
        let [input, output] = [&*input, &*output].map(|array| array.as_ref().map(|array| array.span));
        if dtype.element == Element::Other {
            held.counts.iter_mut().flatten().for_each(|count| *count = count.saturating_mul(dtype.scale()));
        }
        let counts = [&held.counts[0][..], &held.counts[1]];
        let mut call = Call {
            peer,
            source,
            tag,
            counts,
            ..Call::new(verb, dtype, input, output.unwrap_or(Span::EMPTY))
        };
        call.set_shapes(shapes, team.size, !team.job.is_torchs)?;
        if let Some((_, op)) = self.op {
            let name = op.cast::<PyString>().ok().and_then(|name| name.to_str().ok());
            let name = name.or(op.is_none().then_some("sum"));
            let built_in = name.map(|name| operator(name.as_bytes(), dtype)).transpose()?;
            match built_in.filter(|_| dtype.element != Element::Other) {
                Some(op) => call.op = op,
                None => {
                    held.arrays.iter().flatten().for_each(|array| array.pin(op.py()));
                    let like = self.input.or(self.output).map_or(op, |(_, array)| array);
                    held.function = Some(Function::new(&call, (op, built_in), like)?.into());
                }
            }
        }
        Ok(Call { counts: [&[]; 2], ..call })
    }

    #[inline(always)]
    pub(crate) fn run(&self, py: Python<'py>, team: &Team, verb: Verb) -> Outcome<Option<Status>> {
        let mut held = Held::default();
        let call = self.convert(team, verb, &mut held).map_err(|refusal| refuse(team, verb, refusal))?;
        let call = Call { counts: [&held.counts[0], &held.counts[1]], ..call };
        // SAFETY: `convert` has checked the arrays, which are held.
        let status = team.enter(verb.name(), (&held.arrays, call.is_long()), |team| unsafe {
            held.function.as_ref().map_or_else(
                || call.run(team),
                |function| with_shape(team, call.shape, || function.run(&call, team)).map(|()| None),
            )
        })?;
        Array::finish(py, held.arrays.iter_mut().flatten()).map_err(|refusal| refusal.of(verb.name()))?;
        Ok(status.map(|status| Status::new(status, call.dtype)))
    }

    #[inline(never)]
    pub(crate) fn start(&self, py: Python<'py>, team: &Team, verb: Verb) -> Outcome<Request> {
        let mut held = Held::default();
        let call = self.convert(team, verb, &mut held).and_then(|call| match held.function {
            Some(_) => Err("only a blocking call can run a function, or reduce this type; use that".into()),
            None => Ok(call),
        });
        let call = Call {
            counts: [&held.counts[0], &held.counts[1]],
            ..call.map_err(|refusal| refuse(team, verb, refusal))?
        };
        let result = self.output.map_or_else(|| py.None(), |(_, object)| object.clone().unbind());
        // SAFETY: `convert` has checked the arrays.
        unsafe { Request::start(py, team, &call, held.arrays, result) }
    }
}

#[cold]
pub(crate) fn refuse(team: &Team, verb: Verb, refusal: Refusal) -> Failure {
    match verb.kind() {
        Ok(collective) => team.refuse(collective, refusal),
        Err(name) => refusal.of(name),
    }
}
