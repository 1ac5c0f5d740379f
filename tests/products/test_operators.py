"""What all products promise: they trace like torch's own operators, and repeat bit for bit."""

import pytest
import torch
from support.products import random
from torch import nn

from longattn import BlockSparseLinear, block_sparse_linear
from longattn.compat import longformer
from longattn.compat.pyraformer import graph_mm

pytestmark = pytest.mark.filterwarnings("ignore:Sparse BSR tensor support is in beta")


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        weight = random(16, 16) * (random(4, 4) > 0).repeat_interleave(4, 0).repeat_interleave(4, 1)
        self.project = BlockSparseLinear(weight.to_sparse_bsr(4), random(16))
        self.register_buffer("dilation", torch.tensor([1, 2], dtype=torch.int32))

    def forward(self, x, table):
        x = self.project(x).unflatten(2, (2, 8)) / 4
        scores = longformer.diagonaled_mm(x, x, 3, self.dilation)
        longformer.mask_invalid_locations(scores, 3, self.dilation, False)
        x = longformer.diagonaled_mm(scores.softmax(-1), x, 3, 2, True)
        weights = longformer.sliding_chunks_matmul_qk(x, x, 2, 0).softmax(-1)
        x = longformer.sliding_chunks_matmul_pv(weights, x, 2)
        return graph_mm(graph_mm(x, x, table, None, False, -1e9).softmax(-1), x, table, None, True)


def inputs(length, device):
    table = torch.randint(-1, length, (length, 3), generator=torch.Generator().manual_seed(0))
    return random(2, length, 16, device=device).requires_grad_(), table


def step(model, x, table):
    out = model(x, table)
    return out, *torch.autograd.grad(out.square().sum(), [x, *model.parameters()])


def test_compile_follows_other_lengths_without_recompiling(device):
    model = Everything().to(device)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in (11, "default"), (23, "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            got = step(compiled, *inputs(length, device))
        torch.testing.assert_close(got, step(model, *inputs(length, device)))


def test_export_follows_other_lengths(device):
    model, length = Everything().to(device), torch.export.Dim.DYNAMIC
    shapes = {1: length}, {0: length}
    exported = torch.export.export(model, inputs(11, device), dynamic_shapes=shapes).module()
    assert torch.equal(exported(*inputs(23, device)), model(*inputs(23, device)))


@pytest.mark.parametrize("product", ["scores", "sum", "transposed_sum"])
@pytest.mark.parametrize("index", [[1, 2], [[0, 1, -1]] * 5], ids=["band", "table"])
def test_opcheck_slot_product(device, product, index):
    first, second = (random(1, 5, 2, 3, device=device, seed=n).requires_grad_() for n in range(2))
    arguments = first, second, product, torch.tensor(index), 1, 3, 5, 0.0
    torch.library.opcheck(torch.ops.longattn.slot_product, arguments)


def test_opcheck_block_products(device):
    layer = Everything().project.to(device)
    x, y = (random(3, 16, device=device, seed=n).requires_grad_() for n in range(2))
    indices = layer.crow_indices, layer.col_indices
    torch.library.opcheck(
        torch.ops.longattn.block_product, (x, layer.blocks, *indices, layer.bias, False)
    )
    torch.library.opcheck(
        torch.ops.longattn.block_transposed_product, (y[None], layer.blocks, *indices, 16)
    )
    torch.library.opcheck(torch.ops.longattn.block_outer_product, (y, x, *indices, 4, 4))


@pytest.mark.parametrize("length", [3, 600])
def test_the_thread_count_changes_no_bit(device, length):
    model, threads, results = Everything().to(device), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            # The bias's gradient, which comes last, is a sum that torch takes.
            results.append(step(model, *inputs(length, device))[:-1])
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_compile_steps_around_a_sparse_tensor(device):
    weight, x = random(8, 8, device=device).to_sparse_bsr(4), random(3, 8, device=device)

    def layer(x):
        return block_sparse_linear(x.sin(), weight).cos()

    assert torch.equal(torch.compile(layer, backend="aot_eager")(x), layer(x))
