"""The two forms in which torch takes the back end: as a whole group, or as one back end of a mixed group."""

from __future__ import annotations

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import InvalidArgument, Unusable
from ._calls import Calls
from ._cuda import caller
from ._profile import NAME


class ProcessGroup(Calls, dist.ProcessGroup):
    """The group that `init_process_group("unicomm")` and `new_group` make. Each is a job of its own."""

    supports_coalescing = supports_splitting = supports_shrinking = False

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, serves_cuda: bool = False
    ) -> None:
        dist.ProcessGroup.__init__(self, rank, size)
        self._store, self._name, self._description = store, "", ""
        self._open(store, rank, size, timeout, serves_cuda)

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
        return [torch.device(name) for name in ["cpu", "cuda"][: 1 + self._serves_cuda]]

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        if torch.device(device.type) not in self._device_types:
            raise Unusable(f'this group does not serve {device}; for CUDA, make one with "cuda:unicomm"')
        return self


class Backend(Calls, torch._C._distributed_c10d.Backend):
    """torch's own group passes it the calls for its devices, which takes some microseconds more."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, timeout: timedelta, serves_cuda: bool = False
    ) -> None:
        torch._C._distributed_c10d.Backend.__init__(self, rank, size)
        self._open(store, rank, size, timeout, serves_cuda)


# From 2.15 on, torch attaches its flight recorder to all other groups, and that needs a C++ back end.
getattr(dist.distributed_c10d, "_FR_SELF_RECORDING_BACKENDS", set[str]()).add(NAME)


def create(options: Any) -> Calls:
    """What torch calls for each new group. It does not pass on what the program has named for each device."""
    asked = caller("_new_process_group_helper", 8) or {}
    named = asked["backend_config"].get_device_backend_map() if asked else {"cpu": NAME}
    devices = [device for device, name in named.items() if name == NAME]
    if others := set(devices) - {"cpu", "cuda"}:
        raise InvalidArgument(f"the back end unicomm serves tensors on cpu and cuda, not on {min(others)}")
    is_mixed = len(devices) < len(named)
    # 2.15 has such back ends, but does not pass on the source of their messages.
    if is_mixed and torch.__version__ < "2.16":
        raise InvalidArgument(
            f"torch {torch.__version__} cannot mix a back end that is written in Python with others; "
            "use torch 2.16 or later, or make a group for each back end"
        )
    form, serves_cuda = Backend if is_mixed else ProcessGroup, "cuda" in devices
    group = form(options.store, options.group_rank, options.group_size, options.timeout, serves_cuda)
    if serves_cuda and (device := asked.get("device_id")) is not None and device.type == "cuda":
        group._on(device)
        # New groups take their device from the default one.
        group.bound_device_id = device
    return group
