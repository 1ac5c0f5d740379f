"""Options and fixtures that every group of tests shares. The toolchain has no torch to import."""

import contextlib
import sys
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "emulated"],
        default="cpu",
        help="which kernels the tests run: the CPU's, a GPU's, or CUDA's in the simulator",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: small, and with the others launches every kernel")
    if config.getoption("--device") == "emulated":
        config.pluginmanager.import_plugin("simulated.plugin")
    if config.getoption("--device") != "cpu":
        from support.device_run import DeviceRun

        config.pluginmanager.register(DeviceRun(Path(__file__).resolve().parent), "device_run")


@pytest.fixture(autouse=True)
def seeded():
    """Tests run in random order, and each draws the same numbers in every run."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)


@pytest.fixture(scope="session")
def device(request):
    """Where a test puts its tensors."""
    return request.config.getoption("--device").replace("emulated", "simulated")


@pytest.fixture
def no_waiting(device):
    """A context in which torch raises if the host waits for the device, or copies to or from it."""
    import torch

    @contextlib.contextmanager
    def forbidden():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return contextlib.nullcontext if device == "cpu" else forbidden


def pytest_generate_tests(metafunc):
    if "cpu_target" in metafunc.fixturenames:
        from support.targets import runnable_targets

        metafunc.parametrize("cpu_target", runnable_targets(extensions=True), indirect=True)


@pytest.fixture
def cpu_target(request, monkeypatch):
    """Run the test once on each instruction set that this machine has."""
    from longattn import runtime
    from longattn.ops._backends.cpu import tiled

    def forget():
        tiled.has_extension.cache_clear()
        runtime.kernel.cache_clear()
        runtime._loader.load.cache_clear()

    monkeypatch.setenv("LONGATTN_CPU_TARGET", request.param)
    forget()
    library = runtime._loader.load(runtime._loader.kernel_folder()).library
    assert library.target + "bf16" * tiled.has_extension() == request.param
    yield request.param
    forget()


class Launches(list):
    """The names of the kernels that have been launched."""

    def count_of(self, word):
        return sum(word in name for name in self)


@pytest.fixture
def launches(monkeypatch):
    from longattn import runtime

    names = Launches()
    find = runtime.kernel

    def record(name, device=None):
        names.append(name)
        return find(name, device)

    monkeypatch.setattr(runtime, "kernel", record)
    return names
