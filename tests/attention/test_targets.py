"""Every instruction set that this machine has gives the right numbers, not only the best one."""

import math

import pytest
import torch
from support import oracle

import longattn
from longattn import BlockSparse, Graph, Window


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_every_kernel_and_option(cpu_target, dtype):
    generator = torch.Generator().manual_seed(0)
    options = {
        "key_mask": torch.rand(1, 300, generator=generator) < 0.9,
        "segment_ids": torch.arange(300)[None] // 170,
        "softcap": 3.0,
        "dropout_p": 0.2,
    }
    patterns = [
        Window(70, 33, [1, 3]),
        Graph(torch.randint(-9, 300, (300, 140), generator=generator)),
        BlockSparse(torch.rand(8, 8, generator=generator) < 0.5, 40, causal=True),
    ]
    for size, value_size in (64, 64), (37, 3):
        inputs = oracle.inputs(300, key_heads=1, size=size, value_size=value_size, dtype=dtype)
        for pattern in patterns:
            oracle.check(*inputs, pattern)
            oracle.check(*inputs, pattern, **options)
        oracle.check(inputs[0][:, :, :2], *inputs[1:], Window(200, 0, [1, 2]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("queries", [1, 8])
def test_half_precision_converts_exactly(cpu_target, dtype, queries):
    """The mean of two values is exact in float32, so it shows how results are rounded."""
    values = torch.arange(2**16).short().view(dtype)
    values = values[~(values.isfinite() & (values.abs() > 1e38))]
    pairs = torch.stack([values, values.roll(1), values, values.flip(0)]).view(2, 2, -1)
    pairs = torch.cat([pairs, values.expand(1, 2, -1)])
    value = pairs.unfold(2, 64, 64).transpose(1, 2)
    query = torch.zeros(*value.shape[:2], queries, 1, dtype=dtype)
    key = torch.zeros(*value.shape[:3], 1, dtype=dtype)
    out = longattn.attention(query, key, value, Window(None, None))[:, :, 0]
    expected = (value.float().sum(2) / 2).to(dtype)
    assert expected.isnan().any() and (expected == math.inf).any()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)
