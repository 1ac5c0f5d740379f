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


def forward(arguments: Arguments) -> None:
    """Take one pick of every query in each launch, so that no two tasks share a softmax."""
    lists, size = arguments["lists"], arguments["listed_size"]
    blocks, slots = -(-arguments["key"].shape[2] // size), max(int(lists.diff().max()), 1)
    table = arguments["indices"].view(-1, *lists.shape[1:3], arguments["row_keys"] // size)
    picks = table[..., :slots, None].movedim(3, 0)
    # Queries with no such pick make a last line, whose block lies past the keys.
    pointers, order = transpose_table(picks.where(picks >= 0, blocks), blocks + 1)
    lines, order = pointers.int().unfold(0, 2, 1).view(*picks.shape[:3], -1, 2), order.int()
    resumes = "carried_sums" in arguments
    carry = {} if resumes or slots == 1 else empty_carry(arguments["out"])
    for slot, own in enumerate(lines):
        suspend = 0 if slot + 1 == slots else GOING_ON if slot or resumes else 1
        own = own[:, :, :-1] if suspend == GOING_ON else own
        tiled.forward(arguments | carry | _lined(own, order, len(lists)) | {"suspend": suspend})


def backward(arguments: Arguments) -> None:
    """A task takes its lines one after the other, so a query may be in many."""
    by_key = arguments["by_key"]()
    for name in INPUTS:
        arguments[f"grad_{name}"].zero_()
    lined = _lined(by_key["lists"], by_key["indices"], len(arguments["query"]))
    tiled.backward(arguments | lined | {"adding": 1})


def _lined(lines: Tensor, order: Tensor, batch: int) -> Arguments:
    """`lines` are (batch or 1, heads, blocks, 2). Each lists the block of its own number."""
    numbers = torch.arange(lines.shape[2] + 1, dtype=torch.int32, device="cpu")
    return {
        "lines": lines.flatten(1, 2).expand(batch, -1, -1),
        "line_heads": lines.shape[1],
        "order": order,
        "longest": int(lines.diff().max()),
        "lists": numbers.unfold(0, 2, 1).expand(batch, 1, -1, -1),
        "indices": numbers,
        "block_size": 0,
    }
