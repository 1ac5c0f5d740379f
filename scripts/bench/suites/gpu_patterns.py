"""Other patterns and options on a GPU, in bfloat16 and CUDA graphs.

Unless a case says otherwise, it has 16,384 tokens and 12 heads of 64.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Figure, speedup
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

import longattn
from suites import _gpu, bigbird
from suites._gpu import FLEX, given

DEVICE = "cuda"
REACH = 256
WINDOW = longattn.Window(REACH, REACH)
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention 2": SDPBackend.FLASH_ATTENTION}

#: A name, our call's keywords, the peers, and the inputs.
Case = tuple[str, dict[str, Any], _gpu.Makers, list[Tensor]]


def run(quick: bool) -> Iterator[Figure]:
    trained = [make(quick) for make in (sliding, blocks, alibi, documents, longformer, causal)]
    steps = (
        [decoding(1, 300)]
        if quick
        else [decoding(1, 4096), decoding(1, 65_536), decoding(16, 8192)]
    )
    for cases, passes in (trained, (False, True)), (steps, (False,)):
        for name, options, others, inputs in cases:
            makers = {OURS: given(longattn.attention, **options), **others}
            makers |= {"torch": plain(options, inputs)} if quick else {}
            for backward in passes:
                case = f"{name}, {peers.pass_name(backward)}"
                yield speedup(case, _gpu.times_of(makers, inputs, backward, True, case))


def flex(rule: Callable[..., Tensor], length: int, **options: Any) -> _gpu.Makers:
    """FlexAttention where `rule(query, key)` holds, with either size of block."""

    def make(block: int, **more: Any) -> peers.Attention:
        sizes = None, None, length, length
        mask = create_block_mask(lambda b, h, i, j: rule(i, j), *sizes, DEVICE, BLOCK_SIZE=block)
        return peers.compiled_flex(mask, **options, **more)

    return {
        f"{FLEX} (block 128)": functools.cache(lambda: make(128)),
        f"{FLEX} (block 64)": functools.cache(lambda: make(64, kernel_options=_gpu.TILES_OF_64)),
    }


def sliding(quick: bool) -> Case:
    length, keys, heads = (256, 64, 4) if quick else (16_384, 4096, 32)
    inputs = _gpu.random_inputs(*[(1, n, length, 128) for n in (heads, heads // 4, heads // 4)])
    others: _gpu.Makers = {
        **flex(lambda i, j: (j <= i) & (i - j < keys), length, enable_gqa=True),
        "varlen_attn": functools.partial(_gpu.varlen, [0, length], (keys - 1, 0), inputs[0]),
    }
    name = f"Mistral: {keys:,} keys of {length:,}, {heads} heads of 128 over {heads // 4}"
    return name, {"pattern": longattn.Window(keys - 1, 0)}, others, inputs


def blocks(quick: bool) -> Case:
    length, inputs = long_inputs(quick)
    pattern = longattn.BlockSparse.bigbird(length, bigbird.BLOCK)
    layout = pattern.layout.to(DEVICE)
    make = functools.partial(bigbird.flex, layout, "full", kernel_options=_gpu.TILES_OF_64)
    return "BigBird", {"pattern": pattern}, {f"{FLEX} (block 64)": functools.cache(make)}, inputs


def alibi(quick: bool) -> Case:
    length, inputs = long_inputs(quick)
    slopes = torch.logspace(-1, -8, inputs[0].shape[1], base=2).to(DEVICE)
    others = flex(near, length, score_mod=lambda x, b, h, i, j: x - slopes[h] * (i - j).abs())
    options = {"pattern": WINDOW, "bias": longattn.Alibi(slopes)}
    return f"Window {REACH} with ALiBi", options, others, inputs


def documents(quick: bool) -> Case:
    (length, inputs), size = long_inputs(quick), 100 if quick else 1000
    ids, bounds = torch.arange(length, device=DEVICE) // size, [*range(0, length, size), length]
    others: _gpu.Makers = {
        **flex(lambda i, j: (j <= i) & (ids[i] == ids[j]), length),
        "varlen_attn": functools.partial(_gpu.varlen, bounds, (-1, 0), inputs[0]),
    }
    options = {"pattern": longattn.Window(None, 0), "segment_ids": ids[None]}
    return f"Causal documents of {size:,} tokens", options, others, inputs


def longformer(quick: bool) -> Case:
    length, inputs = long_inputs(quick)
    options = {"pattern": WINDOW, "global_mask": torch.arange(length, device=DEVICE)[None] == 0}
    others = flex(lambda i, j: near(i, j) | (i == 0) | (j == 0), length)
    return f"Window {REACH} with a global token", options, others, inputs


def near(query: Tensor, key: Tensor) -> Tensor:
    """With two comparisons, as in `peers`, FlexAttention takes up to 5% longer in these cases."""
    return (query - key).abs() <= REACH


def long_inputs(quick: bool) -> tuple[int, list[Tensor]]:
    length, heads = (768, 1) if quick else (16_384, 12)
    return length, _gpu.random_inputs(*[(1, heads, length, 64)] * 3)


def causal(quick: bool) -> Case:
    length, heads = (128, 1) if quick else (8192, 16)
    inputs = _gpu.random_inputs(*[(1, heads, length, 128)] * 3)
    name = f"Dense causal: {length:,} tokens, {heads} heads of 128"
    return name, {"pattern": longattn.Window(None, 0)}, sdpa(is_causal=True), inputs


def decoding(batch: int, keys: int) -> Case:
    inputs = _gpu.random_inputs((batch, 32, 1, 128), *[(batch, 8, keys, 128)] * 2)
    name = f"Decoding: batch {batch}, {keys:,} keys, 32 heads of 128 over 8"
    return name, {"pattern": longattn.Window(None, 0)}, sdpa(enable_gqa=True), inputs


def sdpa(**options: Any) -> _gpu.Makers:
    def attention(backend: SDPBackend, *inputs: Any) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, **options)

    return {f"SDPA ({name})": given(attention, x) for name, x in BACKENDS.items()}


def plain(options: dict[str, Any], inputs: list[Tensor]) -> Callable[[], peers.Attention]:
    """A peer that runs on any device, for a quick run."""
    queries, keys = (x.shape[2] for x in inputs[:2])
    seen = options["pattern"].to_dense(queries, keys).to(DEVICE)
    if (ids := options.get("segment_ids")) is not None:
        seen &= ids == ids.T
    if (marked := options.get("global_mask")) is not None:
        seen |= marked | marked.T
    mask = seen.float().log()
    if "bias" in options:
        own = torch.arange(keys, device=DEVICE)
        mask = mask - options["bias"].slopes[:, None, None] * (own - own[:, None]).abs()
    return given(F.scaled_dot_product_attention, attn_mask=mask.to(inputs[0]), enable_gqa=True)
