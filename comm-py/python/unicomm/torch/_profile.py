"""Shows a group's calls to torch's profiler, under names like Gloo's."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch.futures import Future

NAME = "unicomm"


class Event:
    """Lasts from the start of a call until the call is found to be complete."""

    def __init__(self, call: str, inputs: Sequence[torch.Tensor]) -> None:
        name = call.removeprefix("start_").removesuffix("_varying")
        record = torch._C._autograd._record_function_with_args_enter(f"{NAME}:{name}", *inputs)
        self._end: Future[None] = Future()
        self._once = threading.Lock()
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, self._end)

    def end(self) -> None:
        # The profiler lets an event overlap others only if it ends on another thread than it began on.
        with self._once:
            if not self._end.done():
                (thread := threading.Thread(target=self._end.set_result, args=(None,))).start()
                thread.join()
