"""Decoding one query against a cache, beside SDPA on the window sliced out of that cache."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import OURS, Call, Figure, cost, race, speedup, time_calls

import longattn


class Model(NamedTuple):
    heads: int
    key_heads: int
    size: int
    keys: int  # In the window, the query's own included.
    dtype: torch.dtype

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return (
            f"{self.heads} heads over {self.key_heads}, size {self.size}, {self.keys} keys, {dtype}"
        )


MODELS = (
    Model(12, 12, 64, 256, torch.float32),
    Model(12, 12, 64, 1024, torch.float32),
    Model(32, 8, 128, 4096, torch.float32),
    Model(32, 8, 128, 4096, torch.bfloat16),
)


def run(quick: bool) -> Iterator[Figure]:
    for model in MODELS[: 1 if quick else None]:
        tolerance = 1e-4 if model.dtype == torch.float32 else 2e-2
        times = race(contenders(model, cache=8192), tolerance=tolerance, seconds=1.5)
        yield speedup(f"One query: {model}", times, at_least=1)

    short, long = (1024, 4096) if quick else (4096, 65536)
    model = MODELS[1]
    times_by_cache = time_calls({n: contenders(model, n)[OURS] for n in (short, long)}, seconds=1)
    case = f"Cache of {long:,} against {short:,}, {model.keys} keys in the window"
    yield cost(case, times_by_cache[long], times_by_cache[short])


def contenders(model: Model, cache: int) -> dict[str, Call]:
    query = torch.randn(1, model.heads, 1, model.size).to(model.dtype)
    key, value = torch.randn(2, 1, model.key_heads, cache, model.size).to(model.dtype)
    window = key[:, :, -model.keys :], value[:, :, -model.keys :]
    pattern = longattn.Window(model.keys - 1, 0)
    calls: dict[str, Call] = {
        OURS: functools.partial(longattn.attention, query, key, value, pattern),
        "SDPA": functools.partial(F.scaled_dot_product_attention, query, *window, enable_gqa=True),
    }
    if model.key_heads < model.heads:  # This reads each key once for its whole group of heads.
        rows = query.view(1, model.key_heads, -1, model.size)
        calls["SDPA with a group's heads as queries"] = lambda: F.scaled_dot_product_attention(
            rows, *window
        ).reshape(query.shape)
    return calls
