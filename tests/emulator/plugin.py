"""`pytest --device=emulated`: CPU tensors go through the CUDA launch code to emulated kernels."""

import functools
import importlib
from collections import Counter
from pathlib import Path

import pytest
import torch

from emulator import compiler, device
from longattn import runtime
from longattn.compiler.kernels import cuda_catalogue as catalogue
from longattn.ops import _backends


class Emulation:
    """The plug-in. A run of all the tests fails unless it launches every kernel."""

    def __init__(self):
        self.catalogue = {kernel.name: kernel for kernel in catalogue.kernels()}
        self.loaded = {}
        self.launches = Counter()
        self._never_launched = []

    def kernel(self, name, _device=None):
        """Stands in for `runtime.kernel`."""
        if name not in self.loaded:
            assert name in self.catalogue, f"The CUDA catalogue has no kernel {name!r}."
            source = compiler.translation_unit(self.catalogue[name])
            self.loaded[name] = device.Kernel(name, source)
        return functools.partial(self._launch, name)

    def _launch(self, name, *arguments):
        self.launches[name] += 1
        self.loaded[name](*arguments)

    def install(self, monkeypatch):
        monkeypatch.setattr(runtime, "kernel", self.kernel)
        monkeypatch.setattr(_backends, "launcher", _cuda_launcher)

    def unlaunched(self):
        return sorted(self.catalogue.keys() - self.launches.keys())

    def pytest_sessionstart(self, session):
        monkeypatch = pytest.MonkeyPatch()
        self.install(monkeypatch)
        session.config.add_cleanup(monkeypatch.undo)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node):
        """Under pytest-xdist, each worker hands in its counts."""
        self.launches.update(getattr(node, "workeroutput", {}).get("launches", {}))

    def pytest_sessionfinish(self, session):
        if hasattr(session.config, "workeroutput"):
            session.config.workeroutput["launches"] = dict(self.launches)
        elif session.exitstatus == pytest.ExitCode.OK and _runs_everything(session.config):
            self._never_launched = self.unlaunched()
            if self._never_launched:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        total = len(self.catalogue)
        terminalreporter.write_line(
            f"emulated, not run on a GPU: {self.launches.total()} launches of "
            f"{total - len(self.unlaunched())} of the {total} CUDA kernels"
        )
        for name in self._never_launched:
            terminalreporter.write_line(f"FAILED: no `emulated` test launches {name}", red=True)


def _cuda_launcher(_device: torch.device, family):
    return importlib.import_module(f"longattn.ops._backends.cuda.{family}")


def _runs_everything(config):
    options = config.option
    narrowed = options.keyword or options.markexpr or options.deselect or options.collectonly
    tests = Path(__file__).resolve().parents[1]
    whole = any(tests.is_relative_to(Path(argument).resolve()) for argument in config.args)
    return whole and not narrowed and not getattr(options, "lf", False)
