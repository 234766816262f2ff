"""The handles that a group's calls return, and the thread that completes their futures."""

from __future__ import annotations

import atexit
import queue
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.futures import Future

from .._core import Request, wait_any
from ._profile import Event

Finish = Callable[[], object]

# A call that ends within so many seconds is cheaper to wait for than to hand to another thread.
_WORTH_WAITING = 300e-6


def run(finish: Finish) -> None:
    """Writes results to the user's tensors, which may be parameters or come from inference mode."""
    with torch.inference_mode():
        finish()


class Done(dist.Work):
    """What a blocking call returns. It has no state, so one serves all."""

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> Future[list[torch.Tensor]]:
        future: Future[list[torch.Tensor]] = Future()
        future.set_result([])
        return future


class Work(dist.Work):
    """Requests that are under way, and what is left to do after them."""

    _future: Future[list[torch.Tensor]] | None = None
    _error: Exception | None = None
    _status: Any = None

    def __init__(
        self,
        requests: Sequence[Request[Any]],
        result: list[torch.Tensor],
        finish: Finish | None,
        seconds: float,
        completer: Completer | None,
        event: Event | None,
    ) -> None:
        dist.Work.__init__(self)
        self._requests, self._result, self._seconds, self._completer = requests, result, seconds, completer
        self._event = event
        self._finish = finish and [finish, threading.Lock()]

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else self._seconds
        try:
            for request in self._requests:
                self._status = request.wait(seconds)
        except Exception as error:
            self._error = error
            raise
        if self._finish:
            self._finish_once(self._finish)
        if self._event is not None:
            self._event.end()
        self._error = None
        return True

    def _finish_once(self, finish: list[Any]) -> None:
        with finish[1]:
            if finish[0] is not None:
                run(finish[0])
                finish[0] = None

    def _is_over(self, seconds: float) -> bool:
        try:
            return all(wait_any((it,), seconds) is not None for it in self._requests) and self.wait()
        except Exception as error:
            self._error = error
            return True

    def is_completed(self) -> bool:
        return self._is_over(0)

    def is_success(self) -> bool:
        return self._error is None

    def exception(self) -> Exception | None:
        return self._error

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        return int(self._status.source)

    _source_rank = source_rank

    def get_future(self) -> Future[list[torch.Tensor]]:
        if self._future is None:
            self._future = self._make_future()
        return self._future

    def _make_future(self) -> Future[list[torch.Tensor]]:
        ready: Future[Any] = Future()
        # A callback that the completer runs may wait for a later call, which nothing else would complete.
        is_callback = self._completer is not None and self._completer.is_current()
        if self._is_over(self._seconds if is_callback else _WORTH_WAITING) and self._error is None:
            ready.set_result(self._result)
            return ready
        # Only an exception of a callback is an error that torch's C++ code sees.
        future: Future[list[torch.Tensor]] = ready.then(lambda over: over.value()())

        def complete() -> None:
            ready.set_result(self.result)

        if is_callback:
            complete()
        elif self._completer is not None:
            self._completer.add(complete)
        else:
            # Messages end in any order, so each has a thread.
            threading.Thread(target=complete, name="unicomm message", daemon=True).start()
        return future


class Completer:
    """A thread that waits for a group's collectives in their order. It starts when first needed."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Finish | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def add(self, complete: Finish) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="unicomm futures", daemon=True)
                self._thread.start()
                # A daemon that is inside torch when the interpreter ends would abort the process.
                atexit.register(self.stop)
        self._queue.put(complete)

    def _serve(self) -> None:
        while (complete := self._queue.get()) is not None:
            complete()
            del complete

    def stop(self) -> None:
        """Returns once all that was added is complete."""
        if self._thread is not None and not self.is_current():
            self._queue.put(None)
            self._thread.join()
            self._thread = None
            atexit.unregister(self.stop)
