"""How jobs start and end."""

from __future__ import annotations

import inspect
import multiprocessing
import os
import pickle
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from jobs import COMMAND, DEADLINE, ROOT, job, launcher, program, run, skip, started

import unicomm
from unicomm import Team


def count_ranks(world: Team) -> None:
    world.all_reduce(count := np.ones(1, int))
    if world.rank == 0:
        print(f"{count[0]} ranks in {sys.prefix}")
    world.finalize()


def mpirun() -> list[object]:
    if shutil.which("mpirun.openmpi") is None:
        skip("Open MPI is not installed")
    return ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-n", "3"]


def test_every_way_to_start_gives_one_job() -> None:
    app = program(count_ranks, "unicomm.init()")
    assert run(app) == f"1 ranks in {sys.prefix}\n"
    assert run(app, UNICOMM_RANKS="3") == f"3 ranks in {sys.prefix}\n"
    assert (
        run(program(count_ranks, "unicomm.init(ranks=2, timeout=60.5, bind=False)"))
        == f"2 ranks in {sys.prefix}\n"
    )
    assert "3 ranks" in run([*mpirun(), *app])
    assert "tcp" in run([COMMAND, "info"]).lower()


def beside_mpi4py() -> None:
    from mpi4py import MPI

    half = MPI.COMM_WORLD.Split(MPI.COMM_WORLD.rank % 2)
    with unicomm.init_with_mpi(half) as team:
        assert team.all_gather_object(MPI.COMM_WORLD.rank) == half.allgather(MPI.COMM_WORLD.rank)
    for wrong in MPI.COMM_NULL, 7:
        with pytest.raises(unicomm.InvalidArgument, match="intracommunicator"):
            unicomm.init_with_mpi(wrong)
    count_ranks(unicomm.init())


def test_a_team_from_mpi4py() -> None:
    assert "3 ranks" in run([*mpirun(), *program(beside_mpi4py)], MPI4PY_MPIABI="openmpi")


def join_by_id(id: str, rank: int) -> None:
    count_ranks(unicomm.init_with_id(id, rank, 2))


def start_workers() -> None:
    id = unicomm.unique_id(rendezvous_host="localhost")
    (worker := multiprocessing.get_context("spawn").Process(target=join_by_id, args=(id, 1))).start()
    join_by_id(id, 0)
    worker.join()
    assert worker.exitcode == 0


def test_workers_join_by_an_id() -> None:
    assert "2 ranks" in run(program(start_workers))


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_manuals_first_program_runs(page: str, tmp_path: Path) -> None:
    (app := tmp_path / "app.py").write_text((ROOT / page).read_text().split("```python\n")[1].split("```")[0])
    assert "4 ranks" in run([sys.executable, app], UNICOMM_RANKS="4")


def test_the_heat_example_gives_one_answer_on_any_ranks(tmp_path: Path) -> None:
    for ranks in "1", "3":
        run(
            [sys.executable, ROOT / "examples/python/heat.py", tmp_path / f"{ranks}.npy"], UNICOMM_RANKS=ranks
        )
    one, three = (np.load(tmp_path / f"{ranks}.npy") for ranks in "13")
    assert (one == three).all() and one[0, 50] > one[9, 50] > 0


def test_errors_are_exceptions() -> None:
    with pytest.raises(unicomm.Setting, match="UNICOMM_TIMEOUT") as caught:
        unicomm.init(timeout="soon")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy), copy.name) == (unicomm.Setting, str(caught.value), "UNICOMM_TIMEOUT")
    variants = set(
        re.findall(r"pub comm_core::Error::(\w+)(?:$|\()", (ROOT / "api/comm-core.txt").read_text(), re.M)
    )
    assert "PeerLost" in variants and variants <= {kind.__name__ for kind in unicomm.Error.__subclasses__()}


def raise_on_one_rank() -> None:
    world = unicomm.init()
    if world.rank == 1:
        # This thread keeps the process alive until the other rank has heard.
        threading.Thread(target=wait_for_file, args=("heard",)).start()
        raise KeyError("the cause")
    with pytest.raises(
        unicomm.PeerLost, match=r"barrier at .*test_jobs.py:\d+ .*KeyError\('the cause'\)"
    ) as caught:
        world.barrier()
    print(f"rank {caught.value.rank} was lost")
    Path("heard").touch()


def wait_for_file(name: str) -> None:
    while not os.path.exists(name):
        time.sleep(0.01)


@pytest.mark.parametrize("layout", ["2", "1+1"])
def test_an_uncaught_exception_is_peer_lost_on_the_others(layout: str) -> None:
    assert "rank 1 was lost" in run([*launcher(layout), *program(raise_on_one_rank)], 1)


def send_and_exit() -> None:
    world = unicomm.init()
    for number in range(200):
        if world.rank == 0:
            world.send(np.full(10, number), 1)
        else:
            world.recv(got := np.empty(10, int), 0)
            assert got[0] == number
    if world.rank == 0:
        os._exit(0)
    print("all has arrived")


def test_what_was_sent_arrives_after_os_exit() -> None:
    assert "all has arrived" in run([*launcher("1+1"), *program(send_and_exit)])


def wait_for_ctrl_c() -> None:
    world = unicomm.init()
    spare = world.duplicate()
    if world.rank == 0:
        for call in lambda: world.recv(np.zeros(1)), world.start_recv(bytearray(), 1, 5).wait, world.barrier:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                call()
    else:
        wait_for_file("interrupted")
    Path("interrupted").touch()
    spare.barrier()
    print("the other team still works", flush=True)
    spare.recv(np.zeros(1), 1) if world.rank == 0 else time.sleep(DEADLINE)


def test_ctrl_c_ends_a_wait() -> None:
    with started(program(wait_for_ctrl_c), UNICOMM_RANKS="2") as process:
        assert process.stdout is not None
        for _ in range(2):
            assert "still works" in (line := process.stdout.readline()), line + process.stdout.read()
        process.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in process.communicate(timeout=DEADLINE)[0]
        assert process.returncode != 0


@job("2", UNICOMM_TIMEOUT="1s")
def test_a_timeout_names_the_line_and_the_rank(world: Team) -> None:
    if world.rank == 0:
        line = inspect.stack(0)[0].lineno + 2
        with pytest.raises(unicomm.Timeout, match=f"recv at .*test_jobs.py:{line} ") as caught:
            world.recv(np.zeros(1), 1)
        assert caught.value.missing == [1] and caught.value.waited >= 1
        Path("timed out").touch()
    wait_for_file("timed out")


def abort() -> None:
    world = unicomm.init()
    print("last words", end="")
    world.abort(7) if world.rank else time.sleep(DEADLINE)


def test_abort_ends_the_job() -> None:
    assert "last words" in run(program(abort), 7, UNICOMM_RANKS="2")


def outlive_a_rank() -> None:
    world = unicomm.init()
    spare = world.duplicate()
    if world.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if sys.argv[1] == "killed" else int("an exception")
    with pytest.raises(unicomm.PeerLost):
        world.all_reduce(np.ones(1))
    assert not spare.agree(world.rank == 0)
    survivors = world.shrink()
    assert world.lost() == [1] and survivors.all_gather_object(world.rank) == [0, 2]
    other = survivors.duplicate()
    with pytest.raises(unicomm.Revoked):
        other.revoke() if other.rank else None
        other.barrier()
    survivors.finalize()
    print("a survivor has finished")


@pytest.mark.parametrize(("layout", "ending"), [("3", "killed"), ("3", "raises"), ("2+1", "raises")])
def test_survivors_shrink_the_team(layout: str, ending: str) -> None:
    output = run([*launcher(layout), *program(outlive_a_rank), ending], UNICOMM_KEEP_GOING="on")
    assert output.count("a survivor has finished") == 2, output


@job("2", "1+1", OPENBLAS_NUM_THREADS="1")
def test_a_deadlock_is_an_error_unless_a_thread_ends_it(world: Team) -> None:
    other, spare = 1 - world.rank, world.duplicate()
    (thread := threading.Timer(3, spare.send, (b"", other))).start() if world.rank else None
    if world.rank == 0:
        spare.recv(bytearray(), other)
        world.send(b"", other)
    else:
        world.recv(bytearray(), other)
        thread.join()
    with pytest.raises(unicomm.Deadlock, match=r"test_jobs.py:\d+"):
        world.recv(bytearray(), other)
