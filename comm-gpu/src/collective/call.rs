//! The header with which every collective begins on the host, so that ranks that disagree queue nothing.

use std::fmt;

use bytemuck::{Pod, Zeroable};
use comm_core::{Error, Op, Result};

use super::number;
use crate::Gpu;
use crate::heap::Location;
use crate::team::agreement::{agree, gather};

macro_rules! kinds {
    ($($kind:ident = $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Kind { $($kind,)* }

        const NAMES: &[&str] = &[$($name),*];
    };
}

kinds! {
    Barrier = "barrier",
    Finalize = "finalize",
    Alloc = "alloc",
    AllocFlags = "alloc_flags",
    Broadcast = "broadcast",
    AllReduce = "all_reduce",
    ReduceScatter = "reduce_scatter",
    AllGather = "all_gather",
    AllToAll = "all_to_all",
}

impl Kind {
    pub(crate) fn name(self) -> &'static str {
        NAMES[self as usize]
    }
}

const OPS: [Op; 7] = [Op::Sum, Op::Prod, Op::Min, Op::Max, Op::And, Op::Or, Op::Xor];
const OUTSIDE: Location = Location::MAX;

/// It is short enough to be the inline payload of a collective of the host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Call {
    kind: u8,
    /// 1 if the rank shares its GPU. Then all ranks wait for each other without spinning.
    pub(super) is_shared: u8,
    /// 0, or one more than the operator's place in `OPS`.
    op: u8,
    /// 1 if the rank's own arguments are bad.
    is_refused: u8,
    root: u32,
    /// A number's place in its list, or the length of that list plus the size of any other type.
    element: u64,
    len: u64,
    /// Where the rank's data is in the heap, if it is.
    input: Location,
}

impl Call {
    pub(crate) fn new(kind: Kind) -> Self {
        Self { kind: kind as u8, input: OUTSIDE, ..Self::zeroed() }
    }

    pub(crate) fn of<T: Pod>(self, len: usize) -> Self {
        let element = number::position::<T>().unwrap_or(number::NAMES.len() + size_of::<T>());
        Self { element: element as u64, len: len as u64, ..self }
    }

    pub(super) fn op(self, op: Op) -> Self {
        Self { op: OPS.iter().position(|&known| known == op).map_or(0, |at| at as u8 + 1), ..self }
    }

    pub(super) fn root(self, root: usize) -> Self {
        Self { root: root as u32, ..self }
    }

    pub(super) fn at(self, input: Option<Location>) -> Self {
        Self { input: input.unwrap_or(OUTSIDE), ..self }
    }

    /// What must be the same on all ranks.
    fn common(self) -> Self {
        Self { input: OUTSIDE, is_shared: 0, ..self }
    }

    pub(super) fn input(self) -> Option<Location> {
        Some(self.input).filter(|&input| input != OUTSIDE)
    }

    pub(super) fn name(self) -> &'static str {
        NAMES.get(self.kind as usize).unwrap_or(&"an unknown call")
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        if self.kind > Kind::Finalize as u8 {
            match number::NAMES.get(self.element as usize) {
                Some(name) => write!(f, " of {} {name}", self.len),
                None => write!(
                    f,
                    " of {} of a {}-byte type",
                    self.len,
                    self.element as usize - number::NAMES.len()
                ),
            }?;
        }
        if let Some(op) = OPS.get(usize::from(self.op).wrapping_sub(1)) {
            write!(f, " with {op}")?;
        }
        if self.kind == Kind::Broadcast as u8 { write!(f, " from rank {}", self.root) } else { Ok(()) }
    }
}

impl Gpu {
    /// Tells all ranks of a call whose arguments have been `checked`, and returns that and every rank's call.
    pub(crate) fn announce<R>(&self, call: Call, checked: Result<R>) -> Result<(R, Vec<Call>)> {
        self.health.check()?;
        let calls = gather(
            &self.team,
            Call { is_refused: checked.is_err().into(), is_shared: self.shares_device().into(), ..call },
        );
        let calls = calls.map_err(|error| self.health.fail(renamed(error, call.name())))?;
        let is_same_kind = calls.iter().all(|other| other.kind == call.kind);
        if is_same_kind && calls.iter().any(|call| call.is_refused != 0) {
            return agree(&self.team, call.name(), checked).map(|checked| (checked, calls));
        }
        let Some(other) = calls.iter().position(|other| other.common() != calls[0].common()) else {
            return checked.map(|checked| (checked, calls));
        };
        let error = Error::mismatch(format!(
            "ranks disagree about a collective on their GPUs: rank 0 called {}, and rank {other} called {}",
            calls[0], calls[other]
        ));
        // No rank may leave before all know why, or a slow one would blame it for leaving.
        self.health.foresee(error.clone());
        _ = self.team.barrier();
        Err(self.health.fail(error))
    }
}

/// Words an error of the exchange of headers as one of the program's own call.
fn renamed(mut error: Error, name: &str) -> Error {
    if let Error::PeerLost { detail, .. } | Error::Timeout { detail, .. } = &mut error
        && let Some(rest) = detail.strip_prefix("all_gather")
    {
        *detail = format!("{name}{rest}");
    }
    error
}
