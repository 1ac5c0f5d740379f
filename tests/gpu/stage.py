"""The plug-in of `scripts/gpu-stage`: it keeps a journal of results, from which a run resumes."""

import contextlib
import functools
import importlib.util
import json
import sys
from collections import Counter, defaultdict
from pathlib import Path
from unittest import mock

import pytest
from support.device_run import keep

_HAS_HYPOTHESIS = importlib.util.find_spec("hypothesis") is not None


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, help="add each result here, and skip those it has")
    parser.addoption("--cover", type=Path, help="run enough of a journal's tests for every kernel")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_hypothesis: left out, as that is not installed")
    if not _HAS_HYPOTHESIS:
        # The other tests in the files that import it can still run.
        absent = mock.MagicMock(given=lambda *_, **__: pytest.mark.needs_hypothesis)
        absent.settings = absent.example = lambda *_, **__: lambda test: test
        sys.modules["hypothesis"] = absent
    if path := config.getoption("--journal"):
        config.pluginmanager.register(Journal(path, writes=not hasattr(config, "workerinput")))


def pytest_ignore_collect(collection_path):
    imports = (
        collection_path.match("test_*.py") and "import transformers" in collection_path.read_text()
    )
    return True if imports and _without_transformers() else None


@functools.cache
def _without_transformers():
    try:
        importlib.import_module("longattn.hf")
    except ImportError as error:
        return str(error)
    return None


def pytest_collection_modifyitems(config, items):
    keep(config, items, lambda item: not item.get_closest_marker("needs_hypothesis"))
    if path := config.getoption("--cover"):
        cases = one_case_per_kernel(read(path))
        keep(config, items, lambda item: item.nodeid in cases)


def pytest_terminal_summary(terminalreporter):
    if not _HAS_HYPOTHESIS:
        terminalreporter.write_line("NOT RUN: the property tests, which need hypothesis")
    if why := _without_transformers():
        terminalreporter.write_line(f"NOT RUN: the tests with transformers: {why}")


def read(path):
    """Return the results by test. A line that was cut short is no result."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else ():
        with contextlib.suppress(ValueError):
            result = json.loads(line)
            results[result["test"]] = result
    return results


def one_case_per_kernel(results):
    """Take each kernel's quickest small test, unless one that was taken already launches it."""
    passed = [x for x in results.values() if x["outcome"] == "passed"]
    cases, covered = set(), set()
    for result in sorted(passed, key=lambda x: (not x["small"], x["seconds"], x["test"])):
        if not covered.issuperset(result["kernels"]):
            cases.add(result["test"])
            covered.update(result["kernels"])
    return cases


class Journal:
    def __init__(self, path, writes):
        self._path, self._writes, self._earlier = path, writes, read(path)
        self._phases = defaultdict(list)

    def pytest_collection_modifyitems(self, config, items):
        keep(config, items, lambda item: item.nodeid not in self._earlier)

    def pytest_runtest_logreport(self, report):
        if not self._writes:
            return
        self._phases[report.nodeid].append(report)
        if report.when in ("setup", "call"):
            return
        phases = self._phases.pop(report.nodeid)
        result = {
            "test": report.nodeid,
            "small": "emulated" in report.keywords,
            "seconds": round(sum(phase.duration for phase in phases), 3),
            "kernels": sum((Counter(getattr(phase, "kernels", {})) for phase in phases), Counter()),
            "report": "".join(phase.longreprtext for phase in phases),
            "outcome": next((phase.outcome for phase in phases if not phase.passed), "passed"),
        }
        with self._path.open("a") as file:
            file.write(f"{json.dumps(result)}\n")

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session):
        """The verdict is that of all the runs together."""
        if not self._writes:
            return
        if self._earlier and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = pytest.ExitCode.OK
        run = session.config.pluginmanager.get_plugin("device_run")
        for test, result in self._earlier.items():
            run.launches.update(result["kernels"])
            if result["outcome"] != "passed":
                run.problems.append(f"{test} {result['outcome']} in an earlier run")
