"""Joining a job, and leaving it in the ways that Python can."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, NoReturn

from . import _core
from ._core import Team
from ._errors import InvalidArgument


def init(**settings: object) -> Team:
    """Joins the job that this process belongs to, and returns the team of all its ranks.

    With no launcher the job has one rank, unless `UNICOMM_RANKS` or `ranks` asks for more. Then this call
    never returns: the process runs that many copies of the program, and exits with their status. So call it
    early.

    Each keyword overrides the `UNICOMM_*` variable of its name. Times are in seconds, as in `timeout=30`.
    """
    with starting():
        return _core.init(as_text(settings))


def unique_id(**settings: object) -> str:
    """Opens a rendezvous in this process, and returns the text that ranks give to `init_with_id`.

    Whoever has it can join, so treat it as a password.
    """
    return _core.unique_id(as_text(settings))


def init_with_id(id: str, rank: int, size: int, **settings: object) -> Team:
    """Joins the job that `id` names, as `rank` of `size`. A process may join any number of such jobs."""
    if rank < 0 or size < 0:
        raise InvalidArgument(f"init_with_id: found rank {rank} and size {size}, but need 0 <= rank < size")
    with starting():
        return _core.init_with_id(id, rank, size, as_text(settings))


def init_with_mpi(communicator: Any, **settings: object) -> Team:
    """Makes a team of the ranks of an mpi4py communicator, in the same order. Collective over it."""
    mpi = sys.modules.get("mpi4py.MPI")
    if mpi is None or not isinstance(communicator, mpi.Intracomm) or not communicator or mpi.Is_finalized():
        raise InvalidArgument(f"init_with_mpi: {communicator!r} is not a live intracommunicator of mpi4py")
    with starting():
        return _core.init_with_mpi(mpi._handleof(communicator), as_text(settings))


def grow(self: Team, places: Sequence[int], start: Callable[[str], object], **settings: object) -> Team:
    """Makes a team of this one's members and some new processes, as a job of its own. Collective.

    `places` are the newcomers' ranks, and the members take the others in their old order. Rank 0 calls
    `start` with a new id. That starts the newcomers and does not wait for them. Each calls `init_with_id`
    with the id, its place and the new size.
    """
    with starting():
        return _core.grow(self, places, start, as_text(settings))


def as_text(settings: dict[str, object]) -> list[tuple[str, str]]:
    """Settings as their variables would have them."""

    def text(value: object) -> str:
        if value is None or isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, timedelta):
            value = value.total_seconds()
        return f"{value:.9f}" if isinstance(value, float) else str(value)

    return [(name, text(value)) for name, value in settings.items()]


def flush() -> None:
    """Writes out what has been printed, before the process may end without the interpreter."""
    for stream in sys.stdout, sys.stderr:
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()


@contextlib.contextmanager
def starting() -> Iterator[None]:
    """Surrounds a start. A launcher's wait cannot be given up, so Ctrl-C ends the process there."""
    flush()
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as stack:
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.SIG_DFL))
        yield
    watch_endings()


@functools.cache
def watch_endings() -> None:
    """Tells the other ranks of an uncaught exception at once, and has `os._exit` deliver what was sent."""
    report, exit_at_once = sys.excepthook, os._exit

    # The process may live on for long, in its other threads and its exit handlers.
    def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            report(kind, error, trace)
        finally:
            if not (hasattr(sys, "ps1") or sys.flags.inspect):
                _core.fail_teams(f"uncaught {error!r}")

    # multiprocessing ends its forked workers so, and no hook of its own knows their status.
    @functools.wraps(exit_at_once)
    def _exit(status: int) -> NoReturn:
        if status == 0:
            _core.exit_at_once(status)
        exit_at_once(status)

    sys.excepthook, os._exit = excepthook, _exit
