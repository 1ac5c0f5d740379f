import math

import pytest
import torch
from support.products import assert_matches, band_table, dense_product, random

from longattn.compat.longformer import (
    pad_to_window_size,
    sliding_chunks_matmul_pv,
    sliding_chunks_matmul_qk,
)


@pytest.mark.emulated
@pytest.mark.parametrize(("length", "w"), [(16, 4), (7, 1), (3, 5), (5, 0), (0, 2), (75, 40)])
def test_any_length_and_window(device, length, w):
    table = band_table(length, 2, w, 1)
    q, v = (random(1, length, 2, 6, device=device, seed=seed) for seed in range(2))
    assert_matches(
        lambda q, k: sliding_chunks_matmul_qk(q, k, w, padding_value=0),
        lambda q, k: dense_product(q, k, table, False, -math.inf),
        q,
        v,
    )
    assert_matches(
        lambda p, v: sliding_chunks_matmul_pv(p, v, w),
        lambda p, v: dense_product(p, v, table, True) - (p * (table < 0)).sum(3, keepdim=True),
        random(1, length, 2, 2 * w + 1, device=device),
        v,
    )


def test_values_beyond_the_ends_count_as_minus_one(device):
    prob, v = torch.ones(1, 8, 1, 5, device=device), torch.zeros(1, 8, 1, 1, device=device)
    assert sliding_chunks_matmul_pv(prob, v, 2).flatten().tolist() == [-2, -1, 0, 0, 0, 0, -1, -2]


def test_agrees_with_transformers(device):
    from transformers import LongformerConfig
    from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

    config = LongformerConfig(hidden_size=1, num_attention_heads=1, attention_window=[8])
    layer = LongformerSelfAttention(config, layer_id=0)
    q, v = (random(2, 24, 3, 8, device=device, seed=seed) for seed in range(2))
    assert_matches(
        lambda q, k: sliding_chunks_matmul_qk(q, k, 4, 0),
        lambda q, k: layer._sliding_chunks_query_key_matmul(q, k, 4),
        q,
        v,
    )
    assert_matches(
        lambda p, v: sliding_chunks_matmul_pv(p, v, 4),
        lambda p, v: layer._sliding_chunks_matmul_attn_probs_value(p, v, 4),
        random(2, 24, 3, 9, device=device),
        v,
    )


def test_errors_use_the_functions_own_names():
    x = torch.zeros(1, 8, 2, 4)
    with pytest.raises(ValueError, match="q and k must have one head size"):
        sliding_chunks_matmul_qk(x, x[..., :2], 2, 0)
    with pytest.raises(ValueError, match="prob must hold one weight for each of the 5 slots"):
        sliding_chunks_matmul_pv(x, x, 2)


@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.int64])
@pytest.mark.parametrize(("length", "padded"), [(0, 0), (1, 6), (6, 6), (7, 12)])
def test_pad_to_window_size(length, padded, mask_dtype):
    ids, mask = torch.full((2, length), 9), torch.ones(2, length, dtype=mask_dtype)
    ids, mask = pad_to_window_size(ids, mask, 3, 1)
    assert ids.tolist() == [[9] * length + [1] * (padded - length)] * 2
    assert mask.tolist() == [[1] * length + [0] * (padded - length)] * 2
    assert mask.dtype == mask_dtype


def test_pad_to_window_size_refuses_bad_input():
    ids = torch.ones(2, 5, dtype=torch.int64)
    with pytest.raises(ValueError, match=r"one_sided_window_size must be from 1 .* got 0"):
        pad_to_window_size(ids, ids, 0, 1)
    with pytest.raises(ValueError, match=r"\(2, 5\) and \(2, 4\)"):
        pad_to_window_size(ids, ids[:, :4], 2, 1)
    with pytest.raises(TypeError, match="attention_mask must be a tensor, got NoneType"):
        pad_to_window_size(ids, None, 2, 1)
