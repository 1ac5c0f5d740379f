"""Memory layouts and repeatability, at small sizes."""

import pytest
import torch
from support import oracle
from support.steps import CASES, Workload, assert_same_bits, seeded_step

import longattn
from longattn import Window

pytestmark = pytest.mark.emulated

VIEWS = {
    "transposed": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
    "part of a wider row": lambda x: torch.cat([x, x, x], 3)[..., 16:32],
    "expanded": lambda x: x[:1, :1, :1].expand_as(x),
    "strided size": lambda x: x.mT.contiguous().mT,
    "negated": lambda x: torch._neg_view(x),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_views_give_the_bits_of_their_copies(view, dtype, device):
    def results(*tensors):
        leaves = [x.detach().requires_grad_() for x in tensors[:3]]
        out = longattn.attention(*leaves, Window(7, 3))
        return out, *torch.autograd.grad(out, leaves, tensors[3])

    inputs = oracle.inputs(20, batch=2, dtype=dtype, device=device)
    views = [VIEWS[view](x) for x in (*inputs, inputs[0].cos())]
    copies = [torch.empty_like(inputs[0]).copy_(x) for x in views]
    with oracle.poisoned():
        assert all(map(torch.equal, results(*views), results(*copies)))


@pytest.mark.parametrize(
    ("shape", "strides"),
    [
        ((2, 1, 20, 16), (2**31 + 8, 0, 16, 1)),
        ((1, 1, 3, 16), (0, 0, 2**30 + 8, 1)),
        ((1, 1, 2, 16), (0, 0, 2**31 + 8, 1)),
    ],
    ids=["batch", "rows", "one row"],
)
def test_offsets_past_32_bits(shape, strides, device):
    """On a CPU, only the few pages that are written take memory."""
    far = torch.empty_strided(shape, strides, dtype=torch.bfloat16, device=device)
    near = far.copy_(torch.randn(shape)).contiguous()

    def results(x):
        leaf = x.detach().requires_grad_()
        out = longattn.attention(leaf, leaf, leaf, Window(2, 2))
        return out, *torch.autograd.grad(out, leaf, x)

    assert all(map(torch.equal, results(far), results(near)))


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=str)
def test_the_same_bits_on_every_run(name, dtype, device):
    """The simulator gives each of three runs another order of blocks and warps."""
    workload = Workload(name, dtype, device, length=40)
    expected = seeded_step(workload)
    for _ in range(2):
        assert_same_bits(seeded_step(workload), expected)
