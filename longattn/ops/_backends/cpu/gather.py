"""Launches gather attention. `interface.AttentionLauncher` is the contract."""

import torch
from torch import Tensor

from longattn._spec.signatures import attention as signatures
from longattn.ops._backends.cpu._tensors import dense_rows, for_backward, for_forward
from longattn.ops._backends.interface import Inputs
from longattn.ops._backends.launch import Arguments, launch


def forward(inputs: Inputs, settings: Arguments) -> tuple[Tensor, Tensor]:
    query, key, value = inputs
    grouped = query.shape[1] != key.shape[1]
    signature = signatures.CPU_GATHER_GROUPED_FORWARD if grouped else signatures.GATHER_FORWARD
    arguments = for_forward((query, dense_rows(key), dense_rows(value)), settings)
    launch(signature, query, arguments)
    return arguments["out"], arguments["lse"]


def backward(inputs: Inputs, settings: Arguments) -> list[Tensor]:
    arguments, grads = for_backward(inputs, settings)
    arguments |= {x: dense_rows(arguments[x]) for x in ("query", "key", "value", "grad_out")}
    # One pass is the quicker way while whole heads keep two thirds of the threads busy.
    heads, threads = inputs[1].shape[:2].numel(), torch.get_num_threads()
    arguments["one_pass"] = int(3 * heads >= 2 * threads * -(-heads // threads))
    arguments["delta"] = torch.empty_like(settings["lse"])
    launch(signatures.CPU_GATHER_BACKWARD, inputs[0], arguments)
    return grads
