"""The calls of torch's process group, over a team.

Every call starts a request, and a blocking one then waits for it. So the team is in use only for a moment,
and any thread may make calls, as with Gloo. torch renames its methods from version to version, so some have
two names.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd import profiler

from .._core import Request, Team, wait_any
from .._errors import Error, InvalidArgument, Timeout, Unusable
from . import _store
from ._cuda import Cuda
from ._profile import NAME, Event
from ._work import Completer, Done, Finish, Work, run

_DONE = Done()
_KINDS = {
    "SUM": "sum",
    "AVG": "avg",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "PREMUL_SUM": "premul_sum",
}
_KINDS |= {"BAND": "and", "BOR": "or", "BXOR": "xor"}
_OPERATORS = {getattr(dist.ReduceOp, kind): name for kind, name in _KINDS.items()}
# torch's tags are below this.
_MONITOR_TAG = 1 << 31


class _Options:
    """In place of torch's options, for shorter forms such as `group.broadcast(tensor, root)`."""

    asyncOp = True

    def __init__(self, root: int = 0, op: Any = dist.ReduceOp.SUM, timeout: timedelta | None = None) -> None:
        self.rootRank, self.reduceOp = root, op if type(op) is dist.ReduceOp else dist.ReduceOp(op)
        self.timeout = timedelta(0) if timeout is None else timeout


class _Destroyed:
    def __getattr__(self, _name: str) -> NoReturn:
        raise Unusable("the process group has been destroyed")


def _plain(tensor: Tensor) -> Tensor:
    """The result of a functional collective is a wrapper until it is waited for."""
    return tensor.trigger_wait() if type(tensor) is not Tensor and hasattr(tensor, "trigger_wait") else tensor


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([_plain(tensor).detach().reshape(-1) for tensor in tensors])


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether a list needs no counts. Only then do the ranks compare shapes."""
    return all(tensor.shape == tensors[0].shape for tensor in tensors)


def _memory(tensors: Sequence[Tensor]) -> list[tuple[int, int, int]]:
    return [(it.data_ptr(), it.numel(), it.untyped_storage().nbytes()) for it in tensors]


def _deal(flat: Tensor, tensors: Sequence[Tensor]) -> Finish:
    before = _memory(tensors)

    def finish() -> None:
        # torch would crash in a copy to a storage that has been freed.
        if _memory(tensors) != before:
            raise InvalidArgument(
                "a tensor was resized or given other memory while the call had it; wait for the call first"
            )
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    return finish


def _each(steps: Sequence[Finish | None]) -> Finish | None:
    return (lambda: [step() for step in steps if step]) if any(steps) else None


class Calls:
    """The collectives and messages of one group, which is a job of its own."""

    def _open(self, store: dist.Store, rank: int, size: int, timeout: timedelta, serves_cuda: bool) -> None:
        self._rank, self._size, self._seconds = rank, size, timeout.total_seconds()
        # A wait on a GPU has no timeout of its own.
        self._team: Team = _store.join(
            store, rank, size, timeout, **({"timeout": timeout} if serves_cuda else {})
        )
        self._serves_cuda = serves_cuda
        self._cuda: Cuda | None = None
        self._lock, self._completer = threading.Lock(), Completer()
        self._last: Sequence[Request[Any]] = ()

    def getBackendName(self) -> str:
        return NAME

    def _on(self, device: torch.device) -> Cuda:
        """With the lock. The first call is collective."""
        if self._cuda is None:
            self._cuda = Cuda(self._team, device)
        return self._cuda

    def set_timeout(self, timeout: timedelta) -> None:
        self._seconds = timeout.total_seconds()

    def abort(self) -> None:
        with contextlib.suppress(Unusable):
            self._team._fail("the process group was aborted")
        if (cuda := self._cuda) is not None:
            self._cuda = None
            cuda.abort()

    def shutdown(self) -> None:
        """Leaves the group once its collectives are over. Only after CUDA calls does it wait for others."""
        with contextlib.suppress(Error):
            for request in self._last:
                request.wait(self._seconds)
        self._completer.stop()
        cuda, self._cuda = self._cuda, None
        self._team, self._last = _Destroyed(), ()  # type: ignore[assignment]
        if cuda is not None:
            cuda.finalize()

    # The steps that calls share.

    def _run(
        self,
        start: str,
        each: Sequence[tuple[Any, ...]],
        inputs: Sequence[Tensor],
        result: list[Tensor],
        opts: Any,
        finish: Finish | None = None,
    ) -> dist.Work:
        """Calls the team's method `start` with `each` of the arguments. A profile shows the `inputs`."""
        event = Event(start, inputs) if profiler._is_profiler_enabled else None
        if self._serves_cuda and inputs and inputs[0].is_cuda:
            with self._lock:
                work = self._on(inputs[0].device).collective(
                    start.removeprefix("start_"), each, result, finish
                )
            if event is not None:
                event.end()
            return work
        with self._lock:
            method = getattr(self._team, start)
            self._last = requests = (method(*each[0]),) if len(each) == 1 else [method(*it) for it in each]
        seconds = opts.timeout.total_seconds()
        if seconds <= 0:
            seconds = self._seconds
        if opts.asyncOp:
            return Work(requests, result, finish, seconds, self._completer, event)
        for request in requests:
            request.wait(seconds)
        if finish is not None:
            run(finish)
        if event is not None:
            event.end()
        return _DONE

    def _refuse(self, call: str, detail: str) -> NoReturn:
        with self._lock:
            self._team._refuse(call, detail)

    def _only(self, call: str, items: Sequence[Any]) -> Any:
        if len(items) != 1:
            self._refuse(call, f"it takes the tensors of one device, not of {len(items)}")
        item = items[0]
        return item if type(item) is Tensor or isinstance(item, list) else _plain(item)

    def _check_list(
        self, call: str, tensors: Sequence[Tensor], like: Tensor, is_even: bool = False
    ) -> list[int]:
        """The elements of each."""
        counts = [tensor.numel() for tensor in tensors]
        if len(tensors) != self._size:
            self._refuse(
                call, f"the list has {len(tensors)} tensors, but needs one for each of {self._size} ranks"
            )
        for tensor in tensors:
            if (tensor.dtype, tensor.device) != (like.dtype, like.device):
                found, wanted = (f"{it.dtype} on {it.device}" for it in (tensor, like))
                self._refuse(
                    call, f"the list has a tensor of {found}, and the call is on {wanted}; give all one type"
                )
        if is_even and set(counts) != {like.numel()}:
            self._refuse(call, f"the list's tensors have {counts} elements, but each needs {like.numel()}")
        for tensor in tensors if is_even else ():
            if tensor.shape != like.shape:
                ours, theirs = ([extent for extent in it.shape if extent != 1] for it in (tensor, like))
                if ours != theirs and min(len(ours), len(theirs)) > 1:
                    self._refuse(
                        call, f"the list has the shape {list(tensor.shape)}, but needs {list(like.shape)}"
                    )
        return counts

    def _operator(
        self, call: str, opts: Any, source: Tensor, target: Tensor
    ) -> tuple[Any, Tensor, Finish | None]:
        """The team's operator, what to give it, and what is then left to do."""
        op = _OPERATORS.get(opts.reduceOp.op)
        if op == "avg" and not (source.is_floating_point() or source.is_complex()):
            return "sum", source, lambda: target.div_(self._size, rounding_mode="trunc")
        if op == "premul_sum":
            factor = opts.reduceOp.__getstate__()[1]
            run(lambda: source.mul_(factor) if source is target else None)
            return "sum", source if source is target else source.detach() * factor, None
        if op is None:
            self._refuse(call, f"there is no operator {opts.reduceOp.op}")
        return op, source, None

    # Reductions.

    def allreduce(self, tensors: Any, opts: Any = None, **short: Any) -> dist.Work:
        if type(opts) is not dist.AllreduceOptions:
            tensors = [tensors] if isinstance(tensors, Tensor) else tensors
            opts = _Options(**short) if opts is None else _Options(op=opts, **short)
        tensor = self._only("all_reduce", tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        op, _, finish = self._operator("all_reduce", opts, tensor, tensor)
        return self._run("start_all_reduce", ((tensor, op),), tensors, tensors, opts, finish)

    def _allreduce_sparse(self, tensor: Tensor, opts: Any) -> dist.Work:
        """Gathers the ranks' entries and adds them. It first waits to learn how many each has."""
        if _OPERATORS.get(opts.reduceOp.op) != "sum":
            self._refuse("all_reduce", "sparse tensors have only the operator SUM")
        mine = tensor.detach().coalesce()
        counts = torch.empty(self._size, dtype=torch.int64)
        self._allgather_base(counts, torch.tensor([mine._nnz()])).wait()
        parts = mine._indices().t(), mine._values()
        indices, values = wholes = [part.new_empty(int(counts.sum()), *part.shape[1:]) for part in parts]
        each = [
            (part, whole, (counts * part.shape[1:].numel()).tolist())
            for part, whole in zip(parts, wholes, strict=True)
        ]

        def finish() -> None:
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(
                    torch.sparse_coo_tensor(
                        indices.t(), values, tensor.shape, check_invariants=True
                    ).coalesce()
                )

        return self._run("start_all_gather_varying", each, parts, [tensor], opts, finish)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> dist.Work:
        opts, tensors = opts or _Options(), [_plain(tensor) for tensor in tensors]
        steps = [self._operator("all_reduce", opts, tensor, tensor) for tensor in tensors]
        each, finish = [(tensor, op) for op, tensor, _ in steps], _each([step[2] for step in steps])
        return self._run("start_all_reduce", each, tensors, tensors, opts, finish)

    def reduce(self, tensors: Any, opts: Any = 0, *more: Any, **short: Any) -> dist.Work:
        if isinstance(tensors, Tensor):
            tensors, opts = [tensors], _Options(short.pop("root", opts), *more, **short)
        tensor, opts = self._only("reduce", tensors), opts or _Options()
        is_root = opts.rootRank == self._rank
        op, source, finish = self._operator("reduce", opts, tensor, tensor if is_root else torch.empty(0))
        each = [(source, op, opts.rootRank)]
        return self._run("start_reduce", each, tensors, tensors, opts, finish if is_root else None)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        if isinstance(outputs, Tensor):
            outputs, inputs, opts = (
                [outputs],
                [inputs],
                _Options(**short) if opts is None else _Options(op=opts, **short),
            )
        output, parts, opts = (
            self._only("reduce_scatter", outputs),
            self._only("reduce_scatter", inputs),
            opts or _Options(),
        )
        counts = self._check_list("reduce_scatter", parts, output, is_even := _are_alike(parts))
        op, whole, finish = self._operator("reduce_scatter", opts, _flat(parts), output)
        if is_even:
            return self._run("start_reduce_scatter", [(whole, output, op)], parts, outputs, opts, finish)
        each = [(whole, counts, output, op)]
        return self._run("start_reduce_scatter_varying", each, parts, outputs, opts, finish)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        opts = opts or _Options()
        steps = [
            self._operator("reduce_scatter", opts, _plain(whole), mine)
            for whole, mine in zip(inputs, outputs, strict=True)
        ]
        each = [(whole, _plain(mine), op) for (op, whole, _), mine in zip(steps, outputs, strict=True)]
        return self._run("start_reduce_scatter", each, inputs, outputs, opts, _each([it[2] for it in steps]))

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    _reduce_scatter_base = reduce_scatter_single

    # Collectives that move data.

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> dist.Work:
        if type(opts) is not dist.BarrierOptions:
            opts = _Options(timeout=opts or timeout)
        if self._cuda is not None:
            with self._lock:
                self._cuda.synchronize()
        return self._run("start_barrier", ((),), (), [], opts)

    def broadcast(self, tensors: Any, opts: Any = 0, **short: Any) -> dist.Work:
        if type(opts) is not dist.BroadcastOptions:
            tensors, opts = (
                [tensors] if isinstance(tensors, Tensor) else tensors,
                _Options(short.pop("root", opts), **short),
            )
        tensor = self._only("broadcast", tensors)
        return self._run("start_broadcast", ((tensor, opts.rootRank),), tensors, tensors, opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        each = ((_plain(input), _plain(output)),)
        return self._run("start_all_gather", each, (input,), [output], opts or _Options())

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        pairs = [(_plain(mine), _plain(whole)) for mine, whole in zip(inputs, outputs, strict=True)]
        return self._run("start_all_gather", pairs, inputs, outputs, opts or _Options())

    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced

    def _gather_lists(
        self, lists: Sequence[Sequence[Tensor]], inputs: Sequence[Tensor], opts: Any
    ) -> dist.Work:
        are_even = [_are_alike(parts) for parts in lists]
        counts = [self._check_list("all_gather", *each) for each in zip(lists, inputs, are_even, strict=True)]
        inputs = [_plain(mine) for mine in inputs]
        wholes = [mine.new_empty(sum(each)) for mine, each in zip(inputs, counts, strict=True)]
        if all(are_even):
            start, arguments = "start_all_gather", list[Any](zip(inputs, wholes, strict=True))
        else:
            start, arguments = "start_all_gather_varying", list(zip(inputs, wholes, counts, strict=True))
        finish = _each([_deal(whole, parts) for whole, parts in zip(wholes, lists, strict=True)])
        return self._run(start, arguments, inputs, [part for parts in lists for part in parts], opts, finish)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None, **short: Any) -> dist.Work:
        if isinstance(inputs, Tensor):
            outputs, inputs, opts = [outputs], [inputs], None
        parts, mine = self._only("all_gather", outputs), self._only("all_gather", inputs)
        return self._gather_lists([parts], [mine], opts or _Options(**short))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any = None
    ) -> dist.Work:
        if any(len(parts) != len(inputs) for parts in outputs):
            self._refuse(
                "all_gather", f"each rank's list of outputs needs {len(inputs)} tensors, as the input has"
            )
        return self._gather_lists(
            [[parts[at] for parts in outputs] for at in range(len(inputs))], inputs, opts or _Options()
        )

    def gather(self, outputs: Any, inputs: Any, opts: Any = 0, **short: Any) -> dist.Work:
        if isinstance(inputs, Tensor):
            outputs, inputs, opts = [outputs], [inputs], _Options(short.pop("root", opts), **short)
        mine, opts, whole, parts = self._only("gather", inputs), opts or _Options(), None, []
        if opts.rootRank == self._rank:
            parts = self._only("gather", outputs)
            whole = mine.new_empty(sum(self._check_list("gather", parts, mine, is_even=True)))
        finish = None if whole is None else _deal(whole, parts)
        return self._run("start_gather", [(mine, whole, opts.rootRank)], inputs, parts, opts, finish)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> dist.Work:
        mine, whole, opts = _plain(input), _plain(output), opts or _Options()
        return self._run("start_gather", [(mine, whole, opts.rootRank)], [input], [output], opts)

    gather_into_tensor = gather_single

    def scatter(self, outputs: Any, inputs: Any, opts: Any = 0, **short: Any) -> dist.Work:
        if isinstance(outputs, Tensor):
            outputs, inputs, opts = [outputs], [inputs], _Options(short.pop("root", opts), **short)
        mine, opts, whole = self._only("scatter", outputs), opts or _Options(), None
        if opts.rootRank == self._rank:
            self._check_list("scatter", parts := self._only("scatter", inputs), mine, is_even=True)
            whole = _flat(parts)
        return self._run("start_scatter", [(whole, mine, opts.rootRank)], outputs, outputs, opts)

    def _counts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The elements for each rank, from its rows. No rows mean equal shares."""
        shape = tensor.shape
        if not shape or not rows and shape[0] % self._size:
            self._refuse(
                "all_to_all_varying",
                f"the shape {list(shape)} has no rows that {self._size} ranks can share equally",
            )
        if not rows:
            return [shape.numel() // self._size] * self._size
        row = shape[1:].numel()
        return [count * row for count in rows]

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
        **short: Any,
    ) -> dist.Work:
        # One rank may give sizes where another gives none, so all take the form with counts.
        arguments = (
            _plain(input),
            self._counts(input, input_rows),
            _plain(output),
            self._counts(output, output_rows),
        )
        opts = opts or _Options(**short)
        return self._run("start_all_to_all_varying", (arguments,), (input,), [output], opts)

    alltoall_base = all_to_all_single

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> dist.Work:
        like = inputs[0] if inputs else torch.empty(0)
        send_counts, recv_counts = (
            self._check_list("all_to_all_varying", parts, like) for parts in (inputs, outputs)
        )
        outgoing = _flat(inputs)
        incoming = outgoing.new_empty(sum(recv_counts))
        each, finish = [(outgoing, send_counts, incoming, recv_counts)], _deal(incoming, outputs)
        return self._run("start_all_to_all_varying", each, inputs, outputs, opts or _Options(), finish)

    # Messages.

    def _message(self, call: str, tensors: list[Tensor], peer: int | None, tag: int) -> dist.Work:
        tensor = self._only(call, tensors)
        event = (
            Event("recvAnySource" if peer is None else call, tensors)
            if profiler._is_profiler_enabled
            else None
        )
        if self._serves_cuda and tensor.is_cuda:
            if peer is None or tag:
                raise InvalidArgument(f"{call}: a message between GPUs needs its peer's rank, and has no tag")
            with self._lock:
                work = self._on(tensor.device).message(call, tensor, peer)
            if event is not None:
                event.end()
            return work
        with self._lock:
            request = (self._team.start_send if call == "send" else self._team.start_recv)(tensor, peer, tag)  # type: ignore[arg-type]
        return Work((request,), tensors, None, self._seconds, None, event)

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        return self._message("send", tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        return self._message("recv", tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        return self._message("recv", tensors, None, tag)

    recvAnysource = recv_anysource

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """A barrier in which rank 0 names the ranks that do not come in time."""
        timeout = getattr(timeout, "timeout", timeout)  # A back end gets it among options.
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        seconds = self._seconds if seconds is None or seconds < 0 else seconds
        deadline, peers = time.monotonic() + seconds, [0] if self._rank else range(1, self._size)
        with self._lock:
            if self._rank:
                self._team.start_send(b"", 0, _MONITOR_TAG)
            answers = {peer: self._team.start_recv(bytearray(), peer, _MONITOR_TAG) for peer in peers}
        late = [
            peer for peer in peers if wait_any([answers[peer]], max(deadline - time.monotonic(), 0)) is None
        ]
        if late:
            # Programs look for Gloo's words in these errors.
            named = late if wait_all_ranks else late[:1]
            text = f"Rank{'s' * wait_all_ranks} {', '.join(map(str, named))} failed to pass monitoredBarrier"
            if self._rank:
                text = f"Rank {self._rank} successfully reached monitoredBarrier, but received errors"
                text += " while waiting for send/recv from rank 0, which did not answer"
            elif seconds == 0:
                text = f"Rank 0 timed out in monitoredBarrier at once: {text}"
            error = Timeout(f"{text} in {seconds * 1000:.0f} ms")
            error.waited, error.missing = seconds, late
            raise error
        with self._lock:
            releases = [self._team.start_send(b"", peer, _MONITOR_TAG) for peer in peers if peer]
        for request in releases:
            request.wait(seconds)
