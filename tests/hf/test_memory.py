"""No adapter makes a tensor that grows faster than the input."""

import pytest
import torch
from support import models
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import longattn.hf
from longattn.hf import _indexed

HIDDEN = 32
#: Eight float32 hidden states. A square mask exceeds this from 1024 tokens up, even as bool.
BYTES_PER_TOKEN = 8 * 4 * HIDDEN
ONE_LAYER = {"num_hidden_layers": 1}


class TensorLimit(TorchDispatchMode):
    """Fails at the first tensor over the limit, judging views by their shape: before any copy."""

    def __init__(self, length):
        super().__init__()
        self.limit = BYTES_PER_TOKEN * length

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.nbytes > self.limit:
                raise MemoryError(f"{function} made a tensor of shape {tuple(tensor.shape)}")
        return result


def long_model(family, length, ours):
    """One layer that sees 64 keys on a side."""
    changes = {
        "mistral": {**ONE_LAYER, "sliding_window": 65, "use_cache": False},
        "modernbert": {**ONE_LAYER, "local_attention": 128, "layer_types": ["sliding_attention"]},
        "longformer": {**ONE_LAYER, "attention_window": 128, "max_position_embeddings": length + 2},
        "led": {
            "encoder_layers": 1,
            "attention_window": 128,
            "max_encoder_position_embeddings": length + 128,
        },
    }[family]
    config = models.configure(family, **changes)
    if family in ("mistral", "modernbert"):
        return models.build(config, "longattn" if ours else "sdpa")
    model = models.build(config)
    model = longattn.hf.patch(model) if ours else model
    return model.encoder if family == "led" else model


def train_within_limit(family, length, ours):
    model = long_model(family, length, ours)
    inputs = models.padded_batch([length], "right")
    inputs["attention_mask"][:, -10:] = 0
    if family == "mistral":
        inputs = {
            "input_ids": inputs["input_ids"],
            "position_ids": torch.arange(length)[None] % 999,
        }
    elif family != "modernbert":
        inputs["global_attention_mask"] = (torch.arange(length) == 0).long()[None]
    with TensorLimit(length):
        model(**inputs)[0].square().mean().backward()


@pytest.mark.parametrize("family", ["mistral", "modernbert", "longformer", "led"])
def test_100k_tokens_make_no_large_tensor(family, launches):
    with pytest.raises(MemoryError):
        train_within_limit(family, 2048, ours=False)
    train_within_limit(family, 100_000, ours=True)
    assert launches.count_of("backward")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek_v32", {"num_hidden_layers": 1, "layer_types": ["indexed_attention"]}),
        ("qwen4", {"hc_lowrank": 8, "num_hidden_layers": 1, "layer_types": ["indexed_attention"]}),
        ("longt5", {"num_layers": 1, "global_block_size": 2}),
    ],
)
def test_patch_removes_what_else_is_quadratic(name, changes, monkeypatch):
    monkeypatch.setattr(_indexed, "_SCORES_AT_ONCE", (2**18, 2**18))
    pair = models.tiny_patched_and_stock(name, **changes)
    ours, stock = (model.encoder if name == "longt5" else model.model for model in pair)
    ids = models.tokens(1, 2048)
    with TensorLimit(2048):
        ours(ids, use_cache=False)[0].square().mean().backward()
        with pytest.raises(MemoryError):
            stock(ids, use_cache=False)
