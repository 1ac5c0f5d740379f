"""Writes data/, the files that users of longattn 0.1.0 may have stored.

They were made with the wheel and the checkout of commit efc4fa1, torch 2.13 and transformers 5.27.
Never make them with later code. From outside any checkout:

    PYTHONPATH=UNPACKED_WHEEL:CHECKOUT_OF_THAT_COMMIT python make.py CHECKOUT_OF_THAT_COMMIT
"""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import interface
import torch
import transformers
from torch.fx.experimental.proxy_tensor import make_fx

import longattn
import longattn.hf
from longattn import BlockSparse, BlockSparseLinear, Graph, Window
from longattn._spec import TuningRecord
from longattn.compat import longformer, pyraformer

DATA = Path(__file__).parent / "data"
LENGTH = 12


def patterns():
    return {
        "window": Window(2, None),
        "dilated": Window(2, 1, dilation=[1, 3]),
        "table": Graph(torch.randint(-1, LENGTH, (LENGTH, 3))),
        "pyramid": Graph.pyramid(8, [2]),
        "blocks": BlockSparse(torch.rand(3, 3) < 0.6, 5),
        "bigbird": BlockSparse.bigbird(LENGTH, 2, random_blocks=1, heads=2, causal=True),
    }


def linear():
    weight = torch.randn(6, 8) * (torch.rand(3, 2) < 0.6).float().kron(torch.ones(2, 4))
    return BlockSparseLinear(weight.to_sparse_bsr((2, 4)), torch.randn(6))


def modules():
    """Return each module with the arguments of one call."""
    hidden = torch.randn(2, LENGTH, 8)
    table = pyraformer.get_q_k(8, 3, [2])
    signs = torch.tensor([[1.0] + [0] * 11, [0] * 9 + [-1] * 3])
    sizes = {"hidden_size": 8, "num_attention_heads": 2}
    settings = SimpleNamespace(
        **sizes, attention_probs_dropout_prob=0.1, attention_window=[2], attention_dilation=[[1, 2]]
    )
    config = transformers.LongformerConfig(
        **sizes,
        vocab_size=16,
        intermediate_size=8,
        num_hidden_layers=1,
        attention_window=4,
        max_position_embeddings=16,
        initializer_range=0.3,
    )
    model = longattn.hf.patch(transformers.LongformerModel(config, add_pooling_layer=False))
    tokens = torch.randint(3, 16, (2, LENGTH)), (signs >= 0).long(), (signs > 0).long()
    return {
        "linear": (linear(), (hidden,)),
        "pyramidal": (pyraformer.PyramidalAttention(2, 8, 4, 4, 0.1, False, table), (hidden,)),
        "self_attention": (longformer.LongformerSelfAttention(settings, 0), (hidden, signs)),
        "patched_longformer": (model, tokens),
    }


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.patterns = patterns()

    def forward(self, x, sinks, real, first, ids):
        options = {"sinks": sinks, "key_mask": real, "scale": 0.7, "softcap": 3.0}
        inputs = x, x.flip(2), x.flip(3)
        return (
            *longattn.attention(*inputs, self.patterns["dilated"], return_lse=True, **options),
            longattn.attention(*inputs, Window(1, 1), global_mask=first, segment_ids=ids),
            longattn.attention(x[:, :, :3], *inputs[1:], Window(2, 0), q_offset=4),
            longattn.attention(*inputs, self.patterns["table"]),
            longattn.attention(*inputs, self.patterns["bigbird"]),
        )


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = linear()

    def forward(self, x, table):
        band = longformer.diagonaled_mm(x, x.flip(1), 2, [1, 2])
        longformer.mask_invalid_locations(band, 2, [1, 2], False)
        mixed = longformer.diagonaled_mm(band.softmax(-1), x, 2, [1, 2], True)
        return self.linear(mixed.flatten(2)), pyraformer.graph_mm(x, mixed, table)


def with_gradients(layer):
    """Return a traced training step, which holds the operators of the backward pass."""

    def step(x, blocks):
        x, blocks = x.detach().requires_grad_(), blocks.detach().requires_grad_()
        attended = longattn.attention(x, x.flip(2), x.flip(3), Window(2, 1))
        out = torch.func.functional_call(layer, {"blocks": blocks}, attended)
        return torch.autograd.grad(out.square().sum(), (x, blocks))

    inputs = torch.randn(1, 2, LENGTH, 8), layer.blocks.detach()
    return make_fx(step)(*inputs), inputs


def programs():
    """Return each module to export, with the arguments of one call."""
    at = torch.arange(LENGTH)[None]
    options = torch.randn(2), at != 5, at == 0, at // 7
    return {
        "attention": (Attention(), (torch.randn(1, 2, LENGTH, 4), *options)),
        "products": (Products(), (torch.randn(1, LENGTH, 2, 4), pyraformer.get_q_k(8, 3, [2]))),
        "gradients": with_gradients(linear().requires_grad_(False)),
    }


def write_torch_files():
    torch.manual_seed(0)
    made = patterns()
    torch.save(made, DATA / "patterns.pt")
    (DATA / "patterns.pickle").write_bytes(pickle.dumps(made))
    results = {"masks": {name: each.to_dense(LENGTH, LENGTH) for name, each in made.items()}}
    states = {}
    for name, (module, inputs) in modules().items():
        torch.save(module.eval(), DATA / f"{name}.pt")
        states[name] = module.state_dict()
        out = module(*inputs)
        out = out if isinstance(out, torch.Tensor) else out[0]
        out.sin().sum().backward()
        gradients = {n: p.grad for n, p in module.named_parameters() if p.grad is not None}
        results[name] = inputs, {"output": out.detach(), **gradients}
    torch.save(states, DATA / "state_dicts.pt")
    for name, (module, inputs) in programs().items():
        program = torch.export.export(module, inputs)
        for node in program.graph.nodes:  # A stack trace names the folders of its machine.
            if trace := node.meta.get("stack_trace"):
                node.meta["stack_trace"] = re.sub(r'File "[^"]*/', 'File "', trace)
        torch.export.save(program, DATA / f"{name}.pt2")
        results[name] = inputs, [out.detach() for out in module(*inputs)]
    torch.save(results, DATA / "results.pt")
    schemas = [str(s) for s in torch._C._jit_get_all_schemas() if s.name.startswith("longattn::")]
    (DATA / "schemas.txt").write_text("\n".join(sorted(schemas)) + "\n")


def write_build_files(checkout):
    """A record moves every tunable kernel off its default, and spaces.json has the other values."""
    targets = [f"--target={name}" for name in ("sse2", "avx2", "avx512", "neon", "cuda")]
    command = [sys.executable, "-m", "longattn.compiler", "list", *targets]
    spaces = {}
    for target, kernels in json.loads(subprocess.check_output(command)).items():
        tunable = {name: kernel for name, kernel in kernels.items() if kernel["space"]}
        spaces[target] = {name: kernel["space"] for name, kernel in tunable.items()}
        if target in ("avx2", "cuda"):
            tiles = {name: _another_tile(**kernel) for name, kernel in tunable.items()}
            (DATA / f"tuning-{target}.json").write_text(TuningRecord(target, tiles).to_json())
    (DATA / "spaces.json").write_text(json.dumps(spaces) + "\n")
    shutil.copyfile(
        Path(longattn.__file__).parent / "_kernels/manifest.json", DATA / "manifest.json"
    )
    shutil.copyfile(checkout / "examples/pattern_conv.py", DATA / "pattern_conv.py")
    shutil.copyfile(checkout / "tests/emulator/samples.py", DATA / "cuda_samples.py")


def write_interface(checkout):
    commands = {
        f"{package} {name}": interface.command_flags(package, name)
        for package, names in interface.COMMANDS.items()
        for name in names
    }
    parts = interface.signatures(), interface.language(), commands, interface.task_flags(checkout)
    for name, part in zip(("signatures", "language", "commands", "tasks"), parts, strict=True):
        lines = (f" {json.dumps(key)}: {json.dumps(part[key])}" for key in sorted(part))
        (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _another_tile(tile, space, key):
    name, value = next((n, v) for n, values in space.items() for v in values if v != tile[n])
    return tile | {name: value}


if __name__ == "__main__":
    write_torch_files()
    write_build_files(Path(sys.argv[1]))
    write_interface(Path(sys.argv[1]))
