"""The data that attention hands to a back end, and the functions that a back end offers."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from longattn._spec.signatures.attention import MARK_SHIFT
from longattn.ops._sums import ordered_sum

#: A window's forward launches are replayed as a cache grows. So on the CPU the number of keys may
#: decide them only through how `band_keys` compares with multiples of this.
KEY_STEP = 128
INPUTS = "query", "key", "value"
Inputs = tuple[Tensor, Tensor, Tensor]
Sizes = tuple[int, int, int, int]  # Batch, query heads, queries and keys.


class Adjacency(NamedTuple):
    """Compressed rows and their transpose: contiguous int32, checked, on the inputs' device.

    Row `r` lists `indices[pointers[r]:pointers[r + 1]]`, ascending and without repeats.
    """

    pointers: Tensor
    indices: Tensor
    transposed_pointers: Tensor
    transposed_indices: Tensor


class Traversal(NamedTuple):
    """A pattern as data: which keys each query visits.

    Query `i` of head `h` sees key `j` if `j = i + q_offset + s * dilation[h]` for a whole `s`
    with `-left <= s <= right`, and the pattern's own fields allow it too.

    | Pattern      | Fields                                                                    |
    | ------------ | ------------------------------------------------------------------------- |
    | Window       | none                                                                      |
    | BlockSparse  | `block_size`; `adjacency` of layout heads x blocks, for either side       |
    | Graph        | `adjacency` of queries, and of keys                                       |
    | Ranges       | `table` of starts, and `stops`                                            |
    | Select       | `table`; `block_size` queries to a row, and `key_block` keys to an entry  |
    | Neighborhood | `grid`: length, kernel, stride, dilation and causal, for each axis        |

    A layout has one head or one per query head. Tables have 2 or 4 axes, and their values are not
    checked. Only a window has a dilation or a bound on the left. `left`, `right` and `dilation`
    are at most MAX_LENGTH, which stands for unbounded, and `abs(q_offset) <= MAX_LENGTH`.
    """

    left: int
    right: int
    dilation: tuple[int, ...] = (1,)  # One for all query heads, or one each.
    q_offset: int = 0
    block_size: int = 0
    adjacency: Adjacency | None = None
    table: Tensor | None = None
    stops: Tensor | None = None
    key_block: int = 0
    grid: tuple[int, ...] = ()


class AttentionLauncher(Protocol):
    """The modules `tiled` and `gather` of a back end, and the CPU's `by_block`.

    Their arguments are a call's settings, its inputs and new results. Inputs are (batch, heads,
    length, size), not empty, and of one dtype. They have passed `readable` of the back end's module
    `_tensors`, which may pad their rows, and their gradients have its `GRAD_DTYPE`.

    Settings are the scalars of the kernels' signatures and these, which are left out if absent.
    `_traversal.NEUTRAL` has the scalars' values for a call that uses nothing.

    - `key_mask` is bool (batch, keys). Padded keys may hold NaN.
    - `query_segments` and `key_segments` hold an int32 (label, first, end) for each token. A query
      sees only keys with its label in its `[first, end)`. A key's range holds all queries that
      see it. Kernels skip whole tiles by these ranges.
    - `boxes` give each query, for each lap, the first and last key that it may see, or (MAX_LENGTH,
      -1). No key is in two of them. With `cells`, each field of a key's cell must lie between the
      box's too, and `guards` has the top bit of each field. Gather takes one lap and no cells.
    - `lists` give each block of `block_size` queries a range of `indices`, which ascend and each
      name `listed_size` keys. With `lines`, a line is not a block but a range of `order`, which
      lists `longest` queries at most, ascending. Other queries are left alone. On the CPU,
      `lines` holds the lines of `line_heads` groups of heads, end to end.
    - `marks`, which only `tiled` takes, hide each key whose bit is not set in a query's row.
      They come with boxes, and without lists or a dilation.
    - `uneven` says that some `lists` may be far longer than others, and that all lie end to end.
    - `row_keys` is the most keys that one row of a `Select` names.
    - `by_key()` returns those fields for the keys, whose lists name queries.
    - `fold` query heads in a row share a key head, a dilation and all tables. `tiled` takes
      only 1 with dropout.
    - `bias`, `half_bias`, `positions`, `bias_kind` and `origin` are for `scoring.Bias`.
    - `sinks` is float32 (heads,).
    - With a `seed`, dropout keeps a weight whose hash reaches `threshold`, and multiplies it by
      `boost`. `longattn._spec.dropout` defines the hash.
    - `launches` is a list, in which `launch` notes each kernel and its arguments.
    - `shared` is a dictionary, where backward passes with the same results keep what they derive.
    - Only for `inference` may scores be rounded otherwise than the backward pass rounds them.
    """

    def forward(self, arguments: dict[str, Any]) -> None:
        """Write `out` and `lse`. A query that sees no key gives zeros and -inf.

        The log-sum-exp is in natural logarithms, and taken before dropout. With `suspend`, `tiled`
        writes what `empty_carry` allocates instead. Given that, a launch goes on over other keys,
        and the result is as accurate as one launch. The CPU does both if `suspend` is `GOING_ON`.
        `lse` may be absent unless `_tensors` says that the back end `NEEDS_LSE`.
        """

    def backward(self, arguments: dict[str, Any]) -> None:
        """Write the inputs' gradients, or with `adding`, which only `tiled` takes, add to them.

        `out`, `lse`, `grad_out` and any `grad_lse` may stem from more keys than these, so they
        are used as given: with weights `p = exp(score - lse)`, a score's gradient is
        `p * (dropped(grad_out . value) - grad_out . out + grad_lse)`. An `lse` of +inf switches
        its query off. Keys that nobody sees get exact zeros. Any `grad_bias` is added to: it has
        a row for each query, or one for all.
        """


class TiledLauncher(AttentionLauncher, Protocol):
    """The module `tiled` also says when a pass of either family may be replayed."""

    def circumstances(self, inputs: Inputs, given: dict[str, Any]) -> Hashable:
        """Return all that decides the launches, beside a plan and the tensors' layouts."""

    def growth(self, settings: dict[str, Any], inputs: Inputs) -> Hashable:
        """Return all that a window's launches depend on, of its keys' length and strides."""


def empty_carry(out: Tensor) -> dict[str, Any]:
    """Allocate a softmax that one launch leaves to another."""
    return {
        name: out.new_empty((*out.shape[:3], count), dtype=torch.float32)
        for name, count in (("carried_sums", out.shape[3]), ("carried_softmax", 2))
    }


def line_sizes(arguments: dict[str, Any], length: int, dilation: int) -> tuple[int, int]:
    """Return how many lines `compiler.kernels.tiled.lines` makes, and the longest one's tokens."""
    if "lines" in arguments:
        return arguments["lines"].shape[1], arguments["longest"]
    if size := arguments["block_size"]:
        return -(-length // size), min(size, length)
    return min(dilation, length), -(-length // dilation)


def band_keys(settings: dict[str, Any], query: Tensor, key: Tensor) -> int:
    """Return the most keys that the band leaves to a line."""
    band = settings["left"] + settings["right"] + query.shape[2]
    return min(band, -(-key.shape[2] // min(settings["dilation"])))


def mark_words(keys: int) -> int:
    return -(-keys >> MARK_SHIFT)


def widest(arguments: dict[str, Any]) -> int:
    return max(arguments["key"].shape[3], arguments["value"].shape[3])


def transposed(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the keys' lists, as `gather`'s kernels name them."""
    by_key = arguments["by_key"]()
    return {"transposed_lists": by_key["lists"], "transposed_indices": by_key["indices"]}


@contextlib.contextmanager
def bias_rows(arguments: dict[str, Any], count: int) -> Iterator[dict[str, Any]]:
    """Where all queries share one row of `grad_bias`, lend a launch `count` rows in its place."""
    total = arguments.get("grad_bias")
    if total is None or total.shape[2] == arguments["query"].shape[2]:
        yield arguments
        return
    rows = total.new_zeros((*total.shape[:2], count, total.shape[3]))
    yield arguments | {"grad_bias": rows}
    total += ordered_sum(rows, 2)


def empty_output(like: Tensor, size: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate (batch, heads, length, size) with heads and length in the order of `like`.

    Models keep (batch, length, heads, size) and pass a transposed view. They can then transpose
    our result back without a copy.
    """
    batch, heads, length, _ = like.shape
    _, head_stride, row_stride, _ = like.stride()
    if heads > 1 and length > 1 and 0 < head_stride < row_stride:
        strides = (length * heads * size, size, heads * size, 1)
        return like.new_empty_strided((batch, heads, length, size), strides, dtype=dtype)
    return like.new_empty(batch, heads, length, size, dtype=dtype)
