"""BigBird and BigBird-Pegasus, with the random blocks that stock draws."""

import collections
import functools
import operator
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

import longattn
from longattn.hf._classes import derived, unless_weights_are_wanted
from longattn.ops._dispatch import DISPATCHED, way_down
from longattn.ops._tracing import frozen

#: At these lengths stock follows the plan of the paper.
_PAPER_LENGTHS = (1024, 3072, 4096)


def methods(original: Any) -> dict[str, Any]:
    if original.__name__.endswith("BlockSparseAttention"):
        return {"forward": unless_weights_are_wanted(original, _forward)}
    if original.__name__ not in ("BigBirdAttention", "BigBirdPegasusEncoderAttention"):
        return {}

    def set_attention_type(self: Any, *arguments: Any, **options: Any) -> None:
        """Stock makes a new layer here."""
        original.set_attention_type(self, *arguments, **options)
        if not hasattr(self.self, "_on_longattn"):
            stock: type = type(self.self)
            self.self.__class__ = derived(stock, "_bigbird") or stock

    return {"set_attention_type": set_attention_type}


def _forward(
    self: Any,
    hidden_states: Tensor,
    band_mask: Tensor,
    from_mask: Tensor,
    to_mask: Tensor,
    *blocked_masks: Tensor,
    **unused: Any,
) -> tuple[Tensor, None]:
    size, heads = self.block_size, self.num_attention_heads
    # The blocks are drawn for one length, so a compiled graph serves only that.
    length = operator.index(frozen(hidden_states.shape[1], "the length"))
    plan = length, size, heads, self.num_random_blocks, self.max_seqlen, self.training, self.seed
    rows, copied = _blocks(type(self).__module__, type(self).__name__, *plan)
    if way_down(hidden_states) == DISPATCHED:
        table = torch.tensor(rows, device=hidden_states.device)
    else:
        table = _kept_table(rows, hidden_states.device)

    def with_copies(tokens: Tensor) -> Tensor:
        copies = [tokens[:, n * size : (n + 1) * size] for n in copied]
        return torch.cat([tokens, *copies], 1) if copies else tokens

    query, key, value = (
        states.unflatten(2, (heads, -1)).transpose(1, 2)
        for states in (
            self.query(hidden_states),
            with_copies(self.key(hidden_states)),
            with_copies(self.value(hidden_states)),
        )
    )
    real = with_copies(to_mask[:, 0, 0] != 0)
    pattern = longattn.Select(table[None], (size, size))
    middle = longattn.attention(query[:, :, size:-size], key, value, pattern, key_mask=real)
    ends = longattn.attention(
        torch.cat([query[:, :, :size], query[:, :, -size:]], 2),
        key[:, :, :length],
        value[:, :, :length],
        longattn.Window(None, None),
        key_mask=real[:, :length],
    )
    out = torch.cat([x.transpose(1, 2) for x in (ends[:, :, :size], middle, ends[:, :, size:])], 1)
    return out.flatten(2) * from_mask[:, 0].to(out.dtype), None


@functools.lru_cache(maxsize=256)
@torch.inference_mode(False)
def _kept_table(rows: Any, device: torch.device) -> Tensor:
    """A copy to a GPU waits for it, so only the first pass at a length makes one."""
    return torch.tensor(rows, device=device)


@torch.compiler.assume_constant_result
def _blocks(*plan: Any) -> Any:
    *layer, seed = plan
    return _drawn(*layer, np.random.randint(2**31) if seed is None else seed)


@functools.lru_cache(maxsize=256)
def _drawn(
    module: str,
    name: str,
    length: int,
    size: int,
    heads: int,
    random: int,
    longest: int,
    training: bool,
    seed: int,
) -> Any:
    """Return each head's rows of blocks, and the blocks whose copies follow the last key.

    Stock counts a block as often as a row names it: in evaluation, every random one is block 0.
    A repeat in `Select` counts once, so it names a copy.
    """
    layer = object.__new__(getattr(sys.modules[module], name))
    vars(layer)["training"] = training
    count, state = length // size, np.random.get_state()
    np.random.seed(seed)
    try:
        if length in _PAPER_LENGTHS:
            draw = functools.partial(layer._bigbird_block_rand_mask, longest, longest, size, size)
            drawn = [draw(random, last_idx=1024)[: count - 2] for _ in range(heads)]
        else:
            plan = layer._get_rand_attn_plan(length, size, random)
            drawn = layer._bigbird_block_rand_mask_with_head(
                length, length, size, size, heads, *plan
            )
    finally:
        np.random.set_state(state)

    copies: dict[tuple[int, int], int] = {}

    def row(own: int, picked: Any) -> tuple[int, ...]:
        seen, entries = collections.Counter[int](), []
        for block in *{0, own - 1, own, own + 1, count - 1}, *picked.tolist():
            repeat = block, seen[block]
            entries.append(copies.setdefault(repeat, count + len(copies)) if seen[block] else block)
            seen[block] += 1
        return (*entries, *[-1] * (5 + random - len(entries)))

    rows = tuple(tuple(row(n + 1, picked) for n, picked in enumerate(head)) for head in drawn)
    return rows, tuple(block for block, _ in copies)
