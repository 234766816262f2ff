"""Smaller teams, one-sided access, grids, halos and array files."""

from __future__ import annotations

import asyncio
import errno
import subprocess
from typing import Any

import numpy as np
import pytest
from jobs import job, program
from numpy.testing import assert_array_equal

import unicomm
from unicomm import Team


@job("4", "2+2")
def test_splitting(world: Team) -> None:
    me = world.rank
    with world.split(me % 2, -me) as half:
        assert half.all_gather_object(me) == [me % 2 + 2, me % 2]
        assert world.translate(me, half) == half.rank and world.translate(me ^ 1, half) is None
    row, column = world.split_2d(2)
    assert (row.rank, column.rank) == (me % 2, me // 2)
    assert (world.split_strided(1, 2, 2) is None) == (me % 2 == 0)
    topology = world.topology
    assert world.split_node().all_gather_object(me) == topology.ranks_on(topology.node)
    assert (topology.link is None) == (topology.node_count == 1)
    world.finalize()


@job("2", UNICOMM_STATISTICS="1")
def test_statistics_add_up(world: Team) -> None:
    world.send_recv(bytes(111 + 111 * world.rank), 1 - world.rank, bytearray(222))
    assert "333" in world.total_statistics() and "111" in world.statistics()
    world.finalize()


@job("3", "2+1")
def test_one_sided_access(world: Team) -> None:
    me, size = world.rank, world.size
    right, left = (me + 1) % size, (me - 1) % size
    ready = world.alloc_atomic(2)
    for turn, dtype in enumerate(["i2", "f8", "c8", "S3"], 1):
        inbox = world.alloc(6, dtype)
        world.put_signal(inbox.at(right, 2), np.full(8, me).astype(dtype)[::2], ready.at(right))
        assert world.wait_until(ready.at(me), ">=", turn) == turn
        assert_array_equal(inbox.local[2:], np.full(4, left).astype(dtype))
        world.get(inbox.at(right, 5), one := np.zeros(1, dtype))
        assert one == np.array(me).astype(dtype) == world.start_get(inbox.at(right, 3), one.copy()).wait()
        local = inbox.local
        del inbox
        world.barrier()
        assert local[5] == np.array(left).astype(dtype)
    flags = [ready.at(me, 1), ready.at(me, 0)]
    assert world.wait_until_any(flags, "==", 4) == world.test_any(flags, ">", 0) == (1, 4)
    assert world.test(flags[0], "!=", 0) is None and world.test_all(flags, "<=", 4)

    for dtype in "i4", "u4", "i8", "u8", "f4", "f8":
        words = world.alloc_atomic(2, dtype)
        assert sorted(world.all_gather_object(world.fetch_add(words.at(0), 1))) == [0, 1, 2]
        world.store(words.at(right, 1), 6)
        world.quiet()
        assert world.swap(words.at(right, 1), 12) == 6
        if dtype[0] != "f":
            at = words.at(right, 1)
            assert world.compare_exchange(at, 12, 13) == 12
            seen = [
                world.fetch_and(at, 7),
                world.fetch_or(at, 2),
                world.fetch_xor(at, 1),
                world.fetch_min(at, 4),
            ]
            assert [*seen, world.fetch_max(at, 9), world.load(at)] == [13, 5, 7, 6, 4, 9]
            starts = [world.start_fetch_and, world.start_fetch_or, world.start_fetch_xor]
            starts += [world.start_fetch_min, world.start_fetch_max]
            seen = [start(at, value).wait() for start, value in zip(starts, [3, 6, 2, 4, 8], strict=True)]
            assert [*seen, world.start_compare_exchange(at, 8, 12).wait()] == [9, 1, 7, 5, 4, 8]
        assert world.start_swap(words.at(right, 1), 2).wait() == 12
        assert asyncio.run(asyncio.wait_for(world.start_fetch_add(words.at(right, 1), 3), 60)) == 2
        world.barrier()
        world.atomic_add_slice(words.at(0), np.array([1, 0, 10], dtype)[::2])
        world.barrier()
        assert [world.start_load(words.at(0, index)).wait() for index in range(2)] == [6, 35]

    lock, total = world.alloc_lock(), world.alloc(3, "i8")

    def count() -> str:
        world.get(total.at(0), value := np.zeros(1, "i8"))
        world.put(total.at(0), value + 1)
        return "counted"

    assert {world.with_lock(lock, count) for _ in range(20)} == {"counted"}
    with pytest.raises(ZeroDivisionError):
        world.with_lock(lock, lambda: 1 // 0)
    with pytest.raises(unicomm.InvalidArgument, match="holds a lock"):
        world.with_lock(lock, world.finalize)
    world.barrier()
    world.broadcast_symmetric(total)
    world.all_reduce_symmetric(total)
    assert total.local.tolist() == [180, 0, 0]
    total.local[:] = 10 * me + np.arange(3)
    world.all_to_all_symmetric(total)
    assert total.local.tolist() == [me, 10 + me, 20 + me]
    world.reduce_scatter_symmetric(total, "max")
    world.all_gather_symmetric(total)
    assert total.local.tolist() == [2, 12, 22]
    world.finalize()


@job("4", "2+2")
def test_grids_halos_and_files(world: Team) -> None:
    whole = np.arange(7 * 9, dtype="f4").reshape(7, 9)
    grid = unicomm.Grid(world, whole.shape, [True, True], [2, 0])
    assert grid.shape == (2, 2) and grid.rank_at(grid.coordinates) == world.rank
    assert grid.neighbour(0, 2) == world.rank and grid.team_along([1]).size == 2
    block = grid.block.with_ghosts([1, 2])
    expected: Any = np.pad(whole, [(1, 1), (2, 2)], "wrap")
    expected = expected[
        tuple(slice(at, at + length) for at, length in zip(block.start, block.local_shape, strict=True))
    ]
    fields = [np.zeros(block.local_shape, "f4"), np.zeros(block.local_shape, "f4", order="F")]
    halo = grid.halo(block.ghosts, "f4", corners=True, fields=2)
    for is_split in False, True:
        for field in fields:
            field[...] = -1
            field[1:-1, 2:-2] = expected[1:-1, 2:-2]
        for step in [halo.start, halo.finish] if is_split else [halo.exchange]:
            step(*fields)
        assert_array_equal(fields, [expected, expected])

    ring = unicomm.Halo.from_lists(
        world, 2, int, {(world.rank + 1) % 4: [0]}, {(world.rank - 1) % 4: np.array([1])}
    )
    ring.exchange(cells := np.array([world.rank, -1]))
    assert cells[1] == (world.rank - 1) % 4

    world.write_npy("field.npy", block, fields[1])
    assert_array_equal(np.load("field.npy"), whole)
    assert world.describe_npy("field.npy") == ((7, 9), np.dtype("f4"))
    world.read_npy(
        "field.npy", unicomm.Block((7, 9), (world.rank, 0), (2, 9)), rows := np.empty((9, 2), "f4").T
    )
    assert_array_equal(rows, whole[world.rank :][:2])
    with pytest.raises(unicomm.System) as caught:
        world.describe_npy("absent.npy")
    assert caught.value.errno == errno.ENOENT
    world.finalize()


@job("2", "1+1")
def test_strided_puts_and_gets(world: Team) -> None:
    me, other = world.rank, 1 - world.rank
    for dtype in "i2", "c16", "S3":
        array, values = world.alloc(10, dtype), np.arange(1, 7).astype(dtype)
        world.put_strided(array.at(other, 1), 4, values[::2])
        with pytest.raises(unicomm.InvalidArgument, match="put_strided"):
            world.put_strided(array.at(other, 2), 4, values[:3])
        with pytest.raises(unicomm.InvalidArgument, match="overlaps"):
            world.get_strided(array.at(me), 4, array.local[6:9])
        world.barrier()
        (expected := np.zeros(10, dtype))[1::4] = values[::2]
        assert_array_equal(array.local, expected)
        world.get_strided(array.at(other, 1), 2, (got := np.zeros((5, 2), dtype))[:, 1])
        assert_array_equal(got, np.stack([np.zeros(5, dtype), expected[1::2]], 1))
    flag = world.alloc_atomic(1)
    world.store(flag.at(other), 5)
    assert world.wait_until_from(flag.at(me), ">", 0, other) == 5
    world.finalize()


@job("3", "2+1")
def test_reductions_into_an_output_and_shared_broadcasts(world: Team) -> None:
    me, mine = world.rank, np.full((2, 3), world.rank + 1.0)
    mine.flags.writeable = False
    sums = {"all_reduce": [6, 6, 6], "reduce": [6, -1, -1], "scan": [1, 3, 6], "exclusive_scan": [0, 1, 3]}
    for name, expected in sums.items():
        blocking, start = getattr(world, f"{name}_into"), getattr(world, f"start_{name}_into")
        outputs = [np.full((3, 2), -1.0).T for _ in range(3)]
        blocking(mine, outputs[0])
        blocking(mine, outputs[1], np.add)
        start(mine, outputs[2]).wait()
        assert (np.array(outputs) == expected[me]).all(), name
    world.reduce_into(mine, got := np.zeros(6) if me == 1 else None, "max", 1)
    assert got is None or (got == 3).all()

    for source in np.arange(60_000, dtype=">i4").reshape(200, 300).T, np.zeros((0, 2)), np.array(["a", "bc"]):
        table = world.broadcast_shared(source if me == 1 else None, 1)
        assert_array_equal(table, source)
        assert not table.flags.writeable
    world.finalize()


def newcomer(id: str, place: int) -> None:
    with unicomm.init_with_id(id, place, 4) as team:
        assert team.all_gather_object("new") == ["new", 0, "new", 1]


@job("2")
def test_a_team_grows(world: Team) -> None:
    children: list[subprocess.Popen[bytes]] = []

    def start(id: str) -> None:
        commands = [program(newcomer, f"{id!r}, {place}") for place in (0, 2)]
        children.extend(subprocess.Popen(list(map(str, command))) for command in commands)

    with pytest.raises(unicomm.InvalidArgument, match="`places`"):
        world.grow([-1], start)
    with pytest.raises(unicomm.Error if world.rank else ZeroDivisionError):
        world.duplicate().grow([0], lambda _: 1 // 0, rendezvous_host="localhost")
    with world.grow([0, 2], start, rendezvous_host="localhost") as team:
        assert team.all_gather_object(world.rank) == ["new", 0, "new", 1]
    assert [child.wait() for child in children] == [0, 0][2 * world.rank :]
    world.finalize()
