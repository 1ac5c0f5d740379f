"""Indexed patterns follow their inputs to a device, and survive being stored."""

import copy
import io
import pickle

import pytest
import torch
from support import children

from longattn import BlockSparse, Graph

META = torch.device("meta")  # A second device that every machine has.


@pytest.fixture(params=["graph", "blocks"])
def make(request):
    """A function that makes a pattern for 12 queries and keys."""
    if request.param == "graph":
        return lambda: Graph.pyramid(8, [2])
    return lambda: BlockSparse.bigbird(12, 2, random_blocks=1, heads=2, causal=True)


def index_on(pattern, device):
    return pattern._traversal(2, 12, 12, 0, torch.device(device)).adjacency


def through_torch_save(pattern):
    file = io.BytesIO()
    torch.save({"pattern": pattern}, file)
    file.seek(0)
    return torch.load(file, weights_only=True)["pattern"]


@pytest.mark.parametrize(
    "clone", [through_torch_save, lambda p: pickle.loads(pickle.dumps(p)), copy.copy, copy.deepcopy]
)
def test_a_stored_pattern_comes_back_the_same(make, clone):
    pattern = make().to(META)
    restored = clone(pattern)
    assert repr(restored) == repr(pattern)
    assert all(map(torch.equal, index_on(restored, "cpu"), index_on(pattern, "cpu")))


SPAWN = """
import torch, torch.multiprocessing, longattn
from longattn.compat.pyraformer import PyramidalAttention, get_q_k

def describe(things):
    patterns, modules, x = things
    masks = [pattern.to_dense(12, 12).tolist() for pattern in patterns]
    return masks, [module(x).tolist() for module in modules]

def child(things, queue):
    queue.put((describe(things), things[0]))

if __name__ == "__main__":
    indexed = longattn.Graph.pyramid(8, [2]), longattn.BlockSparse.bigbird(12, 2, heads=2)
    modules = [
        PyramidalAttention(2, 8, 4, 4, 0.0, False, get_q_k(8, 3, [2])),
        longattn.BlockSparseLinear.from_linear(torch.nn.Linear(8, 8), 4),
    ]
    things = [*indexed, longattn.Window(1, 2)], modules, torch.randn(1, 12, 8)
    expected = describe(things)
    context = torch.multiprocessing.get_context("spawn")
    queue = context.SimpleQueue()
    process = context.Process(target=child, args=(things, queue))
    process.start()
    process.join()
    assert process.exitcode == 0
    described, returned = queue.get()
    assert described == expected and describe((returned, *things[1:])) == expected
"""


def test_patterns_and_their_modules_reach_a_spawned_process_and_come_back(tmp_path):
    (tmp_path / "parent.py").write_text(SPAWN)
    children.run_python(tmp_path / "parent.py")


def test_a_pickle_names_no_private_module_and_holds_no_derived_data(make):
    data = pickle.dumps(make())
    assert b"longattn." not in data and b"transposed" not in data


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["indices"].__setitem__(1, 12), "(is|=) 12"),
        (lambda state: state["pointers"].__setitem__(2, 0), "not decrease"),
        (lambda state: state.update(format=2), "format 1, got format 2"),
        (lambda state: state.pop("indices"), "lacks 'indices'"),
    ],
)
def test_a_damaged_state_is_refused(make, change, message):
    pattern = make()
    state = pattern.__getstate__()
    change(state)
    with pytest.raises(ValueError, match=message):
        type(pattern).__new__(type(pattern)).__setstate__(state)


def test_the_index_is_copied_to_a_device_once(make):
    pattern = make()
    assert all(part.device == META for part in index_on(pattern, META))
    assert index_on(pattern, META) is index_on(pattern, META)


def test_inference_mode_leaves_nothing_that_training_cannot_save(make):
    with torch.inference_mode():
        pattern = make().to(META)
    assert not any(t.is_inference() for d in ("cpu", META) for t in index_on(pattern, d))


def test_a_transform_leaves_no_wrapper_in_the_pattern(make):
    def first_use(x):
        made.append(make().to(META))
        return x.sum()

    made = []
    torch.func.grad(first_use)(torch.ones(1))
    parts = [part for device in ("cpu", META) for part in index_on(made[0], device)]
    assert all(torch.func.debug_unwrap(part) is part for part in parts)


def test_a_model_that_is_built_on_the_meta_device_gets_a_real_pattern(make):
    with META:
        pattern = make()
    assert torch.equal(pattern.to_dense(12, 12), make().to_dense(12, 12))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tracing_works_and_leaves_no_stand_in_behind(make, device):
    pattern = make()

    class Model(torch.nn.Module):
        def forward(self, x):
            n = x.shape[0]
            return x + pattern._traversal(2, n, n, 0, x.device).adjacency.indices.sum()

    x = torch.zeros(12, device=device)
    assert torch.export.export(Model(), (x,)).module()(x).shape == (12,)
    assert torch.compile(Model(), fullgraph=True, dynamic=True, backend="eager")(x).shape == (12,)
    assert type(index_on(pattern, device).indices) is torch.Tensor
