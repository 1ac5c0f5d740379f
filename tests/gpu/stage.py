"""The plug-in of `scripts/gpu-stage`: it picks the tests of a device, and accepts no skip."""

import importlib.util
import re
import sys
from pathlib import Path
from unittest import mock

import pytest

from longattn import runtime
from longattn._spec.targets import CUDA
from longattn.runtime import _loader

_TAKES_A_DEVICE = re.compile(r"^def \w+\([^)]*\bdevice\b", re.MULTILINE)
_OTHER_GROUPS = {"toolchain", "integration", "hf"}
_launched = set()
_notes, _problems = [], []


def pytest_addoption(parser):
    parser.addoption("--every-kernel", action="store_true", help="fail unless all are launched")


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_hypothesis: left out, as that is not installed")
    if importlib.util.find_spec("hypothesis") is None:
        # The other tests in the files that import it can still run.
        absent = mock.MagicMock(given=lambda *_, **__: pytest.mark.needs_hypothesis)
        absent.settings = absent.example = lambda *_, **__: lambda test: test
        sys.modules["hypothesis"] = absent
    find = runtime.kernel

    def kernel(name, device=None):
        if device is not None and device.type == "cuda":
            _launched.add(name)
        return find(name, device)

    kernel.cache_clear = find.cache_clear
    runtime.kernel = kernel


def pytest_ignore_collect(collection_path):
    if collection_path.parent == Path(__file__).parents[1] and collection_path.is_dir():
        return collection_path.name in _OTHER_GROUPS or None
    if collection_path.match("test_*.py"):
        return not _TAKES_A_DEVICE.search(collection_path.read_text()) or None
    return None


def pytest_collection_modifyitems(config, items):
    ours = [item for item in items if "device" in item.fixturenames]
    kept = [item for item in ours if not item.get_closest_marker("needs_hypothesis")]
    if len(kept) < len(ours):
        _notes.append(f"NOT RUN: {len(ours) - len(kept)} property tests, which need hypothesis")
    config.hook.pytest_deselected(items=list(set(items) - set(kept)))
    items[:] = kept


def pytest_runtest_logreport(report):
    if report.skipped:
        _problems.append(f"{report.nodeid} was skipped")


pytest_collectreport = pytest_runtest_logreport


def pytest_sessionfinish(session):
    if session.config.getoption("--every-kernel"):
        library = _loader.find_library(_loader.read_manifest(_loader.kernel_folder()), CUDA)
        if missing := sorted(set(library.kernels) - _launched):
            _problems.append(f"no test launched {', '.join(missing)}")
    if _problems and session.exitstatus == pytest.ExitCode.OK:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for line in [*_notes, *(f"FAILED: {problem}" for problem in _problems)]:
        terminalreporter.write_line(line)
