"""The calls that candidates are checked and timed on."""

import argparse
import ctypes
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from longattn._cli import readers
from longattn._cli.readers.names import named_pattern
from longattn._cli.tuner import oracle
from longattn._cli.workload import Call, Workload
from longattn.functional import attention
from longattn.patterns import BlockSparse, Graph, Neighborhood, Ranges, Select
from longattn.patterns._indices import whole

DEFAULT_LENGTH = 4096
#: A tile serves every later call, so it is also checked at these (length, head size).
_AWKWARD_SIZES = ((9, 1), (203, 7), (70, 256), (40, 576))
_RAGGED_LENGTH = 139  # And at this with the user's head size.
#: Small blocks of a `Select` are gathered and others tiled, and only those from 64 on suit Hopper.
#: So do only `Ranges` with one range for each query.
_STAND_INS: dict[type, list[str]] = {
    Graph: ["random:19"],
    BlockSparse: ["bigbird:24,causal=true", "bigbird:72"],
    Ranges: ["first:5,50", "chunks:75"],
    Neighborhood: ["neighborhood:3"],
    Select: ["select:19", "select:3,block=24/9", "select:3,block=72/72"],
}


@dataclass
class AttentionPass(Workload):
    label: str
    sized: readers.Sized
    tensors: list[Tensor]  # Query, key, value, and the gradient of the output.
    backward: bool
    timed: bool = True

    def prepare(self, device: torch.device) -> Call:
        query, key, value, grad = (tensor.detach().to(device) for tensor in self.tensors)
        pattern = self.sized.pattern
        pattern = pattern.to(device) if isinstance(pattern, Ranges | Select) else pattern
        if not self.backward:
            return lambda: attention(query, key, value, pattern, return_lse=True)
        inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
        out = attention(query, key, value, pattern)
        return lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)

    def expected(self) -> list[Tensor]:
        query, key, value, grad = self.tensors
        traversal = self.sized.traversal()
        results = oracle.attention(query, key, value, grad if self.backward else None, traversal)
        return [result.float() for result in (results[2:] if self.backward else results)]

    def data(self) -> list[object]:
        *band, index, table, stops, key_block, grid = self.sized.traversal()
        own = (*(index or ()), *(x for x in (table, stops) if x is not None), *grid)
        return [self.label, *band, *own, key_block, *(t.stride() for t in self.tensors)]


def for_patterns(options: argparse.Namespace) -> Iterator[Workload]:
    """Yield the user's calls, then small awkward ones for each kind of pattern among them."""
    names: dict[str, None] = {}
    passes = [False, True] if options.passes == "both" else [options.passes == "backward"]
    for text in options.pattern:
        sized = readers.resolve(text, options, DEFAULT_LENGTH)
        default_heads = sized.heads if sized.heads > 1 else 12
        heads = whole("--heads", default_heads if options.heads is None else options.heads, 1)
        shape = (
            whole("--batch", options.batch, 1),
            heads,
            whole("--kv-heads", heads if options.kv_heads is None else options.kv_heads, 1),
            whole("--dim", options.dim, 1),
        )
        yield from _calls(sized, shape, options, passes, timed=True)
        names |= dict.fromkeys(_STAND_INS.get(type(sized.pattern), ["window:50,9,dilation=1/2"]))
    # Other kernels serve each head size on CUDA, and on the CPU shared keys or a single query.
    own = [(2, 2, key_heads, options.dim) for key_heads in (1, 2)]
    shapes = [(length, (2, 2, 1, size)) for length, size in _AWKWARD_SIZES]
    shapes += [(_RAGGED_LENGTH, shape) for shape in own]
    cases = [(named_pattern(name, n, None), shape) for name in names for n, shape in shapes]
    cases += [(named_pattern("window:100,0", 1, _RAGGED_LENGTH), shape) for shape in own]
    for sized, shape in cases:
        yield from _calls(sized, shape, options, passes, timed=False)


def _calls(
    sized: readers.Sized,
    shape: tuple[int, int, int, int],
    options: argparse.Namespace,
    passes: list[bool],
    timed: bool,
) -> list[Workload]:
    batch, heads, kv_heads, size = shape
    generator = torch.Generator().manual_seed(0)

    def random(count: int, length: int) -> Tensor:
        tensor = torch.randn(batch, length, count, size, generator=generator).transpose(1, 2)
        tensor = tensor.to(getattr(torch, options.dtype))
        return tensor if options.transposed else tensor.contiguous()

    rows, columns = (heads, sized.queries), (kv_heads, sized.keys)
    tensors = [random(*each) for each in (rows, columns, columns, rows)]
    label = f"{sized.origin}, {options.dtype} {batch} x {heads} x {sized.queries} x {size}"
    return [
        AttentionPass(f"{label}, {'backward' if back else 'forward'}", sized, tensors, back, timed)
        for back in passes
    ]


def fingerprint(workloads: Sequence[Workload]) -> str:
    digest = hashlib.sha256()
    for item in (item for workload in workloads for item in workload.data()):
        if isinstance(item, Tensor):
            dense = item.to_dense().contiguous()
            digest.update(f"{item.dtype}{item.shape}".encode())
            digest.update((ctypes.c_char * dense.nbytes).from_address(dense.data_ptr()))
        else:
            digest.update(repr(item).encode())
    return digest.hexdigest()
