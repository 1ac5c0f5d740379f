"""Patched Longformer and LED against stock transformers."""

import copy
import io

import pytest
import torch
import transformers as tf
from support import children, models
from support.models import assert_same, results
from transformers.models.longformer.modeling_longformer import LongformerSelfAttention

import longattn.hf

both_models = pytest.mark.parametrize("family", ["longformer", "led"])


class Doubled(tf.LongformerModel):
    def forward(self, *arguments, **options):
        return (2 * super().forward(*arguments, **options)[0],)


def make_batch(family, global_tokens=((), (0,), (0, 5, 8))):
    """No length is a multiple of the window, and the samples' numbers of global tokens differ."""
    batch = models.padded_batch([27, 18, 11], "right")
    batch["global_attention_mask"] = torch.zeros_like(batch["input_ids"])
    for row, positions in zip(batch["global_attention_mask"], global_tokens, strict=True):
        row[list(positions)] = 1
    if family == "led":
        batch["decoder_input_ids"] = models.tokens(3, 5)
    return batch


@both_models
@pytest.mark.parametrize(
    "global_tokens", [((), (), ()), ((), (0,), (0, 5, 8)), (range(9), (), (10,))], ids=str
)
def test_states_and_gradients_equal_stock(family, global_tokens, launches):
    patched, stock = models.patched_and_stock(family)
    batch = make_batch(family, global_tokens)
    expected = results(stock, batch)
    assert not launches
    assert_same(results(patched, batch), expected)
    assert launches.count_of("forward") >= 2
    assert launches.count_of("backward") >= 2


@both_models
def test_uneven_global_tokens_equal_row_by_row_runs(family):
    patched, _ = models.patched_and_stock(family)
    batch = make_batch(family)
    rows = [patched(**{name: t[i : i + 1] for name, t in batch.items()})[0] for i in range(3)]
    assert_same(patched(**batch)[0], torch.cat(rows))


@both_models
def test_requested_weights_equal_stock(family):
    patched, stock = models.patched_and_stock(family)
    batch = make_batch(family) | {"output_attentions": True}
    assert_same(results(patched, batch), results(stock, batch))
    actual, expected = patched(**batch), stock(**batch)
    prefix = "encoder_" if family == "led" else ""
    for ours, theirs in zip(*(o[f"{prefix}attentions"] for o in (actual, expected)), strict=True):
        assert_same(ours, theirs)
    # Stock fills the slots that a sample does not use with a uniform row; we leave zeros.
    used = (torch.arange(3) < torch.tensor([0, 1, 3])[:, None])[:, None, None, :]
    name = f"{prefix}global_attentions"
    for ours, theirs in zip(actual[name], expected[name], strict=True):
        assert_same(ours, theirs * used)


def test_led_generates_stock_tokens(launches):
    patched, stock = models.patched_and_stock("led", tf.AutoModelForSeq2SeqLM)
    options = make_batch("longformer") | {"max_new_tokens": 8, "num_beams": 2}
    assert torch.equal(patched.generate(**options), stock.generate(**options))
    assert launches


def test_head_that_sets_its_own_global_token(launches):
    patched, stock = models.patched_and_stock("longformer", tf.AutoModelForSequenceClassification)
    batch = models.padded_batch([20, 9], "right")
    assert_same(results(patched, batch), results(stock, batch))
    assert launches


@both_models
@pytest.mark.parametrize("mode", ["cast", "autocast"])
def test_bfloat16_is_as_close_to_float32_as_stock_is(family, mode):
    pair = models.patched_and_stock(family)
    batch = make_batch(family)
    exact = pair[1](**batch)[0]
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        ours, stock = ((m.bfloat16() if mode == "cast" else m)(**batch)[0] for m in pair)
    assert ours.dtype == stock.dtype
    assert (ours - exact).norm() <= 2 * (stock - exact).norm()


@both_models
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_repeats_dropout(family, reentrant, launches):
    patched, _ = models.patched_and_stock(family, attention_probs_dropout_prob=0.3, use_cache=False)
    batch = make_batch(family)
    torch.manual_seed(3)
    plain = results(patched.train(), batch)
    forwards = launches.count_of("forward")
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(3)
    assert_same(results(patched, batch), plain)
    # A reentrant checkpoint first runs without gradients, which the kernels for decoding may serve.
    assert launches.count_of("forward") + launches.count_of("decode") == 3 * forwards > 0


@pytest.mark.parametrize(
    ("family", "head"),
    [("longformer", tf.AutoModel), ("led", tf.AutoModelForSeq2SeqLM)],
    ids=["longformer", "led"],
)
def test_saved_model_is_byte_for_byte_stock(family, head, tmp_path, launches):
    patched, stock = models.patched_and_stock(family, head)
    assert list(patched.state_dict()) == list(stock.state_dict())
    files = []
    for name, model in {"patched": patched, "stock": stock}.items():
        model.save_pretrained(tmp_path / name)
        files.append({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()})
    assert files[0] == files[1]
    batch = make_batch(family)
    loaded = head.from_pretrained(tmp_path / "patched")(**batch)[0]
    assert not launches
    assert_same(loaded, patched(**batch)[0])


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@both_models
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copy_is_patched_and_independent(family, duplicate, launches):
    patched, stock = models.patched_and_stock(family)
    twin = duplicate(patched)
    assert [type(module) for module in twin.modules()] == [type(m) for m in patched.modules()]
    for parameter in patched.parameters():
        parameter.detach().zero_()
    batch = make_batch(family)
    assert_same(twin(**batch)[0], stock(**batch)[0])
    assert launches


def test_pickle_loads_in_a_process_that_never_patched(tmp_path):
    patched, stock = models.patched_and_stock("longformer")
    batch = make_batch("longformer")
    torch.save((patched, batch, stock(**batch)[0]), tmp_path / "model.pt")
    program = (
        "import sys, torch\n"
        "model, batch, expected = torch.load(sys.argv[1], weights_only=False)\n"
        "torch.testing.assert_close(model(**batch)[0], expected, rtol=0, atol=1e-4)\n"
    )
    children.run_python("-c", program, tmp_path / "model.pt")


def test_patch_keeps_parameters_and_can_be_repeated():
    model = models.build(models.configure("longformer"))
    parameters = list(map(id, model.parameters()))
    holder = torch.nn.ModuleDict({"encoder": model})
    assert longattn.hf.patch(holder) is holder
    classes = [type(module) for module in model.modules()]
    assert longattn.hf.patch(model) is model
    assert [type(module) for module in model.modules()] == classes
    assert list(map(id, model.parameters())) == parameters


def test_subclass_keeps_its_own_forward(launches):
    stock = Doubled(models.configure("longformer")).eval()
    patched = saved_and_loaded(longattn.hf.patch(copy.deepcopy(stock)))
    batch = make_batch("longformer")
    assert_same(patched(**batch)[0], stock(**batch)[0])
    assert launches


def test_a_model_with_two_towers_of_text():
    towers = {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"}
    config = tf.MusicgenConfig(**{k: tf.AutoConfig.for_model(x) for k, x in towers.items()})
    with torch.device("meta"):
        model = longattn.hf.patch(tf.MusicgenForConditionalGeneration(config))
    assert model.decoder.config._attn_implementation == "longattn"


def test_other_models_are_refused():
    with pytest.raises(TypeError, match=r"No sparse layer of Linear.*no attention layer"):
        longattn.hf.patch(torch.nn.Linear(2, 2))
    with pytest.raises(TypeError, match=r"No sparse layer of BloomModel.*BloomAttention"):
        longattn.hf.patch(models.build(models.configure("bloom")))
    with pytest.raises(TypeError, match="got str"):
        longattn.hf.patch("allenai/longformer-base-4096")


@pytest.mark.parametrize("change", ["subclass", "forward"])
def test_customised_attention_is_refused_and_nothing_changes(change):
    model = models.build(models.configure("longformer"))
    last = model.encoder.layer[-1].attention.self
    if change == "subclass":
        last.__class__ = type("Custom", (LongformerSelfAttention,), {})
    else:
        last.forward = last.forward
    classes = [type(module) for module in model.modules()]
    with pytest.raises((TypeError, ValueError), match=change):
        longattn.hf.patch(model)
    assert [type(module) for module in model.modules()] == classes
