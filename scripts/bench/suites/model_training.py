"""A training step of transformers' BigBird and of its DeepSeek V3.2, patched and stock."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from harness import OURS, Figure, speedup
from harness.process import in_child

from suites._models import best_times, training_step, twins

#: google/bigbird-roberta-base's layers, which are the defaults. Dropout would differ.
BIGBIRD = {"num_hidden_layers": 2, "hidden_dropout_prob": 0.0}
#: A 64th of a DeepSeek V3.2 layer, since stock needs over a gigabyte for each head: 2 of its heads,
#: with their latents and 2048 picks, and as many weights for each head as it has, 4.7 million.
TOP_K = {"hidden_size": 896, "intermediate_size": 2944, "q_lora_rank": 192, "num_hidden_layers": 1}
TOP_K |= {"num_attention_heads": 2, "num_key_value_heads": 2, "index_n_heads": 2}
NARROW = {"hidden_size": 96, "intermediate_size": 96}


def run(quick: bool) -> Iterator[Figure]:
    # Stock fails under autocast. With AVX2 alone, torch's bfloat16 linear layers take minutes.
    for dtype in ["float32"] + ["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported():
        yield bigbird(quick, dtype)
    # Each of stock's layers zeroes a square tensor of weights, which a user's process maps anew.
    yield in_child(bigbird, quick, "float32", ", default allocator", environment={})
    yield deepseek(quick)


def bigbird(quick: bool, dtype: str, remark: str = "") -> Figure:
    sizes = BIGBIRD | (NARROW if quick else {}) | {"vocab_size": 1000}
    config: Any = transformers.BigBirdConfig.from_dict(sizes)
    stock: Any = transformers.BigBirdForSequenceClassification._from_config(config, dtype=dtype)
    case = f"BigBird-base as a classifier, 2 layers, {dtype}{remark}"
    ids = torch.randint(3, 1000, (1, 1024 if quick else 4096))
    return race(case, twins(stock.train(), "stock"), ids, torch.tensor([1]))


def deepseek(quick: bool) -> Figure:
    """Both indexers run, and both models attend to our picks, as rounding can break a tie."""
    sizes = TOP_K | (NARROW | {"index_topk": 64} if quick else {}) | {"vocab_size": 1000}
    config: Any = transformers.DeepseekV32Config.from_dict(sizes)
    stock = transformers.DeepseekV32ForCausalLM._from_config(config, attn_implementation="sdpa")
    models, picks = twins(stock.train(), "sdpa"), {}

    def share(name: str, indexer: Any, inputs: Any, found: torch.Tensor) -> torch.Tensor:
        picks[name] = found
        return picks[OURS]

    for name, model in models.items():
        model.model.layers[0].self_attn.indexer.register_forward_hook(
            functools.partial(share, name)
        )
    ids = torch.randint(3, 1000, (1, 256 if quick else 8192))
    figure = race(f"A 64th of a DeepSeek V3.2 layer, top {config.index_topk}", models, ids, ids)
    ours, theirs = (found.sort().values for found in picks.values())
    if (share_apart := (ours != theirs).any(2).float().mean()) > 0.01:
        raise AssertionError(f"The indexers pick other keys for {share_apart:.1%} of the queries.")
    return figure


def race(case: str, models: dict[str, Any], ids: torch.Tensor, labels: torch.Tensor) -> Figure:
    times = best_times(models, functools.partial(training_step, ids=ids, labels=labels), 3)
    return speedup(f"{case}, training step at {ids.shape[1]} tokens", times, at_least=1.5)
