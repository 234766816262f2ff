"""Non-blocking calls, from threads and from asyncio."""

from __future__ import annotations

import asyncio
import gc
import threading
import time
import weakref

import numpy as np
import pytest
from jobs import job

import unicomm
from unicomm import Team


@job("2", "1+1")
def test_waiting_testing_and_cancelling(world: Team) -> None:
    other = 1 - world.rank
    never, late = (world.start_recv(np.zeros(4), other, tag) for tag in (1, 2))
    assert not never.test() and unicomm.wait_any([never, late], 0.01) is None and unicomm.wait_any([]) is None
    with pytest.raises(TimeoutError, match="recv has timed out"):
        late.wait(0.01)
    world.barrier()
    world.send(np.ones(3), other, 2)
    assert unicomm.wait_any([never, late]) == 1 and late.test() and not late.cancel()
    assert late.wait() == late.wait() and late.wait().len == 3
    assert never.cancel()
    with pytest.raises(unicomm.Unusable, match="cancelled"):
        never.wait()
    with pytest.raises(unicomm.InvalidArgument, match="timeout"):
        late.wait(-1)
    world.finalize()


@job("2", "1+1")
def test_a_dropped_request_keeps_its_array_until_the_call_ends(world: Team) -> None:
    values = np.arange(1e6)
    if world.rank == 0:
        alive = weakref.ref(values)
        world.start_send(values, 1)
        del values
        gc.collect()
        assert alive() is not None
        world.barrier()
        world.barrier()
        while alive() is not None:
            world.start_send(b"", 0).wait()
    else:
        world.barrier()
        world.recv(got := np.empty_like(values))
        assert (got == values).all()
        world.barrier()
    world.finalize()


@job("2", "1+1")
def test_a_call_goes_on_while_its_rank_computes(world: Team) -> None:
    values = np.ones(1 << 20)
    request = world.start_all_reduce(values)
    while world.rank == 0 and values.min() == 1:
        time.sleep(0.001)
    assert request.wait() is values and (values == 2).all()
    world.finalize()


@job("2", "1+1")
def test_several_threads_wait_for_one_request(world: Team) -> None:
    for _ in range(20):
        values = np.ones((500, 100))[:, ::2]
        request, seen = world.start_all_reduce(values), list[float]()
        threads = [
            threading.Thread(target=lambda it, to: to.append(it.wait().min()), args=(request, seen))
            for _ in range(3)
        ]
        for thread in threads:
            thread.start()
        world.barrier()
        for thread in threads:
            thread.join()
        assert seen == [2, 2, 2]
    world.finalize()


@job("2", "1+1")
def test_requests_are_awaitable(world: Team) -> None:
    other = 1 - world.rank

    async def main() -> None:
        inbox = np.zeros((300, 2))
        receives = asyncio.gather(*(world.start_recv(inbox[tag], other, tag) for tag in range(300)))
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.shield(receives), 0.02)
        await world.start_barrier()
        for tag in reversed(range(300)):
            await world.start_send(np.full(2, float(tag)), other, tag)
        assert [status.tag for status in await receives] == inbox[:, 1].tolist() == list(range(300))
        assert (await world.start_all_reduce(np.ones(1 << 18)) == 2).all()

    async def lose() -> None:
        await world.start_recv(np.zeros(1), other)

    asyncio.run(main())
    if world.rank == 0:
        with pytest.raises(unicomm.PeerLost):
            asyncio.run(lose())


@job("2", "1+1")
def test_waiting_for_some(world: Team) -> None:
    other = 1 - world.rank
    requests = [world.start_recv(np.zeros(1), other, tag) for tag in range(4)]
    assert unicomm.wait_some(requests, 0.01) == unicomm.wait_some([]) == []
    world.barrier()
    for tag in 3, 1, 9:
        world.send(np.ones(1), other, tag)
    world.recv(np.zeros(1), other, 9)
    assert unicomm.wait_some(requests) == [1, 3]
    assert requests[3].wait().tag == 3 and unicomm.wait_some(requests) == [1, 3]
    world.finalize()


@job("2", "1+1")
def test_a_strided_output_gets_the_result_of_a_dropped_request(world: Team) -> None:
    other = 1 - world.rank
    for length in 3, 200_000:
        values, inbox = np.ones((length, 2)), np.zeros((length, 2))
        world.start_all_reduce(values[:, 0])
        world.barrier()
        while values[0, 0] == 1:
            world.try_probe()
        assert (values == [2, 1]).all()

        # This receive has matched when it is dropped, and the next has not.
        request = world.start_recv(inbox[:, 1], other)
        world.send(np.ones(length), other)
        world.barrier()
        world.send_recv(b"", other, bytearray(), other)
        del request
        world.start_recv(inbox[:, 0], other)
        while inbox[0, 1] == 0:
            world.try_probe()
        assert (inbox == [0, 1]).all()
    world.finalize()
