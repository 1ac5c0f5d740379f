"""ModernBERT-base at 8192 tokens, end to end, beside transformers' SDPA. Downloads the model."""

import functools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from harness import OURS, Figure, amount, speedup, time_calls

import longattn.hf  # noqa: F401

MODEL = "answerdotai/ModernBERT-base"


def run(quick: bool) -> Iterator[Figure]:
    length = 128 if quick else 8192
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
    text = topics["specialnames"]  # A chapter of Python's language reference.
    ids = tokenizer(text, truncation=True, max_length=length, return_tensors="pt").input_ids
    model = transformers.AutoModel.from_pretrained(MODEL, dtype="float32").eval()

    @torch.inference_mode()
    def encode(implementation: str) -> torch.Tensor:
        model.set_attn_implementation(implementation)
        return model(ids).last_hidden_state

    calls = {name: functools.partial(encode, name) for name in (OURS, "sdpa")}
    states = {name: call() for name, call in calls.items()}
    times = time_calls(calls, seconds=0)

    case = f"ModernBERT-base, {ids.shape[1]} tokens"
    difference, expected = states[OURS] - states["sdpa"], states["sdpa"]
    largest = f"largest entry {difference.abs().max() / expected.abs().max():.1e} of the largest"
    relative = float(difference.norm() / expected.norm())
    yield amount(f"{case}, difference from sdpa", relative, "of the norm", largest, at_most=1e-4)
    yield speedup(f"{case}, end to end", times, at_least=1.5)
