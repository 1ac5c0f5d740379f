"""`merge` equals one call over all the keys."""

import math

import pytest
import torch
from support import oracle

import longattn
from longattn import Window


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
def test_parts_give_the_whole(dtype, device):
    def in_parts(query, key, value):
        parts = [
            longattn.attention(
                query,
                key[:, :, a:b],
                value[:, :, a:b],
                Window(9, 0),
                q_offset=-5 - a,
                return_lse=True,
            )
            for a, b in ((0, 7), (7, 7), (7, 30))
        ]
        return longattn.merge(*zip(*parts, strict=True))

    def results(function, tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        out, lse = function(*leaves)
        seeds = oracle.inputs(30)[0].to(out), torch.ones_like(lse)
        return out, lse, *torch.autograd.grad((out, lse), leaves, seeds)

    def whole(*tensors):
        return oracle.attention(*tensors, Window(9, 0), q_offset=-5)

    inputs = oracle.inputs(30, dtype=dtype)
    ours, plain = results(in_parts, [x.to(device) for x in inputs]), results(whole, inputs)
    for each in zip(ours, results(whole, [x.double() for x in inputs]), plain, strict=True):
        oracle.assert_close("a result", *each, dtype)


def test_weights_sum_to_one_at_any_size_of_score():
    lses = [torch.tensor([80_000.0, -3e38]), torch.tensor([80_000.5, -3e38])]
    out, _ = longattn.merge([torch.ones(2, 3)] * 2, lses)
    torch.testing.assert_close(out, torch.ones(2, 3), rtol=0, atol=1.2e-7)


def test_an_infinite_part_takes_all_and_a_blind_one_nothing():
    outs = torch.tensor(
        [[[math.nan], [2.0], [math.nan]], [[3.0], [0.0], [math.nan]]], requires_grad=True
    )
    lses = torch.tensor([[-math.inf, 1, -math.inf], [5, math.inf, -math.inf]], requires_grad=True)
    out, lse = longattn.merge(outs, lses)
    assert out.tolist() == [[3], [0], [0]] and lse.tolist() == [5, math.inf, -math.inf]
    grads = torch.autograd.grad((out, lse), (outs, lses), (torch.ones(3, 1), torch.ones(3)))
    assert grads[1].tolist() == [[0, 0, 0], [1, 0, 0]] and grads[0].isfinite().all()


@pytest.mark.parametrize(
    ("words", "outs", "lses"),
    [
        ("one or more", [], []),
        ("one log-sum-exp for each", [torch.ones(2, 3)], []),
        (r"lses\[0\] must have shape", [torch.ones(2, 3)], [torch.ones(3)]),
        (r"outs\[1\] must have shape", [torch.ones(2, 3), torch.ones(2, 1)], [torch.ones(2)] * 2),
    ],
)
def test_bad_parts(words, outs, lses):
    with pytest.raises(ValueError, match=words):
        longattn.merge(outs, lses)
