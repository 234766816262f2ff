"""Collectives and messages on arrays in GPU memory, queued on streams."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Self

from . import _core
from ._core import Team
from ._errors import InvalidArgument

if TYPE_CHECKING:
    from ._core import _DLPack, _Name

_NO_STREAM = "`stream` must be None or a stream of torch, CuPy or the like, not {!r}"


def _close(core: _core.Gpu, _streams: object) -> None:
    """The streams must last until then."""
    core.close()


class Gpu:
    """A GPU on every rank of a team, for DLPack arrays such as torch's and CuPy's. Making one is collective.

    `device` is the number of this rank's GPU. Otherwise the ranks of a node take the devices in turn.

    Each call queues its work on `stream` and returns. `None` is the default stream. Errors that arise later,
    such as a lost rank or a mismatch, come from `synchronize` or `check`. In a `with` statement it is
    finalized at the end, or failed by an exception.
    """

    __module__ = "unicomm"

    def __init__(self, team: Team, device: int | None = None) -> None:
        self._core, self._rank, self._size = _core.Gpu(team, device), team.rank, team.size
        self._streams: dict[int, object] = {}
        self._group: list[tuple[object, int, bool]] | None = None
        self._close = weakref.finalize(self, _close, self._core, self._streams)

    @property
    def rank(self) -> int:
        """This rank's number in the team."""
        return self._rank

    @property
    def size(self) -> int:
        """The number of ranks in the team."""
        return self._size

    @property
    def device(self) -> int:
        """The number of this rank's GPU."""
        return self._core.device

    def _find(self, stream: Any) -> int | None:
        """A number is not taken for a stream, since a wrong one would crash the driver."""
        if stream is None:
            return 0
        if hasattr(stream, "__cuda_stream__"):
            handle = stream.__cuda_stream__()[1]
        else:
            handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", None))
        if not isinstance(handle, int) or handle < 0 or hasattr(stream, "__dlpack__"):
            return None
        self._streams.setdefault(handle, stream)
        return handle

    def _handle(self, call: str, stream: object) -> int:
        if (handle := self._find(stream)) is None:
            raise InvalidArgument(f"{call}: {_NO_STREAM.format(stream)}")
        return handle

    def _plain(self, array: Any, handle: int) -> object:
        """torch's allocator must know of the stream, or a `resize_` would give the memory away too soon."""
        torch = sys.modules.get("torch")
        if torch is None or not isinstance(array, torch.Tensor) or not array.is_cuda:
            return array
        cuda, device = torch.cuda, array.device
        array.record_stream(cuda.ExternalStream(handle, device) if handle else cuda.default_stream(device))
        return array.detach()

    def _queue(self, call: str, stream: object, **arguments: Any) -> None:
        handle = self._find(stream)
        if self._group is not None:
            self._core.collective(
                call, {"stream": "a group has only sends and receives; call this outside it"}
            )
        elif handle is None:
            self._core.collective(call, {"stream": _NO_STREAM.format(stream)})
        else:
            for role in arguments.keys() & ("input", "output"):
                arguments[role] = arguments[role][0], self._plain(arguments[role][1], handle)
            self._core.collective(call, arguments | {"stream": handle})

    def barrier(self, stream: object = None) -> None:
        """Holds the stream until every rank's stream has come to its barrier."""
        self._queue("barrier", stream)

    def broadcast(self, array: _DLPack, root: int = 0, stream: object = None) -> None:
        """Copies the root's `array` to every other rank's."""
        self._queue("broadcast", stream, output=("array", array), root=root)

    def all_reduce(self, array: _DLPack, op: _Name = "sum", stream: object = None) -> None:
        """Replaces each element of `array`, on every rank, with the result of `op` over all ranks."""
        self._queue("all_reduce", stream, output=("array", array), op=op)

    def all_reduce_into(
        self, input: _DLPack, output: _DLPack, op: _Name = "sum", stream: object = None
    ) -> None:
        """`all_reduce` that leaves `input` as it is, and puts the result in `output`."""
        self._queue("all_reduce", stream, input=("input", input), output=("output", output), op=op)

    def reduce(self, array: _DLPack, op: _Name = "sum", root: int = 0, stream: object = None) -> None:
        """Like `all_reduce`, but only the root's `array` changes."""
        self._queue("reduce", stream, output=("array", array), op=op, root=root)

    def reduce_into(
        self, input: _DLPack, output: _DLPack | None, op: _Name = "sum", root: int = 0, stream: object = None
    ) -> None:
        """`reduce` into the root's `output`. Other ranks may pass `None` for that."""
        self._queue("reduce", stream, input=("input", input), output=("output", output), op=op, root=root)

    def reduce_scatter(self, whole: _DLPack, mine: _DLPack, op: _Name = "sum", stream: object = None) -> None:
        """Reduces `whole` over the ranks, and gives block `r` of the result to rank `r`'s `mine`."""
        self._queue("reduce_scatter", stream, input=("whole", whole), output=("mine", mine), op=op)

    def gather(self, mine: _DLPack, whole: _DLPack | None, root: int = 0, stream: object = None) -> None:
        """Collects every rank's `mine` in the root's `whole`. Other ranks may pass `None` for that."""
        self._queue("gather", stream, input=("mine", mine), output=("whole", whole), root=root)

    def scatter(self, whole: _DLPack | None, mine: _DLPack, root: int = 0, stream: object = None) -> None:
        """Deals the root's `whole` out in equal blocks. Other ranks may pass `None` for it."""
        self._queue("scatter", stream, input=("whole", whole), output=("mine", mine), root=root)

    def all_gather(self, mine: _DLPack, whole: _DLPack, stream: object = None) -> None:
        """Collects every rank's `mine`, in rank order, in every rank's `whole`."""
        self._queue("all_gather", stream, input=("mine", mine), output=("whole", whole))

    def all_to_all(self, outgoing: _DLPack, incoming: _DLPack, stream: object = None) -> None:
        """Sends block `j` of rank `i`'s `outgoing` to block `i` of rank `j`'s `incoming`."""
        self._queue("all_to_all", stream, input=("outgoing", outgoing), output=("incoming", incoming))

    def all_to_all_varying(
        self,
        outgoing: _DLPack,
        send_counts: Sequence[int],
        incoming: _DLPack,
        recv_counts: Sequence[int],
        stream: object = None,
    ) -> None:
        """`all_to_all` with `send_counts[r]` elements for rank `r`, and `recv_counts[r]` from it."""
        counts = [("send_counts", send_counts), ("recv_counts", recv_counts)]
        arrays = {"input": ("outgoing", outgoing), "output": ("incoming", incoming)}
        self._queue("all_to_all_varying", stream, counts=counts, **arrays)

    def _message(self, call: str, array: object, peer: int, stream: object) -> None:
        if self._group is None:
            with self.group(stream):
                self._message(call, array, peer, None)
        elif stream is None:
            self._group.append((array, peer, call == "send"))
        else:
            raise InvalidArgument(f"{call}: a group has one stream; give it to `group`")

    def send(self, array: _DLPack, to: int, stream: object = None) -> None:
        """Sends `array` to rank `to`. The stream waits until it is received, so use a `group` to exchange."""
        self._message("send", array, to, stream)

    def recv(self, array: _DLPack, source: int, stream: object = None) -> None:
        """Receives the next message from `source`, which must have the type and the length of `array`."""
        self._message("recv", array, source, stream)

    @contextlib.contextmanager
    def group(self, stream: object = None) -> Iterator[None]:
        """For a `with` statement, whose sends and receives are queued at its end and wait for no other."""
        if self._group is not None:
            raise InvalidArgument("group: groups cannot be nested")
        handle = self._handle("group", stream)
        self._group = messages = list[tuple[object, int, bool]]()
        try:
            yield
        finally:
            self._group = None
        self._core.messages(handle, [(self._plain(it[0], handle), *it[1:]) for it in messages])

    def register(self, array: _DLPack) -> int:
        """Lets other ranks read `array` with no copy, and returns a number for `deregister`. Collective."""
        return self._core.register(self._plain(array, 0))

    def deregister(self, registration: int) -> None:
        """Undoes a `register`, and lets go of its array. Collective."""
        self._core.deregister(registration)

    def synchronize(self, stream: object = None) -> None:
        """Waits for all that is queued on the stream, and raises what has gone wrong."""
        self._core.synchronize(self._handle("synchronize", stream))

    def check(self) -> None:
        """Raises what `synchronize` would, without waiting. Call it after a wait through another library."""
        self._core.check()

    def finalize(self) -> None:
        """Waits for the queued work, and ends the use of the GPUs once all ranks have called this."""
        self._core.finalize()
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: object, _traceback: object) -> None:
        if error is None and self._close.alive:
            self.finalize()
        self._close()
