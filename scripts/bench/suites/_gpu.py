"""What the suites for a GPU share: races by eager calls and by graphs, and peers."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import peers
import torch
from harness import OURS, Call, race
from torch import Tensor

#: Relative to the largest value. Two bfloat16 results may be a few roundings apart.
TOLERANCE = 3e-2
FLEX = "FlexAttention"
#: On an A100 or H100, FlexAttention's default tile has 128 rows, which must divide a block.
TILES_OF_64 = {"BLOCK_M": 64, "BLOCK_N": 64}

#: What makes each contender. Whether a peer can be made depends on the card and on torch.
Makers = Mapping[str, Callable[[], peers.Attention]]


def random_inputs(*shapes: tuple[int, ...]) -> list[Tensor]:
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


def given(
    function: Callable[..., Tensor], *first: Any, **options: Any
) -> Callable[[], peers.Attention]:
    """Return the maker of a contender that needs no preparation."""
    return lambda: functools.partial(function, *first, **options)


def times_of(
    makers: Makers, inputs: list[Tensor], backward: bool, in_graphs: bool, case: str
) -> dict[str, float]:
    """Race those that run. A graph leaves out the host's time, which may exceed the kernel's."""
    calls = {}
    for name, make in makers.items():
        try:
            with (
                backward_tiles_of_64() if name.endswith("(block 64)") else contextlib.nullcontext()
            ):
                call = peers.as_call(make(), inputs, backward)
                call = captured(call) if in_graphs else call
                call()
        except Exception as error:
            if name == OURS:
                raise
            reason = str(error).strip().partition("\n")[0][:100]
            print(f"NOT RUN: {name} in {case}: {type(error).__name__}: {reason}", flush=True)
        else:
            calls[name] = call
    return race(calls, tolerance=TOLERANCE, seconds=1, device="cuda")


def captured(call: Call) -> Call:
    """Return a call that replays a CUDA graph. As torch asks, it warms up on the graph's stream."""
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        results = call()

    def replay(kept: Call = call) -> object:  # The call holds tensors that the graph reads.
        graph.replay()
        return results

    return replay


@contextlib.contextmanager
def backward_tiles_of_64() -> Iterator[None]:
    """For the backward pass, torch drops tiles that do not fit before it reads `kernel_options`.

    On an H100 that leaves none, so while the peer compiles it is offered one that does.
    """
    from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic, FlexBwDConfig

    tiles = [FlexBwDConfig(64, 64, 64, 64, num_stages=3, num_warps=4)]
    with mock.patch.object(CUDAConfigHeuristic, "get_flex_attn_bwd_configs", return_value=tiles):
        yield


def varlen(ends: list[int], window: tuple[int, int], like: Tensor) -> peers.Attention:
    """torch's FlashAttention for packed sequences, which has a window of its own."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = torch.tensor(ends, dtype=torch.int32, device=like.device)
    length = max(end - start for start, end in itertools.pairwise(ends))
    # The stage uses the machine's own torch, and 2.11 has no such keyword.
    takes_groups = "enable_gqa" in inspect.signature(varlen_attn).parameters
    attend = functools.partial(varlen_attn, enable_gqa=True) if takes_groups else varlen_attn

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        out = attend(query, key, value, bounds, bounds, length, length, window_size=window)
        assert isinstance(out, Tensor)
        return out.transpose(0, 1).unsqueeze(0)

    return attention
