"""Seeded random calls of every CPU kernel family, each with its own dense reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import calls, oracle, products

import longattn
from longattn._spec.signatures.attention import DECODE_SPLIT
from longattn.compat.longformer import diagonaled_mm
from longattn.compat.pyraformer import graph_mm


@dataclass
class Workload:
    """`function` and `reference` take the inputs and return a tensor or a tuple of them."""

    function: Callable
    reference: Callable
    inputs: list
    seeds: list  # The gradients of the results. With none, there is no backward pass.

    def run(self):
        """Return the results and the inputs' gradients."""
        return self._differentiate(self.function, self.inputs)

    def check(self):
        with oracle.poisoned():
            ours = self.run()
        exact = self._differentiate(self.reference, [x.double() for x in self.inputs])
        plain = self._differentiate(self.reference, self.inputs)
        for index, results in enumerate(zip(ours, exact, plain, strict=True)):
            if (dtype := self.inputs[0].dtype) == torch.float64:
                torch.testing.assert_close(results[0], results[1], atol=1e-10, rtol=1e-10)
            else:
                oracle.assert_close(f"result {index}", *results, dtype)

    def _differentiate(self, function, inputs):
        leaves = [x.detach().requires_grad_(bool(self.seeds)) for x in inputs]
        results = function(*leaves)
        results = results if isinstance(results, tuple) else (results,)
        if not self.seeds:
            return list(results)
        seeds = [seed.to(result.dtype) for seed, result in zip(self.seeds, results, strict=True)]
        return [*(x.detach() for x in results), *torch.autograd.grad(results, leaves, seeds)]


def _attention(make_pattern, draw, longest, dropout, decoding=False):
    batch, key_heads, group = draw.randint(1, 2), draw.randint(1, 2), draw.choice([1, 1, 2, 3])
    keys, heads = draw.size(longest), key_heads * group
    queries = draw.choice([keys, keys, keys, 1, draw.size(longest)])
    size = draw.size(draw.choice([20, 70, 256, 576]))
    value_size = draw.choice([size, draw.size(draw.choice([256, 576]))])
    if decoding:  # One row to a key head or several, and at times enough keys to be split.
        batch, keys = 1, keys + draw.choice([0, 0, DECODE_SPLIT])
        queries, heads = (1, key_heads) if draw.chance(0.5) else (draw.size(16), heads)
    pattern, shape = make_pattern(draw, (batch, heads, queries, keys))
    (_, _, queries, keys), options = shape, calls.options(draw, shape)
    # Fused attention subtracts grad_out . out from grad_out . value. Where a query has one key
    # they cancel, and leave a rounding error of their own size. This keeps that size near 1.
    std = value_size**-0.25
    bias = calls.bias(draw, shape) if draw.chance(0.3) else None
    more = {} if bias is None else {"bias": oracle.bias_tensor(bias)}
    more |= {"sinks": draw.tensor(heads)} if draw.chance(0.2) else {}
    inputs = [
        draw.tensor(batch, heads, queries, size),
        draw.tensor(batch, key_heads, keys, size),
        draw.tensor(batch, key_heads, keys, value_size, std=std),
        *more.values(),
    ]
    if decoding:
        inputs[1:3] = (x if x.stride(3) == 1 else x.contiguous() for x in inputs[1:3])
    p = 0.25 if dropout and draw.chance(0.3) else 0.0

    def keywords(tensors):
        found = dict(zip(more, tensors, strict=True))
        return (
            options
            | found
            | ({} if bias is None else {"bias": oracle.with_tensor(bias, found["bias"])})
        )

    def function(*x):
        if p:
            torch.manual_seed(0)
        return longattn.attention(*x[:3], pattern, dropout_p=p, return_lse=True, **keywords(x[3:]))

    def reference(*x):
        seed = torch.randint(2**63 - 1, (1,), generator=torch.Generator().manual_seed(0)).item()
        factors = oracle.dropout_factors(seed, shape, p) if p else None
        return oracle.attention(*x[:3], pattern, dropout=factors, **keywords(x[3:]))

    seeds = [
        draw.tensor(*shape[:3], value_size, std=std),
        draw.tensor(*shape[:3], dtype=torch.float32),
    ]
    return Workload(function, reference, inputs, [] if decoding else seeds)


def _slot_product(draw, product, table):
    """`table` gives the rows of t2 as (length, heads, slots)."""
    length, heads, slots = table.shape
    batch, size, is_sum = draw.randint(1, 2), draw.size(draw.choice([20, 130])), draw.chance(0.5)
    widths = (slots, size, size) if is_sum else (size, size, slots)
    t1, t2, seed = (draw.tensor(batch, length, heads, width) for width in widths)
    return Workload(
        functools.partial(product, is_t1_diagonaled=is_sum),
        functools.partial(products.dense_product, table=table, is_sum=is_sum),
        [t1, t2],
        [seed],
    )


def _band(draw, longest, dropout):
    length, heads = draw.size(longest), draw.randint(1, 3)
    d = draw.integers(1, draw.choice([2, 6, 200]), heads)
    band = {"w": draw.size(70) - 1, "d": d, "autoregressive": draw.chance(0.3)}
    table = products.band_table(length, heads, **band)
    return _slot_product(draw, functools.partial(diagonaled_mm, **band), table)


def _table(draw, longest, dropout):
    length = draw.size(longest)
    table = draw.integers(-1 - length // 4, length, length, draw.size(40))
    table[-1, -1] = length - 1
    product = functools.partial(graph_mm, q_k_mask=table)
    return _slot_product(draw, product, table[:, None].expand(-1, draw.randint(1, 3), -1))


def _linear(draw, longest, dropout):
    height, width = (draw.size(33) for _ in range(2))
    layout = draw.mask(draw.uniform(0.1, 1), draw.randint(1, 6), draw.randint(1, 6))
    layout[-1, -1] = True
    indices = F.pad(layout.sum(1).cumsum(0), (1, 0)), layout.nonzero()[:, 1].contiguous()
    rows = draw.size(draw.choice([9, longest]))
    shape = layout.shape[0] * height, layout.shape[1] * width

    def function(x, blocks, bias=None):
        stored = torch.zeros(blocks.shape, dtype=blocks.dtype)
        weight = torch.sparse_bsr_tensor(*indices, stored, shape, check_invariants=True)
        parameters = {"blocks": blocks} | ({} if bias is None else {"bias": bias})
        return torch.func.functional_call(longattn.BlockSparseLinear(weight, bias), parameters, x)

    def reference(x, blocks, bias=None):
        weight = blocks.new_zeros(*layout.shape, height, width).index_put((layout,), blocks)
        return F.linear(x, weight.transpose(1, 2).reshape(shape), bias)

    inputs = [draw.tensor(rows, shape[1]), draw.tensor(int(layout.sum()), height, width)]
    inputs += [draw.tensor(shape[0])] if draw.chance(0.5) else []
    return Workload(function, reference, inputs, [draw.tensor(rows, shape[0])])


_PRODUCT_DTYPES = [*oracle.DTYPES, torch.float64]
#: Each family's maker and dtypes.
FAMILIES = {
    **{
        name: (functools.partial(_attention, make), oracle.DTYPES)
        for name, make in calls.PATTERNS.items()
    },
    "decode": (functools.partial(_attention, calls.banded, decoding=True), oracle.DTYPES),
    "band": (_band, _PRODUCT_DTYPES),
    "table": (_table, _PRODUCT_DTYPES),
    "linear": (_linear, _PRODUCT_DTYPES),
}


def make(family, seed, *, longest=300, dropout=True):
    """Consecutive seeds go round the family's dtypes. Dropout uses torch's global seed."""
    maker, dtypes = FAMILIES[family]
    return maker(calls.Draw(f"{family} {seed}", dtypes[seed % len(dtypes)]), longest, dropout)


def run_case(case):
    """Run (family, seed). Worker processes can import this, unlike a function in a test file."""
    return make(*case, dropout=False).run()
