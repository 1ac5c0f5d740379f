"""Other shapes on a GPU, in bfloat16 and CUDA graphs: Mistral's, BigBird's, causal, decoding."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import peers
import torch.nn.functional as F
from harness import OURS, Figure, speedup
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask

import longattn
from suites import _gpu, bigbird
from suites._gpu import FLEX

DEVICE = "cuda"
BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention 2": SDPBackend.FLASH_ATTENTION}

#: A name, our pattern, the peers, and the inputs.
Case = tuple[str, longattn.Pattern, _gpu.Makers, list[Tensor]]


def run(quick: bool) -> Iterator[Figure]:
    trained = [sliding(quick), blocks(quick), causal(quick)]
    steps = (
        [decoding(1, 300)]
        if quick
        else [decoding(1, 4096), decoding(1, 65_536), decoding(16, 8192)]
    )
    for cases, passes in (trained, (False, True)), (steps, (False,)):
        for name, pattern, others, inputs in cases:
            ours = given(longattn.attention, pattern=pattern)
            makers = {OURS: ours, **others} | ({"torch": plain(pattern, inputs)} if quick else {})
            for backward in passes:
                case = f"{name}, {peers.pass_name(backward)}"
                yield speedup(case, _gpu.times_of(makers, inputs, backward, True, case))


def sliding(quick: bool) -> Case:
    length, keys, heads = (256, 64, 4) if quick else (16_384, 4096, 32)
    inputs = _gpu.random_inputs(*[(1, n, length, 128) for n in (heads, heads // 4, heads // 4)])

    @functools.cache
    def flex() -> peers.Attention:
        mask = create_block_mask(
            lambda b, h, i, j: (j <= i) & (i - j < keys), None, None, length, length, DEVICE
        )
        return peers.compiled_flex(mask, enable_gqa=True)

    varlen = functools.partial(_gpu.varlen, length, (keys - 1, 0), inputs[0])
    name = f"Mistral: {keys:,} keys of {length:,}, {heads} heads of 128 over {heads // 4}"
    return name, longattn.Window(keys - 1, 0), {FLEX: flex, "varlen_attn": varlen}, inputs


def blocks(quick: bool) -> Case:
    length, heads = (768, 1) if quick else (16_384, 12)
    pattern = longattn.BlockSparse.bigbird(length, bigbird.BLOCK)
    layout = pattern.layout.to(DEVICE)
    flex = functools.partial(bigbird.flex, layout, "full", kernel_options=_gpu.TILES_OF_64)
    inputs = _gpu.random_inputs(*[(1, heads, length, 64)] * 3)
    name = f"BigBird: {length:,} tokens, {heads} heads of 64"
    gathered = functools.partial(bigbird.gathered_blocks, layout)
    others: _gpu.Makers = {
        f"{FLEX} (block 64)": functools.cache(flex),
        "SDPA on gathered blocks": gathered,
    }
    return name, pattern, others, inputs


def causal(quick: bool) -> Case:
    length, heads = (128, 1) if quick else (8192, 16)
    inputs = _gpu.random_inputs(*[(1, heads, length, 128)] * 3)
    name = f"Dense causal: {length:,} tokens, {heads} heads of 128"
    return name, longattn.Window(None, 0), sdpa(is_causal=True), inputs


def decoding(batch: int, keys: int) -> Case:
    inputs = _gpu.random_inputs((batch, 32, 1, 128), *[(batch, 8, keys, 128)] * 2)
    name = f"Decoding: batch {batch}, {keys:,} keys, 32 heads of 128 over 8"
    return name, longattn.Window(None, 0), sdpa(enable_gqa=True), inputs


def sdpa(**options: Any) -> _gpu.Makers:
    def attention(backend: SDPBackend, *inputs: Any) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*inputs, **options)

    return {f"SDPA ({name})": given(attention, x) for name, x in BACKENDS.items()}


def given(
    function: Callable[..., Tensor], *first: Any, **options: Any
) -> Callable[[], peers.Attention]:
    """Return the maker of a contender that needs no preparation."""
    return lambda: functools.partial(function, *first, **options)


def plain(pattern: longattn.Pattern, inputs: list[Tensor]) -> Callable[[], peers.Attention]:
    """A peer that runs on any device, for a quick run."""
    mask = pattern.to_dense(inputs[0].shape[2], inputs[1].shape[2]).to(DEVICE)
    return given(F.scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
