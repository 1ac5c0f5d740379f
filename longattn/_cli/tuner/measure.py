"""The child that checks one build against the oracle, then times it in turns with the default."""

import json
import math
import os
import resource
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from longattn import runtime
from longattn._cli.workload import Call, Workload
from longattn.runtime._owner import FOLDER_VARIABLE

_MIN_ROUNDS = 3
_MIN_SAMPLE_SECONDS = 2e-3


@dataclass(frozen=True)
class Order:
    """What the child is to do. It travels as JSON."""

    cases: str  # A file of (workload, expected results) that the parent has just written.
    candidate: str  # Folders of built kernels.
    default: str
    device: str
    threads: int
    seconds: float
    limit: float
    answer: str  # The file to write the times to.


def _check(workload: Workload, expected: Sequence[Tensor], device: torch.device) -> None:
    if problem := workload.problem(expected, device):
        sys.exit(f"wrong result on {workload.label}: {problem}")


def _race(call: Call, order: Order, device: torch.device) -> list[float]:
    """Return the best seconds a call of the candidate and of the default."""
    folders, best = [order.candidate, order.default], [math.inf, math.inf]
    deadline, rounds = time.perf_counter() + order.seconds, 0
    while rounds < _MIN_ROUNDS or time.perf_counter() < deadline:
        for side in (rounds % 2, 1 - rounds % 2):
            _use(folders[side])
            if best[side] < _MIN_SAMPLE_SECONDS:
                call()  # Looking the kernels up again would show in so short a call.
            repeats = max(1, int(_MIN_SAMPLE_SECONDS / best[side]))
            best[side] = min(best[side], _sample(call, repeats, device))
        rounds += 1
    return best


def _sample(call: Call, repeats: int, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def _use(folder: str) -> None:
    os.environ[FOLDER_VARIABLE] = folder
    runtime.kernel.cache_clear()


def main(order: Order) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.alarm(math.ceil(order.limit) + 1)  # In case the parent is killed first.
    torch.set_num_threads(order.threads)
    device = torch.device(order.device)
    cases = torch.load(order.cases, weights_only=False)
    _use(order.candidate)
    for workload, expected in cases:
        _check(workload, expected, device)
    times = [_race(each.prepare(device), order, device) for each, _ in cases if each.timed]
    Path(order.answer).write_text(json.dumps(times))
