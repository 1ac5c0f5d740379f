"""The slot products as torch operators. `longattn.ops._backends.slots` defines the three.

Each one's gradients are the other two, so they can be differentiated any number of times.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _backends
from longattn.ops._backends.slots import Band, SlotLists, Table, scores, weighted_sum
from longattn.ops._compressed import group, starts
from longattn.ops._memo import derived
from longattn.ops._operator import Operator, mapped_first
from longattn.ops._sharding import Split

SCORES, SUM, TRANSPOSED_SUM = "scores", "sum", "transposed_sum"


def slot_product(first: Tensor, second: Tensor, product: str, index: Tensor, *rest: Any) -> Tensor:
    """Run `_compute`, so that autograd and tracers see it."""
    return _operator.way(first, second, index)(first, second, product, index, *rest)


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
    shape = _result_shape(first, second, product, slots, keys)
    if index.dim() == 2:
        layout: Band | Table = derived(index, _checked_table, keys, first.device)
    else:
        layout = Band(left, slots, dilations(index))
    out = first.new_empty(shape)
    if out.numel() == 0:
        return out
    if product == SCORES:
        scores(first, second, out, layout, fill)
    else:
        weighted_sum(first, second, out, layout, fill, product == TRANSPOSED_SUM)
    return out


def _fake(
    first: Tensor, second: Tensor, product: str, index: Tensor, left: int, *sizes: Any
) -> Tensor:
    return first.new_empty(_result_shape(first, second, product, *sizes[:2]))


def _key_count(second: Tensor, product: str, keys: int) -> int:
    return keys if product == TRANSPOSED_SUM else second.shape[1]


def _result_shape(
    first: Tensor, second: Tensor, product: str, slots: int, keys: int
) -> tuple[int, int, int, int]:
    batch, queries, heads, _ = first.shape
    length = keys if product == TRANSPOSED_SUM else queries
    return batch, length, heads, slots if product == SCORES else second.shape[3]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, ctx.product, index, left, slots, keys, _ = inputs
    ctx.sizes = left, slots, _key_count(second, ctx.product, keys)
    needs_first, needs_second = ctx.needs_input_grad[:2]
    # A table made in inference mode cannot be saved as it is.
    index = index.clone() if _is_inference(index) else index
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None, index)


def _is_inference(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_inference()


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
    out = _operator.overload(first.flatten(0, 1), second.flatten(0, 1), *rest)
    return out.unflatten(0, first.shape[:2])


def _splits(first: Any, second: Any, product: str, index: Any, *_: Any) -> list[Split]:
    per_head = {"index": 0} if index.ndim == 1 and index.shape[0] > 1 else {}
    by_batch = Split((0,), {"first": 0, "second": 0})
    return [by_batch, Split((2,), {"first": 2, "second": 2, **per_head})]


_operator = Operator(
    "slot_product(Tensor first, Tensor second, str product, Tensor index, SymInt left, "
    "SymInt slots, SymInt keys, float fill) -> Tensor",
    _compute,
    _fake,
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
    step = _backends.launcher(device, "_tensors").int_table(dilations(dilation), device)[:, None]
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


def _checked_table(index: Tensor, keys: int, device: torch.device) -> Table:
    """Check a table, and list its filled slots by query and by key. Repeats stay."""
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

    def upload(*tensors: Tensor) -> list[Tensor]:
        return [tensor.to(device, torch.int32).contiguous() for tensor in tensors]

    return Table(
        upload(index.clamp(min=-1))[0],
        by_query=SlotLists(*upload(starts(queries.contiguous(), len(index)), targets, slots)),
        by_key=SlotLists(*upload(by_key, queries[order], slots[order])),
    )
