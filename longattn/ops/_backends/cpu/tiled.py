"""Launches tiled attention. `interface.AttentionLauncher` is the contract."""

import functools

import torch
from torch import Tensor

from longattn._spec.limits import MAX_LENGTH
from longattn._spec.signatures.attention import CPU_TILED_BACKWARD, CPU_TILED_FORWARD
from longattn.ops._backends.cpu import decode, schedule
from longattn.ops._backends.cpu._tensors import constant, for_backward, for_forward
from longattn.ops._backends.interface import Inputs, empty_carry
from longattn.ops._backends.launch import Arguments, launch

#: With no more queries than this in a residue class, reading the keys takes most of the time.
_FEW_QUERIES = 16
_TASKS_PER_THREAD = 4


def forward(inputs: Inputs, settings: Arguments) -> tuple[Tensor, Tensor]:
    query, key, value = inputs
    batch, heads, queries, _ = query.shape
    few = queries <= _FEW_QUERIES * min(settings["dilation"])
    if settings["block_size"]:
        share = MAX_LENGTH  # A line's chunks depend on its first query: keep stretches fixed.
    elif few and key.stride(3) == 1 == value.stride(3):
        return decode.forward(inputs, settings)
    else:
        share = 1 + (batch * heads * queries - 1) // (_TASKS_PER_THREAD * torch.get_num_threads())
    arguments = for_forward(inputs, settings)
    arguments["share"] = share
    launch(CPU_TILED_FORWARD, query, arguments)
    return arguments["out"], arguments["lse"]


def start(inputs: Inputs, settings: Arguments) -> Arguments:
    carry = empty_carry(inputs[0], inputs[2].shape[3])
    forward(inputs, settings | carry | {"suspend": 1})
    return carry


def backward(inputs: Inputs, settings: Arguments) -> list[Tensor]:
    query, key, _ = inputs
    arguments, grads = for_backward(inputs, settings)
    (batch, key_heads, keys, _), step = key.shape, max(settings["dilation"])
    reach = (settings["q_offset"] + side * step for side in (-settings["left"], settings["right"]))
    for portions in _phases(batch * key_heads, query.shape[2], keys, *reach, step):
        arguments["portions"] = portions
        launch(CPU_TILED_BACKWARD, query, arguments)
    return grads


@functools.lru_cache(maxsize=256)
def _phases(heads: int, queries: int, keys: int, first: int, last: int, step: int) -> list[Tensor]:
    phases = schedule.phases(heads, queries, keys, schedule.Reach(first, last), step)
    return [constant(portions, torch.int64) for portions in phases]
