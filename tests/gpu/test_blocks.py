"""Launches that would be too small for a GPU are split, and prepared masks cost no operation."""

from unittest import mock

import pytest
import torch
from support import models, oracle

from longattn import Window
from longattn.ops import _masks
from longattn.ops._backends.cuda import tiled

pytestmark = pytest.mark.emulated
MULTIPROCESSORS = 132


def blocks_at_work(call):
    """Return each tiled launch's blocks, if every line is as short as one tile."""
    with mock.patch.object(tiled, "launch", wraps=tiled.launch) as launch:
        call()
    runs = [x.args[2] for x in launch.call_args_list if "ward" in x.args[0].name]
    return [len(run["query"]) * run["unit_count"] * run["spread"] for run in runs]


def test_decoding_fills_the_gpu_and_reads_each_key_once(device):
    sizes = {"heads": 32, "key_heads": 8, "dtype": torch.bfloat16, "device": device}
    inputs = oracle.inputs(1, 4096, **sizes)
    (blocks,) = blocks_at_work(lambda: oracle.check(*inputs, Window(None, 0), backward=False))
    assert blocks == 8 * 32 >= MULTIPROCESSORS


def test_one_global_token_fills_the_gpu(device):
    inputs = oracle.inputs(1536, heads=12, size=8, dtype=torch.float16, device=device)
    marked = torch.arange(1536)[None] == 700
    found = blocks_at_work(lambda: oracle.check(*inputs, Window(2, 2), global_mask=marked))
    # Its output, its gradient as a key, and its gradient as a query.
    assert sum(blocks >= MULTIPROCESSORS for blocks in found) == 3


@pytest.mark.parametrize("dtype", oracle.DTYPES, ids=str)
@pytest.mark.parametrize("counts", [(0, 1), (130, 300), (700, 2)], ids=str)
def test_any_number_of_global_tokens(counts, dtype, device):
    inputs = oracle.inputs(700, batch=2, heads=1, size=8, dtype=dtype, device=device)
    marked = torch.arange(700) * 3 % 700 < torch.tensor(counts)[:, None]
    oracle.check(*inputs, Window(3, 3), global_mask=marked, sinks=torch.ones(1))


@pytest.mark.parametrize("family", ["longformer", "mistral"])
def test_a_model_prepares_its_masks_once_and_no_layer_waits(family, device, no_waiting):
    if family == "longformer":
        model, batch = models.patched_and_stock(family)[0], {"input_ids": models.tokens(2, 24)}
        batch["global_attention_mask"] = (torch.arange(24) % 9 == 0).long().repeat(2, 1)
    else:
        model = models.ours_and_eager(family, use_cache=False)[0]
        bounds = torch.tensor([0, 5, 24], dtype=torch.int32)
        batch = {
            "input_ids": models.tokens(1, 24),
            "cu_seq_lens_q": bounds,
            "cu_seq_lens_k": bounds,
        }
    layers = [x for name, x in model.named_modules() if name.endswith((".self", ".self_attn"))]
    for layer in layers:
        layer.forward = no_waiting()(layer.forward)
    model, batch = model.to(device), oracle.moved(batch, device)
    with mock.patch.object(_masks, "prepare", wraps=_masks.prepare) as prepare:
        model(**batch)[0].sum().backward()
    assert len(layers) > 1 and prepare.call_count == 1
