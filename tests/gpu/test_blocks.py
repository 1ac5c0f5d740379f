"""Launches that would leave a GPU idle are split, and prepared masks cost no operation."""

from unittest import mock

import pytest
import torch
from support import models, oracle

from longattn import BlockSparse, Select, Window
from longattn.ops import _masks
from longattn.ops._backends.cuda import tiled

pytestmark = pytest.mark.emulated
MULTIPROCESSORS = 132


def launches(call, kind):
    """Return the arguments of each launch of a kernel with `kind` in its name."""
    with mock.patch.object(tiled, "launch", wraps=tiled.launch) as launch:
        call()
    return [x.args[2] for x in launch.call_args_list if kind in x.args[0].name]


def blocks_at_work(call):
    """Return each tiled launch's blocks, if every line is as short as one tile."""
    runs = launches(call, "ward")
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


def merged_results(call):
    """Return how many results had splits. In `oracle.check`, slots that nobody writes hold NaN."""
    runs = launches(call, "merge")
    return sum(bool(run["split_sums"].isfinite().any()) for run in runs if run["cuts"])


def with_long_lists(heads, blocks):
    """Each head has other rows and columns that are full, at the ends too, and an empty row."""
    layout = torch.eye(blocks, dtype=torch.bool).repeat(heads, 1, 1)
    for head in range(heads):
        layout[head, -head], layout[head, :, head - 1], layout[head, 9 + head] = True, True, False
    return layout


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("block", "layouts", "options"),
    [
        (64, 1, {}),
        (24, 2, {"sinks": torch.ones(2), "key_mask": torch.arange(2100)[None] % 5 > 0}),
        (72, 2, {"global_mask": torch.arange(2100)[None] == 700, "dropout_p": 0.25}),
        (80, 1, {"segment_ids": torch.arange(2100)[None] // 1500}),
    ],
    ids=["plain", "sinks and padding", "global tokens and dropout", "documents"],
)
def test_long_lists_are_cut(block, layouts, options, dtype, device):
    inputs = oracle.inputs(2100, heads=2, key_heads=1, size=8, dtype=dtype, device=device)
    pattern = BlockSparse(with_long_lists(layouts, -(-2100 // block)), block)
    with mock.patch.object(tiled, "_BLOCKS", 1):  # Or so few lines would all be spread.
        assert merged_results(lambda: oracle.check(*inputs, pattern, **options)) == 4


@pytest.mark.parametrize("dtype", [torch.bfloat16], ids=str)
def test_a_block_that_all_queries_select_is_cut(dtype, device):
    inputs = oracle.inputs(2048, batch=2, heads=1, size=8, dtype=dtype, device=device)
    table = torch.tensor([[[[own, shared] for own in range(32)]] for shared in (0, 20)])
    pattern = Select(table, (64, 64))
    with mock.patch.object(tiled, "_BLOCKS", 1):
        assert merged_results(lambda: oracle.check(*inputs, pattern)) == 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_heads_that_share_selected_blocks_train_in_tiles(dtype, device):
    inputs = oracle.inputs(40, 100, heads=16, key_heads=1, size=8, dtype=dtype, device=device)
    pattern = Select(torch.arange(120).view(40, 3) * 5 % 7, (1, 16), causal=True)
    assert len(blocks_at_work(lambda: oracle.check(*inputs, pattern))) == 4  # One is inference.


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
        (out := model(**batch)[0]).sum().backward()
        assert len(layers) > 1 and prepare.call_count == 1
        with torch.inference_mode():
            torch.testing.assert_close(model(**{k: x.clone() for k, x in batch.items()})[0], out)
        assert prepare.call_count == 2
