"""Launches gather attention. `interface.AttentionLauncher` is the contract."""

import torch

from longattn._spec.signatures import attention as signatures
from longattn.ops._backends.cpu._tensors import dense_rows
from longattn.ops._backends.interface import INPUTS, bias_rows, transposed
from longattn.ops._backends.launch import Arguments, launch

_BIAS_ROWS = 64  # The most runs of queries that may add to a bias's gradient side by side.


def forward(arguments: Arguments) -> None:
    grouped = arguments["fold"] > 1
    signature = signatures.CPU_GATHER_GROUPED_FORWARD if grouped else signatures.CPU_GATHER_FORWARD
    arguments["key"], arguments["value"] = map(dense_rows, (arguments["key"], arguments["value"]))
    launch(signature, arguments["query"], arguments)


def backward(arguments: Arguments) -> None:
    own: Arguments = arguments | {x: dense_rows(arguments[x]) for x in (*INPUTS, "grad_out")}
    # One pass is the quicker way while whole heads keep two thirds of the threads busy.
    heads, threads = own["key"].shape[:2].numel(), torch.get_num_threads()
    own["one_pass"] = int(3 * heads >= 2 * threads * -(-heads // threads))
    if not own["one_pass"]:
        own |= transposed(arguments)
    own["delta"] = torch.empty_like(own["lse"])
    with bias_rows(own, min(own["query"].shape[2], _BIAS_ROWS)) as shared:
        launch(signatures.CPU_GATHER_BACKWARD, own["query"], shared)
