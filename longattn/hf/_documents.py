"""The documents of a packed row, from the bounds that come as `cu_seq_lens_q` and `_k`."""

from typing import Any

import torch
from torch import Tensor

from longattn.hf._errors import ONE_A_ROW, refusal
from longattn.hf._mask import Mask
from longattn.hf._parts import Part
from longattn.ops._memo import version
from longattn.ops._tracing import recheck


def stamp(bounds: Tensor | None) -> Any:
    """Return what an edit changes. Inference mode counts none, so a GPU compares with a copy."""
    if bounds is None:
        return None
    return tuple(bounds.flatten().tolist()) if bounds.is_cpu else (id(bounds), version(bounds))


def documents_of(
    query_bounds: Tensor | None, key_bounds: Tensor | None, query: Tensor, key: Tensor
) -> Tensor:
    """Return (1, length) document numbers from cumulative document lengths."""
    batch, _, length, _ = query.shape
    if (
        query_bounds is None
        or key_bounds is None
        or not _split_one_row(query_bounds, key_bounds, query, key)
    ):
        raise refusal(
            f"cu_seq_lens_q={query_bounds} and cu_seq_lens_k={key_bounds} for a batch of {batch} "
            f"with {length} queries and {key.shape[2]} keys",
            "They must be equal, and rise from 0 to the length of one packed row with no cache. "
            "A model that adds keys, such as compressed ones, needs a row for each document.",
        )
    positions = torch.arange(length, device=query.device)
    return torch.bucketize(positions, query_bounds[1:].to(positions), right=True)[None]


def restarted(part: Part, mask: Mask, documents: Tensor) -> Part:
    """Count a part's positions from the start of each document at which they do not restart.

    Such a document takes the ranges of the tokens at which they last did.
    """
    if part.ranges is None or part.positions is None:
        return part
    first = torch.searchsorted(documents[0], documents[0])
    own = torch.arange(first.shape[0], device=first.device)
    breaks = part.positions[0].to(first.device).diff() != 1
    runs = torch.nn.functional.pad(breaks, (1, 0)).cumsum(0)
    shift = (first - torch.searchsorted(runs, runs)).clamp(min=0)
    if len(mask.parts) > 1:
        _require((shift == 0).all(), "both chunks and blocks")
    if mask.key_mask is not None:  # Chunks may count from the first real token.
        real = mask.key_mask[0].to(first.device)
        _require(((shift == 0) | ~real | (real[first] & real[0])).all(), "chunks and left padding")
    start, stop = (x.to(first.device)[:, own - shift] + shift[:, None] for x in part.ranges)
    return part._replace(ranges=(start, stop))


def _require(holds: Tensor, mask_has: str) -> None:
    if not _holds(holds, f"cu_seq_lens_q cannot split a mask that has {mask_has}"):
        raise refusal(f"cu_seq_lens_q for a mask that has {mask_has}", ONE_A_ROW)


def _split_one_row(bounds: Tensor, key_bounds: Tensor, query: Tensor, key: Tensor) -> bool:
    if bounds.ndim != 1 or len(bounds) < 2 or key_bounds.shape != bounds.shape:
        return False
    batch, _, length, _ = query.shape
    rises = (bounds[0] == 0) & (bounds[-1] == length) & (bounds.diff() >= 0).all()
    fits = (batch == 1) & (key.shape[2] == length)
    rule = "cu_seq_lens_q and cu_seq_lens_k must be equal, and split one packed row"
    return bool(fits) and _holds(rises & (bounds == key_bounds).all() & fits, rule)


def _holds(truth: Tensor, rule: str) -> bool:
    recheck(truth, rule)
    if truth.is_cpu and not torch.compiler.is_compiling():
        return bool(truth)
    torch._assert_async(truth, rule)  # To read the answer would wait for the GPU.
    return True
