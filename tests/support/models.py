"""Small random models from transformers, and ways to compare two of them."""

import copy
import importlib
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as tf

import longattn.hf

VOCABULARY = 64
PAD = 1
_SWEEP = Path(__file__).resolve().parents[2] / "scripts" / "sweep"

_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": None,
    # The default of 0.02 makes every softmax uniform, which would hide a wrong scale or cap.
    "initializer_range": 0.3,
}
_DECODER = {**_COMMON, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 5}
_BOTH_LAYER_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_DECODER, **_BOTH_LAYER_TYPES, "query_pre_attn_scalar": 5}
_KEY_BIASES = ("key.bias", "key_global.bias", "k_proj.bias")
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}

SETTINGS = {
    "mistral": _DECODER,
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 2.0},
    "gemma3_text": _GEMMA,
    "gpt_oss": {**_DECODER, **_BOTH_LAYER_TYPES, **_EXPERTS},
    "modernbert": {**_COMMON, **_BOTH_LAYER_TYPES, "local_attention": 6, "cls_token_id": 2},
    "longformer": {**_COMMON, "attention_window": [4, 8], "max_position_embeddings": 128},
    "led": {
        **{name: _COMMON[name] for name in ("vocab_size", "pad_token_id", "eos_token_id")},
        **{f"{side}_layers": 2 for side in ("encoder", "decoder")},
        **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 32 for side in ("encoder", "decoder")},
        "d_model": 32,
        "attention_window": [4, 8],
        "init_std": 0.3,
        "max_encoder_position_embeddings": 128,
        "max_decoder_position_embeddings": 32,
    },
}
DECODERS = ("mistral", "gemma2", "gemma3_text", "gpt_oss")


def configure(family, **changes):
    settings = {**SETTINGS.get(family, _COMMON), **changes}
    if family == "modernbert":
        settings.setdefault("sep_token_id", 3)
    return tf.AutoConfig.for_model(family, **settings)


def build(config, implementation="eager", head=tf.AutoModel):
    """The same configuration and head always give the same weights."""
    torch.manual_seed(0)
    return head.from_config(copy.deepcopy(config), attn_implementation=implementation).eval()


def ours_and_eager(family, head=tf.AutoModel, **changes):
    config = configure(family, **changes)
    return build(config, "longattn", head), build(config, "eager", head)


def patched_and_stock(family, head=tf.AutoModel, **changes):
    stock = build(configure(family, **changes), head=head)
    return longattn.hf.patch(copy.deepcopy(stock)), stock


def sweep(name):
    """Import a module of scripts/sweep."""
    with mock.patch.object(sys, "path", [str(_SWEEP), *sys.path]):
        return importlib.import_module(name)


def tiny(name, **changes):
    """Return the sweep's eager model, where the installed transformers has today's models."""
    if tuple(map(int, tf.__version__.split(".")[:2])) < (5, 27):
        pytest.skip("the sweep describes the models of transformers 5.27")
    return sweep("tiny").build(name, **changes)


def tiny_patched_and_stock(name, **changes):
    stock = tiny(name, **changes)
    return longattn.hf.patch(copy.deepcopy(stock)), stock


def tokens(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(4, VOCABULARY, (batch, length), generator=generator)


def padded_batch(lengths, side):
    positions = torch.arange(max(lengths))
    mask = positions < torch.tensor(lengths)[:, None]
    mask = mask.flip(1) if side == "left" else mask
    ids = tokens(*mask.shape).masked_fill(~mask, PAD)
    return {"input_ids": ids, "attention_mask": mask.long()}


def results(model, inputs, real=None):
    """Return the first output at the real tokens, and every parameter's gradient, by name."""
    model.zero_grad()
    output = model(**inputs)[0]
    output = output if real is None else output[real.bool()]
    noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    (output * noise.to(output)).sum().backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"output": output.detach(), **gradients}


def assert_same(actual, expected, tolerance=2e-5):
    """Compare tensors, or dictionaries of them, relative to each one's largest entry.

    A key bias has no effect on a softmax, so its gradient is rounding noise in both models. Every
    scale therefore has a floor, a hundredth of the largest scale in the dictionary, and such a
    gradient is compared with zero, not with the other model's noise.
    """
    if isinstance(expected, torch.Tensor):
        actual, expected = {"output": actual}, {"output": expected}
    assert actual.keys() == expected.keys()
    scales = {name: float(tensor.detach().abs().max()) for name, tensor in expected.items()}
    floor = max(scales.values()) / 100
    for name, wanted in expected.items():
        allowed = tolerance * (scales[name] if name == "output" else max(scales[name], floor))
        is_noise = name.endswith(_KEY_BIASES) and scales[name] < allowed  # Rotation gives it a use.
        torch.testing.assert_close(
            actual[name],
            torch.zeros_like(wanted) if is_noise else wanted,
            rtol=0,
            atol=allowed,
            msg=lambda text, name=name: f"{name}: {text}",
        )
