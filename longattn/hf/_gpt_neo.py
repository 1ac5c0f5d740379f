"""GPT-Neo, whose local layers keep their window in a square buffer."""

from typing import Any

from torch import Tensor

from longattn.hf._attention import attention_forward
from longattn.hf._mask import Mask


def methods(original: Any) -> dict[str, Any]:
    if original.__name__ != "GPTNeoSelfAttention":
        return {}

    def forward(
        self: Any,
        hidden_states: Tensor,
        attention_mask: Any = None,
        layer_past: Any = None,
        use_cache: bool = False,
        output_attentions: bool = False,
        **others: Any,
    ) -> Any:
        if not output_attentions and _is_causal_to_the_end(attention_mask):
            return _forward(self, hidden_states, attention_mask, layer_past)
        arguments = attention_mask, layer_past, use_cache, output_attentions
        return original.forward(self, hidden_states, *arguments, **others)

    return {"forward": forward}


def _forward(self: Any, hidden_states: Tensor, mask: Mask, cache: Any) -> tuple[Tensor, None]:
    query, key, value = (
        self._split_heads(project(hidden_states), self.num_heads, self.head_dim)
        for project in (self.q_proj, self.k_proj, self.v_proj)
    )
    if cache is not None:
        key, value = cache.update(key, value, self.layer_id)
    if self.attention_type == "local":
        part = mask.parts[0]._replace(left=self.config.window_size - 1)
        mask = Mask(mask.shape, (part,), mask.key_mask, mask.dtype, mask.device)
    dropout = self.attn_dropout.p if self.training else 0.0
    out, _ = attention_forward(self, query, key, value, mask, dropout, 1.0)
    return self.resid_dropout(self.out_proj(out.flatten(2))), None


def _is_causal_to_the_end(mask: Any) -> bool:
    """Stock's window takes the queries for the last keys, which in a static cache they are not."""
    if not isinstance(mask, Mask) or mask.is_dense() or len(mask.parts) > 1:
        return False
    left, right, q_offset = mask.parts[0][:3]
    return left is None and right == 0 and bool(q_offset + mask.shape[2] == mask.shape[3])
