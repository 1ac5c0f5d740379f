"""How time and memory follow the length and the window, up to a million tokens."""

import functools
import statistics
import time
from collections.abc import Iterator

import peers
import torch
from harness import (
    MIB,
    OURS,
    Call,
    Figure,
    amount,
    cost,
    duration,
    memory_share,
    peak_memory,
    time_calls,
)

WINDOW = 256
#: "About ten times", with room for inputs that no longer fit the cache.
TENFOLD = 12


def run(quick: bool) -> Iterator[Figure]:
    yield million_tokens(50_000 if quick else 1_000_000)
    yield from tenfold(256 if quick else 4096)
    lengths = (16, 32, 64, 128, 256, 512, 1536, 4096)[: 4 if quick else None]
    for window in (64, 512):
        yield crossover(window, lengths)
    yield new_lengths(longest=1024 if quick else 4096)


def training_step(length: int, heads: int) -> Call:
    """The output's gradient is an input here, so it is made beforehand."""
    attention = peers.ours(WINDOW)
    peers.as_call(attention, peers.random_inputs(8, heads), backward=True)()  # Loads the code.
    inputs = [tensor.requires_grad_() for tensor in peers.random_inputs(length, heads)]
    grad_out = torch.randn_like(inputs[0])
    return lambda: (out := attention(*inputs), *torch.autograd.grad(out, inputs, grad_out))


def million_tokens(length: int) -> Figure:
    growth, tensor = peak_memory(training_step, length, 1), length * 64 * 4
    return amount(
        f"Peak memory, one head of {length:,} tokens, forward and backward",
        growth / tensor,
        "input-sized tensors",
        f"{growth / MIB:.0f} MiB; the output and the gradients are 4 such tensors",
        at_most=4.5,
    )


def tenfold(usual: int) -> Iterator[Figure]:
    long = 10 * usual
    case = f"{long:,} against {usual} tokens, forward and backward"
    times = time_calls({length: training_step(length, 12) for length in (usual, long)}, seconds=5)
    yield cost(case, times[long], times[usual], at_most=TENFOLD)
    peaks = [peak_memory(training_step, length, 12) for length in (long, usual)]
    yield memory_share(case, *peaks, at_most=TENFOLD)


def crossover(window: int, lengths: tuple[int, ...]) -> Figure:
    times = {length: peers.race_dense(length, window, backward=False) for length in lengths}
    ratios = {length: each[peers.DENSE] / each[OURS] for length, each in times.items()}
    detail = "; ".join(
        f"{length}: {ratio:.2f}x ({duration(times[length][OURS])})"
        for length, ratio in ratios.items()
    )
    last_loss = max((length for length, ratio in ratios.items() if ratio < 1), default=0)
    ahead = min((length for length in lengths if length > last_loss), default=float("inf"))
    case = f"Window {window}, forward: ahead of dense SDPA from"
    return Figure(case, ahead, "tokens", detail, loses=last_loss > 0)


def new_lengths(longest: int) -> Figure:
    """Lengths descend, so that the allocator already has the pages."""
    attention = peers.ours(WINDOW)
    attention(*peers.random_inputs(longest))
    ratios = []
    for length in range(longest - 1, 0, -(longest // 25 + 1))[:20]:
        call = functools.partial(attention, *peers.random_inputs(length))
        start = time.perf_counter()
        call()
        first = time.perf_counter() - start
        ratios.append(first / time_calls({OURS: call}, seconds=0)[OURS])
    case = f"First call at a new length against later calls, median of {len(ratios)} lengths"
    return amount(case, statistics.median(ratios), "x the time", f"worst {max(ratios):.2f}x")
