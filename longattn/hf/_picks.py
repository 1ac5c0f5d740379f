"""Attention to the keys that an indexer has picked."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import longattn

#: A gathered key costs two to four in a tile, so up to here it pays to score all and mask the rest.
_KEYS_PER_PICK = 4
_LEAST_QUERIES = 16
#: How many entries of that mask exist at once on the CPU, and on a GPU.
_ENTRIES_AT_ONCE = 2**23, 2**27


class Picks(NamedTuple):
    """Stands for the mask in a layer that picks its keys. Its indexer has kept documents apart."""

    pattern: longattn.Select
    key_mask: Tensor | None = None
    q_offset: Tensor | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        """Return the output and its log-sum-exp."""
        table, keys = self.pattern.index, key.shape[2]
        is_plain = self.key_mask is options["bias"] is None and not self.pattern.causal
        if not is_plain or are_few(table, keys):
            options |= {"key_mask": self.key_mask, "q_offset": self.q_offset}
            return longattn.attention(query, key, value, self.pattern, **options)
        # The backward pass builds each piece's mask again. Kept, they would make a square one.
        step = max(_ENTRIES_AT_ONCE[not key.is_cpu] // max(len(table) * keys, 1), _LEAST_QUERIES)
        again: Any = {"use_reentrant": False, "preserve_rng_state": options["dropout_p"] > 0}
        found = [
            checkpoint(_masked, rows, key, value, own, options, **again)
            for rows, own in zip(query.split(step, 2), table.split(step, 2), strict=True)
        ]
        return [torch.cat(pieces, 2) for pieces in zip(*found, strict=True)]


def are_few(table: Tensor, keys: int) -> bool:
    """Say whether to gather the picks. A graph does, since any other answer depends on lengths."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    if torch._C._are_functorch_transforms_active():  # They allow no checkpoint.
        return True
    return table.shape[-2] < _LEAST_QUERIES or keys > _KEYS_PER_PICK * table.shape[-1]


def _masked(query: Tensor, key: Tensor, value: Tensor, table: Tensor, options: Any) -> Any:
    keys = key.shape[2]
    slots = (table & (2**31 - 1)).clamp_max_(keys)  # Empty picks fall in a spare column.
    mask = query.new_full((*slots.shape[:3], keys + 1), -math.inf).scatter_(3, slots.long(), 0)
    pattern = longattn.Ranges(slots.amin(3, keepdim=True), table.amax(3, keepdim=True) + 1)
    return longattn.attention(query, key, value, pattern, **options | {"bias": mask[..., :-1]})
