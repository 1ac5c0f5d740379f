"""Moves tokens between a padded batch and the layout of the `varlen` functions."""

import torch
from torch import Tensor

from longattn import _checks
from longattn.compat.flash_attn._arguments import require

__all__ = ["index_first_axis", "pad_input", "unpad_input"]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Return the rows that `indices` name."""
    return input.index_select(0, indices)


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keep the tokens of (batch, length, ...) that either mask marks. This waits for a GPU.

    Returns them, their indices in the flat batch, `cu_seqlens`, the longest sequence's length, and
    how many tokens of each `attention_mask` marks.
    """
    shape = tuple(hidden_states.shape[:2])
    _checks.companion("attention_mask", attention_mask, hidden_states, "(batch, length)", shape)
    rule = "attention_mask must be 1 for a token and 0 for padding (if additive, pass mask == 0)"
    require(attention_mask >= 0, rule, attention_mask)
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    indices, lengths = kept.flatten().nonzero()[:, 0], torch.nn.functional.pad(kept.sum(1), (1, 0))
    tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return tokens, indices, lengths.cumsum(0).int(), int(lengths.max()), used.sum(1).int()


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`, with zeros for the padding."""
    padded = hidden_states.new_zeros((batch * seqlen, *hidden_states.shape[1:]))
    return padded.index_copy(0, indices.long(), hidden_states).unflatten(0, (batch, seqlen))
