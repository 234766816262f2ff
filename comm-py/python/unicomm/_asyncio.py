"""Awaiting a request. A thread of the core moves it along, and wakes the event loop through a descriptor."""

from __future__ import annotations

import asyncio
import weakref
from typing import Any

from ._core import Notifier, Request

# For each loop, its notifier, and the tasks' futures by the id of the request that they await.
_Waiting = dict[int, list["asyncio.Future[None]"]]
_LOOPS: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[Notifier, _Waiting]] = (
    weakref.WeakKeyDictionary()
)


def _wake(notifier: Notifier, waiting: _Waiting) -> None:
    for token in notifier.take():
        for future in waiting.get(token, ()):
            if not future.done():
                future.set_result(None)


async def complete(request: Request[Any]) -> Any:
    """`request.wait()`, with the loop free meanwhile."""
    loop, token = asyncio.get_running_loop(), id(request)
    if loop not in _LOOPS:
        _LOOPS[loop] = Notifier(), {}
        loop.add_reader(_LOOPS[loop][0].fileno(), _wake, *_LOOPS[loop])
    notifier, waiting = _LOOPS[loop]
    while not request._poll(notifier, token):
        waiting.setdefault(token, []).append(future := loop.create_future())
        try:
            await future
        finally:
            waiting[token].remove(future)
            if not waiting[token]:
                del waiting[token]
    return request.wait()
