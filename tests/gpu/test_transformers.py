"""Models of transformers on the device, against their own attention on the CPU."""

from unittest import mock

import pytest
import torch
import transformers as tf
from support import models
from support.models import assert_same, padded_batch, results

from longattn.hf import _indexed, _mask

#: The other layers, too, now add in another order.
TOLERANCE = 1e-4


def moved(tensors, device):
    return {name: tensor.to(device) for name, tensor in tensors.items()}


def assert_same_step(ours, reference, batch, device):
    real = batch.get("attention_mask") if not reference.config.is_encoder_decoder else None
    ours.to(device).tie_weights()  # A move to the simulated device unties them.
    actual = results(ours, moved(batch, device), real)
    assert_same(moved(actual, "cpu"), results(reference, batch, real), TOLERANCE)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", [*models.DECODERS, "modernbert", "bert"])
def test_a_padded_batch(family, side, device):
    assert_same_step(*models.ours_and_eager(family), padded_batch([23, 9, 2], side), device)


@pytest.mark.parametrize("family", ["mistral", "gemma2"])
def test_packed_documents(family, device):
    positions = torch.cat([torch.arange(length) for length in (7, 1, 12, 3)])[None]
    batch = {"input_ids": models.tokens(*positions.shape), "position_ids": positions}
    assert_same_step(*models.ours_and_eager(family, use_cache=False), batch, device)


@pytest.mark.parametrize("cache", [{}, {"cache_implementation": "static"}], ids=str)
@pytest.mark.parametrize("family", models.DECODERS)
def test_greedy_generation(family, cache, device):
    def logits(model, device):
        options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        batch = moved(padded_batch((11, 4), "left"), device)
        made = model.to(device).generate(**batch, **cache, **options, disable_compile=True)
        return torch.stack(made.logits).cpu()

    ours, eager = models.ours_and_eager(family, tf.AutoModelForCausalLM)
    assert_same(logits(ours, device), logits(eager, "cpu"), TOLERANCE)


@pytest.mark.parametrize("global_tokens", [[], [0, 5]], ids=str)
@pytest.mark.parametrize("family", ["longformer", "led"])
def test_a_patched_model(family, global_tokens, device):
    batch = padded_batch([27, 18, 11], "right")
    batch["global_attention_mask"] = torch.zeros_like(batch["input_ids"])
    batch["global_attention_mask"][1:, global_tokens] = 1
    if family == "led":
        batch["decoder_input_ids"] = models.tokens(3, 5)
    assert_same_step(*models.patched_and_stock(family), batch, device)


@pytest.mark.parametrize("family", ["gpt_oss", "modernbert"])
def test_bfloat16_is_as_close_to_float32_as_eager_is(family, device):
    ours, eager = models.ours_and_eager(family)
    ids = models.tokens(2, 40)
    exact = eager(ids)[0]
    actual, plain = (x.to(device, torch.bfloat16)(ids.to(device))[0].cpu() for x in (ours, eager))
    assert (actual - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("name", ["t5gemma2", "deepseek_v32", "big_bird", "longt5", "pegasus_x"])
def test_ranges_picks_and_biases(name, device):
    # With few heads, an indexer's scores tie at 0, and each device's `topk` picks other keys.
    changes = {"index_n_heads": 32} if name == "deepseek_v32" else {}
    ours, stock = models.tiny_patched_and_stock(name, **changes)
    batch = padded_batch([33, 18], "right")
    if stock.config.is_encoder_decoder:
        batch["decoder_input_ids"] = models.tokens(2, 5)
    assert_same_step(ours, stock, batch, device)


@pytest.mark.parametrize(
    ("name", "length"),
    [
        *[(name, 33) for name in ("big_bird", "gemma3", "gpt_neo", "longt5", "minimax_m3_vl")],
        *[(name, 33) for name in ("deepseek_v32", "pegasus_x", "t5gemma2")],
        ("deepseek_v32", 32),  # Its picks are now masked, and not gathered.
    ],
)
def test_no_mask_and_no_attention_layer_waits(name, length, device, no_waiting, monkeypatch):
    """The rest of a model is stock's code, some of which does."""
    monkeypatch.setattr(_indexed, "_SCORES_AT_ONCE", (1, 1))
    model = models.tiny_patched_and_stock(name)[0].to(device)
    batch = padded_batch([length, 18], "right")
    if name == "gemma3":
        batch["token_type_ids"] = (torch.arange(length) // 7 % 2).repeat(2, 1)
    if model.config.is_encoder_decoder:
        batch["decoder_input_ids"] = models.tokens(2, 5)
    batch = moved(batch, device) | {"use_cache": False}
    if name == "big_bird":  # Its blocks go to the device once for each length.
        model(**batch)
    layers = [x for x in model.modules() if type(x).__name__.endswith("Attention")]
    layers = [x for x in layers if not set(x.children()) & set(layers)]
    outputs = {}
    for layer in layers:
        layer.forward = no_waiting()(layer.forward)
        layer.register_forward_hook(lambda layer, _, found: outputs.update({layer: found[0]}))
    masks = {"longattn": no_waiting()(_mask.build_mask)}
    with mock.patch.dict(tf.AttentionMaskInterface._global_mapping, masks):
        model(**batch)
    assert len(outputs) >= 2
    with no_waiting():
        for layer, output in outputs.items():
            output.sum().backward(inputs=list(layer.parameters()), retain_graph=True)
