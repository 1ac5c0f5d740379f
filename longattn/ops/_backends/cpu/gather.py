"""Launches gather attention. `interface.AttentionLauncher` is the contract."""

import torch

from longattn._spec.signatures import attention as signatures
from longattn.ops._backends.cpu._tensors import dense_rows, share_rows
from longattn.ops._backends.interface import INPUTS, bias_rows, transposed
from longattn.ops._backends.launch import Arguments, launch
from longattn.ops._strides import unexpanded

_BIAS_ROWS = 64  # The most runs of queries that may add to a bias's gradient side by side.
_MANY_READS = 32  # Of each gathered row, on average. So many repay a copy.
_MANY_ROWS = 512  # Fewer fit in the cache however they lie.


def forward(arguments: Arguments) -> None:
    grouped = arguments["fold"] > 1
    signature = signatures.CPU_GATHER_GROUPED_FORWARD if grouped else signatures.CPU_GATHER_FORWARD
    own = _prepared(arguments, "key", "value")
    launch(signature, own["query"], own | _compact(own, "key", "value"))


def backward(arguments: Arguments) -> None:
    own = _prepared(arguments, *INPUTS, "grad_out")
    # One pass is the quicker way while whole heads keep two thirds of the threads busy.
    heads, threads = own["key"].shape[:2].numel(), torch.get_num_threads()
    own["one_pass"] = int(3 * heads >= 2 * threads * -(-heads // threads))
    grads = _compact(own, "grad_key", "grad_value", copy=False) if own["one_pass"] else {}
    if not own["one_pass"]:
        own |= transposed(arguments) | _compact(own, "query", "grad_out")
    own |= grads | _compact(own, "key", "value") | {"delta": torch.empty_like(own["lse"])}
    with bias_rows(own, min(own["query"].shape[2], _BIAS_ROWS)) as shared:
        launch(signatures.CPU_GATHER_BACKWARD, own["query"], shared)
    for name, grad in grads.items():
        arguments[name].copy_(grad)


def _prepared(arguments: Arguments, *read_by_vectors: str) -> Arguments:
    query, keys = arguments["query"], arguments["key"].shape[2]
    listed = len(arguments["indices"]) * arguments["listed_size"]
    picks = arguments.get("row_keys", listed // arguments["lists"].shape[1:3].numel())
    sizes = {"spacing": max(keys // max(picks, 1), 1), "share_rows": share_rows(query)}
    return arguments | sizes | {name: dense_rows(arguments[name]) for name in read_by_vectors}


def _compact(own: Arguments, *names: str, copy: bool = True) -> Arguments:
    """Replace the tensors whose rows lie far apart, as transposed ones do, if they are read often.

    Such rows share few of the cache's sets. A result needs room, but no `copy`.
    """
    lengths = own["query"].shape[2], own["key"].shape[2]
    if min(lengths) < _MANY_READS * own["spacing"] or max(lengths) < _MANY_ROWS:
        return {}
    return {
        name: x[unexpanded(x.stride()[:2])].contiguous().expand_as(x)
        if copy
        else x.new_empty(x.shape)
        for name in names
        if (x := own[name]).stride(2) >= 2 * x.shape[3]
    }
