"""Starts a group's job through torch's store.

A store may hold the keys of an earlier group of the same name, after an elastic restart or a second
`init_process_group`. So the ranks first agree on a fresh session, and put all else under its name.
"""

from __future__ import annotations

import itertools
import json
import secrets
import time
from datetime import timedelta

import torch.distributed as dist

from .. import _core
from .._errors import Timeout
from .._start import as_text, watch_endings

_Entries = list[tuple[str, bytes]]


def _open_session(store: dist.Store, size: int, timeout: timedelta) -> str:
    """Rank 0 answers every greeting that it finds, and only a live rank confirms the answer."""
    session, began = secrets.token_hex(16), time.monotonic()
    missing = list(range(1, size))
    while missing := [rank for rank in missing if not store.check([f"{session}/here/{rank}"])]:
        for rank in missing:
            if store.check([f"greeting/{rank}"]):
                store.set(f"answer/{store.get(f'greeting/{rank}').decode()}", session)
        waited = time.monotonic() - began
        if waited > timeout.total_seconds():
            error = Timeout(f"ranks {missing} have not joined the process group after {timeout}")
            error.waited, error.missing = waited, missing
            raise error
        time.sleep(min(waited / 8, 0.1))
    return session


def _find_session(store: dist.Store, rank: int, timeout: timedelta) -> str:
    store.set(f"greeting/{rank}", greeting := secrets.token_hex(16))
    store.wait([f"answer/{greeting}"], timeout)
    session: str = store.get(f"answer/{greeting}").decode()
    store.set(f"{session}/here/{rank}", "")
    return session


def join(store: dist.Store, rank: int, size: int, timeout: timedelta, /, **settings: object) -> _core.Team:
    """The team of a group's ranks. Collective over them alone."""
    store = dist.PrefixStore("unicomm", store)
    session = _find_session(store, rank, timeout) if rank else _open_session(store, size, timeout)
    rounds = itertools.count()

    # Each rank makes a few requests, however many ranks there are.
    def all_gather(entries: _Entries) -> list[_Entries]:
        key = f"{session}/{next(rounds)}"
        store.append(
            f"{key}/entries", json.dumps([rank, {name: value.hex() for name, value in entries}]) + "\n"
        )
        if store.add(f"{key}/count", 1) == size:
            store.set(f"{key}/done", "")
        store.wait([f"{key}/done"], timeout)
        everyone = dict(map(json.loads, store.get(f"{key}/entries").splitlines()))
        return [
            [(name, bytes.fromhex(value)) for name, value in everyone[each].items()] for each in range(size)
        ]

    team = _core.init_with_exchange(all_gather, rank, size, as_text(settings))
    watch_endings()
    return team
