"""The NATTEN functions, against dense attention whose windows are found token by token."""

import itertools
import pickle

import pytest
import torch

from longattn.compat.natten import na1d, na2d, na3d


def neighbours(i, length, kernel, stride, dilation, causal):
    group = list(range(i % dilation, length, dilation))
    own = group.index(i)
    sharing = range(own - own % stride, own - own % stride + stride)
    if causal:
        leader = min(sharing[-1], len(group) - 1)
        return group[max(leader - kernel + 1, 0) : own + 1]
    leader = min(sharing[stride // 2], len(group) - 1)
    first = min(range(len(group) - kernel + 1), key=lambda x: abs(x + kernel // 2 - leader))
    return group[first : first + kernel]


def dense(query, key, value, settings, scale, more=()):
    grid = query.shape[1:-2]
    axes = list(zip(grid, *settings, strict=True))
    mask = torch.zeros(*grid, *grid, dtype=torch.bool)
    for token in itertools.product(*map(range, grid)):
        seen = (torch.tensor(neighbours(i, *axis)) for i, axis in zip(token, axes, strict=True))
        mask[token][torch.meshgrid(*seen, indexing="ij")] = True
    mask = mask.view(grid.numel(), -1)
    query, key, value = (x.flatten(1, -3) for x in (query, key, value))
    if more:
        key, value = torch.cat([key, more[0]], 1), torch.cat([value, more[1]], 1)
        mask = torch.nn.functional.pad(mask, (0, more[0].shape[1]), value=True)
    key, value = (x.repeat_interleave(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key).mul(scale).masked_fill(~mask, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), value)
    return out.unflatten(1, grid), scores.logsumexp(3).transpose(1, 2).unflatten(1, grid)


@pytest.mark.parametrize("additional", [None, 0, 3])
@pytest.mark.parametrize(
    ("function", "grid", "settings"),
    [
        (na1d, (23,), ((4,), (3,), (2,), (False,))),
        (na2d, (7, 9), ((3, 4), (1, 2), (2, 1), (False, True))),
        (na3d, (4, 3, 5), ((2, 3, 3), (2, 1, 1), (1, 1, 1), (True, False, False))),
    ],
)
def test_results_and_gradients(device, function, grid, settings, additional):
    torch.manual_seed(0)
    shapes = [(*grid, 4, 16), (*grid, 2, 16), (*grid, 2, 8)]
    shapes += [] if additional is None else [(additional, 2, 16), (additional, 2, 8)]
    exact = [torch.randn(2, *shape).double().requires_grad_() for shape in shapes]
    own = [x.detach().float().to(device).requires_grad_() for x in exact]
    got = function(*own[:3], *settings, 0.3, *own[3:], return_lse=True)
    wanted = dense(*exact[:3], settings, 0.3, exact[3:])
    assert got[0].is_contiguous()
    slopes = [torch.randn_like(x) for x in wanted]
    got += torch.autograd.grad(got, own, [x.float().to(device) for x in slopes])
    wanted += torch.autograd.grad(wanted, exact, slopes)
    torch.testing.assert_close([x.cpu().double() for x in got], wanted, atol=2e-5, rtol=2e-5)


def test_defaults_and_tuning_keywords():
    x = torch.randn(1, 5, 6, 2, 16, generator=torch.Generator().manual_seed(0))
    wanted, _ = dense(x, x, x, ((3, 3), (1, 1), (1, 1), (False, False)), 0.25)
    got = na2d(x, x, x, 3, backend="cutlass-fna", q_tile_shape=(8, 8), torch_compile=False)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-5)
    compiled = torch.compile(na2d, fullgraph=True, backend="eager")
    assert torch.equal(compiled(x, x, x, 3), got)
    assert pickle.loads(pickle.dumps(na2d)) is na2d


def test_bad_input_is_named():
    x = torch.zeros(1, 4, 6, 2, 8)
    with pytest.raises(TypeError, match="'rpb'"):
        na2d(x, x, x, 3, rpb=x)
    with pytest.raises(ValueError, match=r"na3d takes \(batch, X, Y, Z"):
        na3d(x, x, x, 3)
    with pytest.raises(ValueError, match="one batch and grid"):
        na2d(x, x.transpose(1, 2), x, 3)
    with pytest.raises(ValueError, match="Pass both"):
        na2d(x, x, x, 3, additional_keys=x[:, 0])
    with pytest.raises(ValueError, match="additional_values must have shape"):
        na2d(x, x, x, 3, additional_keys=x[:, 0], additional_values=x[:, 0, :2])
