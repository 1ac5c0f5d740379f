"""Pyraformer's tables, against the pyramid's definition written out node by node."""

import pytest
import torch

from longattn import Graph
from longattn.compat.pyraformer import PyramidalAttention, get_k_q, get_mask, get_q_k

SHIPPED = [(168, 3, 4), (169, 3, 4), (192, 3, 4), (337, 5, 4), (337, 3, 5), (385, 3, 5)]
SHIPPED += [(673, 5, 5), (673, 3, 6)]
BROKEN_UPSTREAM = [(65, 3, 4), (66, 3, 4), (67, 3, 4), (129, 3, 4), (63, 3, 4), (168, 4, 4)]
TINY = [(0, 3, 4), (1, 5, 4), (3, 9, 2), (5, 1, 1)]


def by_definition(length, strides, neighbours):
    sizes = [length]
    for stride in strides:
        sizes.append(sizes[-1] // stride)
    nodes = [(level, at) for level, size in enumerate(sizes) for at in range(size)]
    number = {node: n for n, node in enumerate(nodes)}
    visible = torch.zeros(len(nodes), len(nodes), dtype=torch.bool)
    for (level, at), n in number.items():
        linked = [(level, at + step) for step in range(neighbours // 2 + 1)]
        if level < len(strides):
            linked.append((level + 1, min(at // strides[level], sizes[level + 1] - 1)))
        for other in filter(number.__contains__, linked):
            visible[n, number[other]] = visible[number[other], n] = True
    return visible, sizes


@pytest.mark.parametrize(
    ("length", "neighbours", "stride"),
    [*SHIPPED, *BROKEN_UPSTREAM, *TINY, (720, 3, [12, 7, 4]), (70, 5, [2] * 5), (9, 3, [])],
)
def test_get_q_k_and_get_mask_describe_the_same_pyramid(length, neighbours, stride):
    strides = stride if isinstance(stride, list) else [stride] * 3
    visible, sizes = by_definition(length, strides, neighbours)
    blocked, all_size = get_mask(length, strides, neighbours, "cpu")
    table = get_q_k(length, neighbours, stride, "cpu")
    assert all_size == sizes and torch.equal(blocked, ~visible)
    assert table.dtype == torch.int32 and (table >= 0).sum() == visible.sum()
    assert torch.equal(Graph(table).to_dense(*visible.shape), visible)

    query, slot = (table >= 0).nonzero().T
    back = get_k_q(table)
    assert torch.equal(table[table[query, slot], back[query, slot]].long(), query)
    assert torch.equal(back[table < 0], table[table < 0])


def test_columns_are_neighbours_then_children_then_the_parent():
    table = get_q_k(168, 5, 4, "cpu")  # Levels start at 0, 168, 210 and 220.
    assert table[0].tolist() == [-2, -1, 0, 1, 2, -1, -1, -1, -1, -1, -1, 168]
    assert table[168].tolist() == [-1, -1, 168, 169, 170, 0, 1, 2, 3, -1, -1, 210]
    assert table[221].tolist() == [-1, 220, 221, -1, -1, 214, 215, 216, 217, 218, 219, -1]


def test_get_k_q_takes_one_way_edges_repeats_and_a_leading_axis():
    table = torch.tensor([[[1, 1, 2], [-2, 0, 0], [2, -1, 1]]])
    assert get_k_q(table).tolist() == [[[1, 1, -1], [-2, 0, 0], [0, -1, -1]]]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: get_k_q(torch.tensor([[0], [2]])), ValueError, r"q_k_mask\[1, 0\] is 2"),
        (lambda: get_k_q(torch.tensor([[0.0]])), TypeError, r"q_k_mask\[0, 0\] is 0.0"),
        (lambda: get_q_k(64, 3, 0, "cpu"), ValueError, "stride must be between 1"),
        (lambda: get_mask(64, "[4, 4]", 3, "cpu"), TypeError, "window_size must list"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "arguments", [(2**29, 3, 4), (2**20, 3, [2**19]), (2**12, 2**29, 4)], ids=str
)
def test_a_table_past_the_limit_is_refused_before_it_is_allocated(arguments):
    with pytest.raises(ValueError, match="at most 2147483647 entries"):
        get_q_k(*arguments)


def test_a_given_table_past_the_limit_is_refused_before_it_is_copied():
    table = torch.zeros(1, 1, dtype=torch.int32).expand(2**20, 2**20)
    with pytest.raises(ValueError, match="at most 2147483647 entries"):
        get_k_q(table)
    with pytest.raises(ValueError, match="at most 2147483647 entries"):
        PyramidalAttention(1, 4, 4, 4, 0.0, False, table)
