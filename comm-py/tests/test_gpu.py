"""DLPack arrays on the stand-in for the CUDA driver, with the checks that `gpu-test` runs."""

from __future__ import annotations

import os
import signal
import sys

import numpy as np
import pytest
from gpu_checks import PASSED, Array, open_gpu
from jobs import TESTS, job, launcher, on_the_stand_in, program, run

import unicomm
from unicomm import Team


@pytest.mark.parametrize(
    ("layout", "devices"),
    [("3", "0,1,2"), ("2", "0"), ("2+1", "0,1")],
    ids=["mapped", "shared", "nodes"],
)
def test_every_call(layout: str, devices: str) -> None:
    command = [*launcher(layout), sys.executable, "-X", "faulthandler", TESTS / "gpu_checks.py", "arrays"]
    output = run(command, 0, **on_the_stand_in(), CUDA_VISIBLE_DEVICES=devices)
    assert output.count(PASSED) == sum(map(int, layout.split("+"))), output
    assert output.count("a graph has been replayed") == (0 if "+" in layout else int(layout)), output


def end_badly() -> None:
    world = unicomm.init()
    gpu = open_gpu(world)
    if (child := os.fork()) == 0:
        with pytest.raises(unicomm.Unusable, match="fork"):
            gpu.barrier()
        del gpu
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    array = Array(np.ones(4))
    if world.rank == 1:
        world.barrier()
        raise KeyError
    gpu.all_reduce(array)
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        gpu.synchronize()
    world.barrier()
    with pytest.raises(unicomm.PeerLost):
        gpu.synchronize()
    print("rank 0 has its error")


def test_a_fork_a_signal_and_an_uncaught_exception() -> None:
    output = run([*launcher("2"), *program(end_badly)], 0, **on_the_stand_in(), UNICOMM_KEEP_GOING="on")
    assert "rank 0 has its error" in output and "made at" not in output, output


@job("2", UNICOMM_LIBCUDA="/absent/libcuda.so.1", UNICOMM_GPU="cuda")
def test_a_missing_driver_is_an_error_on_all_ranks(world: Team) -> None:
    with pytest.raises(unicomm.Library, match="absent"):
        unicomm.Gpu(world)
    world.finalize()
