"""LongT5's encoder: a window, and in its transient-global form also a sum of each block."""

import contextlib
import sys
from typing import Any

import torch
from torch import Tensor

import longattn
from longattn.hf._classes import unless_weights_are_wanted


def methods(original: Any) -> dict[str, Any]:
    if original.__name__ == "LongT5LocalAttention":
        return {"forward": unless_weights_are_wanted(original, _local)}
    if original.__name__ == "LongT5TransientGlobalAttention":
        blocks = staticmethod(sys.modules[original.__module__]._make_global_fixed_block_ids)
        return {"forward": unless_weights_are_wanted(original, _transient), "_blocks": blocks}
    return {}


def _local(
    self: Any, hidden_states: Tensor, mask: Tensor, position_bias: Any = None, **unused: Any
) -> tuple[Tensor, Any]:
    """`mask` is (batch, 1, blocks, block, 3 * block). Layers pass their table of biases on."""
    if position_bias is None and self.has_relative_attention_bias:
        position_bias = _table(self, self.relative_attention_bias, hidden_states.device)
    real = mask[:, 0].diagonal(self.block_len, 2, 3).flatten(1)[:, : hidden_states.shape[1]]
    query = _heads(self, self.q(hidden_states))
    window = longattn.Window(self.local_radius, self.local_radius)
    out, _ = _attend(self, query, hidden_states, window, position_bias, real)
    return self.o(out.transpose(1, 2).flatten(2)), position_bias


def _transient(
    self: Any, hidden_states: Tensor, mask: Any = None, position_bias: Any = None, **unused: Any
) -> tuple[Tensor, Any]:
    batch, length, width = hidden_states.shape
    if position_bias is None and self.has_relative_attention_bias:
        embeddings = self.relative_attention_bias, self.global_relative_attention_bias
        position_bias = torch.stack([_table(self, x, hidden_states.device) for x in embeddings])
    tables = (None, None) if position_bias is None else position_bias.unbind()
    mask = torch.ones(batch, length, device=hidden_states.device) if mask is None else mask
    query = _heads(self, self.q(hidden_states))
    window = longattn.Window(self.local_radius, self.local_radius)
    near = _attend(self, query, hidden_states, window, tables[0], mask != 0)

    # Stock would make tensors on the host, and wait for their copies. Dynamo takes no such context.
    with contextlib.nullcontext() if torch.compiler.is_compiling() else mask.device:
        blocks, is_filled = self._blocks(mask, self.global_block_size)
    count = is_filled.shape[1]
    slots = blocks.long().where(blocks >= 0, count)[..., None].expand(-1, -1, width)
    sums = hidden_states.new_zeros((batch, count + 1, width), dtype=torch.float32)
    sums = sums.scatter_add(1, slots, hidden_states.float())[:, :count].to(hidden_states.dtype)
    # Among the sums, a query has the position of its block.
    q_offset = blocks - torch.arange(length, device=blocks.device)
    sums, everything = self.global_input_layer_norm(sums), longattn.Window(None, None)
    far = _attend(self, query, sums, everything, tables[1], is_filled != 0, q_offset)

    out, _ = longattn.merge([near[0], far[0]], [near[1], far[1]])
    return self.o(out.transpose(1, 2).flatten(2)), position_bias


def _heads(self: Any, states: Tensor) -> Tensor:
    return states.unflatten(2, (self.n_heads, self.key_value_proj_dim)).transpose(1, 2)


def _table(self: Any, embedding: torch.nn.Embedding, device: torch.device) -> Tensor:
    """Return (heads, distances), as far to each side as the buckets differ."""
    buckets, farthest = self.relative_attention_num_buckets, self.relative_attention_max_distance
    reach = max(buckets, farthest)
    distances = torch.arange(-reach, reach + 1, device=device)
    return embedding(self._relative_position_bucket(distances, True, buckets, farthest)).T


def _attend(
    self: Any,
    query: Tensor,
    states: Tensor,
    pattern: longattn.Window,
    table: Tensor | None,
    real: Tensor,
    q_offset: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    return longattn.attention(
        query,
        _heads(self, self.k(states)),
        _heads(self, self.v(states)),
        pattern,
        scale=1.0,
        key_mask=real,
        q_offset=q_offset,
        bias=None if table is None else longattn.RelativeBias(table, table.shape[1] // 2),
        dropout_p=self.dropout if self.training else 0.0,
        return_lse=True,
    )
