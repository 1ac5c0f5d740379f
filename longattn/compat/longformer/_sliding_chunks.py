"""The results of the sliding-chunks functions, from the band kernels and with no chunks."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from longattn.compat._operands import operands
from longattn.compat.longformer._diagonals import checked_window
from longattn.ops.slots import SCORES, SUM, slot_product


def sliding_chunks_matmul_qk(q: Tensor, k: Tensor, w: int, padding_value: float) -> Tensor:
    """Score each query against its own key and `w` keys on each side.

    Takes (batch, length, heads, size) and returns (batch, length, heads, 2 * w + 1). As upstream,
    slots beyond either end hold -inf whatever `padding_value` is.
    """
    w = checked_window(w)
    q, k = operands(q, k, None, names=("q", "k"))
    return slot_product(q, k, SCORES, _undilated(), w, 2 * w + 1, k.shape[1], -math.inf)


def sliding_chunks_matmul_pv(prob: Tensor, v: Tensor, w: int) -> Tensor:
    """Sum the values in each window, weighted by `prob` (batch, length, heads, 2 * w + 1).

    As upstream, values beyond either end count as -1. After a softmax their weights are zero.
    """
    w = checked_window(w)
    prob, v = operands(prob, v, 2 * w + 1, names=("prob", "v"))
    padded = pad(v, (0, 0, 0, 0, w, w), value=-1.0)
    return slot_product(prob, padded, SUM, _undilated(), 0, 2 * w + 1, padded.shape[1], 0.0)


def pad_to_window_size(
    input_ids: Tensor, attention_mask: Tensor, one_sided_window_size: int, pad_token_id: int
) -> tuple[Tensor, Tensor]:
    """Pad (batch, length) tokens and their mask on the right to a multiple of twice the window.

    The mask is padded with 0. The functions of this package need no such padding themselves.
    """
    window = 2 * checked_window(one_sided_window_size, "one_sided_window_size", least=1)
    for name, tensor in (("input_ids", input_ids), ("attention_mask", attention_mask)):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} must be a tensor, got {type(tensor).__name__}. "
                'Ask the tokenizer for return_tensors="pt".'
            )
    if input_ids.dim() != 2 or attention_mask.shape != input_ids.shape:
        raise ValueError(
            "input_ids and attention_mask must both have the shape (batch, length), got "
            f"{tuple(input_ids.shape)} and {tuple(attention_mask.shape)}. "
            "Give a single sequence a batch axis with unsqueeze(0)."
        )
    extra = (0, -input_ids.shape[1] % window)
    return pad(input_ids, extra, value=pad_token_id), pad(attention_mask, extra, value=0)


def _undilated() -> Tensor:
    return torch.ones(1, dtype=torch.int64, device="cpu")
