"""Longformer's scores, softmax and values: `diagonaled_mm` beside transformers' sliding chunks."""

from collections.abc import Iterator

import peers
import torch
from harness import OURS, Figure, race, speedup
from torch import Tensor

from longattn.compat.longformer import diagonaled_mm, mask_invalid_locations

WINDOW = 256


def run(quick: bool) -> Iterator[Figure]:
    length, heads = (512, 2) if quick else (4096, 12)
    # Both contenders work on (batch, length, heads, size), so that is how the inputs lie.
    inputs = [torch.randn(1, length, heads, 64).transpose(1, 2) for _ in range(3)]
    attentions = {OURS: diagonaled, "sliding chunks": peers.sliding_chunks(WINDOW)}
    for backward in False, True:
        calls = {name: peers.as_call(each, inputs, backward) for name, each in attentions.items()}
        case = f"Window {WINDOW}, {'forward and backward' if backward else 'forward'}"
        yield speedup(case, race(calls, seconds=6), at_least=1.5 if backward else None)


def diagonaled(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The calls that allenai/longformer makes."""
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    scores = diagonaled_mm(query * query.shape[-1] ** -0.5, key, WINDOW, 1, False, 0, False)
    mask_invalid_locations(scores, WINDOW, 1, False)
    return diagonaled_mm(scores.softmax(-1), value, WINDOW, 1, True, 0, False).transpose(1, 2)
