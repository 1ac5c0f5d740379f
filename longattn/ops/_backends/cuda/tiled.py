"""Launches tiled attention on CUDA. `interface.AttentionLauncher` is the contract."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from longattn._spec.limits import CUDA_TILED_SIZES, MAX_LENGTH
from longattn.ops._backends.cuda import _launch
from longattn.ops._backends.interface import Scoring, Traversal, empty_output

_UNBOUNDED = 2**62
_FEWEST_ROWS = 16  # Of any tile. It bounds the grid, which the kernel's launcher works out.
_MAX_ROW_STRIDE_BYTES = 2**32 - 1


def forward(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    inputs = [_readable(tensor) for tensor in (query, key, value)]
    out = empty_output(query, inputs[2].shape[3])
    lse = query.new_empty(query.shape[:3], dtype=torch.float32)
    _run("forward", [*inputs, out, lse], traversal, scoring, traversal.dilation, query.shape[1])
    return _trimmed(out, query, value.shape[3]), lse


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
    inputs = [_readable(tensor) for tensor in (query, key, value, grad_out)]
    inputs.append(_statistics(_readable(out), inputs[3], lse, grad_lse))
    key_size, value_size = inputs[1].shape[3], inputs[2].shape[3]

    grad_query = empty_output(query, key_size)
    heads, dilation = query.shape[1], traversal.dilation
    _run("backward_query", [*inputs, grad_query], traversal, scoring, dilation, heads)

    # Query heads with different dilations tile the keys differently, so no block can sum them.
    group = heads // key.shape[1]
    if all(step == dilation[head - head % group] for head, step in enumerate(dilation)):
        heads, dilation = key.shape[1], dilation[::group]
        grads = [empty_output(key, key_size), empty_output(value, value_size)]
    else:
        shape = key.shape[0], heads, key.shape[2]
        grads = [key.new_empty((*shape, size)) for size in (key_size, value_size)]
    _run("backward_key", [*inputs, *grads], traversal, scoring, dilation, heads)
    return (
        _trimmed(grad_query, query, query.shape[3]),
        _trimmed(grads[0], key, key.shape[3]),
        _trimmed(grads[1], value, value.shape[3]),
    )


def _readable(tensor: Tensor) -> Tensor:
    if tensor.stride(2) * tensor.element_size() > _MAX_ROW_STRIDE_BYTES:
        tensor = tensor.contiguous()
    return _launch.vector_rows(tensor)


def _trimmed(result: Tensor, like: Tensor, size: int) -> Tensor:
    """Drop the padding that made rows whole vectors, and sum surplus heads into `like`'s."""
    heads = like.shape[1]
    if result.shape[1] != heads:
        result = result.unflatten(1, (heads, -1)).sum(2, dtype=torch.float32)
    elif result.shape[3] == size:
        return result
    return empty_output(like, size).copy_(result[..., :size])


def _statistics(out: Tensor, grad_out: Tensor, lse: Tensor, grad_lse: Tensor | None) -> Tensor:
    table = lse.new_empty((*lse.shape, 2))
    batch, heads, queries = lse.shape
    blocks = batch * heads * _launch.ceil_div(queries, _FEWEST_ROWS)
    grad_lse = _launch.or_empty(grad_lse, lse, torch.float32, 3).resolve_neg()
    name = f"tiled_statistics_{_launch.dtype_name(out)}"
    _launch.launch(name, blocks, out, grad_out, lse, grad_lse, table)
    return table


def _run(
    kind: str,
    tensors: list[Tensor],
    traversal: Traversal,
    scoring: Scoring,
    dilation: Sequence[int],
    heads: int,
) -> None:
    """Launch one kernel for each run of result heads that have the same dilation."""
    query, key, value = tensors[:3]
    size = _bucket(max(key.shape[3], value.shape[3]))
    name = f"tiled_{kind}_{_launch.dtype_name(query)}_{size}"
    mirrored = kind == "backward_key"
    length = (key if mirrored else query).shape[2]
    # A block that is longer than both sequences covers the same tokens as one that just fits.
    block_size = min(traversal.block_size, max(query.shape[2], key.shape[2]))
    tables = _tables(query, traversal, scoring, mirrored)
    options = _scoring_arguments(query, scoring)
    for first, count, step in _launch.runs(dilation, heads):
        if block_size:
            lines, line_length = _launch.ceil_div(length, block_size), min(block_size, length)
        else:
            lines, line_length = min(step, length), _launch.ceil_div(length, step)
        head_lines = lines if tables[3].shape[0] > lines + 1 else 0
        band = _band(traversal, step, mirrored)
        pattern = [block_size, head_lines, *band, step, lines, line_length, first, count]
        blocks = query.shape[0] * count * lines * _launch.ceil_div(line_length, _FEWEST_ROWS)
        _launch.launch(name, blocks * (1 + mirrored), *tensors, *tables, *pattern, *options)


@functools.cache
def _bucket(size: int) -> int:
    return min(bucket for bucket in CUDA_TILED_SIZES if bucket >= size)


def _tables(
    like: Tensor, traversal: Traversal, scoring: Scoring, mirrored: bool
) -> tuple[Tensor, ...]:
    """Return the rows' and columns' segments, the key mask, and the lists of blocks."""
    segments: Sequence[Tensor | None] = scoring.segments or (None, None)
    lists: Sequence[Tensor | None] = traversal.adjacency or (None,) * 4
    segments, lists = (segments[::-1], lists[2:]) if mirrored else (segments, lists[:2])
    return (
        *(_launch.or_empty(table, like, torch.int32, 3) for table in segments),
        _launch.or_empty(scoring.key_mask, like, torch.bool, 2),
        *(_launch.or_empty(table, like, torch.int32, 1) for table in lists),
    )


def _band(traversal: Traversal, step: int, mirrored: bool) -> tuple[int, int, int]:
    """Return the offset of a row's centre, and its reach before and after that in positions."""
    before, after = (
        _UNBOUNDED if side >= MAX_LENGTH else side * step
        for side in (traversal.left, traversal.right)
    )
    return (-traversal.q_offset, after, before) if mirrored else (traversal.q_offset, before, after)


def _scoring_arguments(like: Tensor, scoring: Scoring) -> tuple[Tensor | int | float, ...]:
    scale, cap = float(scoring.scale), float(scoring.softcap)
    seed = _launch.or_empty(scoring.seed, like, torch.int64, 1)
    dropout = _launch.dropout_arguments(scoring.dropout_p)
    return scale, int(cap > 0), scale / cap if cap else 0.0, cap or scale, seed, *dropout
