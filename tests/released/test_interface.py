"""Every call that longattn 0.1.0 accepted still binds to the same parameters."""

import json
from pathlib import Path

import pytest
from released import interface

RELEASED = json.loads((Path(__file__).parent / "data/signatures.json").read_text())
CURRENT = interface.signatures()


@pytest.mark.parametrize("name", RELEASED)
def test_a_public_name_keeps_its_path_and_its_parameters(name):
    assert name in CURRENT
    assert RELEASED[name] is None or not interface.breaks(RELEASED[name], CURRENT[name])


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (lambda a, b=1, d=0, *, e=0, c=2: 0, []),
        (lambda a=0, b=1, c=2: 0, []),
        (lambda a, d=0, b=1, *, c=2: 0, ["b"]),
        (lambda a, *, b=1, c=2: 0, ["b"]),
        (lambda a, b=1, *, c=3: 0, ["c"]),
        (lambda x, b=1, *, c=2: 0, ["a", "x"]),
    ],
)
def test_the_comparison_tells_a_break_from_an_addition(changed, broken):
    old = interface.parameters(lambda a, b=1, *, c=2: 0)
    assert interface.breaks(old, interface.parameters(changed)) == broken
