"""Graph as a description: constructors and checks."""

import pytest
import scipy.sparse
import torch

from longattn import Graph

CPU = torch.device("cpu")
TABLE = [[0, 3, 3], [-1, -2, -1], [4, -1, 1]]
MASK = torch.tensor([[1, 0, 0, 1, 0], [0, 0, 0, 0, 0], [0, 1, 0, 0, 1]]).bool()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Graph(TABLE),
        lambda: Graph(torch.tensor(TABLE, dtype=torch.int8)),
        lambda: Graph(torch.tensor(TABLE).T.contiguous().T),
        lambda: Graph(torch.tensor([TABLE]), keys=5),
        lambda: Graph.from_edges([[3, 4, 0, 1, 3], [0, 2, 0, 2, 0]], 3),
        lambda: Graph.from_edges([[3, 4, 0, 1], [0, 2, 0, 2]], keys=5),
        lambda: Graph.from_dense(MASK),
        lambda: Graph.from_dense(MASK.float()),
        lambda: Graph.from_dense((MASK * 0.3).to_sparse()),
    ],
)
def test_every_constructor_gives_the_same_rectangular_one_way_graph(make):
    graph = make()
    assert torch.equal(graph.to_dense(3, 5), MASK)
    assert (graph.num_queries, graph.num_edges) == (3, 4)
    index = graph._traversal(1, 3, 5, 2, CPU).adjacency
    assert [part.tolist() for part in index] == [
        [0, 2, 2, 4],
        [0, 3, 1, 4],
        [0, 1, 2, 2, 3, 4],
        [0, 2, 0, 2],
    ]


def test_an_edge_list_counts_nodes_on_both_sides():
    assert Graph.from_edges([[7], [2]]).num_queries == 8


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (4, 0), (4, 2)])
def test_a_graph_may_have_no_edges(shape):
    graph = Graph(torch.full(shape, -1))
    assert graph.num_edges == 0
    assert graph.to_dense(shape[0], 0).shape == (shape[0], 0)


def test_later_edits_of_the_table_change_nothing():
    table = torch.tensor(TABLE, dtype=torch.int32)
    graph = Graph(table)
    table.fill_(10**6)
    assert torch.equal(graph.to_dense(3, 5), MASK)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Graph(TABLE, keys=4), ValueError, r"keys, 4, but index\[2, 0\] is 4"),
        (lambda: Graph(TABLE).to_dense(3, 4), ValueError, r"keys, 4, but index\[2, 0\] is 4"),
        (lambda: Graph(TABLE).to_dense(4, 5), ValueError, "3 queries, got 4"),
        (lambda: Graph.from_dense(MASK).to_dense(3, 6), ValueError, "5 keys, got 6"),
        (lambda: Graph([[0, 1.5]]), TypeError, r"float32 \(index\[0, 1\] is 1.5\)"),
        (lambda: Graph(MASK), TypeError, "from_dense"),
        (lambda: Graph([[0], [1, 2]]), TypeError, "lists of equal length"),
        (lambda: Graph([0, 1]), ValueError, r"\(queries, slots\), got \(2,\)"),
        (lambda: Graph.from_dense(scipy.sparse.eye(3).tocsr()), TypeError, "got csr_matrix"),
        (lambda: Graph([[0, 2**32]]), ValueError, r"index\[0, 1\] is 4294967296"),
        (lambda: Graph([[10**9]]), ValueError, "pass keys="),
        (lambda: Graph(torch.tensor([[2**63]], dtype=torch.uint64)), ValueError, r"index\[0, 0\]"),
        (lambda: Graph(torch.zeros(2, 2, device="meta").long()), ValueError, "meta"),
        (lambda: Graph(TABLE, keys=5.0), TypeError, "an integer, got 5.0"),
        (lambda: Graph.from_edges([[0, 1]] * 3), ValueError, r"\(2, edges\), got \(3, 2\)"),
        (lambda: Graph.from_edges([[0], [-1]]), ValueError, r"edge_index\[1, 0\] is -1"),
        (lambda: Graph.from_edges([[0], [3]], 3), ValueError, r"edge_index\[1\]\[0\] is 3"),
        (lambda: Graph.from_dense([[0, -1e9]]), ValueError, r"mask\[0, 1\].*additive"),
        (lambda: Graph.pyramid(16, 4), TypeError, "one stride per coarser level"),
        (lambda: Graph.pyramid(16, [4, 0]), ValueError, r"strides\[1\]"),
    ],
)
def test_bad_input_is_refused_by_position_and_value(call, error, message):
    with pytest.raises(error, match=message):
        call()
