"""Forks, thread counts and affinity. Each test runs this file as a child, with a clean pool."""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
from support.children import run_python

#: Idle threads sleep, so that a thread's CPU time is work.
PASSIVE = {"OMP_WAIT_POLICY": "passive"}


@pytest.mark.parametrize("parent", ["has_called", "has_not_imported"])
def test_kernels_run_after_a_bare_fork(parent):
    assert run_python(__file__, parent, **PASSIVE).stdout == "Same bits after the fork.\n"


def test_set_num_threads_is_obeyed_and_affinity_is_left_alone():
    child = run_python(__file__, "count_threads", TVM_NUM_THREADS="8", **PASSIVE)
    assert child.stdout == "1 asked, 1 used\n2 asked, 2 used\n3 asked, 3 used\n1 asked, 1 used\n"


def training_step(length):
    """Large enough for torch's own operators, had we used any, to want their pool."""
    inputs = [torch.randn(1, 1, length, 64, requires_grad=True) for _ in range(3)]
    grad_out = torch.randn(1, 1, length, 64)

    def step():
        import longattn

        out = longattn.attention(*inputs, longattn.Window(256, 256))
        return [out, *torch.autograd.grad(out, inputs, grad_out)]

    return step


def fork_and_compare(work):
    torch.set_num_threads(2)
    torch.ones(1 << 20).exp()  # Starts the pool's threads, which the child will not have.
    if child := os.fork():
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    try:
        signal.alarm(120)  # Ends a hang.
        threaded = work()
        torch.set_num_threads(1)
        torch.testing.assert_close(threaded, work(), atol=0, rtol=0)
        print("Same bits after the fork.", flush=True)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def has_called():
    from support import workloads

    small = [workloads.make(name, 0, longest=9, dropout=False) for name in workloads.FAMILIES]
    calls = [training_step(2048), *(workload.run for workload in small)]
    torch.set_num_threads(2)
    for call in calls:
        call()
    fork_and_compare(lambda: [call() for call in calls])


def has_not_imported():
    assert "longattn" not in sys.modules
    fork_and_compare(training_step(2048))


def cpu_times():
    """Nanoseconds that each thread has run."""
    threads = [int(task.name) for task in Path("/proc/self/task").iterdir()]
    # This is how Linux numbers the CPU clock of a thread.
    return {thread: time.clock_gettime_ns(~thread << 3 | 6) for thread in threads}


def count_threads():
    allowed, step = os.sched_getaffinity(0), training_step(65536)
    training_step(8)()
    for asked in (1, 2, 3, 1):
        torch.set_num_threads(asked)
        before = cpu_times()
        step()
        spent = [now - before.get(thread, 0) for thread, now in cpu_times().items()]
        print(f"{asked} asked, {sum(each > 0.03 * sum(spent) for each in spent)} used")
        assert all(os.sched_getaffinity(thread) == allowed for thread in cpu_times())


if __name__ == "__main__":
    {f.__name__: f for f in (has_called, has_not_imported, count_threads)}[sys.argv[1]]()
