"""A repeated call takes a shorter way, which must notice whatever has changed."""

import contextlib
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from support import oracle
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import longattn
from longattn import BlockSparse, Graph, Window
from longattn.ops._backends.cpu import tiled

CHANGES = {
    "values": lambda q, k, v, m: (q.flip(2).contiguous(), -k, v + 1, m),
    "mask": lambda q, k, v, m: (q, k, v, None if m is None else ~m),
    "strided mask": lambda q, k, v, m: (q, k, v, None if m is None else m.T.contiguous().T),
    "mask of integers": lambda q, k, v, m: (q, k, v, None if m is None else m.long()),
    "transposed": lambda q, k, v, m: (q.transpose(1, 2).contiguous().transpose(1, 2), k, v, m),
    "strided keys": lambda q, k, v, m: (q, k.mT.contiguous().mT, v, m),
    "shorter cache": lambda q, k, v, m: (
        q,
        k[:, :, 3:],
        v[:, :, 3:],
        None if m is None else m[:, 3:],
    ),
    "narrower values": lambda q, k, v, m: (q, k, v[..., :5], m),
    "fewer key heads": lambda q, k, v, m: (q, k[:, :1], v[:, :1], m),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("pattern", [Window(6, 0), Graph(torch.arange(12).view(4, 3))], ids=repr)
def test_a_call_after_a_similar_one(pattern, change, masked):
    first = *oracle.inputs(4, 20, batch=2), torch.arange(40).view(2, 20) % 3 > 0 if masked else None
    for *inputs, mask in *[first] * 3, *[CHANGES[change](*first)] * 3, first:
        with oracle.poisoned():
            results = longattn.attention(*inputs, pattern, key_mask=mask, return_lse=True)
        torch.testing.assert_close(results, oracle.attention(*inputs, pattern, key_mask=mask))
        assert results[0].transpose(1, 2).is_contiguous() != inputs[0].is_contiguous()


@pytest.mark.parametrize("queries", [1, 5, 200])
@pytest.mark.parametrize("kind", ["window", "blind", "global", "graph", "blocks"])
def test_the_output_is_the_same_without_the_lse(kind, queries):
    """The CPU's kernels then get no tensor for it."""
    inputs = oracle.inputs(queries, 1100, heads=4, key_heads=2)
    marked = torch.arange(1100)[None] % 500 == 99
    pattern, options = {
        "window": (Window(None, 0), {}),
        "blind": (Window(3, 3), {"q_offset": -100}),
        "global": (Window(3, 3), {"global_mask": marked}),
        "graph": (Graph(torch.arange(3 * queries).view(-1, 3)), {}),
        "blocks": (BlockSparse(torch.ones(-(-queries // 100), 11).triu(1), 100), {}),
    }[kind]
    for _ in range(3):
        with oracle.poisoned():
            alone = longattn.attention(*inputs, pattern, **options)
            out, _ = longattn.attention(*inputs, pattern, return_lse=True, **options)
        assert torch.equal(alone, out)


def restrided(tensor, draw):
    order = draw.sample(range(tensor.dim()), tensor.dim())
    return tensor.permute(order).contiguous().permute([*map(order.index, range(tensor.dim()))])


@pytest.mark.parametrize("seed", range(8))
def test_a_plan_gives_the_bits_of_a_first_call(seed):
    """One thing changes at a time, and all values change every time."""
    draw, threads = random.Random(seed), torch.get_num_threads()
    torch.manual_seed(seed)
    window = Window(draw.choice([2, 5, None]), draw.choice([0, 1]), draw.choice([1, [1, 2]]))
    fixed = Graph(torch.randint(20, (4, 3))), BlockSparse(torch.rand(2, 1, 5) < 0.7, 4)
    pattern = [window, window, *fixed][seed % 4]
    choices = {
        "keys": [20, 21, 40, 1100] if pattern is window else [20],
        "key_heads": [1, 2],
        "dtype": oracle.DTYPES,
        "layout": range(4),
        "grad_layout": range(4),
        "learns": [False, True],
        "return_lse": [True, False],
        "of_lse": [False, True],
        "threads": [1, 3],
        "autocast": [False, True],
        "key_mask": [None, torch.bool, torch.int32],
        "segment_ids": [None, torch.int64],
        "sinks": [None, torch.float32, torch.float16],
        "dropout_p": [0.0, 0.2, 0.6],
        "scale": [None, 1, 0.5],
        "q_offset": [None, None, 3],
    }
    case = {name: values[0] for name, values in choices.items()}

    def run(pattern, step):
        torch.manual_seed(step)
        layouts = random.Random(case["layout"])
        sizes = {name: case[name] for name in ("key_heads", "dtype")}
        leaves = oracle.inputs(4, case["keys"], batch=2, seed=step, **sizes)
        leaves = [restrided(x, layouts) if case["layout"] else x for x in leaves]
        options = {name: case[name] for name in ("dropout_p", "scale", "q_offset", "return_lse")}
        for name in filter(case.get, ("key_mask", "segment_ids")):
            options[name] = restrided(torch.rand(2, case["keys"]) < 0.7, layouts).to(case[name])
        if case["sinks"]:
            leaves.append(options.setdefault("sinks", torch.randn(2).to(case["sinks"])))
        leaves = [x.requires_grad_(case["learns"]) for x in leaves]
        with torch.autocast("cpu", enabled=case["autocast"]):
            results = longattn.attention(*leaves[:3], pattern, **options)
        results = results if case["return_lse"] else (results,)
        if not case["learns"]:
            return results
        used, layouts = results[: 1 + case["of_lse"]], random.Random(case["grad_layout"])
        grads = [restrided(torch.randn_like(x), layouts) for x in used]
        return *results, *torch.autograd.grad(used, leaves, grads)

    try:
        for step in range(120):
            if step % 4 == 0:
                name = draw.choice([*choices, "keys", "learns", "return_lse"])
                case[name] = draw.choice(choices[name])
            torch.set_num_threads(case["threads"])
            with mock.patch.object(pattern, "_plans", {}):
                expected = run(pattern, step)
            found = run(pattern, step)
            torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=str(case))
            assert [x.stride() for x in found] == [x.stride() for x in expected], case
    finally:
        torch.set_num_threads(threads)


def test_a_gradient_with_other_strides_after_repeated_steps():
    leaves, graph = [x.requires_grad_() for x in oracle.inputs(4, 20)], Graph([[0, 7, 9]] * 4)
    grad = torch.randn(1, 2, 4, 16)
    first, *others = (
        torch.autograd.grad(longattn.attention(*leaves, graph), leaves, each)
        for each in (grad, grad, grad, grad.mT.contiguous().mT)
    )
    for found in others:
        assert all(map(torch.equal, found, first))


@pytest.mark.parametrize("heads", [1, 16])
@pytest.mark.parametrize("window", [Window(None, 0), Window(1022, 0), Window(None, 0, 2)], ids=repr)
def test_a_growing_cache_gives_the_bits_of_a_first_call(window, heads):
    query, *cache = oracle.inputs(4, 2060, heads=heads, key_heads=1)
    for keys in (end + step for end in (8, 128, 256, 512, 1024, 2048) for step in range(-6, 4)):
        inputs = query, *(x[:, :, :keys] for x in cache)
        with mock.patch.object(window, "_plans", {}):
            expected = longattn.attention(*inputs, window)
        assert torch.equal(longattn.attention(*inputs, window), expected), keys


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (TypeError, {"scale": True}),
        (TypeError, {"dropout_p": False}),
        (ValueError, {"value": torch.ones(1, 2, 21, 16)}),
        (ValueError, {"key_mask": torch.ones(1, 21).bool()}),
        (ValueError, {"key_mask": torch.full((1, 20), 2)}),
        (ValueError, {"sinks": torch.ones(3)}),
    ],
)
def test_a_plan_lets_no_fault_through(error, change):
    good = dict(zip(("query", "key", "value"), oracle.inputs(4, 20), strict=True))
    good |= {"scale": 1, "dropout_p": 0, "sinks": torch.ones(2)}
    for dtype in (torch.bool, torch.int64) * 3:
        longattn.attention(pattern=Window(3, 0), key_mask=torch.ones(1, 20, dtype=dtype), **good)
    with pytest.raises(error, match=next(iter(change))):
        longattn.attention(
            pattern=Window(3, 0), **good | {"key_mask": torch.ones(1, 20).bool()} | change
        )


def test_repeated_steps_and_a_growing_cache_skip_the_launch_code():
    leaves, window = [x.requires_grad_() for x in oracle.inputs(4, 20)], Window(3, 0)

    def step(keys):
        longattn.attention(*leaves, window, dropout_p=0.1).sum().backward()
        inputs = oracle.inputs(1, keys)
        torch.testing.assert_close(
            longattn.attention(*inputs, window), oracle.attention(*inputs, window)[0]
        )

    for keys in range(10, 14):
        step(keys)
    with mock.patch.multiple(tiled, forward=None, backward=None):
        step(14)


def test_a_plan_keeps_no_tensor_of_the_caller_and_no_pattern_alive():
    tensors, graph = (
        [*oracle.inputs(4, 20), torch.ones(1, 20).bool()],
        Graph(torch.ones(4, 1).long()),
    )
    for pattern in Window(5, 0), graph:
        for mask in (tensors[3], None) * 3:
            longattn.attention(*tensors[:3], pattern, key_mask=mask)
    references = [weakref.ref(x) for x in (*tensors, graph._index.indices)]
    gc.disable()
    try:
        del tensors, graph, pattern
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["bias", "table"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_bias_or_a_table_lives_no_longer_than_the_saved_tensors(kind, checkpointed):
    leaves, references = [x.requires_grad_() for x in oracle.inputs(20)], []

    def layer(*inputs, attention=longattn.attention):
        large = torch.arange(400).view(20, 20) % 7
        large = large / 7 if kind == "bias" else large
        references.append(weakref.ref(large.untyped_storage()))
        if kind == "bias":
            return attention(*inputs, Window(5, 0), bias=large)
        return attention(*inputs, longattn.Select(large))

    out = checkpoint(layer, *leaves, use_reentrant=False) if checkpointed else layer(*leaves)
    assert (references[0]() is None) == checkpointed
    grads = torch.autograd.grad(out.sum(), leaves)
    assert all(reference() is None for reference in references)
    expected = layer(*leaves, attention=oracle.attention)[0]
    torch.testing.assert_close(grads, torch.autograd.grad(expected.sum(), leaves))


@pytest.mark.parametrize("watched", ["forward", "backward"])
@pytest.mark.parametrize(
    "pattern",
    [Window(3, 0), Graph(torch.arange(60).view(20, 3) % 20), longattn.Ranges.chunks(8, 20, 20)],
    ids=repr,
)
def test_a_checkpoint_may_recompute_on_another_way(pattern, watched):
    leaves = [x.requires_grad_() for x in oracle.inputs(20)]
    options = {"q_offset": torch.tensor([0]), "dropout_p": 0.2, "bias": torch.randn(1, 20)}

    def layer(*inputs):
        return longattn.attention(
            *inputs, pattern, key_mask=options["bias"] < 1, **options
        ).square()

    def watching(step):
        return FlopCounterMode(display=False) if step == watched else contextlib.nullcontext()

    torch.manual_seed(0)
    expected = torch.autograd.grad(layer(*leaves).sum(), leaves)
    torch.manual_seed(0)
    with watching("forward"):
        loss = checkpoint(layer, *leaves, use_reentrant=False).sum()
    with watching("backward"):
        loss.backward()
    torch.testing.assert_close(tuple(x.grad for x in leaves), expected)


def test_a_plan_serves_only_its_own_call():
    query, key, value = oracle.inputs(9)
    calls = [(Window(2, 2), {}), (Window(2, 1), {}), (Window(2, 2, 2), {})]
    calls += [(Window(2, 2), {name: 1}) for name in ("q_offset", "scale", "softcap")]
    for pattern, options in calls * 2:
        oracle.check(query, key, value, pattern, **options)
        oracle.check(query.mT.contiguous().mT, key, value, pattern, backward=False, **options)
    for options in {"q_offset": 1.0}, {"scale": True}:
        with pytest.raises(TypeError):
            longattn.attention(query, key, value, Window(2, 2), **options)
    with pytest.raises(TypeError, match="all float32"):
        longattn.attention(query, key.half(), value, Window(2, 2))


def test_a_plan_follows_a_growing_cache():
    query, key, value = oracle.inputs(2, 30, key_heads=1)
    for keys in 5, 6, 30, 0, 1:
        oracle.check(query, key[:, :, :keys], value[:, :, :keys], Window(5, 0))
    with pytest.raises(ValueError, match="key and value in heads and length"):
        longattn.attention(query, key[:, :, :4], value, Window(5, 0))
    with pytest.raises(TypeError, match=r"key must be a torch\.Tensor"):
        longattn.attention(query, None, value, Window(5, 0))
