"""How long we keep what was derived from a caller's table."""

import gc
import weakref

import pytest
import torch

from longattn.ops import _memo


def derive(table):
    return weakref.ref(_memo.derived(table, torch.clone))


def slice_in_many_ways(table):
    for start in range(1, len(table)):
        derive(table[start:])


@pytest.fixture
def capture(monkeypatch):
    """Return a `derive` that acts as inside a CUDA graph, whose tables were made by a warm-up."""
    monkeypatch.setattr(_memo, "_captured", {})

    def derive_in_a_capture(table):
        result = derive(table)
        with monkeypatch.context() as patch:
            patch.setattr(_memo, "_is_capturing", lambda: True)
            assert derive(table)() is result()
        return result

    return derive_in_a_capture


@pytest.mark.parametrize("is_captured", [False, True])
@pytest.mark.parametrize("event", ["freed", "edited", "crowded out"])
def test_only_what_a_graph_captured_is_kept_for_good(capture, event, is_captured):
    table = torch.arange(30)
    result = capture(table) if is_captured else derive(table)
    assert result() is not None
    if event == "freed":
        del table
    elif event == "edited":
        assert derive(table.add_(1))()[0] == 1
    else:
        slice_in_many_ways(table)
    gc.collect()
    assert (result() is not None) == is_captured


def test_a_later_capture_finds_what_an_earlier_one_used(capture):
    table = torch.arange(30)
    result = capture(table)
    slice_in_many_ways(table)
    assert derive(table)() is result()
