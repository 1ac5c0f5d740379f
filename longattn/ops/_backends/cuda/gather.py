"""Launches the CUDA kernels of attention along a graph's edges."""

import torch
from torch import Tensor

from longattn.ops._backends.cuda import _launch
from longattn.ops._backends.interface import Scoring, Traversal, empty_output

_ELEMENTS = 8  # Of a row, that one lane holds.
_WARP = 32  # No block is smaller, whatever the tile.


def forward(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    assert traversal.adjacency is not None
    inputs = [_launch.vector_rows(tensor) for tensor in (query, key, value)]
    out = empty_output(query, inputs[2].shape[3])
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    _run("forward", query, inputs, traversal.adjacency[:2], scoring, out, lse)
    return _unpadded(out, query, value.shape[3]), lse


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    grad_lse: Tensor | None,
    traversal: Traversal,
    scoring: Scoring,
) -> tuple[Tensor, Tensor, Tensor]:
    assert traversal.adjacency is not None
    given = (query, key, value)
    inputs = [_launch.vector_rows(tensor) for tensor in given]
    grads = [empty_output(a, b.shape[3]) for a, b in zip(given, inputs, strict=True)]
    shared = _launch.vector_rows(grad_out), lse, torch.empty_like(lse)
    own = _launch.vector_rows(out), _launch.or_empty(grad_lse, lse, torch.float32, 3), grads[0]
    _run("backward_queries", query, inputs, traversal.adjacency[:2], scoring, *shared, *own)
    _run("backward_keys", key, inputs, traversal.adjacency[2:], scoring, *shared, *grads[1:])
    first, second, third = (_unpadded(g, t, t.shape[3]) for g, t in zip(grads, given, strict=True))
    return first, second, third


def _run(
    step: str,
    owner: Tensor,
    inputs: list[Tensor],
    index: tuple[Tensor, Tensor],
    scoring: Scoring,
    *more: Tensor,
) -> None:
    """Launch a team of lanes for each row of `owner`, large enough for the widest row."""
    lanes = _launch.ceil_div(max(tensor.shape[3] for tensor in inputs), _ELEMENTS)
    shift = (lanes - 1).bit_length()
    _launch.launch(
        f"gather_{step}_{_launch.dtype_name(owner)}",
        _launch.ceil_div(owner.shape[:3].numel() << shift, _WARP),
        *inputs,
        *index,
        _launch.or_empty(scoring.key_mask, owner, torch.bool, 2),
        *(_launch.or_empty(s, owner, torch.int32, 3) for s in scoring.segments or (None, None)),
        _launch.or_empty(scoring.seed, owner, torch.int64, 1),
        float(scoring.scale),
        float(scoring.softcap),
        *_launch.dropout_arguments(scoring.dropout_p),
        shift,
        *more,
    )


def _unpadded(result: Tensor, like: Tensor, size: int) -> Tensor:
    """Drop the columns that made the rows whole vectors."""
    return result if result.shape[3] == size else empty_output(like, size).copy_(result[..., :size])
