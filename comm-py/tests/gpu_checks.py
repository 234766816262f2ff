"""The GPU calls of the Python package, for a real driver or the stand-in. It needs only numpy and unicomm.

UNICOMM_RANKS=2 python gpu_checks.py arrays     with a DLPack producer of its own
UNICOMM_RANKS=2 python gpu_checks.py torch      with CUDA tensors, if torch has a device
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from typing import Any

PASSED = "the GPU checks have passed"

if __name__ == "__main__":
    for needed in "numpy", "unicomm", *{"torch"} & set(sys.argv):
        if importlib.util.find_spec(needed) is None:
            print(f"skipped: python3 has no {needed}")
            sys.exit()

import numpy as np  # noqa: E402
from numpy.testing import assert_array_equal, assert_raises_regex  # noqa: E402

import unicomm  # noqa: E402
from unicomm import Gpu, InvalidArgument, Team  # noqa: E402


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(os.environ.get("UNICOMM_LIBCUDA", "libcuda.so.1"))


def cuda(name: str, *arguments: Any) -> None:
    status = getattr(_library(), f"cu{name}")(*arguments)
    assert status == 0, f"cu{name} has failed with status {status}"


def made_by(name: str, *arguments: Any) -> c_void_p:
    cuda(name, byref(result := c_void_p()), *arguments)
    return result


def open_gpu(team: Team) -> Gpu:
    gpu = Gpu(team)
    cuda("CtxSetCurrent", made_by("DevicePrimaryCtxRetain", gpu.device))
    Array.device = gpu.device
    return gpu


class Stream:
    def __init__(self) -> None:
        self.raw = made_by("StreamCreate", 1)

    def __cuda_stream__(self) -> tuple[int, int | None]:
        return 0, self.raw.value


class Array:
    """A DLPack producer. numpy exports a view at the GPU's address, and this sets its device."""

    device = 0
    # The addresses of all that are alive.
    alive: set[int] = set()

    def __init__(self, values: Any) -> None:
        values = np.ascontiguousarray(values)
        self.start: int = made_by("MemAlloc_v2", c_size_t(values.nbytes + 1)).value or 0
        self.values, self.streams = values.copy(), list[int]()
        self.view: Callable[[Any], Any] = lambda it: it
        self.alive.add(self.start)
        self.set(values)

    def __del__(self) -> None:
        self.alive.discard(self.start)

    def _copy(self, name: str, to: int, source: int) -> None:
        if self.values.nbytes:
            cuda(name, c_void_p(to), c_void_p(source), c_size_t(self.values.nbytes), None)
            cuda("StreamSynchronize", None)

    def set(self, values: Any) -> None:
        self.values[...] = values
        self._copy("MemcpyHtoDAsync_v2", self.start, self.values.ctypes.data)

    def get(self) -> Any:
        self._copy("MemcpyDtoHAsync_v2", self.values.ctypes.data, self.start)
        return self.values.copy()

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {**self.values.__array_interface__, "data": (self.start, False)}

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.device

    def __dlpack__(self, stream: int = 1) -> Any:
        self.streams.append(stream)
        capsule = self.view(np.asarray(self)).__dlpack__()
        contents = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = contents(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        (ctypes.c_int32 * 2).from_address(tensor + 8)[:] = [*self.__dlpack_device__()]
        return capsule


def data(rank: int, shape: Any, dtype: Any) -> Any:
    values = np.random.default_rng(rank).integers(0, 4, shape)
    return (values * (1 + 2j) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def check_collectives(gpu: Gpu, stream: Stream | None, dtype: str, length: int) -> None:
    me, size = gpu.rank, gpu.size
    everyone = np.array([data(rank, (size, length), dtype) for rank in range(size)])
    mine, total = everyone[me], everyone.sum(0, dtype)
    source, same, root, row = map(Array, [mine, mine, mine, mine[0]])
    whole = Array(np.zeros_like(everyone))

    def expect(array: Array, expected: Any) -> None:
        gpu.synchronize(stream)
        assert_array_equal(array.get(), expected)

    gpu.barrier(stream)
    gpu.all_reduce(same, stream=stream)
    expect(same, total)
    assert same.streams == [stream.raw.value if stream else 1]
    op: Any = {"f": "avg", "c": "sum"}.get(np.dtype(dtype).kind, "max")
    gpu.all_reduce_into(source, same, op, stream)
    expect(same, {"avg": total / size, "sum": total, "max": everyone.max(0)}[op])
    gpu.reduce(root, "sum", 1, stream)
    expect(root, total if me == 1 else mine)
    gpu.reduce_into(source, None if me else root, stream=stream)
    expect(root, total if me < 2 else mine)
    gpu.reduce_scatter(source, row, stream=stream)
    expect(row, total[me])
    gpu.gather(source, whole if me == 1 else None, 1, stream)
    gpu.broadcast(whole, 1, stream)
    expect(whole, everyone)
    gpu.scatter(None if me else source, row, stream=stream)
    expect(row, everyone[0, me])
    gpu.all_gather(row, same, stream)
    expect(same, everyone[0])
    gpu.all_to_all(source, same, stream)
    expect(same, everyone[:, me])
    # Rank `r` gets `r` elements from each.
    outgoing, incoming = Array(data(me, sum(range(size)), dtype)), Array(np.zeros(me * size, dtype))
    gpu.all_to_all_varying(outgoing, range(size), incoming, [me] * size, stream)
    parts = [data(rank, sum(range(size)), dtype)[sum(range(me)) :][:me] for rank in range(size)]
    expect(incoming, np.concatenate(parts))
    with gpu.group(stream):
        gpu.send(source, (me + 1) % size)
        gpu.recv(same, (me - 1) % size)
    expect(same, everyone[me - 1])
    if me < 2:
        gpu.recv(same, 0, stream) if me else gpu.send(source, 1, stream)
    expect(same, everyone[me - 1])


def check_lifetimes(world: Team, gpu: Gpu, stream: Stream) -> None:
    address = (array := Array(np.ones(5, "f4"))).start
    # Rank 0's work cannot be done before the others have queued theirs.
    if world.rank:
        world.barrier()
    gpu.all_reduce(array, stream=stream)
    del array
    if world.rank == 0:
        assert address in Array.alive
        world.barrier()
    gpu.synchronize(stream)
    assert address not in Array.alive

    registration = gpu.register(array := Array(np.ones(20_000, "f4")))
    gpu.all_reduce(array, stream=stream)
    gpu.synchronize(stream)
    assert (array.get() == gpu.size).all()
    address = array.start
    del array
    assert address in Array.alive
    gpu.deregister(registration)
    assert address not in Array.alive


def check_a_graph(gpu: Gpu, stream: Stream) -> None:
    array = Array(np.ones(3, "i8"))
    cuda("StreamBeginCapture_v2", stream.raw, 0)
    try:
        gpu.all_reduce(array, stream=stream)
    except InvalidArgument as error:
        print(f"these ranks have no graphs: {error}")
        return
    finally:
        cuda("StreamEndCapture", stream.raw, byref(graph := c_void_p()))
    executable = made_by("GraphInstantiateWithFlags", graph, c_size_t(0))
    for _ in range(3):
        cuda("GraphLaunch", executable, stream.raw)
    gpu.synchronize(stream)
    assert (array.get() == gpu.size**3).all()
    cuda("GraphExecDestroy", executable)
    cuda("GraphDestroy", graph)
    print("a graph has been replayed")


def check_bad_input(world: Team, gpu: Any) -> None:
    four, strided, elsewhere, stray = (Array(np.ones(4)) for _ in range(4))
    strided.view, elsewhere.device, stray.start = lambda it: it[::2], 7, four.values.ctypes.data

    def in_a_group(call: Callable[[], object]) -> None:
        with gpu.group():
            call()

    cases: list[tuple[str, Callable[[], object]]] = [
        ("`array` is on the CPU", lambda: gpu.all_reduce(np.ones(4))),
        ("`array` is a list", lambda: gpu.send([1], 0)),
        ("is on cuda:7, but this Gpu is on cuda:", lambda: gpu.broadcast(elsewhere)),
        ("is strided", lambda: gpu.all_reduce(strided)),
        ("device memory", lambda: gpu.all_reduce(stray)),
        ("float64 and the output float32", lambda: gpu.all_reduce_into(four, Array(np.ones(4, "f4")))),
        ("blocks of one length", lambda: gpu.all_gather(four, Array(np.ones(5)))),
        (
            "overlap",
            lambda: gpu.all_to_all_varying(
                four, [4] + [0] * (gpu.size - 1), four, [4] + [0] * (gpu.size - 1)
            ),
        ),
        ("no operator prod", lambda: gpu.all_reduce(Array(np.ones(1, "c8")), "prod")),
        ("`op` must be a name", lambda: gpu.all_reduce(four, max)),
        ("`root` must be", lambda: gpu.broadcast(four, -1)),
        ("`stream` must be", lambda: gpu.barrier(12345)),
        ("`stream` must be", lambda: gpu.synchronize(four)),
        ("only sends and receives", lambda: in_a_group(gpu.barrier)),
        ("cannot be nested", lambda: in_a_group(lambda: in_a_group(gpu.check))),
        ("`array` is on the CPU", lambda: gpu.register(np.ones(4))),
        ("no live registration", lambda: gpu.deregister(99)),
        ("`array` is on the device", lambda: world.all_reduce(four)),
    ]
    for message, call in cases:
        with assert_raises_regex(InvalidArgument, message):
            call()
        four.set(1)
        gpu.all_reduce(four)
        gpu.synchronize()
        assert (four.get() == gpu.size).all(), message

    other = Gpu(world)
    other.all_reduce(Array(np.ones(2 + world.rank)))
    with assert_raises_regex(unicomm.Mismatch, r"gpu_checks.py:\d+"):
        other.synchronize()
    world.barrier()
    other = Gpu(world)
    if world.rank:
        other.all_reduce(four)
    else:
        with assert_raises_regex(InvalidArgument, "on the CPU"):
            other.all_reduce(np.ones(4))
    with assert_raises_regex(unicomm.Mismatch, "bad argument"):
        other.synchronize()
    world.barrier()


def check_arrays(world: Team) -> None:
    with open_gpu(world) as gpu:
        stream = Stream()
        for dtype, length in ("?", 3), ("i1", 0), ("u4", 1), ("f4", 20_000), ("f8", 7), ("c8", 5):
            check_collectives(gpu, stream if length > 3 else None, dtype, length)
        check_lifetimes(world, gpu, stream)
        check_a_graph(gpu, stream)
        check_bad_input(world, gpu)
    with assert_raises_regex(unicomm.Unusable, "finalized"):
        gpu.barrier()


def check_tensors(me: int, size: int, device: Any) -> None:
    """On a process group that serves `device`."""
    import torch
    import torch.distributed as dist

    def same(found: Any, expected: Any) -> None:
        torch.testing.assert_close(found, expected)

    everyone = torch.tensor(np.array([data(rank, (size, 6), "f4") for rank in range(size)]), device=device)
    mine, total, right, left = everyone[me], everyone.sum(0), (me + 1) % size, (me - 1) % size
    dist.all_reduce(got := mine.t().contiguous().t())
    same(got, total)
    work = dist.all_reduce(torch.nn.Parameter(mine.bfloat16()), dist.ReduceOp.MAX, async_op=True)
    same(work.get_future().wait()[0].float(), everyone.amax(0))
    dist.all_reduce(got := mine.long(), dist.ReduceOp.AVG)
    same(got, total.long() // size)
    dist.reduce(got := mine.clone(), 1)
    same(got, total if me == 1 else mine)
    dist.broadcast(got := mine.clone(), 1, async_op=True).wait()
    same(got, everyone[1])
    (got := torch.zeros_like(everyone))[me] = mine
    dist.all_gather_into_tensor(got.view(-1), got[me].view(-1))
    same(got, everyone)
    dist.all_gather(parts := [mine.new_empty(rank + 1, 6) for rank in range(size)], mine[: me + 1])
    same(parts, [everyone[rank, : rank + 1] for rank in range(size)])
    dist.reduce_scatter_tensor(got := mine.new_empty(6), mine.reshape(-1))
    same(got, total[me])
    dist.reduce_scatter(got := mine.new_empty(me + 1), [mine[to, : to + 1] for to in range(size)])
    same(got, total[me, : me + 1])
    dist.gather(mine, on_root := None if me else [*torch.zeros_like(everyone)])
    dist.scatter(got := torch.empty_like(mine), on_root)
    same(got, mine)
    dist.all_to_all_single(got, mine)
    same(got, everyone[:, me])
    got = torch.zeros_like(mine.t().contiguous()).t()
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, mine, right), dist.P2POp(dist.irecv, got, left)]
    ):
        work.wait()
    same(got, everyone[left])
    if me < 2:
        dist.recv(got.zero_(), 0) if me else dist.send(mine, 1)
    same(got, everyone[left])
    with assert_raises_regex(InvalidArgument, "no tag"):
        dist.send(mine, right, tag=1)
    dist.barrier()

    torch.manual_seed(0)
    model = torch.nn.Linear(6, 2, device=device)
    expected = torch.autograd.grad(model(everyone).square().sum() / size, model.weight)[0]
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(mine).square().sum().backward()
    same(model.weight.grad, expected)
    dist.destroy_process_group()


def check_torch(world: Team) -> None:
    import torch
    import torch.distributed as dist

    import unicomm.torch  # noqa: F401

    if not torch.cuda.is_available():
        print("skipped: torch has no CUDA device")
        return
    torch.cuda.set_device(world.rank % torch.cuda.device_count())
    with tempfile.TemporaryDirectory() as folder:
        store = f"file://{world.broadcast_object(folder)}/store"
        dist.init_process_group("cuda:unicomm", store, rank=world.rank, world_size=world.size)
        with torch.cuda.stream(torch.cuda.Stream()):
            check_tensors(world.rank, world.size, "cuda")
        world.barrier()


if __name__ == "__main__":
    with unicomm.init() as world:
        {"arrays": check_arrays, "torch": check_torch}[sys.argv[1]](world)
    print(PASSED)
