"""ModernBERT-base at 8192 tokens, end to end, beside transformers' SDPA. Downloads the model."""

import functools
import time
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from harness import OURS, Figure, amount, speedup

import longattn.hf  # noqa: F401

MODEL = "answerdotai/ModernBERT-base"
#: A pass takes many seconds, so there are fewer rounds than in a race, and they give the results.
ROUNDS = 2


def run(quick: bool) -> Iterator[Figure]:
    length = 128 if quick else 8192
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = topics["specialnames"]  # A chapter of Python's language reference.
    ids = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
    model = transformers.AutoModel.from_pretrained(MODEL, dtype="float32").eval()
    encode = functools.partial(timed_pass, model)

    names = [OURS, "sdpa"]
    states, times = {}, dict.fromkeys(names, float("inf"))
    for name in names:
        encode(name, ids[:, :64])
    for turn in range(1 if quick else ROUNDS):
        for name in reversed(names) if turn % 2 else names:
            states[name], seconds = encode(name, ids)
            times[name] = min(times[name], seconds)

    case = f"ModernBERT-base, {ids.shape[1]} tokens"
    difference, expected = states[OURS] - states["sdpa"], states["sdpa"]
    largest = f"largest entry {difference.abs().max() / expected.abs().max():.1e} of the largest"
    relative = float(difference.norm() / expected.norm())
    yield amount(f"{case}, difference from sdpa", relative, "of the norm", largest, at_most=1e-4)
    yield speedup(f"{case}, end to end", times, at_least=1.5)


@torch.inference_mode()
def timed_pass(model: Any, implementation: str, ids: torch.Tensor) -> tuple[torch.Tensor, float]:
    model.set_attn_implementation(implementation)
    start = time.perf_counter()
    return model(ids).last_hidden_state, time.perf_counter() - start
