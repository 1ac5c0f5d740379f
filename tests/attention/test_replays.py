"""On any device, a replayed pass gives the bits of a first call."""

from unittest import mock

import pytest
import torch
from support import oracle

import longattn
from longattn import BlockSparse, Graph, Window
from longattn.ops._call import Call

PATTERNS = {
    "window": lambda: Window(7, 3),
    "dilations within a group": lambda: Window(7, 3, [1, 2]),
    "blocks": lambda: BlockSparse(torch.ones(2, 2).tril().bool(), 35),
    "graph": lambda: Graph(torch.arange(140).view(70, 2) % 70),
}


def misaligned(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)


def step(pattern, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors[:3]]
    with oracle.poisoned():
        out = longattn.attention(*leaves, pattern)
        return out, *torch.autograd.grad(out, leaves, tensors[3])


def as_first(pattern, run):
    with mock.patch.object(pattern, "_plans", {}):
        return run()


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [16, 12])
@pytest.mark.parametrize("name", PATTERNS)
def test_new_values_at_any_address(name, size, dtype, device):
    pattern = PATTERNS[name]()
    for seed, moved in enumerate([None] * 4 + [0, 1, 1, 1, 2, 3, None]):
        tensors = oracle.inputs(70, key_heads=1, size=size, dtype=dtype, device=device, seed=seed)
        tensors.append(tensors[0].cos())
        if moved is not None:
            tensors[moved] = misaligned(tensors[moved])
        expected = as_first(pattern, lambda tensors=tensors: step(pattern, tensors))
        assert all(map(torch.equal, step(pattern, tensors), expected)), seed


def test_one_tensor_in_three_roles_and_then_three(device):
    window, inputs = Window(7, 3), oracle.inputs(20, device=device)
    for _ in range(4):
        longattn.attention(*[inputs[0]] * 3, window)
    oracle.check(*inputs, window, backward=False)


def test_a_cache_that_grows_and_changes_its_strides(device):
    window = Window(None, 0)
    query, key, value = oracle.inputs(1, 400, key_heads=1, dtype=torch.float16, device=device)
    odd = torch.cat([key, key[..., :1]], 3)[..., :16]
    for keys in (*range(250, 260), *range(380, 390)):
        for each in key, key, odd:
            inputs = query, each[:, :, :keys], value[:, :, :keys]
            expected = as_first(window, lambda inputs=inputs: longattn.attention(*inputs, window))
            assert torch.equal(longattn.attention(*inputs, window), expected), keys


@pytest.mark.parametrize("name", ["window", "blocks", "graph", "decoding"])
def test_repeated_calls_skip_the_launch_code(name, device):
    decodes = name == "decoding"
    pattern = Window(None, 0) if decodes else PATTERNS[name]()
    tensors = oracle.inputs(*((1, 1100) if decodes else (70,)), device=device)

    def call():
        return (
            [longattn.attention(*tensors, pattern)]
            if decodes
            else step(pattern, [*tensors, tensors[0]])
        )

    expected = [call() for _ in range(3)][0]  # noqa: RUF015
    with mock.patch.object(Call, "_arguments", None):
        assert all(map(torch.equal, call(), expected))
