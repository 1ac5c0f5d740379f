"""Run many workloads, and say which one failed even if the process dies."""

import os

from support import workloads

#: Multiplies the number of seeds, for a longer search by hand.
EFFORT = int(os.environ.get("LONGATTN_TEST_EFFORT", "1"))


def each_workload(seeds, **options):
    for seed in range(seeds * EFFORT):
        for family in workloads.FAMILIES:
            print(f"workloads.make({family!r}, {seed}, **{options})", flush=True)
            yield workloads.make(family, seed, **options)
