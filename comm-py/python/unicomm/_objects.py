"""A team's calls for Python objects, which travel by pickle.

An object is a list of pieces: a head, and then the large buffers that pickle keeps out of band. The head has
the number and the lengths of those, and the pickle itself.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._core import Team
from ._errors import InvalidArgument
from ._operators import type_of

_Memory = NDArray[np.uint8]

_OUT_OF_BAND_FROM = 16 << 10
_ALIGNMENT = 64
_MARK = b"unicomm\x01"
_START = struct.Struct("8sQQ")  # The mark, the number of buffers, and the length of the pickle.


def _pieces(item: object) -> list[memoryview]:
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _OUT_OF_BAND_FROM:
            return True
        buffers.append(buffer.raw())
        return False

    text = pickle.dumps(item, protocol=5, buffer_callback=is_in_band)
    lengths = struct.pack(f"{len(buffers)}Q", *map(len, buffers))
    return [memoryview(_START.pack(_MARK, len(buffers), len(text)) + lengths + text), *buffers]


def _pieces_of_each(team: Team, call: str, items: Iterable[object]) -> list[list[memoryview]]:
    """For a collective, in which the other ranks must not wait for an object that cannot be pickled."""
    try:
        return [_pieces(item) for item in items]
    except Exception as error:
        team._refuse(call, f"the object cannot be pickled: {error!r}")


def _read_head(memory: _Memory) -> tuple[tuple[int, ...], _Memory, int]:
    """The lengths of the buffers, the pickle, and where that ends."""
    if len(memory) < _START.size or memory.data[: len(_MARK)] != _MARK:
        raise InvalidArgument("recv_object: the message is not from send_object; give each kind its own tag")
    _, count, length = _START.unpack_from(memory.data)
    start = _START.size + 8 * count
    return (
        struct.unpack_from(f"{count}Q", memory.data, _START.size),
        memory[start : start + length],
        start + length,
    )


def _padded(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT


def _join(objects: list[list[memoryview]]) -> tuple[_Memory, NDArray[np.int64]]:
    """The pieces of all objects in one array, and the bytes of each object."""
    counts = np.array([sum(_padded(len(piece)) for piece in pieces) for pieces in objects], np.int64)
    memory, at = np.zeros(counts.sum(), np.uint8), 0
    for pieces in objects:
        for piece in pieces:
            memory.data[at : at + len(piece)] = piece
            at += _padded(len(piece))
    return memory, counts


def _load_each(memory: _Memory, counts: NDArray[np.int64]) -> list[Any]:
    items = []
    for part in np.split(memory, np.cumsum(counts[:-1])):
        lengths, text, at = _read_head(part)
        buffers = []
        for length in lengths:
            buffers.append(part[_padded(at) : (at := _padded(at) + length)].data)
        items.append(pickle.loads(text.data, buffers=buffers))
    return items


def _one_for_each_rank(team: Team, call: str, items: Sequence[object] | None) -> list[list[memoryview]]:
    if items is None or not hasattr(items, "__len__") or len(items) != team.size:
        team._refuse(call, f"`items` must be a sequence with one object for each of {team.size} ranks")
    return _pieces_of_each(team, call, items)


def send_object(self: Team, item: object, to: int, tag: int = 0) -> None:
    """Sends `item` by pickle to rank `to`, which calls `recv_object`. Its large arrays are not copied."""
    for piece in _pieces(item):
        self.send(piece, to, tag)


def recv_object(self: Team, source: int | None = None, tag: int | None = None) -> Any:
    """Receives the first object from `source` with this `tag`. `None` matches any rank or tag."""
    status = self.probe(source, tag)
    self.recv(head := np.empty(status.len, np.uint8), status.source, status.tag)
    lengths, text, _ = _read_head(head)
    buffers = [np.empty(length, np.uint8).data for length in lengths]
    for buffer in buffers:
        self.recv(buffer, status.source, status.tag)
    return pickle.loads(text.data, buffers=buffers)


def broadcast_object(self: Team, item: object = None, root: int = 0) -> Any:
    """Returns the root's `item` on every rank, by pickle. The root gets its own back."""
    if self.rank == root:
        [pieces] = _pieces_of_each(self, "broadcast", [item])
        for piece in (np.array([len(pieces[0])], np.int64).data, *pieces):
            self.broadcast(piece, root)
        return item
    self.broadcast(length := np.empty(1, np.int64), root)
    self.broadcast(head := np.empty(length[0], np.uint8), root)
    lengths, text, _ = _read_head(head)
    buffers = [np.empty(length, np.uint8).data for length in lengths]
    for buffer in buffers:
        self.broadcast(buffer, root)
    return pickle.loads(text.data, buffers=buffers)


def gather_object(self: Team, item: object, root: int = 0) -> list[Any] | None:
    """Returns the list of all ranks' `item` on the root, by pickle, and `None` on the others."""
    mine, count = _join(_pieces_of_each(self, "gather", [item]))
    self.gather(count, counts := np.zeros(self.size, np.int64), root)
    self.gather_varying(mine, whole := np.empty(counts.sum(), np.uint8), counts, root)
    return _load_each(whole, counts) if self.rank == root else None


def scatter_object(self: Team, items: Sequence[object] | None, root: int = 0) -> Any:
    """Returns the root's `items[r]` on rank `r`, by pickle. Other ranks may pass `None`."""
    whole, counts = _join(_one_for_each_rank(self, "scatter", items) if self.rank == root else [])
    self.scatter(counts, count := np.empty(1, np.int64), root)
    self.scatter_varying(whole, counts, mine := np.empty(count[0], np.uint8), root)
    return _load_each(mine, count)[0]


def all_gather_object(self: Team, item: object) -> list[Any]:
    """Returns the list of all ranks' `item`, by pickle."""
    mine, count = _join(_pieces_of_each(self, "all_gather", [item]))
    self.all_gather(count, counts := np.empty(self.size, np.int64))
    self.all_gather_varying(mine, whole := np.empty(counts.sum(), np.uint8), counts)
    return _load_each(whole, counts)


def all_to_all_object(self: Team, items: Sequence[object]) -> list[Any]:
    """Sends `items[r]` to rank `r` by pickle, and returns the list of what each rank sent to this one."""
    outgoing, send_counts = _join(_one_for_each_rank(self, "all_to_all", items))
    self.all_to_all(send_counts, counts := np.empty(self.size, np.int64))
    self.all_to_all_varying(outgoing, send_counts, incoming := np.empty(counts.sum(), np.uint8), counts)
    return _load_each(incoming, counts)


def broadcast_shared(self: Team, array: Any = None, root: int = 0) -> NDArray[Any]:
    """Returns the root's `array` as a read-only numpy array. The ranks of a node share one copy."""
    if self.rank == root:
        try:
            array = np.asarray(array)
        except Exception as error:
            self._refuse("broadcast_shared", f"`array` is not an array that numpy takes: {error!r}")
    memory = _core.broadcast_shared(self, array, root)
    shape, dtype = broadcast_object(self, (array.shape, type_of(array)) if self.rank == root else None, root)
    return np.ndarray(shape, dtype, memoryview(memory))


METHODS = (
    broadcast_shared,
    send_object,
    recv_object,
    broadcast_object,
    gather_object,
    scatter_object,
    all_gather_object,
    all_to_all_object,
)
