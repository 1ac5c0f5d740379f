"""Launches tiled attention. `interface.AttentionLauncher` is the contract."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, get_num_threads

from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures import attention as signatures
from longattn._spec.signatures.attention import CPU_TILED_SIZE, HIGH, LOW
from longattn._spec.targets import PACKED
from longattn.ops._backends.cpu import decode, schedule, sequences
from longattn.ops._backends.cpu._tensors import int_table, share_rows
from longattn.ops._backends.interface import KEY_STEP, Inputs, band_keys, bias_rows, widest
from longattn.ops._backends.launch import Arguments, launch
from longattn.runtime import _loader

#: Each phase opens a tile anew, which fewer of a query's picked keys do not repay.
_KEYS_PER_PHASE, _LEAST_PARTS = 32, 8


def forward(arguments: Arguments) -> None:
    if "boxes" in arguments and _may_decode(arguments):
        for part in sequences.apart(arguments, decode.FEW_QUERIES):
            _forward(part)
    else:
        _forward(arguments)


def circumstances(inputs: Inputs, given: Arguments) -> Hashable:
    return get_num_threads(), has_extension()


def growth(settings: Arguments, inputs: Inputs) -> Hashable:
    reach = band_keys(settings, inputs[0], inputs[1])
    return reach // KEY_STEP, -reach // KEY_STEP


def _forward(arguments: Arguments) -> None:
    query, arguments["dilations"] = arguments["query"], int_table(arguments["dilation"])
    listed = "lists" in arguments
    decoding = _may_decode(arguments) and decode.serves(arguments)
    if decoding and not decode.fills_tiles(arguments, _packs(query)):
        decode.forward(arguments)
        return
    if listed or (decoding and decode.split(arguments)):
        arguments["share_rows"] = MAX_LENGTH  # Chunks and splits start at a stretch's first key.
    else:
        arguments["share_rows"] = share_rows(query)
    launch(signatures.CPU_TILED_FORWARD, query, arguments, _suffix(arguments))


def _may_decode(arguments: Arguments) -> bool:
    return arguments["inference"] and "lists" not in arguments and "marks" not in arguments


def backward(arguments: Arguments, most_parts: int = MAX_LENGTH) -> None:
    """`most_parts` limits a phase's portions, where each copies all its keys for a few queries."""
    if "row_keys" in arguments:
        most_parts = min(most_parts, max(arguments["row_keys"] // _KEYS_PER_PHASE, _LEAST_PARTS))
    query, dilation = arguments["query"], arguments["dilation"]
    arguments["dilations"] = int_table(dilation)
    (batch, key_heads, keys, _), step = arguments["key"].shape, max(dilation)
    sizes = batch * key_heads, query.shape[2], keys
    phases = _phases(arguments["adding"], *sizes, _reach(arguments, step), step, most_parts)
    if "grad_bias" not in arguments:
        _run(arguments, phases)
        return
    with bias_rows(arguments, max(map(len, phases))) as shared:  # A row for each portion.
        _run(shared, phases)


def _run(arguments: Arguments, phases: list[Tensor]) -> None:
    for portions in phases:
        arguments["portions"] = portions
        launch(signatures.CPU_TILED_BACKWARD, arguments["query"], arguments, _suffix(arguments))


def _suffix(arguments: Arguments) -> str:
    return "_wide" * (widest(arguments) > CPU_TILED_SIZE) + PACKED * _packs(arguments["key"])


def _packs(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bfloat16 and has_extension()


@functools.cache
def has_extension() -> bool:
    """Say whether the processor's own bfloat16 products are to be used, and were built."""
    folder = _loader.kernel_folder()
    built = any(name.endswith(PACKED) for name in _loader.load(folder, None).library.kernels)
    return built and _loader.choose_cpu_target(_loader.read_manifest(folder)).extension is not None


def _reach(arguments: Arguments, step: int) -> schedule.Reach:
    if (boxes := arguments.get("boxes")) is None:
        offset = arguments["q_offset"]
        return schedule.Reach(offset - arguments["left"] * step, offset + arguments["right"] * step)
    own = torch.arange(boxes.shape[2], device="cpu")[:, None]
    low, high, never = boxes[..., LOW] - own, boxes[..., HIGH] - own, boxes[..., HIGH] < 0
    first = int(low.masked_fill(never, MAX_LENGTH).min())
    return schedule.Reach(first, max(first, int(high.masked_fill(never, -MAX_LENGTH).max())))


@functools.lru_cache(maxsize=256)
def _phases(adding: int, *problem: Any) -> list[Tensor]:
    phases = schedule.phases(*problem)
    if adding:
        phases = [[x._replace(clear_end=0, fresh=False) for x in phase] for phase in phases]
    return [torch.tensor(portions, dtype=torch.int64, device="cpu") for portions in phases]
