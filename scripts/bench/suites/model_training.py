"""A training step of transformers' BigBird and of its DeepSeek V3.2, patched and stock."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from harness import Figure, speedup

from suites._models import best_times, training_step, twins

#: google/bigbird-roberta-base's layers, which are the defaults. Dropout would differ.
BIGBIRD = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0}
#: DeepSeek V3.2's heads, latents and 2048 picks. It has 64 times as many heads, 32 times as many
#: in its indexer, and 32 times the width: stock needs over a gigabyte for each head here.
TOP_K = {"hidden_size": 224, "intermediate_size": 576, "q_lora_rank": 48, "num_hidden_layers": 1}
TOP_K |= {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2}


def run(quick: bool) -> Iterator[Figure]:
    narrow = {"hidden_size": 96, "intermediate_size": 96} if quick else {}
    config: Any = transformers.BigBirdConfig.from_dict(BIGBIRD | narrow | {"vocab_size": 1000})
    bigbird = twins(transformers.BigBirdForMaskedLM(config).train(), "stock")
    yield race("BigBird-base, 2 layers", bigbird, 1024 if quick else 4096, 2)

    sizes = TOP_K | narrow | {"vocab_size": 1000} | ({"index_topk": 64} if quick else {})
    config = transformers.DeepseekV32Config.from_dict(sizes)
    stock = transformers.DeepseekV32ForCausalLM._from_config(config, attn_implementation="sdpa")
    case = f"A DeepSeek V3.2 layer of 2 heads, top {config.index_topk}"
    yield race(case, twins(stock.train(), "sdpa"), 256 if quick else 8192, 2)


def race(case: str, models: dict[str, Any], length: int, rounds: int) -> Figure:
    step = functools.partial(training_step, ids=torch.randint(3, 1000, (1, length)))
    times = best_times(models, step, rounds)
    return speedup(f"{case}, training step at {length} tokens", times, at_least=1.5)
