"""Read a transformers mask function as a window and a split into documents.

transformers describes a mask as a tree of closures over (batch, head, query, key). Evaluating it
is quadratic and sampling it proves nothing, so the tree is walked instead. Each node is recognised
by its code object, and a node that is not recognised is refused.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from transformers import masking_utils as hf

from longattn.hf._errors import refusal
from longattn.ops._tracing import recheck

MaskFunction = Callable[..., Any]

_NO_IDS = torch.empty(0, device="cpu")
_CAUSAL = hf.causal_mask_function.__code__
_BIDIRECTIONAL = hf.bidirectional_mask_function.__code__
_ALL_OF = hf.and_masks().__code__
_ANY_OF = hf.or_masks().__code__
_RECENT_KEYS = hf.sliding_window_overlay(1).__code__
_NEARBY_KEYS = hf.sliding_window_bidirectional_overlay(1).__code__
_SAME_DOCUMENT = hf.packed_sequence_mask_function(_NO_IDS).__code__
_SAME_BLOCK = hf.blockwise_overlay(_NO_IDS).__code__
_SAME_CHUNK = hf.chunked_overlay(1, _NO_IDS).__code__
# transformers 5.20, the last release for Python 3.10, does not have this node.
_remap = getattr(hf, "remap_positions_for_packed_sequence", None)
_BY_POSITION_IDS = _remap(hf.causal_mask_function, _NO_IDS).__code__ if _remap else object()


class Rule(NamedTuple):
    """A query sees `left` earlier and `right` later keys (None is all) of its own document."""

    left: int | None = None
    right: int | None = None
    documents: torch.Tensor | None = None


@torch.compiler.disable(reason="longattn reads the closure of the mask function; Dynamo cannot")
def read_rule(function: MaskFunction) -> Rule:
    """Return the rule that `function` computes, or raise ValueError if there is none."""
    code = getattr(function, "__code__", None)
    if code is _CAUSAL:
        return Rule(right=0)
    if code is _BIDIRECTIONAL:
        return Rule()
    if code is _RECENT_KEYS:
        return Rule(left=_captured(function, "sliding_window") - 1)
    if code is _NEARBY_KEYS:
        reach = _captured(function, "sliding_window")
        return Rule(reach, reach)
    if code is _SAME_DOCUMENT:
        return Rule(documents=_captured(function, "packed_sequence_mask"))
    if code is _BY_POSITION_IDS:
        # This always comes with _SAME_DOCUMENT, and within a document positions step by one.
        return read_rule(_captured(function, "mask_function"))
    if code is _ALL_OF:
        return _intersection([read_rule(part) for part in _captured(function, "mask_functions")])
    if code is _ANY_OF:
        return _union(_captured(function, "mask_functions"))
    raise refusal(_describe(function))


def _captured(function: Any, name: str) -> Any:
    return function.__closure__[function.__code__.co_freevars.index(name)].cell_contents


def _intersection(rules: list[Rule]) -> Rule:
    lefts = [rule.left for rule in rules if rule.left is not None]
    rights = [rule.right for rule in rules if rule.right is not None]
    splits = [rule.documents for rule in rules if rule.documents is not None]
    if len(splits) > 1:
        raise refusal("two splits of one sequence into packed documents")
    return Rule(
        min(lefts) if lefts else None,
        min(rights) if rights else None,
        splits[0] if splits else None,
    )


def _union(functions: tuple[MaskFunction, ...]) -> Rule:
    """Accept a union only if it adds nothing, as when an image model is given text alone."""
    base, *overlays = functions
    for overlay in overlays:
        if not _is_empty_block_overlay(overlay):
            raise refusal(_describe(overlay))
    return read_rule(base)


def _is_empty_block_overlay(function: MaskFunction) -> bool:
    if getattr(function, "__code__", None) is not _SAME_BLOCK:
        return False
    is_empty = (_captured(function, "block_sequence_ids") < 0).all()
    recheck(is_empty, "block_sequence_ids must mark no block of tokens, such as an image")
    return bool(is_empty)


def _describe(function: MaskFunction) -> str:
    code = getattr(function, "__code__", None)
    if code is _SAME_BLOCK:
        return "block_sequence_ids (blocks of tokens that all see each other, such as images)"
    if code is _SAME_CHUNK:
        return "attention_chunk_size (chunked attention)"
    name = getattr(function, "__qualname__", repr(function))
    return f"the mask overlay {name} (an and_mask_function or or_mask_function)"
