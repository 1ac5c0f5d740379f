import pytest

from longattn import runtime


class Launches(list):
    """The names of the kernels that have been launched."""

    def count_of(self, word):
        return sum(word in name for name in self)


@pytest.fixture
def launches(monkeypatch):
    names = Launches()
    find = runtime.kernel

    def record(name, device=None):
        names.append(name)
        return find(name, device)

    monkeypatch.setattr(runtime, "kernel", record)
    return names
