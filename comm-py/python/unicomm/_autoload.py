"""The entry point that `import torch` calls. It imports nothing of torch's until then."""

from __future__ import annotations

from typing import Any


def _create(options: Any, _backend_options: object) -> Any:
    from .torch import ProcessGroup

    return ProcessGroup(options.store, options.group_rank, options.group_size, options.timeout)


def register() -> None:
    """Makes "unicomm" a back end of torch.distributed."""
    import torch.distributed as dist

    if dist.is_available() and "unicomm" not in dist.Backend.backend_list:
        dist.Backend.register_backend("unicomm", _create, extended_api=True, devices=["cpu"])
