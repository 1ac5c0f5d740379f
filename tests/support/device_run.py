"""The plug-in of a run with `--device=cuda` or `--device=emulated`.

It picks the tests that take a device. The run fails if one is skipped, or if all of them ran and
some CUDA kernel was never launched. A test of attention in half precision runs twice: with the
device's best kernels, and with those that every card has.
"""

import functools
import re
from collections import Counter
from pathlib import Path

import pytest
import torch

from longattn import runtime
from longattn._spec.generations import architecture_of
from longattn._spec.targets import CUDA
from longattn.ops._backends.cuda import tiled
from longattn.runtime import _loader

_OTHER_GROUPS = {"toolchain", "integration"}
_TAKES_A_DEVICE = re.compile(r"^def \w+\([^)]*\b(device|no_waiting)\b", re.MULTILINE)
_OF_ATTENTION = {"attention", "patterns", "dropins", "gpu"}
_NARROWING = {"keyword": "-k", "markexpr": "-m", "deselect": "--deselect", "lf": "--last-failed"}


class DeviceRun:
    def __init__(self, tests):
        self._tests = tests  # The folder of all of them.
        self.launches = Counter()  # Of the whole run, which under pytest-xdist is not this process.
        self._recent = Counter()
        self._lines, self.problems = [], []

    def pytest_sessionstart(self, session):
        find = runtime.kernel

        @functools.wraps(find)
        def kernel(name, device=None):
            if device is not None and device.type != "cpu":
                self._recent[name] += 1
            return find(name, device)

        kernel.cache_clear, kernel.cache_info = find.cache_clear, find.cache_info
        runtime.kernel = kernel

    def pytest_ignore_collect(self, collection_path):
        """The other files may import what a GPU's machine lacks."""
        if collection_path.parent == self._tests and collection_path.name in _OTHER_GROUPS:
            return True
        if collection_path.match("test_*.py"):
            return not _TAKES_A_DEVICE.search(collection_path.read_text()) or None
        return None

    def pytest_generate_tests(self, metafunc):
        if (
            "dtype" in metafunc.fixturenames
            and metafunc.definition.path.parent.name in _OF_ATTENTION
        ):
            metafunc.parametrize("generation", ["best", "any"], indirect=True)

    @pytest.fixture(autouse=True)
    def generation(self, request, monkeypatch):
        if getattr(request, "param", None) == "any":
            monkeypatch.setattr(tiled, "generation", lambda device: None)

    def pytest_collection_modifyitems(self, config, items):
        def takes_the_device(item):
            own = item.callspec.params if hasattr(item, "callspec") else {}
            halves = own.get("dtype") in (torch.float16, torch.bfloat16)
            if own.get("generation") == "any" and not halves:
                return False
            return "device" in item.fixturenames and "device" not in own

        keep(config, items, takes_the_device)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self):
        report = yield
        report.kernels, self._recent = dict(self._recent), Counter()
        return report

    def pytest_runtest_logreport(self, report):
        self.launches.update(getattr(report, "kernels", {}))
        if report.skipped:
            self.problems.append(f"{report.nodeid} was skipped")

    pytest_collectreport = pytest_runtest_logreport

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workerinput") or session.config.option.collectonly:
            return
        kernels = built_kernels()
        missing = sorted(kernels - self.launches.keys())
        self._lines.append(
            f"{self.launches.total()} launches of {len(kernels) - len(missing)} "
            f"of the {len(kernels)} CUDA kernels"
        )
        why = _narrowing(session.config, self._tests) or (
            session.exitstatus and "the run did not pass"
        )
        if missing and why:
            self._lines.append(f"NOT CHECKED that every kernel is launched, because {why}")
        elif missing:
            self.problems.append(f"no test launched {', '.join(missing)}")
        if self.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for line in [*self._lines, *(f"FAILED: {problem}" for problem in self.problems)]:
            terminalreporter.write_line(line)


def keep(config, items, wanted):
    """Deselect the other items."""
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def built_kernels():
    library = _loader.find_library(_loader.read_manifest(_loader.kernel_folder()), CUDA)
    own = tiled.generation(torch.device("cuda", 0))
    usable = "", own and own.architecture
    return {x for x in (library.kernels if library else ()) if architecture_of(x) in usable}


def _narrowing(config, tests):
    """Say how the command line leaves tests out, if it does. Other arguments change nothing."""
    for option, flag in _NARROWING.items():
        if config.getoption(option, None):
            return f"{flag} picks some tests"
    if not any(tests.is_relative_to(Path(argument).resolve()) for argument in config.args):
        return "the paths pick some tests"
    return None
