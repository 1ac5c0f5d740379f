"""What users stored with longattn 0.1.0 opens whole, and computes what it did then."""

import pickle
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support import oracle
from support.models import assert_same

from longattn import BlockSparseLinear
from longattn._spec.manifest import Manifest
from longattn.compat import longformer, pyraformer

DATA = Path(__file__).parent / "data"
RESULTS = torch.load(DATA / "results.pt")
SCHEMAS = [torch._C.parse_schema(line) for line in (DATA / "schemas.txt").read_text().splitlines()]
PROGRAMS = {
    "attention": {"attention"},
    "products": {"block_product", "empty_band_slots", "slot_product"},
    "gradients": {"attention", "attention_backward", "block_outer_product", "block_product"},
}


def assert_computes_as_before(name, module):
    inputs, expected = RESULTS[name]
    out = module(*inputs)
    out = out if isinstance(out, torch.Tensor) else out[0]
    out.sin().sum().backward()
    gradients = {n: p.grad for n, p in module.named_parameters() if p.grad is not None}
    assert_same({"output": out.detach(), **gradients}, expected)


@pytest.mark.parametrize("name", RESULTS["masks"])
def test_a_pattern(name):
    saved = torch.load(DATA / "patterns.pt", weights_only=True)
    for pattern in saved[name], pickle.loads((DATA / "patterns.pickle").read_bytes())[name]:
        assert torch.equal(pattern.to_dense(12, 12), RESULTS["masks"][name])
        oracle.check(*oracle.inputs(12), pattern)


@pytest.mark.parametrize("name", ["linear", "pyramidal", "self_attention", "patched_longformer"])
def test_a_pickled_module(name):
    version = tuple(map(int, transformers.__version__.split(".")[:2]))
    if name == "patched_longformer" and version < (5, 27):
        pytest.skip("the pickle holds objects of transformers 5.27")
    module = torch.load(DATA / f"{name}.pt", weights_only=False)
    assert_computes_as_before(name, module)
    module.load_state_dict(torch.load(DATA / "state_dicts.pt")[name])
    assert_computes_as_before(name, pickle.loads(pickle.dumps(module)))


def new_module(name):
    if name == "linear":
        return BlockSparseLinear(torch.ones(6, 8).to_sparse_bsr((2, 4)), torch.ones(6))
    if name == "pyramidal":
        return pyraformer.PyramidalAttention(2, 8, 4, 4, 0.0, False, pyraformer.get_q_k(8, 3, [2]))
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "attention_probs_dropout_prob": 0.0}
    config = SimpleNamespace(**sizes, attention_window=[2], attention_dilation=[[1, 2]])
    return longformer.LongformerSelfAttention(config, 0)


@pytest.mark.parametrize("name", ["linear", "pyramidal", "self_attention"])
def test_a_state_dict(name):
    module = new_module(name)
    module.load_state_dict(torch.load(DATA / "state_dicts.pt")[name])
    assert_computes_as_before(name, module)


@pytest.mark.parametrize("name", PROGRAMS)
def test_an_exported_program(name):
    program = torch.export.load(DATA / f"{name}.pt2")
    targets = [str(node.target).split(".") for node in program.graph.nodes]
    assert {parts[1] for parts in targets if parts[0] == "longattn"} == PROGRAMS[name]
    inputs, expected = RESULTS[name]
    for actual, wanted in zip(program.module()(*inputs), expected, strict=True):
        assert_same(actual, wanted)


@pytest.mark.parametrize("released", SCHEMAS, ids=lambda schema: schema.name)
def test_an_operator_gains_only_trailing_defaults(released):
    def described(arguments):
        return [
            (a.name, str(a.real_type), a.kwarg_only, a.default_value, bool(a.alias_info))
            for a in arguments
        ]

    name = released.name.removeprefix("longattn::")
    assert any(name in operators for operators in PROGRAMS.values())
    current, count = getattr(torch.ops.longattn, name).default._schema, len(released.arguments)
    assert described(current.arguments[:count]) == described(released.arguments)
    assert described(current.returns) == described(released.returns)
    assert all(argument.has_default_value() for argument in current.arguments[count:])


def test_a_manifest():
    manifest = Manifest.from_json((DATA / "manifest.json").read_text())
    libraries = {library.target: library for library in manifest.libraries}
    assert manifest.version == "0.1.0" and set(libraries) == {"sse2", "avx2", "avx512", "cuda"}
    tile = {"vectors": 2, "rows": 4, "chunk": 128, "block": 1024}
    assert libraries["sse2"].kernels["tiled_forward_float32"] == tile
    assert "sm_80" in libraries["cuda"].architectures and "tuning/sse2.json" in manifest.tuning
