"""Whatever model is loaded under our name gives eager's results, or an error that says why not."""

import runpy
import sys
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers as tf
from support import models
from support.models import assert_same, padded_batch, results
from transformers import masking_utils

import longattn.hf

REFUSED = 'attn_implementation="longattn" cannot honour'


@pytest.mark.parametrize("side", ["left", "right"])
def test_modernbert_padded_batch(side, launches):
    ours, eager = models.ours_and_eager("modernbert")
    batch = padded_batch([70, 33, 2], side)
    real = batch["attention_mask"]
    assert_same(results(ours, batch, real), results(eager, batch, real))
    assert launches.count_of("forward") >= 2
    assert launches.count_of("backward") >= 2


@pytest.mark.parametrize(
    ("family", "changes", "keys_of_token_6"),
    [
        ("mistral", {"sliding_window": 4}, [3, 4, 5, 6]),
        ("modernbert", {"local_attention": 4}, [4, 5, 6, 7, 8]),
    ],
)
def test_window_holds_exactly_the_promised_keys(family, changes, keys_of_token_6):
    one_layer = {"num_hidden_layers": 1}
    if family == "modernbert":
        one_layer["layer_types"] = ["sliding_attention"]
    ours, _ = models.ours_and_eager(family, **changes, **one_layer)
    embeddings = torch.randn(1, 13, 32, requires_grad=True)
    ours(inputs_embeds=embeddings)[0][0, 6, 0].backward()
    assert embeddings.grad[0].any(dim=1).nonzero().flatten().tolist() == keys_of_token_6


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_models_without_a_window(family, launches):
    ours, eager = models.ours_and_eager(family)
    batch = padded_batch([12, 5], "right")
    real = batch["attention_mask"]
    assert_same(results(ours, batch, real), results(eager, batch, real))
    assert launches


def test_cross_attention_with_a_cache(launches):
    sizes = {name: value for name, value in models.SETTINGS["led"].items() if "max_" not in name}
    config = tf.BartConfig(**sizes, forced_eos_token_id=None)
    actual, expected = (
        models.build(config, name, tf.AutoModelForSeq2SeqLM).generate(
            **padded_batch([4, 2], "right"),
            max_new_tokens=7,
            output_logits=True,
            return_dict_in_generate=True,
        )
        for name in ("longattn", "eager")
    )
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert launches


def gemma3_with_images():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = tf.Gemma3Config(
        text_config=models.SETTINGS["gemma3_text"], vision_config=vision, mm_tokens_per_image=4
    )
    return [models.build(config, name) for name in ("longattn", "eager")]


def test_image_model_takes_text_and_refuses_image_blocks():
    ours, eager = gemma3_with_images()
    ids = models.tokens(1, 14)
    types = torch.zeros_like(ids)
    assert_same(ours(ids, token_type_ids=types)[0], eager(ids, token_type_ids=types)[0])
    types[0, 3:7] = 1
    with pytest.raises(ValueError, match=f"{REFUSED} block_sequence_ids"):
        ours(ids, token_type_ids=types)


def test_tower_that_builds_no_mask(launches):
    pixels = torch.randn(2, 3, 8, 8)
    actual, expected = (model.vision_tower(pixels)[0] for model in gemma3_with_images())
    assert_same(actual, expected)
    assert launches


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("t5", {"d_kv": 8, "d_ff": 16}, "position_bias"),
        ("llama4_text", {"head_dim": 8, "intermediate_size_mlp": 8}, "attention_chunk_size"),
        ("bloom", {}, "computes with the dense attention mask"),
        ("mpnet", {}, "computes with the dense attention mask"),
        ("longformer", {}, r"longattn\.hf\.patch"),
        ("led", {}, r"longattn\.hf\.patch"),
    ],
)
def test_model_is_refused_by_name(family, changes, cause):
    if family == "llama4_text":
        changes = {**changes, "num_key_value_heads": 2}
    config = models.configure(family, **changes)
    ids = models.tokens(1, 8)
    inputs = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    with pytest.raises(ValueError, match=f"{REFUSED}.*{cause}"):
        models.build(config, "longattn")(ids, **inputs)


def test_all_that_a_tokenizer_returns_may_be_passed_on():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 4, "-": 1, "b": 5}, "-"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="-")
    extras = "length", "offsets_mapping", "overflowing_tokens", "special_tokens_mask"
    settings = {"padding": True, "truncation": True, "max_length": 4, "return_tensors": "pt"}
    batch = tokenizer(["a b b a a b", "b"], **settings, **{f"return_{n}": True for n in extras})
    chat = tokenizer.apply_chat_template(
        [{"role": "assistant", "content": "a b"}],
        chat_template="b {% generation %}{{ messages[0].content }}{% endgeneration %}",
        return_assistant_tokens_mask=True,
        return_tensors="pt",
    )
    assert len(batch) == 6 and "assistant_masks" in chat
    model = models.build(models.configure("mistral"), "longattn")
    for inputs in batch, chat:
        plain = model(inputs["input_ids"], inputs["attention_mask"])
        assert torch.equal(model(**inputs)[0], plain[0])


def bounds(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"attention_mask": torch.zeros(1, 1, 8, 8)}, r"attention_mask of shape \(1, 1, 8, 8\)"),
        ({"attention_mask": torch.ones(1, 8, 8)}, r"attention_mask of shape \(1, 8, 8\)"),
        ({"attention_mask": torch.ones(1, 9), "use_cache": False}, "8 queries and 9 keys"),
        ({"attention_mask": {"sliding_attention": None}}, "is_causal=True without a mask"),
        ({"output_attentions": True}, "output_attentions"),
        ({"head_mask": torch.ones(4)}, "head_mask"),
        ({"cu_seq_lens_q": bounds(0, 3, 8)}, "cu_seq_lens_k=None"),
        ({"cu_seq_lens_q": bounds(0, 3, 8), "cu_seq_lens_k": bounds(0, 4, 8)}, "must be equal"),
        ({"cu_seq_lens_q": bounds(0, 3, 7), "cu_seq_lens_k": bounds(0, 3, 7)}, "rise from 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_option_is_refused_by_name(options, cause):
    ours = models.build(models.configure("gemma2"), "longattn")
    with pytest.raises(ValueError, match=f"(?s){REFUSED}.*{cause}"):
        ours(models.tokens(1, 8), **options)


@pytest.mark.parametrize("kind", ["and_mask_function", "or_mask_function"])
def test_custom_overlay_is_refused_by_name(kind):
    def every_other_key(batch, head, query, key):
        return key % 2 == 0

    config = models.build(models.configure("mistral"), "longattn").config
    with pytest.raises(ValueError, match=f"{REFUSED}.*every_other_key"):
        masking_utils.create_causal_mask(
            config, torch.zeros(1, 8, 32), None, None, **{kind: every_other_key}
        )


@pytest.mark.parametrize(
    "use",
    [
        lambda mask, scores: scores + mask,
        lambda mask, scores: mask + scores,
        lambda mask, scores: 1.0 - mask,
        lambda mask, scores: mask[:, :, :, :4],
        lambda mask, scores: mask == 0,
        lambda mask, scores: mask.bool(),
        lambda mask, scores: scores.masked_fill(mask, 0.0),
        lambda mask, scores: torch.cat([scores, mask]),
        lambda mask, scores: torch.nn.functional.scaled_dot_product_attention(*[scores] * 3, mask),
    ],
)
def test_mask_cannot_be_mistaken_for_a_dense_one(use):
    config = models.build(models.configure("mistral"), "longattn").config
    mask = masking_utils.create_causal_mask(config, torch.zeros(1, 8, 32), None, None)
    with pytest.raises((ValueError, AttributeError), match=REFUSED):
        use(mask, torch.zeros(1, 1, 8, 8))


@pytest.mark.parametrize(
    "found", [None, SimpleNamespace(__version__="4.57.1")], ids=["none", "old"]
)
def test_import_says_which_transformers_it_needs(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", found)
    with pytest.raises(ImportError, match=r"needs transformers 5\.20 or later.*pip install"):
        runpy.run_path(longattn.hf.__file__)
