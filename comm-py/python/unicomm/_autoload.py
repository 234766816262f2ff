"""The entry point that `import torch` calls. It imports nothing of torch's until then."""

from __future__ import annotations

import functools
from typing import Any


def _create(options: Any, _backend_options: object) -> Any:
    from .torch._group import create

    return create(options)


def _allow_monitored_barrier(dist: Any) -> None:
    """Before 2.15, torch looks at the name of a group's back end, and refuses all but Gloo."""
    c10d, original = dist.distributed_c10d, dist.monitored_barrier

    @functools.wraps(original)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> Any:
        found = group or c10d.GroupMember.WORLD
        if not isinstance(found, dist.ProcessGroup) or "unicomm" not in dist.get_backend(found):
            return original(group, timeout, wait_all_ranks)
        return found.monitored_barrier(timeout, wait_all_ranks)

    dist.monitored_barrier = c10d.monitored_barrier = monitored_barrier


def register() -> None:
    """Makes "unicomm" a back end of torch.distributed."""
    import torch
    import torch.distributed as dist

    if dist.is_available() and "unicomm" not in dist.Backend.backend_list:
        dist.Backend.register_backend("unicomm", _create, extended_api=True, devices=["cpu"])
        if torch.__version__ < "2.15":
            _allow_monitored_barrier(dist)
