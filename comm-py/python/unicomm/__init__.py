"""Messages, collectives and one-sided access for parallel jobs.

    import numpy as np, unicomm

    world = unicomm.init()
    total = np.array([world.rank])
    world.all_reduce(total)
    world.finalize()

Start it with `UNICOMM_RANKS=4 python app.py`, or under `unicomm run`, mpirun, srun or torchrun. `Team` has
the operations. `unicomm.numba` makes them callable from compiled functions, and `unicomm.torch` is a back end
of torch.distributed.
"""

import os as _os

from . import _core, _objects, _start
from ._core import (
    Atomics,
    Block,
    Grid,
    Halo,
    Lock,
    Remote,
    RemoteAtomic,
    Request,
    Status,
    Symmetric,
    Team,
    Topology,
    __version__,
    wait_any,
    wait_some,
)
from ._errors import (
    Backend,
    Bytes,
    Deadlock,
    Error,
    InvalidArgument,
    KeyNotFound,
    Library,
    Mismatch,
    Other,
    OutOfMemory,
    PeerLost,
    Revoked,
    Setting,
    Startup,
    System,
    Timeout,
    Truncated,
    Unusable,
)
from ._gpu import Gpu
from ._mailbox import Mailbox
from ._start import init, init_with_id, init_with_mpi, unique_id

__all__ = [
    "Atomics",
    "Backend",
    "Block",
    "Bytes",
    "Deadlock",
    "Error",
    "Gpu",
    "Grid",
    "Halo",
    "InvalidArgument",
    "KeyNotFound",
    "Library",
    "Lock",
    "Mailbox",
    "Mismatch",
    "Other",
    "OutOfMemory",
    "PeerLost",
    "Remote",
    "RemoteAtomic",
    "Request",
    "Revoked",
    "Setting",
    "Startup",
    "Status",
    "Symmetric",
    "System",
    "Team",
    "Timeout",
    "Topology",
    "Truncated",
    "Unusable",
    "__version__",
    "init",
    "init_with_id",
    "init_with_mpi",
    "unique_id",
    "wait_any",
    "wait_some",
]

_core.hide_folder(_os.path.dirname(__file__) + _os.sep)
for _method in (*_objects.METHODS, _start.grow):
    setattr(Team, _method.__name__, _method)
