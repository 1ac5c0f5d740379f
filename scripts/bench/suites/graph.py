"""Graph attention, forward and backward, on random keys and on Pyraformer's pyramids."""

import functools
from collections.abc import Iterator

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Figure, fastest, race, speedup, with_gradients
from torch import Tensor

import longattn
from longattn.compat.pyraformer import get_q_k

#: (length, neighbours, stride) of Pyraformer's own runs, whose heads have size 128.
PYRAMIDS = ((169, 3, 4), (337, 5, 4), (673, 3, 6))


def run(quick: bool) -> Iterator[Figure]:
    length, heads = (256, 2) if quick else (4096, 12)
    table = torch.rand(length, length).topk(16).indices  # Distinct, as a gather counts repeats.
    # Dense SDPA takes the first five seconds, which would leave the others only three turns.
    times = compare(table, peers.random_inputs(length, heads), seconds=20)
    case = f"16 random keys, {heads} heads, {length} tokens, forward and backward"
    yield speedup(case, times, at_least=10)

    batch = 2 if quick else 32
    for length, neighbours, stride in PYRAMIDS[: 1 if quick else None]:
        table = get_q_k(length, neighbours, stride).long()
        # The layer passes views of (batch, nodes, heads, size).
        inputs = [torch.randn(batch, len(table), 4, 128).transpose(1, 2) for _ in range(3)]
        case = (
            f"Pyraformer, length {length}, {neighbours} neighbours, stride {stride}, "
            f"batch {batch}, 4 heads of 128, forward and backward"
        )
        yield speedup(case, compare(table, inputs))


def compare(table: Tensor, inputs: list[Tensor], seconds: float = 4) -> dict[str, float]:
    graph = longattn.Graph(table)
    bias = graph.to_dense(len(table), len(table)).float().log()
    gathers = {way: with_gradients(gather(table, way), *inputs) for way in ("matmul", "sum")}
    way = fastest(gathers)
    dense = functools.partial(F.scaled_dot_product_attention, attn_mask=bias)
    calls = {
        OURS: with_gradients(functools.partial(longattn.attention, pattern=graph), *inputs),
        f"torch gather ({way})": gathers[way],
        "dense SDPA": with_gradients(dense, *inputs),
    }
    return race(calls, seconds=seconds)


def gather(table: Tensor, way: str) -> peers.Attention:
    """Copy each query's keys and values, then multiply by matmul or element by element."""
    rows, bias = table.clamp(min=0).flatten(), (table >= 0).float().log()

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (t.index_select(2, rows).unflatten(2, table.shape) for t in (key, value))
        query = (query * query.shape[3] ** -0.5).unsqueeze(3)
        if way == "matmul":
            return ((query @ keys.mT + bias[:, None]).softmax(-1) @ values).squeeze(3)
        weights = ((query * keys).sum(-1) + bias).softmax(-1)
        return (weights.unsqueeze(-1) * values).sum(3)

    return attention
