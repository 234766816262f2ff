//! A message or a collective with its arguments in plain form, as Python and Numba both make it.

use comm_core::internal::{agreement, untyped};
use unicomm::{Op, Reduce, Result, Status, Team};

use crate::array::{Contents, Shape, Span};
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

    /// Whether it reduces to a result as long as the input.
    #[inline]
    pub(crate) fn is_elementwise(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::Scan | Self::ExclusiveScan)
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
    /// Those of the input and the output, in a call for messages.
    pub(crate) contents: [Contents; 2],
    /// Whether it has an input that it only reads. Otherwise a reduction works in place.
    pub(crate) has_input: bool,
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
    /// A call on these arrays whose other arguments are yet to be set.
    #[inline]
    pub(crate) fn new(verb: Verb, dtype: Dtype, input: Option<Span>, output: Span) -> Self {
        Self {
            verb,
            dtype,
            input: input.unwrap_or(Span::EMPTY),
            output,
            op: Op::Sum,
            peer: 0,
            source: None,
            tag: None,
            counts: [&[]; 2],
            shape: 0,
            contents: [Contents(0); 2],
            has_input: input.is_some(),
        }
    }

    /// Takes the shapes of the input and the output, on a team of `size` ranks. `is_strict` also compares the two.
    #[inline]
    pub(crate) fn set_shapes(
        &mut self,
        [input, output]: [Shape; 2],
        size: usize,
        is_strict: bool,
    ) -> Result<(), Refusal> {
        if self.verb.kind().is_err() {
            self.contents = [input, output].map(|shape| Contents::of(self.dtype, shape));
            return Ok(());
        } else if input.code | output.code | input.row_code | output.row_code == 0 {
            return Ok(());
        }
        let (own, whole, bytes) = match self.verb {
            verb if verb.is_elementwise() && self.has_input => (input, output, self.input.len),
            Verb::Broadcast | Verb::Reduce | Verb::AllReduce | Verb::Scan | Verb::ExclusiveScan => {
                (output, output, 0)
            }
            Verb::Gather | Verb::AllGather => (input, output, self.input.len),
            Verb::Scatter | Verb::ReduceScatter => (output, input, self.output.len),
            Verb::AllToAll => (input, output, self.input.len / size),
            _ if is_strict => return self.set_rows(input.row_code, output.row_code),
            _ => return Ok(()),
        };
        self.shape = own.code;
        match is_strict && own != whole && own.code != 0 && whole.code != 0 {
            true => own.check_blocks(self.verb != Verb::AllToAll, whole, bytes / self.dtype.size.max(1)),
            false => Ok(()),
        }
    }

    /// In a call with counts the arrays differ from rank to rank, but their rows do not.
    #[cold]
    fn set_rows(&mut self, input: u32, output: u32) -> Result<(), Refusal> {
        // Where every rank has the whole, its shape counts. So blocks of any shapes can fill a flat one.
        self.shape = match self.verb {
            Verb::GatherVarying | Verb::ReduceScatterVarying => input,
            Verb::AllToAllVarying if input == 0 => 0,
            _ => output,
        };
        let (row, counts) = ((input.max(output) >> 1) as usize, self.counts.into_iter().flatten());
        if input != output && input != 0 && output != 0 {
            let [input, output] = [input >> 1, output >> 1];
            return Err(format!(
                "the input has rows of {input} and the output rows of {output}; give both the same last dimension, or \
                 pass one flat"
            )
            .into());
        }
        match counts.copied().find(|count| self.shape != 0 && !count.is_multiple_of(row * self.dtype.scale()))
        {
            Some(count) => Err(format!(
                "a count of {} splits a row of {row}; counts are in elements, not in rows",
                count / self.dtype.scale()
            )
            .into()),
            None => Ok(()),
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
        let ([sent, expected], room) = (self.contents, output.len());
        if matches!(self.verb, Verb::Send | Verb::SendRecv) {
            untyped::set_contents(team, sent.0);
        }
        match self.verb {
            Verb::Recv => return expected.check(team.recv(output, source, tag)?, room).map(Some),
            Verb::SendRecv => {
                let status = team.send_recv(input, peer, output, source, tag.unwrap_or(0))?;
                return expected.check(status, room).map(Some);
            }
            Verb::Reduce if self.has_input => team.reduce_into(input, output, op, peer),
            Verb::AllReduce if self.has_input => team.all_reduce_into(input, output, op),
            Verb::Scan if self.has_input => team.scan_into(input, output, op),
            Verb::ExclusiveScan if self.has_input => team.exclusive_scan_into(input, output, op),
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
