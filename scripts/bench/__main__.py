"""Run the benchmarks: `python scripts/bench [SUITE...]`. docs/performance.md gives the method."""

import argparse
import sys
from pathlib import Path

from harness import against, catalogue, report, store
from harness.process import KEEP_FREED_PAGES, ChildError, in_child

#: ONNX Runtime has no such switch. `runtimes/ort.py` makes it follow the first of these.
HELD_TO_AVX2 = {"LONGATTN_CPU_TARGET": "avx2", "ATEN_CPU_CAPABILITY": "avx2"} | dict.fromkeys(
    ("MKL_ENABLE_INSTRUCTIONS", "ONEDNN_MAX_CPU_ISA", "OV_CPU_MAX_ISA"), "AVX2"
)
# Code that torch.compile has cached for other vectors would give FlexAttention wrong results.
HELD_TO_AVX2["TORCHINDUCTOR_CACHE_DIR"] = str(store.LATEST.with_name("inductor-avx2"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python scripts/bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="default: every CPU suite")
    parser.add_argument("--list", action="store_true", help="name the suites and exit")
    parser.add_argument("--quick", action="store_true", help="small sizes; nothing is stored")
    parser.add_argument("--stored", action="store_true", help="print stored results, run nothing")
    parser.add_argument("--avx2", action="store_true", help="hold us and the peers to AVX2")
    parser.add_argument("--publish", action="store_true", help="then rewrite the figures in docs/")
    parser.add_argument(
        "--against", type=Path, metavar="WHEEL", help="race another longattn, and not the peers"
    )
    options = parser.parse_args()
    if options.against and not (options.suites and against.holds_longattn(options.against)):
        parser.error("--against takes a wheel of longattn, and needs the names of suites.")
    known = catalogue.suites()
    if unknown := [name for name in options.suites if name not in known]:
        parser.error(f"no suite is called {unknown[0]!r}. Choose from: {', '.join(known)}.")
    if options.quick and options.publish:
        parser.error("--quick uses other sizes than the published ones. Drop it or --publish.")
    return options


def run_suites(names: list[str], quick: bool, avx2: bool) -> list[str]:
    """Run each suite in a process of its own, and return the names of those that failed."""
    failed, environment = [], KEEP_FREED_PAGES | (HELD_TO_AVX2 if avx2 else {})
    for name in names:
        print(f"\n== {name}", flush=True)
        try:
            record = in_child(catalogue.run_suite, name, quick, environment=environment)
        except ChildError as error:
            print(error, file=sys.stderr, flush=True)
            failed.append(name)
            continue
        print(f"({record.seconds:.0f} s on {record.hardware})", flush=True)
        if not quick:
            store.save(store.LATEST, store.load(store.LATEST) | {name + store.AVX2 * avx2: record})
    return failed


def main() -> None:
    options = parse_arguments()
    suites = catalogue.suites()
    if options.list:
        for name, suite in suites.items():
            print(f"{name:21}{suite.device:6}{suite.summary}")
        return
    if options.against:
        for name in options.suites:
            print(f"\n== {name}", flush=True)
            if not against.race_wheel(name, options.against, options.quick):
                sys.exit(f"Nothing was raced: {name} times no call of ours through the harness.")
        return
    if not options.stored:
        names = options.suites or [name for name, suite in suites.items() if suite.device == "cpu"]
        if failed := run_suites(names, options.quick, options.avx2):
            sys.exit(f"\nThese suites failed, so nothing was published: {', '.join(failed)}.")
    stored = store.load(store.PUBLISHED) | store.load(store.LATEST)
    records = {n: stored[n] for name in suites for n in (name, name + store.AVX2) if n in stored}
    if options.stored:
        wanted = options.suites or suites
        print(report.table({n: r for n, r in records.items() if n.split(",")[0] in wanted}))
    if options.publish:
        report.publish(records)


if __name__ == "__main__":
    main()
