"""The three kinds of bias, and their gradients."""

import math
from unittest import mock

import pytest
import torch
from support import oracle

import longattn
from longattn import Alibi, Graph, RelativeBias, Window
from longattn.ops._backends.cuda import _tensors


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(3))


def biases(length):
    return {
        "slopes": Alibi(random(4).abs() / 16),
        "slopes by sample": Alibi(random(2, 4) / 64),
        "short table": RelativeBias(random(4, 21), 15),
        "long table": RelativeBias(random(4, 2 * length), length),
        "one entry": RelativeBias(random(4, 1), -3),
        "pairs": random(2, 4, length, length),
        "transposed": random(length, length, 4).permute(2, 0, 1),
        "half": random(4, length, length).bfloat16(),
        "half, transposed": random(length, length).half().T,
        "by key": random(2, 1, 1, length),
        "by query": random(length, 1),
        "scalar": random(),
    }


def patterns(length):
    steps = torch.arange(length)[:, None]
    return {"band": Window(37, 20), "list": Graph((steps * 7 + torch.arange(20) * 3) % length)}


@pytest.mark.parametrize("pattern", patterns(2))
@pytest.mark.parametrize("name", biases(1))
def test_every_kind_on_every_target(name, pattern, cpu_target):
    dtype = torch.bfloat16 if cpu_target.endswith("bf16") else torch.float32
    inputs = oracle.inputs(90, batch=2, heads=4, key_heads=2, dtype=dtype)
    oracle.check(*inputs, patterns(90)[pattern], bias=biases(90)[name], softcap=4.0)


@pytest.mark.emulated
@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("pattern", patterns(2))
@pytest.mark.parametrize(
    "name", ["slopes by sample", "short table", "half", "half, transposed", "by key"]
)
def test_with_global_tokens_and_dropout(name, pattern, dtype, device):
    inputs = oracle.inputs(70, batch=2, heads=4, key_heads=2, dtype=dtype, device=device)
    options = {"global_mask": random(2, 70) > 1.8, "dropout_p": 0.2, "bias": biases(70)[name]}
    oracle.check(*inputs, patterns(70)[pattern], **options)


@pytest.mark.parametrize("pattern", patterns(2))
@pytest.mark.parametrize("name", ["slopes", "short table", "long table", "by key"])
def test_gradients_have_the_same_bits_at_any_thread_count(name, pattern):
    inputs, bias = oracle.inputs(700, batch=2, heads=4, key_heads=1), biases(700)[name]
    oracle.assert_repeatable(lambda: oracle.check(*inputs, patterns(700)[pattern], bias=bias))


@pytest.mark.emulated
@pytest.mark.parametrize("pattern", patterns(2))
def test_a_gradient_that_is_taken_in_waves(pattern, device):
    inputs, bias = oracle.inputs(90, heads=4, device=device), biases(90)["long table"]
    with mock.patch.multiple(_tensors, _BIAS_CELLS_PER_QUERY=40, _LEAST_BIAS_CELLS=0):
        oracle.check(*inputs, patterns(90)[pattern], bias=bias)


@pytest.mark.emulated
@pytest.mark.parametrize("queries", [3, 70])
@pytest.mark.parametrize("pattern", patterns(2))
def test_only_visible_entries_count_and_minus_infinity_hides(pattern, queries, device):
    inputs = oracle.inputs(queries, 70, device=device)
    pattern = (
        Graph.from_dense(patterns(70)["list"].to_dense(70, 70)[:queries])
        if pattern == "list"
        else Window(9, 2)
    )
    bias = random(queries, 70).masked_fill(random(70) > 0.5, -math.inf)
    bias[1] = -math.inf
    expected = oracle.check(*inputs, pattern, bias=bias)
    assert not expected[0][:, :, 1].any()
    spoiled = bias.masked_fill(~pattern.to_dense(queries, 70), math.nan)
    assert all(map(torch.equal, oracle.check(*inputs, pattern, bias=spoiled), expected))


@pytest.mark.parametrize("window", [Window(None, 0), Window(40, 0)], ids=repr)
def test_a_table_as_long_as_the_sequence_takes_linear_memory(window):
    def largest(length):
        leaves = [x.requires_grad_() for x in (*oracle.inputs(length, heads=1), random(1, length))]
        with torch.profiler.profile(profile_memory=True) as profile:
            bias = RelativeBias(leaves[3], length - 1)
            longattn.attention(*leaves[:3], window, bias=bias).sum().backward()
        return max(event.self_cpu_memory_usage for event in profile.events())

    assert largest(8192) < 8192 * 64 * 4


def test_biases_and_masks_are_stored_under_their_public_names(tmp_path):
    real, inputs = torch.arange(9)[None] % 4 > 0, oracle.inputs(9)
    for options in (
        {"bias": Alibi(random(2)), "masks": longattn.Masks(real, ~real)},
        {"bias": RelativeBias(random(2, 5), 1)},
    ):
        torch.save(options, tmp_path / "options.pt")
        assert b"longattn." not in (tmp_path / "options.pt").read_bytes()
        calls = options, torch.load(tmp_path / "options.pt")
        assert torch.equal(*(longattn.attention(*inputs, Window(2, 2), **x) for x in calls))


@pytest.mark.parametrize(
    ("error", "words", "make"),
    [
        (ValueError, "must broadcast", lambda: random(3, 9, 9)),
        (ValueError, "must broadcast", lambda: random(1, 1, 1, 9, 9)),
        (TypeError, "For a bool mask", lambda: random(9, 9) > 0),
        (TypeError, "an Alibi or a RelativeBias", lambda: [0.0]),
        (ValueError, "inputs' device", lambda: random(9, 9).to("meta")),
        (ValueError, r"\(heads,\) or \(batch, heads\)", lambda: Alibi(random(3))),
        (TypeError, "must be a torch.Tensor", lambda: Alibi([1.0, 2.0])),
        (ValueError, r"here \(2, 2\)", lambda: RelativeBias(random(32, 2), 0)),
        (ValueError, "n from 1", lambda: RelativeBias(random(2, 0), 0)),
        (ValueError, "origin must be within", lambda: RelativeBias(random(2, 3), 2**40)),
    ],
)
def test_bad_biases(error, words, make):
    with pytest.raises(error, match=words):
        longattn.attention(*oracle.inputs(9), Window(2, 2), bias=make())
