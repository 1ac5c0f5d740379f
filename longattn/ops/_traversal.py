"""Turns a `Traversal` into what kernels read: lists, boxes and more. Nothing waits for a GPU."""

import math

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures.attention import (
    CELL_HIGH,
    CELL_LOW,
    HEAD_TABLES,
    HIGH,
    LOW,
    MARK_SHIFT,
)
from longattn.ops import _backends, _compressed, _grids
from longattn.ops._backends.interface import Sizes, Traversal
from longattn.ops._backends.launch import Arguments
from longattn.ops._strides import unexpanded

NEUTRAL: Arguments = {
    **dict.fromkeys(("listed_size", "longest", "guards", "bias_kind", "origin"), 0),
    **dict.fromkeys(("threshold", "suspend", "adding"), 0),
    "boost": 1.0,
    "line_heads": 1,
}
#: Smaller blocks would leave a tile nearly empty.
_LEAST_TILED_BLOCK, _LEAST_TILED_ROWS = 8, 16
#: The CPU's backward pass opens a tile once in each phase, which a shorter row does not repay.
_LEAST_TRAINED_KEYS = 256
#: A gathered key costs three to six in a tile, so up to here tiles score all and hide the rest.
_KEYS_PER_PICK, _LEAST_MARKED_PICKS = 4, 64
#: To go by block, a query opens a tile for each pick, and a call sorts its table.
_LEAST_PICKED_BLOCK, _LEAST_PICKERS, _LEAST_LINE = 64, 512, 32
_KEYS_PER_SLOT = 16  # Sorting an entry, even an empty one, costs what tiles save on so many.


def lower(
    traversal: Traversal,
    sizes: Sizes,
    key_heads: int,
    positions: Tensor | None,
    device: torch.device,
) -> Arguments:
    """Return the pattern's settings. `positions`, if any, replace the queries' `q_offset`."""
    left, right, dilation, q_offset, block_size, adjacency, table, stops, _, grid = traversal
    found: Arguments = {"left": left, "right": right, "dilation": dilation, "q_offset": q_offset}
    found["block_size"] = block_size
    if adjacency is not None:
        found |= _of_adjacency(traversal, sizes)
    elif table is not None and stops is not None:
        found["boxes"] = disjoint_boxes(table, stops, sizes[3])
    elif table is not None:
        table = _four_axes(table)
        dense = _is_dense(traversal, table, sizes, key_heads)
        found |= _of_dense(table, sizes[3]) if dense else _of_selection(traversal, table, sizes)
    elif grid:
        found |= _grids.settings(grid, sizes[0], device)
    if positions is not None and (min(left, right) < MAX_LENGTH or max(dilation) > 1):
        found |= _of_band(traversal, positions, sizes[3], found.get("boxes"))
    for name in HEAD_TABLES if len(found) > 5 else ():
        if name in found:
            found[name] = _for_batch(found[name], sizes[0])
    return found


def shared_heads(settings: Arguments, heads: int, key_heads: int) -> int:
    """Return the settings' `fold`."""
    fold = heads // key_heads if len(settings["dilation"]) == 1 else 1
    for name in HEAD_TABLES if fold > 1 else ():
        fold = math.gcd(fold, heads // settings[name].shape[1]) if name in settings else fold
    return fold


def family(
    traversal: Traversal, settings: Arguments, sizes: Sizes, on_cpu: bool, drops: bool
) -> str:
    """Choose the kernels. Heads that share a row may fill up a tile, but not with dropout."""
    if "lists" not in settings or "lines" in settings:
        return "tiled"
    rows, sharing = traversal.block_size, 1 if drops else settings["fold"]
    if traversal.adjacency is not None:
        tiny = on_cpu and rows < _LEAST_TILED_BLOCK and rows * sharing <= _LEAST_TILED_BLOCK
        return "gather" if tiny or not rows else "tiled"
    if on_cpu and rows == 1 and _pays_by_block(settings, sizes, sharing):
        return "by_block"
    keys, filled = settings["row_keys"], rows * sharing >= _LEAST_TILED_ROWS
    # CUDA's backward pass also makes tiles of a block of keys.
    trains = keys >= _LEAST_TRAINED_KEYS if on_cpu else traversal.key_block >= _LEAST_TILED_BLOCK
    if filled and not drops and (settings["inference"] or trains):
        return "tiled"
    shortest = rows if on_cpu else min(rows, traversal.key_block)
    return "tiled" if shortest >= _LEAST_TILED_BLOCK else "gather"


def _pays_by_block(settings: Arguments, sizes: Sizes, sharing: int) -> bool:
    (_, _, queries, keys), size, lists = sizes, settings["listed_size"], settings["lists"]
    if size < _LEAST_PICKED_BLOCK or queries < _LEAST_PICKERS:
        return False
    picked, slots = int(lists.diff().sum()), lists.shape[:3].numel() * settings["row_keys"] // size
    return queries * sharing * size >= _LEAST_LINE * keys and picked * size > _KEYS_PER_SLOT * slots


def _of_adjacency(traversal: Traversal, sizes: Sizes) -> Arguments:
    assert traversal.adjacency is not None
    pointers, indices, transposed_pointers, transposed_indices = traversal.adjacency
    size = traversal.block_size or 1
    heads = (pointers.numel() - 1) // -(-sizes[2] // size)

    def side(pointers: Tensor, indices: Tensor) -> Arguments:
        rows = (pointers.numel() - 1) // heads
        lists = pointers.as_strided((sizes[0], heads, rows, 2), (0, rows, 1, 1))
        blocks = {"block_size": size, "listed_size": size, "uneven": True}
        return blocks | {"lists": lists, "indices": indices}

    return side(pointers, indices) | {
        "by_key": lambda: side(transposed_pointers, transposed_indices)
    }


def _is_dense(traversal: Traversal, table: Tensor, sizes: Sizes, key_heads: int) -> bool:
    """Say whether a `Select` is to be marked. Heads that fill a tile do better with its lists."""
    (_, heads, queries, keys), picks = sizes, table.shape[3]
    return (
        traversal.block_size == traversal.key_block == 1
        and picks >= _LEAST_MARKED_PICKS
        and keys <= _KEYS_PER_PICK * picks
        and math.gcd(heads // key_heads, heads // table.shape[1]) < _LEAST_TILED_ROWS <= queries
    )


def _of_dense(table: Tensor, keys: int) -> Arguments:
    """A row's box goes from its first mark to its last, which lie in its outermost used words."""
    marks = _backends.launcher(table.device, "_tensors").mark(table, keys)
    words, bits = (
        torch.arange(count, dtype=torch.int32, device=table.device)
        for count in (marks.shape[3], 1 << MARK_SHIFT)
    )
    used = marks != 0
    ends = torch.stack([words.where(used, len(words) - 1).amin(3), (words * used).amax(3)], 3)
    near = ((ends[..., None] << MARK_SHIFT) + bits).flatten(3)
    is_set = (marks.gather(3, ends.long())[..., None] >> bits & 1).flatten(3).bool()
    low, high = near.where(is_set, keys).amin(3, True), near.where(is_set, -1).amax(3, True)
    return {"marks": marks, "boxes": _boxes(low, high), "block_size": 0}


def _of_selection(traversal: Traversal, table: Tensor, sizes: Sizes) -> Arguments:
    size, key_block = min(traversal.block_size, sizes[2]), min(traversal.key_block, sizes[3])
    limit = -(-sizes[3] // key_block)
    lists, indices = _backends.launcher(table.device, "_tensors").tidy(table, limit)

    def by_key() -> Arguments:
        pointers, rows = _compressed.transpose_table(indices, limit)
        strides = table.shape[1] * limit, limit, 1, 1
        lists = pointers.int().as_strided((*table.shape[:2], limit, 2), strides)
        blocks = {"block_size": key_block, "listed_size": size, "uneven": True}
        return blocks | {"lists": _for_batch(lists, sizes[0]), "indices": rows.int()}

    found = {"lists": lists, "indices": indices.flatten(), "listed_size": key_block}
    return found | {"block_size": size, "row_keys": table.shape[3] * key_block, "by_key": by_key}


def disjoint_boxes(start: Tensor, stop: Tensor, keys: int) -> Tensor:
    """Sort each row's ranges, with the empty ones last, and cut from each what an earlier has."""
    start, stop = (x.clamp(0, keys) for x in map(_four_axes, (start, stop)))
    if start.shape[3] > 1:
        start, order = start.where(start < stop, keys).sort(stable=True)
        stop = stop.expand_as(order).gather(3, order)
        start[..., 1:] = torch.maximum(start[..., 1:], stop.cummax(3).values[..., :-1])
    elif not start.shape[3]:
        start = stop = start.new_zeros((1, 1, start.shape[2], 1))
    return _boxes(start, stop - 1)


def _of_band(
    traversal: Traversal, positions: Tensor, keys: int, within: Tensor | None
) -> Arguments:
    """Spell a band as a box for each query, `within` one that it has. A cell is a residue class."""
    left, right, dilation = traversal[:3]
    step, centre = dilation[0], positions[:, None, :, None]
    steps = _backends.launcher(positions.device, "_tensors").int_table
    if len(dilation) > 1:
        step = steps(dilation, positions.device).long()[:, None, None]
    low, high = (centre - left * step).clamp(min=0), (centre + right * step).clamp(max=keys - 1)
    if within is not None:
        low, high = low.maximum(within[..., LOW]), high.minimum(within[..., HIGH])
    boxes = _boxes(low, high)
    found = {"left": MAX_LENGTH, "right": MAX_LENGTH, "dilation": (1,), "boxes": boxes}
    if max(dilation) > 1:
        boxes[..., CELL_LOW] = boxes[..., CELL_HIGH] = centre % step
        cells = torch.arange(keys, device=positions.device) % step
        found |= {"cells": cells.view(-1, keys).int(), "guards": -(2**31)}
    return found


def _boxes(low: Tensor, high: Tensor) -> Tensor:
    empty = low > high
    boxes = low.new_zeros((*empty.shape, 4), dtype=torch.int32)
    boxes[..., LOW], boxes[..., HIGH] = low.where(~empty, MAX_LENGTH), high.where(~empty, -1)
    return boxes


def _four_axes(table: Tensor) -> Tensor:
    """Return (batch or 1, heads, rows, n) in 32 or 64 bits, without what `expand` repeats."""
    table = table if table.dim() == 4 else table[None, None]
    table = table[unexpanded(table.stride()[:2])]
    if table.dtype == torch.uint64:  # What passes 2**63 is still past the keys.
        return table.view(torch.int64).where(table.view(torch.int64) >= 0, MAX_LENGTH)
    return table if table.dtype in (torch.int32, torch.int64) else table.long()


def _for_batch(table: Tensor, batch: int) -> Tensor:
    return table if table.shape[0] == batch else table.expand(batch, *table.shape[1:])
