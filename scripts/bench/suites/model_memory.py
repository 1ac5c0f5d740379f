"""How the peak memory of patched Qwen4, DeepSeek V3.2 and LongT5 grows at 4 times the length."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from harness import Call, Figure, memory_share, peak_memory

import longattn.hf

#: One narrow layer each, with the default heads and picks, so that nothing hides a square tensor.
_LAYER = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
_LAYER |= {"num_attention_heads": 2, "num_key_value_heads": 2}
_INDEXER = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128}
_INDEXER |= {"head_dim": 128, "indexer_budget": 2048, "indexer_compress_ratio": 4}
_T5 = {"vocab_size": 1000, "d_model": 256, "d_ff": 512, "num_layers": 1, "num_heads": 4}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen4TextModel": {**_LAYER, **_INDEXER, "layer_types": ["indexed_attention"]},
    "DeepseekV32Model": {**_LAYER, "q_lora_rank": 128, "index_n_heads": 4},
    "LongT5EncoderModel": {**_T5, "encoder_attention_type": "transient-global"},
}


def run(quick: bool) -> Iterator[Figure]:
    short, long = (256, 1024) if quick else (4096, 16384)
    for name in MODELS:
        peaks = [peak_memory(forward_pass, name, length) for length in (long, short)]
        case = f"Patched {name} (1 layer, forward), peak memory at {long:,} tokens against {short}"
        yield memory_share(case, *peaks, at_most=4.5)


def forward_pass(name: str, length: int) -> Call:
    kind = getattr(transformers, name)
    model = longattn.hf.patch(kind(kind.config_class(**MODELS[name])).eval())

    @torch.no_grad()
    def call(tokens: int = length) -> torch.Tensor:
        return model(torch.randint(3, 1000, (1, tokens)), use_cache=False).last_hidden_state

    call(64)
    return call
