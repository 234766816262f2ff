"""Heat spreads through a plate from its top edge: a grid, a halo, a Numba kernel and one array file.

UNICOMM_RANKS=4 python heat.py plate.npy
"""

import sys
from typing import Any

import numba
import numpy as np

import unicomm
import unicomm.numba

SHAPE, TOLERANCE = (100, 100), 1e-4


@numba.njit  # type: ignore[untyped-decorator]
def relax(team: unicomm.Team, old: Any, new: Any) -> Any:
    """One Jacobi step. Returns the largest change on any rank."""
    change = np.zeros(1)
    for i in range(1, old.shape[0] - 1):
        for j in range(1, old.shape[1] - 1):
            new[i, j] = (old[i - 1, j] + old[i + 1, j] + old[i, j - 1] + old[i, j + 1]) / 4
            change[0] = max(change[0], abs(new[i, j] - old[i, j]))
    team.all_reduce(change, "max")
    return change[0]


with unicomm.init() as world:
    grid = unicomm.Grid(world, SHAPE)
    block = grid.block.with_ghosts([1, 1])
    halo = grid.halo(block.ghosts, float)

    # The ghost cells at the plate's edges have no neighbour, so they hold the boundary.
    old = np.zeros(block.local_shape)
    old[0] = block.start[0] == 0
    new, steps = old.copy(), 1
    while relax(world, old, new) > TOLERANCE:
        halo.exchange(new)
        old, new, steps = new, old, steps + 1

    world.write_npy(sys.argv[1], block, new)
    if world.rank == 0:
        print(f"a grid of {grid.shape} ranks took {steps} steps")
