"""Compressing and transposing, against plain Python."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longattn.ops import _compressed
from longattn.patterns import _adjacency, _indices


def rows_of(pointers, indices):
    return [part.tolist() for part in indices[: pointers[-1]].split(pointers.diff().tolist())]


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


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_grouping_keeps_repeats_in_order_and_sets_stray_labels_aside(dtype):
    ends = torch.iinfo(dtype)
    labels = torch.tensor([2, -1, 0, 2, ends.min, 2, 0, 4, ends.max], dtype=dtype)
    pointers, order = _compressed.group(labels, 4)
    assert pointers.tolist() == [0, 2, 2, 5, 5]
    assert order.tolist() == [2, 6, 0, 3, 5, 1, 4, 7, 8]


@pytest.mark.parametrize("shape", [(5, 3), (2, 3, 5, 3), (1, 1, 4, 1), (0, 3), (4, 0), (0, 2, 2)])
def test_a_stack_of_tables_is_transposed_table_by_table(shape):
    table = torch.randint(-2, 6, shape, generator=torch.Generator().manual_seed(0))
    entries = [
        (each == column).nonzero()[:, 0].tolist()
        for each in table[None].flatten(end_dim=-3)
        for column in range(4)
    ]
    assert rows_of(*_compressed.transpose_table(table, 4)) == entries


def test_transposing_reads_no_value_on_the_host():
    table = torch.empty(2, 5, 3, dtype=torch.int32, device="meta")
    assert [len(part) for part in _compressed.transpose_table(table, 4)] == [9, 30]
    assert [len(part) for part in _compressed.transpose(table[0, :, 0], table[0, 0], 6)] == [
        7,
        3,
        3,
    ]


def test_the_transposing_order_permutes_data():
    dense = torch.tensor([[0.0, 1, 2], [0, 0, 0], [3, 4, 0]])
    rows, columns = dense.nonzero().T
    *transposed, order = _compressed.transpose(*_adjacency.compress(rows, columns, 3), 3)
    assert rows_of(*transposed) == [[2], [0, 2], [0]]
    assert dense[rows, columns][order].tolist() == [3, 1, 4, 2]


@pytest.mark.parametrize(
    ("pointers", "indices", "message"),
    [
        ([0, 2, 1, 3], [0, 1, 2], r"not decrease, got pointers\[2\] = 1 after 2"),
        ([0, 1, 4], [0, 1, 2], r"length of indices, 3, got pointers\[2\] = 4"),
        ([1, 3], [0, 1, 2], r"start at 0, got pointers\[0\] = 1"),
        ([0, 3], [0, 3, 2], r"from 0 to 2, got indices\[1\] = 3"),
        ([0, 3], [0, 1, -1], r"indices\[2\] = -1"),
    ],
)
def test_broken_compressed_rows_are_refused(pointers, indices, message):
    with pytest.raises(ValueError, match=message):
        _indices.compressed_rows(pointers, indices, 3)
