import argparse

import pytest

from longattn import _show


@pytest.fixture
def show(capsys):
    """Run the command in this process, and return its status and what it printed."""

    def run(*arguments):
        parser = argparse.ArgumentParser()
        _show.add_arguments(parser)
        status = _show.run(parser.parse_args([str(argument) for argument in arguments]))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run
