"""Move tensors between ranks, through the devices that the group's back end can use."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

#: (the other rank within the group, a contiguous tensor)
Message = tuple[int, Tensor]


def carrier(group: dist.ProcessGroup, device: torch.device) -> torch.device:
    """Return the device on which the group can send data that lives on `device`."""
    backend = _backends(group).get(device.type)
    if backend is None:
        raise ValueError(
            f"The group must have a back end for {device.type} tensors, got "
            f"{dist.get_backend_config(group)!r}. Use gloo for the CPU and NCCL for CUDA."
        )
    # gloo's collectives take CUDA tensors, but its send and receive do not.
    return torch.device("cpu") if backend == "gloo" else device


def gather(group: dist.ProcessGroup, values: Sequence[int]) -> list[list[int]]:
    """Return every rank's integers. Each rank passes equally many.

    The device depends on the group alone, so ranks meet here whatever else they were given.
    """
    # NCCL also needs one call by all ranks before some of them may exchange messages.
    on_gpu = _backends(group).get("cuda") == "nccl" and torch.cuda.is_available()
    mine = torch.tensor(values, dtype=torch.int64, device="cuda" if on_gpu else "cpu")
    everyone = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(everyone, mine, group=group)
    return torch.stack(everyone).tolist()


def gather_text(group: dist.ProcessGroup, text: str) -> list[str]:
    """Return every rank's text. `all_gather_object` would need numpy, and unpickles."""
    codes = [ord(character) for character in text]
    lengths = [length for (length,) in gather(group, [len(codes)])]
    rows = gather(group, codes + [0] * (max(lengths) - len(codes)))
    return ["".join(map(chr, row[:length])) for row, length in zip(rows, lengths, strict=True)]


def exchange(group: dist.ProcessGroup, outgoing: list[Message], incoming: list[Message]) -> None:
    """Send and receive in one batch. Messages between two ranks are matched in order."""
    operations = [
        dist.P2POp(operation, tensor, group=group, group_peer=rank)
        for operation, messages in ((dist.irecv, incoming), (dist.isend, outgoing))
        for rank, tensor in messages
        if tensor.numel()
    ]
    if operations:
        for work in dist.batch_isend_irecv(operations):
            work.wait()


def _backends(group: dist.ProcessGroup) -> dict[str, str]:
    """Map device types to back ends, from a text such as "cpu:gloo,cuda:nccl"."""
    return dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
