"""Extend a shard with the rows of other ranks that its windows reach, differentiably."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from longattn.distributed import _wire


class HeadReach(NamedTuple):
    """How many positions before and after a query some heads look."""

    heads: slice
    before: int
    after: int


class Transfer(NamedTuple):
    """The part `[:, heads, rows]` of a tensor, and the rank that it goes to or comes from."""

    rank: int
    heads: slice
    rows: slice

    def of(self, tensor: Tensor) -> Tensor:
        return tensor[:, self.heads, self.rows]


class Halo(NamedTuple):
    """One rank's part in an exchange of (batch, heads, length, size) tensors."""

    length: int  # Of the extended shard.
    own: slice  # Where the shard lies in it.
    lent: list[Transfer]  # Rows of the shard.
    borrowed: list[Transfer]  # Rows of the extended shard.


def plan(lengths: Sequence[int], rank: int, reaches: Sequence[HeadReach]) -> Halo:
    """Work out what `rank` sends and receives, given the length of every rank's shard."""
    edges = [0, *itertools.accumulate(lengths)]
    shards = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    mine = shards[rank]

    def reached(shard: range, reach: HeadReach) -> range:
        if not shard:
            return shard
        return range(max(shard.start - reach.before, 0), min(shard.stop + reach.after, edges[-1]))

    def transfers(other: int, owner: range, reader: range, origin: int) -> Iterator[Transfer]:
        for reach in reaches:
            wanted = reached(reader, reach)
            start, stop = max(wanted.start, owner.start), min(wanted.stop, owner.stop)
            if start < stop:
                yield Transfer(other, reach.heads, slice(start - origin, stop - origin))

    first = min(reached(mine, reach).start for reach in reaches)
    end = max(reached(mine, reach).stop for reach in reaches)
    halo = Halo(end - first, slice(mine.start - first, mine.stop - first), [], [])
    for other, shard in enumerate(shards):
        if other != rank:
            halo.lent.extend(transfers(other, owner=mine, reader=shard, origin=mine.start))
            halo.borrowed.extend(transfers(other, owner=shard, reader=mine, origin=first))
    return halo


def extend(group: dist.ProcessGroup, halo: Halo, *shards: Tensor) -> tuple[Tensor, ...]:
    """Return each shard with its halo. Rows that a head does not reach are zero."""
    return _Extend.apply(group, halo, *shards)


class _Extend(torch.autograd.Function):
    """Backward returns the gradients of borrowed rows to their owners."""

    @staticmethod
    def forward(
        ctx: Any, group: dist.ProcessGroup, halo: Halo, *shards: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.group, ctx.halo = group, halo
        extended = tuple(_surround_with_zeros(shard, halo) for shard in shards)
        for index, transfer, rows in _trade(group, shards, halo.lent, halo.borrowed):
            transfer.of(extended[index]).copy_(rows)
        return extended

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *extended: Tensor) -> tuple[Tensor | None, ...]:
        halo, needed = ctx.halo, ctx.needs_input_grad[2:]
        wanted = list(itertools.compress(extended, needed))
        gradients = [gradient[:, :, halo.own].clone() for gradient in wanted]
        # Added in the order of the ranks, not of arrival, so that the bits repeat.
        for index, transfer, rows in _trade(ctx.group, wanted, halo.borrowed, halo.lent):
            transfer.of(gradients[index]).add_(rows)
        return None, None, *(gradients.pop(0) if need else None for need in needed)


def _surround_with_zeros(shard: Tensor, halo: Halo) -> Tensor:
    batch, heads, _, size = shard.shape
    extended = shard.new_empty((batch, heads, halo.length, size))
    extended[:, :, : halo.own.start] = 0
    extended[:, :, halo.own] = shard
    extended[:, :, halo.own.stop :] = 0
    return extended


def _trade(
    group: dist.ProcessGroup,
    tensors: Sequence[Tensor],
    send: list[Transfer],
    receive: list[Transfer],
) -> list[tuple[int, Transfer, Tensor]]:
    """Send parts of each tensor. Return (index of the tensor, transfer, rows) for each received."""
    device = tensors[0].device
    carrier = _wire.carrier(group, device)
    outgoing = [
        (transfer.rank, transfer.of(tensor).to(carrier).contiguous())
        for tensor in tensors
        for transfer in send
    ]
    received = [
        (index, transfer, _buffer_for(tensor, transfer, carrier))
        for index, tensor in enumerate(tensors)
        for transfer in receive
    ]
    _wire.exchange(group, outgoing, [(transfer.rank, rows) for _, transfer, rows in received])
    return [(index, transfer, rows.to(device)) for index, transfer, rows in received]


def _buffer_for(like: Tensor, transfer: Transfer, device: torch.device) -> Tensor:
    batch, heads, _, size = like[:, transfer.heads].shape
    return like.new_empty(
        (batch, heads, transfer.rows.stop - transfer.rows.start, size), device=device
    )
