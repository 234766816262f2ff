"""The back end of torch.distributed. Starting torch is slow, so each job checks many things."""

from __future__ import annotations

import concurrent.futures
import contextlib
import copy
import functools
import itertools
import os
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import pytest
from gpu_checks import Array, Stream, check_tensors, open_gpu
from jobs import job, launcher, on_the_stand_in, program, run

import unicomm

torch = pytest.importorskip("torch")
dist, nn = torch.distributed, torch.nn
ReduceOp = dist.ReduceOp


def start(backend: str = "unicomm") -> tuple[int, int]:
    rank, size = int(os.environ["UNICOMM_JOB_RANK"]), int(os.environ["UNICOMM_JOB_SIZE"])
    dist.init_process_group(backend, f"file://{Path.cwd()}/store", rank=rank, world_size=size)
    return rank, size


def data(rank: int, *shape: int, dtype: Any = None) -> Any:
    return torch.randint(0, 4, shape, generator=torch.Generator().manual_seed(rank)).to(
        dtype or torch.float32
    )


def same(found: Any, expected: Any) -> None:
    torch.testing.assert_close(found, expected)


def check_reductions(me: int, size: int, finish: Any, **how: Any) -> None:
    folds = {
        ReduceOp.SUM: torch.add,
        ReduceOp.PRODUCT: torch.mul,
        ReduceOp.MIN: torch.minimum,
        ReduceOp.MAX: torch.maximum,
    }
    bitwise = {
        ReduceOp.BAND: torch.bitwise_and,
        ReduceOp.BOR: torch.bitwise_or,
        ReduceOp.BXOR: torch.bitwise_xor,
    }
    for dtype in (
        torch.bool,
        torch.uint8,
        torch.int64,
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.complex64,
    ):
        ops = (
            {ReduceOp.SUM: torch.add}
            if dtype.is_complex
            else folds
            if dtype.is_floating_point
            else folds | bitwise
        )
        everyone = [data(rank, size, 5, dtype=dtype) for rank in range(size)]
        for op, fold in ops.items():
            total = fold(fold(*everyone[:2]), everyone[2])
            finish(
                dist.all_reduce(
                    mine := everyone[me].t().contiguous().t() if me else everyone[me].clone(), op, **how
                )
            )
            same(mine, total)
            finish(dist.reduce(mine := everyone[me].clone(), 1, op, **how))
            same(mine, total if me == 1 else everyone[me])
            finish(dist.reduce_scatter(mine := torch.empty(5, dtype=dtype), list(everyone[me]), op, **how))
            same(mine, total[me])
            whole = everyone[me].clone().view(-1)
            finish(dist.reduce_scatter_tensor(whole[5 * me :][:5], whole, op, **how))
            same(whole[5 * me :][:5], total[me])
    for value, op, expected in (
        (3.0 * me, ReduceOp.AVG, 3),
        (me * me, ReduceOp.AVG, 1),
        (1.0, dist._make_nccl_premul_sum(2.0), 6),
    ):
        finish(dist.all_reduce(mine := torch.tensor(value), op, **how))
        assert mine == expected
    finish(dist.all_reduce(sparse := data(me, 6, 2).to_sparse(1), **how))
    same(sparse.to_dense(), sum(data(rank, 6, 2) for rank in range(size)))
    finish(dist.all_reduce_coalesced(several := [torch.ones(2), torch.ones(3, 3)], **how))
    assert all((each == size).all() for each in several)


def check_moves(me: int, size: int, finish: Any, **how: Any) -> None:
    everyone = [data(rank, size, 4) for rank in range(size)]
    mine = everyone[me]
    finish(dist.barrier(**how))
    finish(dist.broadcast(weights := nn.Parameter(mine.clone()), 2, **how))
    same(weights.data, everyone[2])
    (whole := torch.zeros(size * size, 4))[size * me :][:size] = mine
    finish(dist.all_gather_into_tensor(whole, whole[size * me :][:size], **how))
    same(whole, torch.cat(everyone))
    with torch.inference_mode():
        work = dist.all_gather(parts := [torch.empty(rank, 4) for rank in range(size)], mine[:me], **how)
    finish(work)
    same(parts, [everyone[rank][:rank] for rank in range(size)])
    finish(dist.all_gather(parts := [torch.empty_like(mine) for _ in range(size)], mine, **how))
    same(parts, everyone)
    finish(dist.reduce_scatter(got := torch.empty(me), [torch.ones(rank) for rank in range(size)], **how))
    same(got, torch.full((me,), float(size)))
    parts = [torch.empty_like(mine) for _ in range(size)]
    finish(dist.gather(mine, parts if me == 1 else None, 1, **how))
    assert me != 1 or torch.equal(torch.stack(parts), torch.stack(everyone))
    finish(dist.scatter(got := torch.empty_like(mine), everyone if me == 2 else None, 2, **how))
    same(got, mine)
    finish(dist.all_to_all_single(got, mine, *([[1] * size] * 2 if me else []), **how))
    same(got, torch.stack(everyone)[:, me])
    finish(
        dist.all_to_all(
            parts := [torch.empty(me) for _ in range(size)], [mine[0, :to] for to in range(size)], **how
        )
    )
    same(parts, [each[0, :me] for each in everyone])


def check_messages_and_groups(me: int, size: int) -> None:
    right, left = (me + 1) % size, (me - 1) % size
    operations = [
        dist.P2POp(dist.isend, data(me, 1 << 19), right),
        dist.P2POp(dist.irecv, got := torch.empty(1 << 19), left),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    same(got, data(left, 1 << 19))
    dist.send(torch.tensor([me]), right, tag=3)
    assert dist.recv(one := torch.tensor([0]), tag=3) == one == left
    dist.all_gather_object(items := [None] * size, {"rank": me})
    dist.broadcast_object_list(words := [me, "text"], 1)
    assert items == [{"rank": rank} for rank in range(size)] and words == [1, "text"]
    pair = dist.new_group([0, 2])
    if me != 1:
        dist.all_reduce(count := torch.ones(1), group=pair)
        pair.allreduce(count).wait()
        assert count == 4
        dist.destroy_process_group(pair)
    dist.monitored_barrier()

    # The others come only after rank 0 has its future, and a callback makes a call of its own.
    if me:
        dist.recv(one, 0)
    future = dist.all_reduce(torch.ones(1 << 18), async_op=True).get_future()
    again = future.then(lambda it: dist.all_reduce(it.value()[0], async_op=True).get_future().wait()[0])
    if me == 0:
        assert not future.done()
        for rank in range(1, size):
            dist.send(one, rank)
    assert (again.wait() == size * size).all()

    # One thread waits in a collective while another sends.
    (thread := threading.Thread(target=dist.barrier)).start() if me == 0 else None
    dist.send(one, 1) if me == 0 else dist.recv(one, 0) if me == 1 else None
    thread.join() if me == 0 else dist.barrier()


def check_bad_input(me: int, size: int) -> None:
    (short_of_memory := torch.ones(4)).untyped_storage().resize_(12)
    cases: list[tuple[str, Any]] = [
        ("device meta", lambda: dist.all_reduce(torch.ones(1, device="meta"))),
        ("no operator Xor", lambda: dist.all_reduce(torch.ones(1), ReduceOp.BXOR)),
        ("one for each of 3", lambda: dist.all_gather([torch.ones(1)], torch.ones(1))),
        ("lazy negation", lambda: dist.all_reduce(torch.ones(2, dtype=torch.complex64).conj().imag)),
        ("resize the storage first", lambda: dist.all_reduce(short_of_memory)),
        ("but needs .2, 3", lambda: dist.all_gather(list(torch.ones(size, 3, 2)), torch.ones(2, 3))),
        ("share equally", lambda: dist.all_to_all_single(torch.ones(4), torch.ones(4))),
    ]
    for message, call in cases:
        with pytest.raises(RuntimeError, match=message):
            call()
    with pytest.raises(unicomm.Mismatch, match=r"test_torch.py:\d+"):
        dist.all_reduce(torch.ones(1 + me), group=dist.new_group())
    mine, *parts = torch.ones(1 + size, *((3, 2) if me else (2, 3)))
    for call, arguments in (
        (dist.all_reduce, [mine]),
        (dist.all_gather, [parts, mine]),
        (dist.reduce_scatter, [mine, parts]),
    ):
        with pytest.raises(unicomm.Mismatch, match="rows of 3.*rows of 2"):
            call(*arguments, group=dist.new_group())

    class Ranks(torch.utils.data.IterableDataset):  # type: ignore[misc, name-defined]
        def __iter__(self) -> Any:
            yield dist.barrier()

    with pytest.raises(RuntimeError, match="fork of a rank"):
        list(torch.utils.data.DataLoader(Ranks(), num_workers=1, multiprocessing_context="fork"))
    short = dist.new_group()
    short.set_timeout(timedelta(seconds=0.2))
    if me == 0:
        with pytest.raises(unicomm.Timeout, match="Ranks 1, 2 failed"):
            dist.monitored_barrier(short, timedelta(seconds=0.1), wait_all_ranks=True)
        with pytest.raises(RuntimeError, match="timed out"):
            dist.all_reduce(torch.ones(1), group=short, async_op=True).get_future().wait()
    dist.barrier()


def check_the_profile(me: int, size: int) -> None:
    with torch.profiler.profile(record_shapes=True) as profile:
        work = dist.isend(torch.ones(5), (me + 1) % size)
        dist.all_reduce(torch.ones(2, 3))
        dist.broadcast(torch.ones(4), 0, async_op=True).get_future().wait()
        dist.recv(torch.ones(5), (me - 1) % size)
        work.wait()
    events = [(it.name, it.input_shapes) for it in profile.events() if "unicomm" in it.name and it.is_async]
    assert sorted(events) == [
        ("unicomm:all_reduce", [[2, 3]]),
        ("unicomm:broadcast", [[4]]),
        ("unicomm:recv", [[5]]),
        ("unicomm:send", [[5]]),
    ]


@job("3", arguments="")
def test_a_group_with_other_back_ends() -> None:
    me, size = start()
    with pytest.raises(unicomm.InvalidArgument, match="not on xpu"):
        dist.new_group(backend="xpu:unicomm")
    if torch.__version__ < "2.16":
        with pytest.raises(unicomm.InvalidArgument, match="make a group for each"):
            dist.new_group(backend="cpu:unicomm,cuda:gloo")
        return
    dist.destroy_process_group()
    dist.init_process_group("cpu:unicomm,cuda:gloo", f"file://{Path.cwd()}/mixed", rank=me, world_size=size)
    assert dist.group.WORLD._get_backend(torch.device("cuda")).name() == "gloo"
    for check in check_reductions, check_moves:
        check(me, size, lambda work: None)
        check(me, size, lambda work: work.wait(), async_op=True)
    check_messages_and_groups(me, size)
    check_the_profile(me, size)
    dist.destroy_process_group()


@job("3", "2+1", arguments="")
def test_every_call() -> None:
    me, size = start()
    for check in check_reductions, check_moves:
        check(me, size, lambda work: None)
        check(me, size, lambda work: work.wait(), async_op=True)
        check(
            me,
            size,
            lambda work: (work.get_future() if hasattr(work, "get_future") else work).wait(),
            async_op=True,
        )
    check_messages_and_groups(me, size)
    check_the_profile(me, size)
    check_bad_input(me, size)
    dist.destroy_process_group()


def is_mapped(address: int) -> bool:
    ranges = (line.split()[0].split("-") for line in Path("/proc/self/maps").read_text().splitlines())
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


# malloc then unmaps a large tensor when it is freed, so that a later access is a crash.
@job("2", arguments="", MALLOC_MMAP_THRESHOLD_="65536")
def test_a_tensor_that_is_changed_in_flight_is_an_error() -> None:
    me, _ = start()
    team, length = unicomm.init(), 1 << 18
    spare = team.duplicate()
    changes = [
        lambda it: it.resize_(2 * length),
        lambda it: it.set_(),
        lambda it: it.untyped_storage().resize_(0),
        lambda it: it.share_memory_(),
    ]

    def in_a_thread(tensor: Any) -> Any:
        future = concurrent.futures.ThreadPoolExecutor().submit(team.all_reduce, tensor)
        # Rank 1 comes later, so rank 0's call stays under way.
        while me == 0 and "another thread" not in str(error_of(team.statistics)):
            if future.done():
                future = concurrent.futures.ThreadPoolExecutor().submit(team.all_reduce, tensor)
            time.sleep(0.01)
        return future.result

    calls = [
        lambda it: dist.all_reduce(it, async_op=True).wait,
        lambda it: dist.all_reduce(it, async_op=True).get_future().wait,
        lambda it: dist.all_gather_into_tensor(torch.empty(2 * length), it, async_op=True).wait,
        lambda it: dist.all_gather([torch.empty(length), it], torch.ones(length), async_op=True).wait,
        lambda it: team.start_all_to_all(it[: length // 2], it[length // 2 :]).wait,
        lambda it: team.start_all_reduce(it.view(2, -1).t()).wait,
        in_a_thread,
    ]
    for (number, call), (kind, change) in itertools.product(enumerate(calls), enumerate(changes)):
        tensor = torch.ones(length)
        if me:
            spare.barrier()
            call(tensor)()
            continue
        wait = call(tensor)
        change(tensor)
        spare.barrier()
        # `set_` leaves views as they are.
        expected = "None" if kind == 1 and number in (4, 5) else "wait for the call first"
        assert expected in str(error_of(wait)), (number, kind)

    # The old memory goes with the call, and a tensor that was left alone is as it was.
    for is_early in True, False:
        request = team.start_recv(tensor := torch.ones(length), me)
        address = tensor.data_ptr()
        if is_early:
            tensor.untyped_storage().resize_(0)
        assert is_mapped(address) and request.cancel()
        tensor.untyped_storage().resize_(0)
        assert not is_mapped(address)

    # A view in one library keeps the other's memory.
    for view in torch.from_numpy, torch.from_dlpack, lambda it: torch.frombuffer(it, dtype=torch.float64):
        for outer in lambda it: it[1:], torch.Tensor.numpy, np.from_dlpack:
            request = team.start_recv(outer(view(array := np.zeros(length))), me)
            with pytest.raises(ValueError, match="cannot resize"):
                array.resize(2 * length, refcheck=False)
            assert request.cancel()
    for view in torch.Tensor.numpy, np.from_dlpack, torch.from_dlpack:
        request = team.start_recv(view(tensor := torch.zeros(length)), me)
        address = tensor.data_ptr()
        tensor.share_memory_()
        team.send(torch.ones(length), me)
        assert is_mapped(address) and "wait for the call first" in str(error_of(request.wait))
    dist.all_reduce(shared := torch.ones(4).share_memory_())
    assert shared.is_shared() and (shared == 2).all()
    team.finalize()
    dist.destroy_process_group()


def error_of(call: Any) -> RuntimeError | None:
    try:
        call()
    except RuntimeError as error:
        return error
    return None


def train(model: Any, rows: slice) -> Any:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    for step in range(3):
        optimizer.zero_grad()
        model(data(step, 8, 16)[rows]).square().mean().backward()
        optimizer.step()
    return [(it.full_tensor() if hasattr(it, "full_tensor") else it).detach() for it in model.parameters()]


@job("2", "1+1", arguments="")
def test_parallel_training_matches_a_serial_run() -> None:
    import torch.distributed.checkpoint as checkpoint
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    me, _ = start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 6))
    expected, mine = train(copy.deepcopy(model), slice(8)), slice(4 * me, 4 * me + 4)
    for options in (
        {"bucket_cap_mb": 0.001},
        {"find_unused_parameters": True, "gradient_as_bucket_view": True},
    ):
        same(train(nn.parallel.DistributedDataParallel(copy.deepcopy(model), **options), mine), expected)
    mesh = dist.init_device_mesh("cpu", (2,))
    fully_shard((sharded := copy.deepcopy(model))[0], mesh=mesh)
    same(train(fully_shard(sharded, mesh=mesh), mine), expected)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    same(train(parallel.parallelize_module(copy.deepcopy(model), mesh, plan), slice(8)), expected)

    checkpoint.save(sharded.state_dict(), checkpoint_id="first")
    checkpoint.async_save(sharded.state_dict(), checkpoint_id="second").result()
    for name in "first", "second":
        checkpoint.load(state := copy.deepcopy(model).state_dict(), checkpoint_id=name)
        same(list(state.values()), expected)
    dist.destroy_process_group()


class ThroughTheStandIn:
    """In place of `Gpu`. It takes tensors of the CPU, and gives copies of them to a real one."""

    def __init__(self, team: unicomm.Team, _device: object) -> None:
        self.gpu, self.rank, self.size = open_gpu(team), team.rank, team.size
        self.copies: list[tuple[Any, Array]] = []

    def copy(self, it: Any) -> Any:
        if not isinstance(it, torch.Tensor):
            return it
        assert it.is_contiguous() and not it.requires_grad
        self.copies.append((it, Array((it.float() if it.dtype == torch.bfloat16 else it).numpy())))
        return self.copies[-1][1]

    def copy_back(self, stream: Any) -> None:
        self.gpu.synchronize(stream)
        for tensor, array in self.copies:
            tensor.data.copy_(torch.from_numpy(array.get()).view(tensor.shape))
        self.copies.clear()

    @contextlib.contextmanager
    def group(self, stream: Any) -> Any:
        with self.gpu.group(stream):
            yield
        self.copy_back(stream)

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> None:
            getattr(self.gpu, name)(*map(self.copy, arguments))
            if name not in ("send", "recv", "finalize"):
                assert arguments[-1] is torch.cuda.current_stream()
                self.copy_back(arguments[-1])

        return call


def pass_for_cuda() -> None:
    """torch cannot start on the stand-in, so tensors of the CPU pose as CUDA's."""

    class Current(Stream):
        def record_event(self) -> object:
            return SimpleNamespace(query=lambda: True)

        def wait_event(self, event: object) -> None:
            assert event is not None

    stream = functools.cache(Current)
    me, size = start("cuda:unicomm")
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True, create=True),
        mock.patch.multiple(torch.cuda, current_stream=lambda *_: stream(), device=contextlib.nullcontext),
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("unicomm.torch._cuda.Gpu", ThroughTheStandIn),
    ):
        check_tensors(me, size, "cpu")
    if stream.cache_info().hits:
        print("the rank has used its GPU")


def test_cuda_tensors_as_far_as_they_run_without_a_device() -> None:
    output = run([*launcher("3"), *program(pass_for_cuda)], 0, **on_the_stand_in())
    assert output.count("the rank has used its GPU") == 3, output


def fail_once() -> None:
    dist.init_process_group("unicomm")
    dist.barrier()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1) if dist.get_rank() else time.sleep(60)
    dist.destroy_process_group()
    dist.init_process_group("unicomm")
    dist.all_reduce(count := torch.ones(1))
    (team := unicomm.init()).all_reduce(count := count.clone())
    print(f"the sum is {count.item()}")
    team.finalize()


def test_a_store_with_old_keys_serves_after_a_restart() -> None:
    options = [
        "--standalone",
        "--local-addr=localhost",
        "--nproc-per-node=2",
        "--max-restarts=1",
        "--no-python",
    ]
    assert (
        run([sys.executable, "-m", "torch.distributed.run", *options, *program(fail_once)]).count(
            "the sum is 4.0"
        )
        == 2
    )
