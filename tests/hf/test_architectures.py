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


def test_blocks_of_an_image_see_each_other_and_text_alone_costs_no_more(launches):
    ours, eager = gemma3_with_images()
    ids = models.tokens(1, 14)
    inputs = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids)}
    text = results(ours, inputs)
    assert_same(text, results(eager, inputs))
    assert launches.count_of("forward") == 2
    inputs["token_type_ids"][0, 3:10] = 1
    image = results(ours, inputs)
    assert_same(image, results(eager, inputs))
    assert not torch.allclose(image["output"], text["output"], atol=1e-2)


def test_tower_that_builds_no_mask(launches):
    pixels = torch.randn(2, 3, 8, 8)
    actual, expected = (model.vision_tower(pixels)[0] for model in gemma3_with_images())
    assert_same(actual, expected)
    assert launches


@pytest.mark.parametrize("family", ["longformer", "led"])
def test_model_is_refused_by_name(family):
    config, ids = models.configure(family), models.tokens(1, 8)
    inputs = {"decoder_input_ids": ids} if config.is_encoder_decoder else {}
    with pytest.raises(ValueError, match=rf"{REFUSED}.*longattn\.hf\.patch"):
        models.build(config, "longattn")(ids, **inputs)


@pytest.mark.parametrize("family", ["bloom", "mpnet"])
def test_model_that_applies_the_mask_itself_gets_eagers(family):
    ours, eager = models.ours_and_eager(family)
    batch = padded_batch([12, 5], "right")
    assert torch.equal(ours(**batch)[0], eager(**batch)[0])


def test_position_bias_of_t5(launches):
    ours, eager = models.ours_and_eager("t5", d_kv=8, d_ff=16)
    batch = padded_batch([12, 5], "right") | {"decoder_input_ids": models.tokens(2, 6)}
    assert_same(results(ours, batch), results(eager, batch))
    assert launches.count_of("backward")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_ready_made_mask(dtype):
    ours, eager = (model.to(dtype) for model in models.ours_and_eager("gemma2"))
    seen = torch.rand(2, 1, 9, 9, generator=torch.Generator().manual_seed(0)) < 0.5
    seen |= torch.eye(9, dtype=torch.bool)
    seen[0, 0, 3] = seen[0, 0, :, 3] = False
    additive = torch.zeros(seen.shape, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)
    inputs, real = {"input_ids": models.tokens(2, 9)}, seen[:, 0].any(2)
    expected = results(eager, inputs | {"attention_mask": additive}, real)
    for mask in seen, additive:
        actual = results(ours, inputs | {"attention_mask": mask}, real)
        assert_same(
            actual, expected, 200 * torch.finfo(dtype).eps if dtype == torch.float32 else 0.1
        )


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
        ({"attention_mask": torch.ones(1, 1, 8, 8).long()}, "dtype torch.int64"),
        ({"indices": torch.zeros(1, 8, 2).long()}, "indices without their mask"),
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


@pytest.mark.parametrize(
    "found", [None, SimpleNamespace(__version__="4.57.1")], ids=["none", "old"]
)
def test_import_says_which_transformers_it_needs(found, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", found)
    with pytest.raises(ImportError, match=r"needs transformers 5\.20 or later.*pip install"):
        runpy.run_path(longattn.hf.__file__)
