"""The guards of the CUDA launch code, on tensors that have no data and kernels that do nothing."""

import pytest
import torch

from longattn import runtime
from longattn.ops._backends.cuda import _launch, gather, tiled
from longattn.ops._backends.interface import Adjacency, Scoring, Segments, Traversal


@pytest.fixture
def launched(monkeypatch):
    names = []
    monkeypatch.setattr(runtime, "kernel", lambda name, device: lambda *_: names.append(name))
    return names


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def lists(rows):
    return Adjacency(*[meta(rows + 1, dtype=torch.int32)] * 4)


@pytest.mark.parametrize(
    ("launcher", "traversal"),
    [
        (tiled, Traversal(4, 4, (1, 2, 2, 3))),
        (tiled, Traversal(4, 4, block_size=10, adjacency=lists(5))),
        (gather, Traversal(4, 4, adjacency=lists(50))),
    ],
    ids=["dilated", "blocks", "graph"],
)
def test_no_value_is_read_back(launcher, traversal, launched):
    """Reading one would synchronise and break graph capture. On a meta tensor it raises."""
    segments = Segments(*[meta(1, 50, 3, dtype=torch.int32)] * 2)
    mask, seed = meta(1, 50, dtype=torch.bool), meta(1, dtype=torch.int64)
    scoring = Scoring(0.5, 2.0, mask, segments, 0.1, seed)
    inputs = meta(1, 4, 50, 20), meta(1, 2, 50, 20), meta(1, 2, 50, 7)
    out, lse = launcher.forward(*inputs, traversal, scoring)
    grads = launcher.backward(*inputs, out, lse, out, lse, traversal, scoring)
    assert [grad.shape for grad in grads] == [tensor.shape for tensor in inputs]
    assert len(launched) >= 3


def test_an_oversized_grid_is_refused_before_the_launch(launched):
    inputs = [meta(2**16, 2**15, 1, 8)] * 3
    with pytest.raises(ValueError, match=r"at most 2,147,483,647 blocks.*Split the batch"):
        tiled.forward(*inputs, Traversal(1, 1), Scoring(1.0))
    assert not launched


def test_an_empty_grid_is_not_launched(launched):
    _launch.launch("any", 0, meta(0))
    assert not launched


def test_aligned_rows_are_not_copied():
    fused = torch.zeros(2, 9, 3, 4, 16, dtype=torch.float16)
    view = fused[:, :, 1].transpose(1, 2)
    assert _launch.vector_rows(view).data_ptr() == view.data_ptr()


@pytest.mark.parametrize(
    "view",
    [lambda x: x[..., 1:9], lambda x: x[..., :6], lambda x: x[..., ::2], lambda x: x.view(2, 4, 6)],
    ids=["pointer", "size", "last stride", "row stride"],
)
def test_other_rows_are_copied_and_padded(view):
    tensor = view(torch.randn(1, 3, 16))
    rows, size = _launch.vector_rows(tensor), tensor.shape[-1]
    assert rows.data_ptr() % 16 == 0 and rows.is_contiguous() and rows.shape[-1] % 4 == 0
    assert torch.equal(rows[..., :size], tensor) and not rows[..., size:].any()


def test_a_small_table_is_filled_by_runs():
    assert _launch.int_table([1, 1, 4, 2, 2], torch.device("cpu")).tolist() == [1, 1, 4, 2, 2]
