"""`attention` as an operator: opcheck, compilation, export and autocast."""

import pytest
import torch
from support import oracle
from support.layer import Layer, assert_same_training_step, batch
from torch.fx.experimental.proxy_tensor import make_fx

import longattn
from longattn import BlockSparse, Graph, Window
from longattn.ops import attention as operator


def indexed_patterns():
    return [Graph(torch.arange(20).roll(3)[:, None]), BlockSparse(torch.eye(3).bool(), 8)]


@pytest.mark.parametrize("kind", range(3))
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(kind, everything, device):
    pattern = [Window(3, 1, [1, 2]), *indexed_patterns()][kind]
    x, tokens = batch(20, device)
    inputs = [x.detach().transpose(1, 2).requires_grad_() for _ in range(3)]
    options = operator.Options(None, None, None, None, None, None, None, 0.0, 0.0)
    if everything:
        sinks, seed = torch.ones(2, device=device), torch.tensor([7], device=device)
        masks = tokens != 0, tokens == 1, tokens % 2, tokens % 2
        options = operator.Options(sinks.requires_grad_(), *masks, seed, 0.3, 2.0, 0.2)
    settings = operator.flatten(pattern._traversal(2, 20, 20, 0, x.device), options)
    torch.library.opcheck(torch.ops.longattn.attention.default, (*inputs, *settings))

    out, lse = torch.ops.longattn.attention(*inputs, *settings)
    arguments = (*inputs, out, lse, out.cos(), torch.ones_like(lse), *settings)
    arguments = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments)
    torch.library.opcheck(torch.ops.longattn.attention_backward.default, arguments)


@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_one_compilation_serves_other_lengths(dropout_p, device):
    torch.compiler.reset()
    layer = Layer(Window(5, 2, [1, 2]), dropout_p).to(device)
    # Inductor needs a C++ compiler, so its test is in tests/integration.
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_training_step(compiled, layer, 20, device)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in 33, 150:
            assert_same_training_step(compiled, layer, length, device)


@pytest.mark.parametrize("kind", range(2))
def test_indexed_patterns_compile_and_export(kind, device):
    torch.compiler.reset()
    layer = Layer(indexed_patterns()[kind].to(device)).to(device)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_training_step(compiled, layer, 20, device)
    exported = torch.export.export(layer, batch(20, device))
    assert_same_training_step(exported.module(), layer, 20, device)


def test_a_window_can_be_made_inside_compiled_code(device):
    def decode(query, key, value):
        window = Window(key.shape[2] // 2, 0)
        return longattn.attention(query, key, value, window, scale=query.shape[3] ** -0.25)

    torch.compiler.reset()
    compiled = torch.compile(decode, fullgraph=True, dynamic=True, backend="aot_eager")
    for keys in 10, 45:
        inputs = oracle.inputs(1, keys, device=device)
        assert torch.equal(compiled(*inputs), decode(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_serves_other_lengths(strict, device, tmp_path):
    layer = Layer(Window(5, 2)).to(device)
    shapes = [{1: torch.export.Dim("length", max=100_000)}] * 2
    program = torch.export.export(layer, batch(20, device), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "layer.pt2")
    loaded = torch.export.load(tmp_path / "layer.pt2").module()
    for length in 7, 150:
        assert_same_training_step(loaded, layer, length, device)


def test_a_tracer_sees_the_operator_even_without_gradients():
    traced = make_fx(lambda *x: longattn.attention(*x, Window(2, 2)))(*oracle.inputs(9))
    inputs = oracle.inputs(9, seed=5)
    assert torch.equal(traced(*inputs), longattn.attention(*inputs, Window(2, 2)))


def test_meta_tensors_give_shapes():
    inputs = oracle.inputs(9, 12, value_size=5, device="meta")
    assert longattn.attention(*inputs, Window(2, 2)).shape == (1, 2, 9, 5)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype, device):
    query, key, value = oracle.inputs(30, device=device)
    with torch.autocast(device, dtype):
        out = longattn.attention(query.requires_grad_(), key.to(dtype), value, Window(4, 4))
    expected = longattn.attention(query.to(dtype), key.to(dtype), value.to(dtype), Window(4, 4))
    assert out.dtype == dtype and torch.equal(out, expected)
    assert torch.autograd.grad(out.sum(), query)[0].dtype == torch.float32


def test_torch_defaults_do_not_leak_in():
    inputs = oracle.inputs(30)
    window = Window(4, 4, [17, 19])
    try:
        torch.set_default_dtype(torch.float64)
        with torch.device("meta"), torch.inference_mode():
            first = longattn.attention(*inputs, window)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(oracle.check(*inputs, window)[0], first)
