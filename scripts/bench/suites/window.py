"""Window attention beside its peers: 12 heads, 4096 tokens, head size 64, float32."""

import functools
from collections.abc import Iterator

import peers
from harness import OURS, Figure, race, speedup
from torch import Tensor

#: (window each side, with backward): how many times as fast as the fastest peer we aim to be.
TARGETS = {(256, False): 1.6, (256, True): 2.1, (64, False): 2.2, (64, True): 2.7}


def run(quick: bool) -> Iterator[Figure]:
    inputs = peers.random_inputs(512, heads=2) if quick else peers.random_inputs(4096)
    for (window, backward), target in TARGETS.items():
        attentions = contenders(inputs, window, backward, with_flex=not (quick or backward))
        calls = {name: peers.as_call(each, inputs, backward) for name, each in attentions.items()}
        case = f"Window {window}, {peers.pass_name(backward)}"
        yield speedup(case, race(calls, seconds=8), at_least=target)


def contenders(
    inputs: list[Tensor], window: int, backward: bool, with_flex: bool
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
        block = peers.best_block(make, blocks, inputs, backward)
        attentions[f"{name} (block {block})"] = make(block)
    return attentions
