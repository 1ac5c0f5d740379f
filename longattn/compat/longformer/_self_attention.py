"""Longformer's attention module, with the original repository's interface."""

from typing import Any

import torch
from torch import nn

from longattn.compat.longformer._layer import attend
from longattn.patterns import Window

_BAND_MODES = ("tvm", "sliding_chunks")


class LongformerSelfAttention(nn.Module):
    """Sliding-window self-attention with global tokens, without the output projection.

    `config` is any object with these attributes:

    - `hidden_size`, `num_attention_heads` and `attention_probs_dropout_prob`.
    - `attention_window`: for each layer, the number of keys seen on **one** side.
    - `attention_dilation` (optional): for each layer, an int or one int per head.
    - `autoregressive` (optional): if true, no token sees a later one, global or not.
    - `attention_mode` (optional): "tvm" or "sliding_chunks"; both run the same kernels.
    """

    def __init__(self, config: Any, layer_id: int) -> None:
        super().__init__()
        self.embed_dim: int = config.hidden_size
        self.num_heads: int = config.num_attention_heads
        self.head_dim = self.embed_dim // self.num_heads
        self.layer_id = layer_id
        self.dropout: float = config.attention_probs_dropout_prob
        self.attention_window = _layer_setting(config, "attention_window", layer_id)
        self.attention_dilation = _layer_setting(config, "attention_dilation", layer_id, default=1)
        self.attention_mode: str = getattr(config, "attention_mode", "tvm")
        self.autoregressive: bool = getattr(config, "autoregressive", False)
        self._check_settings()

        self.query = nn.Linear(self.embed_dim, self.embed_dim)
        self.key = nn.Linear(self.embed_dim, self.embed_dim)
        self.value = nn.Linear(self.embed_dim, self.embed_dim)
        self.query_global = nn.Linear(self.embed_dim, self.embed_dim)
        self.key_global = nn.Linear(self.embed_dim, self.embed_dim)
        self.value_global = nn.Linear(self.embed_dim, self.embed_dim)

    def _check_settings(self) -> None:
        if self.embed_dim % self.num_heads:
            raise ValueError(
                f"hidden_size must be a multiple of num_attention_heads; got {self.embed_dim} "
                f"and {self.num_heads}."
            )
        if self.attention_mode not in _BAND_MODES:
            raise ValueError(
                f"attention_mode must be one of {_BAND_MODES}; got {self.attention_mode!r}, which "
                "is not a sliding window. For blocks of tokens, use longattn.BlockSparse."
            )
        if not isinstance(self.attention_window, int) or self.attention_window < 1:
            raise ValueError(
                f"attention_window must be a positive int; got {self.attention_window!r} for "
                f"layer {self.layer_id}."
            )
        dilation = self.attention_dilation
        if isinstance(dilation, tuple) and len(dilation) != self.num_heads:
            raise ValueError(
                f"attention_dilation must be an int or one int for each of the {self.num_heads} "
                f"heads; got {dilation} for layer {self.layer_id}."
            )
        Window(self.attention_window, self.attention_window, dilation)  # Checks the values.

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        head_mask: None = None,
        encoder_hidden_states: None = None,
        encoder_attention_mask: None = None,
        output_attentions: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """Return a tuple that starts with the (batch, length, hidden) output.

        `attention_mask` is (batch, length) or (batch, 1, 1, length): negative is padding, zero
        is a local token and positive is a global one. Padded tokens give zeros.

        `output_attentions` adds the local weights (batch, length, heads, globals + slots) and,
        if any token is global, the global tokens' weights (batch, heads, globals, length).
        """
        unsupported = {
            "head_mask": head_mask,
            "encoder_hidden_states": encoder_hidden_states,
            "encoder_attention_mask": encoder_attention_mask,
        }
        for name, given in unsupported.items():
            if given is not None:
                raise ValueError(f"LongformerSelfAttention has no use for {name}; pass None.")
        if attention_mask is not None and attention_mask.shape[1:-1] == (1, 1):
            attention_mask = attention_mask[:, 0, 0]
        return attend(
            self,
            hidden_states,
            attention_mask,
            heads=self.num_heads,
            reach=self.attention_window,
            dilation=self.attention_dilation,
            causal=self.autoregressive,
            dropout_p=self.dropout if self.training else 0.0,
            return_weights=output_attentions,
        )


def _layer_setting(config: Any, name: str, layer_id: int, default: int | None = None) -> Any:
    """Return one layer's entry as an int or a tuple. A single int stands for every layer."""
    per_layer = getattr(config, name, None)
    if per_layer is None or isinstance(per_layer, int):
        return default if per_layer is None else per_layer
    if not 0 <= layer_id < len(per_layer):
        raise ValueError(
            f"{name} must have an entry for each layer; got {len(per_layer)} entries and "
            f"layer_id={layer_id}."
        )
    entry = per_layer[layer_id]
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    return tuple(entry) if isinstance(entry, list) else entry
