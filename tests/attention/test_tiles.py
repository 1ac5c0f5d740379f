"""Tiled attention at the seams of the CUDA kernels: every head-size bucket, path and traversal.

These are small, and together they launch every tiled CUDA kernel.
"""

import math

import pytest
import torch
from support import oracle

import longattn
from longattn import BlockSparse, Window
from longattn._spec.generations import HOPPER
from longattn._spec.signatures.attention import CUDA_TILED_SIZES

pytestmark = pytest.mark.emulated
#: float16 and bfloat16 share a generator, so one of them stands for both where that is the point.
EITHER_ARITHMETIC = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(3))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("size", CUDA_TILED_SIZES)
def test_full_heads_on_interior_and_edge_tiles(size, dtype, device):
    """Long enough for tiles that are whole, cut by the band, skipped, and past the end."""
    inputs = oracle.inputs(140, heads=1, size=size, dtype=dtype, device=device)
    oracle.check(*inputs, Window(None, 20))


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("sizes", [(1, 19), (33, 8), (80, 65), (24, 97), (255, 130)], ids=str)
@pytest.mark.parametrize("queries", [37, 67])  # Too few for Hopper's kernels, and enough.
def test_padded_heads_with_every_option(queries, sizes, dtype, device):
    size, value_size = sizes
    query, key, value = oracle.inputs(
        queries, 70, key_heads=1, size=size, value_size=value_size, dtype=dtype, device=device
    )
    mask = random(1, 70) < 0.8
    padded = ~mask.to(device)[:, None, :, None]
    key, value = key.masked_fill(padded, math.nan), value.masked_fill(padded, math.nan)
    documents = (torch.arange(70)[None] + 30) // 40
    options = {"key_mask": mask, "segment_ids": documents, "softcap": 2.0, "dropout_p": 0.25}
    oracle.check(query, key, value, Window(30, 9), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", HOPPER.sizes)
def test_a_walk_that_laps_its_ring_of_descriptions(size, dtype, device):
    """Late tiles differ from the early ones whose places they take."""
    query, key, value = oracle.inputs(780, key_heads=1, size=size, dtype=dtype, device=device)
    mask = (torch.arange(780)[None] - 700).abs() > 5
    padded = ~mask.to(device)[:, None, :, None]
    key, value = key.masked_fill(padded, math.nan), value.masked_fill(padded, math.nan)
    oracle.check(query, key, value, Window(None, 0), key_mask=mask)


@EITHER_ARITHMETIC
@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.5},
        {"softcap": 1.0},
        {"scale": -0.4},
        {"scale": 0.0},
        {"key_mask": torch.arange(200)[None] != 100},
        {"segment_ids": (torch.arange(200)[None] == 100).long()},
        {"segment_ids": torch.arange(200)[None] // 128},
    ],
    ids=lambda options: next(iter(options)),
)
def test_one_option_alone_takes_a_whole_tile_off_the_plain_path(options, dtype, device):
    inputs = oracle.inputs(200, heads=1, dtype=dtype, device=device)
    oracle.check(*inputs, Window(None, None), **options)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("slope", [0.05, 0.15, 0.5, 8.0, -8.0])
@pytest.mark.parametrize("queries", [5, 70])  # Too few for Hopper's kernels, and enough.
def test_scores_that_keep_rising_or_falling(queries, slope, dtype, device):
    """Rescaling may lag behind the maximum, but never so far that a weight overflows."""
    query, key, value = oracle.inputs(queries, 260, heads=1, dtype=dtype, device=device)
    query[..., 0], key[..., 0] = 4 * slope, torch.arange(260) - 130
    # A log-sum-exp of 1000 is too coarse in float32 for gradients to meet the tolerance.
    oracle.check(query, key, value, Window(None, None), backward=abs(slope) < 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}, {"scale": -0.25}], ids=str)
@pytest.mark.parametrize("leap", [9, 12, 100])
def test_one_late_score_far_above_the_rest(leap, options, dtype, device):
    """One warp then multiplies again, alone, in a whole tile and in one that the window cuts."""
    query, key, value = oracle.inputs(200, heads=1, size=16, dtype=dtype, device=device)
    query[..., :2], key[..., :2] = 0, 0
    for axis, (row, column) in enumerate([(150, 90), (187, 186)]):
        query[..., row, axis] = 4
        key[..., column, axis] = math.copysign(leap, options.get("scale", 1))
    oracle.check(query, key, value, Window(None, 0), **options)


@EITHER_ARITHMETIC
def test_the_largest_values_under_a_maximum_that_lags(dtype, device):
    query, key, value = (
        x.zero_() for x in oracle.inputs(64, 250, size=16, dtype=dtype, device=device)
    )
    query[..., 0], key[..., 64:, 0] = 4, 7.5
    out = longattn.attention(query, key, value.fill_(1e25), Window(None, None))
    torch.testing.assert_close(out.cpu(), value[:, :, :64].cpu(), rtol=1e-2, atol=0)


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_enormous_scores_pick_one_key(dtype, device):
    inputs = oracle.inputs(70, heads=1, dtype=dtype, device=device)
    leaves = [x.requires_grad_() for x in inputs]
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    out = longattn.attention(*leaves, Window(None, None), scale=1e12)
    expected = oracle.attention(*exact, Window(None, None), scale=1e12)[0]
    assert torch.equal(out.cpu().double(), expected)
    (grad,) = torch.autograd.grad(out.sum(), leaves[2])
    assert torch.equal(grad.cpu().double(), torch.autograd.grad(expected.sum(), exact[2])[0])


@EITHER_ARITHMETIC
@pytest.mark.parametrize("length", [1, 15, 33, 64, 65, 128, 129, 257])
def test_lengths_around_tile_edges(length, dtype, device):
    oracle.check(*oracle.inputs(length, heads=1, dtype=dtype, device=device), Window(33, 31))


@EITHER_ARITHMETIC
@pytest.mark.parametrize("dilation", [3, [2, 2, 5, 5], [1, 2, 2, 200]], ids=str)
def test_dilations_within_and_across_groups(dilation, dtype, device):
    inputs = oracle.inputs(40, 50, batch=2, heads=4, key_heads=2, dtype=dtype, device=device)
    oracle.check(*inputs, Window(6, 3, dilation), dropout_p=0.2)


@EITHER_ARITHMETIC
@pytest.mark.parametrize("q_offset", [-200, -7, 101, 2**30 - 300, 300 - 2**30])
def test_a_dilated_line_longer_than_a_tile(q_offset, dtype, device):
    inputs = oracle.inputs(270, 150, heads=1, dtype=dtype, device=device)
    oracle.check(*inputs, Window(None, 5, dilation=2), q_offset=q_offset)


@EITHER_ARITHMETIC
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("block", "heads"), [(1, 1), (7, 2), (64, 2), (150, 1), (2**20, 1)])
def test_blocks_of_any_size(block, heads, causal, dtype, device):
    queries, keys = (9, 140) if block == 1 else (40, 90) if block == 7 else (170, 200)
    layout = random(heads, -(-queries // block), -(-keys // block)) < 0.6
    layout[0, -1, -1] = True
    inputs = oracle.inputs(queries, keys, heads=heads, key_heads=1, dtype=dtype, device=device)
    oracle.check(*inputs, BlockSparse(layout, block, causal=causal))


@EITHER_ARITHMETIC
def test_blocks_with_documents_and_padding(dtype, device):
    inputs = oracle.inputs(150, batch=2, heads=1, dtype=dtype, device=device)
    documents = torch.stack([torch.arange(150) // 55, (3 * random(150)).long()])
    options = {"segment_ids": documents, "key_mask": random(2, 150) < 0.8, "dropout_p": 0.1}
    oracle.check(*inputs, BlockSparse(random(7, 7) < 0.7, 24), **options)


@EITHER_ARITHMETIC
def test_merges_with_global_tokens_and_sinks(dtype, device):
    inputs = oracle.inputs(70, batch=2, dtype=dtype, device=device)
    options = {"global_mask": random(2, 70) < 0.04, "key_mask": random(70, 2).T < 0.7}
    oracle.check(*inputs, Window(3, 3), sinks=torch.tensor([0.5, -math.inf]), **options)
