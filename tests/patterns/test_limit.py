"""A pattern of 2^31 entries or more is refused before they are listed."""

import itertools

import pytest
import torch
from support import children

from longattn import BlockSparse, Graph, _checks
from longattn.patterns import _entries

HUGE = """
import resource, numpy, torch
from longattn import BlockSparse, Graph
from longattn._cli.readers.names import named_pattern
from longattn.compat import pyraformer

def full(*shape, dtype=torch.bool, value=1):
    return torch.tensor(value).to(dtype).expand(shape)

n = 2**16
one_block = torch.tensor([0, 1]), torch.tensor([0]), full(1, n, n)
cases = [
    lambda: BlockSparse(full(n, n), 16),
    lambda: BlockSparse(full(n, n, dtype=torch.float32), 16),
    lambda: BlockSparse(full(n, n, n, value=0), 16),
    lambda: BlockSparse(numpy.broadcast_to(True, (n, n)), 16),
    lambda: BlockSparse.bigbird(2**29, 1),
    lambda: BlockSparse.bigbird(n, 1, window_blocks=n + 1),
    lambda: BlockSparse.bigbird(n, 1, heads=n, causal=True),
    lambda: Graph(full(n, n, dtype=torch.int32)),
    lambda: Graph(full(n, n, dtype=torch.uint16)),
    lambda: Graph(full(2**30, 1, dtype=torch.int8, value=-1)),
    lambda: Graph.from_edges(full(2, 2**31, dtype=torch.int32)),
    lambda: Graph.from_dense(full(n, n)),
    lambda: Graph.from_dense(full(n * n, n, value=0)),
    lambda: Graph.from_dense(torch.sparse_bsr_tensor(*one_block, check_invariants=False)),
    lambda: Graph.pyramid(2**29, [4, 4]),
    lambda: Graph.pyramid(n, [2], n),
    lambda: Graph.pyramid(2**29, [1, 1], 0),
    lambda: pyraformer.get_q_k(2**29, 5, 4),
    lambda: named_pattern(f"random:{n}", n, None),
]
with open("/proc/self/statm") as file:
    used = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for number, case in enumerate(cases):
    try:
        case()
    except ValueError as error:
        if "at most 2147483647" in str(error) or "and 1073741823" in str(error):
            continue
    raise SystemExit(f"Case {number} was not refused for its size.")
"""


def test_every_constructor_refuses_within_half_a_gigabyte():
    children.run_python("-c", HUGE, OMP_NUM_THREADS="1")


@pytest.fixture
def counts(monkeypatch):
    """The sizes that were checked, in order."""
    checked = []
    monkeypatch.setattr(_entries, "check", checked.append)
    return checked


@pytest.mark.parametrize("causal", [False, True])
def test_bigbird_is_counted_exactly_beforehand(counts, causal):
    for blocks, window, ends, draws in itertools.product(range(10), (1, 3, 9), (0, 1, 3), (0, 2)):
        counts.clear()
        settings = {"window_blocks": window, "global_blocks": ends, "random_blocks": draws}
        pattern = BlockSparse.bigbird(blocks, 1, heads=2, causal=causal, **settings)
        assert counts[0] == pattern.layout.sum()


def test_a_pyramid_is_counted_exactly_beforehand(counts):
    for settings in itertools.product(range(12), ([], [1], [2, 3], [5, 4]), (0, 3, 6, 30)):
        counts.clear()
        edges = Graph.pyramid(*settings).num_edges
        assert counts[0] == edges


def test_only_what_is_set_counts(monkeypatch):
    for module in _entries, _checks:
        monkeypatch.setattr(module, "MAX_ENTRIES", 8)
    row = torch.tensor([0, 3, -1, -1])
    assert (
        Graph(row.expand(4, 4)).num_edges == Graph.from_dense(row.expand(4, 4) < 0).num_edges == 8
    )
    for make in Graph, lambda table: Graph.from_dense(table < 0):
        with pytest.raises(ValueError, match="at most 8 entries, got 10"):
            make(row.expand(5, 4))
