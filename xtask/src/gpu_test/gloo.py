"""Times Gloo on the cases of a run of `unicomm bench`, by the method of comm-cli/src/timing.

usage: gloo.py RANKS SECONDS CASES.json RESULTS.json

Each case is first checked. A batch starts at a barrier, lasts at least 5 ms, and takes the slowest rank's
time. Each round writes a word in every cache line of its input and reads one in every line of its output.
"""

from __future__ import annotations

import itertools
import json
import math
import multiprocessing
import multiprocessing.connection
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

# As under torchrun, a rank computes on one thread. All ranks are on this machine.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

try:
    import torch
    import torch.distributed as dist
except ImportError as error:
    print(f"skipped: Gloo needs torch: {error}")
    sys.exit(0)

SHORTEST_BATCH = 0.005
FEWEST_BATCHES = 3
FLOATS_IN_A_LINE = 16


def prepare(operation: str, size: int) -> Callable[[], object]:
    """Gives one round of a case, after checking the result of its first call."""
    me, ranks, count = dist.get_rank(), dist.get_world_size(), size // 4
    if operation == "barrier":
        return lambda: dist.barrier()
    source = torch.full((count * (ranks if operation == "alltoall" else 1),), float(me + 1))
    blocks = torch.arange(1.0, ranks + 1).repeat_interleave(count)
    target = source if operation in ("allreduce", "broadcast") else torch.zeros_like(blocks)
    parts, roots = list(target.split(count)), itertools.cycle(range(ranks))
    calls: dict[str, tuple[Callable[[int], object], object]] = {
        "allreduce": (lambda _: dist.all_reduce(source), ranks * (ranks + 1) / 2),
        "broadcast": (lambda root: dist.broadcast(source, root), 1.0),
        "allgather": (lambda _: dist.all_gather(parts, source), blocks),
        "alltoall": (lambda _: dist.all_to_all_single(target, source), blocks),
    }
    call, expected = calls[operation]
    call(0)
    if not (target == expected).all():
        raise RuntimeError(f"Gloo gave a wrong result in {operation} of {size} bytes on rank {me}")
    written, read = source[::FLOATS_IN_A_LINE], target[::FLOATS_IN_A_LINE]

    def one_round() -> None:
        root = next(roots)
        if operation != "broadcast" or me == root:
            written.fill_(1.0)
        call(root)
        if operation != "broadcast" or me != root:
            read.sum()

    return one_round


def batch(one_round: Callable[[], object], rounds: int) -> float:
    """Gives the slowest rank's seconds for this many rounds."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(rounds):
        one_round()
    slowest = torch.tensor([time.perf_counter() - start], dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest.item())


def measure(operation: str, size: int, seconds: float) -> dict[str, object]:
    """Times a case. Every decision rests on figures that all ranks share."""
    one_round, rounds, spent = prepare(operation, size), 1, 0.0
    times: list[float] = []
    while len(times) < FEWEST_BATCHES or spent < seconds:
        elapsed = batch(one_round, rounds)
        spent += elapsed
        if elapsed >= SHORTEST_BATCH:
            times.append(elapsed / rounds)
        else:
            rounds = math.ceil(rounds * min(1.5 * SHORTEST_BATCH / elapsed, 64))
    figures = {"batches": len(times), "median_seconds": statistics.median(times)}
    return {"operation": operation, "bytes": size, "library": "gloo", **figures}


def run_rank(me: int, ranks: int, store: str, seconds: float, cases: list[tuple[str, int]], to: Path) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=me, world_size=ranks)
    library, results = {"name": "gloo", "version": f"Gloo of torch {torch.__version__}"}, []
    for operation, size in cases:
        results.append(measure(operation, size, seconds / len(cases)))
        # After each case, so that a run whose time is up keeps what it has.
        if me == 0:
            print(results[-1], flush=True)
            draft = to.with_suffix(".draft")
            draft.write_text(json.dumps({"libraries": [library], "results": results}))
            draft.replace(to)
    dist.barrier()
    dist.destroy_process_group()


def main() -> int:
    ranks, seconds, ours, to = int(sys.argv[1]), float(sys.argv[2]), Path(sys.argv[3]), Path(sys.argv[4])
    if not (dist.is_available() and dist.is_gloo_available()):
        print("skipped: this torch has no Gloo")
        return 0
    if not ours.exists():
        print("skipped: unicomm's own run left no cases for Gloo")
        return 0
    cases = list(
        dict.fromkeys((it["operation"], it["bytes"]) for it in json.loads(ours.read_text())["results"])
    )
    with tempfile.TemporaryDirectory(dir=".") as folder:
        # The ranks are forked, since importing torch in each would take longer than the timing.
        context, store = multiprocessing.get_context("fork"), os.path.join(folder, "store")
        arguments = [(me, ranks, store, seconds, cases, to) for me in range(ranks)]
        running = [context.Process(target=run_rank, args=it, daemon=True) for it in arguments]
        for rank in running:
            rank.start()
        while running:
            ended = multiprocessing.connection.wait([rank.sentinel for rank in running])[0]
            rank = next(rank for rank in running if rank.sentinel == ended)
            rank.join()
            if rank.exitcode != 0:
                return 1
            running.remove(rank)
    return 0


if __name__ == "__main__":
    sys.exit(main())
