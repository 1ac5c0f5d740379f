"""The mask function: describe a model's mask in linear memory."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask

from longattn.hf._errors import refusal
from longattn.hf._mask_rule import MaskFunction, Tokens, solve
from longattn.hf._parts import Part, parts_of, side_by_side
from longattn.ops._tracing import frozen

_PATCHED_MODEL_TYPES = ("longformer", "led")


def _on_dense(operation: Callable[..., Any], swapped: bool = False) -> Any:
    def method(mask: "Mask", *others: Any) -> Any:
        operands = [mask.dense(), *_densified(others)]
        return operation(*(operands[::-1] if swapped else operands))

    return method


class Mask:
    """Stands where a model expects eager attention's additive (batch, 1, queries, keys) tensor.

    Taking its last queries, and joining the keys of several, gives another description. For any
    other use it makes that tensor, and from then on is that tensor, which the model may edit.
    """

    ndim = 4
    requires_grad = False

    def __init__(
        self,
        shape: tuple[int, int, int, int],
        parts: tuple[Part, ...],
        key_mask: Tensor | None,
        dtype: torch.dtype,
        device: Any,
    ) -> None:
        self.shape, self.parts, self.key_mask = shape, parts, key_mask
        self.dtype, self.device = dtype, device
        #: What the first layer of a forward pass prepares for the others.
        self.shared: dict[Any, Any] = {}
        self._tensor: Tensor | None = None
        self._view_of: tuple[Mask, int] | None = None

    def is_dense(self) -> bool:
        return self._tensor is not None if self._view_of is None else self._view_of[0].is_dense()

    def dense(self) -> Tensor:
        if self._view_of is not None:
            return self._view_of[0].dense()[:, :, self._view_of[1] :]
        if self._tensor is None:
            tensor = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
            self._tensor = tensor.masked_fill(~self.visible()[:, None], torch.finfo(self.dtype).min)
        return self._tensor

    def visible(self) -> Tensor:
        """Return bool (batch or 1, queries, keys)."""
        seen = self.parts[0].visible(self.shape[2], self.shape[3], self.device)
        for part in self.parts[1:]:
            seen = seen | part.visible(self.shape[2], self.shape[3], self.device)
        return seen if self.key_mask is None else seen & self.key_mask.to(self.device)[:, None]

    def as_key_mask(self) -> "Mask":
        """Return the mask of one query in the form that the kernels for decoding take."""
        return Mask(self.shape, (Part(),), self.visible()[:, 0], self.dtype, self.device)

    def dim(self) -> int:
        return 4

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def contiguous(self) -> "Mask":
        return self

    def to(self, *arguments: Any, **options: Any) -> Any:
        """Each layer fetches what it needs to its own device, so a move changes nothing."""
        given = [*arguments, *options.values()]
        if self.is_dense() or any(isinstance(x, (torch.dtype, Tensor)) for x in given):
            return self.dense().to(*arguments, **options)
        moved = torch.empty(0, device=self.device).to(*arguments, **options).device
        if moved == torch.device(self.device):
            return self
        return Mask(self.shape, self.parts, self.key_mask, self.dtype, moved)

    def __getitem__(self, index: Any) -> Any:
        first = None if self.is_dense() else _first_query(index, self.shape)
        if first is None:
            return self.dense()[index]
        shape = (self.shape[0], 1, self.shape[2] - first, self.shape[3])
        parts = tuple([part.from_query(first) for part in self.parts])
        view = Mask(shape, parts, self.key_mask, self.dtype, self.device)
        view._view_of = self, first
        return view

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.cat and _can_join(*args, **kwargs):
            return _joined(args[0])
        return function(*_densified(args), **{k: _densified(v) for k, v in kwargs.items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.dense(), name)

    __setitem__, __neg__ = _on_dense(operator.setitem), _on_dense(operator.neg)
    __eq__, __ne__ = _on_dense(operator.eq), _on_dense(operator.ne)
    __lt__, __le__ = _on_dense(operator.lt), _on_dense(operator.le)
    __gt__, __ge__ = _on_dense(operator.gt), _on_dense(operator.ge)
    __add__, __radd__ = _on_dense(operator.add), _on_dense(operator.add, swapped=True)
    __sub__, __rsub__ = _on_dense(operator.sub), _on_dense(operator.sub, swapped=True)
    __mul__, __rmul__ = _on_dense(operator.mul), _on_dense(operator.mul, swapped=True)
    __iadd__, __imul__ = _on_dense(operator.iadd), _on_dense(operator.imul)
    __isub__, __truediv__ = _on_dense(operator.isub), _on_dense(operator.truediv)
    __hash__ = object.__hash__


def _densified(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        items = [_densified(x) for x in value]
        return items if isinstance(value, list) else tuple(items)
    return value.dense() if isinstance(value, Mask) else value


def _first_query(index: Any, shape: tuple[int, ...]) -> int | None:
    """Return where an index starts if it drops nothing but leading queries."""
    if not isinstance(index, tuple) or len(index) != 4 or torch.jit.is_tracing():
        return None
    for axis, (part, size) in enumerate(zip(index, shape, strict=True)):
        if not isinstance(part, slice) or part.step is not None:
            return None
        if (part.start is not None and axis != 2) or (part.stop is not None and part.stop < size):
            return None
    start = index[2].start or 0
    return max(shape[2] + start, 0) if start < 0 else min(start, shape[2])


def _can_join(masks: Any = (), dim: int = 0, **others: Any) -> bool:
    return (
        len(masks) > 0
        and dim in (-1, 3)
        and not others
        and all(isinstance(x, Mask) and not x.is_dense() for x in masks)
        and all(x.shape[:3] == masks[0].shape[:3] for x in masks)
        and all(len(x.parts) == 1 and x.parts[0].ids is None for x in masks)
    )


def _joined(masks: list[Mask]) -> Mask:
    (batch, _, queries, _), device = masks[0].shape, masks[0].device
    widths = [mask.shape[3] for mask in masks]
    part = side_by_side([mask.parts[0] for mask in masks], widths, queries, device)
    real = [
        torch.ones(batch, width, dtype=torch.bool, device=device)
        if mask.key_mask is None
        else mask.key_mask.to(device).expand(batch, -1)
        for mask, width in zip(masks, widths, strict=True)
    ]
    shape = (batch, 1, queries, sum(widths))
    joined = Mask(shape, (part,), torch.cat(real, 1), masks[0].dtype, device)
    return joined.as_key_mask() if _is_one(queries) else joined


def build_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: MaskFunction = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    config: Any = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    **dense_mask_options: Any,
) -> Mask | Tensor:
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
    key_mask = _slice_padding(attention_mask, kv_offset, kv_length)
    tokens = Tokens(batch_size, (q_length, q_offset), (kv_length, kv_offset), device)
    try:
        extents = solve(mask_function, tokens)
    except Exception:  # If the fault is the function's own, it comes again on real positions.
        extents = []
    parts = parts_of(extents, tokens, q_offset - kv_offset)
    if parts is None:
        sizes: tuple[Any, Any, Any, Any, Any] = batch_size, q_length, kv_length, q_offset, kv_offset
        options: Any = {"dtype": dtype, "device": device, "use_vmap": use_vmap}
        return eager_mask(*sizes, mask_function, attention_mask, **options)

    mask = Mask((batch_size, 1, q_length, kv_length), parts, key_mask, dtype, device)
    # As data, a step's position costs no device sync, and a compiled step serves every token.
    main = parts[0]
    unwritten_slots = main.right is not None and q_length == 1 and main.q_offset < kv_length - 1
    if (len(parts) > 1 or main.ranges is not None or unwritten_slots) and _is_one(q_length):
        return mask.as_key_mask()
    return mask


def _is_one(queries: Any) -> bool:
    return bool(queries == 1) and frozen(queries, "the number of new tokens") == 1


def _slice_padding(padding: Tensor | None, start: int, keys: int) -> Tensor | None:
    """Return (batch, keys). A static cache's slots beyond the mask's end count as padding."""
    if padding is None:
        return None
    if padding.ndim != 2:
        raise refusal(
            f"an attention_mask of shape {tuple(padding.shape)}",
            "Pass (batch, length), in which 1 is a real token, or (batch, 1, queries, keys).",
        )
    padding = padding[:, start : start + keys].bool()
    return torch.nn.functional.pad(padding, (0, keys - padding.shape[1]), value=False)
