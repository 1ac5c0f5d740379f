"""Rounding error must not grow with the number of keys."""

import pytest
import torch
from support import oracle
from torch.nn.functional import scaled_dot_product_attention

import longattn


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [1, 64])
def test_many_small_weights_survive_a_dominant_key(queries, device):
    """Trained models put most of a row's weight on the first token, and little on each other."""
    torch.manual_seed(0)
    query, key = torch.randn(1, 1, queries, 64), torch.randn(1, 1, 32768, 64)
    value = torch.randn_like(key) + 1
    query[..., 0], key[..., 0] = 8, 0
    key[:, :, 0, 0] = 16
    exact = scaled_dot_product_attention(query.double(), key.double(), value.double())
    inputs = (tensor.to(device) for tensor in (query, key, value))
    out = longattn.attention(*inputs, longattn.Window(None, None)).cpu()
    assert (out - exact).norm() < 5e-6 * exact.norm()


def test_the_gradient_of_a_bias_that_a_million_gathered_keys_share():
    inputs = oracle.inputs(300, 5000, heads=2, key_heads=1)
    index = torch.randint(-2, 2, (1, 2, 150, 3), generator=torch.Generator().manual_seed(0))
    table = torch.rand(2, 500, generator=torch.Generator().manual_seed(10))
    oracle.check(
        *inputs, longattn.Select(index, (2, 5000)), bias=longattn.RelativeBias(table, 4000)
    )
