"""The data that attention hands to a back end, and the functions that a back end offers."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

Inputs = tuple[Tensor, Tensor, Tensor]  # Query, key and value.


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
    with `-left <= s <= right`, and `adjacency`, where there is one, allows it too.

    | Pattern     | Family | block_size | Rows of `adjacency`, and of its transpose               |
    | ----------- | ------ | ---------- | ------------------------------------------------------- |
    | Window      | tiled  | 0          | none                                                    |
    | BlockSparse | tiled  | 1 or more  | layout heads x query blocks; layout heads x key blocks  |
    | Graph       | gather | 0          | queries; keys                                           |

    A layout has one head or one per query head. With an `adjacency` the dilation is 1, and the
    gather family ignores the band. A back end gets `left`, `right` and `dilation` of at most
    MAX_LENGTH, which stands for unbounded, and `abs(q_offset) <= MAX_LENGTH`.
    """

    left: int
    right: int
    dilation: tuple[int, ...] = (1,)  # One for all query heads, or one each.
    q_offset: int = 0
    block_size: int = 0
    adjacency: Adjacency | None = None


class AttentionLauncher(Protocol):
    """The modules `tiled` and `gather` of a back end.

    Inputs are (batch, heads, length, size) with any strides and alignment, not empty, and all
    float32, all float16 or all bfloat16. Key/value heads divide query heads. Results are new.

    `settings` holds the fields of a `Traversal` and of its `Adjacency`, `suspend=0`, and these.
    Tensors are contiguous, and left out if absent.

    - `scale` is any finite number. A positive `softcap` turns on `compiler.scoring.soft_cap`.
    - `key_mask` is bool (batch, keys). Padded keys may hold NaN.
    - `query_segments` and `key_segments` hold an int32 (label, first, end) for each token. A query
      sees only keys with its label in its `[first, end)`. A key's range holds all queries that
      see it. Kernels skip whole tiles by these ranges.
    - `sinks` is float32 (heads,).
    - With a `seed`, dropout keeps a weight whose hash reaches `threshold`, and multiplies it by
      `boost`. `longattn._spec.dropout` defines the hash.
    """

    def forward(self, inputs: Inputs, settings: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Return the output, laid out by `empty_output`, and the log-sum-exp.

        The latter is contiguous float32 (batch, heads, queries), in natural logarithms, and
        taken before dropout. A query that sees no key gives zeros and -inf.
        """

    def start(self, inputs: Inputs, settings: dict[str, Any]) -> dict[str, Any]:
        """Sum over some keys, and return the settings with which `forward` goes on over others.

        The softmax is carried over unrounded, so the result is as accurate as one launch. Only
        `tiled` has this.
        """

    def backward(self, inputs: Inputs, settings: dict[str, Any]) -> list[Tensor]:
        """Return the inputs' gradients, laid out by `empty_output`, in their dtype or float32.

        `settings` also holds `out`, `lse`, `grad_out` and any `grad_lse`. They may stem from more
        keys than these, so they are used as given: with weights `p = exp(score - lse)`, a score's
        gradient is `p * (dropped(grad_out . value) - grad_out . out + grad_lse)`. An `lse` of
        +inf switches its query off. Keys that nobody sees get exact zeros.
        """


def empty_carry(query: Tensor, size: int) -> dict[str, Any]:
    """Allocate what `AttentionLauncher.start` returns."""
    return {
        name: query.new_empty((*query.shape[:3], count), dtype=torch.float32)
        for name, count in (("carried_sums", size), ("carried_softmax", 2))
    }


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
    if dtype is None:  # Parsing a keyword costs a third of a small allocation.
        return like.new_empty(batch, heads, length, size)
    return like.new_empty(batch, heads, length, size, dtype=dtype)
