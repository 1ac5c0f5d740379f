"""A patched model is one graph, for `torch.compile` and for `torch.export`."""

import pytest
import torch
from support import models
from support.models import assert_same, padded_batch


def inputs_of(name, model, lengths):
    inputs = padded_batch(lengths, "right") | {"use_cache": False}
    if name == "gemma3":
        inputs["token_type_ids"] = (inputs["input_ids"].cumsum(1) // 200 % 2).long()
    if model.config.is_encoder_decoder:
        return inputs | {"decoder_input_ids": models.tokens(2, 5)}, slice(None)
    return inputs, inputs["attention_mask"].bool()


def operators(graph):
    return {str(node.target) for node in graph.graph.nodes}


@pytest.mark.parametrize("name", ["gemma3", "deepseek_v32", "longt5"])
def test_a_strict_export_follows_other_padding(name):
    ours, stock = models.tiny_patched_and_stock(name)
    exported = torch.export.export(ours, (), inputs_of(name, ours, [32, 20])[0], strict=True)
    assert any("longattn" in operator for operator in operators(exported))
    inputs, real = inputs_of(name, ours, [27, 32])
    assert_same(exported.module()(**inputs)[0][real], stock(**inputs)[0][real], 1e-4)


@pytest.mark.parametrize("name", ["llama4", "big_bird"])
def test_a_full_graph_serves_other_lengths(name):
    ours, stock = models.tiny_patched_and_stock(name)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    torch.compiler.reset()
    for lengths in [32, 20], [41, 44]:
        inputs, real = inputs_of(name, ours, lengths)
        assert_same(compiled(**inputs)[0][real], stock(**inputs)[0][real], 1e-4)


def test_a_full_graph_keeps_packed_documents_apart():
    ours, eager = models.ours_and_eager("gemma2", use_cache=False)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    for period in 7, 9:
        inputs = {
            "input_ids": models.tokens(1, 20),
            "position_ids": torch.arange(20)[None] % period,
        }
        assert_same(compiled(**inputs)[0], eager(**inputs)[0])
