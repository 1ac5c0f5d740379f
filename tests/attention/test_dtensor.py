"""`attention` on DTensors, which four spawned processes share."""

import itertools
import sys

import torch
import torch.distributed as dist
from support import oracle
from support.children import run_python
from support.gloo import end_rank
from torch.distributed.tensor import (
    DeviceMesh,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.utils.checkpoint import checkpoint

import longattn
from longattn import Alibi, BlockSparse, Ranges, Window

RANKS = 4
WHOLE, BY_BATCH, BY_HEAD, BY_TOKEN = Replicate(), Shard(0), Shard(1), Shard(2)


def test_ranks_share_a_call_by_batch_or_by_head(tmp_path):
    child = run_python(__file__, tmp_path, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    assert child.stdout.count("All agree.") == RANKS


def check_sharing(mesh, pattern, heads, key_heads, split, stays_split, dropout_p):
    def step(query, key, value, sinks):
        torch.manual_seed(1)
        options = {"key_mask": real, "sinks": sinks, "dropout_p": dropout_p}
        out = longattn.attention(query, key, value, pattern, **options)
        return out, *torch.autograd.grad(out.sin().sum(), (query, key, value, sinks))

    real = torch.arange(12) < torch.tensor([[12], [5], [9]])
    whole = [
        *oracle.inputs(12, batch=3, heads=heads, key_heads=key_heads),
        torch.arange(1.0 * heads),
    ]
    keys = WHOLE if key_heads == 1 and split == BY_HEAD else split
    placements = split, keys, keys, WHOLE
    shared = [distribute_tensor(x, mesh, [p]) for x, p in zip(whole, placements, strict=True)]
    got, expected = (step(*(x.requires_grad_() for x in each)) for each in (shared, whole))
    torch.testing.assert_close([x.full_tensor() for x in got], list(expected))
    assert (got[0].placements == (split,)) == stays_split, (pattern, heads, key_heads, split)


def dropping(*inputs, **options):
    return longattn.attention(*inputs, Window(3, 2), dropout_p=0.5, return_lse=True, **options)


def check_dropout(mesh, of_inputs, of_grads, attend=dropping, batch=3):
    """However each pass is split, it drops what a plain call drops with one of the ranks' seeds."""

    def step(seed, inputs, grads):
        torch.manual_seed(seed)
        results = attend(*(x.requires_grad_() for x in inputs))
        return *results, *torch.autograd.grad(results, inputs, grads)

    def first_draw(seed):
        return torch.randint(2**63 - 1, (1,), generator=torch.Generator().manual_seed(seed))

    inputs = oracle.inputs(12, batch=batch, heads=4)
    grads = inputs[0].cos(), inputs[1].sum(3)
    shared = [distribute_tensor(x, mesh, of_inputs) for x in inputs]
    got = step(dist.get_rank(), shared, [distribute_tensor(x, mesh, of_grads) for x in grads])
    expected = step(max(mesh.mesh.flatten().tolist(), key=first_draw), inputs, grads)
    torch.testing.assert_close([x.full_tensor() for x in got], list(expected))


def check_positions(mesh):
    """Integers from which tables are made may be DTensors, beside plain ones."""
    inputs, offsets = oracle.inputs(12, batch=2), torch.tensor([0, 2])
    ids = torch.arange(24).view(2, 12) // 5
    for options in (
        lambda share: {"pattern": Window(3, 3), "segment_ids": ids, "q_offset": share(offsets)},
        lambda share: {"pattern": Window(3, 3), "segment_ids": share(ids), "q_offset": offsets},
        lambda share: {"pattern": Ranges.prefix_lm(share(offsets), 12, 12)},
        lambda share: {"pattern": Ranges.first_and_window(2, 3, 12, 12, q_offset=share(offsets))},
        lambda share: {"pattern": Ranges.packed(share(offsets), 12)},
    ):
        got, expected = (
            longattn.attention(*map(share, inputs), **options(share))
            for share in (lambda x: distribute_tensor(x, mesh, [BY_BATCH]), lambda x: x)
        )
        torch.testing.assert_close(got.full_tensor(), expected)


def run_rank(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    pair, window = square["inner"], Window(3, 1)
    layouts = torch.rand(2, 3, 3, generator=torch.Generator().manual_seed(0)) < 0.6
    for case in (
        (window, 2, 2, BY_BATCH, True),
        (window, 3, 3, BY_HEAD, True),
        (window, 4, 2, BY_HEAD, True),
        (window, 4, 1, BY_HEAD, True),
        (window, 6, 3, BY_HEAD, False),
        (window, 2, 2, BY_TOKEN, False),
        (Window(3, 1, [1, 2]), 2, 2, BY_HEAD, False),
        (BlockSparse(layouts[0], 4), 2, 2, BY_HEAD, True),
        (BlockSparse(layouts, 4), 2, 2, BY_HEAD, False),
    ):
        for dropout_p in 0.0, 0.3:
            check_sharing(pair, *case, dropout_p)

    for of_inputs, of_grads in itertools.product((WHOLE, BY_BATCH, BY_HEAD, BY_TOKEN), repeat=2):
        check_dropout(pair, [of_inputs], [of_grads])
        check_dropout(square, [of_inputs, BY_HEAD], [BY_BATCH, of_grads])
    check_dropout(pair, [BY_BATCH], [BY_HEAD], batch=1)  # One rank has no item.
    for attend in (
        lambda *inputs: dropping(*inputs, bias=Alibi(torch.arange(4.0) / 8)),
        lambda *inputs: checkpoint(dropping, *inputs, use_reentrant=False),
        torch.compile(dropping, backend="aot_eager", fullgraph=True),
    ):
        check_dropout(pair, [BY_HEAD], [BY_BATCH], attend)
    check_positions(pair)
    if torch.__version__ >= "2.11":  # Before, even bmm fails on a rank outside the mesh.
        half, inputs = DeviceMesh("cpu", [0, 1]), oracle.inputs(12, batch=2)
        out, _ = dropping(*(distribute_tensor(x, half, [BY_BATCH]) for x in inputs))
        assert (out.to_local().numel() > 0) == (rank < 2)
    print("All agree.")
    end_rank()


if __name__ == "__main__":
    torch.multiprocessing.spawn(run_rank, (sys.argv[1],), RANKS)
