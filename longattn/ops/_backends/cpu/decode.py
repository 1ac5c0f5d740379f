"""Launches attention for a few queries in a window. The last strides must be 1."""

import torch
from torch import Tensor

from longattn._spec.signatures.attention import CPU_DECODE, CPU_DECODE_GROUPED, DECODE_SPLIT
from longattn.ops._backends.cpu._tensors import for_forward
from longattn.ops._backends.interface import Inputs
from longattn.ops._backends.launch import Arguments, launch


def forward(inputs: Inputs, settings: Arguments) -> tuple[Tensor, Tensor]:
    query, _, value = inputs
    (batch, heads, queries, _), (_, key_heads, keys, size) = query.shape, value.shape
    arguments, dilation = for_forward(inputs, settings), settings["dilation"]
    arguments["fold"] = fold = heads // key_heads if len(dilation) == 1 else 1
    step = min(dilation)
    reach = min(settings["left"] + settings["right"] + queries, -(-keys // step))
    if reach > DECODE_SPLIT:
        shape = batch, heads, queries, -(-reach // DECODE_SPLIT)
        arguments["split_sums"] = query.new_empty((*shape, size), dtype=torch.float32)
        arguments["split_softmax"] = query.new_empty((*shape, 2), dtype=torch.float32)
    launch(CPU_DECODE_GROUPED if fold > 1 or queries > step else CPU_DECODE, query, arguments)
    return arguments["out"], arguments["lse"]
