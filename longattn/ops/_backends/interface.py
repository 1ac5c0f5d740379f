"""The data that attention hands to a back end, and the functions that a back end offers."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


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


class Segments(NamedTuple):
    """Packed documents, as contiguous int32 triples of (label, first, end).

    A query sees only keys with its own label. All of those lie in the query's `[first, end)`,
    and all queries with a key's label lie in the key's, so that kernels can skip whole tiles.
    A token that matches nothing has `first >= end`.
    """

    queries: Tensor  # (batch, queries, 3)
    keys: Tensor  # (batch, keys, 3)


class Scoring(NamedTuple):
    """What turns the visited products into weights."""

    scale: float  # Any finite number, zero and negative ones included.
    softcap: float = 0.0  # If positive, a scaled score s becomes softcap * tanh(s / softcap).
    key_mask: Tensor | None = None  # Contiguous bool (batch, keys). Padded keys may hold NaN.
    segments: Segments | None = None
    dropout_p: float = 0.0  # Below 1. `longattn._spec` defines the hash.
    seed: Tensor | None = None  # int64 (1,) on the inputs' device, when dropout_p > 0.


class AttentionLauncher(Protocol):
    """The modules `tiled` and `gather` of a back end.

    Tensors are (batch, heads, length, size) with any strides and alignment, not empty, and all
    float32, all float16 or all bfloat16. Key/value heads divide query heads. Results are new.
    """

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, traversal: Traversal, scoring: Scoring
    ) -> tuple[Tensor, Tensor]:
        """Return the output, laid out by `empty_output`, and the log-sum-exp.

        The latter is contiguous float32 (batch, heads, queries), in natural logarithms, and
        taken before dropout. A query that sees no key gives zeros and -inf.
        """

    def backward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        traversal: Traversal,
        scoring: Scoring,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the gradients of query, key and value, each laid out by `empty_output`.

        `out` and `lse` may be merged with other partial results, so they are used as given:
        with weights `p = exp(score - lse)`, a score's gradient is
        `p * (dropped(grad_out . value) - grad_out . out + grad_lse)`. Both `lse` and `grad_lse`
        are contiguous float32. An `lse` of +inf switches its query off. Keys that nobody sees
        get exact zeros.
        """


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
