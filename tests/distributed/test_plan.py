"""The exchange, planned for more ranks than can be started here."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longattn.distributed._halo import HeadReach, plan


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=8),
    sides=st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=3),
)
def test_each_head_gets_exactly_the_rows_that_it_reaches(lengths, sides):
    reaches = [HeadReach(slice(head, head + 1), *side) for head, side in enumerate(sides)]
    whole = torch.arange(sum(lengths)).expand(1, len(sides), -1)
    shards = whole.split(lengths, dim=2)
    halos = [plan(lengths, rank, reaches) for rank in range(len(lengths))]
    for rank, halo in enumerate(halos):
        extended = torch.full((1, len(sides), halo.length), -1)
        extended[:, :, halo.own] = shards[rank]
        for owner, other in enumerate(halos):
            sent = [transfer.of(shards[owner]) for transfer in other.lent if transfer.rank == rank]
            expected = [transfer for transfer in halo.borrowed if transfer.rank == owner]
            for transfer, rows in zip(expected, sent, strict=True):
                assert transfer.of(extended).shape == rows.shape
                transfer.of(extended).copy_(rows)

        queries = shards[rank][0, 0].tolist()
        origin = sum(lengths[:rank]) - halo.own.start
        for head, (before, after) in enumerate(sides):
            reached = {key for query in queries for key in range(query - before, query + after + 1)}
            wanted = {key - origin: key for key in reached if 0 <= key < sum(lengths)}
            got = {row: key for row, key in enumerate(extended[0, head].tolist()) if key >= 0}
            assert got == wanted
