"""`Ranges`, and a tensor `q_offset`."""

import pickle
from unittest import mock

import pytest
import torch
from support import oracle

import longattn
from longattn import Ranges, Window
from longattn.ops._backends.cpu import decode, tiled

QUERY, KEY = torch.arange(40)[:, None], torch.arange(50)


@pytest.mark.parametrize("q_offset", [None, 3, -7, torch.tensor([0, 11]), QUERY.T.repeat(2, 1) % 3])
def test_the_constructors_follow_their_definitions(q_offset):
    offsets = oracle.offsets_of((2, 1, 40, 50), q_offset)[:, None, :, None]
    own, prefixes = QUERY + offsets, torch.tensor([5, 20])
    cases = [
        (Ranges.first_and_window(4, 6, 40, 50, right=1, q_offset=q_offset),
         (own + 1 >= KEY) & ((KEY < 4) | (own - 6 <= KEY))),
        (Ranges.prefix_lm(9, 40, 50, q_offset=q_offset), (own >= KEY) | (KEY < 9)),
        (Ranges.prefix_lm(prefixes, 40, 50, q_offset=q_offset),
         (own >= KEY) | (prefixes[:, None, None, None] > KEY)),
        (Ranges.chunks(8, 40, 50, q_offset=q_offset), own // 8 == KEY // 8),
        (Ranges.chunks(8, 40, 50, causal=True, q_offset=q_offset),
         (own // 8 == KEY // 8) & (own >= KEY)),
    ]  # fmt: skip
    for pattern, expected in cases:
        assert torch.equal(pattern.to_dense(40, 50).expand_as(expected), expected)


@pytest.mark.parametrize(("left", "right"), [(None, None), (None, 0), (3, 1)])
def test_packed_sequences_end_together_with_their_keys(left, right, device):
    queries, keys = [5, 0, 1, 20, 4], [9, 3, 30, 6, 0]
    bounds = [torch.tensor([0, *n]).cumsum(0).int().to(device) for n in (queries, keys)]
    pattern = Ranges.packed(bounds[0], 33, cu_seqlens_k=bounds[1], left=left, right=right)
    masks = [Window(left, right).to_dense(*sizes) for sizes in zip(queries, keys, strict=True)]
    expected = torch.block_diag(*masks, torch.zeros(3, 2, dtype=torch.bool))
    assert torch.equal(pattern.to_dense(33, 50), expected)
    oracle.check(*oracle.inputs(33, 50, device=device), pattern)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_ranges_that_overlap_are_empty_and_pass_the_ends(dtype, device):
    huge = torch.iinfo(torch.int64)
    start = torch.tensor([[30, 10, 10, 60], [huge.min, 5, 9, 9], [7, 90, huge.max, 3]]).repeat(
        20, 1
    )
    stop = torch.tensor([[45, 35, 12, 50], [2, huge.max, 9, 11], [7, 99, huge.max, -3]]).repeat(
        20, 1
    )
    inputs = oracle.inputs(60, 70, dtype=dtype, device=device)
    oracle.check(*inputs, Ranges(start, stop))
    out = oracle.check(*inputs, Ranges(start[:, :0], stop[:, :0]))[0]
    assert not out.any()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.uint32, torch.uint64], ids=str)
def test_tables_of_any_integer_type(dtype):
    inputs, start = oracle.inputs(40, 300), QUERY * 5
    expected = longattn.attention(*inputs, Ranges(start, start + 50))
    assert torch.equal(
        longattn.attention(*inputs, Ranges(start.to(dtype), (start + 50).to(dtype))), expected
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_keys_in_a_gap_between_a_tiles_rows_are_skipped(dtype, cpu_target):
    own = torch.arange(700)[:, None]
    start = (own + 3000).masked_fill(own % 20 == 0, 0)
    query, key, value = oracle.inputs(700, 4000, heads=1, dtype=dtype)
    pattern = Ranges(start, start + 9)
    oracle.assert_repeatable(lambda: oracle.check(query, key, value, pattern))
    value[:, :, 128:2900] = torch.nan
    assert longattn.attention(query, key, value, pattern).isfinite().all()


@pytest.mark.parametrize("marked", [False, True])
def test_short_sequences_among_packed_ones_are_decoded(marked):
    queries, keys = [1, 3, 40, 1, 2, 1, 30], [300, 1500, 200, 2, 2500, 130, 30]
    bounds = [torch.tensor([0, *n]).cumsum(0) for n in (queries, keys)]
    pattern = Ranges.packed(bounds[0], 80, cu_seqlens_k=bounds[1], right=0)
    inputs = oracle.inputs(80, 4700, batch=2, heads=4, key_heads=2)
    options = {"global_mask": (torch.arange(4700) % 1550 == 0).repeat(2, 1)} if marked else {}
    with mock.patch.object(decode, "forward", wraps=decode.forward) as forward:
        oracle.check(*inputs, pattern, backward=False, sinks=torch.ones(4), **options)
    assert forward.call_args_list[0].args[0]["lines"][0].tolist() == [
        [0, 1],
        [1, 4],
        [45, 47],
        [47, 48],
    ]


def test_a_ragged_step_converts_only_the_keys_in_reach():
    inputs, offsets = oracle.inputs(1, 5000, batch=2), torch.tensor([3000, 3010])
    options = {"q_offset": offsets, "bias": longattn.Alibi(torch.ones(2) / 8)}
    expected = longattn.attention(*(x.bfloat16() for x in inputs), Window(9, 0, 3), **options)
    with torch.autocast("cpu"), mock.patch.object(tiled, "forward", wraps=tiled.forward) as forward:
        torch.testing.assert_close(
            longattn.attention(*inputs, Window(9, 0, 3), **options), expected
        )
    assert forward.call_args.args[0]["key"].shape[2] == 38


@pytest.mark.parametrize("shape", [(), (1,)])
def test_one_offset_serves_the_batch(shape, device):
    inputs, offset = (
        oracle.inputs(3, 30, batch=2, device=device),
        torch.full(shape, 7, device=device),
    )
    results = [longattn.attention(*inputs, Window(4, 0), q_offset=x).cpu() for x in (offset, 7)]
    torch.testing.assert_close(*results)


def test_a_table_that_is_edited_is_read_again():
    inputs, stop = oracle.inputs(40), QUERY + 1
    pattern = Ranges(QUERY * 0, stop)
    longattn.attention(*inputs, pattern)
    stop.fill_(40)
    oracle.check(*inputs, pickle.loads(pickle.dumps(pattern)))
    expected = longattn.attention(*inputs, Window(None, None))
    torch.testing.assert_close(longattn.attention(*inputs, pattern), expected)


@pytest.mark.parametrize("heads", [1, 4])
def test_long_enough_to_be_split_into_jobs(heads, device):
    inputs = oracle.inputs(1500, heads=heads, key_heads=1, device=device)
    pattern = Ranges.first_and_window(4, 100, 1500, 1500)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern))


@pytest.mark.emulated
@pytest.mark.parametrize(
    "window", [Window(None, 0), Window(1100, 0), Window(9, 2, [1, 3, 3, 2])], ids=repr
)
def test_a_ragged_cache(window, device):
    query, key, value = oracle.inputs(2, 2300, batch=3, heads=4, key_heads=2, device=device)
    lengths = torch.tensor([2, 700, 2290])
    out = oracle.check(query, key, value, window, q_offset=lengths - 2, backward=False)[0]
    if window.right == 0:
        for n, length in enumerate(lengths.tolist()):
            cache = (x[n : n + 1, :, :length] for x in (key, value))
            alone = longattn.attention(query[n : n + 1], *cache, window)
            torch.testing.assert_close(out[n : n + 1].cpu(), alone.cpu())


@pytest.mark.emulated
def test_offsets_far_outside_the_keys(device):
    inputs, huge = oracle.inputs(5, 20, batch=2, device=device), torch.iinfo(torch.int64)
    offsets, marked = torch.tensor([huge.min, huge.max], device=device), inputs[1][:, 0, :, 0] > 9
    out = longattn.attention(*inputs, Window(3, 3, 2), q_offset=offsets, global_mask=marked)
    assert not out.any()


@pytest.mark.parametrize(
    ("error", "words", "make"),
    [
        (ValueError, "batch or heads", lambda: Ranges(QUERY[None], QUERY[None])),
        (ValueError, r"use \[:, None\]", lambda: Ranges(KEY, KEY)),
        (TypeError, "stop must hold integers", lambda: Ranges(QUERY, QUERY.float())),
        (ValueError, "one shape", lambda: Ranges(QUERY, QUERY.repeat(1, 2))),
        (ValueError, "needs 40 rows", lambda: Ranges(QUERY[1:], QUERY[1:])),
        (ValueError, "divide the 2 query heads", lambda: Ranges(*[QUERY.expand(1, 3, 40, 1)] * 2)),
        (ValueError, "batch of 1 or 1", lambda: Ranges(*[QUERY.expand(2, 1, 40, 1)] * 2)),
        (ValueError, "inputs' device", lambda: Ranges(QUERY, QUERY).to("meta")),
        (ValueError, "at most 2147483647", lambda: Ranges(*[QUERY.expand(40, 2**26)] * 2)),
        (ValueError, "size must be at least 1", lambda: Ranges.chunks(0, 40, 40)),
        (ValueError, "must not decrease", lambda: Ranges.packed(torch.tensor([25, 15]), 40)),
        (TypeError, "cu_seqlens must hold integers", lambda: Ranges.packed(KEY.float(), 40)),
    ],
)
def test_bad_tables(error, words, make):
    with pytest.raises(error, match=words):
        longattn.attention(*oracle.inputs(40), make())


@pytest.mark.parametrize(
    ("error", "offsets"), [(ValueError, KEY), (ValueError, KEY[None]), (TypeError, torch.ones(1))]
)
def test_bad_offsets(error, offsets):
    with pytest.raises(error, match="A tensor q_offset must"):
        longattn.attention(*oracle.inputs(40), Window(1, 1), q_offset=offsets)
