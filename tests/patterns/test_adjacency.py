"""Compressing and transposing, against plain Python."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longattn.patterns import _adjacency, _indices


def rows_of(pointers, indices):
    return [part.tolist() for part in indices.split(pointers.diff().tolist())]


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4), st.integers(0, 6)), max_size=60))
def test_a_stack_is_sorted_deduplicated_and_transposed_layer_by_layer(triples):
    layer, row, column = torch.tensor(triples, dtype=torch.int64).reshape(-1, 3).T
    index = _adjacency.adjacency(layer * 5 + row, column, 5, 7, layers=3)
    assert all(part.dtype == torch.int32 and part.is_contiguous() for part in index)
    assert rows_of(*index[:2]) == [
        [c for c in range(7) if (h, r, c) in triples] for h in range(3) for r in range(5)
    ]
    assert rows_of(*index[2:]) == [
        [r for r in range(5) if (h, r, c) in triples] for h in range(3) for c in range(7)
    ]


def test_grouping_keeps_repeats_in_order_and_drops_negative_labels():
    pointers, order = _adjacency.group(torch.tensor([2, -1, 0, 2, -2, 2, 0]), 4)
    assert rows_of(pointers, order) == [[2, 6], [], [0, 3, 5], []]


def test_the_transposing_order_permutes_data():
    dense = torch.tensor([[0.0, 1, 2], [0, 0, 0], [3, 4, 0]])
    rows, columns = dense.nonzero().T
    transposed = _adjacency.transpose(*_adjacency.compress(rows, columns, 3), 3)
    assert rows_of(transposed.pointers, transposed.indices) == [[2], [0, 2], [0]]
    assert dense[rows, columns][transposed.order].tolist() == [3, 1, 4, 2]


@pytest.mark.parametrize(
    ("pointers", "indices", "message"),
    [
        ([0, 2, 1, 3], [0, 1, 2], r"not decrease, but pointers\[2\] is 1"),
        ([0, 1, 4], [0, 1, 2], "from 0 to the number of indices, 3, got 0 to 4"),
        ([1, 3], [0, 1, 2], "got 1 to 3"),
        ([0, 3], [0, 3, 2], r"columns, 3, but indices\[1\] is 3"),
        ([0, 3], [0, 1, -1], r"indices\[2\] is -1"),
    ],
)
def test_broken_compressed_rows_are_refused(pointers, indices, message):
    with pytest.raises(ValueError, match=message):
        _indices.check_compressed(pointers, indices, 3)
