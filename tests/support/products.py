"""Dense float64 oracles for the slot products, and checks that the product tests share."""

import pytest
import torch

from longattn import runtime

DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
#: Where each kernel takes its result.
_RESULT = {"band": 2, "table": 2, "block_product": 5, "block_outer_product": 4}


def band_table(length, heads, w, d, autoregressive=False):
    """Return the key of each slot as (length, heads, slots), with -1 beyond the ends."""
    offsets = torch.arange(-w, 1 if autoregressive else w + 1)
    dilation = torch.as_tensor(d).cpu().expand(heads)
    keys = torch.arange(length)[:, None, None] + dilation[:, None] * offsets
    return keys.where((keys >= 0) & (keys < length), -1)


def dense_product(t1, t2, table, is_sum, padding=0):
    """Go through the full (length, length) matrix. `table` is (length, heads or 1, slots)."""
    batch, length, heads, size = t2.shape
    table = table.cpu().long().expand(batch, length, heads, -1)
    empty, keys = table < 0, table.clamp(min=0)
    if not is_sum:
        scores = torch.einsum("bihc,bjhc->bihj", t1, t2).gather(3, keys)
        return scores.masked_fill(empty, padding * size)
    matrix = t1.new_zeros(batch, length, heads, length).scatter_add(3, keys, t1.where(~empty, 0))
    added = t1.new_zeros(empty.shape).masked_fill(empty, padding).sum(3, keepdim=True)
    return torch.einsum("bihj,bjhc->bihc", matrix, t2) + added


def random(*shape, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def assert_matches(function, oracle, *inputs):
    """Compare the result and every gradient with the oracle's on float64 copies of the inputs."""
    ours = [tensor.detach().requires_grad_() for tensor in inputs]
    exact = [tensor.detach().cpu().double().requires_grad_() for tensor in inputs]
    out, expected = function(*ours), oracle(*exact)
    assert (out.dtype, out.device) == (inputs[0].dtype, inputs[0].device)
    assert_close(out, expected)
    seed = random(*out.shape, dtype=out.dtype, device=out.device, seed=99)
    wanted = torch.autograd.grad(expected, exact, seed.cpu().double())
    for got, want in zip(torch.autograd.grad(out, ours, seed), wanted, strict=True):
        assert_close(got, want)


def assert_close(got, expected):
    """Allow one rounding to the dtype, and the error of a sum in float32 or float64."""
    finite = expected.detach().nan_to_num(0, 0, 0).abs()
    scale = finite.where(finite < 1e6, 0).max().item() if finite.numel() else 0
    summed = torch.float64 if got.dtype == torch.float64 else torch.float32
    torch.testing.assert_close(
        got.detach().cpu().double(),
        expected.detach(),
        rtol=torch.finfo(got.dtype).eps,
        atol=16 * torch.finfo(summed).eps * max(scale, 1),
        equal_nan=True,
    )


def _misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _after_a_row(tensor):
    return torch.cat([tensor[:1], tensor])[1:]


#: Other ways to hold the same values.
LAYOUTS = {
    "transposed": lambda tensor: tensor.transpose(0, -2).contiguous().transpose(0, -2),
    "strided channels": lambda tensor: tensor.mT.contiguous().mT,
    "every other": lambda tensor: torch.stack([tensor, tensor * torch.nan], -1)[..., 0],
    "misaligned": _misaligned,
    "offset": _after_a_row,
    "lazily negated": lambda tensor: (-tensor)._neg_view(),
}


@pytest.fixture(autouse=True)
def launches(monkeypatch, device):
    """Fill every result with NaN before its kernel runs, and list the kernels that finished."""
    finished, find = [], runtime.kernel

    def kernel(name, *where):
        def launch(*arguments):
            for prefix, position in _RESULT.items():
                if name.startswith(prefix):
                    arguments[position].fill_(torch.nan)
            find(name, *where)(*arguments)
            finished.append(name)

        return launch

    monkeypatch.setattr(runtime, "kernel", kernel)
    return finished
