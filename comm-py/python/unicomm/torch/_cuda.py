"""A group's calls on CUDA tensors, which are queued on torch's current stream."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from .._core import Team
from .._gpu import Gpu
from ._work import Finish, run

# Where a call's output is among its arguments, if not first. An array before it is the input.
_OUTPUTS = {"all_gather": 1, "reduce_scatter": 1, "gather": 1, "scatter": 1, "all_to_all_varying": 2}


def caller(name: str, depth: int) -> dict[str, Any] | None:
    """The variables of torch's function `name`, if that is among so many callers of this."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != name and (depth := depth - 1):
        frame = frame.f_back
    return dict(frame.f_locals) if frame is not None and depth else None


class Queued(dist.Work):
    """As with NCCL, `wait` holds the current stream and not the host."""

    def __init__(self, owner: Cuda, result: list[Tensor], source: int | None = None) -> None:
        dist.Work.__init__(self)
        self._owner, self._result, self._source = owner, result, source
        self.event: Any = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        torch.cuda.current_stream(self._owner.device).wait_event(self.event)
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return bool(self.event.query())

    def result(self) -> list[Tensor]:
        self.wait()
        return self._result

    def source_rank(self) -> int | None:
        return self._source

    _source_rank = source_rank

    def get_future(self) -> Future[list[Tensor]]:
        future: Future[list[Tensor]] = Future(
            devices=[self._owner.device] * (self._owner.device.type != "cpu")
        )
        future.set_result(self.result())
        return future


@contextlib.contextmanager
def _contiguous(tensor: Tensor | None, is_written: bool) -> Iterator[Tensor | None]:
    plain = None if tensor is None else tensor.detach().resolve_conj().resolve_neg().contiguous()
    yield plain
    if is_written and tensor is not None and plain is not None and plain.data_ptr() != tensor.data_ptr():
        run(lambda: tensor.copy_(plain))


def _apart(source: Tensor | None, target: Tensor | None) -> Tensor | None:
    """torch allows an input anywhere in the output."""
    if source is None or target is None:
        return source
    starts = source.data_ptr(), target.data_ptr()
    return (
        source.clone() if max(starts) < min(starts[0] + source.nbytes, starts[1] + target.nbytes) else source
    )


class Cuda:
    """Making one is collective. The group's lock guards each call."""

    def __init__(self, team: Team, device: torch.device) -> None:
        self.device, self._gpu = device, Gpu(team, device.index)
        # The list that `batch_isend_irecv` is going through, and its messages so far.
        self._batch: tuple[object, list[tuple[str, Tensor, int, Queued]]] = None, []

    def collective(
        self, call: str, each: Sequence[tuple[Any, ...]], result: list[Tensor], finish: Finish | None
    ) -> Queued:
        """`call` and `each` of its arguments are as for a team."""
        with torch.cuda.device(self.device):
            stream, work = torch.cuda.current_stream(), Queued(self, result)
            for arguments in each:
                self._queue(call, list(arguments), stream)
            if finish is not None:
                run(finish)
            work.event = stream.record_event()
        return work

    def _queue(self, call: str, arguments: list[Any], stream: Any) -> None:
        me, size = self._gpu.rank, self._gpu.size
        if call == "all_gather_varying":
            mine, whole, counts = arguments
            outgoing = mine.detach().reshape(-1).repeat(size)
            return self._queue("all_to_all_varying", [outgoing, [mine.numel()] * size, whole, counts], stream)
        if call == "reduce_scatter_varying":
            whole, counts, mine, op = arguments
            self._queue("all_reduce", [total := whole.detach().reshape(-1).clone(), op], stream)
            return run(lambda: mine.copy_(total.split(counts)[me].view(mine.shape)))
        at = _OUTPUTS.get(call, 0)
        with (
            _contiguous(arguments[at], True) as output,
            _contiguous(arguments[0] if at else None, False) as given,
        ):
            arguments[0], arguments[at] = _apart(given, output), output
            getattr(self._gpu, call)(*arguments, stream)

    def message(self, call: str, tensor: Tensor, peer: int) -> Queued:
        """Those of a batch are queued with its last, as one group. torch does not announce a batch."""
        work = Queued(self, [tensor], peer if call == "recv" else None)
        batch = (caller("batch_isend_irecv", 8) or {}).get("p2p_op_list")
        messages = self._batch[1] if batch is not None and batch is self._batch[0] else []
        messages.append((call, tensor, peer, work))
        self._batch = batch, messages
        if batch is not None and len(messages) < len(batch):
            return work
        self._batch = None, []
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            with contextlib.ExitStack() as copies, self._gpu.group(stream):
                for call, tensor, peer, _ in messages:
                    getattr(self._gpu, call)(copies.enter_context(_contiguous(tensor, call == "recv")), peer)
            event = stream.record_event()
        for *_, each in messages:
            each.event = event
        return work

    def synchronize(self) -> None:
        self._gpu.synchronize(torch.cuda.current_stream(self.device))

    def finalize(self) -> None:
        self._gpu.finalize()

    def abort(self) -> None:
        self._gpu._close()
