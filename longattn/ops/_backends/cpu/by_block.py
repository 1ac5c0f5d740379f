"""Launches tiled attention for a `Select` whose queries each pick their own blocks of keys.

Neighbouring queries share no keys, but those that picked one block do, and so make a line.
"""

import torch
from torch import Tensor

from longattn._spec.signatures.attention import GOING_ON
from longattn.ops._backends.cpu import tiled
from longattn.ops._backends.interface import INPUTS, empty_carry
from longattn.ops._backends.launch import Arguments
from longattn.ops._compressed import transpose_table

_LONGEST = 512  # Of a forward line, so that threads share a block that every query picks.
_PORTION_ROWS = 64  # Of a line, on average. A portion with fewer mostly copies keys.


def forward(arguments: Arguments) -> None:
    """Take one pick of every query in each launch, so that no two tasks share a softmax."""
    (batch, heads, queries, _), size = arguments["lists"].shape, arguments["listed_size"]
    table = arguments["indices"].view(-1, heads, queries, arguments["row_keys"] // size)
    first = int(arguments["lists"][0, 0, 0, 0]) // table[0].numel()  # A parcel may start later.
    blocks = -(-arguments["key"].shape[2] // size)
    slots = max(int(arguments["lists"].diff().max()), 1)
    picks = table[first : first + batch, ..., :slots, None].movedim(3, 0)
    # Queries with no such pick come last, under a block past the keys.
    pointers, order = transpose_table(picks.where(picks >= 0, blocks), blocks + 1)
    starts, order = pointers[:-1].view(*picks.shape[:3], -1), order.int()
    cuts = torch.arange(_LONGEST, queries + _LONGEST, _LONGEST, device="cpu").clamp(max=queries)
    ends = torch.cat([starts, starts[..., :1] + cuts], 3).sort().values
    picked = torch.searchsorted(starts, ends, right=True)[..., :-1] - 1

    resumes = "carried_sums" in arguments
    carry = {} if resumes or slots == 1 else empty_carry(arguments["out"])
    for slot, own in enumerate(ends):
        suspend = 0 if slot + 1 == slots else GOING_ON if slot or resumes else 1
        if suspend == GOING_ON:  # The queries with no pick have nothing to start or finish.
            own = own.minimum(starts[slot, ..., -1:])
        lined = _lined(own.int().unfold(2, 2, 1), order, picked[slot], blocks, batch)
        tiled.forward(arguments | carry | lined | {"suspend": suspend})


def backward(arguments: Arguments) -> None:
    """A task takes its lines one after the other, so a query may be in many."""
    by_key = arguments["by_key"]()
    batch, _, blocks, _ = (lines := by_key["lists"]).shape
    picked = torch.arange(blocks, device="cpu")[None, None]
    rows = int(lines.diff().sum()) * arguments["fold"] // lines.shape[:3].numel()
    lined = _lined(lines, by_key["indices"], picked, blocks, batch)
    for name in INPUTS:
        arguments[f"grad_{name}"].zero_()
    tiled.backward(arguments | lined | {"adding": 1}, max(rows // _PORTION_ROWS, 2))


def _lined(lines: Tensor, order: Tensor, picked: Tensor, blocks: int, batch: int) -> Arguments:
    """`lines` are (batch or 1, heads, count, 2), and `picked` has the block of each."""
    return {
        "lines": lines.flatten(1, 2).expand(batch, -1, -1),
        "line_heads": lines.shape[1],
        "order": order,
        "longest": int(lines.diff().max()),
        "lists": torch.stack([picked, picked + 1], 3).int().expand(batch, -1, -1, -1),
        "indices": torch.arange(blocks + 1, dtype=torch.int32, device="cpu"),
        "block_size": 0,
    }
