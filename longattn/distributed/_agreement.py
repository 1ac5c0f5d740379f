"""Before any data moves, all ranks learn whether all of them can go on."""

import hashlib
import json
from collections.abc import Callable

import torch.distributed as dist

from longattn.distributed import _wire

#: What must be the same on every rank, by the name that an error would call it.
Terms = dict[str, str]


def agree(group: dist.ProcessGroup, describe: Callable[[], tuple[int, Terms]]) -> list[int]:
    """Return the length of every rank's shard, or raise on every rank.

    `describe` checks this rank's arguments, and returns its length and its terms.
    """
    failure = None
    try:
        length, terms = describe()
    except Exception as error:  # Whatever it is, the other ranks are waiting to hear of it.
        failure, length, terms = error, -1, {"error": f"{type(error).__name__}: {error}"}
    text = json.dumps(terms)
    digest = int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")
    lengths, digests = zip(*_wire.gather(group, [length, digest]), strict=True)
    if min(lengths) >= 0 and len(set(digests)) == 1:
        return list(lengths)

    everyone = [json.loads(each) for each in _wire.gather_text(group, text)]
    raise failure or ValueError(_explain(everyone))


def _explain(everyone: list[Terms]) -> str:
    for rank, terms in enumerate(everyone):
        if "error" in terms:
            return f"Every rank must be able to run the call, but rank {rank} got {terms['error']}"
    first = everyone[0]
    rank, other = next((rank, terms) for rank, terms in enumerate(everyone) if terms != first)
    differences = "; ".join(
        f"{name} {first[name]} on rank 0 and {other.get(name)} on rank {rank}"
        for name in first
        if first[name] != other.get(name)
    )
    return (
        f"Ranks must agree on everything but the length of their shards, got {differences}. "
        "Make the same call on every rank."
    )
