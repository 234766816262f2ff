"""Runs a test's body as the ranks of a job, on one node or on two."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parents[1]
COMMAND = shutil.which("unicomm") or Path(sys.executable).with_name("unicomm")
DEADLINE = 300


def skip(reason: str) -> None:
    if os.environ.get("UNICOMM_TEST_NO_SKIP"):
        pytest.fail(reason)
    pytest.skip(reason)


@functools.cache
def _can_make_nodes() -> bool:
    return subprocess.run([ROOT / "xtask/cluster/nodes", "true"], capture_output=True).returncode == 0


def on_nodes(command: Sequence[object]) -> list[object]:
    """`command` in a private cluster with the nodes n1 and n2."""
    if not _can_make_nodes():
        skip("two nodes need root or user namespaces")
    return [ROOT / "xtask/cluster/nodes", *command]


@functools.cache
def on_the_stand_in() -> dict[str, str]:
    """The variables that put the stand-in in the place of the CUDA driver."""
    build = [
        "cargo",
        "run",
        "--quiet",
        "--locked",
        "--package=comm-test",
        "--features=gpu",
        "--example=stand_in",
    ]
    if not (library := subprocess.check_output(build, cwd=ROOT, text=True).strip()):
        skip("the stand-in for the CUDA driver needs a C++ compiler")
    return {"UNICOMM_LIBCUDA": library, "UNICOMM_GPU": "cuda", "UNICOMM_GPU_NCCL": "off"}


def launcher(layout: str) -> list[object]:
    """What starts a layout such as "3", or "2+1" for two nodes."""
    if "+" not in layout:
        return [COMMAND, "run", "-n", layout]
    hosts = "n1:{},n2:{}".format(*layout.split("+"))
    return on_nodes([COMMAND, "run", "--hosts", hosts, "--remote-shell", "/run/cluster/rsh"])


@contextlib.contextmanager
def started(command: Sequence[object], **variables: str) -> Iterator[subprocess.Popen[str]]:
    """A process in a folder and a home of its own. What is left of its group at the end is killed."""
    with tempfile.TemporaryDirectory() as folder:
        path = os.pathsep.join([str(TESTS), *filter(None, [os.environ.get("PYTHONPATH")])])
        variables = {"HOME": folder, "PYTHONPATH": path, "OMP_NUM_THREADS": "1", **variables}
        with subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
            # A shell starts its background jobs with Ctrl-C ignored, and their children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            try:
                yield process
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)


def run(command: Sequence[object], status: int | None = 0, **variables: str) -> str:
    """The output of `command`, which must end with `status`, or with any failure for `None`."""
    with started(command, **variables) as process:
        output = process.communicate(timeout=DEADLINE)[0]
    is_expected = process.returncode != 0 if status is None else process.returncode == status
    assert is_expected, f"{shlex.join(map(str, command))} ended with {process.returncode}:\n{output}"
    return output


def program(body: Callable[..., object], arguments: str = "") -> list[object]:
    """A command that calls `body`, a function of a test's module, or the one that `job` has wrapped."""
    module = Path(inspect.getfile(inspect.unwrap(body))).stem
    call = f"inspect.unwrap({module}.{body.__name__})({arguments})"
    return [sys.executable, "-X", "faulthandler", "-c", f"import inspect, unicomm, {module}; {call}"]


def job(
    *layouts: str, arguments: str = "world := unicomm.init()", **variables: str
) -> Callable[[Callable[..., None]], Any]:
    """Makes a test that runs the function in every rank of each layout, with the team of all ranks."""

    def decorate(body: Callable[..., None]) -> Any:
        def test(layout: str) -> None:
            *command, text = program(body, arguments)
            output = run(
                [*launcher(layout), *command, f"{text}; print('the rank has passed')"], 0, **variables
            )
            assert output.count("the rank has passed") == sum(map(int, layout.split("+"))), output

        signature = inspect.signature(test)
        functools.update_wrapper(test, body).__signature__ = signature  # type: ignore[attr-defined]
        return pytest.mark.parametrize("layout", layouts)(test)

    return decorate
