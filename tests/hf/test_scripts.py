"""The demo and the example. Tests marked `weights` download real models."""

import codecs
import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from support import models

import longattn.hf

ROOT = Path(__file__).resolve().parents[2]
TEXT = "Déjà vu, “twice”.\n\nA second paragraph."


@pytest.fixture(scope="module")
def demo():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "scripts/demo.py")))


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples/roberta_to_longformer.py")))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
@pytest.mark.parametrize(
    ("mark", "encoding", "option"),
    [
        (b"", "utf-8", None),
        (codecs.BOM_UTF8, "utf-8", None),
        (codecs.BOM_UTF16_LE, "utf-16-le", None),
        (codecs.BOM_UTF16_BE, "utf-16-be", None),
        (codecs.BOM_UTF32_LE, "utf-32-le", None),
        (b"", "cp1252", "cp1252"),
    ],
)
def test_demo_reads_the_same_text_however_it_was_saved(
    demo, tmp_path, mark, encoding, option, line_end
):
    path = tmp_path / "my text.txt"
    path.write_bytes(mark + (TEXT + "\n").replace("\n", line_end).encode(encoding))
    assert demo.read_text(path, option) == TEXT


@pytest.mark.parametrize(
    ("data", "option", "message"),
    [
        (None, None, "No such file"),
        (b" \r\n", None, "holds no text"),
        (b"%PDF-1.7 ...", None, "is a PDF"),
        ("plain".encode("utf-16-le"), None, "--encoding utf-16-le"),
        ("one\ncafé!".encode("cp1252"), None, "line 2: byte 0xe9.*--encoding"),
        (b"plain", "klingon", "not a text encoding"),
    ],
)
def test_demo_explains_a_file_that_it_cannot_read(demo, tmp_path, data, option, message):
    path = tmp_path / "text.txt"
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(demo.DemoError, match=message):
        demo.read_text(path, option)


@pytest.mark.weights
def test_demo_compares_with_sdpa(demo, monkeypatch, capsys, launches):
    monkeypatch.setattr(sys, "argv", ["demo.py", "--tokens", "200"])
    demo.main()
    printed = capsys.readouterr().out
    assert "the first 200 of" in printed
    assert 0 < float(re.search(r"hidden states: (\S+)", printed)[1]) < 1e-4
    assert launches.count_of("forward") >= 22


@pytest.mark.weights
def test_modernbert_base_on_a_padded_batch(demo, launches):
    tokenizer = tf.AutoTokenizer.from_pretrained(demo.MODEL)
    texts = [demo.default_text(), "A short sentence, and then a great deal of padding."]
    batch = tokenizer(texts, padding=True, truncation=True, max_length=200, return_tensors="pt")
    model = tf.AutoModel.from_pretrained(demo.MODEL, attn_implementation="longattn")
    real = batch.attention_mask.bool()
    with torch.no_grad():
        actual = model(**batch)[0][real]
        model.set_attn_implementation("sdpa")
        expected = model(**batch)[0][real]
    assert (actual - expected).norm() < 1e-4 * expected.norm()
    assert launches.count_of("forward") >= 22


def test_conversion_equals_roberta_within_one_window_and_then_learns(example, launches):
    config = models.configure("roberta", max_position_embeddings=18)
    roberta = models.build(config, head=tf.AutoModelForMaskedLM)
    model = longattn.hf.patch(example.to_longformer(roberta, length=60, window=32))
    ids = models.tokens(2, 16)
    actual = model(ids, global_attention_mask=(ids % 5 == 0).long()).logits
    models.assert_same(actual, roberta(ids).logits)

    documents = torch.full((1, 60), 7)
    batch = example.mask_tokens(documents[0], mask_id=3, seed=0)
    before = example.evaluate("before", model, batch)
    assert before == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    example.fine_tune(model, documents, mask_id=3, steps=3)
    assert example.evaluate("after", model, batch) < before
    assert launches.count_of("backward")


@pytest.mark.weights
def test_converted_roberta_base_has_stock_loss_on_4096_tokens(example, launches):
    name = "FacebookAI/roberta-base"
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    document = example.split_into_documents(tokenizer, example.language_reference(), 4096)[0]
    batch = example.mask_tokens(document, tokenizer.mask_token_id, seed=0)
    model = example.to_longformer(tf.RobertaForMaskedLM.from_pretrained(name), 4096)
    stock = example.evaluate("stock", model, batch)
    assert not launches
    patched = example.evaluate("patched", longattn.hf.patch(model), batch)
    assert launches.count_of("forward") >= 12
    assert patched == pytest.approx(stock, rel=1e-5)
    assert stock < 5  # Guessing among 50,265 tokens gives 10.8.
