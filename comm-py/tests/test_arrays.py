"""Messages and collectives on every type and layout of array, against numpy's own answers."""

from __future__ import annotations

import array
import ctypes
import mmap
import sys
import tracemalloc
from collections.abc import Callable, Iterator
from typing import Any

import ml_dtypes
import numpy as np
import pytest
from jobs import job
from numpy.testing import assert_array_equal

import unicomm
from unicomm import Team

NUMBERS = [*map(np.dtype, "?bBhHiIlLqQefdgFDG"), np.dtype(ml_dtypes.bfloat16)]
OTHERS = list(map(np.dtype, ["datetime64[s]", "S5", "U3", "f4,i2"]))
FOLDS: dict[Any, Any] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}
BITWISE: dict[Any, Any] = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def data(rank: int, shape: Any, dtype: Any = "f8") -> Any:
    """Small whole numbers, whose sums and products every type holds exactly."""
    values = np.random.default_rng(rank).integers(0, 4, shape)
    return (values * (1 + 1j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


class OnlyDLPack:
    def __init__(self, source: Any) -> None:
        self.__dlpack__ = source.__dlpack__


class OldDLPack:
    def __init__(self, source: Any) -> None:
        self.source = source

    def __dlpack__(self) -> Any:
        return self.source.__dlpack__()


def layouts(source: Any) -> Iterator[Any]:
    """Arrays that equal `source`, which has three dimensions, index by index."""
    a, b, c = source.shape
    views = [
        np.zeros((a, b, c), source.dtype, order="F"),
        np.zeros((2 * a, b, 3 * c), source.dtype)[::2, :, 1::3],
        np.zeros((a, b + 1, c), source.dtype)[:, 1:],
        np.zeros((a, b, c), source.dtype)[::-1, :, ::-1],
        np.zeros((b, c, a), source.dtype).transpose(2, 0, 1),
        np.zeros((a, b, c), source.dtype.newbyteorder()),
        np.zeros(source.nbytes + 1, np.uint8)[1:].view(source.dtype).reshape(a, b, c),
    ]
    for view in views:
        view[...] = source
        yield view


def both_ways(team: Team, name: str) -> list[Callable[..., Any]]:
    return [getattr(team, name), lambda *arguments: getattr(team, f"start_{name}")(*arguments).wait()]


@job("3", "2+1")
def test_reductions_of_every_type(world: Team) -> None:
    me, size = world.rank, world.size
    for dtype in NUMBERS:
        ops = {op: it for op, it in FOLDS.items() if dtype.kind != "c" or op in ("sum", "prod")}
        ways = slice(1 if dtype.char in "gG" else 2)
        for op, ufunc in (ops | BITWISE if dtype.kind in "biu" else ops).items():
            for length in 0, 1, 30 if dtype.char in "gG" else 30_000:
                everyone = np.array([data(rank, size * length, dtype) for rank in range(size)])
                prefixes = ufunc.accumulate(everyone, dtype=dtype)
                for call in both_ways(world, "all_reduce")[ways]:
                    call(mine := everyone[me].copy(), op)
                    assert_array_equal(mine, prefixes[-1], f"{dtype} {op}")
                for call in both_ways(world, "reduce")[ways]:
                    call(mine := everyone[me].copy(), op, 1)
                    assert_array_equal(mine, prefixes[-1] if me == 1 else everyone[me])
                for call in both_ways(world, "scan")[ways]:
                    call(mine := everyone[me].copy(), op)
                    assert_array_equal(mine, prefixes[me])
                for call in both_ways(world, "exclusive_scan")[ways]:
                    call(mine := everyone[me].copy(), op)
                    assert_array_equal(ufunc(mine, everyone[me]), prefixes[me], f"{dtype} {op}")
                for call in both_ways(world, "reduce_scatter")[ways]:
                    call(everyone[me], mine := np.empty(length, dtype), op)
                    assert_array_equal(mine, prefixes[-1][me * length :][:length])
    world.all_reduce(mean := np.array(3.0 * me), "avg")
    assert mean == 3
    for call in both_ways(world, "reduce_scatter_varying"):
        call(np.arange(3), [0, 1, 2], mine := np.empty(me, int), "sum")
        assert mine.tolist() == [[], [0], [3, 6]][me]


@job("3", "1+2")
def test_moves_of_every_type(world: Team) -> None:
    me, size, counts = world.rank, world.size, [2, 0, 5]
    for dtype in NUMBERS + OTHERS:
        everyone = [data(rank, (size, 7), dtype) for rank in range(size)]
        parts = [everyone[rank][0, : counts[rank]] for rank in range(size)]
        mine, packed, own = everyone[me], np.concatenate(parts), parts[me]
        into = object()
        table: dict[str, tuple[tuple[Any, ...], Any]] = {
            "broadcast": ((mine, 2), None) if me == 2 else ((into, 2), everyone[2]),
            "gather": ((mine, into, 1), np.array(everyone)) if me == 1 else ((mine, None, 1), None),
            "scatter": ((mine if me == 1 else None, into, 1), everyone[1][me]),
            "all_gather": ((mine, into), np.array(everyone)),
            "all_to_all": ((mine, into), np.array(everyone)[:, me]),
            "gather_varying": ((own, into, counts), packed) if me == 0 else ((own, None, None), None),
            "scatter_varying": ((packed, np.array(counts), into, 2), own),
            "all_gather_varying": ((own, into, counts), packed),
            "all_to_all_varying": ((packed, counts, into, [counts[me]] * size), np.tile(own, size)),
        }
        for name, (arguments, expected) in table.items():
            for call in both_ways(world, name):
                output = np.zeros(np.shape(expected), dtype)
                call(*[output if it is into else it for it in arguments])
                assert expected is None or (output == expected).all(), (name, dtype)
        status = world.send_recv(mine, (me + 1) % size, got := np.zeros(50, dtype), (me - 1) % size, 4)
        assert (status.source, status.tag, status.len) == ((me - 1) % size, 4, 21)
        assert_array_equal(got[:21], everyone[me - 1].ravel())


@job("2")
def test_any_layout_gives_the_answer_by_indices(world: Team) -> None:
    me, shape = world.rank, (4, 3, 5)
    for dtype in map(np.dtype, ["i2", "f4", "f8", "c16"]):
        mine, theirs = (np.arange(60).reshape(shape).astype(dtype) * (rank + 1) for rank in (me, 1 - me))
        for wrap in np.asarray, memoryview, OnlyDLPack, OldDLPack:
            for view in layouts(mine):
                if wrap in (OnlyDLPack, OldDLPack) and not view.dtype.isnative:
                    continue
                for call in both_ways(world, "all_reduce"):
                    view[...] = mine
                    # Only one rank's array is unusual, so two wrong orders cannot cancel.
                    target = view if me else mine.copy()
                    call(wrap(target))
                    assert_array_equal(target, mine + theirs)
                view[...] = mine
                world.all_gather(wrap(view), whole := np.empty((2, *shape), dtype))
                assert_array_equal(whole[1 - me], theirs)
        for view in layouts(mine):
            world.send_recv(np.full(7, 9, dtype), me, view)
            assert view.ravel().tolist() == [9] * 7 + mine.ravel()[7:].tolist()
    world.all_gather(np.broadcast_to(np.int32(me), (2, 2)), whole := np.empty(8, np.int32))
    assert whole.tolist() == [0] * 4 + [1] * 4


@job("2")
def test_any_buffer_serves(world: Team) -> None:
    me = world.rank
    for numbers in array.array("d", [me + 1, 2]), (ctypes.c_int16 * 2)(me + 1, 2), bytearray([me + 1, 2]):
        world.all_reduce(numbers)
        assert list(numbers) == [3, 4]
    world.all_reduce(scalar := ctypes.c_double(me + 1))
    world.all_gather(np.float32(me), pair := np.empty(2, np.float32))
    assert scalar.value == 3 and pair.tolist() == [0, 1]
    with mmap.mmap(-1, 1 << 20, prot=mmap.PROT_READ | me * mmap.PROT_WRITE) as pages:
        if me:
            pages[-1] = 1
        world.broadcast(pages, 0)
        assert pages[-1] == 0
    world.send(b"hello", 1 - me, 3)
    status = world.probe(tag=3)
    assert world.try_probe(1 - me, 3) == status and world.try_probe(tag=4) is None
    world.recv(text := bytearray(status.len))
    assert text == b"hello"


@job("3")
def test_a_function_is_an_operator(world: Team) -> None:
    best = np.array([([5.0, 1.0, 3.0][world.rank], world.rank)], [("value", "f8"), ("rank", "i8")])
    world.all_reduce(best, lambda left, right: min(left, right, key=lambda it: it["value"]))
    assert best.tolist() == [(1.0, 1)]
    world.scan(digits := np.array([world.rank + 1]), lambda left, right: int(f"{left}{right}"))
    assert digits == [1, 12, 123][world.rank]
    fine = np.array([1 + np.finfo(np.longdouble).eps * (world.rank == 1)])
    world.all_reduce(fine, "max")
    assert fine > 1
    with pytest.raises((ZeroDivisionError, unicomm.PeerLost)):
        world.all_reduce(np.ones(3), lambda left, right: 1 // 0)


@job("2")
def test_a_contiguous_call_makes_no_object_and_keeps_none(world: Team) -> None:
    values = np.ones(100_000)
    references = sys.getrefcount(values)
    world.all_reduce(values, "max")
    tracemalloc.start()
    for _ in range(100):
        world.all_reduce(values, "max")
        world.start_all_reduce(values, "max").wait()
    assert tracemalloc.get_traced_memory()[1] < 10_000
    assert sys.getrefcount(values) == references


@job("3", "2+1")
def test_objects_travel_by_pickle(world: Team) -> None:
    me, size = world.rank, world.size

    def item(rank: int) -> Any:
        return {
            "rank": rank,
            "small": np.arange(rank),
            "large": [data(rank, (300, 101)).T, data(rank, 70_001, "u1")],
        }

    def check(found: Any, rank: int) -> None:
        np.testing.assert_equal(found, item(rank))
        assert found["large"][0].flags.writeable and found["large"][0].flags.aligned

    check(world.broadcast_object(item(me), 1), 1)
    check(world.scatter_object([item(rank) for rank in range(size)] if me == 2 else None, 2), me)
    gathered = world.gather_object(item(me), 1)
    assert (gathered is None) == (me != 1)
    for everyone in gathered or [], world.all_gather_object(item(me)):
        for rank, found in enumerate(everyone):
            check(found, rank)
    assert world.all_to_all_object([(me, to) for to in range(size)]) == [(rank, me) for rank in range(size)]
    if me:
        world.send_object(item(me), 0, 5)
    else:
        found = sorted((world.recv_object() for _ in range(2)), key=lambda it: it["rank"])
        check(found[0], 1)
        check(found[1], 2)
    # Out of band, a large array is never copied into a pickle.
    large = np.ones(1 << 20)
    tracemalloc.start()
    world.broadcast_object({"weights": large})
    assert tracemalloc.get_traced_memory()[1] < (0.1 if me == 0 else 1.1) * large.nbytes
