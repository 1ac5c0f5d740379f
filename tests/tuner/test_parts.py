"""The tuner's oracle, comparison and search, none of which needs the toolchain."""

import argparse
import json
from dataclasses import asdict

import pytest
import torch
from support import oracle

from longattn import BlockSparse, Graph, Ranges, Select, Window
from longattn._cli.children import ChildError, TimeLimitError, started
from longattn._cli.readers import Sized
from longattn._cli.tuner import arguments, workloads
from longattn._cli.tuner import oracle as tuner_oracle
from longattn._cli.tuner.journal import Journal
from longattn._cli.tuner.measure import Order
from longattn._cli.tuner.search import Search, winner
from longattn._cli.workload import mismatch

RANDOM = torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    "pattern",
    [
        Window(9, 0),
        Window(None, 3, dilation=[1, 2, 3, 40]),
        Graph(torch.randint(-40, 80, (150, 3), generator=RANDOM)),
        BlockSparse(torch.rand(4, 15, 8, generator=RANDOM) < 0.3, 10, causal=True),
        Ranges(*torch.randint(-5, 90, (2, 1, 2, 150, 2), generator=RANDOM)),
        Select(torch.randint(-5, 30, (1, 2, 75, 6), generator=RANDOM), (2, 3), causal=True),
    ],
    ids=repr,
)
def test_the_linear_memory_oracle_equals_the_dense_one(pattern):
    inputs = oracle.inputs(150, 80, batch=2, heads=4, key_heads=2, dtype=torch.float64)
    grad = torch.randn(2, 4, 150, 16, dtype=torch.float64, generator=RANDOM)
    ours = tuner_oracle.attention(*inputs, grad, Sized(pattern, 150, 80, "").traversal())
    out, lse = oracle.attention(*(x.requires_grad_() for x in inputs), pattern)
    torch.testing.assert_close(ours, [out, lse, *torch.autograd.grad(out, inputs, grad)])


@pytest.mark.emulated
@pytest.mark.parametrize(
    "command",
    [
        "window:32",
        "window:32 --length=1 --keys=192",
        "window:32 --length=1 --keys=192 --heads=4 --kv-heads=1",
        "random:8 --heads=4 --kv-heads=1",
        "bigbird:16",
        "bigbird:64",
        "random:8",
        "first:4,40",
        "prefix:40",
        "neighborhood:5",
        "select:8",
        "select:2,block=64/64",
    ],
)
def test_a_kernel_that_is_timed_is_also_checked_on_a_ragged_shape(command, device):
    parser, used = argparse.ArgumentParser(), {True: set(), False: set()}
    arguments.add_arguments(parser)
    flags = "--length=192", "--heads=1", "--dim=64", "--dtype=bfloat16"
    for workload in workloads.for_patterns(parser.parse_args([*flags, *command.split()])):
        if workload.tensors[0].shape[3] == 64:
            used[workload.timed].update(workload.kernels(torch.device(device), False)[1])
    assert used[True]
    assert {name for name in used[True] if "merge" not in name} <= used[False]  # It has no tile.


@pytest.mark.parametrize(
    ("result", "problem"),
    [
        ([1.00001, 0.0, -torch.inf], None),
        ([1.001, 0.0, -torch.inf], "result 0 at [0] is 1.001, not 1"),
        ([1.0, torch.nan, -torch.inf], "result 0 at [1] is nan, not 0"),
        ([1.0, 0.0, 0.0], "result 0 at [2] is 0, not -inf"),
        ([1.0], "the shapes are [(1,)], not [(3,)]"),
    ],
)
def test_results_are_compared_element_by_element(result, problem):
    assert mismatch([torch.tensor(result)], [torch.tensor([1, 0, -torch.inf])], None) == problem


def search(tmp_path, seconds, budget, limit=10.0, key="key"):
    """Search a 7 x 7 space whose default, in a corner, takes 1. Return the winner and the tries."""
    tried = []

    def measure(tiles, longer):
        for tile in tiles:
            tried.append((tile["a"], tile["b"], longer))
            result = seconds(*tried[-1])
            yield result if isinstance(result, ChildError) else [[result, 1.0]]

    journal = Journal(tmp_path / "journal", restart=False)
    space = {"a": range(7), "b": range(7)}
    best = winner(Search({"a": 0, "b": 0}, space, measure, journal, key, limit).run(budget, 2))
    return best and (best.tile["a"], best.tile["b"]), tried


def bowl(a, b, longer):
    return (10 + abs(a - 3) + abs(b - 2)) / 15


def test_the_search_walks_downhill_and_a_larger_budget_goes_on_from_there(tmp_path):
    _, first = search(tmp_path, bowl, 4)
    best, second = search(tmp_path, bowl, 16)
    assert best == (3, 2) and not set(first) & set(second)
    assert sum(not longer for *_, longer in first + second) == 16
    assert search(tmp_path, bowl, 16) == (best, [])
    assert search(tmp_path, bowl, 4, key="another workload")[1] == first


def test_a_gain_that_does_not_repeat_leaves_the_default(tmp_path):
    assert search(tmp_path, lambda a, b, longer: 0.995 if longer else 0.9, 6)[0] is None


def test_only_a_candidate_that_timed_out_is_retried_with_more_time(tmp_path):
    def fail(a, b, longer):
        return TimeLimitError("no answer") if a else ChildError("crashed")

    assert len(search(tmp_path, fail, 2)[1]) == 2
    assert search(tmp_path, fail, 2)[1] == []
    assert search(tmp_path, fail, 2, limit=20.0)[1] == [(1, 0, False)]


def test_a_damaged_journal_is_explained(tmp_path):
    (tmp_path / "journal").write_text('{"format": 1, "sear')
    with pytest.raises(ValueError, match="Pass --restart"):
        Journal(tmp_path / "journal", restart=False)
    assert Journal(tmp_path / "journal", restart=True).trials("key") == []


def test_a_child_that_has_measured_is_not_aborted_at_exit(tmp_path):
    """torch may abort there, after a backward pass on a GPU."""
    cases, answer = tmp_path / "cases.pt", tmp_path / "times.json"
    torch.save([], cases)
    order = Order(str(cases), "", "", "cpu", threads=1, seconds=0, limit=60, answer=str(answer))
    child = (
        "import atexit, os, runpy; atexit.register(os.abort); "
        "runpy.run_module('longattn._cli.tuner', run_name='__main__')"
    )
    with started(["-c", child, json.dumps(asdict(order))], order.limit, {}) as wait:
        wait()
    assert answer.read_text() == "[]"
