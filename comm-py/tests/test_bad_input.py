"""Misuse is an error that says what to change, and never a crash or a hang."""

from __future__ import annotations

import ctypes
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
from jobs import job

import unicomm
from unicomm import InvalidArgument, Team


class OnGpu:
    """A DLPack array that says it is on a CUDA device."""

    device = "cuda:3"

    def __dlpack__(self) -> Any:
        capsule = np.ones(2).__dlpack__()
        get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )
        ctypes.c_int32.from_address(get(capsule, b"dltensor") + 8).value = 2
        return capsule


@job("2", "1+1")
def test_a_bad_argument_on_all_ranks_leaves_the_team_usable(world: Any) -> None:
    four, frozen = np.ones(4), np.ones(4)
    frozen.flags.writeable = False
    symmetric, words = world.alloc(4, "f8"), world.alloc_atomic(1, "f8")
    cases: list[tuple[str, Callable[[], object]]] = [
        ("`array` is read-only", lambda: world.all_reduce(frozen)),
        ("`array` is read-only", lambda: world.start_recv(b"1234")),
        ("`whole` is read-only", lambda: world.all_gather(four[:2], frozen.data)),
        ("holds Python objects", lambda: world.all_reduce(np.array([1, None]))),
        ("holds Python objects", lambda: world.send(np.array([None]).data, 0)),
        ("holds Python objects", lambda: world.send(np.zeros(1, [("a", "i4"), ("b", "O")]), 0)),
        ("holds Python objects", lambda: world.alloc(1, object)),
        ("is a list, not an array", lambda: world.broadcast([1, 2])),
        ("is a NoneType", lambda: world.all_gather(None, four)),
        ("device cuda:3", lambda: world.all_reduce(OnGpu())),
        ("float32 and the output float64", lambda: world.all_gather(np.ones(2, "f4"), four)),
        ("has 4 elements, but 2 ranks with 3", lambda: world.all_gather(np.ones(3), four)),
        ("share memory; pass a copy of the input", lambda: world.all_gather(four[:2], four)),
        ("share memory; pass a copy of the input", lambda: world.start_all_to_all(four, four)),
        (
            "elements that share memory",
            lambda: world.all_reduce(np.lib.stride_tricks.as_strided(four, (3,), (0,))),
        ),
        (
            "elements that share memory",
            lambda: world.all_reduce(np.lib.stride_tricks.as_strided(four, (3, 2), (8, 8))),
        ),
        ("the shapes of the input", lambda: world.all_gather(np.ones((2, 3)), np.ones((2, 3, 2)))),
        ("the shapes of the input", lambda: world.start_all_gather(np.ones((4, 3)), np.ones((4, 6)))),
        ("the shapes of the input", lambda: world.reduce_scatter(np.ones((6, 2)), np.ones((2, 3)))),
        ("the shapes of the input", lambda: world.all_to_all(np.ones((2, 2, 3)), np.ones((2, 3, 2)))),
        ("no memory", lambda: world.send(np.broadcast_to(1.0, 1 << 58), 0)),
        ('no operator "plus"', lambda: world.all_reduce(four, "plus")),
        ("no operator Xor", lambda: world.all_reduce(four, "xor")),
        ("no operator sum", lambda: world.all_reduce(np.zeros(2, "S3"))),
        ("`op` must be a name", lambda: world.all_reduce(four, 3)),
        ("only a blocking call", lambda: world.start_all_reduce(four, max)),
        ("`root` must be a whole number", lambda: world.broadcast(four, -1)),
        ("the root is rank 2", lambda: world.broadcast(four, 2)),
        ("`tag` must be a whole number", lambda: world.send(four, 0, 1 << 32)),
        ("`source` must be a whole number", lambda: world.recv(four, 0.5)),
        ("`counts` must be a sequence", lambda: world.all_gather_varying(np.ones(2), four, 2)),
        ("`counts` adds up to 5", lambda: world.all_gather_varying(np.ones(2), four, [2, 3])),
        ("`color` must be", lambda: world.split(-1)),
        ("cannot be pickled", lambda: world.all_gather_object(lambda: 0)),
        ("one object for each", lambda: world.all_to_all_object([1])),
        ("not from send_object", lambda: (world.send(four, world.rank), world.recv_object(world.rank))),
        ("float32 and the symmetric array float64", lambda: world.put(symmetric.at(0), np.ones(1, "f4"))),
        ("overlaps", lambda: world.get(symmetric.at(world.rank, 1), symmetric.local[:2])),
        ("put", lambda: world.put(symmetric.at(0, 1), four)),
        ("words of integers", lambda: world.fetch_or(words.at(0), 1)),
        ("does not fit", lambda: world.store(words.at(0), "one")),
        ("no comparison", lambda: world.wait_until(words.at(world.rank), "=", 1)),
        ("32 or 64 bits", lambda: world.alloc_atomic(1, "i2")),
        ("Grid: `global_shape`", lambda: unicomm.Grid(world, [-1])),
        ("has the shape", lambda: unicomm.Grid(world, [4, 8]).halo([1, 1], "f8").exchange(np.ones((4, 9)))),
    ]
    for message, call in cases:
        with pytest.raises(InvalidArgument, match=message):
            call()
        world.all_reduce(count := np.ones(1))
        assert count == 2
    world.send(four, world.rank, 9)
    with pytest.raises(unicomm.Truncated) as caught:
        world.recv(np.empty(1))
    assert vars(caught.value) == {"source": world.rank, "tag": 9, "message_bytes": 32, "buffer_bytes": 8}
    world.finalize()
    with pytest.raises(unicomm.Unusable, match="finalized"):
        world.barrier()
    assert symmetric.local.tolist() == [0] * 4


@job("2", "1+1")
def test_ranks_that_disagree_get_a_mismatch_with_their_lines(world: Team) -> None:
    me, frozen = world.rank, np.broadcast_to(1.0, 4)
    cases: list[tuple[str, Callable[[Team], object]]] = [
        (
            r"4 x f32.*4 x i32.*test_bad_input.py:\d+",
            lambda team: team.all_reduce(np.ones(4, ["f4", "i4"][me])),
        ),
        (
            r"4 x f64.*5 x f64.*test_bad_input.py:\d+",
            lambda team: team.start_broadcast(np.ones(4 + me)).wait(),
        ),
        (r"test_bad_input.py:\d+", lambda team: team.all_gather_object(1) if me else team.barrier()),
    ]
    for message, call in cases:
        with pytest.raises(unicomm.Mismatch, match=message):
            call(world.duplicate())
    # The rank with the bad argument goes on to its next call, which must not be taken for this one.
    team = world.duplicate()
    if me == 0:
        with pytest.raises((InvalidArgument, unicomm.Mismatch)):
            team.all_reduce(frozen)
    with pytest.raises(unicomm.Mismatch, match="bad argument"):
        team.all_reduce(np.ones(4))
    world.finalize()


@job("2", "1+1")
def test_ranks_whose_shapes_disagree_get_a_mismatch(world: Team) -> None:
    me = world.rank
    calls: list[Callable[[Team, Any], object]] = [
        lambda team, it: team.all_reduce(it),
        lambda team, it: team.all_reduce(it, max),
        lambda team, it: team.start_scan(it.data).wait(),
        lambda team, it: team.broadcast(np.asfortranarray(it)),
        lambda team, it: team.gather(it, np.empty(2 * it.size, it.dtype)),
        lambda team, it: team.reduce_scatter(np.ones(2 * it.size, it.dtype), it),
        lambda team, it: team.all_to_all(it, it.flatten()),
    ]
    alike: list[Any] = [[(6,), (1, 6, 1)], [(2, 3), (2, 1, 3)], [(0, 2), (3, 0)]]
    pairs: list[Any] = [
        ([(2, 3), (3, 2)], "in rows of 3.*in rows of 2"),
        ([(600,), (20, 30)], "in rows of 30"),
        ([(2, 3, 4), (3, 2, 4)], "in a shape"),
        ([(2, 3, 2, 2, 2), (3, 2, 2, 2, 2)], "in a shape"),
    ]
    for call in calls:
        for shapes, message in pairs:
            with pytest.raises(unicomm.Mismatch, match=f"{message}.*of the same shape"):
                call(world.duplicate(), np.ones(shapes[me], "u1"))
        for shapes in alike:
            call(world, np.ones(shapes[me], "u1"))
    for shape in (48,), (2, 24), (2, 2, 12), (4, 3, 4), (2, 2, 3, 4):
        world.all_gather(np.full((2, 3, 4), me), whole := np.empty(shape, int))
        assert whole.ravel().tolist() == [0] * 24 + [1] * 24
    world.finalize()


@job("1")
def test_what_a_view_in_flight_shows_cannot_be_resized(world: Team) -> None:
    views: list[Callable[[Any], Any]] = [
        memoryview,
        lambda it: np.frombuffer(it.data)[1:],
        lambda it: np.lib.stride_tricks.as_strided(it, (4,), (16,)),
    ]
    for view in views:
        request = world.start_recv(view(base := np.zeros(8)))
        with pytest.raises(ValueError, match="cannot resize"):
            base.resize(1 << 20, refcheck=False)
        world.send(np.ones(4), 0)
        request.wait()
        assert base.sum() == 4
    request = world.start_recv(np.ndarray(8, "u1", text := bytearray(8)))
    with pytest.raises(BufferError):
        text.extend(bytes(1 << 20))
    assert request.cancel()

    # The request has the only reference.
    owner = weakref.ref(base := np.zeros(1 << 20))
    request = world.start_recv(base[1:])
    del base
    assert owner() is not None
    world.send(np.ones((1 << 20) - 1), 0)
    request.wait()
    del request
    assert owner() is None


@job("1")
def test_an_array_in_flight_cannot_be_resized(world: Team) -> None:
    base, text = np.zeros(8), bytearray(8)
    requests = [world.start_recv(base[2:], tag=1), world.start_recv(text, tag=2)]
    with pytest.raises(ValueError, match="cannot resize"):
        base.resize(1 << 20, refcheck=False)
    with pytest.raises(BufferError):
        text.extend(bytes(1 << 20))
    world.send(np.ones(6), 0, 1)
    world.send(b"12345678", 0, 2)
    assert [request.wait().len for request in requests] == [6, 8]
    text.extend(b"9")
    assert text == b"123456789" and base.sum() == 6


@job("2")
def test_a_waiting_thread_lets_others_run_and_keeps_them_from_its_team(world: Team) -> None:
    spare, values = world.duplicate(), np.zeros(1)
    if world.rank == 1:
        spare.barrier()
        world.send(np.ones(1), 0)
    else:
        (thread := threading.Thread(target=world.recv, args=(values, 1))).start()
        with pytest.raises(InvalidArgument, match="another thread is using the team"):
            while True:
                time.sleep(0.001)
                world.try_probe()
        with pytest.raises(InvalidArgument, match="another thread"):
            world.finalize()
        with pytest.raises(ValueError, match="cannot resize"):
            values.resize(1 << 20, refcheck=False)
        spare.barrier()
        thread.join()
        assert values == 1
    world.finalize()


@job("2", "1+1")
def test_a_forked_child_cannot_use_the_team(world: Team) -> None:
    request = world.start_recv(np.zeros(1), 1 - world.rank)
    if (child := os.fork()) == 0:
        for call in world.barrier, request.wait, lambda: world.start_send(b"", 0):
            with pytest.raises(unicomm.Unusable, match="fork"):
                call()
        del request
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    world.send(np.ones(1), 1 - world.rank)
    assert request.wait().len == 1
    world.finalize()


@job("2", "1+1")
def test_a_message_must_fit_the_type_and_shape_of_its_array(world: Team) -> None:
    other = 1 - world.rank
    wrong: list[tuple[Any, Any, str]] = [
        (np.ones(4, "f4"), np.zeros(4, "i4"), "holds float32, but the array int32"),
        (np.ones(200_000, "i8"), np.zeros(200_000), "holds int64, but the array float64"),
        (np.ones(4, "f4"), np.zeros(4), "holds float32, but the array float64"),
        (np.ones((2, 3)), np.zeros((3, 2)), "another shape"),
        (np.ones((2, 3)), np.zeros((4, 2)), "another shape"),
        (np.ones((200, 30, 4)), np.zeros((200, 4, 30), order="F"), "another shape"),
    ]
    right: list[tuple[Any, Any]] = [
        (np.ones((2, 3)), np.zeros(6)),
        (np.ones(6), np.zeros((2, 3))),
        (np.ones((2, 3)), np.zeros((5, 1, 3))),
        (np.ones((2, 3)), bytearray(48)),
        (np.ones(6).tobytes(), np.zeros((3, 2))),
    ]
    ways: list[Callable[[Any, Any], object]] = [
        lambda sent, into: (world.start_send(sent, other), world.recv(into, other)),
        lambda sent, into: (it := world.start_recv(into, other), world.start_send(sent, other), it.wait()),
        lambda sent, into: (world.start_send(sent, world.rank), world.recv(into, world.rank)),
    ]
    for way in ways:
        for sent, into, message in wrong:
            with pytest.raises(InvalidArgument, match=message):
                way(sent, into)
        for sent, into in right:
            way(sent, into)
            assert (np.frombuffer(into)[:6] == 1).all()
            np.frombuffer(into)[:] = 0
    with pytest.raises(InvalidArgument, match="another shape"):
        world.send_recv(np.ones((2, 3)), other, np.zeros((3, 2)), other)
    world.finalize()


@job("2")
def test_the_rows_of_calls_with_counts_are_compared(world: Team) -> None:
    me = world.rank
    world.all_gather_varying(np.full((1 + me, 3), me), whole := np.empty((3, 3), int), [3, 6])
    assert whole.tolist() == [[0] * 3, [1] * 3, [1] * 3]
    with pytest.raises(InvalidArgument, match="rows of 3 and the output rows of 2"):
        world.all_gather_varying(np.ones((2, 3)), np.ones((6, 2)), [6, 6])
    with pytest.raises(InvalidArgument, match="counts are in elements"):
        world.all_gather_varying(np.ones((2, 3)), np.ones((4, 3)), [2, 2])
    with pytest.raises(unicomm.Mismatch, match="rows of 3.*rows of 2"):
        world.all_gather_varying(np.ones((2 + me, 3 - me)), np.ones((4 + 2 * me, 3 - me)), [6, 6])


@job("1")
def test_the_memory_of_ctypes_and_of_dlpack_views_stays_in_flight(world: Team) -> None:
    views: list[Callable[[Any], Any]] = [
        lambda it: it,
        np.ctypeslib.as_array,
        lambda it: it[0],
        lambda it: (ctypes.c_double * 8).from_buffer(it),
        lambda it: np.from_dlpack(np.frombuffer(it)),
    ]
    for view in views:
        base = (ctypes.c_double * 8 * 1)()
        requests = [world.start_recv(view(base)) for _ in range(2)]
        for request in requests:
            with pytest.raises(ValueError, match="cannot be resized"):
                ctypes.resize(base, 1 << 20)
            world.send(np.ones(8), 0)
            request.wait()
        ctypes.resize(base, 1 << 20)
        assert sum(base[0]) == 8

    class Exporter:
        def __init__(self, source: Any) -> None:
            self.__dlpack__ = source.__dlpack__

    for view in Exporter, np.from_dlpack, lambda it: Exporter(np.from_dlpack(it[1:])):
        request = world.start_recv(view(array := np.zeros(8)))
        with pytest.raises(ValueError, match="cannot resize"):
            array.resize(1 << 20, refcheck=False)
        assert request.cancel()
