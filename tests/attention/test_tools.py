"""`attention` under tools that record its operator: tracers, compilers and `FlopCounterMode`."""

import pytest
import torch
from support import oracle, torchscript
from torch.utils.flop_counter import FlopCounterMode

import longattn
from longattn import BlockSparse, Graph, Window

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")


def with_masks(queries, keys, batch=1):
    tokens = torch.randint(4, (batch, keys), generator=torch.Generator().manual_seed(keys))
    return (*oracle.inputs(queries, keys, batch=batch), tokens)


def masked(query, key, value, tokens):
    options = {"key_mask": tokens > 0, "global_mask": tokens == 1, "segment_ids": tokens % 2}
    return longattn.attention(query, key, value, Window(5, 3), **options)


@pytest.mark.parametrize("sizes", [(1, 60), (7, 7), (30, 90, 2)], ids=str)
def test_a_trace_serves_other_sizes(sizes):
    traced, inputs = torchscript.trace(masked, with_masks(2, 40)), with_masks(*sizes)
    query = inputs[0].requires_grad_()
    ours, expected = traced(*inputs), masked(*inputs)
    assert torch.equal(ours, expected)
    assert torch.equal(*(torch.autograd.grad(x.sum(), query)[0] for x in (ours, expected)))


def test_a_trace_repeats_the_checks():
    traced, (query, key, value, tokens) = (
        torchscript.trace(masked, with_masks(2, 40)),
        with_masks(2, 9),
    )
    with pytest.raises(RuntimeError, match=r"key_mask must have shape \(batch, keys\)"):
        traced(query, key, value, tokens.repeat(1, 2))
    with pytest.raises(RuntimeError, match="key heads that divide"):
        traced(query[:, :1].expand(-1, 3, -1, -1), key, value, tokens)


@pytest.mark.parametrize("name", ["q_offset", "scale", "softcap"])
def test_a_trace_refuses_another_value_of_a_number_made_from_sizes(name):
    def attend(query, key, value):
        number = key.shape[2] - 5 if name == "q_offset" else key.shape[2] ** -0.5
        return longattn.attention(query, key, value, Window(5, 3), **{name: number})

    traced = torchscript.trace(attend, oracle.inputs(2, 40))
    inputs = oracle.inputs(2, 40, seed=1)
    torch.testing.assert_close(traced(*inputs), attend(*inputs))
    with pytest.raises(RuntimeError, match=f"torch.jit.trace fixed {name}"):
        traced(*oracle.inputs(2, 50))


@pytest.mark.parametrize(
    "pattern",
    [
        Window(5, 3),
        Window(None, 0),
        Window(4, None, [2, 7]),
        Graph(torch.arange(60).view(20, 3) % 30),
        BlockSparse(torch.rand(2, 3, generator=torch.Generator().manual_seed(0)) < 0.7, 10),
        BlockSparse(torch.rand(2, 2, 3, generator=torch.Generator().manual_seed(0)) < 0.7, 10),
    ],
    ids=repr,
)
@pytest.mark.parametrize("q_offset", [None, -9, 25])
def test_flops_count_the_pairs_of_the_pattern(pattern, q_offset):
    leaves = [x.requires_grad_() for x in oracle.inputs(20, 30, batch=3, value_size=5)]
    pairs = oracle.visible(pattern, (3, 2, 20, 30), q_offset=q_offset).sum()
    with FlopCounterMode(display=False) as forward:
        out = longattn.attention(*leaves, pattern, q_offset=q_offset)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    assert forward.get_total_flops() == 2 * pairs * (16 + 5)
    assert backward.get_total_flops() == 2 * pairs * (3 * 16 + 2 * 5)


def test_a_compiled_function_may_take_the_dilation_as_an_argument():
    def attend(step, *inputs):
        return longattn.attention(*inputs, Window(3, 3, step))

    compiled, inputs = torch.compile(attend, backend="eager", fullgraph=True), oracle.inputs(20)
    for step in 2, 3, 4:
        torch.testing.assert_close(compiled(step, *inputs), attend(step, *inputs))


class Windowed(torch.nn.Module):
    def forward(self, query, key, value):
        return longattn.attention(query, key, value, Window(200, 0))


@pytest.mark.parametrize("tool", ["vmap", "export"])
def test_a_call_that_did_not_know_of_its_backward_pass_rounds_as_one_that_did(tool):
    query, key, value = inputs = [x * 30 for x in oracle.inputs(1, 300)]
    if tool == "export":
        attend = torch.export.export(Windowed(), tuple(inputs)).module()
    else:
        attend = lambda *x: torch.vmap(Windowed())(*(each[None] for each in x))[0]  # noqa: E731
    key.requires_grad_()
    grads = [torch.autograd.grad(f(query, key, value).sum(), key)[0] for f in (attend, Windowed())]
    assert torch.equal(*grads)
