"""Seeded random combinations of patterns, shapes and options against the oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import calls, oracle

from longattn import BlockSparse, Graph, Window

lengths = st.integers(0, 70) | st.integers(120, 300)
reaches = st.none() | st.integers(0, 5) | st.integers(0, 200)
sizes = st.sampled_from([1, 5, 16, 33, 64])


def draw_pattern(draw, heads, queries, keys, generator):
    kind = draw(st.sampled_from(["window", "window", "graph", "blocks"]))
    if kind == "graph":
        slots = draw(st.sampled_from([0, 1, 7, 200]))
        return Graph(torch.randint(-3, keys, (queries, slots), generator=generator))
    if kind == "blocks":
        size = draw(st.sampled_from([1, 7, 16, 64, 100, 280]))
        shape = (*draw(st.sampled_from([(), (heads,)])), -(-queries // size), -(-keys // size))
        layout = torch.rand(shape, generator=generator) < draw(st.sampled_from([0.2, 0.6, 1]))
        return BlockSparse(layout, size, causal=draw(st.booleans()))
    steps = st.integers(1, 4) | st.integers(1, 90)
    dilation = draw(st.just(1) | steps | st.lists(steps, min_size=heads, max_size=heads))
    return Window(draw(reaches), draw(reaches), dilation)


def draw_options(draw, batch, heads, queries, keys, generator):
    def tokens(length):
        return torch.rand(batch, length, generator=generator)

    def ids(length):
        return (tokens(length) < 0.03).cumsum(1) % 3

    q_offset = draw(st.just(keys - queries) | st.integers(-queries - 2, keys + 2))
    available = {
        "scale": 0.2,
        "key_mask": tokens(keys) < draw(st.sampled_from([0.05, 0.8])),
        "segment_ids": (ids(queries), ids(keys)),
        "softcap": 3.0,
        "dropout_p": 0.25,
        "sinks": torch.randn(heads, generator=generator),
    }
    if 0 <= q_offset <= keys - queries and draw(st.booleans()):
        available["global_mask"] = tokens(keys) < 0.03
    chosen = {name: value for name, value in available.items() if draw(st.booleans())}
    return {"q_offset": q_offset, **chosen}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_random_calls_match_the_oracle(device, data):
    draw = data.draw
    batch, key_heads, queries = draw(st.integers(1, 2)), draw(st.integers(1, 2)), draw(lengths)
    heads, keys = key_heads * draw(st.integers(1, 3)), draw(st.just(queries) | lengths)
    seed = draw(st.integers(0, 1000))
    generator = torch.Generator().manual_seed(seed)
    inputs = oracle.inputs(
        queries,
        keys,
        batch=batch,
        heads=heads,
        key_heads=key_heads,
        size=draw(sizes),
        value_size=draw(sizes),
        dtype=draw(st.sampled_from([torch.float32, *oracle.DTYPES])),
        device=device,
        seed=seed,
    )
    pattern = draw_pattern(draw, heads, queries, keys, generator)
    oracle.check(*inputs, pattern, **draw_options(draw, batch, heads, queries, keys, generator))


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("kind", calls.PATTERNS)
def test_every_pattern_takes_every_option(kind, seed, device):
    draw = calls.Draw(f"{kind} {seed}", oracle.DTYPES[seed % 3])
    key_heads, keys = draw.randint(1, 2), draw.size(300)
    heads, queries = (
        key_heads * draw.choice([1, 2, 3]),
        draw.choice([keys, keys, 1, draw.size(150)]),
    )
    pattern, shape = calls.PATTERNS[kind](draw, (draw.randint(1, 2), heads, queries, keys))
    sizes = {"batch": shape[0], "heads": heads, "key_heads": key_heads, "size": draw.size(40)}
    inputs = oracle.inputs(*shape[2:], **sizes, dtype=draw.dtype, device=device, seed=seed)
    inputs[2] *= sizes["size"] ** -0.5  # For the reason that `workloads` gives.
    options = calls.options(draw, shape)
    options |= {"bias": calls.bias(draw, shape)} if draw.chance(0.6) else {}
    options |= {"sinks": draw.tensor(heads)} if draw.chance(0.2) else {}
    oracle.check(*inputs, pattern, dropout_p=draw.choice([0, 0, 0.25]), **options)
