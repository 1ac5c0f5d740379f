"""Every command, task and flag of longattn 0.1.0 is still there."""

import json
from pathlib import Path

import pytest
from released import interface

ROOT = Path(__file__).parents[2]
COMMANDS, TASKS = (
    json.loads((ROOT / f"tests/released/data/{name}.json").read_text())
    for name in ("commands", "tasks")
)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_keeps_its_flags(command):
    assert set(COMMANDS[command]) <= set(interface.command_flags(*command.split()))


def test_every_flag_of_a_task_sets_the_same_argument():
    current = interface.task_flags(ROOT)
    for task, flags in TASKS.items():
        assert flags.items() <= current[task].items(), task
