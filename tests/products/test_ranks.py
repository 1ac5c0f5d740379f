"""Modules go to two spawned processes, which then share every product as DTensors.

The test runs this file as a child, which spawns the ranks.
"""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from support.blocks import sparse_weight
from support.children import run_python
from support.gloo import end_rank
from support.product_pairs import PAIRS
from support.products import random

from longattn import BlockSparseLinear
from longattn.compat.longformer import LongformerSelfAttention
from longattn.compat.pyraformer import PyramidalAttention, get_q_k

RANKS = 2


def test_modules_reach_spawned_ranks_and_products_are_shared(tmp_path):
    child = run_python(__file__, tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert child.stdout.count("All agree.") == RANKS


def used_modules():
    """Return each module with an input and its result. The call fills whatever it caches."""
    config = SimpleNamespace(
        hidden_size=12, num_attention_heads=2, attention_probs_dropout_prob=0.0, attention_window=2
    )
    modules = (
        BlockSparseLinear(sparse_weight(), random(6)),
        PyramidalAttention(2, 12, 4, 4, 0.0, False, get_q_k(8, 3, [4])),
        LongformerSelfAttention(config, 0),
    )
    x = random(2, 10, 12)
    with torch.no_grad():
        return [(module, x, module(x)) for module in modules]


def step(product, operands):
    out = product(*operands)
    return out, *torch.autograd.grad(out.sin().sum(), operands)


def check_sharing(name, mesh):
    """Batch and heads stay split, unevenly too, as do the linear layer's rows. The rest gather."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    pair = PAIRS[name]
    expected = step(pair.dense, [tensor.requires_grad_() for tensor in pair.operands()])
    for axis in range(3):
        split = [Shard(axis), Replicate() if name == "blocks" else Shard(axis)]
        operands = [
            distribute_tensor(tensor, mesh, [placement]).requires_grad_()
            for tensor, placement in zip(pair.operands(), split, strict=True)
        ]
        with torch.inference_mode():
            torch.testing.assert_close(pair.ours(*operands).full_tensor(), expected[0])
        got = step(pair.ours, operands)
        torch.testing.assert_close([each.full_tensor() for each in got], list(expected))
        if axis in ((0, 1) if name == "blocks" else (0, 2)):
            assert got[0].placements == got[1].placements == (Shard(axis),), (name, axis)


def check_loading_into_shards(mesh):
    from torch.distributed.fsdp import fully_shard

    layer = fully_shard(BlockSparseLinear(torch.ones(4, 4).to_sparse_bsr(2)), mesh=mesh)
    with pytest.raises(RuntimeError, match=r"checkpoint has 2, .* with 4\. Load before you shard"):
        layer.load_state_dict(BlockSparseLinear(torch.eye(4).to_sparse_bsr(2)).state_dict())
    assert layer(torch.ones(4)).tolist() == [4] * 4


def run_rank(rank, folder, modules):
    from torch.distributed.tensor import init_device_mesh

    for module, x, expected in modules:
        torch.testing.assert_close(module(x), expected)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    mesh = init_device_mesh("cpu", (RANKS,))
    for name in PAIRS:
        check_sharing(name, mesh)
    check_loading_into_shards(mesh)
    print("All agree.")
    end_rank()


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (sys.argv[1], used_modules()), RANKS)
