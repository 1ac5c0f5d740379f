"""Inputs that must not cost much more than the usual ones, at window 256."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import peers
import torch
from harness import OURS, Call, Figure, amount, check_agreement, cost, duration, race, time_calls
from torch import Tensor

WINDOW = 256
SHORT_LENGTHS = (128, 192, 256, 384, 512, 768, 1024, 2048)
#: One head counts as using every core if each thread adds this share of one thread's speed.
THREAD_EFFICIENCY = 0.8


def run(quick: bool) -> Iterator[Figure]:
    length = 256 if quick else 4096
    for backward in (False, True):
        yield from variations(peers.random_inputs(length), backward)
        yield one_head(peers.random_inputs(length, heads=1), backward)
        yield short_lengths(SHORT_LENGTHS[: 2 if quick else None], backward)
        yield tiny_call(backward)


def variations(inputs: list[Tensor], backward: bool) -> Iterator[Figure]:
    def call(tensors: list[Tensor], dilation: int = 1) -> Call:
        return peers.as_call(peers.ours(WINDOW, dilation), tensors, backward)

    usual = call(inputs)
    transposed = call([tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs])
    float16 = call([tensor.half() for tensor in inputs])
    bfloat16 = call([tensor.bfloat16() for tensor in inputs])
    # Each has its tolerance beside the usual call, if it computes the same, and its target.
    cases = {
        "Transposed against contiguous inputs": (transposed, 1e-4, 1.1),
        "Dilation 4 against 1": (call(inputs, dilation=4), None, 1.25),
        "float16 against float32": (float16, 5e-3, 1.25),
        "bfloat16 against float32": (bfloat16, 4e-2, 1.25),
    }
    for name, (varied, tolerance, _) in cases.items():
        if tolerance:
            check_agreement({"usual": usual, name: varied}, tolerance=tolerance)
    times = time_calls(
        {"usual": usual} | {name: case[0] for name, case in cases.items()}, seconds=8
    )
    for name, (_, _, target) in cases.items():
        case = f"{name}, {peers.pass_name(backward)}"
        yield cost(case, times[name], times["usual"], at_most=target)


def one_head(inputs: list[Tensor], backward: bool) -> Figure:
    threads = torch.get_num_threads()
    call = peers.as_call(peers.ours(WINDOW), inputs, backward)

    def on(count: int) -> Any:
        torch.set_num_threads(count)
        return call()

    times = race({"one": lambda: on(1), "all": lambda: on(threads)}, tolerance=0, seconds=2)
    torch.set_num_threads(threads)
    return amount(
        f"One head, {threads} threads against 1, {peers.pass_name(backward)}",
        times["one"] / times["all"],
        "x as fast",
        f"{duration(times['all'])} against {duration(times['one'])}",
        at_least=THREAD_EFFICIENCY * threads,
    )


def short_lengths(lengths: tuple[int, ...], backward: bool) -> Figure:
    times = {length: peers.race_dense(length, WINDOW, backward) for length in lengths}
    ratios = {length: each[peers.DENSE] / each[OURS] for length, each in times.items()}
    return amount(
        f"Worst length from {lengths[0]} up against dense SDPA, {peers.pass_name(backward)}",
        min(ratios.values()),
        "x as fast",
        "; ".join(f"{length}: {ratio:.2f}x" for length, ratio in ratios.items()),
        at_least=1,
    )


def tiny_call(backward: bool) -> Figure:
    times = peers.race_dense(length=8, window=2, backward=backward, heads=1)
    case = f"1 head of 8 tokens against masked SDPA, {peers.pass_name(backward)}"
    figure = cost(case, times[OURS], times[peers.DENSE], at_most=1.5 if backward else 1)
    return replace(figure, loses=figure.value > 1)
