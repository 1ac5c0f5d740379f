"""Sliding-window decoders against transformers' eager attention."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers as tf
from packaging.version import Version
from support import models
from support.models import assert_same, padded_batch, results

every_decoder = pytest.mark.parametrize("family", models.DECODERS)
needs_5_27 = pytest.mark.skipif(
    Version(tf.__version__) < Version("5.27"), reason="older releases build another mask here"
)
DOCUMENTS = (7, 1, 12, 3)
#: The keyword was renamed between the releases of transformers that we support.
CACHE = (
    "cache"
    if "cache" in inspect.signature(tf.MistralModel.forward).parameters
    else "past_key_values"
)


def language_models(family, **changes):
    return models.ours_and_eager(family, tf.AutoModelForCausalLM, **changes)


def packed_row():
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    return {"input_ids": models.tokens(1, sum(DOCUMENTS)), "position_ids": positions}


def one_document_at_a_time(model, ids):
    return torch.cat([model(part)[0] for part in ids.split(DOCUMENTS, dim=1)], dim=1)


@every_decoder
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_batch_gives_eager_states_and_gradients(family, side, launches):
    ours, eager = models.ours_and_eager(family)
    batch = padded_batch([23, 9, 1], side)
    real = batch["attention_mask"]
    assert_same(results(ours.train(), batch, real), results(eager.train(), batch, real))
    assert launches.count_of("forward") >= 2
    assert launches.count_of("backward") >= 2


@pytest.mark.parametrize(
    "family", ["mistral", "gemma2", "gemma3_text", pytest.param("gpt_oss", marks=needs_5_27)]
)
def test_packed_documents_do_not_see_each_other(family):
    ours, eager = models.ours_and_eager(family, use_cache=False)
    row = packed_row()
    actual = results(ours, row)
    assert_same(actual, results(eager, row))
    assert_same(actual["output"], one_document_at_a_time(eager, row["input_ids"]))


def test_rows_of_a_batch_are_packed_differently():
    ours, eager = models.ours_and_eager("gemma2", use_cache=False)
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5, 6], [0, 1, 2, 3, 4, 5, 6, 7, 0, 1]])
    batch = {"input_ids": models.tokens(2, 10), "position_ids": positions}
    assert_same(results(ours, batch), results(eager, batch))


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("family", ["mistral", "modernbert"])
def test_flattening_collator_separates_documents(family, use_cache):
    ours, eager = models.ours_and_eager(family, use_cache=use_cache)
    ids = packed_row()["input_ids"]
    collate = tf.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": part.tolist()} for part in ids[0].split(DOCUMENTS)])
    assert_same(ours(**batch)[0], one_document_at_a_time(eager, ids))


@every_decoder
@pytest.mark.parametrize("cache", ["full", "sliding", "static"])
@pytest.mark.parametrize("lengths", [(3, 3), (11, 4)], ids=["short", "padded"])
def test_greedy_generation_gives_eager_tokens(family, cache, lengths, launches):
    def generate(model):
        options = {
            "full": {CACHE: tf.DynamicCache()},
            "sliding": {},
            "static": {"cache_implementation": "static"},
        }[cache]
        batch = padded_batch(lengths, "left")
        return model.generate(
            **batch, **options, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
        )

    actual, expected = map(generate, language_models(family))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
    assert len(launches) >= 2 * 8


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])
@pytest.mark.parametrize("cache", ["full", "sliding", "static"])
def test_prompt_in_pieces_equals_the_whole(family, cache):
    ours, eager = models.ours_and_eager(family)
    caches = {
        "full": tf.DynamicCache,
        "sliding": lambda: tf.DynamicCache(config=ours.config),
        "static": lambda: tf.StaticCache(config=ours.config, max_cache_len=30),
    }
    ids, state = models.tokens(2, 20), caches[cache]()
    with torch.no_grad():
        pieces = [ours(part, **{CACHE: state})[0] for part in ids.split([2, 1, 4, 9, 1, 3], dim=1)]
        assert_same(torch.cat(pieces, dim=1), eager(ids)[0])


@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_other_decoding_strategies(options):
    ids = models.tokens(1, 4).repeat(1, 3)
    actual, expected = (
        model.generate(ids, max_new_tokens=6, eos_token_id=2, **options)
        for model in language_models("gemma3_text")
    )
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"is_causal": False}),
        ("mistral", {"sliding_window": None}),
        pytest.param("gemma3_text", {"use_bidirectional_attention": True}, marks=needs_5_27),
    ],
    ids=str,
)
def test_other_windows_follow_eager(family, changes):
    ours, eager = models.ours_and_eager(family, **changes)
    batch = padded_batch([19, 8], "right")
    real = batch["attention_mask"]
    assert_same(results(ours, batch, real), results(eager, batch, real))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_rows_that_see_only_padding_stay_finite(family, dtype):
    ours, _ = models.ours_and_eager(family, sliding_window=2)
    attention = []
    projection = ours.layers[0].self_attn.o_proj
    projection.register_forward_pre_hook(lambda _, inputs: attention.append(inputs[0]))
    batch = padded_batch([16, 6], "left")
    found = results(ours.to(dtype), batch, batch["attention_mask"])
    assert all(tensor.isfinite().all() for tensor in found.values())
    assert not attention[0][1, :10].any()
    assert attention[0][1, 10:].any(dim=-1).all()


@every_decoder
def test_autocast_is_as_close_to_float32_as_eager_is(family):
    ours, eager = models.ours_and_eager(family)
    ids = models.tokens(2, 20)
    exact = eager(ids)[0]
    with torch.autocast("cpu", torch.bfloat16):
        errors = [(model(ids)[0] - exact).norm() for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]


def test_dropout_repeats_under_gradient_checkpointing():
    ours, _ = models.ours_and_eager("mistral", attention_dropout=0.3, use_cache=False)
    batch = padded_batch([15, 9], "left")

    def step(seed):
        torch.manual_seed(seed)
        return results(ours.train(), batch)

    plain = step(5)
    assert not torch.allclose(plain["output"], step(6)["output"], atol=1e-2)
    ours.gradient_checkpointing_enable()
    assert_same(step(5), plain)


def test_copies_keep_our_kernels_and_saved_models_do_not_need_them(tmp_path, launches):
    ours, _ = language_models("mistral")
    ids = models.tokens(1, 12)
    expected = ours(ids).logits
    ours.save_pretrained(tmp_path)
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="longattn")
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours)), loaded):
        launches.clear()
        assert_same(twin(ids).logits, expected)
        assert launches
    launches.clear()
    assert_same(tf.AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, expected)
    assert not launches


def test_compiled_model_serves_other_lengths():
    ours, eager = models.ours_and_eager("mistral", use_cache=False, num_hidden_layers=1)
    compiled = torch.compile(ours, backend="eager", dynamic=True)
    for lengths in ([13, 6], [21, 20]):
        batch = padded_batch(lengths, "right")
        real = batch["attention_mask"].bool()
        assert_same(compiled(**batch)[0][real], eager(**batch)[0][real])


@pytest.mark.parametrize("family", ["gemma2", "modernbert"])
def test_exported_model_serves_other_lengths(family):
    ours, eager = models.ours_and_eager(family, use_cache=False)
    traced, other = padded_batch([13, 6], "right"), padded_batch([21, 17], "right")
    sizes = dict.fromkeys(traced, (None, torch.export.Dim.DYNAMIC))
    exported = torch.export.export(ours, (), traced, dynamic_shapes=sizes).module()
    real = other["attention_mask"].bool()
    assert_same(exported(**other)[0][real], eager(**other)[0][real])


@pytest.mark.parametrize("family", ["mistral", "gemma3_text"])
def test_compiled_static_generation_does_not_recompile_for_each_token(family):
    ours, eager = language_models(family)
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    settings = tf.CompileConfig(fullgraph=True, backend=backend, mode=None)
    settings._compile_all_devices = True  # As on a GPU.
    options = {**padded_batch([9, 6], "left"), "max_new_tokens": 10}
    actual = ours.generate(**options, cache_implementation="static", compile_config=settings)
    assert torch.equal(actual, eager.generate(**options))
    assert 1 <= len(graphs) <= 2
