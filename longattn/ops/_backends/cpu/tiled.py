"""Launches tiled attention."""

import functools

import torch
from torch import Tensor

from longattn import runtime
from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.cpu import gather, schedule
from longattn.ops._backends.cpu.arguments import (
    NO_GRAD_LSE,
    SUFFIX,
    constant,
    empty_results,
    options,
)
from longattn.ops._backends.interface import Scoring, Traversal, empty_output

#: With no more queries than this in a residue class, a tile would be mostly empty lanes.
_FEW_QUERIES = 4
_TASKS_PER_THREAD = 4


def forward(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """See `AttentionLauncher`."""
    batch, heads, queries, _ = query.shape
    if traversal.block_size:
        share = MAX_LENGTH  # A layout row's chunks depend on its first query: keep blocks fixed.
    elif queries <= _FEW_QUERIES * min(traversal.dilation) and key.stride(3) == 1 == value.stride(
        3
    ):
        return gather.forward(query, key, value, traversal, scoring)
    else:
        share = 1 + (batch * heads * queries - 1) // (_TASKS_PER_THREAD * torch.get_num_threads())
    out, lse = empty_results(query, value)
    runtime.kernel("tiled_forward_" + SUFFIX[query.dtype])(
        query, key, value, out, lse, *options(traversal, scoring), traversal.block_size, share
    )
    return out, lse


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
    """See `AttentionLauncher`. Gradients are summed in float32."""
    kernel = runtime.kernel("tiled_backward_" + SUFFIX[query.dtype])
    grads = [empty_output(x, x.shape[3], torch.float32) for x in (query, key, value)]
    arguments = (
        *(query, key, value, out, lse, *options(traversal, scoring), traversal.block_size),
        *(grad_out, NO_GRAD_LSE if grad_lse is None else grad_lse, *grads),
    )
    batch, key_heads, keys, _ = key.shape
    dilation = max(traversal.dilation)
    reach = schedule.Reach(
        traversal.q_offset - traversal.left * dilation,
        traversal.q_offset + traversal.right * dilation,
    )
    for jobs in _phases(batch * key_heads, query.shape[2], keys, reach, dilation):
        kernel(*arguments, jobs)
    grad_query, grad_key, grad_value = (grad.to(query.dtype) for grad in grads)
    return grad_query, grad_key, grad_value


@functools.lru_cache(maxsize=256)
def _phases(heads: int, queries: int, keys: int, reach: schedule.Reach, step: int) -> list[Tensor]:
    plan = schedule.phases(heads, queries, keys, reach, step)
    return [constant(jobs, torch.int64) for jobs in plan]
