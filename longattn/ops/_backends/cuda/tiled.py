"""Launches tiled attention on CUDA. `interface.AttentionLauncher` is the contract."""

from collections.abc import Sequence

from torch import Tensor

from longattn._spec.signatures import Signature
from longattn._spec.signatures import attention as signatures
from longattn.ops._backends.cuda._tensors import for_backward, for_forward, runs, trimmed
from longattn.ops._backends.interface import Inputs, empty_carry
from longattn.ops._backends.launch import Arguments, launch


def forward(inputs: Inputs, settings: Arguments) -> tuple[Tensor, Tensor]:
    arguments = for_forward(inputs, settings)
    _run(signatures.CUDA_TILED_FORWARD, arguments, settings["dilation"], inputs[0].shape[1])
    return trimmed(arguments["out"], inputs[0], inputs[2].shape[3]), arguments["lse"]


def start(inputs: Inputs, settings: Arguments) -> Arguments:
    arguments = for_forward(inputs, settings | {"suspend": 1})
    carry = empty_carry(inputs[0], arguments["out"].shape[3])
    _run(signatures.CUDA_TILED_FORWARD, arguments | carry, settings["dilation"], inputs[0].shape[1])
    return carry


def backward(inputs: Inputs, settings: Arguments) -> list[Tensor]:
    query, key, _ = inputs
    heads, dilation, group = query.shape[1], settings["dilation"], query.shape[1] // key.shape[1]
    arguments = for_backward(inputs, settings)
    arguments["statistics"] = settings["lse"].new_empty((*query.shape[:3], 2))
    launch(signatures.CUDA_TILED_STATISTICS, query, arguments)
    _run(signatures.CUDA_TILED_BACKWARD_QUERY, arguments, dilation, heads)

    # Query heads with different dilations tile the keys differently, so no block can sum them.
    if all(step == dilation[head - head % group] for head, step in enumerate(dilation)):
        heads, dilation = key.shape[1], dilation[::group]
    else:
        for name in "grad_key", "grad_value":
            arguments[name] = key.new_empty((len(key), heads, *arguments[name].shape[2:]))
    _run(signatures.CUDA_TILED_BACKWARD_KEY, arguments, dilation, heads)
    grads = (arguments[name] for name in ("grad_query", "grad_key", "grad_value"))
    return [trimmed(grad, x, x.shape[3]) for grad, x in zip(grads, inputs, strict=True)]


def _run(signature: Signature, arguments: Arguments, dilation: Sequence[int], heads: int) -> None:
    """Launch one kernel for each run of result heads that have the same dilation."""
    key = arguments["key"]
    widest = max(key.shape[3], arguments["value"].shape[3])
    size = next(size for size in signatures.CUDA_TILED_SIZES if size >= widest)
    for first, count, step in runs(dilation, heads):
        run = {"first_head": first, "head_count": count, "dilation": step}
        launch(signature, key, arguments | run, f"_{size}")
