"""Bytes that a rank sends when a sequence is split over three processes on loopback."""

import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import peers
import torch
import torch.distributed as dist
from harness import Figure, amount
from torch.multiprocessing import spawn

import longattn
import longattn.distributed

RANKS = 3
WINDOW = 256


def run(quick: bool) -> Iterator[Figure]:
    shards = (256, 512) if quick else (2048, 20480)
    sent = torch.zeros(len(shards), RANKS, dtype=torch.int64).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        spawn(measure_rank, args=(Path(folder, "store"), shards, sent), nprocs=RANKS)
    for shard, counts in zip(shards, sent.tolist(), strict=True):
        yield amount(
            f"Most sent by one of {RANKS} ranks, {RANKS * shard:,} tokens, window {WINDOW}, "
            "forward and backward",
            max(counts),
            "bytes",
            "; ".join(f"rank {rank}: {count:,}" for rank, count in enumerate(counts)),
        )


def measure_rank(rank: int, store: Path, shards: tuple[int, ...], sent: torch.Tensor) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=RANKS)
    pattern = longattn.Window(WINDOW, WINDOW)
    for index, shard in enumerate(shards):
        query, key, value = (tensor.requires_grad_() for tensor in peers.random_inputs(shard))
        dist.barrier()
        before = bytes_written()
        longattn.distributed.attention(query, key, value, pattern).sum().backward()
        sent[index, rank] = bytes_written() - before
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # One of gloo's threads may abort an interpreter that is shutting down.


def bytes_written() -> int:
    """Linux counts what gloo writes to its sockets, so headers and the agreement are included."""
    return int(re.findall(r"wchar: (\d+)", Path("/proc/self/io").read_text())[0])
