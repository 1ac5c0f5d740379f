"""Cuts a pass into parcels of the batch and the heads, which run one after the other.

Kernels write a bias's gradient for each batch item and head. If the bias is the same for many of
them, only one parcel's gradient need exist at a time. And kernels take one seed for all heads,
which will not do for a rank that holds only some heads of each batch item.
"""

import functools
import math
from collections.abc import Iterator

from torch import Tensor

from longattn._spec.dropout import DROPOUT_STREAM
from longattn._spec.signatures import attention, listed
from longattn._spec.signatures.attention import HEAD_TABLES
from longattn.ops._backends.interface import AttentionLauncher
from longattn.ops._backends.launch import Arguments

#: A parcel's gradient has so many float32 cells, if a parcel can be that small.
MOST_CELLS = 2**24
_WORD = 2**32 - 1
#: The tensors of the backward kernels, with the names of their axes.
_AXES = {
    argument.name: argument.shape
    for signature in listed(attention)
    if any(argument.name == "grad_out" for argument in signature.arguments)
    for argument in signature.arguments
    if argument.shape
}


class ItemByItem:
    """Stands in for a launcher, where `seed` has one for each batch item and head."""

    def __init__(self, launcher: AttentionLauncher) -> None:
        self._launcher = launcher

    def forward(self, arguments: Arguments) -> None:
        for item in _items(arguments):
            self._launcher.forward(item)

    def backward(self, arguments: Arguments) -> None:
        for item in _items(arguments):
            self._launcher.backward(item)


def _items(arguments: Arguments) -> Iterator[Arguments]:
    for _, _, item in _all_cut(arguments, 1, arguments["query"].shape[1]):
        yield item | {"seed": item["seed"][0, :1]}


def parcels(arguments: Arguments, cells: int) -> Iterator[tuple[slice, slice, Arguments]]:
    """Yield each parcel's batch items, heads and arguments. One head's gradient has `cells`."""
    batch, heads, _, _ = arguments["query"].shape
    if batch * heads * cells <= MOST_CELLS:
        yield slice(None), slice(None), arguments
        return
    # Heads that have a key head or a table in common stay together.
    counts = [arguments[name].shape[1] for name in ("key", *HEAD_TABLES) if name in arguments]
    unit = math.lcm(heads // counts[0], *(heads // count for count in counts if count > 1))
    room = MOST_CELLS // cells
    yield from _all_cut(arguments, max(room // heads, 1), min(max(room // unit, 1) * unit, heads))


def _all_cut(
    arguments: Arguments, height: int, width: int
) -> Iterator[tuple[slice, slice, Arguments]]:
    batch, heads, _, _ = arguments["query"].shape
    if "by_key" in arguments:
        arguments = arguments | {"by_key": functools.cache(arguments["by_key"])}
    for item in range(0, batch, height):
        for head in range(0, heads, width):
            place = slice(item, item + height), slice(head, min(head + width, heads))
            yield *place, _cut(arguments, *place, heads)


def _cut(arguments: Arguments, items: slice, own: slice, heads: int) -> Arguments:
    def along(axis: str | int, count: int) -> slice:
        if str(axis).endswith("heads"):
            return slice(own.start * count // heads, -(-own.stop * count // heads))
        return items if axis == "batch" else slice(None)

    parcel = arguments.copy()
    for name, value in arguments.items():
        if name == "dilation":
            parcel[name] = value[along("heads", len(value))]
        elif name == "by_key":
            parcel[name] = lambda whole=value: _cut(whole(), items, own, heads)
        elif name == "globals":
            parcel[name] = value[0][items], *(side.of_items(items) for side in value[1:])
        elif name == "seed":
            first = items.start * heads + own.start
            parcel[name] = value[items, own] if value.dim() == 2 else advanced(value, first)
        elif name in _AXES:
            parcel[name] = value[tuple(map(along, _AXES[name], value.shape))]
    return parcel


def advanced(seed: Tensor, heads: int | Tensor) -> Tensor:
    """Return the seed that gives head 0 the dropout of a later one. See `_spec.dropout`."""
    step = heads * DROPOUT_STREAM & _WORD
    return ((seed >> 32) + step) << 32 | ((seed & _WORD) + step) & _WORD
