"""Launches gather attention on CUDA. `interface.AttentionLauncher` is the contract."""

import torch
from torch import Tensor

from longattn._spec.signatures import attention as signatures
from longattn.ops._backends.cuda._tensors import for_backward, for_forward, trimmed
from longattn.ops._backends.interface import Inputs
from longattn.ops._backends.launch import Arguments, launch


def forward(inputs: Inputs, settings: Arguments) -> tuple[Tensor, Tensor]:
    query, arguments = inputs[0], for_forward(inputs, settings)
    launch(signatures.GATHER_FORWARD, query, arguments)
    return trimmed(arguments["out"], query, inputs[2].shape[3]), arguments["lse"]


def backward(inputs: Inputs, settings: Arguments) -> list[Tensor]:
    query, arguments = inputs[0], for_backward(inputs, settings)
    arguments["delta"] = torch.empty_like(settings["lse"])
    launch(signatures.CUDA_GATHER_BACKWARD_QUERIES, query, arguments)
    launch(signatures.CUDA_GATHER_BACKWARD_KEYS, query, arguments)
    grads = (arguments[name] for name in ("grad_query", "grad_key", "grad_value"))
    return [trimmed(grad, x, x.shape[3]) for grad, x in zip(grads, inputs, strict=True)]
