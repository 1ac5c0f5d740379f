"""Each product beside its dense form, under `torch.func`, autocast and the FLOP counter."""

import math

import pytest
import torch
from support.blocks import sparse_weight
from support.product_pairs import PAIRS
from support.products import random
from torch import nn
from torch.autograd.functional import hessian, jacobian
from torch.func import grad, jacrev, vmap
from torch.utils.flop_counter import FlopCounterMode

from longattn import BlockSparseLinear, block_sparse_linear

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")
each_pair = pytest.mark.parametrize("name", PAIRS)
BOTH = (0, 1)


def loss(product):
    return lambda *operands: product(*operands).sin().sum()


def some_of(product):
    return lambda *operands: product(*operands).flatten()[::7]


def samples(tensor):
    return torch.stack([tensor, tensor.cos(), -2 * tensor], dim=1)


TRANSFORMS = {
    "grad": lambda f, a, b: grad(loss(f), BOTH)(a, b),
    "grad of grad": lambda f, a, b: grad(loss(grad(loss(f), 1)), BOTH)(a, b),
    "jacrev": lambda f, a, b: jacrev(some_of(f), BOTH)(a, b),
    "vectorised jacobian": lambda f, a, b: jacobian(some_of(f), (a, b), vectorize=True),
    "vectorised hessian": lambda f, a, b: hessian(
        loss(lambda at: f(a + at[0], b * at[1])), a.new_ones(2), vectorize=True
    ),
    "vmap of the first": lambda f, a, b: vmap(f, (1, None))(samples(a), b),
    "vmap of the second": lambda f, a, b: vmap(f, (None, 1))(a, samples(b)),
    "per-sample gradients": lambda f, a, b: vmap(grad(loss(f), BOTH), (1, None))(samples(a), b),
    "grad of vmap": lambda f, a, b: grad(loss(vmap(f, 1)), BOTH)(samples(a), samples(b)),
}


@each_pair
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(device, name, transform):
    pair = PAIRS[name]
    got = TRANSFORMS[transform](pair.ours, *pair.operands(device=device))
    expected = TRANSFORMS[transform](pair.dense, *pair.operands())
    torch.testing.assert_close(got, expected, check_device=False)


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_transforms_around_a_sparse_tensor(device, transform, is_trained):
    options = {"dtype": torch.float64, "device": device}
    weight, operands = sparse_weight(**options), (random(2, 12, **options), random(6, **options))
    dense = weight.to_dense()
    weight.requires_grad_(is_trained)
    torch.testing.assert_close(
        TRANSFORMS[transform](lambda x, bias: block_sparse_linear(x, weight, bias), *operands),
        TRANSFORMS[transform](lambda x, bias: x @ dense.T + bias, *operands),
    )


@each_pair
def test_forward_mode_is_refused(name):
    operands = PAIRS[name].operands()
    with pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        torch.func.jvp(PAIRS[name].ours, operands, operands)


class AfterAProjection(nn.Module):
    """Under autocast, the product meets one operand in half precision and one in float32."""

    def __init__(self, product, features):
        super().__init__()
        self.project, self.product = nn.Linear(features, features), product

    def forward(self, first, second):
        return self.product(self.project(first), second)


@each_pair
def test_an_exported_program_follows_autocast(device, name):
    operands = PAIRS[name].operands(dtype=torch.float32, device=device)
    model = AfterAProjection(PAIRS[name].ours, operands[0].shape[-1]).to(device)
    exported = torch.export.export(model, operands).module()
    with torch.autocast(operands[0].device.type, torch.bfloat16):
        got, expected = exported(*operands), model(*operands)
    assert got.dtype == torch.bfloat16
    assert torch.equal(got, expected)


def count_flops(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


@each_pair
def test_flops_are_two_for_each_term(device, name):
    pair = PAIRS[name]
    operands = [tensor.requires_grad_() for tensor in pair.operands(device=device)]
    forward = count_flops(lambda: pair.ours(*operands))
    assert forward == 2 * math.prod(pair.terms)
    assert count_flops(lambda: pair.ours(*operands).sum().backward()) == 3 * forward


def test_a_full_weight_counts_as_a_dense_one(device):
    dense, x = nn.Linear(8, 12, device=device), random(5, 8, device=device)
    weight = BlockSparseLinear.from_linear(dense, 4).weight.clone().detach()
    assert count_flops(lambda: block_sparse_linear(x, weight)) == count_flops(lambda: dense(x))
