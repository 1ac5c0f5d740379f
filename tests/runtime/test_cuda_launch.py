"""The guards of the CUDA launch code."""

import pytest
import torch
from support import oracle

import longattn
from longattn import BlockSparse, Graph, Window, runtime
from longattn._spec.generations import GENERATIONS, HOPPER
from longattn.ops import _backends
from longattn.ops._backends.cuda import _tensors, tiled
from longattn.runtime import _cuda

PATTERNS = (
    Window(4, 4, [1, 2, 2, 3]),
    BlockSparse(torch.ones(5, 5), 10),
    Graph(torch.eye(50).long()),
)


@pytest.mark.parametrize("pattern", PATTERNS, ids=["dilated", "blocks", "graph"])
def test_no_value_is_read_back(pattern, device, no_waiting):
    """Reading one would synchronise, and break the capture of a graph."""
    inputs = oracle.inputs(50, heads=4, key_heads=2, size=20, value_size=7, device=device)
    leaves, ones = [x.requires_grad_() for x in inputs], torch.ones(1, 50, device=device)
    options = {"key_mask": ones, "segment_ids": ones.long(), "softcap": 2.0, "dropout_p": 0.1}
    longattn.attention(*leaves, pattern)  # The first call moves the pattern's index.
    with no_waiting():
        out = longattn.attention(*leaves, pattern, **options)
        grads = torch.autograd.grad(out, leaves, out.detach())
    assert [grad.shape for grad in grads] == [x.shape for x in leaves]


@pytest.mark.parametrize(
    ("value", "capability", "used"),
    [
        ("1", (9, 0), HOPPER),
        ("0", (9, 0), None),
        ("", (9, 0), HOPPER),
        ("", (8, 0), None),
        ("1", (8, 9), None),
        ("1", (10, 0), None),
    ],
)
def test_hoppers_kernels_serve_that_card_unless_refused(value, capability, used, monkeypatch):
    monkeypatch.setenv("LONGATTN_HOPPER", value)
    monkeypatch.setattr(_cuda, "probe", lambda index: _cuda.Gpu(index, capability=capability))
    assert tiled.generation.__wrapped__(torch.device("cuda", 0)) == used


def test_a_bad_request_for_them_is_refused(monkeypatch):
    monkeypatch.setenv("LONGATTN_HOPPER", "yes")
    with pytest.raises(ValueError, match="LONGATTN_HOPPER must be 0 or 1, got 'yes'"):
        tiled.generation.__wrapped__(torch.device("cuda", 0))


@pytest.mark.parametrize(("size", "suffix"), [(24, "32_sm_120a"), (40, "64")])
def test_a_new_generation_serves_its_card_with_the_sizes_it_has(size, suffix, monkeypatch):
    new, names = HOPPER._replace(capability=(12, 0), sizes=(32,)), []
    choose = _backends.launcher
    monkeypatch.setitem(GENERATIONS, new.architecture, new)
    monkeypatch.setattr(_cuda, "probe", lambda index: _cuda.Gpu(index, capability=(12, 0)))
    monkeypatch.setattr(tiled, "generation", tiled.generation.__wrapped__)
    monkeypatch.setattr(_backends, "launcher", lambda _, name: choose(torch.device("cuda"), name))
    monkeypatch.setattr(Window, "_plans", {})
    monkeypatch.setattr(runtime, "kernel", lambda name, _: lambda *_: names.append(name))
    longattn.attention(*oracle.inputs(100, size=size, dtype=torch.bfloat16), Window(4, 4))
    assert names == [f"tiled_forward_bfloat16_{suffix}"]


def test_aligned_rows_are_not_copied():
    fused = torch.zeros(2, 9, 3, 4, 16, dtype=torch.float16)
    view = fused[:, :, 1].transpose(1, 2)
    assert _tensors.readable(view).data_ptr() == view.data_ptr()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[..., 1:9],
        lambda x: x[..., :6],
        lambda x: x[..., ::2],
        lambda x: x.view(1, 2, 4, 6),
    ],
    ids=["pointer", "size", "last stride", "row stride"],
)
def test_other_rows_are_copied_and_padded(view):
    tensor = view(torch.randn(1, 1, 3, 16))
    rows, size = _tensors.readable(tensor), tensor.shape[-1]
    assert rows.data_ptr() % 16 == 0 and rows.is_contiguous() and rows.shape[-1] % 4 == 0
    assert torch.equal(rows[..., :size], tensor) and not rows[..., size:].any()


def test_a_small_table_is_filled_by_runs():
    assert _tensors.int_table([1, 1, 4, 2, 2], torch.device("cpu")).tolist() == [1, 1, 4, 2, 2]
