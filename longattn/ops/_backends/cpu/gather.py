"""Launches gather attention."""

import torch
from torch import Tensor

from longattn import runtime
from longattn.ops._backends.cpu.arguments import NO_GRAD_LSE, SUFFIX, empty_results, options
from longattn.ops._backends.interface import Scoring, Traversal, empty_output


def forward(
    query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, scoring: Scoring
) -> tuple[Tensor, Tensor]:
    """See `AttentionLauncher`. Without an adjacency, this walks the band."""
    out, lse = empty_results(query, value)
    grouped = query.shape[1] != key.shape[1] and len(traversal.dilation) == 1
    name = "gather_grouped_forward_" if grouped else "gather_forward_"
    runtime.kernel(name + SUFFIX[query.dtype])(
        query, _dense_rows(key), _dense_rows(value), out, lse, *options(traversal, scoring)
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
    """See `AttentionLauncher`."""
    assert traversal.adjacency is not None
    grads = [empty_output(x, x.shape[3], torch.float32) for x in (query, key, value)]
    # One pass is the quicker way while whole heads keep two thirds of the threads busy.
    heads, threads = key.shape[0] * key.shape[1], torch.get_num_threads()
    one_pass = 3 * heads >= 2 * threads * -(-heads // threads)
    runtime.kernel("gather_backward_" + SUFFIX[query.dtype])(
        *map(_dense_rows, (query, key, value)),
        out,
        lse,
        *options(traversal, scoring),
        _dense_rows(grad_out),
        NO_GRAD_LSE if grad_lse is None else grad_lse,
        *grads,
        *traversal.adjacency[2:],
        torch.empty_like(lse),
        int(one_pass),
    )
    grad_query, grad_key, grad_value = (grad.to(query.dtype) for grad in grads)
    return grad_query, grad_key, grad_value


def _dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(3) == 1 else tensor.contiguous()
