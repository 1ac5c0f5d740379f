"""The plug-in of `scripts/gpu-stage`."""

import importlib.util
import sys
from unittest import mock

import pytest
from support.device_run import keep


def pytest_configure(config):
    config.addinivalue_line("markers", "needs_hypothesis: left out, as that is not installed")
    if importlib.util.find_spec("hypothesis") is None:
        # The other tests in the files that import it can still run.
        absent = mock.MagicMock(given=lambda *_, **__: pytest.mark.needs_hypothesis)
        absent.settings = absent.example = lambda *_, **__: lambda test: test
        sys.modules["hypothesis"] = absent


def pytest_collection_modifyitems(config, items):
    keep(config, items, lambda item: not item.get_closest_marker("needs_hypothesis"))
