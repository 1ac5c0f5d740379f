"""The slot products as torch operators. `longattn.ops._backends.slots` defines the three.

Each one's gradients are the other two, so they can be differentiated any number of times.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops import _backends
from longattn.ops._backends.slots import Band, SlotLists, Table
from longattn.ops._dispatch import can_bypass
from longattn.ops._memo import derived

SCORES, SUM, TRANSPOSED_SUM = "scores", "sum", "transposed_sum"


def slot_product(first: Tensor, second: Tensor, product: str, index: Tensor, *rest: Any) -> Tensor:
    """Run `_compute`, as an operator if autograd or a tracer has to see it."""
    function = _compute if can_bypass(first, second, index) else _operator
    return function(first, second, product, index, *rest)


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
    query's own.
    """
    shape = _result_shape(first, second, product, slots, keys)
    launcher = _backends.launcher(first.device, "slots")
    if index.dim() == 2:
        layout: Band | Table = derived(index, _checked_table, keys, first.device)
    else:
        layout = Band(left, slots, dilations(index))
    out = first.new_empty(shape)
    if out.numel() == 0:
        return out
    if product == SCORES:
        launcher.scores(first, second, out, layout, fill)
    else:
        launcher.weighted_sum(first, second, out, layout, fill, product == TRANSPOSED_SUM)
    return out


_operator = torch.library.custom_op("longattn::slot_product", _compute, mutates_args=())


@_operator.register_fake
def _fake(
    first: Tensor,
    second: Tensor,
    product: str,
    index: Tensor,
    left: int,
    slots: int,
    keys: int,
    fill: float,
) -> Tensor:
    return first.new_empty(_result_shape(first, second, product, slots, keys))


def _result_shape(
    first: Tensor, second: Tensor, product: str, slots: int, keys: int
) -> tuple[int, int, int, int]:
    batch, queries, heads, _ = first.shape
    length = keys if product == TRANSPOSED_SUM else queries
    return batch, length, heads, slots if product == SCORES else second.shape[3]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    first, second, ctx.product, index, *ctx.sizes, _ = inputs
    needs_first, needs_second = ctx.needs_input_grad[:2]
    # A table made in inference mode cannot be saved as it is.
    index = index.clone() if _is_inference(index) else index
    ctx.save_for_backward(first if needs_second else None, second if needs_first else None, index)


def _is_inference(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_inference()


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    first, second, index = ctx.saved_tensors
    formulas = {
        SCORES: [(grad, second, SUM), (grad, first, TRANSPOSED_SUM)],
        SUM: [(grad, second, SCORES), (first, grad, TRANSPOSED_SUM)],
        TRANSPOSED_SUM: [(second, grad, SCORES), (first, grad, SUM)],
    }[ctx.product]
    grads = [
        slot_product(*formula, index, *ctx.sizes, 0.0) if needed else None
        for formula, needed in zip(formulas, ctx.needs_input_grad, strict=False)
    ]
    return *grads, None, None, None, None, None, None


_operator.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("longattn::empty_band_slots", mutates_args=())
def empty_band_slots(
    dilation: Tensor, length: int, left: int, slots: int, device: torch.device
) -> Tensor:
    """Return a bool (length, dilations, slots) that is True where a slot lies beyond an end."""
    step = _backends.launcher(device, "slots").dilation_table(dilations(dilation), device)[:, None]
    row = torch.arange(length, device=device)[:, None, None]
    offset = torch.arange(-left, slots - left, device=device)
    return (offset < -(row // step)) | (offset > (length - 1 - row) // step)


@empty_band_slots.register_fake
def _fake_empty_slots(
    dilation: Tensor, length: int, left: int, slots: int, device: torch.device
) -> Tensor:
    return torch.empty((length, dilation.shape[0], slots), dtype=torch.bool, device=device)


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
    order = targets.argsort(stable=True)

    def upload(tensor: Tensor) -> Tensor:
        return tensor.to(device, torch.int32).contiguous()

    def lists(rows: Tensor, count: int, sources: Tensor, slots: Tensor) -> SlotLists:
        pointers = torch.searchsorted(rows.contiguous(), torch.arange(count + 1, device="cpu"))
        return SlotLists(upload(pointers), upload(sources), upload(slots))

    return Table(
        upload(index.clamp(min=-1)),
        by_query=lists(queries, len(index), targets, slots),
        by_key=lists(targets[order], keys, queries[order], slots[order]),
    )
