"""A few queries against many keys: every group size, the splits of the keys, and their merge."""

import math

import pytest
import torch
from support import calls, guard, oracle

import longattn
from longattn import Window
from longattn._spec.signatures.attention import DECODE_SPLIT

KEYS = 2 * DECODE_SPLIT + 77


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize(("group", "queries"), [(1, 1), (1, 3), (2, 1), (6, 1), (7, 5), (9, 16)])
def test_groups_and_queries(group, queries, dtype, cpu_target):
    sizes = {"heads": 2 * group, "key_heads": 2, "size": 43, "value_size": 77, "dtype": dtype}
    oracle.check(*oracle.inputs(queries, 150, **sizes), Window(99, 0), backward=False)


@pytest.mark.parametrize("keys", [DECODE_SPLIT - 1, DECODE_SPLIT, DECODE_SPLIT + 1, KEYS])
@pytest.mark.parametrize(
    "window",
    [Window(None, 0), Window(1500, 2), Window(None, 0, 2), Window(None, None, [1, 2, 3, 1])],
    ids=repr,
)
def test_splits(keys, window):
    inputs = oracle.inputs(3, keys, heads=4, key_heads=2)
    oracle.check(*inputs, window, backward=False)
    oracle.check(*inputs, window, backward=False, q_offset=keys // 2)


@pytest.mark.parametrize(
    "more", [{"dropout_p": 0.3}, {"global_mask": torch.arange(KEYS).repeat(2, 1) % 2 == 0}]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_splits_with_every_option(more, dtype, cpu_target):
    query, key, value = oracle.inputs(2, KEYS, batch=2, heads=3, key_heads=1, dtype=dtype)
    real = torch.arange(KEYS) >= torch.tensor([[DECODE_SPLIT + 5], [KEYS]])
    padded = ~real[:, None, :, None]
    inputs = query, key.masked_fill(padded, math.nan), value.masked_fill(padded, math.nan)
    options = {"key_mask": real, "segment_ids": torch.arange(KEYS).repeat(2, 1) // 1500}
    options |= {"softcap": 2.0, "sinks": torch.tensor([0.5, -math.inf, 3.0]), **more}
    oracle.assert_repeatable(lambda: oracle.check(*inputs, Window(None, 0), **options))


@pytest.mark.parametrize("seed", range(18))
def test_many_rows_split_their_keys_in_tiles(seed, cpu_target):
    draw = calls.Draw(seed, oracle.DTYPES[seed % 3])
    (heads, queries), keys = draw.choice([(32, 1), (16, 3), (5, 16)]), KEYS + draw.size(300)
    start = draw.integers(-9, 300, queries, 1) + torch.tensor([0, 1200])
    ranges = longattn.Ranges(start, start + draw.integers(0, 1200, queries, 2))
    pattern = draw.choice([Window(None, 0), Window(1100, 3), Window(None, 0, 2), ranges])
    sizes = {"heads": heads, "key_heads": 1, "size": draw.size(24), "dtype": draw.dtype}
    inputs, shape = oracle.inputs(queries, keys, **sizes, seed=seed), (1, heads, queries, keys)
    options = calls.options(draw, shape)
    options |= {"bias": calls.bias(draw, shape)} if draw.chance(0.4) else {}
    options |= {"sinks": draw.tensor(heads)} if draw.chance(0.4) else {}
    oracle.check(*inputs, pattern, backward=False, **options)
    oracle.assert_repeatable(lambda: [longattn.attention(*inputs, pattern, **options)])


@pytest.mark.parametrize(
    ("heads", "keys", "kernel"),
    [(8, KEYS, "decode_grouped"), (32, 100, "decode_grouped"), (32, KEYS, "tiled_forward")],
)
def test_tiles_serve_where_many_rows_share_many_keys(heads, keys, kernel):
    inputs = oracle.inputs(1, keys, heads=heads, key_heads=1)
    with guard.guard_pages("end") as launched:
        oracle.check(*inputs, Window(None, 0), backward=False)
    assert launched == {f"{kernel}_float32"}


@pytest.mark.parametrize("heads", [1, 32])
def test_splits_are_merged_as_accurately_as_one_launch(heads):
    key = torch.full((1, 1, KEYS, 16), 72.0)
    value = oracle.inputs(KEYS, heads=1)[2]
    out = longattn.attention(
        key[:, :, :1].repeat(1, heads, 1, 1), key, value, Window(None, 0), scale=1.0
    )
    torch.testing.assert_close(out, value.mean(2, keepdim=True).expand_as(out), rtol=0, atol=1e-7)
