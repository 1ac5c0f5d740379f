import inspect
import math

import pytest
import torch
from support.products import DTYPES, LAYOUTS, assert_close, assert_matches, dense_product, random

from longattn.compat.pyraformer import get_k_q, get_mask, get_q_k, graph_mm
from longattn.ops import _memo, slots


def one_way_table(length, slots):
    """Return a table with repeats, several negative values, and an empty row."""
    generator = torch.Generator().manual_seed(length)
    table = torch.randint(-3, max(length, -2), (length, slots), generator=generator)
    table[1:2] = -1
    table[:, -1:] = table[:, :1]
    return table


def check(shape, table, device, dtype=torch.float32, padding=0, view=lambda x: x):
    plain = table.reshape(shape[1], 1, table.shape[-1])
    for is_sum, size in (False, shape[3]), (True, table.shape[-1]):
        assert_matches(
            lambda a, b, is_sum=is_sum: graph_mm(a, b, table, table, is_sum, padding),
            lambda a, b, is_sum=is_sum: dense_product(a, b, plain, is_sum, padding),
            view(random(*shape[:3], size, dtype=dtype, device=device, seed=1)),
            view(random(*shape, dtype=dtype, device=device)),
        )


def test_signature_is_upstreams():
    parameters = " ".join(inspect.signature(graph_mm).parameters)
    assert parameters == "t1 t2 q_k_mask k_q_mask is_t1_diagonaled padding"


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_asymmetric_tables(device, dtype):
    check((2, 19, 2, 85), one_way_table(19, 7).to(device, torch.int32), device, dtype, padding=-1)


def test_lengths_from_0_to_70(device):
    for length in range(71):
        check((1, length, 1, 4), one_way_table(length, 3), device)


@pytest.mark.emulated
@pytest.mark.parametrize(("size", "slots"), [(1, 1), (0, 3), (5, 0), (8, 8), (64, 40), (257, 2)])
def test_sizes(device, size, slots):
    check((1, 11, 2, size), one_way_table(11, slots), device, padding=2)


@pytest.mark.emulated
def test_the_call_that_crashes_upstream(device):
    """Batch 1, permuted tensors, a 3-D int64 table on the CPU with repeats, a float padding."""

    def permuted(tensor):
        return tensor.permute(0, 2, 1, 3).contiguous().permute(0, 2, 1, 3)

    check((1, 20, 3, 8), one_way_table(20, 6)[None], device, padding=-1e9, view=permuted)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check((2, 9, 2, 32), one_way_table(9, 4), device, view=LAYOUTS[layout])


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
def test_narrow_and_strided_tables(device, dtype):
    check((1, 9, 1, 4), one_way_table(9, 4).abs().to(dtype).T.contiguous().T, device)


def test_any_negative_index_is_empty(device):
    check((1, 2, 1, 4), torch.tensor([[-(2**32), 1], [-(2**63), -2]]), device, padding=1)


def test_a_summed_result_can_be_differentiated(device):
    table = one_way_table(9, 4)
    x = random(1, 9, 1, 20, device=device).requires_grad_()
    graph_mm(graph_mm(x, x, table), x, table, None, True).sum().backward()
    exact = x.detach().cpu().double().requires_grad_()
    scores = dense_product(exact, exact, table[:, None], False)
    dense_product(scores, exact, table[:, None], True).sum().backward()
    assert_close(x.grad, exact.grad)


def test_pyramid_attention_equals_the_dense_mask(device):
    table = get_q_k(65, 3, 4, device)
    blocked, _ = get_mask(65, [4, 4, 4], 3, "cpu")

    def sparse(q, k, v):
        scores = graph_mm(q, k, table, get_k_q(table), False, -1e9)
        return graph_mm(scores.softmax(-1), v, table, get_k_q(table), True, 0)

    def dense(q, k, v):
        scores = torch.einsum("bihc,bjhc->bhij", q, k).masked_fill(blocked, -math.inf)
        return torch.einsum("bhij,bjhc->bihc", scores.softmax(-1), v)

    shape = 2, len(table), 2, 8
    inputs = [random(*shape, dtype=torch.float64, device=device, seed=n) for n in range(3)]
    assert_matches(sparse, dense, *inputs)


@pytest.mark.emulated
def test_weights_in_empty_slots_are_never_read(device):
    table = one_way_table(12, 5).to(device)
    empty = (table < 0)[None, :, None]
    weights = random(1, 12, 1, 5, device=device).masked_fill(empty, math.nan).requires_grad_()
    v = random(1, 12, 1, 4, device=device).requires_grad_()
    out = graph_mm(weights, v, table, None, True)
    grad_weights, grad_v = torch.autograd.grad(out.sum(), (weights, v))
    assert out.isfinite().all() and grad_v.isfinite().all()
    assert not grad_weights[empty].any()


@pytest.mark.parametrize("is_sum", [False, True])
def test_double_backward(device, is_sum):
    table = one_way_table(6, 4)
    inputs = [
        random(1, 6, 2, size, dtype=torch.float64, device=device).requires_grad_()
        for size in (4 if is_sum else 3, 3)
    ]
    assert torch.autograd.gradgradcheck(lambda a, b: graph_mm(a, b, table, None, is_sum), inputs)


X = torch.zeros(1, 3, 1, 4)


@pytest.mark.parametrize(
    ("table", "error", "message"),
    [
        (torch.tensor([[0, 1], [2, 3], [4, 0]]), ValueError, r"length, 3, .*\[1, 1\] = 3"),
        (torch.tensor([[[0], [1], [2**32]]]), ValueError, r"\[2, 0\] = 4294967296"),
        (torch.tensor([[0], [2**63], [1]], dtype=torch.uint64), TypeError, "torch.uint64"),
        (torch.tensor([[0], [1.5], [2]]), TypeError, r"float32 with q_k_mask\[1, 0\] = 1.5"),
        (torch.ones(3, 2), TypeError, r"q_k_mask\[0, 0\] = 1.0"),
        (torch.ones(3, 3, dtype=torch.bool), TypeError, "got torch.bool"),
        (torch.zeros(4, 2).int(), ValueError, r"shape\[-2\] = 4 and t1.shape\[1\] = 3"),
        (torch.zeros(2, 3, 2).int(), ValueError, r"got \(2, 3, 2\)"),
        (torch.zeros(1, 1).int().expand(3, 2**40), ValueError, "at most 2147483647 entries"),
        (torch.zeros(1, 1).expand(3, 2**40), ValueError, "at most 2147483647 entries"),
        ([[0], [1], [2]], TypeError, "must be a tensor, got list"),
    ],
)
def test_bad_tables_are_refused_before_any_launch(launches, table, error, message):
    with pytest.raises(error, match=message):
        graph_mm(X, X, table, table)
    assert not launches


@pytest.fixture
def derivations(monkeypatch):
    calls, derive = [], slots._checked_table

    def counted(*arguments):
        calls.append(arguments)
        return derive(*arguments)

    monkeypatch.setattr(slots, "_checked_table", counted)
    return calls


def test_a_table_is_derived_once(device, derivations):
    table = one_way_table(9, 4)[None]
    for _ in range(3):
        check((1, 9, 1, 4), table, device)
    assert len(derivations) == 1


@pytest.mark.parametrize(
    "handle",
    [lambda table: table, lambda table: table.data, torch.from_dlpack],
    ids=["itself", "data", "dlpack"],
)
def test_an_edited_table_is_checked_and_derived_again(device, handle):
    table = one_way_table(9, 4)
    check((1, 9, 1, 4), table, device)
    handle(table)[1, 2] = 7
    check((1, 9, 1, 4), table, device)
    handle(table)[1, 2] = 9
    with pytest.raises(ValueError, match=r"\[1, 2\] = 9"):
        check((1, 9, 1, 4), table, device)


def test_a_table_made_in_inference_mode_trains_and_can_be_edited(device):
    with torch.inference_mode():
        table = one_way_table(9, 4).to(device)
    check((1, 9, 1, 4), table, device)
    with torch.inference_mode():
        table[1, 2] = 7
    check((1, 9, 1, 4), table, device)


def test_an_edit_between_forward_and_backward_is_refused():
    table = one_way_table(3, 2)
    out = graph_mm(X.clone().requires_grad_(), X, table)
    table[1, 0] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_table_that_the_host_does_not_read_is_checked_on_its_device(monkeypatch, derivations):
    """Take the path of tables on a GPU, where an unchanged version spares us the comparison."""
    monkeypatch.setattr(_memo, "_is_cheap_to_read", lambda tensor: False)
    table = one_way_table(9, 4)
    check((1, 9, 1, 4), table, "cpu")
    table[1, 2] = 7
    check((1, 9, 1, 4), table, "cpu")
    assert len(derivations) == 2
    table.data[1, 2] = 8
    with pytest.raises(RuntimeError, match="edited without torch's knowledge"):
        check((1, 9, 1, 4), table, "cpu")
