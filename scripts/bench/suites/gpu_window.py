"""Window attention on a GPU: 12 heads, 16,384 tokens, head size 64, bfloat16, window 256."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from unittest import mock

import peers
import torch
import torch.nn.functional as F
from harness import OURS, Call, Figure, race, speedup
from torch import Tensor

DEVICE = "cuda"
WINDOW = 256
#: Relative to the largest value. Two bfloat16 results may be a few roundings apart.
TOLERANCE = 3e-2
FLEX = "FlexAttention"


def run(quick: bool) -> Iterator[Figure]:
    shape = (512, 1) if quick else (16_384, 12)
    inputs = [tensor.to(DEVICE, torch.bfloat16) for tensor in peers.random_inputs(*shape)]
    passes = {backward: contenders(inputs, backward) for backward in (False, True)}
    # A replay leaves out the host's time, which may be longer than the kernel's. Graphs come last,
    # as a peer that fails inside a capture may leave the device unusable.
    for in_graphs, (backward, makers) in itertools.product((False, True), passes.items()):
        case = f"GPU, window {WINDOW}, {peers.pass_name(backward)}{', in CUDA graphs' * in_graphs}"
        if in_graphs:
            makers = {name: functools.partial(captured, make) for name, make in makers.items()}
        yield from figures(case, those_that_run(makers, case))


def figures(case: str, calls: dict[str, Call]) -> Iterator[Figure]:
    times = race(calls, tolerance=TOLERANCE, seconds=4, device=DEVICE)
    flex = {name: time for name, time in times.items() if name.startswith((OURS, FLEX))}
    if len(flex) > 1:
        yield speedup(f"{case}, against {FLEX}", flex, at_least=1.0)
    yield speedup(f"{case}, against every peer", times)


def contenders(inputs: list[Tensor], backward: bool) -> dict[str, Callable[[], Call]]:
    """Return what makes each one's call. A graph needs its own, with leaves new to autograd."""
    shape = (inputs[0].shape[2], WINDOW, inputs[0])
    attentions: dict[str, Callable[[], peers.Attention]] = {
        OURS: functools.partial(peers.ours, WINDOW),
        f"{FLEX} (block 128)": functools.partial(peers.flex, *shape, block=128),
        f"{FLEX} (block 64)": functools.partial(flex_64, *shape),
        "varlen_attn": functools.partial(varlen, *shape),
        "chunked SDPA (block 128)": functools.partial(peers.chunked_sdpa, *shape, block=128),
        peers.DENSE: functools.partial(peers.dense_sdpa, *shape),
        "sliding chunks": functools.partial(sliding_chunks, *shape),
    }

    def call(make: Callable[[], peers.Attention]) -> Call:
        return peers.as_call(make(), inputs, backward)

    return {name: functools.partial(call, functools.cache(x)) for name, x in attentions.items()}


def those_that_run(makers: dict[str, Callable[[], Call]], case: str) -> dict[str, Call]:
    """Whether a peer runs depends on the card and on torch's version."""
    calls = {}
    for name, make in makers.items():
        try:
            with (
                backward_tiles_of_64() if name.endswith("(block 64)") else contextlib.nullcontext()
            ):
                call = make()
                call()
        except Exception as error:
            if name == OURS:
                raise
            reason = str(error).strip().partition("\n")[0][:100]
            print(f"NOT RUN: {name} in {case}: {type(error).__name__}: {reason}", flush=True)
        else:
            calls[name] = call
    return calls


def captured(make: Callable[[], Call]) -> Call:
    """Return a call that replays a CUDA graph. As torch asks, it warms up on the graph's stream."""
    stream = torch.cuda.Stream()
    call, graph = make(), torch.cuda.CUDAGraph()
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


def flex_64(length: int, window: int, like: Tensor) -> peers.Attention:
    """On an A100 or H100, the default tile has 128 rows, which must divide a block."""
    return peers.flex(length, window, like, 64, kernel_options={"BLOCK_M": 64, "BLOCK_N": 64})


@contextlib.contextmanager
def backward_tiles_of_64() -> Iterator[None]:
    """For the backward pass, torch drops tiles that do not fit before it reads `kernel_options`.

    On an H100 that leaves none, so while the peer compiles it is offered one that does.
    """
    from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic, FlexBwDConfig

    tiles = [FlexBwDConfig(64, 64, 64, 64, num_stages=3, num_warps=4)]
    with mock.patch.object(CUDAConfigHeuristic, "get_flex_attn_bwd_configs", return_value=tiles):
        yield


def varlen(length: int, window: int, like: Tensor) -> peers.Attention:
    """torch's FlashAttention for packed sequences, which has a window of its own."""
    from torch.nn.attention.varlen import varlen_attn

    bounds = torch.tensor([0, length], dtype=torch.int32, device=like.device)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        out = varlen_attn(
            query, key, value, bounds, bounds, length, length, window_size=(window, window)
        )
        assert isinstance(out, Tensor)
        return out.transpose(0, 1).unsqueeze(0)

    return attention


def sliding_chunks(length: int, window: int, like: Tensor) -> peers.Attention:
    """Plain products of each chunk of queries with three chunks of keys, in torch alone."""
    starts = torch.arange(0, length, window, device=like.device)[:, None, None]
    queries = starts + torch.arange(window, device=like.device)[:, None]
    keys = starts + torch.arange(-window, 2 * window, device=like.device)
    hidden = ((keys - queries).abs() > window) | (keys < 0) | (keys >= length)

    def chunks(tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, 0, window, window)).unfold(2, 3 * window, window)

    def attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        scores = (query * query.shape[3] ** -0.5).unflatten(2, (-1, window)) @ chunks(key)
        weights = scores.masked_fill_(hidden, -torch.inf).softmax(-1)
        return (weights @ chunks(value).mT).flatten(2, 3)

    return attention
