"""A few queries against a cache, beside SDPA, ONNX Runtime and OpenVINO."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import limits
import runtimes
import torch
import torch.nn.functional as F
from harness import MIB, OURS, Call, Figure, amount, check_agreement, cost, speedup, time_calls

import longattn

#: As a model's layers do, a step passes through this much cache, so that keys come from memory.
CACHES = 256 * MIB


class Step(NamedTuple):
    queries: int
    heads: int
    key_heads: int
    size: int
    keys: int
    dtype: torch.dtype = torch.float32

    def __str__(self) -> str:
        queries = "1 query" if self.queries == 1 else f"{self.queries} queries"
        heads = f"{self.heads} heads of {self.size} over {self.key_heads}"
        return f"{queries}, {heads}, {self.keys:,} keys, {str(self.dtype).removeprefix('torch.')}"

    @property
    def bytes(self) -> int:
        return 2 * self.key_heads * self.keys * self.size * self.dtype.itemsize


#: How many times as fast as the fastest peer we aim to be.
TARGETS = {
    Step(1, 32, 8, 128, 4096): 1.4,
    Step(1, 32, 8, 128, 4096, torch.bfloat16): 1.8,
    Step(1, 48, 8, 128, 4096): 1.4,
    Step(1, 48, 8, 128, 4096, torch.bfloat16): 1.4,
    Step(1, 14, 2, 64, 8192): 1.4,
    Step(1, 4, 1, 128, 32768): 1.3,
    Step(1, 12, 12, 64, 4096): None,
    Step(2, 32, 8, 128, 4096): 1.3,
    Step(5, 32, 8, 128, 4096): 1.3,
    Step(16, 32, 8, 128, 4096): 1.3,
    Step(8, 32, 8, 128, 4096, torch.bfloat16): 1.3,
}
#: These stay in the processor's caches.
SMALL = Step(1, 12, 12, 64, 256), Step(1, 12, 12, 64, 1024)


def run(quick: bool) -> Iterator[Figure]:
    for step, target in list(TARGETS.items())[: 1 if quick else None]:
        layers = 1 if quick else -(-CACHES // step.bytes)
        memory = torch.ones(layers * step.bytes, dtype=torch.uint8)
        readers = {f"{n} streams": limits.read(memory, n) for n in (2, 4) if step.queries == 1}
        times = measure(step, layers, readers, seconds=5)
        fastest_read = min((times.pop(name) for name in readers), default=None)
        yield speedup(str(step), times, at_least=target)
        if fastest_read:
            ours, most = (step.bytes / 1e9 / seconds for seconds in (times[OURS], fastest_read))
            detail = f"{ours:.1f} of {most:.1f} GB/s"
            yield amount(str(step), 100 * ours / most, "% of bandwidth", detail, at_least=70)
    for step in SMALL[: 1 if quick else None]:
        yield speedup(f"{step}, one layer", measure(step, 1, {}, seconds=2), at_least=1)

    short, long = (1024, 4096) if quick else (4096, 65536)
    query, window = torch.randn(1, 12, 1, 64), longattn.Window(1023, 0)
    caches = {n: torch.randn(2, 1, 12, n, 64) for n in (short, long)}
    calls = {n: functools.partial(longattn.attention, query, *x, window) for n, x in caches.items()}
    by_cache = time_calls(calls, seconds=1)
    case = f"Cache of {long:,} against {short:,}, 1024 keys in the window"
    yield cost(case, by_cache[long], by_cache[short])


def measure(step: Step, layers: int, others: dict[str, Call], seconds: float) -> dict[str, float]:
    """Return each contender's seconds for one layer."""
    query = torch.randn(1, step.heads, step.queries, step.size).to(step.dtype)
    cache = torch.randn(2, 1, step.key_heads, step.keys, step.size).to(step.dtype)
    by_layer = defaultdict(list)
    for _ in range(layers):
        key, value = cache.clone()
        for name, call in contenders(runtimes.Problem(query, key, value, None, 0)).items():
            by_layer[name].append(call)
    calls = {name: functools.partial(in_turn, each) for name, each in by_layer.items()}
    check_agreement(calls, tolerance=1e-4 if step.dtype == torch.float32 else 2e-2)
    times = time_calls(calls | others, seconds=seconds, settle=True)
    return {name: time / layers for name, time in times.items()}


def in_turn(calls: list[Call]) -> torch.Tensor:
    return [call() for call in calls][-1]


def contenders(problem: runtimes.Problem) -> dict[str, Call]:
    (heads, key_heads, queries, _, size), query = problem.sizes, problem.query
    cache, rows = (problem.key, problem.value), query.view(1, key_heads, -1, size)
    mask = problem.mask().repeat(heads // key_heads, 1).to(query.dtype) if queries > 1 else None
    return {
        OURS: functools.partial(longattn.attention, query, *cache, longattn.Window(None, 0)),
        # This reads each key once for its whole group of heads, which `enable_gqa` does not.
        "SDPA": lambda: F.scaled_dot_product_attention(rows, *cache, mask).reshape(query.shape),
        **runtimes.contenders(problem),
    }
