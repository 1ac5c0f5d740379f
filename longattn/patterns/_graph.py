"""Attention along the edges of any graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn.ops._backends.interface import Traversal
from longattn.ops._tracing import frozen
from longattn.patterns import _adjacency, _indices, _pyramid
from longattn.patterns._base import storable
from longattn.patterns._indexed import IndexedPattern
from longattn.patterns._indices import Entry


@storable
class Graph(IndexedPattern):
    """Each query sees the keys that its row of an index table lists.

    Args:
        index: (queries, slots) integers, shared by all batch items and heads. A negative entry is
            an empty slot, and a repeated key counts once. The table is copied.
        keys: If given, attention refuses any other number of keys. Otherwise any number above the
            largest index will do.

    Edges may be one-way. Indices are key positions as they stand, whatever `q_offset` is.

    >>> Graph([[0, 2], [1, -1]]).to_dense(2, 3).int().tolist()
    [[1, 0, 1], [0, 1, 0]]
    """

    def __init__(self, index: Any, keys: int | None = None) -> None:
        self._from_table("index", index, keys)

    @classmethod
    def from_edges(
        cls, edge_index: Any, queries: int | None = None, keys: int | None = None
    ) -> "Graph":
        """Make a graph from (2, edges) integers, ordered as in PyTorch Geometric.

        Each column is (source, target): the target is the query, and it sees the source as a key.
        `queries` defaults to the number of nodes that the edges imply. Pass it if the last nodes
        may have no edge, and both sizes if queries and keys are different sets.

        A repeated edge counts once. PyTorch Geometric's layers count it each time, and so give
        other results on a graph that has repeats.
        """
        edges = _indices.edges("edge_index", edge_index)
        source = _indices.largest("edge_index[0]", edges[0])
        target = _indices.largest("edge_index[1]", edges[1])
        if queries is None:
            last = source if keys is None and source.value > target.value else target
            queries = _implied_count(last, edges.numel(), "queries")
        queries = _indices.whole("queries", queries)
        _indices.check_below(target, queries, "queries")
        return cls.__new__(cls)._build(edges[1], edges[0], queries, keys, source)

    @classmethod
    def from_dense(cls, mask: Any) -> "Graph":
        """Make a graph from a (queries, keys) mask in which True or 1 is visible.

        The mask may also be a sparse tensor, whose non-zero entries are the edges.
        """
        mask = _indices.as_tensor("mask", mask)
        if mask.dim() != 2:
            raise ValueError(
                f"mask must have shape (queries, keys), got {tuple(mask.shape)}. "
                "One graph serves every batch item and head; BlockSparse can differ by head."
            )
        queries, keys = map(_indices.whole, ("queries", "keys"), mask.shape)
        rows, columns = _indices.visible("mask", mask)
        last = _indices.largest("the columns of mask", columns)
        return cls.__new__(cls)._build(rows, columns, queries, keys, last)

    @classmethod
    def pyramid(cls, length: int, strides: Sequence[int], neighbours: int = 3) -> "Graph":
        """Make Pyraformer's graph over a sequence and one coarser level per stride.

        Nodes are numbered level by level, and each level has `size // stride` of them. A node sees
        itself, `neighbours // 2` nodes each way in its level, its children and its parent. The
        last parent of a level adopts the children that are left over.

        >>> Graph.pyramid(168, [4, 4, 4]).num_queries
        222
        """
        length = _indices.whole("length", length)
        strides = _pyramid.checked_strides("strides", strides)
        reach = min(_indices.whole("neighbours", neighbours) // 2, length)
        near = _pyramid.neighbours(length, strides, reach)
        child, parent = _pyramid.families(length, strides)
        rows = torch.cat([(near >= 0).nonzero()[:, 0], child, parent])
        columns = torch.cat([near[near >= 0], parent, child])
        return cls.from_edges(torch.stack([columns, rows]), len(near), len(near))

    @property
    def num_queries(self) -> int:
        """The number of queries that this graph was made for."""
        return self._queries

    @property
    def num_edges(self) -> int:
        """The number of distinct (query, key) pairs."""
        return len(self._index.indices)

    def to_dense(self, queries: int, keys: int, *, q_offset: int | None = None) -> Tensor:
        """Return a (queries, keys) bool mask on the CPU, in which True is visible."""
        self._check_fits(_indices.whole("queries", queries), _indices.whole("keys", keys))
        mask = torch.zeros(queries, keys, dtype=torch.bool, device="cpu")
        mask[self._pairs()] = True
        return mask

    def __repr__(self) -> str:
        return f"Graph(queries={self._queries}, keys={self._keys}, edges={self.num_edges})"

    def _traversal(
        self, heads: int, queries: int, keys: int, q_offset: int, device: torch.device
    ) -> Traversal:
        self._check_fits(queries, keys)
        return Traversal(MAX_LENGTH, MAX_LENGTH, (1,), q_offset, 0, self._index_on(device))

    def _check_fits(self, queries: int, keys: int) -> None:
        if frozen(queries, "the number of queries") != self._queries:
            raise ValueError(
                f"A Graph serves the length that it was made for, {self._queries} queries, got "
                f"{queries}. Build one for this length."
            )
        if self._keys is not None and frozen(keys, "the number of keys") != self._keys:
            raise ValueError(
                f"A Graph serves the length that it was made for, {self._keys} keys, got {keys}. "
                "Build one for this length."
            )
        _indices.check_below(self._last_key, keys)

    def _from_table(self, name: str, index: Any, keys: int | None) -> "Graph":
        index = _indices.table(name, index)
        used = index >= 0
        rows = torch.repeat_interleave(used.sum(dim=1))
        return self._build(rows, index[used], index.shape[0], keys, _indices.largest(name, index))

    def _build(
        self, rows: Tensor, columns: Tensor, queries: int, keys: int | None, last_key: Entry
    ) -> "Graph":
        self._queries = _indices.whole("queries", queries)
        self._keys = None if keys is None else _indices.whole("keys", keys)
        self._last_key = last_key
        if self._keys is None:
            column_count = _implied_count(last_key, len(rows) + self._queries, "keys")
        else:
            _indices.check_below(last_key, self._keys)
            column_count = last_key.value + 1
        self._set_index(rows, columns, self._queries, column_count)
        return self

    def _settings(self) -> dict[str, Any]:
        return {"keys": self._keys}

    def _restore(self, state: dict[str, Any]) -> None:
        pointers, keys = _indices.compressed_rows(state["pointers"], state["indices"], MAX_LENGTH)
        rows = _adjacency.expand(pointers)
        last = _indices.largest("indices", keys)
        if len(keys):
            last = Entry(f"a key of query {int(rows[keys.argmax()])}", last.value)
        self._build(rows, keys, len(pointers) - 1, state["keys"], last)


def _implied_count(last: Entry, data_size: int, name: str) -> int:
    """Return the size that an index implies, unless it is more likely garbage than meant.

    The index has one pointer per position, so a stray huge value would cost gigabytes before any
    call could refuse it.
    """
    if last.value >= min(max(2**24, 16 * data_size), MAX_LENGTH):
        raise ValueError(
            f"Indices must be positions in the sequence, but {last.place} is {last.value}, far "
            f"more than the graph has entries. If there really are that many {name}, pass {name}=."
        )
    return last.value + 1
