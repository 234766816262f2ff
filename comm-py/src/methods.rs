//! A team's messages and collectives, each with its non-blocking form.

use pyo3::prelude::*;

use crate::arguments::{Argument, Arguments, optional, refuse};
use crate::call::Verb;
use crate::element::{Dtype, Element};
use crate::error::{Outcome, Refusal};
use crate::request::Request;
use crate::team::Team;

/// Describes a message that was received or probed.
#[pyclass(frozen, eq, get_all, module = "unicomm")]
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Status {
    /// The rank that sent it.
    pub(crate) source: usize,
    /// Its tag.
    pub(crate) tag: u32,
    /// Its length: in elements after a receive, and in bytes after a probe.
    pub(crate) len: usize,
}

impl Status {
    #[inline]
    pub(crate) fn new(status: unicomm::Status, dtype: Dtype) -> Self {
        let len =
            if dtype.element == Element::Other { status.len.div_ceil(dtype.scale()) } else { status.len };
        Self { source: status.source, tag: status.tag, len }
    }
}

#[pymethods]
impl Status {
    fn __repr__(&self) -> String {
        format!("Status(source={}, tag={}, len={})", self.source, self.tag, self.len)
    }
}

/// An optional argument. A reduction that is given no operator still has one.
macro_rules! given {
    ($none:ident, op, $value:ident) => {
        Some(("op", $value.unwrap_or(&$none)))
    };
    ($none:ident, $role:ident, $value:ident) => {
        $value.map(|value| (stringify!($value), value))
    };
}

/// A row has the two methods, the verb, each argument with its role, and the signature that Python shows.
macro_rules! methods {
    ($(
        $(#[doc = $doc:literal])*
        $name:ident, $start:ident = $verb:ident($($needed:ident: $role:ident),*; $($other:ident: $other_role:ident),*) $shown:tt
    )*) => {$(
        #[pymethods]
        #[allow(unused_variables, clippy::needless_update)]
        impl Team {
            $(#[doc = $doc])*
            #[pyo3(signature = ($($needed,)* $($other = None),*), text_signature = $shown)]
            fn $name<'py>(
                &self,
                py: Python<'py>,
                $($needed: &Bound<'py, PyAny>,)*
                $($other: Option<&Bound<'py, PyAny>>),*
            ) -> Outcome<Option<Status>> {
                let none = pyo3::types::PyNone::get(py);
                let none: &Bound<'py, PyAny> = &none;
                Arguments {
                    $($role: Some((stringify!($needed), $needed)),)*
                    $($other_role: given!(none, $other_role, $other),)*
                    ..Arguments::default()
                }
                .run(py, self, Verb::$verb)
            }

            #[doc = concat!("Starts `", stringify!($name), "`. Leave the arrays alone until the request is complete.")]
            #[pyo3(signature = ($($needed,)* $($other = None),*), text_signature = $shown)]
            fn $start<'py>(
                &self,
                py: Python<'py>,
                $($needed: &Bound<'py, PyAny>,)*
                $($other: Option<&Bound<'py, PyAny>>),*
            ) -> Outcome<Request> {
                let none = pyo3::types::PyNone::get(py);
                let none: &Bound<'py, PyAny> = &none;
                Arguments {
                    $($role: Some((stringify!($needed), $needed)),)*
                    $($other_role: given!(none, $other_role, $other),)*
                    ..Arguments::default()
                }
                .start(py, self, Verb::$verb)
            }
        }
    )*};
}

methods! {
    /// Sends `array` to rank `to`. It may wait until the message is received.
    send, start_send = Send(array: input, to: peer; tag: tag) "($self, array, to, tag=0)"
    /// Receives the first message from `source` with this `tag`, which may be shorter than `array`, and returns its
    /// `Status`. `None` matches any rank or tag.
    ///
    /// The message must have the array's type and rows, unless one of the two is of bytes or is flat.
    recv, start_recv = Recv(array: output; source: source, tag: tag) "($self, array, source=None, tag=None)"
    /// Waits until every rank has called this. The team's earlier puts have then landed.
    barrier, start_barrier = Barrier(;) "($self)"
    /// Copies the root's `array` to every other rank's.
    broadcast, start_broadcast = Broadcast(array: output; root: peer) "($self, array, root=0)"
    /// Replaces each element of `array`, on every rank, with the result of `op` over all ranks.
    ///
    /// `op` is "sum", "prod", "min", "max", "avg", "and", "or", "xor", or a function of two elements.
    all_reduce, start_all_reduce = AllReduce(array: output; op: op) "($self, array, op='sum')"
    /// Like `all_reduce`, but only the root's `array` changes.
    reduce, start_reduce = Reduce(array: output; op: op, root: peer) "($self, array, op='sum', root=0)"
    /// Replaces `array` on rank `r` with the result of `op` over ranks 0 to `r`.
    scan, start_scan = Scan(array: output; op: op) "($self, array, op='sum')"
    /// Replaces `array` on rank `r` with the result of `op` over the ranks before `r`. Rank 0 gets the identity.
    exclusive_scan, start_exclusive_scan = ExclusiveScan(array: output; op: op) "($self, array, op='sum')"
    /// `all_reduce` that leaves `input` as it is, and puts the result in `output`.
    all_reduce_into, start_all_reduce_into = AllReduce(input: input, output: output; op: op) "($self, input, output, op='sum')"
    /// `reduce` into the root's `output`. Other ranks may pass `None` for that.
    reduce_into, start_reduce_into =
        Reduce(input: input, output: output; op: op, root: peer) "($self, input, output, op='sum', root=0)"
    /// `scan` into `output`.
    scan_into, start_scan_into = Scan(input: input, output: output; op: op) "($self, input, output, op='sum')"
    /// `exclusive_scan` into `output`.
    exclusive_scan_into, start_exclusive_scan_into =
        ExclusiveScan(input: input, output: output; op: op) "($self, input, output, op='sum')"
    /// Reduces `whole` over the ranks, and gives block `r` of the result to rank `r`'s `mine`.
    reduce_scatter, start_reduce_scatter = ReduceScatter(whole: input, mine: output; op: op) "($self, whole, mine, op='sum')"
    /// Collects every rank's `mine`, in rank order, in the root's `whole`. Other ranks may pass `None` for that.
    gather, start_gather = Gather(mine: input, whole: output; root: peer) "($self, mine, whole, root=0)"
    /// Deals the root's `whole` out in equal blocks, block `r` to rank `r`'s `mine`. Other ranks may pass `None` for it.
    scatter, start_scatter = Scatter(whole: input, mine: output; root: peer) "($self, whole, mine, root=0)"
    /// Collects every rank's `mine`, in rank order, in every rank's `whole`.
    all_gather, start_all_gather = AllGather(mine: input, whole: output;) "($self, mine, whole)"
    /// Sends block `j` of rank `i`'s `outgoing` to block `i` of rank `j`'s `incoming`.
    all_to_all, start_all_to_all = AllToAll(outgoing: input, incoming: output;) "($self, outgoing, incoming)"
    /// `gather` with `counts[r]` elements from rank `r`. Only the root's `whole` and `counts` are used.
    gather_varying, start_gather_varying =
        GatherVarying(mine: input, whole: output, counts: counts; root: peer) "($self, mine, whole, counts, root=0)"
    /// `scatter` with `counts[r]` elements for rank `r`. Only the root's `whole` and `counts` are used.
    scatter_varying, start_scatter_varying =
        ScatterVarying(whole: input, counts: counts, mine: output; root: peer) "($self, whole, counts, mine, root=0)"
    /// `all_gather` with `counts[r]` elements from rank `r`.
    all_gather_varying, start_all_gather_varying =
        AllGatherVarying(mine: input, whole: output, counts: counts;) "($self, mine, whole, counts)"
    /// `all_to_all` with `send_counts[r]` elements for rank `r`, and `recv_counts[r]` from it.
    all_to_all_varying, start_all_to_all_varying =
        AllToAllVarying(outgoing: input, send_counts: counts, incoming: output, recv_counts: recv_counts;)
        "($self, outgoing, send_counts, incoming, recv_counts)"
    /// `reduce_scatter` with `counts[r]` elements for rank `r`.
    reduce_scatter_varying, start_reduce_scatter_varying =
        ReduceScatterVarying(whole: input, counts: counts, mine: output; op: op) "($self, whole, counts, mine, op='sum')"
}

type Any<'a, 'py> = &'a Bound<'py, PyAny>;

fn named<'a, 'py>(name: &'static str, value: Option<Any<'a, 'py>>) -> Argument<'a, 'py> {
    value.map(|value| (name, value))
}

fn filter(
    operation: &'static str,
    source: Option<Any<'_, '_>>,
    tag: Option<Any<'_, '_>>,
) -> Outcome<(Option<usize>, Option<u32>)> {
    let both =
        optional(named("source", source)).and_then(|source| Ok((source, optional(named("tag", tag))?)));
    both.map_err(|refusal| refusal.of(operation))
}

#[pymethods]
impl Team {
    /// Sends `outgoing` to rank `to` and receives from `source` at the same time, both with `tag`. Returns the `Status`.
    #[pyo3(signature = (outgoing, to, incoming, source = None, tag = None))]
    #[pyo3(text_signature = "($self, outgoing, to, incoming, source=None, tag=0)")]
    fn send_recv<'py>(
        &self,
        outgoing: &Bound<'py, PyAny>,
        to: &Bound<'py, PyAny>,
        incoming: &Bound<'py, PyAny>,
        source: Option<&Bound<'py, PyAny>>,
        tag: Option<&Bound<'py, PyAny>>,
    ) -> Outcome<Option<Status>> {
        let (input, peer, output) =
            (Some(("outgoing", outgoing)), Some(("to", to)), Some(("incoming", incoming)));
        let (source, tag) = (named("source", source), named("tag", tag));
        Arguments { input, peer, output, source, tag, ..Arguments::default() }.run(
            outgoing.py(),
            self,
            Verb::SendRecv,
        )
    }

    /// Waits for a message and returns its `Status`, with its length in bytes, without receiving it.
    #[pyo3(signature = (source = None, tag = None))]
    fn probe(&self, source: Option<&Bound<'_, PyAny>>, tag: Option<&Bound<'_, PyAny>>) -> Outcome<Status> {
        let (source, tag) = filter("probe", source, tag)?;
        let status = self.enter("probe", (&[], false), |team| team.probe::<u8>(source, tag))?;
        Ok(Status::new(status, Dtype::of(Element::U8)))
    }

    /// Like `probe`, but returns `None` if no such message has arrived.
    #[pyo3(signature = (source = None, tag = None))]
    fn try_probe(
        &self,
        source: Option<&Bound<'_, PyAny>>,
        tag: Option<&Bound<'_, PyAny>>,
    ) -> Outcome<Option<Status>> {
        let (source, tag) = filter("try_probe", source, tag)?;
        let status = self.enter("try_probe", (&[], false), |team| team.try_probe::<u8>(source, tag))?;
        Ok(status.map(|status| Status::new(status, Dtype::of(Element::U8))))
    }

    /// Refuses the call with this name, for a reason that Python code has found.
    fn _refuse(&self, name: &str, detail: String) -> Outcome<()> {
        Err(match Verb::ALL.iter().find(|verb| verb.name() == name) {
            Some(&verb) => refuse(self, verb, Refusal(detail)),
            None => self.refuse_steps(name, Refusal(detail)),
        })
    }
}
