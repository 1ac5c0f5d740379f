"""Patterns cost memory in proportion to their edges, and new lengths compile nothing."""

import subprocess

import pytest
import torch
from support import children, oracle

import longattn
from longattn import BlockSparse, Graph

LONG_RUN = """
import resource, sys, torch, longattn
from longattn import __main__
from longattn.compat import pyraformer

def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

def attend(pattern, length):
    x = torch.randn(1, 1, length, 8, requires_grad=True)
    longattn.attention(x, x, x, pattern).sum().backward()

def work(n):
    attend(longattn.Graph(torch.randint(n, (n, 16))), n)
    attend(longattn.Graph.from_edges(torch.randint(n, (2, 16 * n)), n), n)
    attend(longattn.BlockSparse.bigbird(n, 4), n)
    table = pyraformer.get_q_k(n, 3, 4, "cpu")
    layer = pyraformer.PyramidalAttention(1, 8, 8, 8, 0.1, False, table, pyraformer.get_k_q(table))
    layer(torch.randn(1, len(table), 8)).sum().backward()
    for name in ("window:64", "bigbird"):
        sys.argv[1:] = "show", name, f"--length={n}"
        try:
            __main__.main()
        except SystemExit as stop:
            assert stop.code == 0

work(100)
before = peak()
work(100_000)
print(peak() - before)
"""


def test_memory_is_linear_at_100_000_tokens():
    # Even the layout of 4 x 4 blocks would take 625 MB as a dense mask.
    growth = int(children.run_python("-c", LONG_RUN).stdout.splitlines()[-1])
    assert growth < 350e6


def test_twenty_lengths_start_no_process_and_load_no_new_kernel(device, monkeypatch):
    def attend(length):
        pyramid = Graph.pyramid(length, [3, 2])
        oracle.check(*oracle.inputs(pyramid.num_queries, device=device), pyramid)
        oracle.check(*oracle.inputs(length, device=device), BlockSparse.bigbird(length, 8))

    attend(16)
    loaded = longattn.runtime.kernel.cache_info().currsize
    monkeypatch.setattr(subprocess, "Popen", lambda *_, **__: pytest.fail("A process started."))
    for length in range(17, 117, 5):
        attend(length)
    assert longattn.runtime.kernel.cache_info().currsize == loaded


@pytest.mark.parametrize(
    "make", [lambda: Graph.pyramid(8, [2]), lambda: BlockSparse.bigbird(12, 2)]
)
def test_a_compiled_call_follows_the_pattern_that_it_is_given(make, device):
    other = Graph(torch.arange(12)[:, None].flip(0))
    compiled = torch.compile(longattn.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    inputs = oracle.inputs(12, device=device)
    torch.compiler.reset()
    for pattern in (make(), other):
        assert torch.equal(compiled(*inputs, pattern), longattn.attention(*inputs, pattern))
