"""The mask function: describe a model's mask in linear memory."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from transformers.masking_utils import causal_mask_function

from longattn.hf._errors import refusal
from longattn.hf._mask_rule import MaskFunction, Rule, read_rule
from longattn.ops._tracing import frozen, recheck

_PATCHED_MODEL_TYPES = ("longformer", "led")
_USED_AS_A_TENSOR = "a model that computes with the dense attention mask itself"


@dataclass(frozen=True, eq=False)
class Mask:
    """Stands where a model expects a (batch, 1, queries, keys) tensor.

    It is deliberately no tensor. A model that applies or edits the mask outside the attention
    function then gets an error, where any tensor would give wrong numbers.
    """

    shape: tuple[int, int, int, int]
    left: int | None
    right: int | None
    q_offset: int
    key_mask: torch.Tensor | None
    segment_ids: torch.Tensor | None
    #: What the first layer of a forward pass prepares for the others.
    shared: dict[Any, Any] = field(default_factory=dict)

    # `generate` hands a finished mask back to transformers, which reads `ndim` and `shape`.
    ndim = 4

    def contiguous(self) -> "Mask":
        """Some releases of `generate` call this on every mask."""
        return self

    def _refuse(self, *operands: object) -> NoReturn:
        raise refusal(_USED_AS_A_TENSOR)

    __getitem__ = __setitem__ = __invert__ = __neg__ = __eq__ = __ne__ = __lt__ = __gt__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __and__ = __or__ = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, *call: object, **keywords: object) -> NoReturn:
        raise refusal(_USED_AS_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(str(refusal(f"{_USED_AS_A_TENSOR} (it asked for .{name})")))


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | torch.Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: torch.Tensor | Mask | None = None,
    config: Any = None,
    device: torch.device | str = "cpu",
    **dense_mask_options: Any,
) -> Mask:
    """Serve transformers' `AttentionMaskInterface`.

    The offsets are the positions in the whole sequence of the first query and the first key.
    `attention_mask` covers the sequence so far, of which a sliding cache holds only the tail.
    """
    if isinstance(attention_mask, Mask):
        return attention_mask
    if getattr(config, "model_type", None) in _PATCHED_MODEL_TYPES:
        raise refusal(
            f"a model of type {config.model_type}, which has attention code of its own",
            "Load it without attn_implementation and call longattn.hf.patch(model).",
        )
    rule = read_rule(mask_function)
    shape = (batch_size, 1, q_length, kv_length)
    key_mask = _slice_padding(attention_mask, kv_offset, kv_length)
    if rule.documents is not None:
        recheck(q_length == kv_length, "Packed position_ids need as many queries as keys")
        if q_length != kv_length:
            raise refusal(f"packed position_ids with {q_length} queries but {kv_length} keys")

    has_window = rule.left is not None or rule.right is not None
    first_query = q_offset - kv_offset if has_window else 0
    if has_window and q_length == 1 and _has_unwritten_slots(first_query, kv_length):
        frozen(q_length, "the number of new tokens")
        # As data, the position costs no device sync, and a compiled step serves every token.
        visible = _keys_in_reach(rule, first_query, kv_length, device).expand(batch_size, -1)
        key_mask = visible if key_mask is None else key_mask & visible
        return Mask(shape, None, None, 0, key_mask, None)
    first_query = frozen(first_query, "the number of cached tokens")
    return Mask(shape, rule.left, rule.right, first_query, key_mask, rule.documents)


def _slice_padding(padding: torch.Tensor | None, start: int, keys: int) -> torch.Tensor | None:
    """Return (batch, keys). A static cache's slots beyond the mask's end count as padding."""
    if padding is None:
        return None
    if padding.ndim != 2:
        raise refusal(
            f"an attention_mask of shape {tuple(padding.shape)}",
            "Pass a (batch, length) mask in which 1 is a real token.",
        )
    padding = padding[:, start : start + keys].bool()
    return torch.nn.functional.pad(padding, (0, keys - padding.shape[1]), value=False)


def _has_unwritten_slots(position: int | torch.Tensor, keys: int) -> bool:
    """Static caches give their length as a tensor, or hold slots after the newest token."""
    return isinstance(position, torch.Tensor) or position < keys - 1


def _keys_in_reach(
    rule: Rule, position: int | torch.Tensor, keys: int, device: torch.device | str
) -> torch.Tensor:
    """Return the (keys,) bool row of the query at `position`."""
    distance = torch.arange(keys, device=device) - position
    visible = torch.ones(keys, dtype=torch.bool, device=device)
    if rule.left is not None:
        visible = visible & (distance >= -rule.left)
    if rule.right is not None:
        visible = visible & (distance <= rule.right)
    return visible
