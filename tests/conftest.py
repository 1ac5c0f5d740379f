"""Options and fixtures that every group of tests shares. The toolchain has no torch to import."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["cpu", "cuda", "emulated"],
        default="cpu",
        help="which kernels the tests run: the CPU's, a GPU's, or CUDA's in the emulator",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "emulated: small enough to run under --device=emulated")
    if config.getoption("--device") == "emulated":
        from emulator.plugin import Emulation

        config.pluginmanager.register(Emulation(), "emulator")


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "emulated":
        dropped = [item for item in items if not item.get_closest_marker("emulated")]
        config.hook.pytest_deselected(items=dropped)
        items[:] = [item for item in items if item.get_closest_marker("emulated")]


@pytest.fixture(scope="session")
def device(request):
    """Where a test puts its tensors. Emulated kernels work on CPU tensors."""
    return "cuda" if request.config.getoption("--device") == "cuda" else "cpu"


def pytest_generate_tests(metafunc):
    if "cpu_target" in metafunc.fixturenames:
        from support.targets import runnable_targets

        metafunc.parametrize("cpu_target", runnable_targets(), indirect=True)


@pytest.fixture
def cpu_target(request, monkeypatch):
    """Run the test once on each instruction set that this machine has."""
    from longattn import runtime

    def forget():
        runtime.kernel.cache_clear()
        runtime._loader.load.cache_clear()

    monkeypatch.setenv("LONGATTN_CPU_TARGET", request.param)
    forget()
    assert runtime._loader.load(runtime._loader.kernel_folder()).library.target == request.param
    yield request.param
    forget()
