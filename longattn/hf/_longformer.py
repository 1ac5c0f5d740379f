"""The classes that `patch` gives to Longformer's and LED's modules."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from transformers.models.led import modeling_led as led
from transformers.models.longformer import modeling_longformer as longformer

from longattn.compat.longformer._layer import attend, masks_of
from longattn.hf._classes import check_own_forward, subclass_error, with_helpers
from longattn.ops._dispatch import DISPATCHED, way_down

#: During an encoder's forward pass: each mask that its layers have met, and what that means.
_shared: ContextVar[dict[int, Any] | None] = ContextVar("masks", default=None)


class _Attention(torch.nn.Module):
    """Replaces the forward pass of either model's self-attention; the two are the same."""

    num_heads: int
    one_sided_attn_window_size: int
    dropout: float

    def forward(
        self,
        hidden_states: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        is_index_masked: torch.Tensor | None = None,
        is_index_global_attn: torch.Tensor | None = None,
        is_global_attn: bool | None = None,
        output_attentions: bool = False,
    ) -> tuple[torch.Tensor, ...]:
        """The three `is_` arguments only restate the signs of `attention_mask`."""
        any_global = is_global_attn is not False or hidden_states.is_cpu or torch.jit.is_tracing()
        return attend(
            self,
            hidden_states,
            attention_mask,
            heads=self.num_heads,
            reach=self.one_sided_attn_window_size,
            dropout_p=self.dropout if self.training else 0.0,
            return_weights=bool(output_attentions),
            masks=_shared_masks(attention_mask) if any_global else None,
            any_global=any_global,
        )


def _shared_masks(signs: torch.Tensor | None) -> Any:
    if signs is None or signs.is_cpu or way_down(signs) == DISPATCHED:
        return None
    if (known := _shared.get()) is None:
        return None
    if id(signs) not in known:
        known[id(signs)] = masks_of(signs), signs
    return known[id(signs)][0]


def _sharing_masks(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return forward(*arguments, **keywords)
        token = _shared.set({})
        try:
            return forward(*arguments, **keywords)
        finally:
            _shared.reset(token)

    return wrapper


class LongattnLongformerSelfAttention(_Attention, longformer.LongformerSelfAttention):
    """Longformer's self-attention on longattn's kernels."""


class LongattnLEDEncoderSelfAttention(_Attention, led.LEDEncoderSelfAttention):
    """LED's encoder self-attention on longattn's kernels."""


_ATTENTION_CLASSES: dict[type, type] = {
    longformer.LongformerSelfAttention: LongattnLongformerSelfAttention,
    led.LEDEncoderSelfAttention: LongattnLEDEncoderSelfAttention,
}


def _longformer_mask_row(
    *, inputs_embeds: torch.Tensor, attention_mask: torch.Tensor, **unused: Any
) -> torch.Tensor:
    """Return additive (batch, 1, 1, length): the only row of its mask that Longformer reads."""
    if attention_mask.shape != inputs_embeds.shape[:2]:
        raise ValueError(
            f"attention_mask must have the input's shape {tuple(inputs_embeds.shape[:2])} after "
            f"padding to the window; got {tuple(attention_mask.shape)}."
        )
    row = inputs_embeds.new_zeros(attention_mask.shape)
    is_padding = attention_mask.to(row.device) == 0
    return row.masked_fill(is_padding, torch.finfo(row.dtype).min)[:, None, None, :]


def _led_mask_row(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return led._prepare_4d_attention_mask_inverted(mask, dtype, tgt_len=1)


def _with_helper(function: Any, name: str, helper: Callable[..., Any]) -> Any:
    """The models build their square mask in the middle of a long forward pass."""
    return _sharing_masks(with_helpers(function, {name: helper}))


class _LinearLongformerModel(longformer.LongformerModel):
    forward = _with_helper(
        longformer.LongformerModel.forward, "create_bidirectional_mask", _longformer_mask_row
    )


class _LinearLEDEncoder(led.LEDEncoder):
    forward = _with_helper(
        led.LEDEncoder.forward, "_prepare_4d_attention_mask_inverted", _led_mask_row
    )


_ENCODER_CLASSES: dict[type, type] = {
    longformer.LongformerModel: _LinearLongformerModel,
    led.LEDEncoder: _LinearLEDEncoder,
}


@functools.cache
def _encoder_class(original: type) -> type:
    """Return `original` with a linear mask, under its own name, which `save_pretrained` records.

    A user's subclass stays first in the method order, so its overrides still run.
    """
    linear = next(new for old, new in _ENCODER_CLASSES.items() if issubclass(original, old))
    bases = (linear,) if original in _ENCODER_CLASSES else (original, linear)

    def reduce(self: torch.nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_encoder, (original,), self.__getstate__()

    members = {"__module__": original.__module__, "__reduce_ex__": reduce}
    return type(original.__name__, bases, members)


def _new_encoder(original: type) -> object:
    """Pickles of patched models refer to this function by name."""
    return object.__new__(_encoder_class(original))


def is_attention(module: torch.nn.Module) -> bool:
    """Say whether `module` is either model's sliding-window self-attention, patched or not."""
    return isinstance(module, tuple(_ATTENTION_CLASSES))


def patched_class(module: torch.nn.Module) -> type | None:
    """Return the class that `module` should have, or None if it needs no change."""
    if isinstance(module, (_Attention, *_ENCODER_CLASSES.values())):
        return None
    if not isinstance(module, (*_ATTENTION_CLASSES, *_ENCODER_CLASSES)):
        return None
    original: type = type(module)
    check_own_forward(module)
    if not is_attention(module):
        return _encoder_class(original)
    if original not in _ATTENTION_CLASSES:
        raise subclass_error(original)
    return _ATTENTION_CLASSES[original]
