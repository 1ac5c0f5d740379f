"""Graph attention against the dense oracle."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import oracle

import longattn
from longattn import Graph

pytestmark = pytest.mark.emulated


def random_graph(queries, keys, slots=6, seed=0):
    """One-way, with repeats and empty slots. Query 0 sees nothing, and nobody sees the last key."""
    generator = torch.Generator().manual_seed(seed)
    index = torch.randint(-2, max(keys - 1, 1), (queries, slots), generator=generator)
    index[0] = -1
    return Graph(index)


@pytest.mark.parametrize("dtype", oracle.DTYPES)
@pytest.mark.parametrize(
    ("size", "value_size"), [(1, 1), (8, 3), (17, 40), (64, 64), (100, 8), (4, 256), (255, 129)]
)
def test_every_head_size_and_dtype(size, value_size, dtype, device):
    inputs = oracle.inputs(
        13, 19, heads=3, size=size, value_size=value_size, dtype=dtype, device=device
    )
    out, _, _, grad_key, grad_value = oracle.check(*inputs, random_graph(13, 19))
    assert not out[:, :, 0].any()
    assert not grad_key[:, :, -1].any() and not grad_value[:, :, -1].any()


@pytest.mark.parametrize("dtype", oracle.DTYPES)
def test_all_options_at_once_with_nan_in_the_padding(dtype, device):
    query, key, value = oracle.inputs(21, batch=2, heads=6, key_heads=2, dtype=dtype, device=device)
    real = torch.rand(2, 21, generator=torch.Generator().manual_seed(0)) < 0.8
    for tensor in (key, value):
        tensor.masked_fill_(~real[:, None, :, None].to(device), torch.nan)
    ids = torch.arange(21).expand(2, 21) // torch.tensor([[8], [12]])
    oracle.check(
        *(query, key, value, random_graph(21, 21, slots=15)),
        key_mask=real,
        segment_ids=ids,
        scale=-0.7,
        softcap=2.0,
        dropout_p=0.3,
        sinks=torch.linspace(-1, 1, 6),
    )


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(0, 40), st.integers(1, 3))
def test_any_lengths_and_degrees(device, queries, keys, slots, heads):
    inputs = oracle.inputs(queries, keys, heads=heads, key_heads=1, size=12, device=device)
    oracle.check(*inputs, random_graph(queries, keys, slots))


def test_a_hub_that_sees_and_is_seen_by_every_node(device):
    nodes, hub = torch.arange(700), torch.full((700,), 5)
    graph = Graph.from_edges(torch.stack([torch.cat([nodes, hub]), torch.cat([hub, nodes])]))
    oracle.check(*oracle.inputs(700, heads=1, size=8, device=device), graph)


@pytest.mark.parametrize("shift", [-30, 30])
def test_scores_far_beyond_the_range_of_exp(shift, device):
    query, key, value = oracle.inputs(20, device=device)
    query, key, graph = query + 3, key + shift, random_graph(20, 20)  # Scores are near 12 * shift.
    oracle.check(query, key, value, graph, backward=False)

    # Backward gets its weights from the float32 log-sum-exp, so they carry a few of its roundings.
    rounding = 4 * 360 * torch.finfo(torch.float32).eps
    exact = value.cpu().double().requires_grad_()
    oracle.attention(query.cpu().double(), key.cpu().double(), exact, graph)[0].sum().backward()
    longattn.attention(query, key, value.requires_grad_(), graph).sum().backward()
    torch.testing.assert_close(value.grad.cpu(), exact.grad.float(), rtol=rounding, atol=1e-6)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:, :1].expand_as(x),
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x),
        lambda x: x[:, :1],
    ],
    ids=["heads_last", "strided_rows", "expanded", "misaligned", "one_head"],
)
def test_batch_1_views_and_a_table_that_stays_on_the_cpu(view, device):
    graph = Graph(torch.randint(-1, 11, (1, 11, 4), generator=torch.Generator().manual_seed(0)))
    inputs = [view(x) for x in oracle.inputs(11, device=device)]
    oracle.check(*inputs, graph)

    leaves = [x.detach().requires_grad_() for x in inputs]
    longattn.attention(*leaves, graph).sum().backward()
    exact = [x.detach().cpu().double().requires_grad_() for x in inputs]
    oracle.attention(*exact, graph)[0].sum().backward()
    for ours, theirs in zip(leaves, exact, strict=True):
        torch.testing.assert_close(ours.grad.cpu(), theirs.grad.float())


def test_nan_travels_along_edges_and_nowhere_else(device):
    query, key, value = oracle.inputs(4, device=device)
    key[:, :, 0] = value[:, :, 0] = torch.nan
    out = longattn.attention(query, key, value, Graph([[1, -1], [0, 1], [2, 3], [-1, -1]]))
    assert out.isnan().all(3).all(1)[0].tolist() == [False, True, False, False]
    assert out[:, :, [0, 2, 3]].isfinite().all()


@pytest.mark.parametrize(
    ("queries", "keys", "message"),
    [(3, 3, r"keys, 3, but index\[1, 1\] is 3"), (4, 4, "3 queries, got 4")],
)
def test_a_table_for_other_sizes_is_refused_before_any_launch(
    queries, keys, message, device, monkeypatch
):
    monkeypatch.setattr("longattn.runtime.kernel", lambda *_: pytest.fail("A kernel was launched."))
    with pytest.raises(ValueError, match=message):
        longattn.attention(
            *oracle.inputs(queries, keys, device=device), Graph([[0, 1], [2, 3], [0, 0]])
        )
