"""Window attention on a GPU: 12 heads, 16,384 tokens, head size 64, bfloat16, window 256."""

import functools
import sys
from collections.abc import Callable, Iterator

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Call, Figure, race, speedup
from torch import Tensor

DEVICE = "cuda"
WINDOW = 256
#: Relative to the largest value. Two bfloat16 results may be a few roundings apart.
TOLERANCE = 3e-2
FLEX = "FlexAttention"


def run(quick: bool) -> Iterator[Figure]:
    shape = (1024, 2) if quick else (16_384, 12)
    inputs = [tensor.to(DEVICE, torch.bfloat16) for tensor in peers.random_inputs(*shape)]
    for backward in (False, True):
        times = race(contenders(inputs, backward), tolerance=TOLERANCE, seconds=8, device=DEVICE)
        case = f"GPU, window {WINDOW}, {peers.pass_name(backward)}"
        flex = {name: time for name, time in times.items() if name.startswith((OURS, FLEX))}
        yield speedup(f"{case}, against {FLEX}", flex, at_least=1.0)
        yield speedup(f"{case}, against every peer", times)


def contenders(inputs: list[Tensor], backward: bool) -> dict[str, Call]:
    shape = (inputs[0].shape[2], WINDOW, inputs[0])
    required = {
        OURS: peers.ours(WINDOW),
        f"{FLEX} (block 128)": peers.flex(*shape, block=128),
        peers.DENSE: peers.dense_sdpa(*shape),
        "sliding chunks": sliding_chunks(*shape),
    }
    calls = {name: peers.as_call(each, inputs, backward) for name, each in required.items()}
    # Whether these run depends on the card and on torch's version.
    optional: dict[str, Callable[[], peers.Attention]] = {
        f"{FLEX} (block 64)": functools.partial(peers.flex, *shape, block=64),
        "chunked SDPA (block 128)": functools.partial(peers.chunked_sdpa, *shape, block=128),
        "varlen_attn": functools.partial(varlen, *shape),
    }
    for name, make in optional.items():
        try:
            call = peers.as_call(make(), inputs, backward)
            call()
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200]
            print(f"NOT RUN: {name}: {type(error).__name__}: {reason}", file=sys.stderr)
        else:
            calls[name] = call
    return calls


def varlen(length: int, window: int, like: Tensor) -> peers.Attention:
    """torch's FlashAttention for packed sequences, which has a window of its own."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = torch.tensor([0, length], dtype=torch.int32, device=like.device)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        out = varlen_attn(
            query, key, value, bounds, bounds, length, length, window_size=(window, window)
        )
        assert isinstance(out, Tensor)
        return out.transpose(0, 1).unsqueeze(0)

    return attention


def sliding_chunks(length: int, window: int, like: Tensor) -> peers.Attention:
    """Plain products of each chunk of queries with three chunks of keys, in torch alone."""
    starts = torch.arange(0, length, window, device=like.device)[:, None, None]
    queries = starts + torch.arange(window, device=like.device)[:, None]
    keys = starts + torch.arange(-window, 2 * window, device=like.device)
    hidden = ((keys - queries).abs() > window) | (keys < 0) | (keys >= length)

    def chunks(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, 0, window, window)).unfold(2, 3 * window, window)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = (query * query.shape[3] ** -0.5).unflatten(2, (-1, window)) @ chunks(key)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        return (weights @ chunks(value).mT).flatten(2, 3)

    return attention
