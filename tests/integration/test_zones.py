"""Gather attention in zones. These are built small, so that any machine meets several."""

import math

import pytest
import torch
from support import children, guard, oracle
from support.targets import runnable_targets

import longattn
from longattn import Graph, Select, runtime
from longattn._spec.records import TuningRecord
from longattn._spec.signatures.attention import CPU_GATHER_BACKWARD, CPU_GATHER_FORWARD
from longattn.compiler.build.cache import Cache

KERNELS = [f"gather_{name}_float32" for name in ("forward", "grouped_forward", "backward")]
QUERIES, KEYS = 530, 610
SIZES = {"size": 203, "value_size": 53}  # A zone has 256 of these keys, or 128 with gradients.


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder, target = tmp_path_factory.mktemp("zones"), runnable_targets()[0]
    record = folder / "record.json"
    record.write_text(TuningRecord(target, {name: {"zone": 256} for name in KERNELS}).to_json())
    flags = f"--target={target}", f"--tuning={record}", *(f"--only={name}" for name in KERNELS)
    command = "-m", "longattn.compiler", "kernels", *flags, "--output=built"
    children.run_python(*command, cwd=folder, LONGATTN_CACHE=str(Cache.default().folder))
    return runtime._loader.load(folder / "built")


@pytest.fixture
def changes(library):
    """Gather with that library, on guard pages. What the test puts here replaces an argument."""
    changes, real = {}, runtime.kernel

    def launch(name, arguments):
        if name not in KERNELS:
            return real(name)(*arguments)
        signature = CPU_GATHER_BACKWARD if "backward" in name else CPU_GATHER_FORWARD
        pairs = zip(signature.arguments, arguments, strict=True)
        arguments = [changes.get(declared.name, value) for declared, value in pairs]
        return guard.call_guarded(library.function(name), arguments, "end")

    with guard.intercepted(launch) as launched:
        yield changes
    assert launched & set(KERNELS)


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(shape[-1]))


def table(*shape, high):
    return (random(*shape) * (high + 4)).long() - 2


def uneven_graph():
    """Rows with no key, with every key, and with keys at the ends of zones alone."""
    mask = random(QUERIES, KEYS) < 0.15
    mask[:3], mask[3], mask[-1, :-1] = False, True, False
    mask[1, [0, 127, 128, 255, 256, 511, 512, KEYS - 1]] = True
    return Graph.from_dense(mask)


PATTERNS = {
    "graph": uneven_graph,
    "keys": lambda: Select(table(1, 2, QUERIES, 90, high=KEYS)),
    "shared": lambda: Select(table(QUERIES, 90, high=KEYS), causal=True),
    "blocks": lambda: Select(table(-(-QUERIES // 3), 4, high=KEYS // 23), (3, 23), causal=True),
    "blocks past a zone": lambda: Select(table(QUERIES // 2, 1, high=1), (2, 300)),
}


@pytest.mark.parametrize("name", PATTERNS)
def test_any_list_with_the_same_bits_at_any_thread_count(name, changes):
    inputs, pattern = oracle.inputs(QUERIES, KEYS, key_heads=1, **SIZES), PATTERNS[name]()
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern))


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.3, "softcap": 2.0, "sinks": torch.tensor([1.0, -math.inf])},
        {"segment_ids": torch.arange(KEYS)[None] // 350, "key_mask": random(1, KEYS) < 0.8},
        {"global_mask": random(1, KEYS) < 0.01, "q_offset": 40},
        {"q_offset": (random(1, QUERIES) * 5).long() * 90 - 200},
        {"bias": random(QUERIES, KEYS)},
        {"bias": random(QUERIES, 1)},
        {"bias": longattn.RelativeBias(random(2, 300), 200)},
    ],
    ids=lambda options: next(iter(options)),
)
def test_every_option(options, changes):
    inputs, pattern = oracle.inputs(QUERIES, KEYS, **SIZES), PATTERNS["shared"]()
    oracle.assert_repeatable(lambda: oracle.check(*inputs, pattern, **options))


@pytest.mark.parametrize("threads", [1, 5])  # For one backward pass, and for two.
def test_zones_change_the_bits_of_a_softmax_alone(threads, changes, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    leaves = [x.requires_grad_() for x in oracle.inputs(QUERIES, KEYS, **SIZES)]
    out = longattn.attention(*leaves, PATTERNS["keys"]())
    grads = torch.autograd.grad(out, leaves, out, retain_graph=True)
    changes["spacing"] = KEYS
    assert not torch.equal(longattn.attention(*leaves, PATTERNS["keys"]()), out)
    assert all(map(torch.equal, torch.autograd.grad(out, leaves, out), grads))
