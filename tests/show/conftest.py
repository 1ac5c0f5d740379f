import argparse

import pytest

from longattn._cli import show as command


@pytest.fixture
def show(capsys):
    """Run the command in this process, and return its status and what it printed."""

    def run(*arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        status = command.run(parser.parse_args([str(argument) for argument in arguments]))
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run
