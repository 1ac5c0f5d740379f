"""Window attention on a GPU: 12 heads, 16,384 tokens, head size 64, bfloat16, window 256."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Figure, speedup
from torch import Tensor

from suites import _gpu
from suites._gpu import FLEX

DEVICE = "cuda"
WINDOW = 256


def run(quick: bool) -> Iterator[Figure]:
    length, heads = (512, 1) if quick else (16_384, 12)
    inputs = _gpu.random_inputs(*[(1, heads, length, 64)] * 3)
    makers = contenders(length, inputs[0])
    # Graphs come last, as a peer that fails inside a capture may leave the device unusable.
    for in_graphs, backward in itertools.product((False, True), repeat=2):
        case = f"Window {WINDOW}, {peers.pass_name(backward)}{', in CUDA graphs' * in_graphs}"
        times = _gpu.times_of(makers, inputs, backward, in_graphs, case)
        flex = {name: time for name, time in times.items() if name.startswith((OURS, FLEX))}
        if len(flex) > 1:
            yield replace(speedup(f"{case}, against {FLEX}", flex, at_least=1.0), minor=True)
        yield speedup(case, times)


def contenders(length: int, like: Tensor) -> _gpu.Makers:
    shape = length, WINDOW, like
    makers = {
        OURS: functools.partial(peers.ours, WINDOW),
        f"{FLEX} (block 128)": functools.partial(peers.flex, *shape, block=128),
        f"{FLEX} (block 64)": functools.partial(
            peers.flex, *shape, block=64, kernel_options=_gpu.TILES_OF_64
        ),
        "varlen_attn": functools.partial(_gpu.varlen, [0, length], (WINDOW, WINDOW), like),
        "chunked SDPA (block 128)": functools.partial(peers.chunked_sdpa, *shape, block=128),
        peers.DENSE: functools.partial(peers.dense_sdpa, *shape),
        "sliding chunks": functools.partial(sliding_chunks, *shape),
    }
    return {name: functools.cache(make) for name, make in makers.items()}


def sliding_chunks(length: int, window: int, like: Tensor) -> peers.Attention:
    """Plain products of each chunk of queries with three chunks of keys, in torch alone."""
    starts = torch.arange(0, length, window, device=like.device)[:, None, None]
    queries = starts + torch.arange(window, device=like.device)[:, None]
    keys = starts + torch.arange(-window, 2 * window, device=like.device)
    hidden = ((keys - queries).abs() > window) | (keys < 0) | (keys >= length)

    def chunks(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, 0, window, window)).unfold(2, 3 * window, window)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = (query * query.shape[3] ** -0.5).unflatten(2, (-1, window)) @ chunks(key)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        return (weights @ chunks(value).mT).flatten(2, 3)

    return attention
