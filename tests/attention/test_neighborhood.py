"""`Neighborhood` against NATTEN's definition, one coordinate at a time."""

import itertools
import math
import pickle

import pytest
import torch
from support import oracle

import longattn
from longattn import Neighborhood


def seen(i, length, kernel, stride, dilation, causal):
    own = list(range(i % dilation, length, dilation))
    group = own[own.index(i) // stride * stride :][:stride]
    if causal:
        return [j for j in own[: own.index(group[-1]) + 1][-kernel:] if j <= i]
    centre = own.index(group[min(stride // 2, len(group) - 1)])
    return own[max(min(centre - kernel // 2, len(own) - kernel), 0) :][:kernel]


def test_every_small_axis():
    for axis in itertools.product(
        range(1, 12), range(1, 7), range(1, 5), range(1, 4), (False, True)
    ):
        length, kernel, stride, dilation, _ = axis
        if stride <= kernel and kernel * dilation <= length:
            expected = [[j in seen(i, *axis) for j in range(length)] for i in range(length)]
            assert Neighborhood(*axis).to_dense(length, length).tolist() == expected, axis


def test_a_key_must_pass_on_every_axis():
    axes = (4, 2, 1, 2, True), (5, 3, 2, 1, False), (3, 2, 1, 1, False)
    cells = list(itertools.product(*(range(axis[0]) for axis in axes)))
    expected = [
        [all(j in seen(i, *axis) for i, j, axis in zip(a, b, axes, strict=True)) for b in cells]
        for a in cells
    ]
    assert Neighborhood(*zip(*axes, strict=True)).to_dense(60, 60).tolist() == expected


@pytest.mark.emulated
@pytest.mark.parametrize(
    "pattern",
    [
        Neighborhood(200, 20, 3, 2),
        Neighborhood((20, 19), 7),
        Neighborhood((13, 1, 18), (4, 1, 5), (2, 1, 5), (3, 1, 1), (False, False, True)),
        Neighborhood((5, 9, 10), (3, 4, 3), dilation=(1, 1, 3), causal=(True, False, False)),
    ],
    ids=repr,
)
def test_attention(pattern, device):
    inputs = oracle.inputs(math.prod(pattern.grid), key_heads=1, dtype=torch.float16, device=device)
    assert pickle.loads(pickle.dumps(pattern)) == pattern
    oracle.check(*inputs, pattern)


@pytest.mark.parametrize("grid", [(200, 9), (9, 200)], ids=str)
def test_strips_that_span_several_tasks(grid):
    inputs = oracle.inputs(1800, heads=1)
    oracle.assert_repeatable(lambda: oracle.check(*inputs, Neighborhood(grid, 5)))


@pytest.mark.parametrize(
    ("words", "arguments"),
    [
        ("1 to 3 axes", ((2, 2, 2, 2), 1)),
        ("one per axis, 2", ((4, 4), (3, 3, 3))),
        ("kernel 3, stride 4", ((4, 4), 3, 4)),
        ("dilation 2 on axis 1", ((8, 2), 2, 1, 2)),
        ("takes 20 queries and keys, got 16", ((4, 5), 3)),
        ("tokens at most", ((2**15, 2**15), 3)),
    ],
)
def test_bad_arguments(words, arguments):
    with pytest.raises(ValueError, match=words):
        longattn.attention(*oracle.inputs(16), Neighborhood(*arguments))
