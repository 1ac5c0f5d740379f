"""Models in which an indexer picks each query's keys: DeepSeek V3.2, Qwen4, MiniMax and others.

Their own code runs, with some helpers exchanged. The picks reach attention without a square mask,
and the indexer scores a few queries at a time.
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import longattn
from longattn.hf._attention import Picks, attention_forward
from longattn.hf._classes import with_helpers
from longattn.hf._errors import ONE_A_ROW, refusal

_MASK_BUILDER = "build_attention_mask_from_topk"
_SELECTORS = "select_indexer_tokens", "select_compression_indices"
#: How many of the indexer's scores exist at once on the CPU, and on a GPU.
_SCORES_AT_ONCE = 2**21, 2**27
_LEAST_ROWS = 8


def methods(original: Any) -> dict[str, Any]:
    forward = inspect.unwrap(original.forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    if original.__name__ == "MiniMaxM3VLAttention" and _MASK_BUILDER in names:
        return {"forward": _minimax(original.forward)}
    if _MASK_BUILDER in names:
        return {"forward": _without_mask(original.forward)}
    # Kolibri's indexer edits its scores, and runs as it is.
    if "Indexer" in original.__name__ and "matmul" in names and "masked_fill" not in names:
        for name in set(_SELECTORS) & set(names):
            stock = forward.__globals__[name]
            quick = with_helpers(stock, {"select_topk_indices": _best, "torch": _TORCH})
            selector = functools.partial(_select, stock, quick)
            helpers = {name: selector, "torch": _TORCH}
            return {"forward": with_helpers(original.forward, helpers)}
    return {}


def _without_mask(stock: Any) -> Any:
    def select(config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int) -> Picks:
        return Picks(longattn.Select(topk_indices[:, None]))

    changed = with_helpers(stock, {_MASK_BUILDER: select})

    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.config._attn_implementation != "longattn":
            return stock(self, *arguments, **options)
        _check_packing(self, options)
        return changed(self, *arguments, **options)

    return forward


def _minimax(stock: Any) -> Any:
    """The layer gives other back ends than eager no mask, so ours goes along as an option."""
    interfaces = SimpleNamespace(get_interface=lambda name, default: _attend_to_blocks)
    changed = with_helpers(stock, {"ALL_ATTENTION_FUNCTIONS": interfaces})

    @functools.wraps(stock)
    def forward(self: Any, *arguments: Any, **options: Any) -> Any:
        if self.config._attn_implementation != "longattn" or self.indexer is None:
            return stock(self, *arguments, **options)
        _check_packing(self, options)
        counts = options["attention_mask"] if "attention_mask" in options else arguments[2]
        return changed(self, *arguments, **options, token_counts=counts)

    return forward


def _attend_to_blocks(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **options: Any
) -> Any:
    """`token_counts` has the real tokens so far at each position, after some negative entries."""
    counts = options.pop("token_counts").to(query.device)
    places = torch.arange(key.shape[2], device=key.device) - counts[:, :1]
    real = counts.diff().gather(1, places.clamp(max=counts.shape[1] - 2)) > 0
    pattern = longattn.Select(options["block_indices"], (1, layer.indexer.block_size), causal=True)
    picks = Picks(pattern, real, options["cache_position"][:1].expand(query.shape[0]))
    return attention_forward(layer, query, key, value, picks, **options)


def _check_packing(layer: Any, options: dict[str, Any]) -> None:
    """The counts of a packed row have one axis."""
    counts = options.get("attention_mask")
    if (
        options.get("cu_seq_lens_q") is not None
        and isinstance(counts, Tensor)
        and counts.dim() == 2
    ):
        raise refusal(
            f"cu_seq_lens_q in {type(layer).__name__}, whose indexer picks across documents",
            ONE_A_ROW,
        )


class _Scores:
    """A (batch, queries, ..., keys) tensor, made on request for some queries and the first keys."""

    def __init__(self, make: Callable[[slice, int], Tensor], shape: tuple[int, ...]) -> None:
        """`shape` is that of the first product: batch, queries, heads and keys."""
        self.make, self.shape = make, shape

    def _then(self, step: Callable[[Tensor], Tensor]) -> "_Scores":
        return _Scores(lambda rows, keys: step(self.make(rows, keys)), self.shape)

    def __mul__(self, factor: float) -> "_Scores":
        return self._then(lambda x: x.mul_(float(factor)))

    def __truediv__(self, divisor: float) -> "_Scores":
        return self._then(lambda x: x.div_(float(divisor)))

    def relu(self) -> "_Scores":
        return self._then(lambda x: x.relu_())

    def sum(self, dim: int) -> "_Scores":
        return self._then(lambda x: x.sum(dim))

    def squeeze(self, dim: int) -> "_Scores":
        return self._then(lambda x: x.squeeze(dim))

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0].relu() if function is torch.nn.functional.relu else NotImplemented


def _matmul(left: Tensor, right: Any) -> Any:
    """Multiply queries by (batch, 1, size, keys), or the heads' weights by their scores."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # A loop would fix the length.
        return torch.matmul(left, right)
    if isinstance(right, _Scores):
        return _Scores(lambda rows, keys: left[:, rows] @ right.make(rows, keys), right.shape)

    def product(rows: slice, keys: int) -> Tensor:
        part = left[:, rows]
        return (part.flatten(1, 2) @ right[:, 0, :, :keys]).unflatten(1, part.shape[1:3])

    return _Scores(product, (*left.shape[:3], right.shape[3]))


def _best(scores: Tensor, budget: int) -> Tensor:
    """Pick as stock does, but leave the picks unsorted: attention takes them in any order."""
    top, picks = scores.topk(min(budget, scores.shape[-1]), sorted=False)
    return picks.masked_fill_(top == -math.inf, -1)


def _searchsorted(counts: Tensor, ranks: Tensor, **options: Any) -> Tensor:
    """Search once for each rank from -1 up, if there are fewer of them than picks."""
    width = counts.shape[1]
    if ranks.shape[1] <= width:
        return torch.searchsorted(counts, ranks, **options)
    each = torch.arange(-1, width, device=counts.device).repeat(len(counts), 1)
    return torch.searchsorted(counts, each, **options).gather(1, ranks + 1)


_TORCH = SimpleNamespace(**{**vars(torch), "matmul": _matmul, "searchsorted": _searchsorted})


def _select(
    stock: Any, quick: Any, scores: Any, counts: Tensor, budget: int, **options: Any
) -> Tensor:
    """Call `quick` on a few queries at a time. The last of `counts` are those of the queries."""
    if isinstance(scores, Tensor):
        return stock(scores, counts, budget, **options)
    batch, queries, heads, keys = scores.shape
    group, earlier = options.get("group_size", 1), counts.shape[-1] - queries
    step = max(_SCORES_AT_ONCE[not counts.is_cpu] // max(batch * heads * keys, 1), _LEAST_ROWS)
    # A document starts where the counts jump, which may be before the queries at hand.
    own = torch.atleast_2d(counts)[:, earlier - 1 :, None]
    starts = torch.where(own.diff(dim=1) > 1, own[:, 1:] - 1, 0).cummax(1)[0] // group
    each, picks = torch.arange(keys, device=counts.device), None
    for first in range(0, queries, step):
        end = min(first + step, queries)
        rows, past = slice(first, end), min((earlier + end) // group + 1, keys)
        with torch.no_grad():
            part = scores.make(rows, past)
        # At their full width, equal scores are picked in stock's order.
        part = torch.nn.functional.pad(part, (0, keys - past), value=-math.inf)
        if counts.dim() == 1:
            part.masked_fill_(each < starts[:, rows], -math.inf)
        found = quick(part, counts[..., : earlier + end].contiguous(), budget, **options)
        picks = found.new_empty((batch, queries, found.shape[2])) if picks is None else picks
        picks[:, rows] = found
    assert picks is not None
    return picks
