"""A sample of the sweep, and what it does not try in the families that `patch` changes."""

import functools
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from support import models
from support.models import assert_same, padded_batch, results
from transformers.modeling_layers import GradientCheckpointingLayer

import longattn.hf
from longattn.hf import _indexed, _parts

SAMPLE = {
    "big_bird": {"select"},
    "bigbird_pegasus": {"select"},
    "deepseek_v32": {"select"},
    "gemma4": {"window", "ranges"},
    "gpt_neo": {"window"},
    "inkling2": {"tensor bias"},
    "llama4": {"ranges"},
    "longt5": {"window", "tensor bias"},
    "minimax_m3_vl": {"select"},
    "moonshine_streaming": {"window"},
    "pegasus_x": {"ranges"},
    "qwen4": {"select"},
    "swin": {"tensor bias"},
    "t5gemma2": {"window", "ranges"},
}
CHANGED = ["big_bird", "deepseek_v32", "gpt_neo", "longt5", "minimax_m3_vl", "pegasus_x"]
PAGE = Path(__file__).resolve().parents[2] / "docs" / "transformers.md"


def inputs_of(model, lengths=(37, 22)):
    batch = padded_batch(lengths, "right")
    if model.config.is_encoder_decoder:
        return batch | {"decoder_input_ids": models.tokens(len(lengths), 5)}, None
    return batch, batch["attention_mask"]


@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_the_sweep(name):
    models.tiny("mistral")
    verdict = models.sweep("compare").judge(name)
    assert (verdict.outcome, verdict.forms) == ("equal", SAMPLE[name]), verdict.detail


def test_the_sweep_notices_a_wrong_window(monkeypatch):
    model, window = models.tiny("mistral"), longattn.Window
    monkeypatch.setattr(_parts.Part, "pattern", lambda part, _: window(part.left + 1, part.right))
    assert models.sweep("compare").judge_model(model).outcome == "wrong"


def test_the_page_lists_what_the_sweep_finds():
    models.tiny("mistral")
    listing = re.search(r"(?s)<!--.*?-->(.*)<!--", PAGE.read_text())[1]
    assert set(re.findall(r"`(\w+)`[,.]", listing)) == set(models.sweep("tiny").architectures())


@pytest.mark.parametrize(
    ("name", "changes"),
    [("swinv2", {}), ("sam", {}), ("big_bird", {"attention_type": "original_full"})],
)
def test_a_refused_model_is_left_as_it_was(name, changes):
    model = models.tiny(name, **changes)
    classes = [type(module) for module in model.modules()]
    with pytest.raises(TypeError, match=r"No sparse layer.*attention code of its own"):
        longattn.hf.patch(model)
    assert [type(module) for module in model.modules()] == classes
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize("name", CHANGED)
def test_a_patched_model_pickles_checkpoints_and_saves_as_stock(name, launches, tmp_path):
    no_dropout = {"dropout": 0.0} if name == "pegasus_x" else {}
    ours, stock = models.tiny_patched_and_stock(name, **no_dropout)
    ours = longattn.hf.patch(pickle.loads(pickle.dumps(ours)))
    inputs, real = inputs_of(ours)
    inputs["use_cache"] = False
    expected = results(stock, inputs, real)
    ours.gradient_checkpointing_enable()
    for module in ours.modules():  # As in training, but with no dropout and the same blocks.
        module.training = isinstance(module, GradientCheckpointingLayer)
    assert_same(results(ours, inputs, real), expected, 1e-4)
    assert launches.count_of("backward")
    for model, folder in (ours, "ours"), (stock, "stock"):
        model.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "ours" / file.name).read_bytes()


@pytest.mark.parametrize("name", CHANGED)
def test_eager_attention_and_its_weights_can_be_had_back(name):
    ours, stock = models.tiny_patched_and_stock(name)
    ours.set_attn_implementation("eager")
    inputs, _ = inputs_of(ours)
    actual, expected = (model(**inputs, output_attentions=True) for model in (ours, stock))
    for field in expected:
        if "attentions" in field or field == "logits":
            torch.testing.assert_close(actual[field], expected[field])


@pytest.mark.parametrize("name", ["big_bird", "pegasus_x"])
def test_a_configuration_may_ask_for_the_weights(name):
    pair = [models.tiny(name, output_attentions=True, dropout=0.0) for _ in range(2)]
    longattn.hf.patch(pair[0])
    pair = [x.base_model if name == "big_bird" else x.model.encoder for x in pair]
    pair[0].gradient_checkpointing_enable()
    for module in pair[0].modules():
        module.training = isinstance(module, GradientCheckpointingLayer)
    actual, expected = (model(**padded_batch((37, 22), "right")) for model in pair)
    assert len(expected.attentions) == 2
    torch.testing.assert_close(actual.attentions, expected.attentions)
    actual[0].sum().backward()


@pytest.mark.parametrize("name", ["deepseek_v32", "longformer", "longt5"])
def test_a_model_that_has_been_dispatched_can_be_patched(name, launches):
    ours, stock = models.tiny(name), models.tiny(name)
    called = set()

    def hooked(module, *arguments, **options):
        called.add(module)
        return module._old_forward(*arguments, **options)

    for module in ours.modules():  # This is how accelerate serves `device_map`.
        module._old_forward, module.forward = module.forward, functools.partial(hooked, module)
    inputs, real = inputs_of(longattn.hf.patch(ours))
    assert_same(results(ours, inputs, real), results(stock, inputs, real), 1e-4)
    assert launches.count_of("backward")
    assert {x for x in ours.modules() if "Attention" in type(x).__name__} <= called


def test_gpt_neo_loads_by_name(launches, tmp_path):
    stock = models.tiny("gpt_neo")
    stock.save_pretrained(tmp_path)
    ours = tf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="longattn")
    inputs, real = inputs_of(ours)
    assert_same(results(ours, inputs, real), results(stock, inputs, real), 1e-4)
    assert launches.count_of("backward") == 2


@pytest.mark.parametrize("name", ["deepseek_ocr2", "unlimited_ocr"])
def test_a_model_with_a_tower_of_sam_loads_by_name(name):
    models.tiny("mistral")
    text = {"num_hidden_layers": 1, "mlp_layer_types": ["dense"]}
    config = tf.AutoConfig.for_model(name, text_config=text)
    with torch.device("meta"):
        model = tf.AutoModel.from_config(config, attn_implementation="longattn")
    assert model.language_model.config._attn_implementation == "longattn"


@pytest.mark.parametrize(
    ("length", "size", "random"), [(1024, 64, 3), (1024, 32, 2), (200, 8, 3), (64, 4, 2)]
)
def test_bigbird_trains_with_stocks_random_blocks(length, size, random):
    changes = {"block_size": size, "num_random_blocks": random, "max_position_embeddings": 1024}
    ours, stock = models.tiny_patched_and_stock("big_bird", hidden_dropout_prob=0.0, **changes)
    inputs, real = inputs_of(ours, (length, length // 2 + 3))
    state = np.random.get_state()[1].copy()
    actual = results(ours.train(), inputs, real)
    assert (np.random.get_state()[1] == state).all()
    assert_same(actual, results(stock.train(), inputs, real), 1e-4)


def test_bigbird_learns_after_a_pass_in_inference_mode():
    ours, stock = models.tiny_patched_and_stock("big_bird")
    inputs, real = inputs_of(ours, (92, 22))
    with torch.inference_mode():
        ours(**inputs)
    assert_same(results(ours, inputs, real), results(stock, inputs, real), 1e-4)


def test_bigbird_stays_patched_after_a_short_input(launches):
    ours, stock = models.tiny_patched_and_stock("big_bird")
    short, long = padded_batch([9, 5], "right"), padded_batch([40], "right")
    assert torch.equal(ours(**short)[0], stock(**short)[0])
    for model in ours, stock:
        model.bert.set_attention_type("block_sparse")
    assert_same(ours(**long)[0], stock(**long)[0])
    assert launches


@pytest.mark.parametrize("kind", ["local", "transient-global"])
@pytest.mark.parametrize("lengths", [(3, 2), (150, 3), (41, 40)], ids=str)
def test_longt5_at_lengths_that_fill_no_block_or_pass_the_buckets(kind, lengths):
    buckets = {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 12}
    ours, stock = models.tiny_patched_and_stock("longt5", encoder_attention_type=kind, **buckets)
    inputs, _ = inputs_of(ours, lengths)
    # With no full block, whether the sums' parameters get zeros or no gradient is of no account.
    found = [{k: x for k, x in results(m, inputs).items() if x.any()} for m in (ours, stock)]
    assert_same(*found, 1e-4)


@pytest.mark.parametrize("name", ["deepseek_v32", "qwen4"])
def test_an_indexer_in_pieces_picks_what_stock_does(name, monkeypatch):
    monkeypatch.setattr(_indexed, "_SCORES_AT_ONCE", (1, 1))
    ours, stock = models.tiny_patched_and_stock(name, layer_types=["indexed_attention"] * 2)
    assert models.sweep("compare").judge_model(stock).outcome == "equal"
    bounds = torch.tensor([0, 13, 14, 43, 60], dtype=torch.int32)
    packed = {"input_ids": models.tokens(1, 60), "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    packed["position_ids"] = torch.cat([torch.arange(n) for n in bounds.diff()])[None]
    packed["use_cache"] = False
    assert_same(results(ours, packed), results(stock, packed), 1e-4)


@pytest.mark.parametrize("by_name", [False, True])
@pytest.mark.parametrize(("length", "family"), [(256, "tiled"), (257, "gather")])
def test_picks_are_gathered_only_among_many_keys(length, family, by_name, launches):
    ours, stock = (models.tiny("deepseek_v32", index_topk=64) for _ in range(2))
    ours.set_attn_implementation("longattn") if by_name else longattn.hf.patch(ours)
    inputs, real = inputs_of(ours, (length, 22))
    assert_same(results(ours, inputs, real), results(stock, inputs, real), 1e-4)
    assert launches.count_of("backward") == launches.count_of(f"{family}_backward") > 0


def test_picked_blocks_by_name_alone_ask_for_patch():
    model = models.tiny("minimax_m3_vl")
    model.set_attn_implementation("longattn")
    with pytest.raises(ValueError, match=r"block_indices.*longattn\.hf\.patch"):
        model(models.tokens(1, 9))


def test_an_indexer_that_ignores_documents_is_refused_them():
    ours, _ = models.tiny_patched_and_stock("kolibri1_1")
    bounds = torch.tensor([0, 4, 9])
    with pytest.raises(ValueError, match="picks across documents"):
        ours(models.tokens(1, 9), cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)


def test_llama4_counts_chunks_from_the_start_of_each_document():
    ours, stock = models.tiny_patched_and_stock("llama4")
    ids, bounds = models.tokens(1, 40), torch.tensor([0, 13, 40])
    positions = torch.cat([torch.arange(n) for n in bounds.diff()])[None]
    packed = ours(ids, position_ids=positions, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    traced = compiled(ids, use_cache=False, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    for found in packed, traced:
        assert_same(found.logits[:, 13:], stock(ids[:, 13:]).logits, 1e-4)


@pytest.mark.parametrize("name", ["big_bird", "gpt_neo", "longformer"])
def test_a_model_that_ignores_documents_says_so(name):
    ours, stock = models.tiny_patched_and_stock(name)
    bounds = torch.tensor([0, 13, 40])
    packed = {"input_ids": models.tokens(1, 40), "cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    with pytest.warns(UserWarning, match="ignores cu_seq_lens_q"):
        assert_same(pickle.loads(pickle.dumps(ours))(**packed)[0], stock(**packed)[0], 1e-4)


@pytest.mark.parametrize("name", ["bigbird_pegasus", "pegasus_x"])
def test_only_the_half_that_ignores_documents_says_so(name, recwarn):
    ours, _ = models.tiny_patched_and_stock(name)
    ids, bounds = models.tokens(1, 40), torch.tensor([0, 13, 40])
    ours(ids, decoder_input_ids=ids, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    warned = [str(x.message).split()[0] for x in recwarn if "ignores cu_seq" in str(x.message)]
    assert warned == [type(ours.get_encoder()).__name__]


def test_gemma4_computes_only_the_last_token_in_layers_that_share_keys():
    ours, stock = models.tiny_patched_and_stock("gemma4")
    inputs = padded_batch([37, 22], "left") | {"logits_to_keep": 3}
    with torch.no_grad():
        assert_same(ours(**inputs).logits, stock(**inputs).logits, 1e-4)
