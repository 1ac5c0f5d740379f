"""`Window` attention against the oracle, over shapes and layouts."""

import math

import pytest
import torch
from support import oracle

import longattn
from longattn import Window

WINDOWS = [
    Window(0, 0),
    Window(2, 2),
    Window(5, 0),
    Window(0, 37),
    Window(70, 9),
    Window(None, 0),
    Window(3, None),
    Window(None, None),
    Window(4, 7, dilation=3),
    Window(None, 0, dilation=[1, 5]),
]


def test_new_tensors_are_poisoned():
    with oracle.poisoned():
        assert torch.zeros(1).new_empty_strided((2, 2), (1, 2)).isnan().all()


@pytest.mark.parametrize("window", WINDOWS, ids=repr)
def test_every_short_length(window, device):
    for length in range(1, 71):
        oracle.check(*oracle.inputs(length, size=4, device=device), window)


def test_no_call_leaves_a_block_of_zeros(device):
    inputs = oracle.inputs(20, heads=1, size=4, device=device)
    first = oracle.check(*inputs, Window(2, 2))[0]
    with oracle.poisoned():
        for _ in range(100):
            assert torch.equal(longattn.attention(*inputs, Window(2, 2)), first)


@pytest.mark.parametrize("length", [127, 128, 129, 255, 256, 257, 513, 1100])
@pytest.mark.parametrize("window", [Window(31, 33), Window(128, 0), Window(None, None)], ids=repr)
def test_tile_edges(length, window, device):
    oracle.check(*oracle.inputs(length, heads=1, device=device), window)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize(
    ("size", "value_size"),
    [(1, 1), (3, 17), (15, 8), (24, 40), (64, 64), (80, 33), (128, 128), (255, 129), (256, 256)],
)
@pytest.mark.parametrize("queries", [2, 75])
def test_head_sizes(queries, size, value_size, dtype, device):
    inputs = oracle.inputs(
        queries, 75, size=size, value_size=value_size, dtype=dtype, device=device
    )
    oracle.check(*inputs, Window(20, 9))


@pytest.mark.emulated
@pytest.mark.parametrize("q_offset", [None, 0, 7, -5, -200, 140, 400])
@pytest.mark.parametrize(("queries", "keys"), [(1, 150), (3, 300), (40, 150), (150, 40)])
def test_queries_at_an_offset(queries, keys, q_offset, device):
    inputs = oracle.inputs(queries, keys, device=device)
    for window in Window(17, 0), Window(6, 9, dilation=[2, 7]), Window(None, 0):
        oracle.check(*inputs, window, q_offset=q_offset)


@pytest.mark.parametrize(("heads", "key_heads"), [(6, 1), (6, 2), (6, 6)])
def test_grouped_heads_with_their_own_dilations(heads, key_heads, device):
    inputs = oracle.inputs(150, batch=2, heads=heads, key_heads=key_heads, device=device)
    oracle.check(*inputs, Window(9, 4, dilation=[1, 2, 3, 1, 40, 1000]))


@pytest.mark.parametrize("heads", [1, 16, 40])
@pytest.mark.parametrize("window", [Window(20, 30), Window(9, 0, dilation=2)], ids=repr)
def test_long_enough_to_be_split_into_jobs(heads, window, device):
    length = 2300 if heads == 1 else 600
    inputs = oracle.inputs(length, length + 50, heads=heads, size=4, device=device)
    oracle.check(*inputs, window, q_offset=20)


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "offset": lambda x: torch.cat([x[:1], x])[1:],
    "expanded": lambda x: x[:1, :1].expand_as(x),
    "strided size": lambda x: x.mT.contiguous().mT,
    "every other": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
    "negated view": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("batch", "heads", "queries"), [(1, 1, 50), (2, 3, 50), (2, 3, 1)])
def test_any_strides(batch, heads, queries, dtype, layout, device):
    inputs = oracle.inputs(
        queries, 50, batch=batch, heads=heads, size=32, dtype=dtype, device=device
    )
    views = [LAYOUTS[layout](x) for x in inputs]
    out = oracle.check(*views, Window(7, 3))[0]
    leaves = [x.detach().requires_grad_() for x in views]
    assert torch.equal(longattn.attention(*leaves, Window(7, 3)), out)


def test_the_output_keeps_the_order_of_the_query(device):
    inputs = [LAYOUTS["transposed"](x) for x in oracle.inputs(9, batch=2, device=device)]
    assert longattn.attention(*inputs, Window(1, 1)).transpose(1, 2).is_contiguous()


def test_backward_of_a_sum(device):
    ours = [x.requires_grad_() for x in oracle.inputs(40, device=device)]
    exact = [x.detach().cpu().double().requires_grad_() for x in ours]
    longattn.attention(*ours, Window(3, 3)).sum().backward()
    oracle.attention(*exact, Window(3, 3))[0].sum().backward()
    for x, y in zip(ours, exact, strict=True):
        torch.testing.assert_close(x.grad.cpu(), y.grad.float())


@pytest.mark.emulated
@pytest.mark.parametrize(
    "sizes", [{"queries": 0}, {"keys": 0}, {"queries": 0, "keys": 0}, {"batch": 0}, {"heads": 0}]
)
def test_empty_inputs(sizes, device):
    oracle.check(*oracle.inputs(**{"queries": 5, "keys": 5, **sizes}, device=device), Window(1, 1))


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_a_window_of_one_returns_the_values(dtype, device):
    query, key, value = oracle.inputs(50, dtype=dtype, device=device)
    assert torch.equal(longattn.attention(query, key, value, Window(0, 0)), value)


@pytest.mark.emulated
def test_the_future_gets_exactly_no_gradient(device):
    inputs = [x.requires_grad_() for x in oracle.inputs(90, heads=3, device=device)]
    longattn.attention(*inputs, Window(8, 0, dilation=[1, 2, 3]))[:, :, :41].sum().backward()
    for x in inputs[1:]:
        assert x.grad[:, :, 40].all()
        assert not x.grad[:, :, 41:].any()


@pytest.mark.emulated
@pytest.mark.parametrize("scale", [0.0, -0.3, 1, 3.0])
def test_scales(scale, device):
    oracle.check(*oracle.inputs(60, device=device), Window(9, 9), scale=scale)


@pytest.mark.emulated
@pytest.mark.parametrize("scale", [30.0, 1e4, 1e20])
def test_huge_scores_lose_only_the_rounding_of_their_log_sum_exp(scale, device):
    """Backward recomputes each weight from the float32 log-sum-exp, as all fused kernels do."""
    query, key, value = oracle.inputs(60, device=device)
    out, lse = longattn.attention(
        query, key, value.requires_grad_(), Window(9, 9), scale=scale, return_lse=True
    )
    out.sum().backward()
    # Every query's weights add up to 1, so the gradients of the values add up to 60.
    allowed = 60 * min(torch.finfo(torch.float32).eps * lse.abs().max().item(), 1e-2)
    assert (value.grad.sum(2) - 60).abs().max() <= allowed


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [1, 40])
def test_a_nan_is_not_hidden(queries, device):
    query, key, value = oracle.inputs(queries, 40, device=device)
    query[0, 0, -1, 3] = key[0, 1, -1, 3] = math.nan
    out, lse = longattn.attention(query.requires_grad_(), key, value, Window(3, 0), return_lse=True)
    assert torch.autograd.grad(out.sum(), query)[0][:, :, -1].isnan().all()
    assert out[:, :, -1].isnan().all() and lse[:, :, -1].isnan().all()
    assert out[:, :, :-1].isfinite().all()


def test_huge_reaches_mean_no_bound(device):
    inputs = oracle.inputs(40, device=device)
    expected = longattn.attention(*inputs, Window(None, None))
    assert torch.equal(longattn.attention(*inputs, Window(2**70, 2**31)), expected)
    assert torch.equal(longattn.attention(*inputs, Window(None, None, 2**40)), inputs[2])


@pytest.mark.emulated
@pytest.mark.parametrize("group", [2, 4, 7])
@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.3, "softcap": 2.0}], ids=str)
def test_decoding_with_grouped_heads(group, options, device):
    inputs = oracle.inputs(2, 300, batch=2, heads=2 * group, key_heads=2, size=72, device=device)
    oracle.check(*inputs, Window(200, 0), **options)
