"""Window attention beside its peers: 12 heads, 4096 tokens, head size 64."""

import functools
from collections.abc import Iterator

import peers
import runtimes
import torch.nn.functional as F
from harness import OURS, Figure, race, speedup
from torch import Tensor

import longattn

#: (window each side, with backward): how many times as fast as the fastest peer we aim to be.
TARGETS = {(256, False): 1.7, (256, True): 2.2, (64, False): 2, (64, True): 2.7}
HALF_TOLERANCE = 4e-2


def run(quick: bool) -> Iterator[Figure]:
    inputs = peers.random_inputs(512, heads=2) if quick else peers.random_inputs(4096)
    query, key, value = inputs
    for (window, backward), target in TARGETS.items():
        attentions = contenders(inputs, window, backward, with_flex=not (quick or backward))
        calls = {name: peers.as_call(each, inputs, backward) for name, each in attentions.items()}
        if not backward:
            calls |= runtimes.contenders(runtimes.Problem(query, key, value, window, window))
        case = f"Window {window}, {peers.pass_name(backward)}"
        yield speedup(case, race(calls, seconds=8, settle=True), at_least=target)

    halves = [x.bfloat16() for x in inputs]
    for backward in False, True:
        attentions = contenders(halves, 256, backward, with_flex=False, tolerance=HALF_TOLERANCE)
        calls = {name: peers.as_call(each, halves, backward) for name, each in attentions.items()}
        if not backward:
            calls |= runtimes.contenders(
                runtimes.Problem(halves[0], halves[1], halves[2], 256, 256)
            )
        times = race(calls, seconds=5, settle=True, tolerance=HALF_TOLERANCE)
        yield speedup(f"Window 256, bfloat16, {peers.pass_name(backward)}", times)

    query, key, value = peers.random_inputs(256 if quick else 2048)
    calls = {
        OURS: functools.partial(longattn.attention, query, key, value, longattn.Window(None, 0)),
        "SDPA": lambda: F.scaled_dot_product_attention(query, key, value, is_causal=True),
        **runtimes.contenders(runtimes.Problem(query, key, value, None, 0)),
    }
    case = f"Causal, {query.shape[2]} tokens, forward"
    yield speedup(case, race(calls, seconds=8, settle=True), at_least=1.25)


def contenders(
    inputs: list[Tensor], window: int, backward: bool, with_flex: bool, tolerance: float = 1e-4
) -> dict[str, peers.Attention]:
    shape = (inputs[0].shape[2], window, inputs[0])
    attentions: dict[str, peers.Attention] = {
        OURS: peers.ours(window),
        "sliding chunks": peers.sliding_chunks(window),
        peers.DENSE: peers.dense_sdpa(*shape),
    }
    blocked = {"chunked SDPA": (peers.chunked_sdpa, peers.CHUNKED_BLOCKS)}
    if with_flex:
        blocked["FlexAttention"] = (peers.flex, peers.FLEX_BLOCKS)
    for name, (peer, blocks) in blocked.items():
        make = functools.partial(peer, *shape)
        block = peers.best_block(make, blocks, inputs, backward, tolerance)
        attentions[f"{name} (block {block})"] = make(block)
    return attentions
