"""A `Select` whose many queries pick large blocks, which the CPU takes block by block in tiles."""

import math

import pytest
import torch
from support import guard, oracle

import longattn
from longattn import Select
from longattn.ops import _parcels

QUERIES, KEYS, BLOCK = 520, 590, 70  # The last of 9 blocks is short.


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(len(shape)))


def picks(*leading, slots=4):
    """Entries repeat and pass both ends. One query picks nothing, and nobody picks block 5."""
    index = (random(*leading, QUERIES, slots) * 13).long() - 2
    index[..., 7, :] = -1
    return index.masked_fill(index == 5, -1)


@pytest.fixture(autouse=True)
def no_gather(launches):
    yield
    assert launches.count_of("tiled_forward") > 0 == launches.count_of("gather")


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("leading", [(), (1, 2), (2, 4)], ids=str)
def test_tables_of_any_batch_and_heads(leading, dtype):
    inputs = oracle.inputs(QUERIES, KEYS, batch=2, heads=4, key_heads=2, value_size=5, dtype=dtype)
    inputs[1][:, :, 5 * BLOCK : 6 * BLOCK] = inputs[2][:, :, 5 * BLOCK : 6 * BLOCK] = math.nan
    pattern = Select(picks(*leading), (1, BLOCK), causal=bool(leading))
    clean = [x.nan_to_num() for x in inputs]
    expected = oracle.check(*clean, pattern)
    leaves = [x.requires_grad_() for x in inputs]
    with guard.guard_pages("end"):
        out = longattn.attention(*leaves, pattern)
        grads = torch.autograd.grad(out.sum(), leaves)
    assert torch.equal(out, expected[0]) and all(x.isfinite().all() for x in grads)


@pytest.mark.parametrize("slots", [1, 2, 5])
@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.3, "softcap": 2.0, "sinks": torch.tensor([1.0, -math.inf])},
        {"segment_ids": torch.arange(KEYS)[None] // 250, "key_mask": random(1, KEYS) < 0.8},
        {"global_mask": random(1, KEYS) < 0.01, "sinks": torch.tensor([1.0, 2.0])},
        {"q_offset": (random(1, QUERIES) * 5).long() * 90 - 200},
        {"bias": longattn.Alibi(random(2) / 500), "q_offset": torch.tensor([-30])},
        {"bias": random(QUERIES, KEYS)},
        {"bias": longattn.RelativeBias(random(2, 300), 200)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_option_with_the_same_bits_at_any_thread_count(options, slots):
    inputs = oracle.inputs(QUERIES, KEYS, key_heads=1)
    pattern = Select(picks(1, 1 + slots % 2, slots=slots), (1, BLOCK), causal=True)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern, **options))


def test_a_shared_bias_is_differentiated_in_parcels(monkeypatch):
    monkeypatch.setattr(_parcels, "MOST_CELLS", QUERIES * KEYS)
    inputs, bias = oracle.inputs(QUERIES, KEYS, batch=2, heads=3), random(QUERIES, KEYS)
    oracle.check(*inputs, Select(picks(2, 3), (1, BLOCK)), bias=bias, dropout_p=0.2)


def test_a_block_that_all_pick_and_one_long_row(launches):
    index, inputs = torch.full((2 * QUERIES, 12), -1), oracle.inputs(2 * QUERIES, KEYS)
    index[:, :4], index[300, 3:] = torch.tensor([8, 0, 3, 2]), torch.arange(9)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, Select(index, (1, BLOCK))))
    launches.clear()
    longattn.attention(*inputs, Select(index, (1, BLOCK)))
    assert launches.count_of("tiled_forward") == 9
