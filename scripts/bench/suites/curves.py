"""Time and memory from 512 to 65,536 tokens at window 256, for the plots."""

import ctypes
import functools
from collections.abc import Iterator

import peers
from harness import MIB, OURS, Call, Curves, peak_memories, race
from torch import Tensor

WINDOW = 256
CHUNKED, FLEX, SLIDING = "chunked SDPA", "FlexAttention", "sliding chunks"
BLOCKED = {
    CHUNKED: (peers.chunked_sdpa, peers.CHUNKED_BLOCKS),
    FLEX: (peers.flex, peers.FLEX_BLOCKS),
}
#: Each contender's last length.
LONGEST = {OURS: 65536, CHUNKED: 65536, FLEX: 65536, SLIDING: 16384, peers.DENSE: 8192}
LONGEST_BACKWARD = LONGEST | {CHUNKED: 32768}
NOTE = (
    "Window 256 each side, 12 heads, head size 64, float32. FlexAttention has no CPU backward. "
    f"Sliding chunks were stopped after {LONGEST[SLIDING]:,} tokens and chunked SDPA's backward "
    f"after {LONGEST_BACKWARD[CHUNKED]:,} for their memory, "
    f"and dense SDPA after {LONGEST[peers.DENSE]:,} for its time."
)
MEMORY_NOTE = f"{NOTE} Inputs and prebuilt masks, such as dense SDPA's square one, are not counted."

#: Contenders, with the block size of those that have one.
Field = dict[str, int]
Series = dict[str, list[tuple[float, float]]]


def run(quick: bool) -> Iterator[Curves]:
    lengths = [512] if quick else [512 << doubling for doubling in range(8)]
    for backward in (False, True):
        names = [name for name in LONGEST if name != FLEX or not (backward or quick)]
        field = {name: best_block(name, min(lengths[-1], 4096), backward) for name in names}
        title = peers.pass_name(backward).capitalize()
        yield Curves("time", title, "Tokens", "Time (ms)", times(field, lengths, backward), NOTE)
        ctypes.CDLL(None).malloc_trim(0)  # Timing kept gigabytes that the children will need.
        peaks = memories(field, lengths, backward)
        yield Curves("memory", title, "Tokens", "Growth in peak memory (MiB)", peaks, MEMORY_NOTE)


def longest(name: str, backward: bool) -> int:
    return (LONGEST_BACKWARD if backward else LONGEST)[name]


def best_block(name: str, length: int, backward: bool) -> int:
    if name not in BLOCKED:
        return 0
    inputs, (peer, blocks) = peers.random_inputs(length), BLOCKED[name]
    make = functools.partial(peer, length, WINDOW, inputs[0])
    return peers.best_block(make, blocks, inputs, backward)


def make_call(name: str, block: int, inputs: list[Tensor], backward: bool) -> Call:
    shape = (inputs[0].shape[2], WINDOW, inputs[0])
    if name in BLOCKED:
        attention = BLOCKED[name][0](*shape, block)
    elif name == peers.DENSE:
        attention = peers.dense_sdpa(*shape)
    else:
        attention = peers.ours(WINDOW) if name == OURS else peers.sliding_chunks(WINDOW)
    return peers.as_call(attention, inputs, backward)


def times(field: Field, lengths: list[int], backward: bool) -> Series:
    series: Series = {name: [] for name in field}
    for length in lengths:
        print(f"Timing {length:,} tokens, {peers.pass_name(backward)}", flush=True)
        inputs = peers.random_inputs(length)
        names = [name for name in field if length <= longest(name, backward)]
        calls = {name: make_call(name, field[name], inputs, backward) for name in names}
        for name, seconds in race(calls, seconds=1).items():
            series[name].append((length, round(seconds * 1e3, 3)))
    return series


def memories(field: Field, lengths: list[int], backward: bool) -> Series:
    series: Series = {}
    for name, block in field.items():
        print(f"Measuring the memory of {name}, {peers.pass_name(backward)}", flush=True)
        reached = [length for length in lengths if length <= longest(name, backward)]
        peaks = peak_memories(warm_call, [(name, block, length, backward) for length in reached])
        series[name] = [(n, round(peak / MIB, 2)) for n, peak in zip(reached, peaks, strict=True)]
    return series


def warm_call(name: str, block: int, length: int, backward: bool) -> Call:
    """A first call compiles FlexAttention, loads code and makes the output's gradient."""
    call = make_call(name, block, peers.random_inputs(length), backward)
    call()
    return call
