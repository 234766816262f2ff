//! Every collective, alone or several at once in a scope.

mod folds;
mod moves;

use bytemuck::{cast_slice, cast_slice_mut};
use comm_test::data::{Buffer, assert_same};
use comm_test::serial::Serial;
use unicomm::{Complex, Indexed, Op, Result, Scope, Team, bf16};

use super::step::Step;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Barrier,
    Broadcast,
    Gather,
    Scatter,
    AllGather,
    AllToAll,
    Fold(folds::Kind, Op),
}

/// A call that has a blocking and a non-blocking form, with its buffers and what it must give.
struct Call {
    kind: Kind,
    root: usize,
    /// Empty in a call that works in place.
    input: Buffer,
    output: Buffer,
    expected: Vec<u8>,
}

pub(super) fn run(step: &mut Step<'_>) -> Result<()> {
    match step.shared.below(12) {
        0 | 1 => moves::with_counts(step),
        2 => moves::of_bytes(step),
        3 => folds::with_function(step),
        4 => run_calls::<u8>(step),
        5 => run_calls::<i64>(step),
        6 => run_calls::<bf16>(step),
        7 => run_calls::<Complex<f32>>(step),
        8 => run_calls::<Indexed<f64>>(step),
        9 => run_calls::<f32>(step),
        _ => run_calls::<f64>(step),
    }
}

/// Runs a few calls with nothing between them. Those that reduce take elements of `T`.
fn run_calls<T: Serial>(step: &mut Step<'_>) -> Result<()> {
    let (team, count) = (step.team, step.shared.any_scale(1..7));
    let draw =
        |step: &mut Step<'_>| if step.shared.one_in(2) { moves::draw(step) } else { folds::draw::<T>(step) };
    let mut calls = Vec::from_iter((0..count).map(|_| draw(step)));
    if step.shared.one_in(3) {
        team.scope(|scope| {
            for call in &mut calls {
                if step.shared.one_in(4) { call.run::<T>(team)? } else { call.start::<T>(scope)? }
            }
            step.dawdle();
            Ok(())
        })?;
        calls.iter().for_each(Call::check::<T>);
        return Ok(());
    }
    calls.iter_mut().try_for_each(|call| call.run::<T>(team))
}

impl Call {
    fn check<T>(&self) {
        let (kind, root, name) = (self.kind, self.root, std::any::type_name::<T>());
        assert_same(&self.output, &self.expected, format_args!("{kind:?} beside {name}, with root {root}"));
    }

    /// Checks at once, because the next call may be the one that fails.
    fn run<T: Serial>(&mut self, team: &Team) -> Result<()> {
        let (input, output, root) = (&self.input[..], &mut self.output[..], self.root);
        match self.kind {
            Kind::Barrier => team.barrier(),
            Kind::Broadcast => team.broadcast(output, root),
            Kind::Gather => team.gather(input, output, root),
            Kind::Scatter => team.scatter(input, output, root),
            Kind::AllGather => team.all_gather(input, output),
            Kind::AllToAll => team.all_to_all(input, output),
            Kind::Fold(kind, op) => {
                let (input, output): (&[T], &mut [T]) = (cast_slice(input), cast_slice_mut(output));
                match kind {
                    folds::Kind::AllReduce => team.all_reduce(output, op),
                    folds::Kind::Reduce => team.reduce(output, op, root),
                    folds::Kind::ReduceScatter => team.reduce_scatter(input, output, op),
                    folds::Kind::Scan => team.scan(output, op),
                    folds::Kind::ExclusiveScan => team.exclusive_scan(output, op),
                }
            }
        }?;
        self.check::<T>();
        Ok(())
    }

    fn start<'scope, T: Serial>(&'scope mut self, scope: &'scope Scope<'scope, '_>) -> Result<()> {
        let (input, output, root) = (&self.input[..], &mut self.output[..], self.root);
        match self.kind {
            Kind::Barrier => scope.barrier().map(drop),
            Kind::Broadcast => scope.broadcast(output, root).map(drop),
            Kind::Gather => scope.gather(input, output, root).map(drop),
            Kind::Scatter => scope.scatter(input, output, root).map(drop),
            Kind::AllGather => scope.all_gather(input, output).map(drop),
            Kind::AllToAll => scope.all_to_all(input, output).map(drop),
            Kind::Fold(kind, op) => {
                let (input, output): (&[T], &mut [T]) = (cast_slice(input), cast_slice_mut(output));
                let request = match kind {
                    folds::Kind::AllReduce => scope.all_reduce(output, op),
                    folds::Kind::Reduce => scope.reduce(output, op, root),
                    folds::Kind::ReduceScatter => scope.reduce_scatter(input, output, op),
                    folds::Kind::Scan => scope.scan(output, op),
                    folds::Kind::ExclusiveScan => scope.exclusive_scan(output, op),
                };
                request.map(drop)
            }
        }
    }
}
