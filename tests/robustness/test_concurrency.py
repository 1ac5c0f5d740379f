"""Kernels give the same bits from Python threads and from DataLoader workers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import workloads
from torch.utils.data import DataLoader

CASES = [(family, seed) for family in workloads.FAMILIES for seed in range(3)]


@pytest.fixture
def expected():
    """Computed on two threads, so that torch's pool is running when the test starts."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield [workloads.run_case(case) for case in CASES]
    torch.set_num_threads(before)


def test_four_threads_at_once(expected):
    # New patterns, so that their first use is a race too.
    shared = [workloads.make(*case, dropout=False) for case in CASES]
    together = threading.Barrier(4, timeout=120)

    def run_all(thread):
        together.wait()
        # Two threads go each way: they meet in the same kernels, and in different ones.
        step = 1 if thread % 2 else -1
        return [workload.run() for workload in shared[::step]][::step]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(run_all, [*range(4)] * 3):
            torch.testing.assert_close(results, expected, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork")
@pytest.mark.parametrize(("start", "workers"), [("fork", 2), ("spawn", 1)])
def test_dataloader_workers(expected, start, workers):
    loader = DataLoader(
        CASES,
        batch_size=None,
        collate_fn=workloads.run_case,
        num_workers=workers,
        multiprocessing_context=start,
        timeout=300,
    )
    torch.testing.assert_close(list(loader), expected, atol=0, rtol=0)
