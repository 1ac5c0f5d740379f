"""Launches gather attention on CUDA. `interface.AttentionLauncher` is the contract."""

import torch

from longattn._spec.signatures import Signature
from longattn._spec.signatures import attention as signatures
from longattn.ops._backends.cuda._tensors import waves
from longattn.ops._backends.interface import transposed, widest
from longattn.ops._backends.launch import Arguments, launch


def forward(arguments: Arguments) -> None:
    _run(signatures.CUDA_GATHER_FORWARD, arguments)


def backward(arguments: Arguments) -> None:
    own = arguments | {"delta": torch.empty_like(arguments["lse"])}
    for wave in waves(own):
        _run(signatures.CUDA_GATHER_BACKWARD_QUERIES, wave)
    _run(signatures.CUDA_GATHER_BACKWARD_KEYS, own | transposed(own))


def _run(signature: Signature, arguments: Arguments) -> None:
    wide = widest(arguments) > signatures.CUDA_TILED_SIZES[-1]
    launch(signature, arguments["query"], arguments, "_wide" * wide)
