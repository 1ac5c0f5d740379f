"""BlockSparse attention against the dense oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle

import longattn
from longattn import BlockSparse


def random_layout(queries, keys, size, heads=(), density=0.5):
    shape = (*heads, -(-queries // size), -(-keys // size))
    return torch.rand(shape, generator=torch.Generator().manual_seed(size)) < density


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize("size", [1, 5, 16, 64, 100])
def test_per_head_layouts_with_ragged_last_blocks(size, dtype, device):
    pattern = BlockSparse(random_layout(131, 150, size, heads=(4,)), size, causal=size % 2 == 1)
    inputs = oracle.inputs(131, 150, heads=4, key_heads=2, dtype=dtype, device=device)
    oracle.check(*inputs, pattern)


@pytest.mark.parametrize(
    ("size", "heads", "dropout_p", "family"),
    [(7, 1, 0, "gather"), (8, 1, 0, "tiled"), (2, 5, 0, "tiled"), (2, 5, 0.2, "gather")],
)
def test_the_cpu_gathers_blocks_that_would_not_fill_a_tile(
    size, heads, dropout_p, family, launches
):
    pattern = BlockSparse(random_layout(131, 150, size, density=0.2), size, causal=True)
    inputs = oracle.inputs(131, 150, heads=heads, key_heads=1)
    options = {"dropout_p": dropout_p, "q_offset": torch.tensor([-9])}
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern, **options))
    assert launches.count_of(family) == len(launches) > 0


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 200),
    st.integers(1, 200),
    st.integers(1, 140),
    st.booleans(),
    st.none() | st.integers(-50, 50),
)
def test_any_lengths_block_size_and_causal_offset(device, queries, keys, size, causal, q_offset):
    pattern = BlockSparse(random_layout(queries, keys, size), size, causal=causal)
    inputs = oracle.inputs(queries, keys, size=9, value_size=20, device=device)
    oracle.check(*inputs, pattern, q_offset=q_offset)


@pytest.mark.parametrize("causal", [False, True])
def test_bigbird_with_padding(causal, device):
    pattern = BlockSparse.bigbird(1000, 64, heads=2, causal=causal)
    real = torch.arange(1000) < torch.tensor([[1000], [613]])
    oracle.check(*oracle.inputs(1000, batch=2, device=device), pattern, key_mask=real)


def test_a_block_larger_than_any_tile(device):
    pattern = BlockSparse([[0, 1], [1, 1]], 600)
    oracle.check(*oracle.inputs(900, heads=1, device=device), pattern)


@pytest.mark.emulated
def test_an_empty_layout_gives_zeros(device):
    out, _, *grads = oracle.check(*oracle.inputs(9, device=device), BlockSparse([[0] * 3] * 3, 4))
    assert not any(result.any() for result in (out, *grads))


def test_a_layout_for_another_length_is_refused(device):
    with pytest.raises(ValueError, match="layout of 3 x 3, got 2 x 2"):
        longattn.attention(*oracle.inputs(129, device=device), BlockSparse.bigbird(128))
