"""Transposes and checks compressed rows: row `r` lists `indices[pointers[r]:pointers[r + 1]]`.

Transposing works on any device and never waits for it. The shapes of its results follow from the
shapes of its arguments, so it can be compiled, or captured in a CUDA graph. An entry that names no
column is set aside: it comes after the last pointer, where nothing reads it.
"""

import math

import torch
from torch import Tensor


def group(labels: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Sort the positions of a 1-D tensor by label, keeping repeats and their order.

    Returns int64 `pointers` and `order`: label `c`, for `0 <= c < count`, stands at the positions
    `order[pointers[c]:pointers[c + 1]]`. The positions of all other labels follow.
    """
    labels = labels.to(torch.promote_types(labels.dtype, torch.int32))
    ordered, order = labels.clamp(max=count).masked_fill(labels < 0, count).sort(stable=True)
    return starts(ordered, count), order


def starts(ordered: Tensor, count: int) -> Tensor:
    """Return where each of the labels 0 to `count` starts in an ascending tensor, as int64."""
    labels = torch.arange(count + 1, dtype=ordered.dtype, device=ordered.device)
    return torch.searchsorted(ordered, labels)


def spans(counts: Tensor, slots: int) -> Tensor:
    """Return the int32 (begin, end) of rows that have so many `slots` each, and use `counts`."""
    begins = torch.arange(counts.numel(), device=counts.device).view(counts.shape) * slots
    return torch.stack([begins, begins + counts], -1).int()


def transpose(pointers: Tensor, indices: Tensor, column_count: int) -> tuple[Tensor, ...]:
    """Transpose compressed rows, which may be unsorted, and keep their repeats.

    Returns the columns' pointers, each entry's row, and where it stood before, all as int64.
    """
    by_column, order = group(indices, column_count)
    rows = torch.searchsorted(pointers.long().contiguous(), order, right=True) - 1
    return by_column, rows, order


def transpose_table(table: Tensor, column_count: int) -> tuple[Tensor, Tensor]:
    """Transpose a stack of tables, (..., rows, slots), into pointers and each entry's row.

    Column `c` of table `t` has the pointer `t * column_count + c`. Its rows count within `t`.
    """
    *stack, rows, slots = table.shape
    layers = math.prod(stack)
    table = table.reshape(layers, rows * slots)
    dtype = torch.int32 if layers * column_count < 2**31 else torch.int64  # Sorts sooner.
    first = torch.arange(layers, dtype=dtype, device=table.device)[:, None] * column_count
    table = (table + first).masked_fill((table < 0) | (table >= column_count), -1)
    by_column, order = group(table.flatten(), layers * column_count)
    return by_column, order // slots % rows


def check(
    pointers: Tensor, indices: Tensor, column_count: int, names: tuple[str, str], remedy: str
) -> None:
    """Raise ValueError unless every row lies inside `indices`, and names only existing columns.

    Both are 1-D integers, and there is a pointer. `names` is what the user calls the two. Unlike
    transposing, this reads values on the host.
    """
    pointers_name, indices_name = names

    def pointer(at: int) -> str:
        return f"{pointers_name}[{at}] = {int(pointers[at])}"

    if pointers[0] != 0:
        rule, found = f"{pointers_name} must start at 0", pointer(0)
    elif len(drops := (pointers[1:] < pointers[:-1]).nonzero()):
        rule, at = f"{pointers_name} must not decrease", int(drops[0])
        found = f"{pointer(at + 1)} after {int(pointers[at])}"
    elif pointers[-1] != len(indices):
        rule = f"{pointers_name} must end at the length of {indices_name}, {len(indices)}"
        found = pointer(len(pointers) - 1)
    elif len(outside := ((indices < 0) | (indices >= column_count)).nonzero()):
        rule, at = f"{indices_name} must be from 0 to {column_count - 1}", int(outside[0])
        found = f"{indices_name}[{at}] = {int(indices[at])}"
    else:
        return
    raise ValueError(f"{rule}, got {found}. {remedy}") from None
