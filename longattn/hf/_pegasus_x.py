"""Pegasus-X, whose tokens see their own block and some global tokens, which see everything."""

from typing import Any

import torch
from torch import Tensor

import longattn
from longattn.hf._classes import unless_weights_are_wanted


def methods(original: Any) -> dict[str, Any]:
    if original.__name__ != "PegasusXGlobalLocalAttention":
        return {}
    return {"forward": unless_weights_are_wanted(original, _forward)}


def _forward(
    self: Any,
    token_hidden_states: Tensor,
    global_hidden_states: Tensor,
    attention_mask: Tensor,
    **unused: Any,
) -> tuple[Tensor, Tensor, None]:
    states = torch.cat([global_hidden_states, token_hidden_states], 1)
    first, length = global_hidden_states.shape[1], states.shape[1]
    query, key, value = (
        project(states).unflatten(2, (self.num_heads, -1)).transpose(1, 2)
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    own = torch.arange(length, device=states.device)
    block = (own - first) // self.block_size * self.block_size + first
    start = torch.stack([torch.zeros_like(own), block], 1)
    stop = torch.stack([torch.where(own < first, length, first), block + self.block_size], 1)
    out = longattn.attention(
        query,
        key,
        value,
        longattn.Ranges(start, stop),
        scale=self.scaling,
        key_mask=torch.nn.functional.pad(attention_mask, (first, 0)) == 0,
        dropout_p=self.dropout if self.training else 0.0,
    )
    out = self.out_proj(out.transpose(1, 2).flatten(2))
    return out[:, first:], out[:, :first], None
