"""The jobs of the CPU backward pass cover every visible pair once, and never race."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longattn.ops._backends.cpu.schedule import Reach, phases

lengths = st.integers(1, 600) | st.integers(1000, 20_000)
reaches = st.integers(0, 700) | st.just(2**30)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 40), lengths, lengths, reaches, reaches, st.integers(-3000, 3000), st.data())
def test_jobs_cover_the_band_without_racing(heads, queries, keys, left, right, offset, data):
    keys = data.draw(st.sampled_from([keys, queries]))
    reach = Reach(offset - left, offset + right)
    low = (torch.arange(queries) + reach.first).clamp(0, keys)
    high = (torch.arange(queries) + reach.last + 1).clamp(0, keys)
    seen, written, cleared = torch.zeros(queries), torch.zeros(queries), torch.zeros(keys)
    for jobs in phases(heads, queries, keys, reach, data.draw(st.integers(1, 3))):
        query_users, key_users = torch.zeros(queries), torch.zeros(keys)
        for job in jobs:
            own, touched = slice(job.begin, job.end), torch.zeros(keys, dtype=torch.bool)
            assert (written[own] == (0 if job.fresh else 1)).all()
            written[own] = 1
            query_users[own] += 1
            cleared[job.clear_begin : job.clear_end] += 1
            touched[job.clear_begin : job.clear_end] = True
            first, end = low[own].clamp(min=job.key_begin), high[own].clamp(max=job.key_end)
            seen[own] += (end - first).clamp(min=0)
            if (first < end).any():
                touched[first[first < end].min() : end[first < end].max()] = True
            assert (cleared[touched] == 1).all()
            key_users += touched
        assert query_users.max() <= 1 and key_users.max() <= 1
    assert torch.equal(seen.long(), high - low)
    assert written.all() and (cleared == 1).all()


def test_one_head_is_shared_among_many_tasks():
    for reach in Reach(-256, 256), Reach(-(2**30), 2**30):
        assert len(phases(1, 4096, 4096, reach, 1)[0]) >= 16
