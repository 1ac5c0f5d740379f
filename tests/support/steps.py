"""A training step through each family of kernels, with inputs that can be refilled in place."""

import torch

import longattn
from longattn import BlockSparse, Graph, Window
from longattn.compat import longformer, pyraformer

SIZE = 64


class Workload:
    def __init__(self, name, dtype, device, length):
        torch.manual_seed(0)
        self._function, shapes = BUILDERS[name](length, dtype, device)
        self.inputs = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
        self.refill(0)

    def refill(self, seed):
        generator = torch.Generator().manual_seed(seed)
        for tensor in self.inputs:
            tensor.copy_(torch.randn(tensor.shape, generator=generator))

    def step(self):
        """Return the output and the gradients."""
        leaves = [tensor.detach().requires_grad_() for tensor in self.inputs]
        out = self._function(*leaves)
        return [out.detach(), *torch.autograd.grad(out, leaves, out.detach().sin())]


def _attention(pattern, length, **options):
    shapes = [(1, heads, length, SIZE) for heads in (4, 2, 2)]
    return lambda *inputs: longattn.attention(*inputs, pattern, **options), shapes


def _window(length, dtype, device):
    return _attention(Window(40, 24), length)


def _options(length, dtype, device):
    positions = torch.arange(length, device=device)[None]
    options = {"key_mask": positions % 7 != 3, "segment_ids": positions // 50, "softcap": 3.0}
    sinks = torch.zeros(4, device=device)
    return _attention(Window(9, 0, dilation=[1, 2, 3, 3]), length, sinks=sinks, **options)


def _dropout(length, dtype, device):
    return _attention(Window(20, 20), length, dropout_p=0.3)


def _blocks(length, dtype, device):
    blocks = -(-length // 32)
    return _attention(BlockSparse(torch.rand(4, blocks, blocks) < 0.4, 32), length)


def _graph(length, dtype, device):
    return _attention(Graph(torch.randint(length, (length, 8))), length)


def _global_tokens(length, dtype, device):
    positions = torch.arange(length, device=device)[None]
    options = {"key_mask": positions % 7 != 3, "global_mask": positions % 60 == 0}
    return _attention(Window(5, 5), length, segment_ids=positions // 100, **options)


def _ranges(length, dtype, device):
    offsets = torch.zeros(1, dtype=torch.int32, device=device)

    def attend(query, key, value, slopes):
        pattern = longattn.Ranges.first_and_window(3, 20, length, length, q_offset=offsets)
        bias = longattn.Alibi(slopes.sigmoid() / 4)  # Near 0, its gradient overflows float16.
        return longattn.attention(query, key, value, pattern, bias=bias, q_offset=offsets)

    return attend, [*_attention(None, length)[1], (4,)]


def _select(block):
    def build(length, dtype, device):
        def attend(query, key, value, table):
            scores = query[:, ::2, :: block[0]] @ key[:, :, :: block[1]].mT
            pattern = longattn.Select(scores.topk(3).indices, block, causal=True)
            bias = longattn.RelativeBias(table, 20)
            return longattn.attention(query, key, value, pattern, bias=bias)

        return attend, [*_attention(None, length)[1], (4, 25)]

    return build


def _neighborhood(length, dtype, device):
    return _attention(longattn.Neighborhood((length // 10, 10), (3, 5)), length)


def _diagonals(length, dtype, device):
    def attend(query, key, value):
        scores = longformer.diagonaled_mm(query, key, 8, 2, False, 0, False)
        return longformer.diagonaled_mm(scores.softmax(-1), value, 8, 2, True, 0, False)

    return attend, [(1, length, 2, SIZE)] * 3


def _graph_products(length, dtype, device):
    table = torch.randint(length, (length, 6))
    return lambda *inputs: pyraformer.graph_mm(*inputs, table), [(1, length, 2, SIZE)] * 2


def _linear(length, dtype, device):
    live = (torch.rand(4, 4) < 0.5).repeat_interleave(16, 0).repeat_interleave(16, 1)
    weight = (torch.randn(SIZE, SIZE) * live).to_sparse_bsr((16, 16)).to(device, dtype)
    return lambda x: longattn.block_sparse_linear(x, weight), [(length, SIZE)]


BUILDERS = {
    "window": _window,
    "options": _options,
    "dropout": _dropout,
    "blocks": _blocks,
    "graph": _graph,
    "global tokens": _global_tokens,
    "ranges": _ranges,
    "selected keys": _select((1, 1)),
    "selected blocks": _select((16, 16)),
    "neighborhood": _neighborhood,
    "diagonaled_mm": _diagonals,
    "graph_mm": _graph_products,
    "linear": _linear,
}
CASES = [(name, dtype) for name in BUILDERS for dtype in (torch.float32, torch.float16)]


def seeded_step(workload):
    torch.manual_seed(1)
    return workload.step()


def assert_same_bits(results, expected):
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert wanted.isfinite().all() and wanted.any(), f"result {index} shows nothing"
        assert torch.equal(result, wanted), f"result {index} differs"
