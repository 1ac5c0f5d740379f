"""Joins the results of attention over disjoint sets of keys."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from longattn import _checks


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the output and the log-sum-exp of attention over the keys of all parts.

    Args:
        outs: Each part's output, (..., size). The parts share no key.
        lses: Each part's log-sum-exp, (...), as `return_lse=True` gives it. A part with -inf saw
            no key, and whatever its output holds has no effect.

    It is differentiable in both, and sums in float32 at least.

    >>> out, lse = merge([torch.zeros(1, 2), torch.ones(1, 2)], [torch.zeros(1), torch.zeros(1)])
    >>> out.tolist()
    [[0.5, 0.5]]
    """
    _check(outs, lses)
    dtype = torch.promote_types(outs[0].dtype, torch.float32)
    lses = [lse.to(dtype) for lse in lses]
    top = functools.reduce(torch.maximum, lses).detach()
    blind, infinite = top == -math.inf, top.isinf()
    # Weights are divided by their total, and not by exp(lse), whose rounding grows with it.
    weights = [(lse.where(~infinite, 0) - top.where(~infinite, 0)).exp() for lse in lses]
    weights = [x.where(~infinite, lse == math.inf) for x, lse in zip(weights, lses, strict=True)]
    total = functools.reduce(torch.add, weights).masked_fill(blind, 1)
    terms = (
        (weight / total)[..., None] * out.masked_fill((lse == -math.inf)[..., None], 0)
        for weight, out, lse in zip(weights, outs, lses, strict=True)
    )
    return functools.reduce(torch.add, terms).to(outs[0].dtype), top + total.log()


def _check(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or not len(outs):
        raise ValueError(
            f"merge takes one log-sum-exp for each of one or more outputs, got {len(outs)} outputs "
            f"and {len(lses)} of those. Pass both as lists."
        )
    for n, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        _checks.dense(f"outs[{n}]", out)
        _checks.companion(f"outs[{n}]", out, outs[0], "that of outs[0]", tuple(outs[0].shape))
        _checks.companion(f"lses[{n}]", lse, out, "outs[0].shape[:-1]", tuple(out.shape[:-1]))
        if out.dtype != outs[0].dtype or not out.is_floating_point():
            raise TypeError(
                f"outs must have one floating-point dtype, got {outs[0].dtype} and {out.dtype}. "
                "Convert them with .to()."
            )
