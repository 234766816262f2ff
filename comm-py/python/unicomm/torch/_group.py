"""The two forms in which torch takes the back end: as a whole group, or as one back end of a mixed group."""

from __future__ import annotations

import sys
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidArgument, Unusable
from ._calls import Calls
from ._profile import NAME

_CPU = torch.device("cpu")


class ProcessGroup(Calls, dist.ProcessGroup):
    """The group that `init_process_group("unicomm")` and `new_group` make. Each is a job of its own."""

    supports_coalescing = supports_splitting = supports_shrinking = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store, self._name, self._description = store, "", ""
        self._open(store, rank, size, timeout)

    # What torch asks about a group. It would look for a C++ back end inside, and this has none.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> dist.Store:
        return self._store

    @property
    def _device_types(self) -> list[torch.device]:
        return [_CPU]

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        if device.type != "cpu":
            raise Unusable(f"the back end unicomm serves tensors on the CPU, not on {device}")
        return self


class Backend(Calls, torch._C._distributed_c10d.Backend):
    """torch's own group passes it the calls for its devices, which takes some microseconds more."""

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, rank, size)
        self._open(store, rank, size, timeout)


# From 2.15 on, torch attaches its flight recorder to all other groups, and that needs a C++ back end.
getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(NAME)


def _back_ends() -> dict[str, str]:
    """What the program has named for each type of device. torch does not pass that on."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_new_process_group_helper":
        frame = frame.f_back
    return {"cpu": NAME} if frame is None else frame.f_locals["backend_config"].get_device_backend_map()


def create(options: Any) -> Calls:
    """What torch calls for each new group."""
    named = _back_ends()
    if others := [device for device, name in named.items() if name == NAME and device != "cpu"]:
        raise InvalidArgument(f"the back end unicomm serves tensors on the CPU, not on {others[0]}")
    is_mixed = set(named.values()) != {NAME}
    if is_mixed and torch.__version__ < "2.15":
        raise InvalidArgument(
            f"torch {torch.__version__} cannot mix a back end that is written in Python with others; "
            "use torch 2.15 or later, or make a group for each back end"
        )
    form = Backend if is_mixed else ProcessGroup
    return form(options.store, options.group_rank, options.group_size, options.timeout)
