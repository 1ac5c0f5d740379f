import inspect
import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.products import (
    DTYPES,
    LAYOUTS,
    assert_close,
    assert_matches,
    band_table,
    dense_product,
    random,
)

from longattn.compat import longformer
from longattn.compat.longformer import diagonaled_mm, mask_invalid_locations


def check(shape, w, d, device, dtype=torch.float32, causal=False, padding=0, view=lambda x: x):
    """Check both modes, which between them run all three products."""
    table = band_table(shape[1], shape[2], w, d, causal)
    t2 = view(random(*shape, dtype=dtype, device=device))
    for is_sum, size in (False, shape[3]), (True, table.shape[2]):
        assert_matches(
            lambda a, b, is_sum=is_sum: diagonaled_mm(a, b, w, d, is_sum, padding, causal),
            lambda a, b, is_sum=is_sum: dense_product(a, b, table, is_sum, padding),
            view(random(*shape[:3], size, dtype=dtype, device=device, seed=1)),
            t2,
        )


def test_signatures_are_upstreams():
    def parameters(name):
        return " ".join(inspect.signature(getattr(longformer, name)).parameters)

    assert parameters("diagonaled_mm") == "t1 t2 w d is_t1_diagonaled padding autoregressive"
    assert parameters("mask_invalid_locations") == "input_tensor w d autoregressive"
    assert parameters("sliding_chunks_matmul_qk") == "q k w padding_value"
    assert parameters("sliding_chunks_matmul_pv") == "prob v w"
    assert parameters("pad_to_window_size") == (
        "input_ids attention_mask one_sided_window_size pad_token_id"
    )


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtypes(device, dtype):
    check((2, 70, 2, 37), 20, [1, 2], device, dtype, padding=-1)


def test_a_hundred_runs_leave_no_gaps(device, launches):
    q, k = (random(1, 20, 1, 4, device=device, seed=seed) for seed in range(2))
    expected = dense_product(q.cpu().double(), k.cpu().double(), band_table(20, 1, 2, 1), False)
    for _ in range(100):
        assert_close(diagonaled_mm(q, k, 2, 1), expected)
    assert len(launches) == 100


def test_lengths_from_0_to_70(device):
    for length in range(71):
        check((1, length, 1, 4), 2, 1, device)


@pytest.mark.parametrize("length", [239, 240, 241, 487])
@pytest.mark.parametrize(("w", "d"), [(1, 1), (47, 1), (130, 1), (300, 1), (33, [2, 7])])
def test_tile_edges(device, length, w, d):
    check((1, length, 2, 24), w, d, device, padding=2)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("shape", "w", "d", "causal"),
    [
        ((1, 150, 1, 130), 70, 1, False),
        ((1, 67, 1, 64), 63, 1, True),  # As many slots as channels.
        ((1, 9, 3, 5), 12, [1, 4, 2**30 - 1], False),
        ((2, 5, 1, 1), 0, 3, False),
        ((1, 6, 1, 1024), 2, 1, False),
        ((0, 5, 2, 3), 2, 1, False),
        ((1, 5, 0, 3), 2, 1, False),
        ((1, 5, 2, 0), 2, 1, False),
    ],
)
def test_unusual_shapes(device, shape, w, d, causal):
    check(shape, w, d, device, causal=causal, padding=0.5)


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    length=st.integers(1, 300),
    size=st.integers(1, 140),
    w=st.integers(0, 120),
    d=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    causal=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_random_cases(device, length, size, w, d, causal, dtype):
    dilation = torch.tensor(d, dtype=torch.int32, device=device)
    check((1, length, len(d), size), w, dilation, device, dtype, causal, padding=-3)


@pytest.mark.emulated
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(device, layout):
    check((2, 21, 2, 32), 4, 2, device, view=LAYOUTS[layout])


def test_expanded_inputs_and_gradients(device):
    q = random(1, 30, 1, 20, device=device)
    k = random(1, 1, 3, 20, device=device)
    table = band_table(30, 3, 4, 1)

    def spread(tensor):
        return tensor.expand(2, 30, 3, 20)

    ours, exact = ([x.to(t).requires_grad_() for x in (q.clone(), k.clone())] for t in DTYPES[:2])
    diagonaled_mm(*map(spread, ours), 4, 1).sum().backward()
    dense_product(*(spread(x.cpu()) for x in exact), table, False).sum().backward()
    for got, expected in zip(ours, exact, strict=True):
        assert_close(got.grad, expected.grad.cpu())


def test_padding_arithmetic(device):
    zeros = torch.zeros(1, 6, 1, 64, device=device)
    scores = diagonaled_mm(zeros, zeros, 2, 1, False, -1)
    assert scores[0, 0, 0].tolist() == [-64, -64, 0, 0, 0]
    weights = torch.ones(1, 6, 1, 5, device=device)
    assert diagonaled_mm(weights, zeros, 2, 1, True, 3)[0, :, 0, 9].tolist() == [6, 3, 0, 0, 3, 6]
    infinite = diagonaled_mm(weights, zeros, 2, 1, True, -math.inf)[0, :3, 0, 0]
    assert infinite.tolist() == [-math.inf, -math.inf, 0]


@pytest.mark.emulated
def test_weights_beyond_the_ends_are_never_read(device):
    outside = (band_table(40, 2, 9, [1, 3]) < 0).to(device)
    weights = random(1, 40, 2, 19, device=device).masked_fill(outside, math.nan).requires_grad_()
    q, v = (random(1, 40, 2, 8, device=device, seed=seed).requires_grad_() for seed in range(2))
    out = diagonaled_mm(weights, v, 9, [1, 3], True, 5)
    grads = torch.autograd.grad(out.sum(), (weights, v))
    grads += torch.autograd.grad(diagonaled_mm(q, v, 9, [1, 3]), (q, v), weights.detach())
    assert all(tensor.isfinite().all() for tensor in (out, *grads))
    assert not grads[0][0][outside].any()


@pytest.mark.emulated
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_a_bad_value_stays_in_its_window(device, poison):
    q, weights = random(1, 90, 1, 8, device=device), random(1, 90, 1, 41, device=device)
    bad = q.clone()
    bad[0, 45] = poison
    meets = band_table(90, 1, 20, 1) == 45
    assert torch.equal(~diagonaled_mm(q, bad, 20, 1)[0].isfinite().cpu(), meets)
    out = diagonaled_mm(weights, bad, 20, 1, True)
    (grad,) = torch.autograd.grad(diagonaled_mm(weights, q.requires_grad_(), 20, 1, True), q, bad)
    for result in out, grad:
        assert torch.equal(~result[0, :, :, 0].isfinite().cpu(), meets.any(2))


def attend(q, k, v, w, d, causal):
    scores = diagonaled_mm(q, k, w, d, False, 0, causal)
    mask_invalid_locations(scores, w, d, causal)
    return diagonaled_mm(scores.softmax(-1), v, w, d, True, 0, causal)


def test_causal_dilated_attention_never_sees_the_future(device):
    d = torch.tensor([1, 2, 3], dtype=torch.int32)
    inputs = [random(1, 50, 3, 16, dtype=torch.float64, device=device, seed=n) for n in range(3)]
    distance = torch.arange(50)[:, None] - torch.arange(50)
    step = d[:, None, None]
    visible = (distance >= 0) & (distance <= 5 * step) & (distance % step == 0)

    def dense(q, k, v):
        scores = torch.einsum("bihc,bjhc->bhij", q, k).masked_fill(~visible, -math.inf)
        return torch.einsum("bhij,bjhc->bihc", scores.softmax(-1), v)

    assert_matches(lambda *qkv: attend(*qkv, 5, d, True), dense, *inputs)
    out = attend(*(tensor.requires_grad_() for tensor in inputs), 5, d, True)
    for grad in torch.autograd.grad(out[:, :20].sum(), inputs):
        assert grad[:, :20].any() and not grad[:, 20:].any()


@pytest.mark.parametrize("is_sum", [False, True])
def test_double_backward(device, is_sum):
    inputs = [
        random(1, 6, 2, size, dtype=torch.float64, device=device).requires_grad_()
        for size in (5 if is_sum else 3, 3)
    ]

    def product(a, b):
        return diagonaled_mm(a, b, 2, [1, 2], is_sum, 7)

    assert torch.autograd.gradcheck(product, inputs)
    assert torch.autograd.gradgradcheck(product, inputs)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("d", [1, 4, torch.tensor([1, 2, 9])])
@pytest.mark.parametrize(("length", "w"), [(0, 2), (1, 2), (5, 3), (40, 3), (9, 0)])
def test_mask_marks_exactly_the_slots_beyond_the_ends(device, length, w, d, causal):
    outside = (band_table(length, 3, w, d, causal) < 0).to(device)
    scores = random(2, *outside.shape, device=device).transpose(1, 2).contiguous().transpose(1, 2)
    expected = scores.masked_fill(outside, -math.inf)
    assert mask_invalid_locations(scores, w, d, causal) is None
    assert torch.equal(scores, expected)


def test_an_edited_dilation_is_followed(device):
    d = torch.tensor([1, 2], device=device)
    x = random(1, 12, 2, 4, device=device)
    attend(x, x, x, 2, d, False)
    d[1] = 5
    assert torch.equal(attend(x, x, x, 2, d, False), attend(x, x, x, 2, [1, 5], False))
    d[0] = 0
    with pytest.raises(ValueError, match=r"d\[0\] = 0"):
        diagonaled_mm(x, x, 2, d)


def test_autocast_converts_both_operands(device):
    weights, v = random(1, 9, 1, 5, device=device), random(1, 9, 1, 4, device=device).bfloat16()
    with torch.autocast(v.device.type, torch.bfloat16):
        out = diagonaled_mm(weights, v, 2, 1, True)
    assert torch.equal(out, diagonaled_mm(weights.bfloat16(), v, 2, 1, True))


X = torch.zeros(1, 8, 2, 4)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X[0], X, 1, 1), ValueError, r"t1 must have the shape .* got \(8, 2, 4\)"),
        ((X, [1.0], 1, 1), TypeError, "t2 must be a tensor, got list"),
        ((X.long(), X.long(), 1, 1), TypeError, "torch.int64"),
        ((X, X.double(), 1, 1), TypeError, "one dtype, got torch.float32 and torch.float64"),
        ((X, X.to("meta"), 1, 1), ValueError, "one device, got cpu and meta"),
        ((X, X[:, :7], 1, 1), ValueError, r"\(1, 8, 2, 4\) and \(1, 7, 2, 4\)"),
        ((X, X[..., :3], 1, 1), ValueError, "one head size, got 4 and 3"),
        ((*[torch.zeros(1, 1, 1, 1025)] * 2, 1, 1), ValueError, "at most 1024, got 1025"),
        ((X, X, 1, 1, True), ValueError, "3 slots, got 4"),
        ((X, X, -1, 1), ValueError, "w must be from 0 to .* got -1"),
        ((X, X, 1.0, 1), TypeError, "w must be an int, got 1.0"),
        ((X, X, 1, 0), ValueError, r"from 1 to .* got d\[0\] = 0"),
        ((X, X, 1, 2**70), ValueError, r"from 1 to .* got d\[0\] = 1180591620717411303424"),
        ((X, X, 1, torch.tensor([1, 2**31])), ValueError, r"d\[1\] = 2147483648"),
        ((X, X, 1, 1.5), TypeError, "got 1.5"),
        ((X, X, 1, torch.ones(2)), TypeError, "d must hold integers, got torch.float32"),
        ((X, X, 1, [1, 2, 3]), ValueError, r"2 heads, got the shape \(3,\)"),
        ((X, X, 1, 1, False, "0"), TypeError, "padding must be an int or a float, got str"),
    ],
)
def test_bad_input_is_refused_before_any_launch(launches, arguments, error, message):
    with pytest.raises(error, match=message):
        diagonaled_mm(*arguments)
    assert not launches


def test_mask_refuses_bad_input():
    with pytest.raises(ValueError, match=r"must have 5 slots .* got 4"):
        mask_invalid_locations(X.clone(), 2, 1, False)
    with pytest.raises(ValueError, match=r"d\[1\] = -1"):
        mask_invalid_locations(X.clone(), 3, torch.tensor([1, -1]), True)
