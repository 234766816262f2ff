//! A message or a collective with its arguments in plain form, as Python and Numba both make it.

use comm_core::internal::{agreement, untyped};
use unicomm::{Op, Reduce, Result, Status, Team};

use crate::array::{Shape, Span};
use crate::element::{Dtype, Element, with_type};
use crate::error::Refusal;

macro_rules! verbs {
    ($($name:ident = $text:literal),*; collectives: $($collective:ident),*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub(crate) enum Verb { $($name,)* $($collective,)* }

        impl Verb {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)* $(Self::$collective,)*];

            /// The collective as the core knows it, or else the name of the call.
            #[inline]
            pub(crate) fn kind(self) -> Result<agreement::Call, &'static str> {
                match self {
                    $(Self::$name => Err($text),)*
                    $(Self::$collective => Ok(agreement::Call::$collective),)*
                }
            }
        }
    };
}

verbs! {
    Send = "send", Recv = "recv", SendRecv = "send_recv";
    collectives: Barrier, Broadcast, Reduce, AllReduce, Scan, ExclusiveScan, ReduceScatter, Gather, Scatter, AllGather,
        AllToAll, GatherVarying, ScatterVarying, AllGatherVarying, AllToAllVarying, ReduceScatterVarying
}

impl Verb {
    #[inline]
    pub(crate) fn name(self) -> &'static str {
        self.kind().map_or_else(|name| name, agreement::Call::name)
    }
}

#[derive(Debug)]
pub(crate) struct Call<'a> {
    pub(crate) verb: Verb,
    pub(crate) dtype: Dtype,
    pub(crate) input: Span,
    /// Also the data of a call that works in place.
    pub(crate) output: Span,
    pub(crate) op: Op,
    /// The destination, or the root.
    pub(crate) peer: usize,
    pub(crate) source: Option<usize>,
    pub(crate) tag: Option<u32>,
    /// In the core's elements.
    pub(crate) counts: [&'a [usize]; 2],
    /// The code of the shape that the ranks compare.
    pub(crate) shape: u32,
}

/// The operator with this name for arrays of `dtype`. Those on truth values are logical.
#[inline]
pub(crate) fn operator(name: &[u8], dtype: Dtype) -> Result<Op, Refusal> {
    let op = match name {
        b"sum" => Op::Sum,
        b"prod" => Op::Prod,
        b"min" => Op::Min,
        b"max" => Op::Max,
        b"avg" => Op::Avg,
        b"and" => Op::And,
        b"or" => Op::Or,
        b"xor" => Op::Xor,
        _ => {
            let name = String::from_utf8_lossy(name);
            return Err(format!(
                "there is no operator {name:?}; use sum, prod, min, max, avg, and, or or xor"
            )
            .into());
        }
    };
    Ok(match (dtype.element, op) {
        (Element::Bool, Op::Sum | Op::Max) => Op::Or,
        // Unlike those of `Min` and `And`, its identity is 1.
        (Element::Bool, Op::Min | Op::And) => Op::Prod,
        (_, op) => op,
    })
}

pub(crate) const OVERLAP: &str = "the input and the output share memory; pass a copy of the input";

impl Call<'_> {
    /// Takes the shapes of the input and the output, on a team of `size` ranks. `is_strict` also compares the two.
    #[inline]
    pub(crate) fn set_shapes(
        &mut self,
        [input, output]: [Shape; 2],
        size: usize,
        is_strict: bool,
    ) -> Result<(), Refusal> {
        if input.code | output.code == 0 {
            return Ok(());
        }
        let (own, whole, bytes) = match self.verb {
            Verb::Broadcast | Verb::Reduce | Verb::AllReduce | Verb::Scan | Verb::ExclusiveScan => {
                (output, output, 0)
            }
            Verb::Gather | Verb::AllGather => (input, output, self.input.len),
            Verb::Scatter | Verb::ReduceScatter => (output, input, self.output.len),
            Verb::AllToAll => (input, output, self.input.len / size),
            _ => return Ok(()),
        };
        self.shape = own.code;
        match is_strict && own != whole && own.code != 0 && whole.code != 0 {
            true => own.check_blocks(self.verb != Verb::AllToAll, whole, bytes / self.dtype.size.max(1)),
            false => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn is_long(&self) -> bool {
        self.input.len + self.output.len > crate::interpreter::SHORT
    }

    /// Returns the status of a receive.
    ///
    /// # Safety
    /// The spans are alive, aligned and apart, and the output is writable unless it is a broadcast's on the root.
    #[inline]
    pub(crate) unsafe fn run(&self, team: &Team) -> Result<Option<Status>> {
        untyped::with_shape(team, self.shape, || {
            // SAFETY: the caller's promise.
            with_type!(self.dtype.element, T => self.run_on::<T>(team, unsafe { self.input.read() }, unsafe { self.output.write() }))
        })
    }

    #[inline(never)]
    fn run_on<T: Reduce>(&self, team: &Team, input: &[T], output: &mut [T]) -> Result<Option<Status>> {
        let &Self { op, peer, source, tag, counts: [counts, recv_counts], .. } = self;
        match self.verb {
            Verb::Recv => return team.recv(output, source, tag).map(Some),
            Verb::SendRecv => return team.send_recv(input, peer, output, source, tag.unwrap_or(0)).map(Some),
            Verb::Send => team.send(input, peer, tag.unwrap_or(0)),
            Verb::Barrier => team.barrier(),
            Verb::Broadcast => team.broadcast(output, peer),
            Verb::Reduce => team.reduce(output, op, peer),
            Verb::AllReduce => team.all_reduce(output, op),
            Verb::Scan => team.scan(output, op),
            Verb::ExclusiveScan => team.exclusive_scan(output, op),
            Verb::ReduceScatter => team.reduce_scatter(input, output, op),
            Verb::Gather => team.gather(input, output, peer),
            Verb::Scatter => team.scatter(input, output, peer),
            Verb::AllGather => team.all_gather(input, output),
            Verb::AllToAll => team.all_to_all(input, output),
            Verb::GatherVarying => team.gather_varying(input, output, counts, peer),
            Verb::ScatterVarying => team.scatter_varying(input, counts, output, peer),
            Verb::AllGatherVarying => team.all_gather_varying(input, output, counts),
            Verb::AllToAllVarying => team.all_to_all_varying(input, counts, output, recv_counts),
            Verb::ReduceScatterVarying => team.reduce_scatter_varying(input, counts, output, op),
        }
        .map(|()| None)
    }
}
