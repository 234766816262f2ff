"""Many small items for any rank, sent in batches and given to a handler."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from . import _core
from ._core import Team
from ._errors import InvalidArgument


class Mailbox:
    """Carries many small arrays of `dtype` to any ranks of a team, in phases. Making one is collective.

    It sends them in batches, and holds back a rank that sends faster than others handle. One thread at a time
    may use it.
    """

    __module__ = "unicomm"
    _dtype: np.dtype[Any] | None

    def __init__(self, team: Team, dtype: DTypeLike) -> None:
        try:
            self._dtype = np.dtype(dtype)
        except (TypeError, ValueError) as error:
            team._refuse("Mailbox", f"`dtype` is no type of numpy's: {error}")
        if self._dtype.hasobject or not self._dtype.itemsize or self._dtype.shape:
            team._refuse("Mailbox", f"items cannot be of {self._dtype}; for objects, use Mailbox.for_objects")
        self._open(team, f"items of {self._dtype}")

    @classmethod
    def for_objects(cls, team: Team) -> Self:
        """Makes a mailbox for Python objects, which travel by pickle. Collective."""
        self = cls.__new__(cls)
        self._dtype = None
        self._open(team, "objects")
        return self

    def _open(self, team: Team, items: str) -> None:
        first = team.broadcast_object(items)
        team.all_reduce(odd := np.array([0 if items == first else team.rank]), "max")
        if odd[0]:
            other = team.broadcast_object(items, odd[0])
            raise InvalidArgument(
                f"Mailbox: rank 0 makes one for {first}, and rank {odd[0]} for {other}; give all one type"
            )
        self._core = _core.Mailbox(team)

    @contextlib.contextmanager
    def phase(self, handler: Callable[[Any, int], object]) -> Iterator[None]:
        """A phase, for a `with` statement on every rank. At its end, all that was sent has been handled.

        `handler(items, source)` gets what each `send` to this rank was given, as a flat array or as the
        object. It runs inside `send` and at the end, and may itself send. Until the phase is over, a rank
        must not wait for another in any other call. An exception ends the mailbox, and is `PeerLost` on the
        other ranks.
        """
        dtype = self._dtype
        if dtype is None:
            self._core.begin(lambda item, source: handler(pickle.loads(item), source))
        else:
            self._core.begin(lambda item, source: handler(np.frombuffer(item, dtype), source))
        try:
            yield
        except BaseException:
            self._core.end(False)
            raise
        self._core.end(True)

    def send(self, items: Any, to: int) -> None:
        """Sends an array, a number, a list or an object to rank `to`, which may be this one.

        What is sent outside the handler reaches each rank in the order sent.
        """
        try:
            if self._dtype is None:
                item = pickle.dumps(items, protocol=5)
            elif isinstance(items, np.ndarray | np.generic) and items.dtype != self._dtype:
                raise TypeError(f"they are of {items.dtype}, and the mailbox is for {self._dtype}")
            else:
                item = np.asarray(items, self._dtype).tobytes()
        except Exception as error:
            raise InvalidArgument(f"send: the items cannot be sent: {error}") from error
        self._core.send(item, to)
