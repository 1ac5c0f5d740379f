"""Every call that longattn 0.1.0 accepted still binds to the same parameters."""

import json
from pathlib import Path

import pytest
from released import interface

RELEASED = json.loads((Path(__file__).parent / "data/signatures.json").read_text())
CURRENT = interface.signatures()


def breaks(old, new):
    """Return the parameters that make a call which fitted `old` fail or change under `new`."""
    places = {name: at for at, (name, _, _) in enumerate(new)}
    broken = []
    for at, (name, kind, default) in enumerate(old):
        _, new_kind, new_default = new[places[name]] if name in places else (None, None, None)
        in_place = kind in ("KEYWORD_ONLY", "VAR_KEYWORD") or places.get(name) == at
        widened = kind.endswith("_ONLY") and new_kind == "POSITIONAL_OR_KEYWORD"
        if not (in_place and (new_kind == kind or widened) and default in (None, new_default)):
            broken.append(name)
    known = {name for name, _, _ in old}
    required = [name for name, kind, default in new if default is None and "VAR_" not in kind]
    return broken + [name for name in required if name not in known]


@pytest.mark.parametrize("name", RELEASED)
def test_a_public_name_keeps_its_path_and_its_parameters(name):
    assert name in CURRENT
    assert RELEASED[name] is None or not breaks(RELEASED[name], CURRENT[name])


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
    assert breaks(old, interface.parameters(changed)) == broken
