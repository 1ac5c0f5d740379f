"""A Gemma 3 decoder's prefill of 8192 tokens and its generation after that, beside `sdpa`."""

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from harness import Figure, speedup

from suites._models import best_times, twins

#: google/gemma-3-1b's layers, in one period of five sliding and one full. The weights are random.
SIZES = {"hidden_size": 1152, "intermediate_size": 6912, "head_dim": 256, "sliding_window": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 1, "num_hidden_layers": 6}
SMALL = SIZES | {"hidden_size": 64, "intermediate_size": 64, "sliding_window": 32}
NEW_TOKENS = 32


@torch.no_grad()
def run(quick: bool) -> Iterator[Figure]:
    sizes, length = (SMALL, 256) if quick else (SIZES, 8192)
    config = transformers.Gemma3TextConfig.from_dict(sizes | {"vocab_size": 1000})
    stock = transformers.Gemma3ForCausalLM._from_config(config, attn_implementation="sdpa")
    models, caches, grown = twins(stock.eval(), "sdpa"), {}, {}
    prompt, following = torch.randint(3, 1000, (1, length + NEW_TOKENS)).split(length, 1)

    def prefill(model: Any, tokens: int = length) -> torch.Tensor:
        caches[model] = cache = transformers.DynamicCache(config=model.config)
        return model(prompt[:, :tokens], cache=cache, logits_to_keep=1).logits

    def generate(model: Any, token: torch.Tensor) -> torch.Tensor:
        cache = copy.copy(caches[model])  # A step replaces a layer's tensors, and edits none.
        cache.layers = [copy.copy(layer) for layer in cache.layers]
        grown[model] = cache
        return model(token, cache=cache).logits

    for model in models.values():
        prefill(model, 64)
    case = f"Gemma 3 1B's first {config.num_hidden_layers} layers"
    times = best_times(models, prefill, 1)
    yield speedup(f"{case}, prefill of {length} tokens", times, at_least=1)
    times = dict.fromkeys(models, 0.0)
    for token in following.split(1, 1):  # Turns of a whole run would differ more than the models.
        step = best_times(models, functools.partial(generate, token=token), 6)
        times = {name: times[name] + step[name] for name in models}
        caches.update(grown)
    yield speedup(f"{case}, {NEW_TOKENS} tokens after {length}", times, at_least=1)
