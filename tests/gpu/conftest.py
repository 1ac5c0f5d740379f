"""These tests need a GPU or the simulated device, so a run on the CPU deselects them."""

from pathlib import Path


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device") == "cpu":
        here = Path(__file__).parent
        config.hook.pytest_deselected(items=[item for item in items if here in item.path.parents])
        items[:] = [item for item in items if here not in item.path.parents]
