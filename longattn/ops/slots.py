"""The slot products as torch operators. `longattn.ops._backends.slots` defines the three.

Each one's gradients are the other two, so they can be differentiated any number of times.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _backends
from longattn.ops._backends.launch import Arguments
from longattn.ops._backends.slots import SCORES, SUM, TRANSPOSED_SUM, run
from longattn.ops._compressed import group, starts
from longattn.ops._memo import derived
from longattn.ops._operator import Operator, mapped_first
from longattn.ops._sharding import Split


def _compute(
    first: Tensor,
    second: Tensor,
    product: str,
    index: Tensor,
    left: int,
    slots: int,
    keys: int,
    fill: float,
) -> Tensor:
    """Compute one product over a band or a table. Both operands have one dtype and device.

    `index` is an integer tensor on any device, and its values are checked here. It is either a
    table of shape (queries, slots), or the dilations of a band with `left` slots before the
    query's own. Only a transposed sum reads `keys`, so that a trace serves other lengths.
    """
    keys = _key_count(second, product, keys)
    if index.dim() == 2:
        layout = derived(index, _checked_table, keys, first.device)[product]
    else:
        layout = {"dilations": _steps(index, first.device).expand(first.shape[2]), "left": left}
    out = _empty(first, second, product, index, left, slots, keys)
    if out.numel():
        run(product, first, second, layout | {"out": out, "fill": fill})
    return out


def _empty(first: Tensor, second: Tensor, product: str, index: Tensor, *sizes: Any) -> Tensor:
    (batch, queries, heads, _), (_, slots, keys) = first.shape, sizes[:3]
    length = keys if product == TRANSPOSED_SUM else queries
    return first.new_empty((batch, length, heads, slots if product == SCORES else second.shape[3]))


def _key_count(second: Tensor, product: str, keys: int) -> int:
    return keys if product == TRANSPOSED_SUM else second.shape[1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, ctx.product, index, left, slots, keys, _ = inputs
    ctx.sizes = left, slots, _key_count(second, ctx.product, keys)
    needs_first, needs_second = ctx.needs_input_grad[:2]
    if type(index) is Tensor and index.is_inference():  # It cannot be saved as it is.
        index = index.clone()
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None, index)


def _backward(ctx: Any, grad: Tensor) -> list[Tensor | None]:
    first, second, index = ctx.saved_tensors
    formulas = {
        SCORES: [(grad, second, SUM), (grad, first, TRANSPOSED_SUM)],
        SUM: [(grad, second, SCORES), (first, grad, TRANSPOSED_SUM)],
        TRANSPOSED_SUM: [(second, grad, SCORES), (first, grad, SUM)],
    }[ctx.product]
    return [
        slot_product(*formula, index, *ctx.sizes, 0.0) if needed else None
        for formula, needed in zip(formulas, ctx.needs_input_grad, strict=False)
    ]


def _flops(first: Tensor, second: Tensor, product: str, index: Tensor, *sizes: Any) -> int:
    """Empty slots count too, as the masked entries of a dense product do."""
    batch, queries, heads, _ = first.shape
    return 2 * batch * queries * heads * sizes[1] * second.shape[3]


def _vmap(
    size: int, axes: tuple[int | None, ...], first: Tensor, second: Tensor, *rest: Any
) -> Tensor | None:
    """Fold the samples into the batch, unless each has an index of its own."""
    if axes[3] is not None:
        return None
    first, second = mapped_first(first, axes[0], size), mapped_first(second, axes[1], size)
    out = slot_product.overload(first.flatten(0, 1), second.flatten(0, 1), *rest)
    return out.unflatten(0, first.shape[:2])


def _splits(first: Any, second: Any, product: str, index: Any, *_: Any) -> list[Split]:
    per_head = {"index": 0} if index.ndim == 1 and index.shape[0] > 1 else {}
    by_batch = Split((0,), {"first": 0, "second": 0})
    return [by_batch, Split((2,), {"first": 2, "second": 2, **per_head})]


slot_product: Operator = Operator(
    "slot_product(Tensor first, Tensor second, str product, Tensor index, SymInt left, "
    "SymInt slots, SymInt keys, float fill) -> Tensor",
    _compute,
    _empty,
    save=_save,
    backward=_backward,
    cast=("first", "second"),
    flops=_flops,
    vmap=_vmap,
    splits=_splits,
)


def _find_empty_slots(
    dilation: Tensor, length: int, left: int, slots: int, device: torch.device
) -> Tensor:
    """Return a bool (length, dilations, slots) that is True where a slot lies beyond an end."""
    step = _steps(dilation, device)[:, None]
    row = torch.arange(length, device=device)[:, None, None]
    offset = torch.arange(-left, slots - left, device=device)
    return (offset < -(row // step)) | (offset > (length - 1 - row) // step)


def _fake_empty_slots(
    dilation: Tensor, length: int, left: int, slots: int, device: torch.device
) -> Tensor:
    return torch.empty((length, dilation.shape[0], slots), dtype=torch.bool, device=device)


empty_band_slots = Operator(
    "empty_band_slots(Tensor dilation, SymInt length, SymInt left, SymInt slots, Device device) "
    "-> Tensor",
    _find_empty_slots,
    _fake_empty_slots,
)


def _steps(dilation: Tensor, device: torch.device) -> Tensor:
    return _backends.launcher(device, "_tensors").int_table(dilations(dilation), device)


def dilations(tensor: Tensor) -> tuple[int, ...]:
    """Return the checked values of a 1-D tensor. One on a GPU is read once."""
    return _checked_dilations(tensor) if tensor.is_cpu else derived(tensor, _checked_dilations)


def _checked_dilations(tensor: Tensor) -> tuple[int, ...]:
    values = tuple(tensor.tolist())
    check_dilations(values)
    return values


def check_dilations(values: Sequence[Any]) -> None:
    """Refuse a dilation that the kernels cannot take."""
    for head, value in enumerate(values):
        if not 1 <= value <= MAX_LENGTH:
            raise ValueError(
                f"a dilation must be from 1 to {MAX_LENGTH}, got d[{head}] = {value}. "
                "Use 1 for no dilation."
            )


def _checked_table(index: Tensor, keys: int, device: torch.device) -> dict[str, Arguments]:
    """Check a table, and return it as each product's kernels take it. Repeats stay."""
    index = index.long()
    past_the_end = (index >= keys).nonzero()
    if len(past_the_end):
        query, slot = past_the_end[0].tolist()
        raise ValueError(
            f"every index must be below the length, {keys}, got "
            f"q_k_mask[{query}, {slot}] = {int(index[query, slot])}. "
            "Mark empty slots with -1, and build the table for this length."
        )
    queries, slots = (index >= 0).nonzero(as_tuple=True)
    targets = index[queries, slots]
    by_key, order = group(targets, keys)

    def upload(names: Sequence[str], *tensors: Tensor) -> Arguments:
        moved = (tensor.to(device, torch.int32).contiguous() for tensor in tensors)
        return dict(zip(names, moved, strict=True))

    lists = "pointers", "sources", "term_slots"
    return {
        SCORES: upload(["table"], index.clamp(min=-1)),
        SUM: upload(lists, starts(queries.contiguous(), len(index)), targets, slots),
        TRANSPOSED_SUM: upload(lists, by_key, queries[order], slots[order]),
    }
