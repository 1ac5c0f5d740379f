"""A softmax that several launches share is as accurate as one launch, however large the scores."""

import math
from types import SimpleNamespace

import pytest
import torch
from support import oracle

import longattn
from longattn import BlockSparse, Graph, Window
from longattn.compat.longformer import LongformerSelfAttention

LENGTH = 100
PATTERNS = {
    "window": Window(8, 8),
    "graph": Graph((torch.arange(LENGTH)[:, None] + torch.arange(5)) % LENGTH),
    "blocks": BlockSparse(torch.eye(10), 10),
}


def level_inputs(level, dtype, device, queries=LENGTH):
    """Every score is exactly `16 * level**2`, so each query takes the mean of what it sees."""
    key = torch.full((1, 2, LENGTH, 16), level, dtype=dtype, device=device)
    return key[:, :, :queries], key, oracle.inputs(LENGTH, dtype=dtype, device=device)[2]


def assert_mean(out, value, mask, extra=0):
    """Allow the output's own rounding, and that of a short sum in float32."""
    exact = mask.double() @ value.cpu().double() / (mask.sum(-1, keepdim=True) + extra)
    rounding = torch.finfo(out.dtype).eps / 2
    torch.testing.assert_close(out.cpu().double(), exact, rtol=rounding * 1.01, atol=5e-7)


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("level", [72.0, 8192.0])
def test_global_tokens_and_sinks(name, dtype, level, device):
    inputs, marked = level_inputs(level, dtype, device), torch.arange(LENGTH)[None] % 17 == 0
    sinks = torch.full((2,), 16 * level**2, device=device)
    for marks, extra in (marked, None), (None, sinks), (marked, sinks):
        mask = oracle.visible(PATTERNS[name], (1, 2, LENGTH, LENGTH), global_mask=marks)
        options = {"global_mask": None if marks is None else marks.to(device), "sinks": extra}
        out = longattn.attention(*inputs, PATTERNS[name], scale=1.0, **options)
        assert_mean(out, inputs[2], mask, extra is not None)


def test_global_tokens_while_decoding(device):
    inputs, marked = level_inputs(72.0, torch.float32, device, 1), torch.arange(LENGTH)[None] < 3
    out = longattn.attention(*inputs, Window(8, 0), scale=1.0, global_mask=marked.to(device))
    assert_mean(out, inputs[2], oracle.visible(Window(8, 0), (1, 2, 1, LENGTH), global_mask=marked))


def test_a_causal_longformer(device):
    config = SimpleNamespace(
        hidden_size=16,
        num_attention_heads=1,
        attention_probs_dropout_prob=0.0,
        attention_window=[4],
        attention_dilation=[1],
        attention_mode="tvm",
        autoregressive=True,
    )
    layer = LongformerSelfAttention(config, 0).to(device).requires_grad_(False)
    for projection in layer.query, layer.key:
        projection.weight.zero_()
        projection.bias.fill_(256.0)
    hidden, marked = torch.randn(1, LENGTH, 16, device=device), torch.arange(LENGTH) % 17 == 0
    (out,) = layer(hidden, marked[None, None, None].float().to(device))
    mask = (Window(4, 0).to_dense(LENGTH, LENGTH) | marked).tril()
    assert_mean(out[:, ~marked], layer.value(hidden), mask[~marked])


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.parametrize("marked", [None, torch.arange(LENGTH)[None] == 3], ids=["plain", "global"])
def test_an_infinite_sink_takes_all_the_weight(name, marked, device):
    leaves = [x.requires_grad_() for x in oracle.inputs(LENGTH, device=device)]
    sinks = torch.tensor([math.inf, 0.0], device=device, requires_grad=True)
    options = {"global_mask": None if marked is None else marked.to(device), "return_lse": True}
    out, lse = longattn.attention(*leaves, PATTERNS[name], sinks=sinks, **options)
    *grads, grad_sinks = torch.autograd.grad(out.sum(), [*leaves, sinks])
    assert (lse[:, 0] == math.inf).all() and lse[:, 1].isfinite().all()
    assert grad_sinks[0] == 0 and grad_sinks[1].isfinite() and grad_sinks[1] != 0
    for result in out, *grads:
        assert not result[:, 0].any() and result[:, 1].isfinite().all() and result[:, 1].any()


def test_a_sink_of_nan_is_not_ignored(device):
    sinks = torch.tensor([math.nan, 0.0], device=device)
    out = longattn.attention(*oracle.inputs(20, device=device), Window(2, 2), sinks=sinks)
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [0.25, 3.0, 12.0])
def test_a_high_soft_cap_in_half_precision(scale, dtype, device):
    """A GPU's own tanh has 11 good bits, and the cap multiplies its error."""
    oracle.check(
        *oracle.inputs(150, dtype=dtype, device=device), Window(99, 0), scale=scale, softcap=50.0
    )
