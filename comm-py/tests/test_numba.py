"""A team inside compiled functions."""

from __future__ import annotations

import sys
import threading
import time
import weakref
from typing import Any

import numba
import numpy as np
import pytest
from jobs import job

import unicomm
import unicomm.numba
from unicomm import Team


def every_call(team: Any, dtype: Any) -> Any:
    me, size, seen = team.rank, team.size, []
    mine, whole, counts = (
        np.arange(2 * size).astype(dtype) + dtype(me),
        np.zeros(2 * size * size, dtype),
        np.arange(size) + 1,
    )
    own, packed = mine[: me + 1].copy(), np.zeros(counts.sum(), dtype)
    team.barrier()
    team.all_reduce(mine)
    team.all_reduce(mine[::2], "max")
    team.scan(mine, op="sum")
    team.reduce(mine, "min", root=1)
    seen.append(mine.copy())
    team.all_reduce_into(mine, whole[: 2 * size], "max")
    team.scan_into(whole[: 2 * size], mine)
    team.exclusive_scan_into(mine, whole[: 2 * size])
    team.reduce_into(whole[: 2 * size], mine, root=1)
    seen.append(mine.copy())
    team.exclusive_scan(mine)
    team.gather(mine, whole, 1)
    team.broadcast(whole.reshape(size, -1).T, 1)
    seen.append(whole.copy())
    team.scatter(whole[::-1], mine, 1)
    team.all_gather(mine, whole)
    team.all_to_all(whole.copy(), whole)
    team.reduce_scatter(whole, mine)
    seen.append(mine.copy())
    team.gather_varying(own, packed, counts)
    team.scatter_varying(packed[::-1], counts, own)
    team.all_gather_varying(own, packed, (1, 2))
    team.reduce_scatter_varying(packed, [1, 2], own)
    team.all_to_all_varying(packed, counts, whole[: size * (me + 1)], np.full(size, me + 1))
    team.send(own, 1 - me, 7)
    first = team.recv(whole[4:])
    second = team.send_recv(packed, 1 - me, mine, 1 - me, tag=8)
    seen.extend([own, packed, whole, mine])
    return seen, (first.source, first.tag, first.len, second.source, second.tag, second.len)


@job("2")
def test_compiled_calls_give_what_interpreted_ones_do(world: Team) -> None:
    np.testing.assert_equal(numba.njit(every_call)(world, np.float32), every_call(world, np.float32))
    references = sys.getrefcount(world)
    assert numba.njit(lambda team: team)(world) is world and sys.getrefcount(world) == references
    assert numba.njit(lambda: world.size)() == 2
    world.finalize()


def reduce_with(team: Any, values: Any, op: Any) -> None:
    team.all_reduce(values, op)


def survive(team: Any, values: Any) -> bool:
    try:
        team.send(values, -3)
    except Exception:
        return True
    return False


@job("2")
def test_errors_are_raised(world: Team) -> None:
    compiled = numba.njit(reduce_with, nogil=bool(world.rank))
    assert numba.njit(survive)(world, np.ones(1))
    with pytest.raises(unicomm.InvalidArgument, match='no operator "plus"'):
        compiled(world, np.ones(1), "plus")
    with pytest.raises(numba.TypingError, match="read-only"):
        compiled(world, np.frombuffer(bytes(8)), "sum")
    with pytest.raises(unicomm.Mismatch, match=r"1 x f64.*2 x f64.*test_numba.py:\d+"):
        compiled(world.duplicate(), np.ones(1 + world.rank), "sum")

    compiled(world, np.ones((2, 3)), "sum") if world.rank else world.all_reduce(np.ones((2, 3)))
    with pytest.raises(unicomm.Mismatch, match="rows of 3.*rows of 2"):
        compiled(world.duplicate(), np.ones((3, 2) if world.rank else (2, 3)), "sum")

    # Rank 1 comes only when a second thread of rank 0 has run during the wait.
    spare, values = world.duplicate(), np.ones(1)

    def meddle() -> None:
        while not weakref.getweakrefcount(values):
            time.sleep(0.001)
        with pytest.raises(ValueError, match="cannot resize"):
            values.resize(1 << 20, refcheck=False)
        spare.barrier()

    (thread := threading.Thread(target=spare.barrier if world.rank else meddle)).start()
    if world.rank:
        thread.join()
    compiled(world, values, "sum")
    thread.join()
    assert values == 2 and weakref.getweakrefcount(values) == 0
    if world.rank == 0:
        with pytest.raises(unicomm.PeerLost) as caught:
            compiled(world, values, "sum")
        assert caught.value.rank == 1
