"""The leading arguments of every CPU attention kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

from longattn.ops._backends.interface import Scoring, Traversal, empty_output


def constant(values: Any, dtype: torch.dtype) -> Tensor:
    """Return a CPU tensor that may be kept between calls."""
    return torch.tensor(values, dtype=dtype, device="cpu")


# An empty tensor tells a kernel that an option is absent.
_NO_MASK = torch.empty(0, 0, dtype=torch.bool, device="cpu")
_NO_SEGMENTS = (torch.empty(0, 0, 3, dtype=torch.int32, device="cpu"),) * 2
_NO_SEED = torch.empty(0, dtype=torch.int64, device="cpu")
_NO_LIST = (torch.empty(0, dtype=torch.int32, device="cpu"),) * 2
NO_GRAD_LSE = torch.empty(0, 0, 0, dtype=torch.float32, device="cpu")
_FLOAT32 = NO_GRAD_LSE  # `new_empty` on this is the quickest way to a float32 tensor.

SUFFIX = {getattr(torch, name): name for name in ("float32", "float64", "float16", "bfloat16")}


@functools.lru_cache(maxsize=256)
def dilation_table(dilation: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Return the dilations as int32. `device` mirrors the CUDA back end's signature."""
    return constant(dilation, torch.int32)


def options(traversal: Traversal, scoring: Scoring) -> tuple[Any, ...]:
    """Return what follows query, key, value, out and lse in `compiler.cpu.attention.Attention`."""
    scale, softcap, key_mask, segments, dropout_p, seed = scoring
    left, right, dilation, q_offset, _, adjacency = traversal
    return (
        _NO_MASK if key_mask is None else key_mask,
        *(segments or _NO_SEGMENTS),
        _NO_SEED if seed is None else seed,
        scale,
        softcap,
        dropout_p,
        *(_NO_LIST if adjacency is None else adjacency[:2]),
        dilation_table(dilation),
        left,
        right,
        q_offset,
    )


def empty_results(query: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Allocate the output and the log-sum-exp."""
    batch, heads, queries, _ = query.shape
    lse = _FLOAT32.new_empty(batch, heads, queries)
    return empty_output(query, value.shape[3]), lse
