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


def changing_patterns(device):
    steps = torch.arange(20, device=device)[:, None]
    ranges = longattn.Ranges.first_and_window(2, 3, 20, 20, device=device)
    return [ranges, longattn.Select(steps // 2, (1, 3), True), longattn.Neighborhood((4, 5), 3)]


@pytest.mark.parametrize("kind", range(6))
@pytest.mark.parametrize("everything", [False, True])
def test_opcheck(kind, everything, device):
    pattern = [Window(3, 1, [1, 2]), *indexed_patterns(), *changing_patterns(device)][kind]
    x, tokens = batch(20, device)
    inputs = [x.detach().transpose(1, 2).requires_grad_() for _ in range(3)]
    options = operator.Options(*[None] * 9, 0.0, 0.0)
    if everything:
        sinks, seed = torch.ones(2, device=device), torch.tensor([7], device=device)
        bias = torch.rand([(20, 1), (2, 7), (2,)][kind % 3], device=device)
        learned = sinks.requires_grad_(), bias.requires_grad_()
        masks = tokens != 0, tokens == 1, tokens % 2, tokens % 2
        offsets = tokens[:, 0] % 3 if kind % 2 else None
        options = operator.Options(
            *learned, *masks, offsets, seed, 0.3, 2.0, 0.2, bias_kind=kind % 3
        )
    settings = operator.flatten(pattern._traversal(2, 20, 20, 0, x.device), options)
    torch.library.opcheck(torch.ops.longattn.attention.default, (*inputs, *settings))

    out, lse = torch.ops.longattn.attention(*inputs, *settings)
    arguments = (*inputs, out, lse, out.cos(), torch.ones_like(lse), *settings)
    arguments = tuple(x.detach() if isinstance(x, torch.Tensor) else x for x in arguments)
    name = "attention_bias_backward" if everything else "attention_backward"
    torch.library.opcheck(getattr(torch.ops.longattn, name).default, arguments)


class Changing(torch.nn.Module):
    """Makes its pattern, its masks and its bias in every call."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.table = kind, torch.nn.Parameter(torch.rand(2, 9))

    def forward(self, x, tokens):
        x, length, offsets = x.transpose(1, 2), x.shape[1], tokens[:, 0] % 2
        sizes, options = (length, length), {"bias": longattn.RelativeBias(self.table, 4)}
        if self.kind == "first":
            pattern = longattn.Ranges.first_and_window(2, 3, *sizes, device=x.device)
            options["masks"] = longattn.Masks(tokens != 0, tokens == 1)
        elif self.kind == "packed":
            bounds = torch.stack([offsets[0] * 0, offsets[0] + 3, offsets[0] * 0 + length])
            pattern = longattn.Ranges.packed(bounds, length, right=0)
        elif self.kind == "select":
            pattern = longattn.Select((x @ x.mT).topk(3).indices, causal=True)
            options = {"bias": x[..., :1].mT, "q_offset": offsets}
        elif self.kind == "grid":
            pattern = longattn.Neighborhood((4, 5), (3, 2), causal=(True, False))
        else:
            pattern = Window(4, 0, 2)
            options = {"bias": longattn.Alibi(self.table[:, 0]), "q_offset": offsets}
        parts = [longattn.attention(x, y, y, pattern, return_lse=True, **options) for y in (x, -x)]
        return longattn.merge(*zip(*parts, strict=True))[0] * self.table.sum()


@pytest.mark.parametrize("kind", ["first", "packed", "select", "grid", "offsets"])
def test_patterns_and_biases_can_be_made_inside_compiled_and_exported_code(kind, device):
    torch.compiler.reset()
    layer, lengths = Changing(kind).to(device), [20] if kind == "grid" else [20, 33]
    shapes = None if kind == "grid" else [{1: torch.export.Dim("length", min=4, max=100_000)}] * 2
    compiled = torch.compile(layer, fullgraph=True, dynamic=kind != "grid", backend="aot_eager")
    exported = torch.export.export(layer, batch(20, device), dynamic_shapes=shapes, strict=True)
    for length in lengths:
        assert_same_training_step(compiled, layer, length, device)
        assert_same_training_step(exported.module(), layer, length, device)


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
    assert torch.equal(oracle.check(*inputs, window, backward=False)[0], first)
