"""CPU kernels for the operators beneath `torch.nn.attention.varlen`."""

from typing import Any

import torch
from torch import Tensor

from longattn import _checks
from longattn.compat.flash_attn._arguments import without_autocast
from longattn.compat.flash_attn._scoring import Scoring, upstream_lse
from longattn.compat.flash_attn._varlen import Sequences
from longattn.ops._call import TENSORS, Call, Options, Results


def activate_for_torch() -> None:
    """Let `torch.nn.attention.varlen.varlen_attn` run and train on the CPU.

    This registers and activates torch's flash attention implementation "longattn", in place of any
    other. `torch.nn.attention.restore_flash_attention_impl()` undoes it.
    """
    torch.nn.attention.register_flash_attention_impl("longattn", register_fn=_Kernels)
    torch.nn.attention.activate_flash_attention_impl("longattn")


class _Kernels:
    """They stay registered until the library is dropped."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for name, kernel in _OPERATORS.items():
            if hasattr(torch.ops.aten, name):  # The one with `out` is newer than the others.
                self._library.impl(name, kernel, "CPU")

    def remove(self) -> None:
        del self._library


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    scoring = _scoring(cum_seq_q, dropout_p, is_causal, **options)
    with without_autocast(query):
        sequences = Sequences((query, key, value), cum_seq_q, cum_seq_k, seqused_k, block_table)
        if seqused_k is None and block_table is None:
            call, inputs = _call(sequences, scoring, query, key, value)
            out, lse = call.forward(inputs)
            out, lse = _heads_second(out), lse[0]
        else:
            out, lse = sequences.attend(scoring, max_q, max_k)
    state, unused = (query.new_zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out, upstream_lse(lse), state, unused, query.new_empty(0)


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, lse, *_ = _forward(*arguments, **options)
    _checks.companion("out", out, result, "(total, heads, size)", tuple(result.shape))
    out.copy_(result)
    return lse


def _backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    cum_seq_q: Tensor,
    cum_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    rng_state: Tensor,
    unused: Tensor,
    **options: Any,
) -> tuple[Tensor, ...]:
    scoring = _scoring(cum_seq_q, dropout_p, is_causal, **options)
    sequences = Sequences((query, key, value), cum_seq_q, cum_seq_k)
    call, inputs = _call(sequences, scoring, query, key, value)
    results = Results(_heads_first(out), logsumexp[None], _heads_first(grad_out), None)
    return tuple(map(_heads_second, call.backward(inputs, results, False)))


def _scoring(
    cum_seq_q: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    alibi_slopes: Tensor | None = None,
) -> Scoring:
    if cum_seq_q is None or dropout_p or alibi_slopes is not None:
        raise NotImplementedError(
            "On the CPU, this operator takes what varlen_attn passes: packed sequences, with no "
            "dropout or ALiBi. For those, call the functions of longattn.compat.flash_attn."
        )
    return Scoring.of(0.0, scale, is_causal, (window_size_left, window_size_right))


def _call(sequences: Sequences, scoring: Scoring, *tensors: Tensor) -> tuple[Call, Any]:
    """Autograd is above these operators, so `attention` would not prepare for a backward pass."""
    query, key, value = map(_heads_first, tensors)
    _, heads, queries, keys = _checks.inputs(query, key, value)
    traversal = sequences.sight(scoring).ranges()._traversal(heads, queries, keys, 0, query.device)
    absent: Any = dict.fromkeys(Options._fields[:TENSORS])
    options = Options(**absent, scale=scoring.scale, softcap=0.0, dropout_p=0.0)
    return Call((query, key, value), traversal, options), (query, key, value)


def _heads_first(tensor: Tensor) -> Tensor:
    return tensor[None].transpose(1, 2)


def _heads_second(result: Tensor) -> Tensor:
    return result[0].transpose(0, 1)


_OPERATORS: dict[str, Any] = {
    "_flash_attention_forward": _forward,
    "_flash_attention_forward_no_dropout_inplace": _forward_into,
    "_flash_attention_backward": _backward,
}
