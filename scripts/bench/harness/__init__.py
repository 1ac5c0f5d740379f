"""What a suite needs.

A suite is one file in `suites/`. Its docstring's first line describes it, `DEVICE = "cuda"` keeps
it out of the default run, and `run(quick)` yields its results:

    def run(quick: bool) -> Iterator[Figure]:
        times = race({OURS: ours, "dense SDPA": dense})
        yield speedup("Window 256, forward", times, at_least=1.6)
        yield amount("Peak memory", peak_memory(prepare, 4096) / MIB, "MiB", at_most=100)

With `quick`, a suite uses sizes that take a few seconds: it shows that the suite works.
"""

from harness.figures import OURS, Curves, Figure, amount, cost, duration, memory_share, speedup
from harness.memory import MIB, peak_memories, peak_memory
from harness.timing import Call, check_agreement, fastest, race, time_calls, with_gradients

__all__ = [
    "MIB",
    "OURS",
    "Call",
    "Curves",
    "Figure",
    "amount",
    "check_agreement",
    "cost",
    "duration",
    "fastest",
    "memory_share",
    "peak_memories",
    "peak_memory",
    "race",
    "speedup",
    "time_calls",
    "with_gradients",
]
